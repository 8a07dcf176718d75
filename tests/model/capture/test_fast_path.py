"""Batches, optimisations and their fallbacks, running out of memory, and the copies from a GPU."""

import contextlib
import types
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from distcap.errors import DistcapError, FailureError
from distcap.model.capture import transfer
from distcap.model.capture.batching import WINDOW_BYTES, Limits, Size, batches, gpu_batch_tokens
from distcap.model.capture.encoding import encode
from distcap.model.kernels import catalogue, linear
from tests.support.models import (
    captured,
    job_for,
    members_from,
    plain_sites,
    save_family,
    started,
    token_sample,
    worst_error,
)

SAMPLES = [token_sample(length, i) for i, length in enumerate([50, 49, 50, 50, 48, 50, 7, 50])]
HOOKS = [
    "resid_post.1",
    {"site": "mlp_gate.0", "store": "sign"},
    {"site": "attn_k.1", "store": "int8"},
    "loss",
]


def assert_equal_members(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert {name: rows.tobytes() for name, rows in ours.items()} == {
            n: r.tobytes() for n, r in theirs.items()
        }


@given(st.lists(st.integers(1, 600), max_size=200), st.integers(1, 4096), st.sampled_from([1, 200_000]))
def test_batches_hold_each_sample_once_within_the_limits(lengths, tokens, row_bytes):
    dealt = list(batches([Size(n, n * row_bytes) for n in lengths], Limits(tokens, 10**8)))
    assert sorted(index for batch in dealt for index in batch) == list(range(len(lengths)))
    done = set()
    for batch in dealt:
        real, computed = sum(lengths[i] for i in batch), len(batch) * max(lengths[i] for i in batch)
        assert real > 0.95 * computed
        assert len(batch) == 1 or (computed <= tokens and real * row_bytes <= 10**8)
        done |= set(batch)
        next_due = min(set(range(len(lengths) + 1)) - done)
        assert sum(lengths[i] for i in done if i > next_due) * row_bytes <= WINDOW_BYTES


def test_packed_sequences_stay_in_order_and_a_fuller_gpu_gets_smaller_batches():
    assert list(batches([Size(8, 1)] * 5 + [Size(3, 1)], Limits(16, 99))) == [[0, 1], [2, 3], [4], [5]]
    assert gpu_batch_tokens(14336, 2, 64 * 2**30) > gpu_batch_tokens(14336, 2, 4 * 2**30)


def test_bytes_do_not_depend_on_earlier_shards(family):
    with started(job_for(family("Llama")[0], HOOKS), SAMPLES) as (capturer, _):
        first = members_from(capturer, SAMPLES)
        members_from(capturer, SAMPLES[3:])
        assert_equal_members(members_from(capturer, SAMPLES), first)


def test_long_rope_never_batches_across_its_switch(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 3, "long_factor": [9.0] * 3}
    model = save_family("Phi-3", tmp_path, rope_parameters=rope, original_max_position_embeddings=49)
    for sample, rows in zip(SAMPLES, captured(job_for(tmp_path, ["resid_post.1"]), SAMPLES), strict=True):
        assert worst_error(rows["resid_post.1"], plain_sites(model, sample.input, 1)["resid_post.1"]) < 1e-4


@pytest.mark.parametrize("wrong", [lambda *args: args[-1].new_ones(*args[-1].shape[:-1], len(args[1])), None])
def test_a_wrong_or_broken_kernel_is_dropped_and_the_others_stay(family, monkeypatch, caplog, wrong):
    folder, model = family("GPT-2")
    monkeypatch.setattr(linear, "uses_onednn", lambda _: True)
    monkeypatch.setattr(linear, "_linear", wrong)
    with started(job_for(folder, ["resid_post.1"]), SAMPLES) as (capturer, _):
        assert "packed" not in capturer.description and "fused activations" in capturer.description
        [members] = members_from(capturer, SAMPLES[:1])
    assert "Going on without packed weights" in caplog.text
    assert (
        worst_error(members["resid_post.1.npy"], plain_sites(model, SAMPLES[0].input, 1)["resid_post.1"])
        < 1e-4
    )


def test_without_optimize_the_rows_are_the_models_own_bit_for_bit(family):
    folder, model = family("GPT-2")
    [rows] = captured(job_for(folder, ["resid_post.1"], run={"optimize": False}), SAMPLES[:1])
    np.testing.assert_array_equal(
        rows["resid_post.1"], plain_sites(model, SAMPLES[0].input, 1)["resid_post.1"]
    )


def test_the_trial_refuses_a_residual_that_does_not_add_up(family):
    with started(job_for(family("Llama")[0], ["attn_out.1"], run={"optimize": False}), SAMPLES) as (
        capturer,
        _,
    ):
        capturer.hooked.model.model.layers[1].register_forward_hook(lambda _, __, output: output * 1.01)
        with pytest.raises(DistcapError, match="is not resid_post"):
            capturer.trial(SAMPLES)


def test_out_of_memory_halves_the_batch(family):
    room = [100]

    def allocate(_, args):
        if args[0].shape[:2].numel() > room[0]:
            raise torch.OutOfMemoryError

    with started(job_for(family("Llama")[0], ["resid_post.0", "resid_post.1"]), SAMPLES) as (capturer, _):
        expected = members_from(capturer, SAMPLES)
        capturer.hooked.model.model.layers[1].register_forward_pre_hook(allocate)
        for found, whole in zip(members_from(capturer, SAMPLES), expected, strict=True):
            assert all(worst_error(found[name], whole[name]) < 1e-5 for name in whole)
        room[0] = 49
        with pytest.raises(FailureError, match="out of memory on the one sequence"):
            members_from(capturer, SAMPLES)


@pytest.mark.parametrize("positions", ["all", "content", "last", "mean"])
@pytest.mark.parametrize("name", ["GPT-2", "GPT-NeoX", "Gemma 3, multimodal", "Llama"])
def test_a_pass_stays_on_its_device_and_reads_no_value_back(family, name, positions, monkeypatch):
    """The meta device stands for a GPU. It has no values, so whatever would wait for one fails."""
    hooks = [*HOOKS, {"site": "attn_z.0", "store": "topk:3"}, {"site": "mlp_in.0", "store": "bfloat16"}]
    hooks += [] if positions == "mean" else [{"site": "logits", "store": "topk:3"}]
    kept = {"content": slice(1, None), "last": slice(-1, None)}.get(positions)
    samples = [token_sample(length, length, kept) for length in (30, 29)]
    mixed, sent = [], set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, kinds, args=(), kwargs=None):
            tensors = [item for item in tree_leaves((args, kwargs)) if isinstance(item, torch.Tensor)]
            if len({tensor.device for tensor in tensors if tensor.ndim}) > 1:
                mixed.append(op)
            return op(*args, **kwargs or {})

    def send(_, tensor):
        sent.add(tensor.device.type)
        return torch.empty_like(tensor, device="cpu").numpy()

    monkeypatch.delitem(catalogue.OPTIMISATIONS, "packed weights")
    with started(job_for(family(name)[0], hooks, positions=positions), samples) as (capturer, _):
        capturer.hooked.device = capturer.hooked.model.to("meta").device
        monkeypatch.setattr(transfer.Transfer, "send", send)
        with Watch():
            [batch] = capturer.capture(samples)
    assert (batch.padding, mixed, sent) == (0, [], {"meta"})


