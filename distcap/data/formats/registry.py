"""Chooses the reader for a piece."""

import codecs
import contextlib
import importlib

from distcap.data.formats.blocks import first_bytes
from distcap.data.formats.reader import START, PieceReader, ReadOptions, ReadPosition
from distcap.data.sources.names import format_of
from distcap.data.sources.opening import SourceFiles
from distcap.format.plan.data_plan import Format, Piece, Source
from distcap.job.schema import Job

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
    for index, file in enumerate(files):
        if format_of(file.name, job.data) is None:
            with contextlib.closing(opened.open(index)) as stored:
                head = first_bytes(stored, 16).removeprefix(codecs.BOM_UTF8)
            sniffed = next((format_ for magic, format_ in _MAGIC.items() if head.startswith(magic)), "text")
            files[index] = file.model_copy(update={"format": sniffed})
    return source.model_copy(update={"files": files})


def open_piece(
    files: SourceFiles, piece: Piece, options: ReadOptions, mark: ReadPosition = START
) -> PieceReader:
    stored = files.open(piece.file)
    module, name = _READERS[stored.format]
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
        reader.file.close()
    return pieces
