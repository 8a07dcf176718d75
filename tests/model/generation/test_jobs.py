"""Generation in whole jobs: ranks, resuming, planning, checking, showing and replaying."""

import json
import runpy
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import distcap
from distcap.job.overrides import overridden
from distcap.model.generation.steps import Steps
from tests.support import commands
from tests.support.generating import WIDTH, generated, output_of
from tests.support.jobs import make_texts, read_manifest, read_samples, shard_bytes, write_jsonl
from tests.support.models import worst_error

NEW, PROMPTS = 10, make_texts(24, longest=12)
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.fixture(scope="module")
def job(writer, tmp_path_factory):
    """Sampled and steered, in two lanes of several shards."""
    folder = tmp_path_factory.mktemp("generation")
    np.save(folder / "v.npy", np.linspace(-1, 1, WIDTH))
    edit = {"site": "resid_post.0", "add": str(folder / "v.npy"), "positions": "response"}
    settings = {
        "model": {"name": str(writer("Llama")[0]), "edits": [edit]},
        "data": {"source": str(write_jsonl(folder / "prompts.jsonl", PROMPTS)), "lanes": 2},
        "tokens": {"length": 32},
        "generation": {"max_new_tokens": NEW, "temperature": 1},
        "capture": {"hooks": ["resid_post.1"], "positions": "response"},
        "shards": {"size": "30kB"},
        "run": {"threads": 1},
    }
    return lambda output, *overrides: overridden(settings | {"output": str(output)}, overrides)


@pytest.fixture(scope="module")
def output(job, tmp_path_factory):
    output = tmp_path_factory.mktemp("responses")
    assert distcap.run(job(output))
    return output


def saved(settings, folder):
    (folder / "job.yaml").write_text(json.dumps(settings))
    return folder / "job.yaml"


def tokens_by_key(output):
    return {sample["__key__"]: sample["tokens.npy"].tolist() for sample in read_samples(output)}


def test_ranks_and_a_resume_write_the_same_shards(job, output, tmp_path):
    file, again = saved(job(tmp_path / "out"), tmp_path), tmp_path / "out"
    assert commands.distcap("generate", file, "--task", "1/2").returncode == 0
    assert 0 < len(shard_bytes(again)) < len(shard_bytes(output))
    assert commands.distcap("generate", file).returncode == 0
    assert shard_bytes(again) == shard_bytes(output)
    assert read_manifest(again) == read_manifest(output)


def test_plans_and_cuts_count_the_longest_responses(job, output, writer, tmp_path):
    planned = json.loads(commands.distcap("plan", saved(job(tmp_path / "out"), tmp_path), "--json").stdout)
    prompts = sum(map(len, writer("Llama")[2](PROMPTS).input_ids))
    assert planned["tokens"] == prompts + NEW * len(PROMPTS)
    assert not planned["exact"]
    sizes = list(map(len, shard_bytes(output).values()))
    assert max(sizes) <= 30_000 < sum(sizes) <= planned["bytes"]
    totals = read_manifest(output)["totals"]["train"]
    assert totals["tokens"] == sum(map(len, tokens_by_key(output).values())) < planned["tokens"]


def test_recompute_replays_the_stored_tokens(output, monkeypatch):
    monkeypatch.setattr(Steps, "logits", lambda *_: pytest.fail("it generated"))
    done = commands.distcap("verify", output, "--recompute", 6)
    assert done.returncode == 0, done.stdout + done.stderr


def test_show_says_where_the_response_starts_and_why_it_ended(output):
    response = read_samples(output)[0]["json"]["response"]
    assert (
        f"from position {response['start']}: the model's response" in commands.distcap("show", output).stdout
    )


