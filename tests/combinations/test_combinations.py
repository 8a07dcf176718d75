"""Seeded jobs over all features together. Each equals the plain pass, or is refused at planning."""

import json
import os
import random

import pytest

import distcap
from tests.combinations.expected import ROUNDING, assert_holds_the_plain_rows
from tests.combinations.inputs import save_inputs
from tests.support import commands

JOBS = int(os.environ.get("DISTCAP_COMBINATIONS", "40"))
ANYWHERE = ["all", "all", "content", "mean", "first", "last", -2, "-3:", "1:"]
FROM_THE_END = ["last", -2, "-3:"]
OF_TURNS = ["user", "response", "prompt"]
OF_COLUMNS = [{"match": "word"}, {"span": ["start", "end"]}]
# In the order of a pass.
SITES = ["resid_post.0", "mlp_out.1", "resid_post.1", "mlp_out.2", "resid_post.2"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return save_inputs(tmp_path_factory.mktemp("inputs"))


def draw_job(rng, inputs):
    kind = rng.choice(["text", "chats", "chats", "mix", "photos"])
    generates = rng.random() < (0.05 if kind == "photos" else 0.35)
    suitable = list(ANYWHERE)
    if kind != "photos":
        suitable += OF_COLUMNS + OF_TURNS * 2 * (kind == "chats") + ["response", "prompt"] * generates

    def positions():
        return rng.choice(suitable if rng.random() < 0.97 else OF_TURNS)

    def sometimes(chance, **keys):
        return keys if rng.random() < chance else {}

    def selection():
        chosen = positions()
        return {"positions": chosen} | sometimes(
            0.4 * (chosen != "mean"), pool=rng.choice(["mean", "max", "last"])
        )

    sites = SITES[::2] if kind == "photos" else SITES
    hooks = [
        {"site": rng.choice(sites), "name": f"hook{number}"}
        | sometimes(0.5, **selection())
        | (sometimes(0.25, sae=str(inputs / "sae")) or sometimes(0.4, store=rng.choice(list(ROUNDING))))
        for number in range(rng.randint(1, 3))
    ]
    direction = str(inputs / "direction.npy")
    changes = [{"add": direction, "scale": 1.5}, {"project_out": direction}, {"zero": True}]
    # Mostly where a hook sees them, and seldom at positions that a growing response would move.
    earlier = [site for site in sites if SITES.index(site) <= last_site(hooks) or rng.random() < 0.1]
    steady = [chosen for chosen in suitable if not (generates and chosen in FROM_THE_END)]
    edits = [
        {"site": rng.choice(earlier), **rng.choice(changes)}
        | sometimes(0.5, positions=rng.choice([chosen for chosen in [*steady, "last"] if chosen != "mean"]))
        for _ in range(rng.choice([0, 0, 1, 2]))
    ]
    job = {
        "seed": rng.randrange(100),
        "model": {"name": str(inputs / ("vit" if kind == "photos" else "llama")), "edits": edits},
        "data": draw_data(rng, kind, generates, inputs),
        "capture": {"hooks": hooks} | sometimes(0.6, **selection()) | sometimes(0.2, mask=positions()),
        "shards": {"size": "40kB"},
        "run": {"threads": 1, "layerwise": rng.random() < 0.2, "take_over": rng.random() < 0.3},
    }
    if kind != "photos":
        job["tokens"] = {"length": 32}
    if generates:
        job["generation"] = {"max_new_tokens": 5, "temperature": rng.choice([0, 0, 0.8])}
    return job


def draw_data(rng, kind, generates, inputs):
    if kind == "photos":
        return {"source": str(inputs / kind), "keep": "label", "max_docs": rng.randint(12, 30)}
    sources = {
        "text": inputs / "text.jsonl",
        "chats": inputs / f"{'prompts' if generates else 'chats'}.jsonl",
    }
    parts = [
        {"name": name, "weight": rng.randint(1, 3), "source": str(path)} for name, path in sources.items()
    ]
    budget = rng.choice([{"max_docs": rng.randint(20, 50)}, {"max_tokens": rng.randint(200, 500)}])
    source = {"mix": parts} if kind == "mix" else {"source": str(sources[kind])}
    return (
        source
        | budget
        | {"keep": "word", "lanes": rng.randint(1, 3), "validation_tokens": rng.choice([0, 64])}
    )


def last_site(parts):
    return max((SITES.index(part["site"]) for part in parts), default=0)


def reasons_to_refuse(job):
    """Words of which a refusal must have one. A job with none must run."""
    capture, edits = job["capture"], job["model"]["edits"]
    source = job["data"].get("source", "mix")
    asked = [part.get("positions") for part in (capture, *capture["hooks"], *edits)] + [capture.get("mask")]
    possible = OF_TURNS if source.endswith(("chats.jsonl", "prompts.jsonl")) else []
    possible = possible or ["response", "prompt"] * ("generation" in job)
    reasons = [positions for positions in OF_TURNS if positions in asked and positions not in possible]
    if "generation" in job and (job["run"]["layerwise"] or source.endswith("photos")):
        reasons.append("generation")
    if "generation" in job and any(edit.get("positions") in FROM_THE_END for edit in edits):
        reasons.append("counts from the end")
    if "mask" in capture and source.endswith("photos"):
        reasons.append("capture.mask")
    if "generation" not in job and last_site(edits) > last_site(capture["hooks"]):
        reasons.append("would change nothing")
    return reasons


def run_on_ranks(job, ranks, rng, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("WORLD_SIZE", str(ranks))
        for rank in rng.sample(range(ranks), ranks):
            patch.setenv("RANK", str(rank))
            complete = distcap.run(job)
    assert complete


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(JOBS))
def test_a_drawn_job_equals_the_plain_pass_or_is_refused(seed, inputs, tmp_path, monkeypatch):
    rng = random.Random(seed)
    job = draw_job(rng, inputs) | {"output": str(tmp_path / "out")}
    print(job)
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    planned = commands.distcap("plan", tmp_path / "job.yaml")
    if planned.returncode:
        assert planned.returncode == 2, planned.stderr
        assert any(reason in planned.stderr for reason in reasons_to_refuse(job)), planned.stderr
        return
    if rng.random() < 0.4:
        halved = {key: value // 2 for key, value in job["data"].items() if key.startswith("max_")}
        run_on_ranks(job | {"data": job["data"] | halved}, rng.randint(1, 2), rng, monkeypatch)
    run_on_ranks(job, rng.randint(1, 3), rng, monkeypatch)

    for split in ["train"] + ["validation"] * bool(job["data"].get("validation_tokens")):
        assert_holds_the_plain_rows(job, split)
    verified = commands.distcap("verify", tmp_path / "job.yaml", "--recompute", 2)
    assert verified.returncode == 0, verified.stdout + verified.stderr
