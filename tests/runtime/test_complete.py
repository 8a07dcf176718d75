"""A job is complete only if every shard is there, in its own folder, and made from today's inputs."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import distcap
from distcap.runtime import writing
from distcap.storage.hub_cache import may_be_a_path
from tests.support import commands
from tests.support.jobs import make_texts, read_manifest, shard_bytes, write_jsonl

LOADER = """
import torch

def load():
    layer = torch.nn.Linear(32, 32)
    layer.load_state_dict(torch.load("linear.pt"))
    return layer
"""
JOB = {
    "output": "out",
    "model": {"name": "model", "splice": {"site": "resid_post.0", "sae": "sae.npz"}},
    "data": {"source": "data/*.csv", "keep": ["label"]},
    "tokens": {"length": 64, "mode": "truncate"},
    "capture": {"hooks": ["loss"]},
    "shards": {"size": "60kB"},
    "run": {"threads": 1},
}


def write_labels(label):
    Path("data/notes.csv").write_text("text,label\n" + "".join(f"{t},{label}\n" for t in make_texts(40)))


def write_sae(seed):
    encoder = np.random.default_rng(seed).normal(size=(32, 64)).astype(np.float32)
    zeros = {"b_enc": np.zeros(64), "b_dec": np.zeros(32), "threshold": np.zeros(64)}
    np.savez("sae.npz", W_enc=encoder, W_dec=encoder.T / 64, **{k: v.astype("f4") for k, v in zeros.items()})


def retrain_the_model():
    weights = {name: 2 * weight for name, weight in load_file("model/model.safetensors").items()}
    save_file(weights, "model/model.safetensors", {"format": "pt"})


@pytest.fixture(scope="module")
def original(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        shutil.copytree(tiny_model, "model")
        os.mkdir("data")
        write_labels(0)
        write_sae(0)
        Path("job.yaml").write_text(json.dumps(JOB))
        assert distcap.run(JOB)
    # Its plan now names a folder that is gone.
    return folder.rename(folder.with_name("finished-project"))


@pytest.fixture
def project(original, tmp_path, monkeypatch):
    """A finished job with relative paths, in a folder that has been moved since."""
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "project"))


CHANGES = {
    "notes.csv": lambda: write_labels(1),
    "model.safetensors": retrain_the_model,
    "sae.npz": lambda: write_sae(1),
    "chat_template.jinja": lambda: Path("model/chat_template.jinja").write_text("{{ messages }}"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_input_is_named_by_every_command(project, name):
    before = shard_bytes("out")
    CHANGES[name]()
    for command in ("generate job.yaml", "generate job.yaml --show_stats", "plan job.yaml", "status job.yaml",
                    "plan job.yaml --write", "status out", "merge out"):  # fmt: skip
        done = commands.distcap(*command.split())
        assert (done.returncode, name in done.stderr, "is complete" in done.stdout) == (2, True, False), (
            command
        )
    assert json.loads(commands.distcap("status", "out", "--json").stdout)["complete"] is False
    assert shard_bytes("out") == before


def test_inputs_that_are_touched_or_gone_leave_the_job_complete(project):
    def assert_complete():
        for command in ("generate", "status", "merge"):
            done = commands.distcap(command, "job.yaml")
            assert (done.returncode, "is complete" in done.stdout, done.stderr) == (0, True, "")

    for path in ("data/notes.csv", "sae.npz", *Path("model").iterdir()):
        os.utime(path)
    assert_complete()
    for path in ("data/notes.csv", "sae.npz", "model/model.safetensors"):
        os.remove(path)
    assert_complete()
    shutil.rmtree("model")
    assert_complete()


def test_what_cannot_be_told_or_was_not_planned_is_warned_of(project, monkeypatch):
    plan = json.loads(Path("out/job.json").read_text())
    plan["data"]["source"]["files"][0]["digest"] = None  # As for a large source.
    Path("out/job.json").write_text(json.dumps(plan))
    write_labels(1)
    shutil.copy("data/notes.csv", "data/more.csv")
    done = commands.distcap("generate", "job.yaml")
    assert done.returncode == 0
    assert "notes.csv was modified" in done.stderr
    assert "more.csv, which the job was planned without" in done.stderr


def test_a_loader_with_other_weights_is_refused(project, monkeypatch):
    Path("linear_loader.py").write_text(LOADER)
    monkeypatch.syspath_prepend(Path.cwd())
    torch.save(torch.nn.Linear(32, 32).state_dict(), "linear.pt")
    job = ["job.yaml", "output=loaded", "model.splice.sae=null", "model.splice.loader=linear_loader:load"]
    for _ in range(2):
        assert commands.distcap("generate", *job).returncode == 0
    torch.save(torch.nn.Linear(32, 32).state_dict(), "linear.pt")
    for command in ("generate", "plan", "status"):
        done = commands.distcap(command, *job)
        assert (done.returncode, "linear_loader:load returned other weights" in done.stderr) == (2, True)
    # An output alone is not trusted to name code.
    assert "only a command that is given the job" in commands.distcap("status", "loaded").stderr
    os.remove("linear.pt")
    assert commands.distcap("generate", *job).returncode == 0


def test_a_source_on_s3_or_in_another_output_is_checked_too(tiny_model, bucket, minio, tmp_path):
    def tokenise(source, output):
        return commands.distcap(
            "generate",
            f"data.source={source}",
            f"tokens.tokenizer={tiny_model}",
            f"output={tmp_path / output}",
        )

    for text in ("a model reads", "a model waits"):
        minio.fs.pipe(f"{bucket}/a.txt", text.encode())
        shutil.rmtree(tmp_path / "latest", ignore_errors=True)
        assert tokenise(f"{bucket}/a.txt", "latest").returncode == 0
        runs = [tokenise(f"{bucket}/a.txt", "first"), tokenise(tmp_path / "latest", "second")]
        assert [run.returncode for run in runs] == ([0, 0] if "reads" in text else [2, 2])
    assert "(a.txt)" in runs[0].stderr and "other sequences" in runs[1].stderr


def test_a_moved_project_rewrites_the_shards_that_it_lost(project):
    before, manifest = shard_bytes("out"), read_manifest("out")
    for path in Path("out/shards").iterdir():
        path.unlink()
    for command in ("status", "merge"):
        done = commands.distcap(command, "out")
        assert (done.returncode, f"lost {len(before)} finished shards" in done.stderr) == (1, True)
    assert "Share 1 of 2 is done" in commands.distcap("generate", "job.yaml", "--task", "1/2").stdout
    assert "is complete" in commands.distcap("generate", "job.yaml", "--task", "0/2").stdout
    assert (shard_bytes("out"), read_manifest("out")) == (before, manifest)
    assert commands.distcap("verify", "out", "--recompute", 1).returncode == 0


def test_a_shard_that_is_rewritten_with_other_bits_gets_new_records(project, monkeypatch):
    min(Path("out/shards").iterdir()).unlink()
    forward = torch.nn.LayerNorm.forward  # Stands for other hardware.
    monkeypatch.setattr(torch.nn.LayerNorm, "forward", lambda self, rows: forward(self, rows) * 1.001)
    before = read_manifest("out")
    assert distcap.run(JOB | {"run": {"optimize": False}})
    assert read_manifest("out")["shards"][0]["xxh3_128"] != before["shards"][0]["xxh3_128"]
    assert commands.distcap("verify", "out").returncode == 0
    acts = distcap.load("out")
    assert acts.stats("loss").max == max(item["loss"].max() for item in acts)


def test_a_shard_that_was_cut_short_is_not_complete(project):
    os.truncate(min(Path("out/shards").iterdir()), 512)
    for command in ("generate", "status", "merge"):
        done = commands.distcap(command, "job.yaml")
        assert (done.returncode, "verify --repair" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    "source", [["."], ["*.jsonl", "b/*.jsonl"], ["../work/b", "a.jsonl"], ["b/a.jsonl", "FIXED"]]
)
def test_any_relative_source_follows_its_project(source, tiny_model, tmp_path, monkeypatch):
    for seed, name in enumerate(["old/work/a.jsonl", "old/work/b/a.jsonl", "fixed/a.jsonl"]):
        write_jsonl(tmp_path / name, make_texts(30, seed))
    source = [entry.replace("FIXED", str(tmp_path / "fixed")) for entry in source]
    job = {"output": "../out", "data": {"source": source}, "tokens": {"tokenizer": str(tiny_model)}}
    monkeypatch.chdir(tmp_path / "old/work")
    assert distcap.run(job)
    before = shard_bytes("../out")
    shutil.rmtree("../out/shards")
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new") / "work")
    assert distcap.run(job)
    assert shard_bytes("../out") == before


def test_a_missing_local_model_is_not_sent_to_the_hub(project):
    shutil.rmtree("out/shards")
    os.rename("model", "elsewhere")
    done = commands.distcap("generate", "job.yaml")
    assert (done.returncode, "there is no folder" in done.stderr, "login" in done.stderr) == (2, True, False)


@pytest.mark.parametrize(("name", "said"), [("model/old", "there is no folder"), ("old", "neither a folder")])
def test_a_missing_model_is_not_waited_for_offline(project, monkeypatch, name, said):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    done = commands.distcap("plan", "job.yaml", "output=new", f"model.name={name}", "run.retry_seconds=1")
    assert (done.returncode, said in done.stderr, "login" in done.stderr) == (2, True, False)


def test_a_model_beside_the_job_file_is_pointed_out(project, monkeypatch):
    job_file = os.path.abspath("job.yaml")
    assert "beside the job file" not in commands.distcap("status", job_file).stderr
    monkeypatch.chdir("..")
    assert "model is a folder beside the job file" in commands.distcap("status", job_file).stderr


@pytest.mark.parametrize("name", ["gpt2/", "my models/gpt2", "gpt2"])
def test_a_login_is_not_the_cure_for_a_name_that_no_private_repository_has(name):
    assert may_be_a_path(name) and not may_be_a_path("owner/gpt2")


@pytest.mark.parametrize("replaced", [False, True])
def test_a_rank_stops_when_its_output_is_moved_or_replaced(replaced, place, cases, monkeypatch):
    case, other, commit = cases("small"), cases("tokens"), writing.Writing._commit
    once, theirs = iter([True]), {"job.json": other.files["job.json"]} if replaced else {}
    monkeypatch.setattr("distcap.storage.folder.Folder.commits_at_once", 1)
    monkeypatch.setattr("distcap.storage.s3.folder.S3Folder.commits_at_once", 1)

    def commit_then_move(self, shard):
        commit(self, shard)
        if next(once, False):
            if place.url.startswith("s3://"):
                place.fs.rm(place.root, recursive=True)
            else:
                os.rename(place.root, f"{place.root}-moved")
            for path, content in theirs.items():
                place.fs.makedirs(place.root, exist_ok=True)
                place.fs.pipe(f"{place.root}/{path}", content)

    monkeypatch.setattr(writing.Writing, "_commit", commit_then_move)
    done = commands.distcap("generate", case.file, f"output={place.url}")
    assert (done.returncode, "was moved, removed or given another plan" in done.stderr) == (1, True)
    assert [path for path in place.sizes("") if "shards/" in path or "job" in path] == list(theirs)


def test_a_rank_records_its_libraries_and_device(reference):
    (record,) = (json.loads(path.read_text()) for path in reference.glob("logs/*.json"))
    assert record["versions"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert record["versions"]["transformers"] == transformers.__version__
    assert record["versions"]["distcap"] == json.loads((reference / "job.json").read_text())["distcap"]
    assert (record["device"], record["attention"]) == ("cpu", "tiled")


def test_the_final_merge_leaves_no_part_file(project):
    os.remove("out/manifest.json")
    for name in ("000003.abc.json", "train-00000-000001.tar", "share-0-of-1.log"):
        Path(f"out/.staging/0123-{name}.part").write_text("left by a killed rank")
    assert commands.distcap("merge", "out").returncode == 0
    assert list(Path("out").rglob("*.part")) == []
