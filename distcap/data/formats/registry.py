"""Which reader reads each format, and each layout of one."""

import importlib

from distcap.data.formats.reader import START, PieceReader, ReadOptions, ReadPosition
from distcap.data.sources.opening import SourceFiles
from distcap.format.plan.data_plan import Piece

# By name, so that a job imports only the libraries of its own formats.
_READERS = {
    "json": ("text.json_values", "JsonReader"),
    "csv": ("text.delimited", "DelimitedReader"),
    "tsv": ("text.delimited", "DelimitedReader"),
    "text": ("text.plain", "TextReader"),
    "fasta": ("text.fasta", "FastaReader"),
    "xlsx": ("spreadsheets", "XlsxReader"),
    "parquet": ("tables", "ParquetReader"),
    "arrow": ("tables", "ArrowReader"),
    "npy": ("arrays", "NpyReader"),
    "hdf5": ("arrays", "Hdf5Reader"),
    "webdataset": ("tars", "WebDatasetReader"),
    "files": ("listed", "ListedReader"),
    "bytes": ("chunks", "ChunkReader"),
    "wrapped": ("text.json_objects", "WrappedJsonReader"),
    "table": ("text.json_objects", "TableJsonReader"),
    "flat": ("flat", "FlatIdsReader"),
}


def open_piece(
    files: SourceFiles, piece: Piece, options: ReadOptions, position: ReadPosition = START
) -> PieceReader:
    file = files.open(piece.file)
    module, name = _READERS[file.layout or file.format]
    reader: type[PieceReader] = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    return reader(file, piece, options, position)


def split_files(files: SourceFiles, size: int, options: ReadOptions) -> list[Piece]:
    """The source as pieces. Only files well above the size are opened."""
    pieces = []
    for index, file in enumerate(files.source.files):
        whole = Piece(index, file.size)
        if file.size <= size * 1.5:
            pieces.append(whole)
            continue
        reader = open_piece(files, whole, options)
        pieces += reader.split(size)
        reader.file.close()
    return pieces
