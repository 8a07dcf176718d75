"""`data.mix`: several sources in fixed proportions."""

import collections
import random
from pathlib import Path

import pytest

import distcap
from distcap.data.plan import partition
from distcap.data.plan.planner import plan_data
from distcap.errors import DistcapError
from distcap.job.schema import parse_job
from distcap.live.lanes import rank_samples
from tests.data.plan.conftest import LENGTH, samples
from tests.support import commands
from tests.support.jobs import make_texts, read_manifest, shard_bytes

CHAT = {"chat": {"kwargs": {"chat_template": "{% for m in messages %}{{ m.content }}:{% endfor %}"}}}


@pytest.fixture
def parts(save):
    """Text that is scanned, and chats and ids. A chat fills a sequence, so tokens count sequences."""
    chats = [{"messages": [{"role": "user", "content": f"{n} " + "c" * LENGTH}]} for n in range(150)]
    return [
        {"name": "web", "weight": 5, "source": save("web.jsonl", make_texts(200))},
        {"name": "chat", "weight": 3, "source": save("chat.jsonl", chats), "lanes": 2},
        {
            "name": "ids",
            "weight": 2,
            "source": save("ids.jsonl", [{"ids": [7] * 100}] * 80),
            "shuffle": False,
        },
    ]


def by_part(found):
    names = [{doc["source"] for doc in docs} for _, docs in found.values()]
    assert all(len(each) == 1 for each in names)
    return collections.Counter(each.pop() for each in names)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 8))])
def test_parts_are_in_proportion_at_every_budget_and_grow(run, parts, seed):
    rng, key = random.Random(seed), ["max_tokens", "max_docs"][seed % 2]
    weights = {part["name"]: rng.randint(1, 6) for part in parts}
    data = {"mix": [part | {"weight": weights[part["name"]]} for part in parts]}
    data["validation_tokens"] = sum(weights.values()) * LENGTH
    tokens, smaller, before = CHAT | ({"mode": "truncate"} if key == "max_docs" else {}), {}, {}
    for count in sorted(rng.sample(range(1, 70), 3)):
        job, world = data | {key: count * (LENGTH if key == "max_tokens" else 1)}, rng.randint(1, 3)
        grown = run("grown", job, tokens, world)
        found, manifest = samples(grown), read_manifest(grown)
        assert (len(found), manifest["shortfall"]) == (count, {})
        for name, weight in weights.items():
            assert abs(by_part(found)[name] - count * weight / sum(weights.values())) < 1
            assert manifest["parts"][name]["totals"]["train"]["sequences"] == by_part(found)[name]
        assert smaller.items() <= (smaller := found).items()
        assert before.items() <= (before := shard_bytes(grown)).items()
    new = run("new", job, tokens)
    assert (found, samples(grown, "validation")) == (samples(new), samples(new, "validation"))
    assert key == "max_docs" or by_part(samples(new, "validation")) == weights


def test_one_rank_takes_over_every_part_and_their_growth(run, parts):
    for rank, count in [(3, 20), (0, 45)]:
        data = {"mix": parts, "max_tokens": count * LENGTH}
        alone, helped = run("alone", data, CHAT), run("helped", data, CHAT, 4, [rank], take_over=True)
        assert shard_bytes(helped) == shard_bytes(alone)
        assert read_manifest(helped)["totals"]["train"]["sequences"] == count


def test_each_part_has_its_own_mode_and_the_commands_give_the_parts(run, parts, tmp_path):
    output = run("out", {"mix": parts, "max_tokens": 20 * LENGTH}, CHAT | {"overflow": "keep_end"})
    modes = {name: part["mode"] for name, part in read_manifest(output)["parts"].items()}
    assert modes == {"web": "pack", "chat": "truncate", "ids": "pack"}
    assert distcap.load(str(output))[0]["docs"][0]["source"] == "web"
    lines = [line.split() for line in commands.distcap("stats", output).stdout.splitlines()]
    assert ["chat", "3", "truncate", "train", "6", "6", "384"] in lines
    assert commands.distcap("verify", output).returncode == 0
    assert commands.distcap("report", output, "--to", tmp_path / "report.html").returncode == 0
    assert "tokens of chat: weight 3" in (tmp_path / "report.html").read_text()
    Path(parts[2]["source"]).write_text('{"ids": [1]}')
    with pytest.raises(DistcapError, match="part 'ids' has changed"):
        run("out", {"mix": parts, "max_tokens": 30 * LENGTH}, CHAT | {"overflow": "keep_end"})


def test_a_part_that_is_too_short_is_refused_also_when_the_budget_grows(run, parts, monkeypatch):
    output = run("out", {"mix": parts, "max_docs": 50}, CHAT)
    with pytest.raises(DistcapError, match=r"part 'web'.* an estimated 25 times .* never repeated"):
        run("new", {"mix": parts, "max_docs": 10_000}, CHAT)
    monkeypatch.setattr(partition, "SMALL_SOURCE", 10**6)
    with pytest.raises(DistcapError, match=r"part 'web'.* is 201 documents, and .* has 200"):
        run("out", {"mix": parts, "max_docs": 402}, CHAT)
    assert read_manifest(output)["totals"]["train"]["docs"] == 50