@pytest.mark.parametrize(
    ("name", "rows", "batched"), [("Mixtral", 1, True), ("Mixtral", 9, False), ("Llama", 1, False)]
)
def test_a_token_that_changes_experts_does_not_stop_batching(family, name, rows, batched):
    def reroute(_, __, output):
        if len(output) > 1:
            output[-1, :rows] *= -1

    with started(job_for(family(name)[0], ["mlp_out.1"], run={"optimize": False}), SAMPLES) as (capturer, _):
        capturer.hooked.model.model.layers[1].mlp.register_forward_hook(reroute)
        capturer.trial(SAMPLES)
        assert (len(next(capturer.capture(SAMPLES)).indices) > 1) == batched


class SlowCuda:
    """Stands in for CUDA's streams. A copy happens only when an event after it is waited for."""

    def __init__(self, patch):
        self.queue, self.buffers, self.ordered, self.kept = [], [], 0, 0
        empty, copy = torch.empty, torch.Tensor.copy_

        def pinned(*args, pin_memory=False, **kwargs):
            tensor = empty(*args, **kwargs)
            if pin_memory:
                tensor.view(torch.uint8).fill_(255)
                self.buffers.append(weakref.ref(tensor.untyped_storage()))
            return tensor

        def late_copy(host, source, non_blocking=False):
            if not non_blocking:
                return copy(host, source)
            assert self.ordered == len(self.queue) + 1, "the copy must wait for the kernels before it"
            return self.queue.append([lambda: copy(host, source)])

        def event(blocking):
            before = []
            synchronize = torch.inference_mode()(lambda: [job.pop()() for job in before if job])
            return types.SimpleNamespace(record=lambda _: before.extend(self.queue), synchronize=synchronize)

        stream = types.SimpleNamespace(wait_stream=lambda _: setattr(self, "ordered", self.ordered + 1))
        patch.setattr(transfer, "has_copy_stream", lambda _: True)
        patch.setattr(torch, "empty", pinned)
        patch.setattr(torch.Tensor, "copy_", late_copy)
        patch.setattr(torch.Tensor, "record_stream", lambda *_: setattr(self, "kept", self.kept + 1))
        patch.setattr(torch.cuda, "Stream", lambda _: stream)
        patch.setattr(torch.cuda, "current_stream", lambda _: None)
        patch.setattr(torch.cuda, "stream", contextlib.nullcontext)
        patch.setattr(torch.cuda, "device", contextlib.nullcontext)
        patch.setattr(torch.cuda, "Event", event)


