"""A layer at a time gives the resident model's bytes, and holds and moves few weights."""

import itertools
import os
import shutil
from concurrent.futures import CancelledError
from contextlib import closing
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from distcap.errors import DistcapError
from distcap.model.capturer import Capturer
from distcap.model.kernels import linear
from distcap.model.sweeper import Sweeper
from tests.model.sites.shrinking import tiny_model_of
from tests.support.models import (
    FAMILIES,
    captured,
    job_for,
    members_from,
    plain_sites,
    save_family,
    started,
    token_sample,
    worst_error,
)
from tests.support.saes import save_lossy

LENGTHS = (50, 7, 33, 50, 21, 64, 12, 40)
SAMPLES = [token_sample(length, ordinal) for ordinal, length in enumerate(LENGTHS)]
RUN = {"batch_tokens": 70}
LAYERWISE = RUN | {"layerwise": True}
QUICK = ("GPT-2", "Gemma 2", "Mixtral", "T5 encoder")


def as_bytes(samples):
    return [{name: array.tobytes() for name, array in members.items()} for members in samples]


def assert_same_bytes(model, hooks, samples=SAMPLES, run=None, **capture):
    """Returns the optimisations that both ways kept."""
    with started(job_for(model, hooks, run=RUN | (run or {}), **capture), samples) as (capturer, _):
        expected, kept = members_from(capturer, samples), capturer.description.partition(";")[2]
    with started(job_for(model, hooks, run=LAYERWISE | (run or {}), **capture), samples) as (capturer, _):
        assert "a layer at a time" in capturer.description
        assert capturer.description.partition(";")[2] == kept
        assert len(list(capturer.batches(samples))) > 2
        assert as_bytes(members_from(Sweeper(capturer), samples)) == as_bytes(expected)
    return kept


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_every_family_gives_the_resident_bytes(family, name):
    hooks = ["resid_post.*", "resid_pre.0", "attn_k.1", {"site": "mlp_in.*", "store": "int8"}]
    causal = "BERT" not in name and "T5" not in name
    kept = assert_same_bytes(family(name)[0], [*hooks, "loss"] if causal else hooks)
    assert ("unpadded batches" in kept) >= (name in ("GPT-2", "Gemma 2", "Llama"))


def test_a_hook_on_the_input_of_the_block_in_which_passes_end(family):
    assert_same_bytes(family("Llama")[0], ["resid_pre.1", "mlp_out.1"])


@pytest.mark.parametrize("packs", [True, False], ids=["packed", "float32 fallback"])
def test_weights_are_cast_and_packed_anew_as_they_load(family, monkeypatch, packs):
    dtype = "float32" if packs else "bfloat16"
    monkeypatch.setattr(linear, "uses_onednn", lambda _: packs and torch.backends.mkldnn.is_available())
    monkeypatch.setattr(linear, "has_kernels", lambda _: packs)
    samples = [token_sample(length, ordinal, slice(-1, None)) for ordinal, length in enumerate(LENGTHS)]
    model = {"name": family("GPT-2")[0], "dtype": dtype}
    kept = assert_same_bytes(model, ["resid_post.2"], samples, positions="last")
    assert "narrowed last MLP" in kept
    assert ("packed weights" if packs else "float32 matmul fallback") in kept


