"""Outputs of images and sound through locate, frame, show, stats, the report and the exports."""

import base64
import io
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import datasets
import h5py
import matplotlib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import distcap as package
from distcap.inspection import report
from tests.inspection.test_report import write_page
from tests.support.commands import distcap
from tests.support.jobs import read_manifest
from tests.support.media_models import RATE, plain_pass, save_media_family, write_clips
from tests.support.saes import random_weights, save_sparsify

HOOK = "resid_post.1"
SPECIAL, HEIGHT, WIDTH = 5, 3, 5
"""A class token and four registers, and then the patches of 24 by 40 pixels."""
FRAMES = [50, 150, 25]
"""Of a clip of 1 s, and of the chunks of one of 3.5 s. The model pads each to 150."""


class Captured(NamedTuple):
    output: Path
    job: dict
    states: list
    """Of a plain pass, for each sample."""


def captured(folder, family, items, **sections):
    model, processor = save_media_family(family, folder / "model")
    job = {
        "output": str(folder / "run"),
        "model": {"name": str(folder / "model")},
        "data": {"source": str(folder / "files"), "shuffle": False},
        "capture": {"hooks": [HOOK]},
    } | sections
    package.run(job)
    return Captured(folder / "run", job, [plain_pass(model, processor, item)[0][2] for item in items])


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Each of one colour, but for a white rim that the processor crops off."""
    folder = tmp_path_factory.mktemp("photos")
    (folder / "files").mkdir()
    images = [Image.new("RGB", (44, 44), "white") for _ in range(3)]
    for number, image in enumerate(images):
        image.paste((100 * number, 40, 200), (0, 8, 44, 36))
        image.save(folder / "files" / f"<b>{number}.png")
    return captured(folder, "DINOv2 with registers", images)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    short, long = write_clips(folder / "files", [RATE, 7 * RATE // 2])
    chunks = [short, long[: 3 * RATE], long[3 * RATE :]]
    return captured(folder, "Whisper", chunks, tokens={"mode": "chunk"})


def variant(of, folder, **sections):
    package.run(of.job | {"output": str(folder / "run")} | sections)
    return folder / "run"


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr(report, "draw_plots", lambda *arguments: [])


def norms(states):
    return np.linalg.norm(states, axis=-1)


def shown(output, *flags):
    done = distcap("show", output, *flags)
    assert done.returncode == 0, done.stderr
    return done.stdout


def embedded(page, alt):
    return Image.open(io.BytesIO(base64.b64decode(page.plots[alt].partition(",")[2])))


def test_a_row_of_an_image_has_its_file_and_patch(photos):
    acts = package.load(photos.output)
    patches = [None] * SPECIAL + [(row, column) for row in range(HEIGHT) for column in range(WIDTH)]
    expected = [(f"<b>{number}.png", patch) for number in range(3) for patch in patches]
    origins = map(acts.locate, range(len(expected)))
    assert [(origin.doc["file"], origin.patch) for origin in origins] == expected
    lines = acts.frame()[["file", "patch_row", "patch_column"]].itertuples(index=False)
    assert [(file, None if pd.isna(row) else (row, column)) for file, row, column in lines] == expected
    content = acts.frame(skip_special=True)
    assert content["position"].tolist() == list(range(SPECIAL, len(patches))) * 3
    rows = np.concatenate([states[SPECIAL:] for states in photos.states])
    assert_allclose(acts.arrays(HOOK, skip_special=True), rows, atol=1e-4)
    assert_allclose(acts.stats(HOOK, skip_special=True).mean, rows.mean(0), atol=1e-4)


def test_a_row_of_sound_has_its_time_in_the_file_and_padding_none(clips):
    acts = package.load(clips.output)
    times = np.full((3, 150), np.nan)
    for sample, (start, frames) in enumerate(zip((0, 0, 3), FRAMES, strict=True)):
        times[sample, :frames] = start + 0.02 * np.arange(frames)
    assert_allclose(acts.frame()["time"], times.ravel())
    assert_allclose(np.array([acts.locate(row).time for row in range(450)], float), times.ravel())
    content = acts.frame(skip_special=True)
    assert_allclose(content["time"], times[~np.isnan(times)])
    assert content["file"].tolist() == ["0.wav"] * 50 + ["1.wav"] * 175


def test_a_pool_of_sound_is_at_its_chunks_start(clips, tmp_path):
    output = variant(clips, tmp_path, capture={"hooks": [HOOK], "positions": "mean"})
    acts = package.load(output)
    assert acts.frame()["time"].tolist() == [acts.locate(row).time for row in range(3)] == [0, 0, 3]
    (figure,) = re.findall(r"from 3 s\n.*for the mean row: (\S+)\n$", shown(output, "--sample", 2))
    assert float(figure) == pytest.approx(norms(clips.states[2][:25].mean(0)), 1e-3)


def test_each_hook_of_a_convolution_has_its_own_grid(photos, tmp_path):
    save_media_family("ResNet", tmp_path / "model")
    hooks = [{"module": "encoder.stages.0"}, {"module": "encoder.stages.1"}]
    acts = package.load(
        variant(photos, tmp_path, model={"name": tmp_path / "model"}, capture={"hooks": hooks})
    )
    assert [acts.locate(13, hook=hook).patch for hook in acts.hooks] == [(1, 5), (3, 1)]
    assert [acts.frame(hook)["patch_column"].max() for hook in acts.hooks] == [7, 3]


@pytest.mark.parametrize("columns", [200, 24])
def test_show_prints_the_grid_in_blocks_that_fit(photos, columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    head, *blocks = shown(photos.output, "--sample", 1).split("\n\n")
    expected = norms(photos.states[1])
    assert "<b>1.png" in head
    assert_allclose(np.array(re.findall(r"no patch: (\S+)", head), float), expected[:SPECIAL], 1e-3)
    grid = np.hstack([np.loadtxt(block.splitlines()[1:])[:, 1:] for block in blocks])
    assert_allclose(grid, expected[SPECIAL:].reshape(HEIGHT, WIDTH), 1e-3)
    assert max(len(line) for block in blocks for line in block.splitlines()) <= columns


def test_show_prints_times_and_leaves_out_padding(clips):
    head, *blocks = shown(clips.output, "--sample", 2).split("\n\n")
    assert "without 125 frames of padding" in head
    pairs = [block.splitlines() for block in blocks]
    assert [time for times, _ in pairs for time in times.split()[1:]] == [f"3.{2 * n:02}" for n in range(25)]
    figures = [float(figure) for _, line in pairs for figure in line.split()]
    assert_allclose(figures, norms(clips.states[2][:25]), 1e-3)


def test_top_names_patches_and_times_and_skips_what_is_special(photos, clips):
    values = np.stack(photos.states)[:, SPECIAL:, 3].reshape(3, HEIGHT, WIDTH)
    found = shown(photos.output, "--channel", 3, "--top", 99, "--skip-special")
    places = [tuple(map(int, hit)) for hit in re.findall(r"<b>(\d).png, patch \((\d), (\d)\)", found)]
    assert "the 45 largest" in found
    assert_allclose([values[place] for place in places], np.sort(values, axis=None)[::-1], atol=1e-4)

    found = shown(clips.output, "--channel", 3, "--top", 450, "--skip-special")
    times = sorted(float(time) for time in re.findall(r"\(1.wav, at (\S+) s\)", found))
    assert "the 225 largest" in found
    assert_allclose(times, 0.02 * np.arange(175))


def test_the_report_lays_the_norms_over_the_image_as_the_model_saw_it(photos, tmp_path):
    page = write_page(photos.output, tmp_path / "page.html")
    assert "<b>2.png" in page.text and "could not be read" not in page.words
    colours = matplotlib.colormaps["inferno"](np.arange(256), bytes=True).astype(int)
    for number, states in enumerate(photos.states):
        picture = np.asarray(embedded(page, f"sample {number}"))
        assert_allclose(picture, np.broadcast_to([100 * number, 40, 200], (24, 40, 3)), atol=3)
        heat = np.asarray(embedded(page, f"heat map of sample {number}"))
        assert heat.shape[:2] == (HEIGHT, WIDTH)
        levels = np.abs(heat.reshape(-1, 1, 4) - colours).sum(-1).argmin(-1)
        expected = norms(states[SPECIAL:])
        second = np.sort(expected)[-2]
        assert_allclose(levels / 255, np.interp(expected, [expected.min(), second], [0, 1]), atol=0.01)


def test_the_report_says_which_file_is_gone_and_what_gives_heat_maps(photos, tmp_path):
    files = shutil.copytree(photos.job["data"]["source"], tmp_path / "files")
    data = {"source": files, "shuffle": False}
    output = variant(photos, tmp_path, data=data, capture={"hooks": [HOOK], "positions": "first"})
    (files / "<b>1.png").unlink()
    page = write_page(output, tmp_path / "page.html")
    assert list(page.plots) == ["sample 0", "sample 2"]
    assert re.search(r"could not be read: \S*<b>1.png", page.words)
    assert "For heat maps, capture" in page.words


def test_images_that_were_in_memory_leave_only_their_heat_maps(photos, tmp_path):
    package.capture(photos.job["model"]["name"], [Image.new("RGB", (9, 9))], HOOK, output=tmp_path / "run")
    page = write_page(tmp_path / "run", tmp_path / "page.html")
    assert list(page.plots) == ["heat map of sample 0"]
    assert "handed to distcap.capture in memory" in page.words


def test_skipping_every_class_token_gets_a_warning(photos, tmp_path, caplog):
    acts = package.load(variant(photos, tmp_path, capture={"hooks": [HOOK], "positions": "first"}))
    assert (len(acts.arrays(HOOK)), len(acts.arrays(HOOK, skip_special=True))) == (3, 0)
    assert caplog.text.count("skip_special leaves no row") == 1


def test_the_report_fetches_remote_images_only_for_the_readers_own_job(photos, minio, bucket, tmp_path):
    minio.fs.put(photos.job["data"]["source"], f"{bucket}/files", recursive=True)
    job = photos.job | {"output": str(tmp_path / "run"), "data": {"source": f"{bucket}/files"}}
    (tmp_path / "job.yaml").write_text(repr(job))
    package.run(job)
    page = write_page(tmp_path / "run", tmp_path / "page.html")
    assert "give the job in place of its output" in page.words
    assert list(page.plots) == [f"heat map of sample {number}" for number in range(3)]
    assert "sample 2" in write_page(tmp_path / "job.yaml", tmp_path / "page.html").plots


def test_a_latents_top_contexts_are_patches(photos, tmp_path):
    sae = save_sparsify(tmp_path / "sae", random_weights(24, 16), k=4)
    output = variant(photos, tmp_path, capture={"hooks": [{"site": HOOK, "sae": sae, "name": "latents"}]})
    words = write_page(output, tmp_path / "page.html").words.partition("Top contexts")[2]
    assert len(re.findall(r"sample \d <b>\d.png, patch", words)) == len(re.findall(r"sample \d", words)) > 0


def test_stats_counts_documents_and_rows_but_no_tokens(clips):
    words = " ".join(distcap("stats", clips.output).stdout.split())
    assert "documents sequences shards size train 2 3 " in words
    assert f"{HOOK} 24 float32 450 " in words


def test_a_tables_images_are_named_and_shards_of_broken_ones_are_passed_over(photos, tmp_path):
    good = sorted(map(str, Path(photos.job["data"]["source"]).iterdir()))
    (tmp_path / "broken.png").write_bytes(Path(good[0]).read_bytes()[:60])
    paths = [good[0], *[str(tmp_path / "broken.png")] * 1200, *good[1:]]
    pd.DataFrame({"image": paths}).to_csv(tmp_path / "table.csv", index=False)
    data = {"source": tmp_path / "table.csv", "shuffle": False, "on_bad_row": "skip"}
    output = variant(photos, tmp_path, data=data)
    assert 0 in [shard["sequences"] for shard in read_manifest(output)["shards"]]
    lines = package.load(output).frame()[["file", "row", "path"]].drop_duplicates().to_numpy().tolist()
    assert lines == [["table.csv", row, path] for row, path in zip((0, 1201, 1202), good, strict=True)]
    assert good[1] in shown(output, "--sample", 1)
    assert "the 60 largest" in shown(output, "--top", 99)
    assert "sample 2" in write_page(output, tmp_path / "page.html").plots
    assert distcap("export", output, "--format", "hdf5", "--to", tmp_path / "a.h5").returncode == 0


def test_exports_hold_the_rows_and_their_positions(photos, clips, tmp_path):
    assert distcap("export", photos.output, "--format", "hdf5", "--to", tmp_path / "a.h5").returncode == 0
    with h5py.File(tmp_path / "a.h5") as file:
        assert_allclose(file["activations"], np.stack(photos.states), atol=1e-4)
    output = variant(clips, tmp_path, capture={"hooks": [HOOK], "positions": "content"})
    assert distcap("export", output, "--format", "datasets", "--to", tmp_path / "set").returncode == 0
    rows = datasets.load_from_disk(tmp_path / "set").with_format("numpy")
    for row, states, frames in zip(rows, clips.states, FRAMES, strict=True):
        assert row[f"{HOOK}.positions"].tolist() == list(range(frames))
        assert_allclose(row[HOOK], states[:frames], atol=1e-4)


@pytest.mark.parametrize("format", ["saelens", "tokens", "delphi", "speculators", "specforge"])
def test_formats_of_tokens_refuse(photos, format, tmp_path):
    done = distcap("export", photos.output, "--format", format, "--to", tmp_path / "out.npy")
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert re.search("has no tokens|an SAE's latents|language model's", " ".join(done.stderr.split()))
