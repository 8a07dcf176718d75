"""Decodes sound with soundfile and soxr: its length from the header, and any stretch of it in mono."""

import contextlib
import io
import math
import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from distcap.data.formats.reader import Malformed
from distcap.data.sources.files import RangeFile

MOST_SECONDS = 6 * 3600

_RATES = range(1000, 768_001)
_UNKNOWN_LENGTH = 2**62
_HEADER_BYTES, _STRETCH_BYTES = 1 << 14, 1 << 20
_MARGIN_SECONDS = 0.5  # Around a stretch, for the resampler's filter and an MP3's earlier frames.
_SLACK_SECONDS = 0.1  # Encoders of MP3 disagree by a frame or two on what their stated length covers.
_FIRST_FRAME_BYTES, _LAST_FRAMES_BYTES = 128, 8192
_CUT_WAV = re.compile(r"^data : (\d+) \(should be (\d+)\)", re.M)
_STREAMED_WAV = 0x7FFF0000  # A recorder that cannot seek states about 2 or 4 GiB.


class _Ranges(io.RawIOBase):
    """libsndfile takes a failed read for the end of the file, so the error is kept until it returns."""

    def __init__(self, file: RangeFile) -> None:
        self._file, self._at = file, 0
        self.error: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, self._file.size)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        try:
            raw = b"" if self.error else self._file.read(self._at, self._at + len(buffer))
        except Exception as error:
            raw, self.error = b"", error
        buffer[: len(raw)] = raw
        self._at += len(raw)
        return len(raw)


@contextlib.contextmanager
def _opened(file: bytes | RangeFile, block: int) -> Iterator[tuple[Any, IO[bytes]]]:
    ranges = None if isinstance(file, bytes) else _Ranges(file)
    stream: IO[bytes] = io.BytesIO(file) if ranges is None else io.BufferedReader(ranges, block)  # type: ignore[arg-type]
    try:
        with soundfile.SoundFile(stream) as sound:
            yield sound, stream
    except soundfile.LibsndfileError as error:
        cause = error.error_string.strip(" .") or "it is damaged"
        raise Malformed(f"the sound does not decode ({cause}); wav, flac, mp3 and ogg are read") from None
    finally:
        if ranges and ranges.error:
            raise ranges.error from None


def _size(file: bytes | RangeFile) -> int:
    return len(file) if isinstance(file, bytes) else file.size


def _states_its_length(mp3: bytes | RangeFile) -> bool:
    def read(start: int, count: int) -> bytes:
        return mp3[start : start + count] if isinstance(mp3, bytes) else mp3.read(start, start + count)

    head = read(0, 10)
    # An ID3 tag gives its size in four bytes of seven bits.
    tag = sum(byte << 7 * place for place, byte in enumerate(head[:5:-1])) if head.startswith(b"ID3") else 0
    return bool(re.search(rb"Xing|Info", read(tag, _FIRST_FRAME_BYTES)))


def _counted_frames(mp3: bytes | RangeFile) -> int:
    """libsndfile guesses the length from the first frame's bit rate, and reads no further than its guess."""
    with _opened(mp3, _STRETCH_BYTES) as (sound, stream):
        frames, block = 0, np.empty((_STRETCH_BYTES // 4, sound.channels), np.float32)
        while count := len(sound.read(out=block)):
            frames += count
        if frames >= sound.frames and stream.tell() < 0.99 * _size(mp3) - _LAST_FRAMES_BYTES:
            raise Malformed(
                "the MP3 varies its bit rate but states no length, so only its start would decode"
            )
    return frames


def sound_length(file: bytes | RangeFile, rate: int) -> int:
    """In samples at that rate."""
    with _opened(file, _HEADER_BYTES) as (sound, _):
        frames, own = int(sound.frames), int(sound.samplerate)
        log, is_mp3 = sound.extra_info, sound.format == "MP3"
    if is_mp3 and not _states_its_length(file):
        frames = _counted_frames(file)
    if not frames and _size(file) > _HEADER_BYTES:
        raise Malformed("its header says that it holds no sound, as that of an unfinished recording does")
    cut = _CUT_WAV.search(log)
    if cut and int(cut[2]) + 1 < int(cut[1]) < _STREAMED_WAV:
        raise Malformed(f"the file is cut short: it has {int(cut[2]):,} of {int(cut[1]):,} bytes of sound")
    if "Last page lacks an end-of-stream bit" in log:
        raise Malformed("the file is cut short: its last Ogg page is missing")
    if frames >= _UNKNOWN_LENGTH:
        raise Malformed("the file does not tell its length, and may be cut short")
    if own not in _RATES:
        raise Malformed(f"its rate of {own:,} Hz is not between {_RATES[0]:,} and {_RATES[-1]:,}")
    if frames > MOST_SECONDS * own:
        raise Malformed(f"{frames // own:,} seconds is past the limit of {MOST_SECONDS:,}")
    return (2 * frames * rate + own) // (2 * own)


def decode_sound(file: bytes | RangeFile, rate: int, start: int, count: int) -> NDArray[np.float32]:
    """Those samples of the whole file at that rate, of which it reads little more."""
    with _opened(file, _STRETCH_BYTES) as (sound, _):
        own, margin = int(sound.samplerate), round(_MARGIN_SECONDS * rate)
        # Only every so often do a sample of the file and one of the result fall at the same time.
        theirs, ours = own // math.gcd(own, rate), rate // math.gcd(own, rate)
        first, last = max(0, start - margin) // ours, -(-(start + count + margin) // ours)
        if first:
            sound.seek(first * theirs)
        channels = sound.read((last - first) * theirs, dtype="float32", always_2d=True)
    mono: NDArray[np.float32] = channels.mean(axis=1)
    if not np.isfinite(mono).all():
        raise Malformed("the sound holds NaN or infinity")
    clip = (mono if own == rate else soxr.resample(mono, own, rate))[start - first * ours :][:count]
    if count - len(clip) > _SLACK_SECONDS * rate:
        raise Malformed(f"the sound ends at {(start + len(clip)) / rate:.1f} s, before its header says")
    return np.pad(clip, (0, count - len(clip)))
