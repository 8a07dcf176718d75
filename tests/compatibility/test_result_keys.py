"""The keys that `--json` prints and the columns of `frame` may grow, but none of these may go."""

import json

import pytest

import distcap
from tests.support import commands
from tests.support.jobs import make_texts, write_jsonl

JSON_KEYS = {
    "plan": """output fingerprint hooks sequences tokens shards bytes record_bytes weight_bytes exact lanes
        busy_ranks notes memory""",
    "status": """complete shards bytes tokens expected_shards expected_bytes expected_tokens running_ranks
        tokens_per_second seconds_left missing unfinished_lanes lost damaged changed_inputs tasks
        unfinished_tasks command""",
    "stats": """format fingerprint job model tokens positions hooks totals parts dropped truncated shortfall
        measures latents shards""",
    "verify": "ok complete sound_shards recomputed problems repaired cleared",
}


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    write_jsonl(folder / "texts.jsonl", make_texts(5))
    job = {
        "output": str(folder / "out"),
        "model": {"name": str(tiny_model)},
        "data": {"source": str(folder / "texts.jsonl")},
        "tokens": {"length": 8},
        "capture": {"hooks": "resid_post.0"},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    distcap.run(job)
    return folder


@pytest.mark.parametrize("command", JSON_KEYS)
def test_json_keeps_its_keys(finished, command):
    printed = commands.distcap(command, finished / "job.yaml", "--json").stdout
    assert set(json.loads(printed)) == set(JSON_KEYS[command].split())


def test_the_frame_keeps_its_columns(finished):
    frame = distcap.load(finished / "out").frame()
    assert list(frame.columns) == ["sequence", "position", "token", "file", "byte", "row"]