def test_late_copies_give_the_same_bytes_and_buffers_live_until_written(family, monkeypatch):
    with started(job_for(family("Llama")[0], HOOKS, run={"batch_tokens": 100}), SAMPLES) as (capturer, _):
        expected = members_from(capturer, SAMPLES)
        cuda = SlowCuda(monkeypatch)
        ahead = list(capturer.capture(SAMPLES))
    assert len(ahead) > 3 and all(cuda.queue) and cuda.kept == len(cuda.queue)
    found = {
        index: members
        for batch in ahead
        for index, members in zip(batch.indices, batch.wait().members, strict=True)
    }
    del ahead
    assert_equal_members([found[index] for index in sorted(found)], expected)
    assert any(buffer() for buffer in cuda.buffers)
    del found
    assert not any(buffer() for buffer in cuda.buffers)


@pytest.mark.gpu
@pytest.mark.parametrize("store", ["float16", "bfloat16", "int8", "sign", "topk:4"])
def test_a_gpu_encodes_as_the_cpu_does(store):
    rows = torch.randn(50, 45, generator=torch.Generator().manual_seed(0))
    copies = transfer.Transfer({})
    found = [copies.send(member) for member in encode(rows.cuda(), store).members]
    for wait in copies.waits():
        wait()
    for ours, theirs in zip(found, encode(rows, store).members, strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "run",
    [
        {},
        {"device_map": "auto"},
        {"device_map": "auto", "max_memory": {"0": 50_000}},
        {"device_map": "auto", "max_memory": {"0": 1}},
    ],
)
@pytest.mark.parametrize("name", ["GPT-2", "Llama", "GPT-NeoX"])
def test_a_gpu_gives_the_cpus_rows_and_never_synchronises(family, name, run):
    hooks = ["resid_post.1", "attn_k.1", "loss"]
    expected = captured(job_for(family(name)[0], hooks), SAMPLES)
    job = job_for(family(name)[0], hooks, run=run | {"device": "cuda", "batch_tokens": 100})
    with started(job, SAMPLES) as (capturer, _):
        torch.cuda.set_sync_debug_mode("default" if run else "error")
        try:
            ahead = list(capturer.capture(SAMPLES))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    for batch in ahead:
        for index, members in zip(batch.indices, batch.wait().members, strict=True):
            assert all(worst_error(members[f"{hook}.npy"], expected[index][hook]) < 1e-3 for hook in hooks)