@pytest.mark.slow
def test_a_splice_an_adapter_and_a_pickled_checkpoint(tmp_path):
    model = save_family("Llama", tmp_path / "base", hidden_size=32)
    (tmp_path / "base/model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "base/pytorch_model.bin")
    config = peft.LoraConfig(target_modules=["q_proj", "gate_proj"], init_lora_weights=False)
    peft.get_peft_model(model, config).eval().save_pretrained(tmp_path / "lora")
    keys = {"name": tmp_path / "base", "adapter": tmp_path / "lora"}
    [rows] = captured(job_for(keys, ["mlp_act.1"], run=LAYERWISE), SAMPLES[:1])
    assert worst_error(rows["mlp_act.1"], plain_sites(model, SAMPLES[0].input, 1)["mlp_act.1"]) < 1e-4
    (tmp_path / "sae").mkdir()
    splice = {"site": "resid_post.1", "sae": str(save_lossy(tmp_path / "sae"))}
    hooks = ["resid_post.1", "loss", "base_loss", "kl", {"site": "logits", "store": "topk:3"}]
    assert_same_bytes(keys | {"splice": splice}, hooks)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma4_text", "jamba"])
def test_shared_keys_per_layer_inputs_and_recurrent_blocks(kind, tmp_path):
    sizes = {"vocab_size": 97, "hidden_size": 24, "intermediate_size": 44, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    own = {
        "gemma4_text": {
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "vocab_size_per_layer_input": 97,
            "hidden_size_per_layer_input": 6,
            "head_dim": 8,
            "global_head_dim": 8,
            "sliding_window": 5,
        },
        "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 3},
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes, **own[kind])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    assert_same_bytes(tmp_path, ["resid_post.*", "loss"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["zamba2", "gemma3n_text", "albert"])
def test_shared_blocks_and_several_streams(kind, tmp_path):
    auto = transformers.AutoModel if kind == "albert" else transformers.AutoModelForCausalLM
    tiny_model_of(kind, auto).save_pretrained(tmp_path)
    assert_same_bytes(tmp_path, ["resid_post.*"], SAMPLES[:4], {"optimize": False})


def test_blocks_that_leave_their_state_on_the_model_are_refused(family, monkeypatch):
    plain, left = LlamaDecoderLayer.forward, {}

    def forward(block, hidden_states, **kwargs):
        if block.self_attn.layer_idx == 0:
            left["first"] = hidden_states
        return plain(block, hidden_states, **kwargs) + left["first"]

    monkeypatch.setattr(LlamaDecoderLayer, "forward", forward)
    with pytest.raises(DistcapError, match="pass more than their arguments to each other"):
        captured(job_for(family("Llama")[0], ["resid_post.2"], run=LAYERWISE), SAMPLES)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Its folder, and the bytes of a block's matrices."""
    folder = tmp_path_factory.mktemp("deep")
    save_family("Llama", folder, num_hidden_layers=8)
    return folder, 4 * 24 * (24 + 12 + 12 + 24 + 3 * 44)


def loaded_blocks(model):
    return sum(not block.mlp.up_proj.weight.isnan().any() for block in model.model.layers)


@pytest.mark.parametrize(("spare", "sweeps"), [(10**6, 1), (1, 5)])
def test_a_sweep_reads_each_block_once_and_holds_one(deep, spare, sweeps, caplog):
    folder, block = deep
    others = 4 * (97 * 24 + 8 * 2 * 24)
    run = LAYERWISE | {"max_memory": {"cpu": others + 3 * block + spare}, "optimize": False}
    samples = [token_sample(64, ordinal) for ordinal in range(5)]
    with started(job_for(folder, ["resid_post.7"], run=run), samples) as (capturer, _):
        streamed, held, steps = capturer.hooked.streamed, set(), []

        def advanced(tokens):
            steps.append(tokens)
            held.add(loaded_blocks(streamed.model))

        streamed.close()  # Drops the block that was read ahead.
        before = streamed.reader.bytes_read
        assert len(list(Sweeper(capturer).sweep([samples[:2], samples[2:]], advanced))) == 5
        streamed.close()
        assert 0 <= streamed.reader.bytes_read - before - sweeps * 8 * block <= block
    assert max(held) == 1
    assert ("a kill costs all of them" in caplog.text) == (sweeps > 1)
    assert [step for step in steps if step] == [64 / 8] * (5 * 8)


def test_a_stop_in_mid_sweep_leaves_the_model_as_it_was(deep):
    with started(job_for(deep[0], ["resid_post.7"], run=LAYERWISE), SAMPLES) as (capturer, _):
        sweeper, steps = Sweeper(capturer), iter(range(12))
        expected = as_bytes(members_from(sweeper, SAMPLES))

        def stop_soon(tokens):
            if tokens and next(steps, None) is None:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            list(sweeper.sweep([SAMPLES], stop_soon))
        model = capturer.hooked.model
        assert not any(module._forward_hooks for module in model.modules())
        assert model.config._attn_implementation == "sdpa"
        assert not torch.is_inference_mode_enabled()
        assert as_bytes(members_from(sweeper, SAMPLES)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("room", "same_batches"), [(150, True), (65, False)])
def test_out_of_memory_shortens_the_sweep_before_the_batch(deep, monkeypatch, caplog, room, same_batches):
    forward, held = Capturer._forward, []

    def limited(capturer, indices, samples):
        held.append(sum(sample.length for sample in samples))
        try:
            if sum(held) > room:
                raise torch.OutOfMemoryError
            return forward(capturer, indices, samples)
        finally:
            held.pop()

    samples = [token_sample(35, ordinal) for ordinal in range(8)]
    with started(job_for(deep[0], ["resid_post.2"], run=LAYERWISE), samples) as (capturer, _):
        expected = members_from(Sweeper(capturer), samples)
        monkeypatch.setattr(Capturer, "_forward", limited)
        found = members_from(Sweeper(capturer), samples)
    assert "shorter sweeps" in caplog.text
    assert ("tokens a batch" not in caplog.text) == same_batches
    for ours, theirs in zip(found, expected, strict=True):
        assert worst_error(*(m["resid_post.2.npy"] for m in (ours, theirs))) <= (0 if same_batches else 1e-5)


def test_a_stop_is_obeyed_at_each_block_of_a_halved_batch_and_sweeps_grow_again(deep, monkeypatch, caplog):
    forward = Capturer._forward

    def limited(capturer, indices, samples):
        if len(samples) > 1 or samples[0].length > 35:
            raise torch.OutOfMemoryError
        return forward(capturer, indices, samples)

    samples, steps = [token_sample(35, ordinal) for ordinal in range(8)], []
    with started(job_for(deep[0], ["resid_post.7"], run=LAYERWISE), samples) as (capturer, _):
        monkeypatch.setattr(Capturer, "_forward", limited)
        streamed = capturer.hooked.streamed
        streamed.close()
        before = streamed.reader.bytes_read
        batches = list(Sweeper(capturer).sweep([samples[:4], samples[4:]], steps.append))
        assert [batch.indices for batch in batches] == [[0], [1], [2], [3]] * 2
        assert [step for step in steps if step] == [35 / 8] * (8 * 8)
        assert streamed.reader.bytes_read - before <= 9 * deep[1], "all eight share one trip"
        with pytest.raises(DistcapError, match=r"one sequence from .* even a layer at a time"):
            members_from(Sweeper(capturer), [token_sample(36)])
    assert caplog.text.count("tokens a batch") == 1


def test_a_checkpoint_that_changes_under_a_running_job_stops_it(deep, tmp_path):
    folder = shutil.copytree(deep[0], tmp_path / "model")
    with started(job_for(folder, ["resid_post.7"], run=LAYERWISE), SAMPLES) as (capturer, _):
        save_family("Llama", tmp_path / "new", num_hidden_layers=8, initializer_range=0.1)
        os.replace(tmp_path / "new/model.safetensors", folder / "model.safetensors")
        with closing(Sweeper(capturer)) as sweeper, pytest.raises(DistcapError, match="has changed or gone"):
            members_from(sweeper, SAMPLES)


def test_a_read_that_is_cancelled_keeps_none_of_its_block(deep):
    with started(job_for(deep[0], ["resid_post.7"], run=LAYERWISE), SAMPLES) as (capturer, _):
        streamed, asked = capturer.hooked.streamed, itertools.count()
        streamed.close()
        with pytest.raises((CancelledError, RuntimeError)):
            streamed.reader.read("model.layers.3", SimpleNamespace(is_set=lambda: next(asked) >= 6))
        block = streamed.reader._twin.model.layers[3]
        assert all(weight.is_meta for weight in block.parameters() if weight.ndim > 1)


@pytest.mark.gpu
@pytest.mark.parametrize("name", QUICK)
def test_a_gpu_gives_the_resident_bytes(family, name):
    assert_same_bytes(family(name)[0], ["resid_post.*"], run={"device": "cuda"})
