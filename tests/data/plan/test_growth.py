"""Whole jobs under budgets: fixed validation, nested and exact samples, and growth in place."""

import gzip
import json
import random
from pathlib import Path

import fsspec
import pytest

from distcap.data.plan import estimate, partition
from distcap.errors import DistcapError
from distcap.format.output.rank_record import read_rank_records
from distcap.runtime import rank
from distcap.runtime.take_over.claims import ShardClaims
from distcap.runtime.take_over.passes import TakeOver
from tests.data.conftest import BOS
from tests.data.plan.conftest import LENGTH, documents, samples
from tests.support import commands
from tests.support.jobs import make_texts, read_manifest, shard_bytes


def tokens_of_documents(found):
    return sorted(
        (doc["file"], doc["byte"], doc["row"], doc["offset"] + place, token)
        for tokens, docs in found.values()
        for doc in docs
        for place, token in enumerate(tokens[doc["start"] : doc["end"]])
    )


def random_source(rng, save):
    """Files of very unequal size and worth. Returns them, and the texts that pass `where`."""
    files, texts = [], []
    for number in range(rng.choice([1, 3, 24])):
        padding, share = rng.choice([0, 0, 400]), rng.choice([0, 0.3, 1]) if number else 1
        count = rng.choice([2, 10]) if number else rng.randint(60, 120)
        rows = [
            {"text": text, "wanted": rng.random() < share, "padding": "x" * padding}
            for text in make_texts(count, number, longest=15)
        ]
        texts += [row["text"] for row in rows if row["wanted"]]
        lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
        files.append(
            save(*rng.choice([(f"{number}.jsonl", lines), (f"{number}.jsonl.gz", gzip.compress(lines, 0))]))
        )
    return files, texts


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 36))]
)
def test_budgets_nest_are_exact_and_grow_into_a_new_jobs_samples(seed, run, save, monkeypatch):
    rng = random.Random(seed)
    mode, key = ["pack", "truncate", "chunk"][seed % 3], ["max_tokens", "max_docs"][seed % 2]
    monkeypatch.setattr(partition, "SCANNED_SOURCE", rng.choice([0, 10**9]))
    files, texts = random_source(rng, save)
    data = {
        "source": files,
        "where": {"wanted": True},
        "shuffle": rng.random() < 0.8,
        "validation_tokens": 200,
    }
    data["lanes"] = rng.choice(["auto", "auto", 3])
    keys, is_cut = {"mode": mode}, (mode, key) == ("pack", "max_docs")
    whole = run("whole", data, keys)
    everything, validation = samples(whole), samples(whole, "validation")
    assert 200 <= sum(len(tokens) for tokens, _ in validation.values()) < 200 + LENGTH
    assert not documents(everything) & documents(validation)
    assert len(documents(everything) | documents(validation)) == len(texts)

    has = len(documents(everything)) if key == "max_docs" else sum(len(t) for t, _ in everything.values())
    before = {}
    for budget in [*sorted(rng.sample(range(1, has - 3), 2)), has - 2, rng.choice([None, 2 * has])]:
        world = rng.randint(1, 4)
        if rng.random() < 0.3 and world > 1:  # Raised again before it is finished.
            run("grown", data | {key: budget or 3 * has}, keys, world, rng.sample(range(world), world - 1))
            continue
        grown = run("grown", data | {key: budget}, keys, world, rng.sample(range(world), world))
        new = run(f"new-{budget}", data | {key: budget}, keys) if budget else whole
        assert before.items() <= (before := shard_bytes(grown)).items()
        found, fresh = samples(grown), samples(new)
        assert samples(grown, "validation") == samples(new, "validation") == validation
        assert tokens_of_documents(found) == tokens_of_documents(fresh)
        for name, sample in (found | fresh).items() if is_cut else ():
            if len(sample[0]) == LENGTH and "-9" not in name:
                assert sample == everything[name]
        assert is_cut or (found == fresh and all(everything[name] == found[name] for name in found))

        manifest, wanted = read_manifest(grown), min(budget or has, has)
        assert (manifest["fingerprint"], manifest["job"]["data"][key]) == (
            read_manifest(new)["fingerprint"],
            budget,
        )
        assert ("train" in manifest["shortfall"]) == ((budget or 0) > has)
        if key == "max_docs":
            assert len(documents(found)) == manifest["totals"]["train"]["docs"] == wanted
        else:
            assert wanted <= sum(len(tokens) for tokens, _ in found.values()) < wanted + LENGTH
        assert commands.distcap("verify", grown).returncode == 0


