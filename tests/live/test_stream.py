"""`distcap.stream` against the stored output of the same job."""

import itertools
import json
import signal
import tracemalloc

import numpy as np
import pytest
import torch
import transformers
from transformers import masking_utils

import distcap
from distcap import DistcapError
from distcap.live.lanes import lane_owners
from distcap.model.capturer import Capturer
from tests.support.jobs import make_texts, read_samples, write_jsonl

HOOK, SMALL = "resid_post.1", {"batch_size": 50, "buffer": "120kB"}


@pytest.fixture(scope="module")
def job(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stream")
    for number in range(5):
        write_jsonl(folder / f"{number}.jsonl", make_texts(25, seed=number))
    return {
        "model": {"name": str(tiny_model)},
        "data": {"source": str(folder), "lanes": 5, "validation_tokens": 80},
        "tokens": {"length": 16},
        "capture": {"hooks": [HOOK]},
        "run": {"threads": 1, "optimize": False},
    }


def store(job, folder):
    distcap.run(job | {"output": folder})
    return read_samples(folder)


@pytest.fixture(scope="module")
def stored(job, tmp_path_factory):
    return store(job, tmp_path_factory.mktemp("stored"))


@pytest.fixture(scope="module")
def whole(job):
    return list(distcap.stream(job, **SMALL))


@pytest.fixture
def computed(monkeypatch):
    """The lengths of the sequences that go through the model, the trial's first few included."""
    lengths, capture = [], Capturer.capture

    def counting(self, samples):
        lengths.extend(sample.length for sample in samples)
        return capture(self, samples)

    monkeypatch.setattr(Capturer, "capture", counting)
    return lengths


def rows_of(samples, member=f"{HOOK}.npy"):
    return np.concatenate([sample[member] for sample in samples])


def assert_same_rows(found, expected):
    """In any order, each as often. Equal sorted projections show that, up to rounding."""
    directions = np.random.default_rng(0).standard_normal((expected.shape[1], 8))
    assert found.shape == expected.shape
    np.testing.assert_allclose(*(np.sort(rows @ directions, axis=0) for rows in (found, expected)), atol=1e-5)


def test_its_rows_are_those_that_the_job_stores(whole, stored):
    assert {len(batch) for batch in whole[:-1]} == {50}
    assert_same_rows(torch.cat(whole).numpy(), rows_of(stored))


def test_hooks_come_aligned_and_decoded_from_a_file_with_no_output(job, tmp_path, monkeypatch):
    hooks = [HOOK, {"site": "mlp_hidden.0", "store": "sign"}]
    job = job | {"capture": {"hooks": hooks}, "run": {"threads": 1}}
    samples = store(job, tmp_path / "stored")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    batches = list(distcap.stream("job.yaml", 300, skip_special=True, dtype=torch.float64))
    found = torch.cat([torch.cat([batch[HOOK], batch["mlp_hidden.0"]], 1) for batch in batches])
    signs = np.unpackbits(rows_of(samples, "mlp_hidden.0.sign.npy"), axis=1)
    assert found.dtype == torch.float64
    assert_same_rows(found.numpy(), np.hstack([rows_of(samples), signs])[rows_of(samples, "tokens.npy") != 0])
    assert {path.name for path in tmp_path.iterdir()} == {"stored", "job.yaml"}


@pytest.mark.parametrize("ranks", [2, pytest.param(6, marks=pytest.mark.slow)])
def test_ranks_share_the_rows_evenly(job, stored, ranks, monkeypatch, caplog):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    shares = []
    for rank in range(ranks):
        monkeypatch.setenv("RANK", str(rank))
        shares.append(torch.cat(list(distcap.stream(job, 500))).numpy())
    assert_same_rows(np.concatenate(shares), rows_of(stored))
    assert max(map(len, shares)) < 1.2 * min(map(len, shares))
    assert caplog.text.count("Pass steps=N") == 1


def test_only_lanes_of_equal_load_go_to_one_rank():
    owners = lane_owners({0: 900, 1: 100, 2: 99, 3: 100, 4: 98, 5: 97, 6: 3}, 2)
    assert owners == {1: 0, 3: 1, 2: 0, 4: 1}


def test_other_lanes_make_up_for_one_that_runs_dry_as_in_the_stored_job(job, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("distcap.data.plan.source.TOKENISED_BYTES", 0)  # As if too large to count.
    for number in range(2):
        records = [{"text": t, "ok": number or i < 2} for i, t in enumerate(make_texts(60))]
        lines = (json.dumps(record | {"ok": bool(record["ok"])}) for record in records)
        (tmp_path / f"{number}.jsonl").write_text("\n".join(lines))
    data = {"source": f"{tmp_path}/*.jsonl", "lanes": 2, "shuffle": False, "where": {"ok": True}}
    job = job | {"data": data | {"max_tokens": 800}}
    expected = rows_of(store(job, tmp_path / "out"))
    assert len(expected) >= 800
    assert_same_rows(torch.cat(list(distcap.stream(job))).numpy(), expected)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    list(distcap.stream(job))
    assert "falls short of its budget" in caplog.text


@pytest.mark.parametrize("start", [1, 9, 40, -9, -1])
def test_start_goes_on_to_the_bit_and_repeats_less_than_a_buffer(job, whole, start, computed):
    start %= len(whole)
    rest = torch.cat(list(distcap.stream(job, start=start, **SMALL)))
    assert torch.equal(rest, torch.cat(whole[start:]))
    assert (sum(computed) - len(rest)) * 32 * 4 <= 120_000 < sum(batch.nbytes for batch in whole) / 3


def test_the_ends_of_start(job, whole):
    assert not list(distcap.stream(job, start=len(whole), **SMALL))
    with pytest.raises(DistcapError, match=f"past the last batch: there are {len(whole)}"):
        next(distcap.stream(job, start=len(whole) + 1, **SMALL))


def test_steps_are_the_first_batches_and_a_seed_gives_others(job, whole):
    assert torch.equal(
        torch.stack(list(distcap.stream(job, start=2, steps=5, **SMALL))), torch.stack(whole[2:5])
    )
    assert not torch.equal(next(distcap.stream(job, seed=1, **SMALL)), whole[0])


def test_too_many_steps_raise_as_soon_as_that_is_known(job, whole):
    with pytest.raises(DistcapError, match=r"steps: .* too many: the job has"):
        distcap.stream(job, steps=len(whole) + 1, **SMALL)
    with pytest.raises(DistcapError, match=r"steps: .* too many: this rank has"):
        for batch in distcap.stream(job, steps=len(whole) - 1, skip_special=True, **SMALL):
            assert len(batch) == 50


def test_a_batch_mixes_more_sequences_than_the_buffer_could_hold_whole(job, stored):
    rows = rows_of(stored)
    sequence = np.repeat(np.arange(len(stored)), [len(sample["tokens.npy"]) for sample in stored])
    batches = list(distcap.stream(job, 200, buffer="300kB", skip_special=True))[:-1]
    nearest = (torch.cdist(batch, torch.from_numpy(rows)).argmin(1) for batch in batches)
    met = [len(set(sequence[found])) for found in nearest]
    held = (300_000 - 3 * 200 * 128) // (128 + 32) // 16
    assert np.median(met) > held and min(met) > held / 2


def test_a_buffer_that_holds_few_sequences_is_warned_of(job, caplog):
    distcap.stream(job)
    assert not caplog.records
    distcap.stream(job, 100, buffer="120kB")
    assert "a batch mixes only about" in caplog.text


def test_memory_stays_within_the_buffer(job, tmp_path):
    source = write_jsonl(tmp_path / "many.jsonl", make_texts(300))
    wide = job | {"data": {"source": str(source)}, "capture": {"hooks": ["mlp_hidden.*", "mlp_gate.*"]}}
    batches = distcap.stream(wide, 100, buffer="10MB")
    tracemalloc.start()
    try:
        next(batches)
        snapshot = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
        )
        first = sum(trace.size for trace in snapshot.traces)
        before = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        served = sum(rows.nbytes for batch in batches for rows in batch.values())
        grown = tracemalloc.get_traced_memory()[1] - before
    finally:
        tracemalloc.stop()
    assert first + grown < 10**7 < served / 2


def test_errors_of_the_model_and_of_the_source_reach_the_caller(job, tmp_path, monkeypatch):
    batches = distcap.stream(job, **SMALL)
    next(batches)
    with monkeypatch.context() as patch, pytest.raises(DistcapError, match="ZeroDivisionError"):
        patch.setattr("distcap.model.capture.hooked_model.run_to_hooks", lambda *_: 1 / 0)
        list(batches)
    source = write_jsonl(tmp_path / "notes.jsonl", make_texts(20))
    batches = distcap.stream(job | {"data": {"source": str(source)}})
    source.unlink()
    with pytest.raises(DistcapError, match="it is gone"):
        next(batches)


def test_the_trainer_keeps_its_settings_between_batches(job, whole):
    def settings():
        state = torch.get_rng_state().tolist(), torch.get_num_threads(), torch.is_grad_enabled()
        return *state, signal.getsignal(signal.SIGTERM)

    before, weight = settings(), torch.ones(32, requires_grad=True)
    batches = distcap.stream(job, **SMALL)
    with torch.autocast("cpu", torch.bfloat16):
        for batch, expected in zip(itertools.islice(batches, 5), whole, strict=False):
            assert settings() == before and torch.equal(batch, expected)
            (batch * weight).sum().backward()
    batches.close()
    assert settings() == before


def test_streams_that_end_in_the_order_they_began_leave_no_patch(job):
    before = masking_utils.find_packed_sequence_indices
    first, second = (distcap.stream(job | {"run": {"threads": 1}}, **SMALL) for _ in range(2))
    next(first), next(second)
    first.close()
    assert masking_utils.find_packed_sequence_indices is not before
    second.close()
    assert masking_utils.find_packed_sequence_indices is before


def test_rows_that_overflow_the_dtype_raise(job, tiny_model, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    model.transformer.wpe.weight.data[3, 0] = 70_000
    model.save_pretrained(tmp_path)
    huge = job | {"model": {"name": str(tmp_path)}, "tokens": {"length": 16, "tokenizer": str(tiny_model)}}
    with pytest.raises(DistcapError, match="float16 ends at 65,504"):
        next(distcap.stream(huge, dtype=torch.float16, buffer="2MB"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size=0"),
        ({"buffer": "much"}, "buffer: "),
        ({"dtype": torch.int8}, "dtype="),
        ({"start": 3, "steps": 2}, "past steps"),
    ],
)
def test_mistakes_are_refused_at_the_call(job, options, message):
    with pytest.raises(DistcapError, match=message):
        distcap.stream(job, **options)
