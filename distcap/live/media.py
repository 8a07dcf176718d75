"""Puts the caller's images and sound into JSON, and takes a processor in place of a tokenizer."""

import base64
import copy
import io
import sys
from collections.abc import Mapping
from typing import Any

import xxhash

from distcap.data.formats.reader import Malformed
from distcap.data.plan.media import processor_within
from distcap.data.stream.cells.media import as_sound_file
from distcap.job.schema import LENT_PREFIX


def is_media(value: Any) -> bool:
    """A PIL image, a file's bytes, or a cell of an `Image` or `Audio` column of `datasets`."""
    if isinstance(value, Mapping):
        return value.keys() == {"bytes", "path"} or value.keys() - {"path"} == {"array", "sampling_rate"}
    if isinstance(value, bytes):
        return b"\0" in value or value.decode(errors="ignore").encode() != value
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def as_data_url(value: Any) -> Any:
    """Without loss. Raises ValueError for what cannot be."""
    try:
        if isinstance(value, Mapping) and "array" in value:
            raw = as_sound_file(value["array"], value["sampling_rate"])
            return {"bytes": as_data_url(raw), "path": value.get("path")}
        if isinstance(value, Mapping):
            return {"bytes": value["bytes"] and as_data_url(value["bytes"]), "path": value["path"]}
        raw = value if isinstance(value, bytes) else _as_png(value)
    except (Malformed, OSError) as problem:
        raise ValueError(f"{problem}.") from None
    return f"data:;base64,{base64.b64encode(raw).decode()}"


def _as_png(image: Any) -> bytes:
    from PIL import ImageOps

    from distcap.data.formats.media.images import as_rgb

    file, upright = io.BytesIO(), as_rgb(ImageOps.exif_transpose(image))
    upright.info = {}
    upright.save(file, "PNG", compress_level=1)
    return file.getvalue()


def without_decoding(documents: Any) -> Any:
    """`datasets` would decode every image here, on one thread, and needs torchcodec for sound."""
    if (datasets := sys.modules.get("datasets")) is None:
        return documents
    is_plain = isinstance(documents, datasets.Dataset) and documents.format["type"] != "custom"
    for name, feature in documents.features.items() if is_plain else ():
        if isinstance(feature, datasets.Image | datasets.Audio) and feature.decode:
            feature = copy.copy(feature)
            feature.decode = False
            documents = documents.cast_column(name, feature)
    return documents


def is_a_processor(given: Any) -> bool:
    from transformers import BaseImageProcessor, SequenceFeatureExtractor

    return isinstance(processor_within(given), BaseImageProcessor | SequenceFeatureExtractor)


def name_of_processor(given: Any) -> str:
    """With a digest of its settings, so that another processor makes another job."""
    settings = processor_within(given).to_json_string()
    return f"{LENT_PREFIX}processor-{xxhash.xxh3_64_hexdigest(settings.encode())}"