@pytest.fixture
def uneven(save, monkeypatch):
    """One file of wide rows beside many of narrow ones, so that bytes say little of documents."""
    monkeypatch.setattr(partition, "SCANNED_SOURCE", 0)
    files = [save("wide.csv", "text,more\n" + "".join(f"wide {n},{'x' * 3000}\n" for n in range(20)))]
    files += [
        save(f"{f}.csv", "text,more\n" + "".join(f"row {f} {n},x\n" for n in range(50))) for f in range(10)
    ]
    return {"source": files, "max_docs": 400}


def test_dry_lanes_are_made_up_for_in_the_same_shards_at_any_world_size(run, uneven):
    alone, together = (
        run("alone", uneven, {"mode": "truncate"}),
        run("together", uneven, {"mode": "truncate"}, 5),
    )
    assert list(alone.glob("receipts/lanes/round-*.json"))
    assert (len(samples(alone)), read_manifest(alone)["shortfall"]) == (400, {})
    assert shard_bytes(together) == shard_bytes(alone)
    helped = run("helped", uneven, {"mode": "truncate"}, 5, [3], take_over=True)
    assert (shard_bytes(helped), read_manifest(helped)["shortfall"]) == (shard_bytes(alone), {})


@pytest.mark.parametrize("mode", ["truncate", "chunk"])
def test_uneven_sequences_meet_both_budgets_in_the_same_shards_at_any_world_size(run, save, mode):
    data = {"source": save("a.jsonl", make_texts(900, longest=12)), "lanes": 6}
    data |= {"max_tokens": 3000, "validation_tokens": 1000}
    alone, together = (
        run("alone", data, {"mode": mode}),
        run("together", data, {"mode": mode}, 4, [3, 0, 2, 1]),
    )
    for split, budget in (("train", 3000), ("validation", 1000)):
        found = samples(alone, split)
        assert budget <= sum(len(tokens) for tokens, _ in found.values()) < budget + LENGTH
        assert len({key.split("-")[1] for key in found}) == 6
    assert shard_bytes(together) == shard_bytes(alone)


def test_the_last_rank_alone_finishes_a_round_that_it_was_stopped_in(run, uneven, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rank.Rank, "_make_up", stop)
        run("out", uneven, world=4)
    assert read_manifest(run("out", uneven, world=4, ranks=[3]))["totals"]["train"]["docs"] == 400


def test_a_task_of_two_ranks_that_is_requeued_while_making_up_finishes_the_job(run, uneven, monkeypatch):
    def run_task(task, ranks=None):
        for name, value in {"ID": task, "COUNT": 4, "MIN": 0, "MAX": 3}.items():
            monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
        return run("out", uneven, world=2, ranks=ranks)

    def stop(*_):
        raise KeyboardInterrupt

    def with_the_last_task_running(folder):
        return [r.model_copy(update={"outcome": "running"}) for r in read_rank_records(folder) if r.task == 3]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rank.Rank, "_make_up", stop)
        list(map(run_task, range(4)))
    monkeypatch.setattr(rank, "read_rank_records", with_the_last_task_running)
    assert not (run_task(3, [1]) / "manifest.json").exists()
    assert read_manifest(run_task(3, [0]))["totals"]["train"]["docs"] == 400


