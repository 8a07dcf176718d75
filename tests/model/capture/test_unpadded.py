"""Unpadded and prefix-sharing batches give a plain pass's rows, are full, and take little work of ours."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from distcap.model.capture.batching import GPU_PADDING, Limits, Size, batch_bytes, batches
from distcap.model.capture.inputs.layout import UnpaddedLayout, prefix_key
from distcap.model.kernels import attention, catalogue
from tests.support.dispatch import count_pass
from tests.support.models import (
    FAMILIES,
    VOCABULARY,
    captured,
    job_for,
    members_from,
    plain_sites,
    save_family,
    started,
    token_sample,
    worst_error,
)

CAUSAL = [name for name, (kind, _) in FAMILIES.items() if not kind.endswith("Model") or "LMHead" in kind]


def behind(prefix, length, ordinal, positions=None):
    """A sample that starts with the first `prefix` tokens of one long text."""
    sample = token_sample(length, ordinal, positions)
    sample.input[:prefix] = token_sample(200, 999).input[:prefix]
    return sample


def chats(positions=None):
    """Two depths of shared prefix, a twin, a sequence that is all prefix, and strangers, one of them long."""
    shapes = [(90, 99, 1), (0, 3, 2), (40, 170, 3), (90, 91, 4), (90, 99, 1), (60, 60, 5), (0, 140, 6)]
    return [behind(*shape, positions) for shape in shapes]


def computed_tokens(capturer):
    counts = []
    embedding = capturer.hooked.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, args: counts.append(args[0].numel()))
    return counts


@pytest.mark.parametrize("name", CAUSAL)
def test_shared_prefixes_are_computed_once_and_stored_for_each_sequence(family, name, caplog):
    (folder, model), samples = family(name), chats()
    hooks = ["resid_post.1", "attn_z.1", "loss", {"site": "logits", "store": "topk:2"}]
    with started(job_for(folder, hooks), samples) as (capturer, _):
        computed = computed_tokens(capturer)
        stored = members_from(capturer, samples)
    assert computed == [90 + 9 + 1 + 130 + 3 + 140] and "Going on without" not in caplog.text
    for sample, members in zip(samples, stored, strict=True):
        expected = plain_sites(model, sample.input, 1)
        assert all(worst_error(members[f"{site}.npy"], expected[site]) < 1e-4 for site in hooks[:3])
        assert worst_error(members["logits.values.npy"], np.sort(expected["logits"])[:, :-3:-1]) < 1e-4


@pytest.mark.parametrize("positions", ["last", "content", "mean"])
def test_chosen_and_pooled_rows_behind_a_shared_prefix(family, positions):
    folder, model = family("Gemma 2")
    samples = chats({"last": slice(-1, None), "content": slice(1, None)}.get(positions))
    found = captured(job_for(folder, ["resid_post.1"], positions=positions), samples)
    for sample, rows in zip(samples, found, strict=True):
        plain = plain_sites(model, sample.input, 1)["resid_post.1"]
        expected = plain[~sample.special].mean(0)[None] if positions == "mean" else plain[sample.positions]
        assert worst_error(rows["resid_post.1"], expected) < 1e-4


class Halving(torch.nn.Module):
    def forward(self, rows):
        return rows / 2


@pytest.mark.parametrize("name", ["GPT-2", "Mistral", "Gemma 2"])
def test_a_splice_behind_a_shared_prefix(family, name):
    (folder, model), samples = family(name), chats()
    # Equal tokens, of which the splice must leave one more alone.
    samples.append(dataclasses.replace(samples[0], special=samples[0].special | (np.arange(99) == 50)))
    splice = {"site": "resid_post.0", "loader": "tests.model.capture.test_unpadded:Halving"}
    found = captured(job_for({"name": folder, "splice": splice}, ["loss", "base_loss"]), samples)
    block = model.transformer.h[0] if name == "GPT-2" else model.model.layers[0]
    for sample, rows in zip(samples, found, strict=True):
        assert worst_error(rows["base_loss"], plain_sites(model, sample.input, 1)["loss"]) < 1e-4
        scale = torch.tensor(np.where(sample.special, 1, 0.5), dtype=torch.float32)[:, None]
        with block.register_forward_hook(lambda _, __, output, scale=scale: output * scale):
            assert worst_error(rows["loss"], plain_sites(model, sample.input, 1)["loss"]) < 1e-4


SMALL = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DENSE = SMALL | {"intermediate_size": 40, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 1}
OTHERS = {
    "sinks": ("gpt_oss", DENSE | EXPERTS | {"sliding_window": 50}, "unpadded"),
    "a window that the trial does not reach": ("mistral", DENSE | {"sliding_window": 100}, "unpadded"),
    "convolutions": ("lfm2", DENSE | {"layer_types": ["conv", "full_attention"]}, "tiled"),
    "chunks that the trial does not reach": (
        "llama4_text",
        DENSE | EXPERTS | {"intermediate_size_mlp": 40, "attention_chunk_size": 64, "pad_token_id": 0},
        "own",
    ),
    "eager only": ("bloom", SMALL, "own"),
    "recurrent": ("mamba", {k: SMALL[k] for k in list(SMALL)[:3]}, "own"),
    "positions of its own": ("roberta", SMALL | {"intermediate_size": 40, "is_decoder": True}, "tiled"),
}


@pytest.mark.parametrize("name", OTHERS)
def test_only_models_that_mix_tokens_by_attention_alone_go_unpadded(tmp_path, name, caplog):
    kind, settings, way = OTHERS[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    for path, weight in model.eval().named_parameters():
        weight.data += torch.randn_like(weight) if path.endswith("sinks") else 0
    model.save_pretrained(tmp_path)
    samples = chats()
    with started(job_for(tmp_path, ["resid_pre.1", "loss"]), samples) as (capturer, _):
        ways = ["tiled attention" in capturer.description, "unpadded batches" in capturer.description]
        stored = members_from(capturer, samples)
    assert ways == [way != "own", way == "unpadded"] and "Going on without" not in caplog.text
    for sample, members in zip(samples, stored, strict=True):
        ids = torch.tensor(sample.input).long()
        with torch.no_grad():
            logits = model(input_ids=ids[None]).logits[0]
        expected = torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none")
        assert worst_error(members["loss.npy"][1:], expected[:, None]) < 1e-4


def test_a_faint_leak_between_tokens_keeps_batches_padded(family):
    def leak(_, __, output):
        return output + 1e-6 * torch.nn.functional.pad(output, (0, 0, 1, -1))

    samples = chats()
    with started(job_for(family("Llama")[0], ["resid_post.1"], run={"optimize": False}), samples) as (c, _):
        hooked = c.hooked
        hooked.model.model.layers[0].mlp.register_forward_hook(leak)
        assert attention.use_tiles(hooked, c._undo)
        assert not attention.unpad_batches(hooked, c._undo)


def test_short_first_documents_do_not_hide_harm_from_padding(tmp_path):
    torch.manual_seed(0)
    config = transformers.ConvBertConfig(
        **SMALL, embedding_size=32, intermediate_size=40, initializer_range=0.3
    )
    model = transformers.ConvBertModel(config).eval()
    model.save_pretrained(tmp_path)
    samples = [token_sample(100, 1), token_sample(97, 2)]
    with started(job_for(tmp_path, ["resid_post.1"]), [token_sample(8, i) for i in range(3)]) as (
        capturer,
        _,
    ):
        found = members_from(capturer, samples)[1]["resid_post.1.npy"]
    with torch.no_grad():
        assert worst_error(found, model(torch.tensor(samples[1].input).long()[None])[0][0]) < 1e-4


def test_an_attention_that_the_job_chose_is_kept(family):
    job = job_for({"name": family("Llama")[0], "attention": "eager"}, ["resid_post.1"])
    with started(job, chats()) as (capturer, _):
        assert "tiled" not in capturer.description and "unpadded" not in capturer.description


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (lambda rows: rows * torch.nan, "gets values that are not finite"),
        (lambda rows: rows * 2, "differs from the plain model's by more than rounding"),
        (lambda rows: rows(), "does not run that way with these versions"),
    ],
)
def test_a_wrong_attention_is_dropped_in_plain_words(family, monkeypatch, caplog, wrong, words):
    right = attention.TiledAttention.__call__
    monkeypatch.setattr(attention.TiledAttention, "__call__", lambda *args: wrong(right(*args)))
    (folder, model), samples = family("Llama"), chats()
    [rows, *_] = captured(job_for(folder, ["resid_post.1"]), samples)
    [warning] = [record.getMessage() for record in caplog.records if record.name.startswith("distcap")]
    assert warning.startswith("Going on without tiled attention: ") and words in warning
    assert "Error" not in warning and "inf%" not in warning
    assert worst_error(rows["resid_post.1"], plain_sites(model, samples[0].input, 1)["resid_post.1"]) < 1e-4


@given(
    st.lists(st.tuples(st.sampled_from([0, 50, 150]), st.integers(1, 50)), max_size=60), st.integers(1, 900)
)
def test_unpadded_batches_are_full_and_within_their_limit(shapes, limit):
    samples = [behind(prefix, prefix + own, number) for number, (prefix, own) in enumerate(shapes)]
    sizes = [Size(sample.length, 1, "", prefix_key(sample)) for sample in samples]
    found = list(batches(sizes, Limits(limit, 10**9, padding=None)))
    assert sorted(index for batch in found for index in batch) == list(range(len(samples)))

    def cost(batch):
        computed = UnpaddedLayout([samples[index] for index in batch], share_prefixes=True).tokens.size
        return max(computed, sum(samples[index].length for index in batch) / 16)

    assert all(len(batch) == 1 or cost(batch) <= limit for batch in found)
    assert all(cost([*batch, after[0]]) > limit for batch, after in itertools.pairwise(found))


def test_padded_batches_on_a_gpu_have_few_lengths_and_at_most_a_quarter_of_padding():
    lengths = np.random.default_rng(0).integers(64, 500, 400).tolist()
    limits = Limits(8192, 10**9, GPU_PADDING, round_up_to=500)
    found = [[lengths[i] for i in batch] for batch in batches([Size(n, 1) for n in lengths], limits)]
    padded = [limits.padded_length(max(batch)) for batch in found]
    assert len({limits.padded_length(n) for n in lengths}) <= 25 and max(padded) == 500
    assert all(
        0.75 * n * len(batch) <= sum(batch) <= n * len(batch) <= 8192
        for batch, n in zip(found, padded, strict=True)
    )
    assert sum(lengths) / len(found) > 5000


def test_wide_rows_do_not_starve_a_batch():
    row_bytes = 28 * (3072 * 2 + 8192 // 8)  # configs/llama-c4-sparsity.yaml
    sizes = [Size(n, n * row_bytes) for n in (512, 97, 512, 340, 61, 512, 288, 178)]
    assert list(batches(sizes, Limits(32768, batch_bytes(row_bytes), padding=None))) == [list(range(8))]


def test_an_all_layer_pass_takes_few_operations_of_ours_and_few_copies(tmp_path, monkeypatch):
    save_family("Llama", tmp_path, num_hidden_layers=28, max_position_embeddings=512)
    samples = [token_sample(n, n, slice(1, None)) for n in (512, 97, 512, 340, 61, 512, 288, 178)]
    job = job_for(tmp_path, ["mlp_in.*", {"site": "mlp_gate.*", "store": "sign"}], positions="content")
    monkeypatch.delitem(catalogue.OPTIMISATIONS, "packed weights")
    with started(job, samples) as (capturer, _):
        counts = count_pass(capturer, samples)
    assert counts.passes == 1 and counts.copies <= 12
    # Against the model's own modules alone: tiles would add to the whole, and flatter the share.
    with started(job_for(tmp_path, ["resid_post.27"], run={"optimize": False}), samples) as (capturer, _):
        plain = count_pass(capturer, samples[:1])
    assert counts.ours <= (plain.operations - plain.ours) / 3
