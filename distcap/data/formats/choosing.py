"""Chooses the reader for a piece."""

import importlib

from distcap.data.formats.reader import START, Mark, PieceReader, ReadOptions
from distcap.data.sources.opening import SourceFiles
from distcap.store.data_plan import Piece

# By name, so that a job imports only the libraries of its own formats.
_READERS = {
    "json": ("json_values", "JsonReader"),
    "csv": ("delimited", "DelimitedReader"),
    "tsv": ("delimited", "DelimitedReader"),
    "text": ("text", "TextReader"),
    "parquet": ("tables", "ParquetReader"),
    "arrow": ("tables", "ArrowReader"),
    "npy": ("arrays", "NpyReader"),
    "hdf5": ("arrays", "Hdf5Reader"),
    "bytes": ("chunks", "ChunkReader"),
}


def open_piece(files: SourceFiles, piece: Piece, options: ReadOptions, mark: Mark = START) -> PieceReader:
    stored = files.open(piece.file)
    module, name = _READERS[stored.file.format]
    reader: type[PieceReader] = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    return reader(stored, piece, options, mark)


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
        reader.stored.close()
    return pieces
