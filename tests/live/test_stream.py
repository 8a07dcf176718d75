"""`distcap.stream` against the stored output of the same job."""

import itertools
import json
import os
import re
import signal
import tracemalloc

import numpy as np
import pytest
import torch
import transformers
from transformers import masking_utils
from transformers.integrations import sdpa_attention

import distcap
from distcap import DistcapError
from distcap.format.plan.job_plan import read_plan
from distcap.live.lanes import lane_owners
from distcap.model.capturer import Capturer
from distcap.model.kernels import heap
from distcap.model.kernels.catalogue import OPTIMISATIONS
from distcap.model.kernels.patching import patch_library
from distcap.storage.opening import open_folder
from tests.support.commands import launch
from tests.support.jobs import make_texts, read_samples, write_jsonl
from tests.support.minio import free_port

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


def shares_of(job, ranks, monkeypatch):
    """The rows of each rank."""
    with monkeypatch.context() as patch:
        patch.setenv("WORLD_SIZE", str(ranks))
        shares = []
        for rank in range(ranks):
            patch.setenv("RANK", str(rank))
            shares.append(torch.cat(list(distcap.stream(job, 500))).numpy())
    return shares


@pytest.mark.parametrize("ranks", [2, pytest.param(6, marks=pytest.mark.slow)])
def test_ranks_share_the_rows_evenly(job, stored, ranks, monkeypatch, caplog):
    shares = shares_of(job, ranks, monkeypatch)
    assert_same_rows(np.concatenate(shares), rows_of(stored))
    assert max(map(len, shares)) < 1.2 * min(map(len, shares))
    assert caplog.text.count("Pass steps=N") == 1