def test_a_later_job_takes_the_output_as_its_source_and_asks_for_the_response(output, writer):
    _, model, _ = writer("GPT-2")
    acts = distcap.capture(model, output, "resid_post.2", positions="response", pool="mean")
    for item, sample in zip(acts, read_samples(output), strict=True):
        assert item["response"] == sample["json"]["response"]
        rows = output_of(model, model.transformer.h[2], sample["tokens.npy"])[item["response"]["start"] :]
        assert worst_error(item["resid_post.2"].numpy(), rows.mean(0, keepdim=True)) < 1e-4
    with pytest.raises(distcap.DistcapError, match="already have responses"):
        distcap.capture(model, output, "resid_post.2", generation={})


def test_prompts_may_come_from_a_job_that_only_tokenised(job, output, tmp_path):
    settings = job(tmp_path / "prompts", "tokens.mode=truncate")
    settings["tokens"]["tokenizer"] = settings["model"]["name"]
    assert distcap.run({key: settings[key] for key in ("output", "data", "tokens")})
    assert distcap.run(job(tmp_path / "out", f"data.source={tmp_path}/prompts"))
    assert tokens_by_key(tmp_path / "out") == tokens_by_key(output)


@pytest.mark.slow
def test_a_budget_counts_the_longest_responses_and_can_be_raised(job, tmp_path):
    assert distcap.run(job(tmp_path, "data.max_tokens=120"))
    before = tokens_by_key(tmp_path)
    assert sum(sample["json"]["response"]["start"] + NEW for sample in read_samples(tmp_path)) >= 120
    assert distcap.run(job(tmp_path, "data.max_tokens=240"))
    assert before.items() < tokens_by_key(tmp_path).items()
    assert commands.distcap("verify", tmp_path).returncode == 0


def test_a_stream_gives_the_stored_rows_and_resumes(job, output, caplog):
    stream = partial(distcap.stream, job("none"), 16, buffer=1)  # So small that a resume could skip samples.
    batches = list(stream())
    stored = torch.from_numpy(np.concatenate([sample["resid_post.1.npy"] for sample in read_samples(output)]))
    distances = torch.cdist(torch.cat(batches).double(), stored.double())
    assert distances.shape[0] == distances.shape[1]
    assert max(distances.amin(0).max(), distances.amin(1).max()) < 1e-3
    start = len(batches) - 2
    assert torch.equal(torch.cat(list(stream(start=start))), torch.cat(batches[start:]))
    assert "it writes the earlier ones again" in caplog.text


def test_ctrl_c_stops_a_rank_between_two_tokens(job, tmp_path, monkeypatch):
    steps, append = [], Steps.append

    def interrupted(self, tokens):
        if (self.tokens.shape[1] - self.end > NEW - 2 and len(self.tokens) > 2) or steps:
            steps.append(tokens)
            signal.raise_signal(signal.SIGINT)
        append(self, tokens)

    monkeypatch.setattr(Steps, "append", interrupted)
    with pytest.raises(KeyboardInterrupt):
        distcap.run(job(tmp_path))
    assert len(steps) == 1


