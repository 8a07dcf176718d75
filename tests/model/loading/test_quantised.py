"""Quantised checkpoints, as far as they run on a CPU."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from distcap.errors import DistcapError
from distcap.model.planning import pin_model, plan_hooks
from tests.model.sites.shrinking import tiny_model_of
from tests.support.models import captured, job_for, token_sample, worst_error

SAMPLES = [token_sample(length, length) for length in (30, 17, 5)]
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def assert_rows_of(reference, model, others=(), tolerance=1e-4):
    """With the later blocks unloaded, and with all of the model."""
    for hooks in (["resid_post.1"], ["resid_post.1", "loss", *others]):
        for sample, rows in zip(SAMPLES, captured(job_for(model, hooks), SAMPLES), strict=True):
            ids = torch.tensor(sample.input).long()[None]
            with torch.no_grad():
                output = reference(input_ids=ids, labels=ids, output_hidden_states=True)
            assert worst_error(rows["resid_post.1"], output.hidden_states[2][0].float()) < tolerance
            if "loss" in rows:
                assert rows["loss"][1:].mean() == pytest.approx(output.loss.item(), tolerance)


def save_as(model, folder, settings, quantise):
    """`quantise` gives what a weight is saved as, and writes into it what that stands for."""
    model.save_pretrained(folder)
    saved, weights = {}, model.state_dict()
    for name in load_file(folder / "model.safetensors"):
        saved |= quantise(name, weights[name]) or {name: weights[name]}
    save_file(saved, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("saved", [True, False])
@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes_gives_the_rows_of_transformers_own_loading(tmp_path, bits, saved):
    # OLMo's blocks end in a projection, which a quantiser would spare if it were the model's last weight.
    tiny_model_of("olmo", hidden_size=64, intermediate_size=128).save_pretrained(tmp_path / "plain")
    settings = {"quant_method": "bitsandbytes", f"load_in_{bits}bit": True, "llm_int8_threshold": 0.0}
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "plain", quantization_config=transformers.BitsAndBytesConfig.from_dict(settings)
    )
    reference.save_pretrained(tmp_path / "quantised")
    on_loading = {"name": tmp_path / "plain", "kwargs": {"quantization_config": settings}}
    others = ["attn_q.0", "mlp_gate.0", "mlp_out.0"]
    assert_rows_of(
        reference, tmp_path / "quantised" if saved else on_loading, others, 2e-2 if bits == 8 else 1e-4
    )


def save_fp8(folder):
    def quantise(name, weight):
        if not name.endswith("_proj.weight"):
            return None
        scales = weight.abs().unflatten(1, (-1, 16)).unflatten(0, (-1, 16)).amax((1, 3)) / 448
        spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
        small = (weight / spread).to(torch.float8_e4m3fn)
        weight.copy_(small.float() * spread)
        return {name: small, f"{name}_scale_inv": scales}

    model = tiny_model_of("qwen3")
    save_as(model, folder, {"quant_method": "fp8", "weight_block_size": [16, 16]}, quantise)
    return model


def test_fp8_is_dequantised(tmp_path):
    assert_rows_of(save_fp8(tmp_path), tmp_path, ["mlp_gate.0"])


@pytest.fixture
def mxfp4(tmp_path):
    def quantise(name, weight):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        experts, inputs, outputs = weight.shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-6, -3, codes.shape[:-1])
        values = torch.cat([FP4, -FP4])[codes] * 2.0 ** exponents[..., None]
        weight.copy_(values.flatten(2).transpose(1, 2))
        blocks = codes[..., ::2] + 16 * codes[..., 1::2]
        return {f"{name}_blocks": blocks.byte(), f"{name}_scales": (exponents + 127).byte()}

    model = tiny_model_of("gpt_oss", intermediate_size=32)
    save_as(model, tmp_path, {"quant_method": "mxfp4"}, quantise)
    return model


@pytest.mark.skipif(torch.__version__ < "2.7", reason="transformers' MXFP4 then needs a GPU")
def test_mxfp4_has_its_router_once_it_is_dequantised(mxfp4, tmp_path):
    kwargs = {"quantization_config": {"quant_method": "mxfp4", "dequantize": True}}
    assert_rows_of(mxfp4, {"name": tmp_path, "kwargs": kwargs}, ["router.0"])


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["router.1", {"module": "model.layers.0.mlp.experts"}])
def test_a_module_that_the_mxfp4_kernels_bypass_is_refused_at_planning(mxfp4, tmp_path, hook):
    job = job_for(tmp_path, ["mlp_in.0", hook])
    with pytest.raises(DistcapError, match=r"never call model.layers.\d.mlp.\w+.*dequantize: true"):
        plan_hooks(job, pin_model(job), SAMPLES[0])
