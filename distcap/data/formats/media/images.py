"""Decodes an image with Pillow, as upright 8-bit RGB."""

import io
import re
import struct

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from distcap.data.formats.reader import Malformed, warn_once
from distcap.errors import DistcapError
from distcap.extras import require_extra

MOST_PIXELS = 80_000_000
LONGEST_ASPECT = 200
"""A processor scales the shorter side, so a thin image would grow without bound."""

Image.init()
# Not every format that Pillow knows: some of those start other programs.
_FORMATS: list[str] = [
    name
    for name in ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
    if name in Image.OPEN
]
_HEIC = re.compile(rb"....ftyp(....){0,8}he(ic|ix|im|is|vc|vx)", re.S)


def _opened(raw: bytes) -> Image.Image:
    if not _HEIC.match(raw):
        return Image.open(io.BytesIO(raw), formats=_FORMATS)
    # Not a malformed record: a rank that lacks the library would skip what the others decode.
    require_extra("heic", "reading HEIC images")
    from pillow_heif import HeifImageFile

    if _is_cut_short(raw):
        raise Malformed("the image does not decode (the file is cut short)")
    return HeifImageFile(io.BytesIO(raw))  # type: ignore[no-untyped-call]


def _is_cut_short(heic: bytes) -> bool:
    """Whether the box of pixels states more bytes than follow. libheif would make up the missing part."""
    at = 0
    while at + 16 <= len(heic):
        size, name, long_size = struct.unpack_from(">I4sQ", heic, at)
        at += (long_size if size == 1 else size) or len(heic)
        if name == b"mdat" and at > len(heic):
            return True
    return False


def decode_image(raw: bytes) -> Image.Image:
    try:
        image = _opened(raw)
        _check_size(*image.size)
        if image.format != "MPO" and getattr(image, "is_animated", False):
            warn_once("an image has several frames or pages. Only the first of each is used.")
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return as_rgb(image)
    except (Malformed, DistcapError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise Malformed("not an image that can be decoded" if raw else "the file is empty") from None
    except Image.DecompressionBombError:
        raise Malformed(f"the image is past the limit of {MOST_PIXELS:,} pixels") from None
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise Malformed(
            f"the image does not decode ({str(error).strip()[:200] or type(error).__name__})"
        ) from None


def _check_size(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise Malformed(f"{width:,} by {height:,} is past the limit of {MOST_PIXELS:,} pixels")
    if max(width, height) > LONGEST_ASPECT * min(width, height):
        raise Malformed(f"{width:,} by {height:,} pixels is past the limit of {LONGEST_ASPECT} to 1")


def as_rgb(image: Image.Image) -> Image.Image:
    """Alpha is dropped, as transformers' processors do."""
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255, which leaves a white image.
        values, white = np.asarray(image), 1 if image.mode == "F" else 2**16 - 1
        if not 0 <= values.min() <= values.max() <= white:
            raise Malformed(f"its values are not between 0 and {white:,}, so white is unknown")
        image = Image.fromarray((np.rint(values * 255) if white == 1 else values >> 8).astype(np.uint8))
    elif image.mode in ("P", "PA", "La", "RGBa"):
        image = image.convert("LA" if image.mode == "La" else "RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")
