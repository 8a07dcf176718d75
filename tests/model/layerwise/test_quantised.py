"""Quantised checkpoints a layer at a time, against the resident model that transformers loads."""

import gc
import threading

import peft
import pytest
import torch
import transformers
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from distcap.errors import DistcapError
from distcap.model.capture.hooked_model import HookedModel
from distcap.model.loading.devices import Placement
from distcap.model.planning import pin_model, plan_hooks
from tests.model.layerwise.test_rows import LAYERWISE, SAMPLES, assert_same_bytes
from tests.model.loading.test_quantised import mxfp4, save_fp8  # noqa: F401
from tests.model.sites.shrinking import tiny_model_of
from tests.support.models import job_for, members_from, started

pytestmark = pytest.mark.filterwarnings("ignore")

HOOKS = ["resid_post.*", "loss"]


def bitsandbytes_model(folder, bits, saved):
    tiny_model_of("olmo", hidden_size=64, intermediate_size=128).save_pretrained(folder / "plain")
    settings = {"quant_method": "bitsandbytes", f"load_in_{bits}bit": True, "bnb_4bit_quant_type": "nf4"}
    if not saved:
        return {"name": folder / "plain", "kwargs": {"quantization_config": settings}}
    transformers.AutoModelForCausalLM.from_pretrained(
        folder / "plain", quantization_config=transformers.BitsAndBytesConfig.from_dict(settings)
    ).save_pretrained(folder / "quantised")
    return {"name": folder / "quantised"}


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "saved"), [(4, True), (4, False), (8, True), (8, False)])
def test_bitsandbytes_with_an_adapter(tmp_path, bits, saved):
    keys = bitsandbytes_model(tmp_path, bits, saved)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(tmp_path / "lora")
    assert_same_bytes(keys | {"adapter": tmp_path / "lora"} if saved else keys, HOOKS, SAMPLES[:5])


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
def test_packed_blocks_are_counted_at_their_size_and_none_stays(tmp_path, bits):
    elements = 128 * 64
    job = job_for(bitsandbytes_model(tmp_path, bits, True), ["resid_post.3"], run=LAYERWISE)
    with started(job, SAMPLES) as (capturer, _):
        members_from(capturer, SAMPLES[:1])
        streamed = capturer.hooked.streamed
        streamed.close()
        gc.collect()
        tensors = [found for found in gc.get_objects() if issubclass(type(found), torch.Tensor)]
        packed = [t for t in tensors if t.dtype in (torch.int8, torch.uint8) and not t.is_meta]
        assert not [t.shape for t in packed if t.untyped_storage().nbytes() == elements * bits // 8]
    assert streamed.budget.footprint.weights == pytest.approx(
        (tmp_path / "quantised/model.safetensors").stat().st_size, rel=0.35
    )


def test_dequantised_fp8(tmp_path):
    save_fp8(tmp_path)
    assert_same_bytes(tmp_path, HOOKS)


@pytest.mark.slow
def test_fp8_that_a_gpu_would_keep_loads_as_it_does_whole(tmp_path, monkeypatch):
    """Its kernels need a GPU, so only the weights are compared."""
    save_fp8(tmp_path)
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    whole = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    job = job_for(tmp_path, ["loss"], run=LAYERWISE)
    plan = pin_model(job)
    hooked = HookedModel(job, plan, plan_hooks(job, plan, SAMPLES[0]).hooks, Placement(torch.device("cpu")))
    block = hooked.streamed.reader.read("model.layers.2", threading.Event())
    assert {weight.dtype for weight in block.values()} == {torch.float8_e4m3fn}
    for key, weight in (hooked.model.state_dict() | block).items():
        assert weight.dtype == whole[key].dtype
        assert "layers.2" not in key or torch.equal(weight.float(), whole[key].float())


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.7", reason="transformers' MXFP4 then needs a GPU")
def test_mxfp4_runs_dequantised_and_is_otherwise_refused_at_planning(mxfp4, tmp_path):  # noqa: F811
    job = job_for(tmp_path, HOOKS, run=LAYERWISE)
    with pytest.raises(DistcapError, match=r"run\.layerwise.*dequantize: true"):
        plan_hooks(job, pin_model(job), SAMPLES[0])
    kwargs = {"quantization_config": {"quant_method": "mxfp4", "dequantize": True}}
    assert_same_bytes({"name": tmp_path, "kwargs": kwargs}, [*HOOKS, "router.1"])
