"""Whole jobs on images and sound: ranks, reruns, budgets, files that do not decode, and checking."""

import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import webdataset
from PIL import Image

import distcap
from distcap.data.stream.media import MediaDecoder
from distcap.errors import DistcapError
from distcap.job.overrides import overridden
from tests.support import commands
from tests.support.jobs import log_versions, read_manifest, read_samples, shard_bytes
from tests.support.media import encoded, picture, tone, write_images, write_sound
from tests.support.media_models import plain_pass, save_media_family

HOOK = "resid_post.1"


def saved(family, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, *save_media_family(family, folder)


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return saved("ViT", tmp_path_factory)


@pytest.fixture(scope="module")
def wav2vec2(tmp_path_factory):
    return saved("wav2vec2", tmp_path_factory)


@pytest.fixture
def job(vit, tmp_path):
    """Over `photos`, in shards of three images."""

    def job(output, *overrides):
        settings = {
            "output": str(tmp_path / output),
            "model": {"name": str(vit[0])},
            "data": {"source": str(tmp_path / "photos"), "keep": "label"},
            "capture": {"hooks": HOOK, "positions": "content"},
            "shards": {"size": "16kB"},
        }
        return overridden(settings, overrides)

    return job


def run_share(job, rank, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("RANK", str(rank))
        patch.setenv("WORLD_SIZE", "2")
        return distcap.run(job)


def files_of(output):
    return [sample["json"]["docs"][0]["file"] for sample in read_samples(output)]


def verified(output):
    done = commands.distcap("verify", output, "--recompute", 3)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_difference_names_the_pillow_that_resized_otherwise(job, tmp_path, monkeypatch):
    write_images(tmp_path / "photos", 2)
    with monkeypatch.context() as patch:
        resize = Image.Image.resize
        patch.setattr(Image.Image, "resize", lambda image, size, **_: resize(image, size, Image.NEAREST))
        assert distcap.run(job("out"))
    (log,) = (tmp_path / "out").glob("logs/*.json")
    assert json.loads(log.read_text())["versions"]["pillow"] == Image.__version__
    log_versions(tmp_path / "out", pillow="1.0")
    done = commands.distcap("verify", tmp_path / "out", "--recompute", 2)
    assert (done.returncode, f"with pillow 1.0 (here {Image.__version__})" in done.stderr) == (1, True)


def test_two_ranks_decode_their_own_files_and_give_one_ranks_bytes(job, vit, tmp_path, monkeypatch):
    images = write_images(tmp_path / "photos", 20)
    assert distcap.run(job("one"))
    for sample in read_samples(tmp_path / "one"):
        states, _ = plain_pass(*vit[1:], images[sample["json"]["docs"][0]["file"]])
        np.testing.assert_allclose(sample[f"{HOOK}.npy"], states[2][1:], atol=1e-4)
    assert not run_share(job("two"), 0, monkeypatch)
    first, opened, image = files_of(tmp_path / "two"), [], MediaDecoder.image
    monkeypatch.setattr(MediaDecoder, "image", lambda *a: opened.append(a[1].content.name) or image(*a))
    assert run_share(job("two"), 1, monkeypatch)
    assert first and opened and sorted(first + opened) == sorted(images)
    count = len(list(tmp_path.glob("two/shards/*.tar")))
    assert f"is complete: {count} shard" in commands.distcap("status", tmp_path / "two").stdout
    assert shard_bytes(tmp_path / "two") == shard_bytes(tmp_path / "one")
    verified(tmp_path / "two")


@pytest.mark.slow
def test_files_that_do_not_decode_move_no_cut(job, vit, tmp_path, monkeypatch):
    write_images(tmp_path / "photos", 20)
    distcap.run(job("whole"))
    order, counts = (
        files_of(tmp_path / "whole"),
        [s["sequences"] for s in read_manifest(tmp_path / "whole")["shards"]],
    )
    assert counts == [3] * 6 + [2]
    bad = [*order[6:9], order[10], *order[18:]]  # A shard in the middle, part of one, and the last.
    for name in bad:
        (tmp_path / "photos" / name).write_bytes(encoded(picture(1))[:300])
    with pytest.raises(DistcapError, match=f"{order[6]}: the image does not decode"):
        distcap.run(job("stopped"))
    skipping = "data.on_bad_row=skip"
    assert distcap.run(job("stopped", skipping)) and distcap.run(job("one", skipping))
    assert [run_share(job("two", skipping), rank, monkeypatch) for rank in (1, 0)] == [False, True]
    assert shard_bytes(tmp_path / "one") == shard_bytes(tmp_path / "two") == shard_bytes(tmp_path / "stopped")
    manifest, good = read_manifest(tmp_path / "two"), [name for name in order if name not in bad]
    assert [shard["sequences"] for shard in manifest["shards"]] == [3, 3, 0, 2, 3, 3, 0]
    assert (manifest["dropped"]["malformed"], manifest["totals"]["train"]["docs"]) == (6, 14)
    sizes = sum((tmp_path / "photos" / name).stat().st_size for name in good)
    assert files_of(tmp_path / "two") == good and manifest["totals"]["train"]["source_bytes"] == sizes

    # A rerun starts at the shard before a lost one: here an empty one, and one with a gap.
    for number in (3, 4):
        (tmp_path / "two" / manifest["shards"][number]["path"]).unlink()
        assert distcap.run(job("two", skipping))
    assert shard_bytes(tmp_path / "two") == shard_bytes(tmp_path / "one")
    verified(tmp_path / "two")

    acts, rows = (
        distcap.load(tmp_path / "two"),
        np.concatenate([s[f"{HOOK}.npy"] for s in read_samples(tmp_path / "two")]),
    )
    np.testing.assert_array_equal(acts.arrays(HOOK), rows)
    assert list(acts.frame()["file"][::16]) == good and acts.locate(6 * 16).doc["file"] == good[6]
    assert len(acts[6][HOOK]) == 16 and sum(map(len, acts.batches(HOOK, 16, skip_special=True))) == len(rows)
    assert sum(map(len, distcap.stream(job("unused", skipping), 16))) == len(rows)
    for command in (
        ["show"],
        ["stats"],
        ["report", "--to", tmp_path / "report.html"],
        ["export", "--format", "datasets", "--to", tmp_path / "x"],
    ):
        done = commands.distcap(command[0], tmp_path / "two", *command[1:])
        assert done.returncode == 0, done.stderr


def test_a_budget_that_bad_files_used_up_is_told_of_and_its_empty_shard_is_read(job, tmp_path, caplog):
    write_images(tmp_path / "photos", 12)
    distcap.run(job("whole"))
    order, output = files_of(tmp_path / "whole"), tmp_path / "out"
    for name in order[:3]:
        (tmp_path / "photos" / name).write_bytes(b"")
    (file := tmp_path / "job.yaml").write_text(json.dumps(job("out", "data.on_bad_row=skip")))
    done = commands.distcap("generate", file, "data.max_docs=8")
    said = done.stdout + done.stderr + caplog.text
    assert "there are 5 of 8 documents" in said and "It uses up its part of the budget" in said
    assert commands.distcap("generate", file, "data.max_docs=11").returncode == 0
    assert files_of(output) == order[3:11]

    shards = sorted(map(str, (output / "shards").iterdir()))
    assert not list(webdataset.WebDataset(shards[:1], shardshuffle=False, empty_check=False))
    assert len(list(datasets.load_dataset(str(output), split="train", streaming=True))) == 8
    export = ["export", "--format", "datasets", "--to", tmp_path / "exported"]
    for name, *options in (
        ["status"],
        ["merge"],
        ["verify", "--recompute", 8],
        ["show"],
        ["stats"],
        export,
    ):
        done = commands.distcap(name, output, *options)
        assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_images_and_sound_under_the_launcher_and_streamed(job, wav2vec2, tmp_path):
    write_images(tmp_path / "photos", 14)
    (tmp_path / "photos/cat/bad.png").write_text("<html>")
    for number in range(6):
        write_sound(tmp_path / f"clips/{number}.flac", tone(0.3 + number / 4, 22_050, 200 + number), 22_050)
    sound = (
        f"model.name={wav2vec2[0]}",
        f"data.source={tmp_path}/clips",
        "tokens.mode=chunk",
        "tokens.length=25",
    )
    # Rounding follows the number of threads, and two ranks would each have half of them.
    cases = {"images": ["data.on_bad_row=skip", "run.threads=1"], "sound": [*sound, "run.threads=1"]}
    jobs = [job(f"{name}-two", *keys) for name, keys in cases.items()]
    (script := tmp_path / "both.py").write_text(
        f"import distcap\nfor job in {jobs!r}:\n    distcap.run(job)\n"
    )
    done = commands.launch("accelerate", "launch", "--multi_gpu", "--num_processes", 2, script)
    assert done.returncode == 0, done.stderr
    for name, keys in cases.items():
        distcap.run(job(f"{name}-one", *keys))
        assert shard_bytes(tmp_path / f"{name}-two") == shard_bytes(tmp_path / f"{name}-one")
        logs = [json.loads(path.read_text()) for path in (tmp_path / f"{name}-two/logs").glob("*-of-2.json")]
        assert {log["share"] for log in logs} == {0, 1}
    stored = np.concatenate([sample[f"{HOOK}.npy"] for sample in read_samples(tmp_path / "sound-one")])
    streamed = torch.cat(list(distcap.stream(job("unused", *sound), 16)))
    distances = torch.cdist(streamed.double(), torch.from_numpy(stored).double())
    assert (
        streamed.shape == stored.shape and distances.amin(0).max() < 1e-3 and distances.amin(1).max() < 1e-3
    )


def test_a_budget_is_raised_and_changes_are_noticed(job, vit, tmp_path):
    write_images(tmp_path / "photos", 20)
    model = shutil.copytree(vit[0], tmp_path / "model")
    keys = f"model.name={model}", "data.validation_tokens=40", "data.lanes=2"
    distcap.run(job("out", *keys, "data.max_docs=5"))
    before = shard_bytes(tmp_path / "out")
    distcap.run(raised := job("out", *keys, "data.max_docs=12"))
    held_out = [sample["json"]["docs"][0]["file"] for sample in read_samples(tmp_path / "out", "validation")]
    assert before.items() < shard_bytes(tmp_path / "out").items()
    assert len(held_out) == 3 and len({*files_of(tmp_path / "out"), *held_out}) == 15
    settings = json.loads((model / "preprocessor_config.json").read_text())
    (model / "preprocessor_config.json").write_text(json.dumps(settings | {"do_normalize": False}))
    picture(30).save(tmp_path / "photos/cat/000.png")
    with pytest.raises(DistcapError, match=r"cat/000.png.*preprocessor_config.json"):
        distcap.run(raised)


def test_a_mixture_of_folders(job, tmp_path):
    write_images(tmp_path / "photos", 16)
    parts = [
        {"name": name, "weight": w, "source": f"{tmp_path}/photos/{name}"}
        for name, w in (("cat", 3), ("dog", 1))
    ]
    distcap.run(job("out") | {"data": {"mix": parts, "max_docs": 8, "keep": "label"}})
    docs = [sample["json"]["docs"][0] for sample in read_samples(tmp_path / "out")]
    assert (
        [doc["source"] for doc in docs]
        == [doc["columns"]["label"] for doc in docs]
        == ["cat"] * 6 + ["dog"] * 2
    )
    verified(tmp_path / "out")


@pytest.mark.slow
def test_chunks_of_sound_on_two_ranks(job, wav2vec2, tmp_path, monkeypatch):
    for number in range(6):
        write_sound(tmp_path / f"photos/{number}.flac", tone(0.3 + number / 4, 22_050, 200 + number), 22_050)
    (tmp_path / "photos/bad.wav").write_text("<html>")
    keys = f"model.name={wav2vec2[0]}", "tokens.mode=chunk", "tokens.length=25", "data.on_bad_row=skip"
    distcap.run(job("one", *keys))
    assert [run_share(job("two", *keys), rank, monkeypatch) for rank in (0, 1)] == [False, True]
    assert shard_bytes(tmp_path / "two") == shard_bytes(tmp_path / "one")
    manifest = read_manifest(tmp_path / "two")
    assert (manifest["totals"]["train"]["docs"], manifest["dropped"]["malformed"]) == (6, 1)
    seconds = sum(sample["json"]["docs"][0]["seconds"] for sample in read_samples(tmp_path / "two"))
    assert seconds == pytest.approx(5.55, abs=1e-3)
    verified(tmp_path / "two")


@pytest.mark.parametrize("given", ["images", "dicts", "dataset", "paths", "module"])
def test_capture_takes_images(vit, tmp_path, given):
    folder, model, processor = vit
    images = [picture(3), picture(0).convert("L"), picture(7).convert("RGBA")]
    paths = [tmp_path / name for name in ("c.png", "a.png", "b.png")]
    for path, image in zip(paths, images, strict=True):
        image.save(path)
    documents = {
        "dicts": [{"photo": Image.open(path), "n": 1} for path in paths],
        "dataset": datasets.Dataset.from_dict({"image": images, "caption": list("abc")}),
        "paths": paths,
    }.get(given, images)
    lent = {"tokenizer": processor} if given == "module" else {}
    acts = distcap.capture(model if lent else folder, documents, HOOK, positions="first", **lent)
    expected = [plain_pass(model, processor, image.convert("RGB"))[0][2][0] for image in images]
    np.testing.assert_allclose(acts.arrays(HOOK), expected, atol=1e-4)


def test_capture_takes_sound_and_finds_a_modules_processor(wav2vec2, tmp_path):
    folder, model, processor = wav2vec2
    clips = [tone(0.5), tone(0.2, hertz=900)]
    cells = [
        {"bytes": write_sound(tmp_path / "a.wav", c, subtype="FLOAT").read_bytes(), "path": "a.wav"}
        for c in clips
    ]
    table = datasets.Dataset.from_dict({"audio": cells}).data.table
    dataset = datasets.Dataset(
        table, datasets.DatasetInfo(features=datasets.Features(audio=datasets.Audio()))
    )
    expected = np.concatenate([plain_pass(model, processor, clip)[0][2] for clip in clips])
    loaded = type(model).from_pretrained(folder)
    for documents in (dataset, [{"array": torch.tensor(clip), "sampling_rate": 16_000} for clip in clips]):
        np.testing.assert_allclose(distcap.capture(loaded, documents, HOOK).arrays(HOOK), expected, atol=1e-4)
    with pytest.raises(DistcapError, match=r"documents\[1\]: the sound does not decode"):
        distcap.capture(loaded, [cells[0], Path(folder / "model.safetensors").read_bytes()[:99]], HOOK)
