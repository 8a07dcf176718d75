"""Every causal model that transformers lists, shrunk and random: no site is wrong, and none crashes."""

import contextlib
import dataclasses
import functools
import os
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from distcap.model.capture.hooked_model import HookedModel
from distcap.model.loading import traced_model
from distcap.model.loading.devices import Placement
from distcap.model.planning import pin_model, plan_hooks
from distcap.model.sites.points import Point, attach
from tests.model.sites.shrinking import tiny_model_of
from tests.support.models import captured, job_for, members_from, started, token_sample, worst_error

pytestmark = pytest.mark.filterwarnings("ignore")

PAGE = Path(__file__).parents[3] / "docs" / "sites.md"
TOLERANCE = 1e-3
SAMPLES = [token_sample(length, ordinal) for ordinal, length in enumerate([70, 68, 41, 9, 2])]
for other in SAMPLES[1:3]:
    other.input[:35] = SAMPLES[0].input[:35]

LEFT_OUT = {
    "blt": "not shrunk: its tables of hashes stay large",
    "dots3_note": "not shrunk: its layers have sizes of their own",
    "dots3_note_text": "not shrunk: its layers have sizes of their own",
    "gemma3n": "its vision tower needs timm; gemma3n_text is swept",
    "gemma4_assistant": "takes another model's states, not tokens",
    "gemma4_unified_assistant": "takes another model's states, not tokens",
    "musicgen": "takes codes of sound",
    "musicgen_melody": "takes codes of sound",
    "reformer": "pads its input itself, so that a hook has no row a token",
}
NO_BLOCKS = ("cpmant", "prophetnet", "xlm")
"""The first two add rows of their own to the stream. XLM has no module that is a block."""
LOOPED = ("dory", "hrm_text")
"""These add to the stream between the rounds of a stack."""
MIXERS = re.compile("Mamba|Mixer|Delta|ShortConv$|Lightning|(?<!Kimi)LinearAttention|RecurrentBlock")
"""The classes that mix tokens without softmax attention. A block that has one is a hybrid's."""
HYBRIDS_WITHOUT_A_SUM = ("minimax",)
"""Its stream goes through the norms."""
QUICK = ("qwen3_next", "falcon_h1", "gemma3n_text", "mllama", "rwkv", "xlm")
WELL_KNOWN = {
    "Qwen 3.5": "qwen3_5_text",
    "Qwen3-Next": "qwen3_next",
    "Qwen 4": "qwen4_text",
    "Gemma 4": "gemma4_unified_text",
    "Gemma 4, with per-layer inputs": "gemma4_text",
    "Gemma 3n": "gemma3n_text",
    "gpt-oss": "gpt_oss",
    "Llama 4": "llama4_text",
    "Llama 3.2 Vision": "mllama",
    "DeepSeek-V3": "deepseek_v3",
    "DeepSeek-V3.2": "deepseek_v32",
    "DeepSeek-V4": "deepseek_v4",
    "GLM-4.5": "glm4_moe",
    "OLMo 3": "olmo3",
    "Kimi Linear": "kimi_linear",
    "MiniMax-Text-01": "minimax",
    "Jamba": "jamba",
    "LFM2": "lfm2",
    "Falcon-H1": "falcon_h1",
    "Granite 4": "granitemoehybrid",
    "Nemotron-H": "nemotron_h",
    "RecurrentGemma": "recurrent_gemma",
    "Mamba 2": "mamba2",
    "RWKV": "rwkv",
    "BLOOM": "bloom",
}


def sites_of(structure):
    blocks = structure.blocks
    found = {f"{site}.{i}": at for i, block in enumerate(blocks) for site, at in block.sites.items()}
    return {name: point for name, point in (found | structure.sites).items() if isinstance(point, Point)}


def plain_pass(model, sample, points):
    """The untouched model's tensors at the points, its own outputs, and what each block's MLP was given."""
    rows, mlp_inputs, ids = {}, {}, torch.tensor(sample.input).long()[None]

    def keep(into, name, tensor):
        into[name] = tensor.reshape(ids.numel(), -1).numpy().copy()

    with contextlib.ExitStack() as hooks:
        for name, point in points.items():
            hooks.enter_context(attach(model, point, functools.partial(keep, rows, name)))
        for path, _ in model.named_modules():
            if re.search(r"\.\d+\.(mlp|feed_forward|block_sparse_moe)$", path):
                visit = functools.partial(keep, mlp_inputs, path.rpartition(".")[0])
                hooks.enter_context(attach(model, Point(path, "input"), visit))
        output = model(input_ids=ids, use_cache=False, output_hidden_states=True)
    if "loss" in points:
        losses = torch.nn.functional.cross_entropy(output.logits[0, :-1], ids[0, 1:], reduction="none")
        rows["loss"] = np.append(0, losses)[:, None]
    return rows, output.hidden_states, mlp_inputs


