"""What a file of an image or of sound becomes."""

import io

import numpy as np
import pillow_heif
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import soxr
import torch
import transformers
from PIL import Image

from distcap import extras
from distcap.data.formats.media.images import decode_image
from distcap.data.formats.media.sound import decode_sound, sound_length
from distcap.data.formats.reader import Malformed
from distcap.errors import DistcapError
from tests.support.media import MediaJob, encoded, picture, tone, write_images, write_sound

PIXELS = np.asarray(picture(3))
GREY = PIXELS[..., 0]
AS_RGB = np.stack([GREY] * 3, -1)
SIXTEEN_BIT = GREY.astype(np.uint16) * 257


def paletted(**options):
    image = Image.frombytes("P", GREY.shape[::-1], GREY.tobytes())
    image.putpalette([value for index in range(256) for value in (index, 255 - index, 7)])
    return encoded(image, **options), np.stack([GREY, 255 - GREY, np.full_like(GREY, 7)], -1)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(picture(3), exif=exif)


def cmyk():
    inks = np.concatenate([255 - PIXELS, np.zeros_like(GREY)[..., None]], -1)
    return encoded(Image.frombytes("CMYK", GREY.shape[::-1], inks.tobytes()), "TIFF")


IMAGES = {
    "grey": (encoded(Image.fromarray(GREY)), AS_RGB),
    "one bit": (encoded(Image.fromarray(GREY > 127)), (AS_RGB > 127) * 255),
    "palette": paletted(),
    "palette with alpha": paletted(transparency=bytes(range(256))),
    "alpha": (encoded(Image.fromarray(np.dstack([PIXELS, GREY]))), PIXELS),
    "CMYK": (cmyk(), PIXELS),
    "16-bit PNG": (encoded(Image.fromarray(SIXTEEN_BIT)), AS_RGB),
    "16-bit PGM": (encoded(Image.fromarray(SIXTEEN_BIT), "PPM"), AS_RGB),
    "big-endian TIFF": (encoded(Image.fromarray(SIXTEEN_BIT.astype(">u2")), "TIFF"), AS_RGB),
    "floats": (encoded(Image.fromarray(np.float32(GREY / 255)), "TIFF"), AS_RGB),
    "turned": (turned(6), np.rot90(PIXELS, -1)),
    "mirrored": (turned(2), PIXELS[:, ::-1]),
    "WebP": (encoded(picture(3), "WEBP", lossless=True), PIXELS),
}


@pytest.mark.parametrize("name", IMAGES)
def test_an_image_becomes_upright_rgb(name):
    raw, expected = IMAGES[name]
    np.testing.assert_array_equal(np.asarray(decode_image(raw)), expected)


@pytest.mark.parametrize(
    ("raw", "problem"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encoded(picture(99), "JPEG")[:-400], "truncated"),
        (b"P5 9000 9000 255\n", "past the limit of 80,000,000 pixels"),
        (b"P5 90000 90000 255\n", "past the limit of 80,000,000 pixels"),
        (encoded(Image.new("L", (1, 201))), "200 to 1"),
        (encoded(Image.fromarray(np.float32(GREY)), "TIFF"), "white is unknown"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_image_that_cannot_be_used_is_malformed(raw, problem):
    with pytest.raises(Malformed, match=problem):
        decode_image(raw)


def test_a_phones_heic_is_upright_and_never_skipped_for_want_of_its_extra(image_job, tmp_path, monkeypatch):
    pixels = np.zeros((64, 128, 3), np.uint8)
    pixels[:, :64] = 200, 30, 90
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn it clockwise.
    pillow_heif.from_pillow(Image.fromarray(pixels)).save(path := tmp_path / "IMG.HEIC", exif=exif.tobytes())
    raw = path.read_bytes()
    assert np.abs(np.asarray(decode_image(raw), float) - np.rot90(pixels, -1)).mean() < 4
    assert [(doc["width"], doc["height"]) for doc in image_job(tmp_path).docs()] == [(64, 128)]
    with pytest.raises(Malformed, match="does not decode"):
        decode_image(raw[:-20])
    monkeypatch.setitem(extras._MODULES, "heic", "not_installed")
    for attempt in (lambda: image_job(tmp_path, "data.on_bad_row=skip"), lambda: decode_image(raw)):
        with pytest.raises(DistcapError, match="needs the 'heic' extra"):
            attempt()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Detr", {"size": {"shortest_edge": 32, "longest_edge": 64}}),
        ("Detr", {"size": {"max_height": 32, "max_width": 32}, "pad_size": {"height": 32, "width": 32}}),
        ("Siglip2", {}),
        ("LlavaNext", {}),
    ],
)
def test_a_processor_that_keeps_proportions_is_refused_at_planning(name, options, tmp_path):
    getattr(transformers, f"{name}ImageProcessorPil")(**options).save_pretrained(tmp_path / "processor")
    write_images(tmp_path / "photos", 1)
    with pytest.raises(DistcapError, match=f"{name}ImageProcessor .* one size"):
        MediaJob(tmp_path / "processor", "images", tmp_path / "photos")


