"""Tiled and variable-length attention give each sequence textbook attention, in every layout."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.llama import modeling_llama

from distcap.model.capture.inputs.layout import PaddedLayout, UnpaddedLayout
from distcap.model.kernels import attention, tiled_attention, varlen_attention
from distcap.model.kernels.tiled_attention import Scoring, TiledAttention
from distcap.model.kernels.varlen_attention import VarlenAttention
from tests.support.models import job_for, members_from, plain_sites, started, token_sample, worst_error

SINKS = torch.linspace(-2, 3, 6)
SCORINGS = [
    Scoring(0.25),
    Scoring(0.25, window=5),
    Scoring(0.3, window=70),
    Scoring(0.25, window=9, softcap=1.5),
    Scoring(0.25, window=9, sinks=SINKS),
]


def textbook(q, k, v, scoring):
    """`[tokens, heads, width]` of one sequence, whose queries are its last tokens. Also the log-sums."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * scoring.scale
    if scoring.softcap:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    distances = (torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))).to(q.device)
    scores = scores.masked_fill((distances < 0) | (distances >= (scoring.window or len(k))), -torch.inf)
    total = scores.logsumexp(-1)
    with_sinks = total if scoring.sinks is None else torch.logaddexp(total, scoring.sinks[:, None].to(total))
    return torch.einsum("hqk,khd->qhd", (scores - with_sinks[..., None]).exp(), v), total


def sample_of(tokens):
    sample = token_sample(len(tokens))
    return dataclasses.replace(sample, input=np.array(tokens, np.int32))


