"""format-1/ holds outputs that the first release wrote. Never regenerate or edit them.

`complete` has every store. `half` is the same job with gaps, unended lanes, and a receipt with no tar.
Their plans name the model and the source under /PROJECT, which stands for wherever they are copied to.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import distcap
from distcap.job.fingerprint import fingerprint
from tests.support import commands
from tests.support.jobs import read_manifest, read_samples, shard_bytes


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "project"))
    for record in ("complete/job.json", "complete/manifest.json", "half/job.json"):
        Path(record).write_text(Path(record).read_text().replace("/PROJECT", str(Path.cwd())))


@torch.no_grad()
def plain_pass(model, tokens):
    """Every hook of job.yaml, from the model's own modules."""
    blocks, seen = model.transformer.h, {}
    modules = {
        "resid_post.0": blocks[0],
        "resid_post.1": blocks[1],
        "attn_out.0": blocks[0].attn,
        "mlp_gate.0": blocks[0].mlp.c_fc,
        "mlp_hidden.0": blocks[0].mlp.act,
        "mlp_hidden.1": blocks[1].mlp.act,
    }
    handles = [
        m.register_forward_hook(lambda _, __, out, n=n: seen.update({n: out})) for n, m in modules.items()
    ]
    logits = model(tokens[None]).logits[0].log_softmax(-1)
    for handle in handles:
        handle.remove()
    rows = {name: (out[0] if isinstance(out, tuple) else out)[0] for name, out in seen.items()}
    loss = torch.cat([torch.zeros(1), -logits[:-1].gather(1, tokens[1:, None])[:, 0]])
    return rows | {"logits": logits, "loss": loss[:, None]}


def assert_rows_are_the_models(output):
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    for split, sequences in (("train", 18), ("validation", 2)):
        acts = distcap.load(output, split)
        assert len(acts) == sequences
        for item in acts:
            plain = {
                name: rows[item["positions"]] for name, rows in plain_pass(model, item["tokens"]).items()
            }
            errors = {
                "resid_post.0": 1e-4,
                "loss": 1e-4,
                "resid_post.1": 2e-3,
                "attn_out.0": 8e-3,
                "mlp_hidden.0": 8e-3,
            }
            for name, error in errors.items():
                assert (item[name] - plain[name]).abs().max() <= error * plain[name].abs().max(), name
            assert torch.equal(item["mlp_gate.0"], plain["mlp_gate.0"] > 0)
            hidden = plain["mlp_hidden.1"]
            kept = hidden * (hidden.abs() >= hidden.abs().topk(4).values[:, -1:])
            torch.testing.assert_close(item["mlp_hidden.1"], kept, atol=1e-4, rtol=0)
            torch.testing.assert_close(
                tuple(item["logits"]), tuple(plain["logits"].topk(3)), atol=1e-4, rtol=0
            )


def test_the_job_keeps_its_fingerprint():
    assert fingerprint(distcap.Job.from_file("job.yaml")) == read_manifest("complete")["fingerprint"]


def test_the_complete_output_opens_whole():
    assert_rows_are_the_models("complete")
    acts = distcap.load("complete")
    rows = torch.cat(list(acts.batches("resid_post.0", 50)))
    torch.testing.assert_close(acts.stats("resid_post.0").mean, rows.mean(0))
    assert set(acts.column("label")) == {0, 1}
    for command in (
        ["verify", "--recompute", 3],
        ["status"],
        ["stats"],
        ["merge"],
        ["show", "--hook", "loss"],
    ):
        done = commands.distcap(command[0], "complete", *command[1:])
        assert done.returncode == 0, done.stderr
    assert distcap.run(distcap.Job.from_file("job.yaml"))


def test_the_half_finished_output_resumes():
    before = shard_bytes("half")
    assert len(distcap.load("half", partial=True)) == len(read_samples("half"))
    assert distcap.run(distcap.Job.from_file("job.yaml", ["output=half"]))
    assert before.items() < shard_bytes("half").items()
    assert shard_bytes("half").keys() == shard_bytes("complete").keys()
    for split in ("train", "validation"):
        for ours, theirs in zip(read_samples("half", split), read_samples("complete", split), strict=True):
            assert (ours["__key__"], ours["json"]["docs"]) == (theirs["__key__"], theirs["json"]["docs"])
            np.testing.assert_array_equal(ours["tokens.npy"], theirs["tokens.npy"])
    assert read_manifest("half")["totals"] == read_manifest("complete")["totals"]
    assert_rows_are_the_models("half")
    assert commands.distcap("verify", "half").returncode == 0