def test_a_tiny_image_keeps_its_axes(image_job, processor, tmp_path):
    sizes = [(1, 1), (5, 3), (3, 5), (5, 1)]
    for number, size in enumerate(sizes):
        Image.new("RGB", size, (255, 0, 90)).save(tmp_path / f"{number}.png")
    expected = processor(Image.new("RGB", (40, 40), (255, 0, 90)))["pixel_values"][0]
    np.testing.assert_array_equal([sample.input for sample in image_job(tmp_path).samples()], [expected] * 4)


def test_a_bad_image_is_named_and_moves_no_other(image_job, tmp_path, caplog):
    write_images(tmp_path, 6)
    whole = {s.ordinal: s.json for s in image_job(tmp_path).samples()}
    (tmp_path / "dog/003.png").write_bytes(encoded(picture(3))[:200])
    with pytest.raises(DistcapError, match=rf"{tmp_path}/dog/003.png: the image does not decode.*=skip"):
        image_job(tmp_path).samples()
    rest = {s.ordinal: s.json for s in image_job(tmp_path, "data.on_bad_row=skip").samples()}
    assert rest == {ordinal: json for ordinal, json in whole.items() if "003" not in json["docs"][0]["file"]}
    assert "dog/003.png" in caplog.text


@pytest.mark.parametrize(
    ("name", "rate", "error"),
    [
        ("a.wav", 44_100, 1e-3),
        ("a.WAV", 8000, 1e-3),
        ("a.flac", 48_000, 1e-3),
        ("a.mp3", 44_100, 0.03),
        ("a.ogg", 22_050, 0.03),
    ],
)
def test_sound_is_averaged_and_resampled(sound_job, tmp_path, name, rate, error):
    too_high = tone(1, rate, 10_000) / 2 if rate > 20_000 else 0  # It would come back as 6 kHz.
    write_sound(tmp_path / name, np.stack([tone(1, rate), tone(1, rate, 700) + too_high], 1), rate)
    (sample,) = sound_job(tmp_path).samples()
    assert sample.input.shape == (16_000,) and sample.json["docs"][0]["seconds"] == 1
    np.testing.assert_allclose(
        sample.input[800:-800], (tone(1) + tone(1, hertz=700))[800:-800] / 2, atol=error
    )


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "a.ogg"])
@pytest.mark.parametrize("rate", [16_000, 44_100])
def test_chunks_are_parts_of_the_whole_file_resampled(sound_job, tmp_path, name, rate):
    path = write_sound(tmp_path / name, np.random.default_rng(0).normal(0, 0.1, int(4.3217 * rate)), rate)
    whole = soxr.resample(soundfile.read(path, dtype="float32")[0], rate, 16_000)
    job = sound_job(path, "tokens.mode=chunk", "tokens.length=50")
    samples = job.samples()
    assert [sample.json["docs"][0]["start_seconds"] for sample in samples] == [0, 1, 2, 3, 4]
    np.testing.assert_allclose(np.concatenate([sample.input for sample in samples]), whole, atol=2e-6)
    assert (job.counts[0].docs, job.counts[0].source_bytes) == (1, path.stat().st_size)


def test_sound_past_the_models_window_is_cut_and_counted(whisper_job, tmp_path):
    long = np.random.default_rng(0).normal(0, 0.1, 48_000).astype(np.float32)
    for name, samples in {"long": long, "short": tone(0.5), "click": tone(0.01), "none": tone(0)}.items():
        write_sound(tmp_path / f"{name}.wav", samples, subtype="FLOAT")
    extractor = transformers.WhisperFeatureExtractor(chunk_length=2)

    def counts(clips, *overrides):
        job = whisper_job(tmp_path, "data.shuffle=false", *overrides)
        expected = [extractor(clip, sampling_rate=16_000)["input_features"][0] for clip in clips]
        np.testing.assert_array_equal([sample.input for sample in job.samples()], expected)
        return job.counts[0].truncated, job.counts[0].dropped

    assert counts([long[:32_000], tone(0.5)]) == (1, {"empty": 2})
    assert counts([long[16_000:], tone(0.5)], "tokens.overflow=keep_end") == (1, {"empty": 2})
    assert counts([tone(0.5)], "tokens.overflow=drop") == (0, {"empty": 2, "too_long": 1})
    parts = [long[:32_000], long[32_000:]]
    assert counts(parts, "tokens.mode=chunk", "tokens.min_length=26") == (0, {"empty": 2, "short": 1})
    for override in ("tokens.overflow=error", "capture.positions=last"):
        with pytest.raises(DistcapError, match=r"long.wav: its 3.0 seconds do not fit a clip of 2\."):
            whisper_job(tmp_path, override).samples()
    with pytest.raises(DistcapError, match="the model takes 2 seconds"):
        whisper_job(tmp_path, "tokens.length=101")