def test_a_merge_that_opens_a_round_says_so_and_one_rank_finishes_it(run, uneven, monkeypatch):
    with monkeypatch.context() as each_misses_the_other:
        each_misses_the_other.setattr(rank, "merge", lambda *_: None)
        output = run("out", uneven, world=2)
    first, second = (commands.distcap("merge", output) for _ in range(2))
    assert (first.returncode, "needs a further round" in first.stderr) == (1, True)
    assert (second.returncode, "needs a further round" in second.stderr) == (1, False)
    assert read_manifest(run("out", uneven))["totals"]["train"]["docs"] == 400


def test_ranks_that_both_make_up_at_once_give_the_shards_of_one(run, save, monkeypatch):
    data, keys = {"source": save("a.jsonl", make_texts(400, longest=12)), "lanes": 6}, {"mode": "truncate"}
    data["max_tokens"], make_up = 3000, rank.Rank._make_up

    def overtaken(self, plan):
        monkeypatch.setattr(rank.Rank, "_make_up", make_up)
        run("out", data, keys)
        return make_up(self, plan)

    expected = shard_bytes(run("alone", data, keys))
    monkeypatch.setattr(rank.Rank, "_make_up", overtaken)
    output = run("out", data, keys, world=2)
    assert (rank.Rank._make_up, shard_bytes(output)) == (make_up, expected)
    assert "is complete" in commands.distcap("status", output).stdout


def test_with_take_over_a_rank_that_sees_the_last_shard_appear_stays_to_make_up(run, uneven, monkeypatch):
    def the_other_rank_publishes(_):
        held.clear()
        with monkeypatch.context() as not_yet_merged:
            not_yet_merged.setattr(rank, "merge", lambda *_: None)
            run("out", uneven, world=2, ranks=[1])
        return True

    held = {"train-00010-000000"}
    monkeypatch.setattr(ShardClaims, "is_held", lambda _, shard: str(shard) in held)
    monkeypatch.setattr(TakeOver, "_others_finish", the_other_rank_publishes)
    uneven |= {"lanes": 11}
    output = run("out", uneven, world=2, ranks=[0], take_over=True)
    assert (held, read_manifest(output)["totals"]["train"]["docs"]) == (set(), 400)
    assert list(output.glob("receipts/lanes/round-*.json"))


@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize("mode", ["pack", "truncate"])
def test_validation_is_met_though_planning_saw_only_the_rich_starts_of_files(
    run, save, monkeypatch, mode, scanned
):
    monkeypatch.setattr(partition, "SCANNED_SOURCE", 10**9 * scanned)
    monkeypatch.setattr(estimate, "_READ_WHOLE_LOCALLY", 0)
    monkeypatch.setattr(estimate, "_SMALLEST_SAMPLE", 1000)
    blank = [{"text": "", "padding": "x" * 500}] * 100
    rows = [make_texts(1 if number else 60, number, longest=20) + blank for number in range(4)]
    files = [
        save(f"{n}.jsonl.gz", gzip.compress(Path(save("a", own)).read_bytes(), 0))
        for n, own in enumerate(rows)
    ]
    output = run("out", {"source": files, "lanes": 4, "validation_tokens": 2000}, {"mode": mode})
    validation, train = samples(output, "validation"), samples(output)
    assert 2000 <= sum(len(tokens) for tokens, _ in validation.values()) < 2000 + LENGTH
    assert len(documents(validation)) + len(documents(train)) == len(documents(validation | train)) == 63


def test_removing_a_budget_warns_only_if_a_new_job_has_other_sequences(run, save, caplog):
    for name, count, warns in (("small", 5, False), ("large", 200, True)):
        data = {"source": save(f"{name}.jsonl", make_texts(count, longest=9))}
        run(name, data | {"max_tokens": LENGTH})
        assert (samples(run(name, data)) != samples(run(f"new-{name}", data))) == warns
        assert ("in the order of the sample" in caplog.text) == warns