def test_a_released_output_grows_along_its_own_lanes():
    """`grown` starts from the released plan of `complete`, with a budget of four sequences a lane."""
    grown = shutil.copytree("complete", Path("grown"))
    job = distcap.Job.from_file("job.yaml", ["output=grown", "data.max_tokens=128"])
    for path in [*grown.glob("receipts/*/*"), *grown.glob("shards/*")]:
        path.unlink()
    (grown / "manifest.json").unlink()

    def with_budget(plan):
        plan["fingerprint"], plan["job"]["data"]["max_tokens"] = fingerprint(job), 128
        for lane in plan["data"]["lanes"]:
            lane["budgets"]["train"] = 64

    edit("grown/job.json", with_budget)
    assert distcap.run(job)
    assert json.loads(Path("grown/job.json").read_text())["algorithm"] == 1
    for budget, sequences in (("176", 11), ("null", 18)):
        before = shard_bytes("grown")
        assert distcap.run(distcap.Job.from_file("job.yaml", ["output=grown", f"data.max_tokens={budget}"]))
        assert before.items() < shard_bytes("grown").items()
        assert len(distcap.load("grown")) == sequences
    ours, theirs = ({s["__key__"]: s["json"] for s in read_samples(name)} for name in ("grown", "complete"))
    assert ours == theirs
    assert json.loads(Path("grown/job.json").read_text())["algorithm"] == 2
    assert_rows_are_the_models("grown")
    assert commands.distcap("verify", "grown").returncode == 0


def edit(path, change):
    record = json.loads(Path(path).read_text())
    change(record)
    Path(path).write_text(json.dumps(record))


def test_a_newer_format_is_refused():
    for record in ("complete/manifest.json", "half/job.json"):
        edit(record, lambda fields: fields.update(format=3))
    for command in (["stats", "complete"], ["status", "half"], ["generate", "job.yaml", "output=half"]):
        done = commands.distcap(*command)
        assert (done.returncode, "has format 3" in done.stderr, "Upgrade distcap" in done.stderr) == (
            2,
            True,
            True,
        )


MANIFEST = "complete/manifest.json"
RECEIPT = "complete/receipts/train-00000/000000.*.json"
HOSTILE = {
    "a path that leaves the folder": (MANIFEST, lambda r: r["shards"][0].update(path="../../notes/0.jsonl")),
    "an absolute path": (MANIFEST, lambda r: r["shards"][0].update(path="/notes/train-00000-000000.tar")),
    "a path in a checksum": (MANIFEST, lambda r: r["shards"][0].update(xxh3_128="../../job")),
    "absurd rows": (MANIFEST, lambda r: r["shards"][0].update(rows=10**15)),
    "absurd rows and bytes": (MANIFEST, lambda r: r["shards"][0].update(rows=10**13, bytes=10**17)),
    "an absurd width": (MANIFEST, lambda r: r["hooks"]["resid_post.0"].update(width=10**12)),
    "a negative count": (MANIFEST, lambda r: r["shards"][0].update(sequences=-1)),
    "an offset past the end": (
        RECEIPT,
        lambda r: r["members"]["resid_post.0.npy"].update(offsets=[10**15] * 2),
    ),
    "an absurd size": (RECEIPT, lambda r: r["members"]["json"].update(sizes=[10**15] * 2)),
    "a lost member": (RECEIPT, lambda r: r["members"].pop("resid_post.0.npy")),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_record_is_refused(name):
    pattern, change = HOSTILE[name]
    edit(next(Path().glob(pattern)), change)
    with pytest.raises(distcap.DistcapError, match="distcap verify"):
        list(distcap.load("complete").batches("resid_post.0", 50))
    assert commands.distcap("verify", "complete").returncode == 1


@pytest.mark.parametrize("pattern", [MANIFEST, RECEIPT, "complete/job.json"])
def test_deep_nesting_is_refused(pattern):
    next(Path().glob(pattern)).write_text('{"job": ' + "[" * 200_000)
    done = commands.distcap("verify", "complete")
    assert done.returncode in (1, 2)
    assert "is damaged" in done.stdout + done.stderr
    assert "Traceback" not in done.stderr
