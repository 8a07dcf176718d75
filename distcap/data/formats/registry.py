"""Which format a file has, and which reader reads it."""

import codecs
import contextlib
import importlib

from distcap.data.formats.blocks import as_stream, decompress, is_compressed, read_blocks
from distcap.data.formats.reader import START, PieceReader, ReadOptions, ReadPosition
from distcap.data.sources.files import RangeFile
from distcap.data.sources.names import format_of
from distcap.data.sources.opening import SourceFiles
from distcap.format.plan.data_plan import Format, Piece, Source
from distcap.job.schema import Job

# By name, so that a job imports only the libraries of its own formats.
_READERS = {
    "json": ("text.json_values", "JsonReader"),
    "csv": ("text.delimited", "DelimitedReader"),
    "tsv": ("text.delimited", "DelimitedReader"),
    "text": ("text.plain", "TextReader"),
    "parquet": ("tables", "ParquetReader"),
    "arrow": ("tables", "ArrowReader"),
    "npy": ("arrays", "NpyReader"),
    "hdf5": ("arrays", "Hdf5Reader"),
    "bytes": ("chunks", "ChunkReader"),
}
_MAGIC_BYTES = 16
_MAGIC: dict[bytes, Format] = {
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
    b"\x93NUMPY": "npy",
    b"\x89HDF": "hdf5",
    b'{"': "json",
    b"[{": "json",
}


def detect_formats(source: Source, job: Job) -> Source:
    """Files whose names do not tell their format are plain text, unless their first bytes say otherwise."""
    opened = SourceFiles(job, source)
    files = list(source.files)
    for index, planned in enumerate(files):
        if format_of(planned.name, job.data) is None:
            with contextlib.closing(opened.open(index)) as file:
                files[index] = planned.model_copy(update={"format": _format_by_content(file)})
    return source.model_copy(update={"files": files})


def _format_by_content(file: RangeFile) -> Format:
    head = file.read(0, _MAGIC_BYTES)
    if is_compressed(head):
        head = next(decompress(file, as_stream(read_blocks(file)), _MAGIC_BYTES), b"")
    head = head.removeprefix(codecs.BOM_UTF8)
    return next((format_ for magic, format_ in _MAGIC.items() if head.startswith(magic)), "text")


def open_piece(
    files: SourceFiles, piece: Piece, options: ReadOptions, position: ReadPosition = START
) -> PieceReader:
    file = files.open(piece.file)
    module, name = _READERS[file.format]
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
