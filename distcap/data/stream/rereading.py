"""Reads the image behind a stored sample again, from wherever the plan says that it lies."""

import contextlib
from typing import Any

import numpy as np

from distcap.data.formats.columns import add_templates, value_of
from distcap.data.formats.reader import Malformed
from distcap.data.formats.registry import open_piece
from distcap.data.sources.listed_files import is_listed, listed_in
from distcap.data.sources.opening import SourceFiles
from distcap.data.stream.cells.media import MediaFile, media_file
from distcap.data.stream.documents import read_options
from distcap.data.stream.media import MediaDecoder
from distcap.errors import DistcapError
from distcap.format.plan.data_plan import TEXT_FORMATS, DataPlan, Piece
from distcap.format.shard.sample import DocSpan
from distcap.job.schema import Job, part_jobs


def is_local(plan: DataPlan) -> bool:
    sources = [part.data.source for part in plan.parts] or [plan.source]
    return not any(source.is_remote for source in sources)


def image_of(job: Job, plan: DataPlan, doc: DocSpan, *, as_seen: bool = False) -> Any:
    """A PIL image, upright and in RGB. `as_seen` resizes and crops it as the model's processor does."""
    for part, own in zip(plan.parts, part_jobs(job), strict=False):
        if part.name == doc.get("source"):
            job, plan = own, part.data
    if plan.media is None or plan.kind != "images":
        raise DistcapError("the job's documents are not images.")
    files = SourceFiles(job, plan.source)
    decoder = MediaDecoder(job, plan.media, files)
    try:
        if (file := _file_of(job, plan, files, doc)) is None:
            raise Malformed("the source does not have it")
        image = decoder.image(file)
    except Malformed as problem:
        raise DistcapError(f"{doc.get('path', doc['file'])}: {problem}.") from None
    if not as_seen:
        return image
    from PIL import Image

    pixels = decoder.processor(image, do_rescale=False, do_normalize=False)
    return Image.fromarray(np.rint(pixels).clip(0, 255).astype(np.uint8).transpose(1, 2, 0))


def _file_of(job: Job, plan: DataPlan, files: SourceFiles, doc: DocSpan) -> MediaFile | None:
    if is_listed(plan.source):
        listed = (file for listing in plan.source.files for file in listed_in(listing))
        return next((MediaFile(file) for file in listed if file.name == doc["file"]), None)
    for index, table in enumerate(plan.source.files):
        if table.name != doc["file"]:
            continue
        skipped = 0 if table.format in TEXT_FORMATS or table.format == "xlsx" else doc["row"]
        # A text reader takes a piece that has an end for a part of a split file.
        piece = Piece(index, table.size, doc["byte"], table.size if doc["byte"] else None)
        reader = open_piece(files, piece, read_options(job, plan.column), (skipped, 0, 0))
        with contextlib.closing(reader.file):
            for fields, _ in reader.records():
                if reader.row > doc["row"] and not isinstance(fields, str):
                    add_templates(fields, job.data.templates)
                    return media_file(value_of(fields, plan.column or ""), reader.file.location)
    return None