def test_ranks_that_would_all_tokenise_one_file_are_told_what_to_do(run, save, caplog, monkeypatch):
    monkeypatch.setattr("distcap.runtime.plan.crowding._LARGE_FILE", 4000)
    data = {"source": save("a.csv", "text\n" + "a model reads its rows\n" * 600)}
    run("budgeted", data | {"max_tokens": 10**6}, world=2, ranks=[0])
    assert "tokenised about" not in caplog.text
    run("whole", data, {"mode": "truncate"}, world=2, ranks=[0])
    assert "tokenised about 2 times. Convert it" in caplog.text


def test_lost_shards_of_any_round_are_written_again_as_they_were(run, uneven):
    run("out", uneven | {"max_docs": 90})
    before = shard_bytes(output := run("out", uneven))
    for name in sorted(before)[::2]:
        (output / "shards" / name).unlink()
    assert shard_bytes(run("out", uneven, world=2)) == before


@pytest.mark.parametrize("separator", ["auto", "none"])
def test_the_rest_of_a_short_packed_sequence_is_stored_on_its_own(run, save, separator):
    data = {"source": save("a.jsonl", ["a" * 10, "b" * 10, "c" * 100]), "shuffle": False}
    for docs in (1, 2, 3):
        output = run("out", data | {"max_docs": docs}, {"separator": separator})
    found, new = samples(output), samples(run("new", data | {"max_docs": 3}, {"separator": separator}))
    assert [tokens[:3] for tokens, _ in found.values()] == [[BOS, n, n] for n in b"abcc"]
    assert list(found)[-1] == "train-00000-000000001"
    assert list(found.values())[-1] == list(new.values())[-1]
    assert tokens_of_documents(found) == tokens_of_documents(new)


def test_a_growing_output_is_not_complete_and_a_lower_or_other_budget_is_refused(run, corpus):
    data = {"source": str(corpus)}
    run("out", data | {"max_tokens": 1000})
    output = run("out", data | {"max_tokens": 9000}, world=2, ranks=[0])
    assert not (output / "manifest.json").exists()
    assert commands.distcap("merge", output).returncode == 1
    status = json.loads(commands.distcap("status", output, "--json").stdout)
    assert (status["complete"], bool(status["unfinished_lanes"])) == (False, True)
    assert status["expected_tokens"] == pytest.approx(9000, rel=0.1)
    for budget in ({"max_tokens": 1000}, {"max_docs": 10**6}):
        with pytest.raises(DistcapError, match="can only be raised or removed"):
            run("out", data | budget)
    with pytest.raises(DistcapError, match="holds another job"):
        run("out", data | {"max_tokens": 10_000, "validation_tokens": 64})


def test_a_changed_remote_source_is_refused_before_the_output_grows(run, tmp_path):
    source = f"memory://{tmp_path.name}/a.txt"
    fsspec.filesystem("memory").pipe(source, b"a model reads\n" * 20)
    manifest = read_manifest(output := run("out", {"source": source, "max_docs": 1}))
    fsspec.filesystem("memory").pipe(source, b"a model waits\n" * 30)
    with pytest.raises(DistcapError, match="made from other inputs"):
        run("out", {"source": source, "max_docs": 2})
    assert read_manifest(output) == manifest
    assert not list(output.glob("receipts/lanes/round-*.json"))


def test_a_source_that_lost_a_file_is_refused_before_the_output_grows(run, save):
    files = [Path(save(f"{name}.part.jsonl", make_texts(5))) for name in "ab"]
    data = {"source": str(files[0].parent / "*.part.jsonl")}
    manifest = read_manifest(output := run("out", data | {"max_docs": 1}))
    files[1].unlink()
    with pytest.raises(DistcapError, match=r"no longer has b\.part\.jsonl"):
        run("out", data | {"max_docs": 2})
    assert read_manifest(output) == manifest


def test_an_output_grows_with_show_stats_too(corpus, byte_tokenizer, tokenizers_loaded_once, tmp_path):
    job = [f"output={tmp_path / 'out'}", f"data.source={corpus}", f"tokens.tokenizer={byte_tokenizer}"]
    for docs in (2, 5):
        assert commands.distcap("generate", *job, f"data.max_docs={docs}", "--show_stats").returncode == 0
        assert read_manifest(tmp_path / "out")["totals"]["train"]["docs"] == docs