def test_a_changed_vector_stops_a_rerun_and_a_moved_one_does_not(job, output, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    np.save("v.npy", np.ones(WIDTH))
    settings = job("out", "data.max_docs=2")
    settings["model"] = settings["model"] | {"edits": [{"site": "resid_post.0", "add": "v.npy"}]}
    file = saved(settings, tmp_path)
    assert commands.distcap("plan", file, "--write").returncode == 0
    monkeypatch.chdir(shutil.move(tmp_path / "here", tmp_path / "there"))
    assert commands.distcap("generate", file).returncode == 0
    np.save("v.npy", 2 * np.ones(WIDTH))
    for command in ("generate", "status"):
        done = commands.distcap(command, file)
        assert done.returncode != 0
        assert "model.edits" in done.stderr + done.stdout
        assert "has changed since the job was planned (v.npy)" in done.stderr + done.stdout


def test_a_chat_gets_the_assistants_header_and_only_the_new_turn_is_the_response(writer):
    _, model, tokenizer = writer("Llama")
    turns = [("user", "the model"), ("assistant", "reads"), ("user", "each token"), ("tool", "one row")]
    chat = [{"role": role, "content": content} for role, content in turns]
    keys = {
        "tokens": {"chat": {"kwargs": {"chat_template": TEMPLATE}}},
        "generation": {"max_new_tokens": NEW},
    }
    acts = distcap.capture(model, [chat[:3], chat], "resid_post.0", positions="response", **keys)
    for item, messages in zip(acts, [chat[:3], chat], strict=True):
        prompt = tokenizer.apply_chat_template(messages, chat_template=TEMPLATE, add_generation_prompt=True)
        tokens = generated(model, prompt.input_ids, NEW)
        assert item["tokens"].tolist() == tokens
        assert item["positions"].tolist() == list(range(len(prompt.input_ids), len(tokens)))
    with pytest.raises(distcap.DistcapError, match="ends with the assistant's turn"):
        distcap.capture(model, [chat[:2]], "resid_post.0", **keys)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["run.layerwise=true"], "generation would read every block's weights again"),
        (["tokens.mode=pack"], "each document is one prompt"),
        (["tokens.length=295"], "295 and generation.max_new_tokens=10 are more than the context"),
        (["tokens.length=8"], "do not fit a sequence of 8"),
        (["capture.positions=assistant"], "Use response"),
        (["capture.positions=-5:20"], "may hold no token"),
        (["model.edits=[{site: attn_out.0, zero: true, positions: last}]"], "counts from the end"),
        (["generation.temperature=0", "generation.top_p=0.5"], "top_p would be ignored"),
        (["generation.max_new_tokens=0"], "generation.max_new_tokens"),
    ],
)
def test_what_makes_no_sense_is_refused_at_planning(job, tmp_path, no_weights, overrides, message):
    no_weights()
    with pytest.raises(distcap.DistcapError, match=message):
        distcap.run(job(tmp_path, *overrides))


@pytest.mark.slow
def test_the_steering_example_prints_responses_that_its_direction_changes(writer, tmp_path, capsys):
    folder = shutil.copytree(writer("Llama")[0], tmp_path / "chat")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples/steering.py"))
    example["main"](["--model", str(folder), "--site", "resid_post.1", "--scale", "9"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[::3] == example["QUESTIONS"]
    assert [line[10:] for line in lines[1::3]] != [line[10:] for line in lines[2::3]]


@pytest.mark.slow
def test_an_offloaded_model_writes_the_same_responses_to_s3(job, output, bucket):
    offload = "run.device_map=auto", "run.max_memory={cpu: 60kB}"
    assert distcap.run(job(f"{bucket}/out", *offload))
    found = [item["tokens"].tolist() for item in distcap.load(f"{bucket}/out")]
    assert found == list(tokens_by_key(output).values())


@pytest.mark.slow
def test_each_part_of_a_mixture_has_draws_of_its_own(job, tmp_path):
    sources = {name: str(write_jsonl(tmp_path / f"{name}.jsonl", PROMPTS[:1])) for name in ("a", "b")}
    parts = [{"name": name, "weight": 1, "source": source} for name, source in sources.items()]
    assert distcap.run(job(tmp_path / "out") | {"data": {"mix": parts, "max_docs": 2}})
    first, second = tokens_by_key(tmp_path / "out").values()
    assert first != second


def test_ids_without_a_tokenizer_get_a_response_but_no_text(family):
    folder, model = family("Llama")
    respond = partial(distcap.capture, folder, [[3, 4]], "resid_post.0", tokens={"bos": False})
    [item] = respond(generation={"max_new_tokens": 4})
    assert (item["tokens"].tolist(), item["response"]["text"]) == (generated(model, [3, 4], 4), "")
    with pytest.raises(distcap.DistcapError, match="strings need a tokenizer"):
        respond(generation={"stop": "."})


def test_an_encoder_is_refused(family):
    with pytest.raises(distcap.DistcapError, match="not a causal language model"):
        distcap.capture(family("BERT")[0], [[3, 4]], "resid_post.0", generation={}, tokens={"bos": False})