def assert_textbook(kind, layout, scoring, dtype=torch.float32, key_heads=2, spread=1, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        (torch.randn(*layout.tokens.shape, heads, 16, generator=generator) * scale).to(device, dtype)
        for heads, scale in ((6, spread), (key_heads, 1), (key_heads, 1))
    )
    scoring = scoring._replace(sinks=None if scoring.sinks is None else scoring.sinks.to(device, dtype))
    found = kind(layout)(*(x.transpose(1, 2) for x in (q, k, v)), scoring).flatten(end_dim=1)
    for cells in layout.cells:
        expected, _ = textbook(*(x.flatten(end_dim=1)[cells] for x in (q, k, v)), scoring)
        tolerance = 1e-4 if dtype == torch.float32 else 0.05
        torch.testing.assert_close(found[cells].double(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("key_heads", [1, 2, 6])
@pytest.mark.parametrize(
    ("sequences", "length", "spread"), [(1, 1, 1), (1, 64, 1), (3, 192, 1), (2, 131, 1), (2, 128, 40)]
)
def test_tiles_give_causal_attention(dtype, key_heads, sequences, length, spread):
    layout = PaddedLayout([token_sample(length)] * sequences)
    assert_textbook(TiledAttention, layout, Scoring(0.25), dtype, key_heads, spread)


# Runs of a few letters, so that sequences branch from each other at many depths.
RUNS = st.lists(st.tuples(st.integers(3, 4), st.sampled_from([1, 7, 40, 66])), min_size=1, max_size=4)
BATCHES = st.lists(RUNS.map(lambda runs: [t for t, n in runs for _ in range(n)]), min_size=1, max_size=7)


@given(BATCHES, st.sampled_from(SCORINGS), st.booleans(), st.sampled_from([torch.float32, torch.bfloat16]))
def test_a_token_attends_to_its_own_sequence_alone(batch, scoring, in_order, dtype):
    batch = sorted(batch) if in_order else batch
    layout = UnpaddedLayout([sample_of(tokens) for tokens in batch], share_prefixes=True)
    for tokens, cells in zip(batch, layout.cells, strict=True):
        assert layout.tokens[0, cells].tolist() == tokens
        assert layout.positions[cells].tolist() == list(range(len(tokens)))
    assert_textbook(TiledAttention, layout, scoring, dtype)


@pytest.mark.parametrize("scoring", SCORINGS)
def test_rows_of_one_length_have_windows_soft_caps_and_sinks(scoring):
    assert_textbook(TiledAttention, PaddedLayout([token_sample(192), token_sample(180)]), scoring)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("broken", [False, True])
def test_convolutions_are_used_only_if_they_give_the_kernels_result(monkeypatch, broken):
    if broken:
        product = tiled_attention._grouped_product
        monkeypatch.setattr(tiled_attention, "_grouped_product", lambda *operands: product(*operands) * 1.01)
    assert tiled_attention._convolutions_work.__wrapped__() != broken


def by_sequence(q, k, v, query_starts, key_starts, most_queries, most_keys, scoring):
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert (query_starts.diff().max(), key_starts.diff().max()) == (most_queries, most_keys)
    spans = zip(itertools.pairwise(query_starts), itertools.pairwise(key_starts), strict=True)
    parts = [textbook(q[a:b], k[c:d], v[c:d], scoring) for (a, b), (c, d) in spans]
    return torch.cat([x for x, _ in parts]).to(q.dtype), torch.cat([x for _, x in parts], dim=1).float()


@pytest.fixture
def cuda_kernels_on_the_cpu(monkeypatch):
    """Stand-ins under the real schemas of CUDA's two kernels. Gives the names of those called."""
    called = []

    def flash(*args, scale, window_size_left=None, window_size_right=None):
        *operands, dropout, causal, _ = args
        assert (dropout, causal, window_size_right or 0) == (0, True, 0)
        called.append("flash")
        window = None if window_size_left is None else window_size_left + 1
        return *by_sequence(*operands, Scoring(scale, window)), *[torch.empty(0)] * 3

    def efficient(q, k, v, bias, *args, scale, window_size=None):
        *lengths, dropout, mask_type = args
        assert (bias, dropout, mask_type, q.shape[2]) == (None, 0, 2, k.shape[2])
        called.append("efficient")
        mixed, _ = by_sequence(q[0], k[0], v[0], *lengths, Scoring(scale, window_size))
        return mixed[None], *[torch.empty(0)] * 3, 0, 0

    monkeypatch.setattr(varlen_attention, "has_varlen_kernels", lambda _: True)
    monkeypatch.setattr(varlen_attention, "has_flash_kernel", lambda _: True)
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", flash, "CPU")
    library.impl("_efficient_attention_forward", efficient, "CPU")
    yield called
    library._destroy()


def layouts():
    samples = [sample_of(tokens) for tokens in (range(90), [*range(50), 7, 7], range(50), [9], range(3, 30))]
    return [
        PaddedLayout(samples),
        UnpaddedLayout(samples, share_prefixes=False),
        UnpaddedLayout(samples, share_prefixes=True),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scoring", SCORINGS)
def test_the_variable_length_kernels_are_given_the_right_operands(cuda_kernels_on_the_cpu, scoring, dtype):
    for layout in layouts():
        assert_textbook(VarlenAttention, layout, scoring, dtype)
    tiled = scoring.softcap or (dtype == torch.float32 and scoring.sinks is not None)
    assert cuda_kernels_on_the_cpu == (
        [] if tiled else 3 * ["efficient" if dtype == torch.float32 else "flash"]
    )


@pytest.mark.parametrize(("name", "dtype"), [("Gemma 3", "float32"), ("Qwen 3", "bfloat16")])
def test_a_job_takes_the_variable_length_kernels_where_there_are_any(
    family, cuda_kernels_on_the_cpu, monkeypatch, name, dtype
):
    monkeypatch.setattr(attention, "has_varlen_kernels", bool)
    (folder, model), samples = family(name), [token_sample(50), token_sample(60), token_sample(7, 1)]
    with started(job_for({"name": folder, "dtype": dtype}, ["resid_post.0"], store="float32"), samples) as (
        capturer,
        _,
    ):
        assert "variable-length attention, unpadded batches, shared prefixes" in capturer.description
        cuda_kernels_on_the_cpu.clear()
        found = members_from(capturer, samples)
    assert len(cuda_kernels_on_the_cpu) == 1
    for sample, members in zip(samples, found, strict=True):
        expected = plain_sites(model, sample.input, 0)["resid_post.0"]
        assert worst_error(members["resid_post.0.npy"], expected) < (1e-4 if dtype == "float32" else 0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("kind", [VarlenAttention, TiledAttention])
def test_a_gpu_gives_textbook_attention(kind, scoring, dtype):
    for layout in layouts():
        assert_textbook(kind, layout, scoring, dtype, device="cuda")


@pytest.mark.parametrize(
    ("model", "run", "fails", "used"),
    [
        ({}, {"layerwise": True}, False, "tiled"),
        ({}, {"optimize": False}, False, "sdpa"),
        ({"attention": "eager"}, {}, False, "eager"),
        pytest.param({}, {}, True, "sdpa", marks=pytest.mark.slow),
    ],
)
def test_the_attention_on_record_is_the_one_that_runs(family, monkeypatch, model, run, fails, used):
    calls, samples = set(), [token_sample(9)]

    def watch(holder, name, label, wrong=False):
        plain = getattr(holder, name)
        spoilt = torch.neg if wrong else lambda result: result
        monkeypatch.setattr(holder, name, lambda *a, **k: calls.add(label) or spoilt(plain(*a, **k)))

    watch(TiledAttention, "__call__", "tiled", wrong=fails)
    watch(modeling_llama, "eager_attention_forward", "eager")
    job = job_for({"name": family("Llama")[0]} | model, ["resid_post.1"], run=run)
    with started(job, samples) as (capturer, _):
        calls.clear()
        members_from(capturer, samples)
        assert capturer.setup["attention"] == used and calls == {used} - {"sdpa"}