def assert_meanings(model, structure, rows, hidden_states, mlp_inputs):
    """The plain rows are what their names say, by transformers' own outputs and module names."""
    length = len(rows["resid_post.0"])
    loops = model.config.model_type in LOOPED
    states = [state.reshape(length, -1).numpy() for state in hidden_states or ()]
    for i, block in enumerate(structure.blocks):
        before, after = rows[f"resid_pre.{i}"], rows[f"resid_post.{i}"]
        assert not np.allclose(before, after)
        if i + 1 < len(structure.blocks) and not loops:
            np.testing.assert_array_equal(after, rows[f"resid_pre.{i + 1}"])
            # Some lists start after the embeddings, and some hold one stream of several.
            near = [state for state in states[i : i + 2] if state.shape == after.shape]
            if near and not block.entry.first_axis_to:
                assert any(np.allclose(after, state, atol=1e-5) for state in near), f"hidden state {i}"
        if terms := [rows[name] for name in (f"attn_out.{i}", f"mlp_out.{i}") if name in rows]:
            gain = float(getattr(model.get_submodule(block.path), "layer_scalar", 1))
            if block.summed:
                assert worst_error(gain * before + sum(terms), after) < 1e-5, f"sum {i}"
            if f"resid_mid.{i}" in rows and f"attn_out.{i}" in rows:
                assert worst_error(before + terms[0] / gain, rows[f"resid_mid.{i}"]) < 1e-5, f"middle {i}"
        if f"mlp_in.{i}" in rows and block.path in mlp_inputs and block.entry.call == block.entry.calls - 1:
            np.testing.assert_array_equal(rows[f"mlp_in.{i}"], mlp_inputs[block.path])


@contextlib.contextmanager
def traced_once():
    """Planning and each rank trace the model anew, which would double the sweep's time."""
    find, found = traced_model.find_structure, []

    def remembered(*arguments):
        found[:] = found or [find(*arguments)]
        return found[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(traced_model, "find_structure", remembered)
        yield


@torch.no_grad()
def checked(model):
    """Holds every site to a plain pass. Returns the model's structure, and how its batches ran."""
    with tempfile.TemporaryDirectory() as folder, traced_once():
        model.save_pretrained(folder)
        if type(model.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            model.whole_config.save_pretrained(folder)  # Its text part alone is no checkpoint.
        job = job_for(folder, ["resid_post.1"])
        plan = pin_model(job)
        structure = traced_model.trace_model(job, plan).structure
        if not structure.blocks:
            assert not sites_of(structure)
            return structure, ""
        points = {name: point for name, point in sites_of(structure).items() if name != "logits"}
        with started(job_for(folder, list(points)), SAMPLES) as (capturer, _):
            stored, description = members_from(capturer, SAMPLES), capturer.description
        partly = HookedModel(
            job, plan, plan_hooks(job, plan, SAMPLES[0]).hooks, Placement(torch.device("cpu"))
        )
        early = partly.float_rows(SAMPLES[-1:])["resid_post.1"].values.numpy()
    for sample, members in zip(SAMPLES, stored, strict=True):
        rows, *outputs = plain_pass(model, sample, points)
        for name, expected in rows.items():
            assert worst_error(members[f"{name}.npy"], expected) < TOLERANCE, (
                name,
                sample.length,
                description,
            )
    if "loss" in points:  # It means nothing if a token sees later ones.
        shared = plain_pass(model, dataclasses.replace(SAMPLES[0], input=SAMPLES[0].input[:35]), points)[0][
            "loss"
        ]
        assert worst_error(stored[0]["loss.npy"][:35], shared) < TOLERANCE, "it is not causal"
    assert_meanings(model, structure, rows, *outputs)
    assert worst_error(early, rows["resid_post.1"]) < TOLERANCE, "with the later blocks unloaded"
    return structure, description


def assert_hybrid_blocks(model_type, model, structure):
    for block in structure.blocks:
        module = model.get_submodule(block.path)
        classes = {type(part).__name__ for part in module.modules()}
        if not any(MIXERS.search(type(part).__name__) for part in module.children()):
            continue
        if dict(module.named_children()).keys() & {"mlp", "feed_forward", "shared_mlp", "mlp_block"}:
            assert isinstance(block.sites["mlp_in"], Point), block.sites["mlp_in"]
            assert len(block.summed) == 4 or model_type in HYBRIDS_WITHOUT_A_SUM, block.sites["attn_out"]
            assert isinstance(structure.sites["loss"], Point)
        if not any(name.endswith("Attention") and not MIXERS.search(name) for name in classes):
            assert all(isinstance(block.sites[f"attn_{site}"], str) for site in "qkvz")


@functools.cache
def findings(model_type):
    """For each of the four checks and for prefixes: "yes", "some" blocks, or "-"."""
    model = tiny_model_of(model_type)
    structure, description = checked(model)
    assert_hybrid_blocks(model_type, model, structure)

    def share(flags):
        return "-" if not any(flags) else "yes" if all(flags) else "some"

    blocks = structure.blocks
    return {
        "`resid_post`": share([True for _ in blocks]),
        "the sum": share([bool(block.summed) for block in blocks]),
        "`mlp_in`": share([isinstance(block.sites["mlp_in"], Point) for block in blocks]),
        "`loss`": share([isinstance(structure.sites["loss"], Point)]),
        "`attn_q`": share([isinstance(block.sites["attn_q"], Point) for block in blocks]),
        "shared prefixes": share(["shared prefixes" in description]),
    }


@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if name not in LEFT_OUT
    ],
)
def test_a_causal_models_sites_equal_a_plain_pass(model_type):
    if model_type.startswith("qwen4_exp") and torch.__version__ < "2.7":
        pytest.skip("the plain model scatters by int32 indices, which torch 2.6 refuses")
    assert findings(model_type)["`resid_post`"] == ("-" if model_type in NO_BLOCKS else "yes")