@pytest.mark.slow
def test_ranks_under_accelerate_launch_train_in_step_on_their_own_rows(job, stored, tmp_path):
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    (tmp_path / "train.py").write_text(
        "import distcap, torch, torch.distributed as ranks\n"
        "ranks.init_process_group('gloo')\n"
        "seen = []\n"
        "for x in distcap.stream('job.yaml', 50, buffer='120kB', steps=20):\n"
        "    ranks.all_reduce(x.sum())\n"
        "    seen.append(x)\n"
        "seen += distcap.stream('job.yaml', 50, buffer='120kB', start=20)\n"
        "torch.save(torch.cat(seen), f'{ranks.get_rank()}.pt')\n"
        "ranks.destroy_process_group()\n"
    )
    two = "--multi_gpu", "--num_processes", 2, "--main_process_port", free_port()
    done = launch("accelerate", "launch", *two, "train.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert_same_rows(torch.cat([torch.load(tmp_path / f"{n}.pt") for n in (0, 1)]).numpy(), rows_of(stored))


def test_only_lanes_of_equal_load_go_to_one_rank():
    owners = lane_owners({0: 900, 1: 100, 2: 99, 3: 100, 4: 98, 5: 97, 6: 3}, 2)
    assert owners == {1: 0, 3: 1, 2: 0, 4: 1}


@pytest.fixture
def thinned(tmp_path, monkeypatch):
    """Makes sources with a lane for each file, of whose 60 documents `where` keeps so many."""
    monkeypatch.setattr("distcap.data.plan.source.TOKENISED_BYTES", 0)  # As if too large to count.

    def source(name, kept):
        (tmp_path / name).mkdir()
        for number, count in enumerate(kept):
            texts = make_texts(60, seed=f"{name}{number}")
            lines = (json.dumps({"text": text, "ok": int(i < count)}) for i, text in enumerate(texts))
            (tmp_path / name / f"{number}.jsonl").write_text("\n".join(lines))
        return {"source": str(tmp_path / name), "where": {"ok": 1}}

    return source


@pytest.mark.parametrize(
    ("kept", "budget", "ranks"),
    [
        ([2, 60], {"max_tokens": 800}, 1),
        ([2, 60], {"max_tokens": 800}, 2),
        ([2, 25, 60, 6, 60, 60], {"max_docs": 130}, 3),  # The second runs dry only in making up.
        ([60, 60, 60, 60, 2], {"max_tokens": 2000}, 2),  # The ranks take turns at the last.
    ],
)
def test_other_lanes_make_up_for_dry_ones_as_in_the_stored_job(
    job, thinned, tmp_path, monkeypatch, caplog, kept, budget, ranks
):
    job = job | {"data": thinned("notes", kept) | budget | {"lanes": len(kept), "shuffle": False}}
    expected = rows_of(store(job, tmp_path / "out"))
    assert len(read_plan(open_folder(str(tmp_path / "out"))).rounds) > 1
    shares = shares_of(job, ranks, monkeypatch)
    assert_same_rows(np.concatenate(shares), expected)
    assert max(map(len, shares)) < 1.3 * min(map(len, shares))
    assert "gave only" not in caplog.text


@pytest.mark.parametrize("mode", ["truncate", "chunk"])
def test_uneven_sequences_end_where_the_stored_job_does(job, thinned, tmp_path, monkeypatch, mode):
    data = thinned("notes", [60, 3, 60]) | {"max_tokens": 900, "lanes": 3, "shuffle": False}
    job = job | {"data": data, "tokens": {"length": 48, "mode": mode}}
    expected = rows_of(store(job, tmp_path / "out"))
    assert_same_rows(np.concatenate(shares_of(job, 2, monkeypatch)), expected)


def test_a_source_that_cannot_meet_its_budget_is_warned_of_once(job, thinned, tmp_path, monkeypatch, caplog):
    job = job | {"data": thinned("notes", [2, 9]) | {"max_docs": 50, "lanes": 2, "shuffle": False}}
    expected = rows_of(store(job, tmp_path / "out"))
    caplog.clear()
    assert_same_rows(np.concatenate(shares_of(job, 2, monkeypatch)), expected)
    assert caplog.text.count("gave only 11 of the budget of 50") == 1


@pytest.mark.slow
def test_each_rank_has_the_parts_of_a_mixture_in_proportion_all_along(job, thinned, tmp_path, monkeypatch):
    parts = {"web": (3, [60, 60]), "chat": (1, [2, 60])}
    mix = [{"name": name, "weight": weight} | thinned(name, kept) for name, (weight, kept) in parts.items()]
    job = job | {"data": {"mix": mix, "max_tokens": 3200, "lanes": 2, "shuffle": False}}
    samples = store(job, tmp_path / "out")
    rows = torch.from_numpy(rows_of(samples))
    is_chat = np.concatenate(
        [[s["json"]["docs"][0]["source"] == "chat"] * len(s["tokens.npy"]) for s in samples]
    )
    assert_same_rows(np.concatenate(shares_of(job, 2, monkeypatch)), rows.numpy())
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        served = torch.cat(list(distcap.stream(job, 20, buffer="40kB", skip_special=True)))
        for third in np.array_split(is_chat[torch.cdist(served, rows).argmin(1)], 3):
            assert 0.17 < third.mean() < 0.33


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


def test_a_buffer_that_mixes_worse_than_batches_is_warned_of_with_one_that_does_not(
    job, stored, tmp_path, caplog
):
    rows = torch.from_numpy(rows_of(stored))
    sequence = np.repeat(np.arange(len(stored)), [len(sample["tokens.npy"]) for sample in stored])

    def met(batches):
        return np.mean([len(set(sequence[torch.cdist(x, rows).argmin(1)])) for x in batches if len(x) == 200])

    poor = met(distcap.stream(job, 200, buffer="150kB", skip_special=True))
    told, enough = re.search(r"only about (\d+) sequences.* buffer=(.*) would mix", caplog.text).groups()
    assert poor == pytest.approx(int(told), rel=0.2)
    caplog.clear()
    good = met(distcap.stream(job, 200, buffer=enough, skip_special=True))
    assert not caplog.records
    distcap.run(job | {"output": tmp_path})
    assert (
        good > 0.9 * met(distcap.load(tmp_path).batches(HOOK, 200, buffer=enough, skip_special=True)) > poor
    )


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


def test_a_trainers_lowered_matmul_precision_is_warned_of(job, caplog):
    next(distcap.stream(job, **SMALL))
    assert "matmul precision" not in caplog.text
    torch.set_float32_matmul_precision("high")
    try:
        next(distcap.stream(job, **SMALL))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert "lowered torch's float32 matmul precision" in caplog.text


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


def test_the_trainers_default_device_and_dtype_do_not_reach_the_model(job, whole):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            first = next(distcap.stream(job, **SMALL))
            assert (torch.empty(0).device.type, torch.empty(0).dtype) == ("meta", torch.float64)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(first, whole[0])


def test_what_engines_set_in_the_process_holds_only_while_they_run(job, monkeypatch):
    def settings():
        search = masking_utils.find_packed_sequence_indices
        folder = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
        shares_keys, cudnn = sdpa_attention.use_gqa_in_sdpa, torch.backends.cuda.cudnn_sdp_enabled()
        return search, shares_keys, heap.keeps_large_blocks(), cudnn, folder

    def steer(hooked, undo):  # As on a GPU, with run.compile.
        undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = "ours"
        patch_library(undo, sdpa_attention, "use_gqa_in_sdpa", bool)
        return True

    before, inside, capture = settings(), [], Capturer.capture
    monkeypatch.setitem(OPTIMISATIONS, "steered SDPA", steer)
    monkeypatch.setattr(Capturer, "capture", lambda *given: inside.append(settings()) or capture(*given))
    first, second = (distcap.stream(job | {"run": {"threads": 1}}, **SMALL) for _ in range(2))
    for batches in (first, second) * 4:
        next(batches)
        assert settings() == before
    first.close()
    assert sum(1 for _ in itertools.islice(second, 9)) == 9
    second.close()
    assert settings() == before
    assert {(search is before[0], *others) for search, *others in inside} == {
        (False, bool, True, False, "ours")
    }


def test_a_capture_between_batches_leaves_no_patch_behind(job):
    search = masking_utils.find_packed_sequence_indices
    batches = distcap.stream(job | {"run": {"threads": 1}}, **SMALL)
    next(batches)
    distcap.capture(job["model"]["name"], make_texts(4), HOOK, tokens={"overflow": "keep_start"})
    batches.close()
    assert masking_utils.find_packed_sequence_indices is search


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_trainers_gpu_stays_the_current_one(job):
    for _ in distcap.stream(job | {"run": {"device": "cuda:1"}}, steps=3, **SMALL):
        assert torch.cuda.current_device() == 0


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