def test_features_are_the_same_while_a_model_loads_in_bfloat16(whisper_job, tmp_path):
    write_sound(tmp_path / "a.wav", tone(1))
    job = whisper_job(tmp_path)
    (expected,) = job.samples()
    torch.set_default_dtype(torch.bfloat16)
    try:
        np.testing.assert_array_equal(job.samples()[0].input, expected.input)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "a.ogg"])
def test_a_sound_file_that_is_cut_short_is_malformed(sound_job, tmp_path, name):
    path = write_sound(tmp_path / name, np.random.default_rng(0).normal(0, 0.1, 80_000))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    write_sound(tmp_path / "b.wav", tone(1))
    with pytest.raises(DistcapError, match=rf"{name}: .*on_bad_row=skip"):
        sound_job(tmp_path).samples()
    assert [doc["file"] for doc in sound_job(tmp_path, "data.on_bad_row=skip").docs()] == ["b.wav"]


@pytest.mark.parametrize(
    ("samples", "rate", "name", "problem"),
    [
        (np.zeros(21_601_000, np.int16), 1000, "a.flac", "21,601 seconds is past the limit of 21,600"),
        (np.full(9000, np.nan), 8000, "a.wav", "NaN"),
        (np.zeros(90), 2, "a.wav", "rate of 2 Hz"),
    ],
    ids=["long", "NaN", "slow"],
)
def test_sound_past_a_limit_is_malformed(sound_job, tmp_path, samples, rate, name, problem):
    write_sound(tmp_path / name, samples, rate, subtype="FLOAT" if name == "a.wav" else None)
    with pytest.raises(DistcapError, match=f"{name}: .*{problem}"):
        sound_job(tmp_path).samples()


@pytest.mark.parametrize("start", ["constant", "quiet", "loud"])
def test_an_mp3_that_states_no_length_is_whole_or_malformed(sound_job, tmp_path, start):
    parts = [np.random.default_rng(0).normal(0, 0.2, 44_100), np.zeros(9 * 44_100)]
    options = {"bitrate_mode": "CONSTANT" if start == "constant" else "VARIABLE", "compression_level": 0.5}
    samples = np.concatenate(parts[::-1] if start == "quiet" else parts)
    raw = (path := write_sound(tmp_path / "a.mp3", samples, 44_100, **options)).read_bytes()
    path.write_bytes(b"ID3\3\0\0\0\0\1\0" + bytes(128) + raw[raw.index(b"\xff\xfb", 100) :])
    if start == "loud":
        with pytest.raises(DistcapError, match="only its start would decode"):
            sound_job(path).samples()
    else:  # The encoder's delay is known only from the frame that is gone.
        assert 10 <= len(sound_job(path).samples()[0].input) / 16_000 < 10.06


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "TIFF", "WEBP", "BMP", "wav", "flac", "mp3", "ogg"])
def test_a_damaged_file_decodes_or_is_malformed(tmp_path, format):
    is_sound, random, refused = format.islower(), np.random.default_rng(0), 0
    whole = (
        write_sound(tmp_path / f"a.{format}", tone(0.1)).read_bytes()
        if is_sound
        else encoded(picture(0), format)
    )
    for _ in range(30):
        raw = np.frombuffer(whole, np.uint8).copy()
        raw[random.integers(0, 100, 3)] = random.integers(0, 256, 3)
        try:
            if not is_sound:
                assert decode_image(raw.tobytes()).mode == "RGB"
            elif count := min(16_000, sound_length(raw.tobytes(), 16_000)):
                assert decode_sound(raw.tobytes(), 16_000, 0, count).shape == (count,)
        except Malformed:
            refused += 1
    assert refused


def test_a_failed_read_is_not_taken_for_a_bad_file(sound_job, tmp_path):
    path = write_sound(tmp_path / "a.wav", tone(1))
    job = sound_job(tmp_path, "data.on_bad_row=skip")
    path.unlink()
    with pytest.raises(DistcapError, match="it is gone"):
        job.samples()


def test_sound_in_a_table_as_bytes_or_as_numbers(sound_job, tmp_path):
    soundfile.write(file := io.BytesIO(), tone(1), 16_000, "FLOAT", format="WAV")
    cells = {"bytes": file.getvalue(), "path": "a.wav"}, {"array": tone(1), "sampling_rate": 16_000}
    for cell in cells:
        pq.write_table(pa.table({"audio": [cell], "text": ["la"]}), tmp_path / "a.parquet")
        (sample,) = sound_job(tmp_path, "data.keep='*'").samples()
        np.testing.assert_array_equal(sample.input, tone(1))
        assert sample.json["docs"][0]["columns"] == {"text": "la"}