@pytest.mark.slow
@pytest.mark.skipif(
    not set(WELL_KNOWN.values()) <= set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    reason="this transformers lacks some of the table's families",
)
def test_the_table_in_the_docs_is_current():
    """UPDATE_DOCS=1 rewrites it."""
    columns = list(findings("rwkv"))
    rows = [["family", *columns], ["---"] * (len(columns) + 1)]
    rows += [[name, *findings(model_type).values()] for name, model_type in WELL_KNOWN.items()]
    text = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    if os.environ.get("UPDATE_DOCS"):
        PAGE.write_text(
            re.sub(r"(?s)(<!-- sweep -->\n).*?(<!-- end -->)", rf"\g<1>{text}\g<2>", PAGE.read_text())
        )
    assert text in PAGE.read_text()


def test_a_shared_block_is_counted_by_its_calls():
    structure, _ = checked(tiny_model_of("albert", transformers.AutoModel))
    assert (len(structure.blocks), len({block.path for block in structure.blocks})) == (4, 1)


def test_gemma_4s_terms_carry_its_block_scale(caplog):
    model = tiny_model_of("gemma4_text", hidden_size_per_layer_input=0)
    assert all(abs(block.layer_scalar - 1) > 1e-3 for block in model.model.layers)
    structure, _ = checked(model)
    assert all(len(block.summed) == 4 for block in structure.blocks)
    assert "the factor times resid_pre" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "axis"), [("gemma3n_text", 0), ("deepseek_v4", 2)])
def test_streams_lie_side_by_side_in_a_row(tmp_path, model_type, axis):
    model, seen = tiny_model_of(model_type), []
    model.save_pretrained(tmp_path)
    model.model.layers[1].register_forward_hook(lambda *given: seen.append(given[-1].clone()))
    model(input_ids=torch.tensor(SAMPLES[2].input).long()[None], use_cache=False)
    [rows] = captured(job_for(tmp_path, ["resid_post.1"]), SAMPLES[2:3])
    assert worst_error(rows["resid_post.1"], torch.cat(seen[0].unbind(axis), -1)[0]) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("latent", [None, 16])
def test_an_mlp_that_is_alone_in_its_block_is_no_token_mixer(latent):
    kinds = ["linear_attention", "mlp", "full_attention", "moe"]
    structure, _ = checked(tiny_model_of("nemotron_h", layers_block_type=kinds, moe_latent_size=latent))
    found = [
        [site for site in ("attn_out", "mlp_in", "mlp_out") if isinstance(block.sites[site], Point)]
        for block in structure.blocks
    ]
    assert found == [["attn_out"], ["mlp_in", "mlp_out"]] * 2


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_router_that_reads_its_layers_weight_does_not_cost_the_packing(monkeypatch, caplog):
    monkeypatch.setattr("distcap.model.kernels.linear.uses_onednn", lambda _: True)
    _, description = checked(tiny_model_of("longcat_flash"))
    assert "packed weights" in description and "Going on without" not in caplog.text