def test_a_rank_of_the_smaller_budget_that_ends_late_leaves_the_larger_manifest(run, corpus, monkeypatch):
    data, merge = {"source": str(corpus)}, rank.merge

    def overtaken(*arguments):
        monkeypatch.setattr(rank, "merge", merge)
        run("out", data | {"max_tokens": 100 * LENGTH})
        return merge(*arguments)

    monkeypatch.setattr(rank, "merge", overtaken)
    output = run("out", data | {"max_tokens": 1000})
    assert read_manifest(output)["totals"]["train"]["sequences"] == 100
    assert commands.distcap("verify", output).returncode == 0


def test_a_job_on_another_jobs_output_grows(run, corpus):
    data = {"source": str(run("tokens", {"source": str(corpus)}))}
    small = samples(run("out", data | {"max_tokens": 10 * LENGTH}))
    large = samples(run("out", data | {"max_tokens": 50 * LENGTH}))
    assert (len(small), len(large)) == (10, 50)
    assert large == samples(run("new", data | {"max_tokens": 50 * LENGTH}))


def test_a_job_keeps_to_its_source_while_that_grows_and_after(run, corpus, caplog):
    text = {"source": str(corpus), "validation_tokens": 200}
    data = {"source": str(run("tokens", text | {"max_tokens": 2000}, {"mode": "chunk"}))}
    expected = shard_bytes(run("before", data))
    run("during", data, world=2, ranks=[0])
    run("after", data, world=2, ranks=[0])
    run("part", data | {"max_tokens": 500})
    run("tokens", text | {"max_tokens": 5000}, {"mode": "chunk"}, world=2, ranks=[0])
    assert shard_bytes(run("during", data)) == expected
    run("tokens", text | {"max_tokens": 7000}, {"mode": "chunk"})
    assert "has grown" not in caplog.text
    assert shard_bytes(output := run("after", data)) == expected
    assert "has grown since this job was planned" in caplog.text
    assert commands.distcap("verify", output).returncode == 0
    assert samples(run("part", data | {"max_tokens": 1500})).items() < samples(output).items()
    with pytest.raises(DistcapError, match="cannot take just a part of what its source has gained"):
        run("part", data | {"max_tokens": 4000})
    with pytest.raises(DistcapError, match="can only be raised or removed"):
        run("after", data | {"max_tokens": 4000})


@pytest.mark.parametrize(
    ("key", "budgets", "first"),
    [("max_tokens", [900, 3000, 7000], None), ("max_docs", [5, 30, 60], 5), ("max_tokens", [900, 3000], 300)],
)
def test_a_job_grows_with_its_source(run, corpus, key, budgets, first):
    before = {}
    for budget in budgets:
        source = run("tokens", {"source": str(corpus), key: budget})
        data = {"source": str(source), key: budget if before else first}
        output = run("out", data, world=2)
        assert before.items() < shard_bytes(output).items()
        before = shard_bytes(output)
    assert samples(output) == samples(source)
    ours, theirs = (read_manifest(each)["totals"]["train"] for each in (output, source))
    assert ours | {"bytes": 0} == theirs | {"bytes": 0}
    for name in sorted(before)[::2]:
        (output / "shards" / name).unlink()
    assert shard_bytes(run("out", data)) == before
    assert commands.distcap("verify", output).returncode == 0


def test_an_outputs_validation_split_is_a_source_of_its_own(run, corpus):
    source = run("tokens", {"source": str(corpus), "validation_tokens": 5 * LENGTH})
    output = run("out", {"source": str(source), "split": "validation"})
    assert list(read_manifest(output)["totals"]) == ["train"]
    assert list(samples(output).values()) == list(samples(source, "validation").values())
    with pytest.raises(DistcapError, match="no split 'validation', only train"):
        run("again", {"source": str(output), "split": "validation"})