def test_a_part_that_runs_dry_unforeseen_is_named_and_no_other_makes_up(run, parts, caplog):
    output = run("out", {"mix": [parts[0] | {"weight": 1}, parts[2] | {"weight": 1}], "max_docs": 200})
    assert "a part may fall short" in caplog.text
    short = {"unit": "docs", "asked": 200, "got": 180, "source_exhausted": True, "parts": ["ids"]}
    assert read_manifest(output)["shortfall"] == {"train": short}


def test_parts_may_share_a_file_only_if_filters_keep_them_apart(run, save):
    source = save("a.jsonl", [{"text": f"note {n}", "token": n % 2} for n in range(40)])
    even, odd = ({"name": f"p{n}", "weight": 1 + n, "source": source, "where": {"token": n}} for n in (0, 1))
    output = run("out", {"mix": [even, odd], "max_docs": 9, "keep": "token"}, {"mode": "truncate"})
    labels = collections.Counter(
        (docs[0]["source"], docs[0]["columns"]["token"]) for _, docs in samples(output).values()
    )
    assert labels == {("p0", 0): 3, ("p1", 1): 6}
    assert read_manifest(output)["job"]["data"]["mix"][1]["where"] == {"token": ["1"]}
    with pytest.raises(DistcapError, match="'p0' and 'p1' both read"):
        run("again", {"mix": [even, odd | {"where": {}}], "max_docs": 9})


def test_a_stream_is_in_proportion_all_along(parts, byte_tokenizer, tokenizers_loaded_once, small_scale):
    tokens = CHAT | {"tokenizer": byte_tokenizer, "length": LENGTH}
    job = parse_job({"output": "x", "data": {"mix": parts, "max_tokens": 100 * LENGTH}, "tokens": tokens})
    files = [sample.json["docs"][0]["file"] for sample in rank_samples(job, plan_data(job, None), 0, 1)]
    assert len(files) == 100
    for start in range(0, 100, 20):
        assert collections.Counter(files[start : start + 20]) == {
            "web.jsonl": 10,
            "chat.jsonl": 6,
            "ids.jsonl": 4,
        }


@pytest.mark.parametrize(("world", "is_large"), [(1, True), (2, False), (2, True)])
def test_a_stream_of_uneven_sequences_meets_its_budget(
    save, planned, small_scale, monkeypatch, caplog, world, is_large
):
    monkeypatch.setattr("distcap.live.lanes._SLOW_TO_COUNT", 0 if is_large else 10**6)
    monkeypatch.setattr("distcap.data.plan.source.TOKENISED_BYTES", 0)  # As if too large to count.
    source, tokens = save("a.jsonl", make_texts(900, longest=6)), {"mode": "truncate", "length": LENGTH}
    job = planned(source, tokens, shuffle=True, lanes=8, max_tokens=80 * LENGTH)
    got = sum(
        sample.length for rank in range(world) for sample in rank_samples(job.job, job.plan, rank, world)
    )
    assert 0 <= got - 80 * LENGTH < LENGTH * (8 if world > 1 and is_large else 1)
    assert ("may pass data.max_tokens" in caplog.text) == (world > 1 and is_large)


def test_uneven_parts_each_end_with_the_sequence_that_meets_their_share(run, save):
    sources = [save(f"{number}.jsonl", make_texts(400, number, longest=9)) for number in (1, 3)]
    mix = [
        {"name": f"p{n}", "weight": n, "source": s, "lanes": 5} for n, s in zip((1, 3), sources, strict=True)
    ]
    for steps in (12, 30):
        data = {"mix": mix, "max_tokens": 4 * steps * LENGTH, "validation_tokens": 4 * 4 * LENGTH}
        output = run("out", data, {"mode": "truncate"}, world=2)
        for split, step in (("train", steps * LENGTH), ("validation", 4 * LENGTH)):
            found = samples(output, split).values()
            for weight in (1, 3):
                got = sum(len(tokens) for tokens, docs in found if docs[0]["source"] == f"p{weight}")
                assert 0 <= got - weight * step < LENGTH


PART = {"name": "a", "weight": 1, "source": "demo"}


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({"mix": [PART]}, "needs a budget"),
        ({"mix": [PART], "max_docs": 1, "source": "demo"}, "source and mix are both set"),
        ({"mix": [PART, PART], "max_docs": 1}, "one name"),
        ({"mix": [PART | {"weight": 0}], "max_docs": 1}, "data.mix.0.weight"),
        ({"mix": [PART | {"max_docs": 1}], "max_docs": 1}, "data.mix.0.max_docs"),
        ({"mix": [PART | {"column": "nope"}], "max_docs": 1}, "data.mix, part 'a': .*nope"),
        ({"mix": [PART | {"shuffle": True}], "max_docs": 1, "shuffle": False}, "Move data.shuffle into"),
    ],
)
def test_refusals(run, data, expected):
    with pytest.raises(DistcapError, match=expected):
        run("out", data)
