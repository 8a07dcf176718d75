"""Linear layers and norms, by the routes of other CPUs and of GPUs too."""

import os
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNorm, Qwen3NextRMSNormGated
from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

from distcap.model.kernels import linear, pointwise
from distcap.model.loading import cpu
from tests.support.models import job_for, members_from, plain_sites, started, token_sample, worst_error

SAMPLES = [token_sample(64, number) for number in range(2)]
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def assert_plain_rows(capturer, model, hooks, tolerance=1e-4):
    for sample, members in zip(SAMPLES, members_from(capturer, SAMPLES), strict=True):
        expected = plain_sites(model, sample.input, 1)
        assert max(worst_error(members[f"{hook}.npy"], expected[hook]) for hook in hooks) < tolerance


def test_only_amd_with_avx512_leaves_torchs_own_float32_products():
    cpus = [(vendor, level) for vendor in ("AuthenticAMD", "GenuineIntel") for level in ("AVX2", "AVX512")]
    assert [one for one in [*cpus, ("", "SVE256")] if cpu.is_onednn_faster(*one)] == [cpus[1]]


@pytest.mark.slow
def test_a_cpu_that_is_held_to_avx2_does_not_use_onednn():
    code = "import torch; from distcap.model.loading import cpu; print(cpu.uses_onednn(torch.float32))"
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "False\n"


@needs_onednn
@pytest.mark.parametrize("onednn", [True, False])
@pytest.mark.parametrize("name", ["GPT-2", "Llama"])
def test_either_library_gives_the_models_rows_and_leaves_its_weights(family, monkeypatch, name, onednn):
    monkeypatch.setattr(cpu, "is_onednn_faster", lambda *_: onednn)
    (folder, model), hooks = family(name), ["mlp_gate.1", "resid_post.1", "loss"]
    with started(job_for(folder, hooks), SAMPLES) as (capturer, _):
        assert ("packed weights" in capturer.description) == onednn
        assert_plain_rows(capturer, model, hooks)
        ours = capturer.hooked.model
    torch.testing.assert_close(ours.state_dict(), model.state_dict(), rtol=0, atol=0)


@needs_onednn
@pytest.mark.parametrize("onednn", [True, False])
@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"), [("GPT-2", "bfloat16", 0.05), ("Llama", "float16", 0.01)]
)
def test_a_cpu_without_16_bit_kernels_multiplies_in_float32(
    family, monkeypatch, name, dtype, tolerance, onednn
):
    for module in (cpu, linear):
        monkeypatch.setattr(module, "has_kernels", lambda dtype: dtype == torch.float32)
    monkeypatch.setattr(cpu, "is_onednn_faster", lambda *_: onednn)
    monkeypatch.setattr(linear, "_UPCAST_ELEMENTS", 1000)
    multiplied = set()

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, operation, kinds, args=(), kwargs=None):
            if "linear" in operation.name() or operation.name() == "aten::addmm":
                multiplied.add(args[0].dtype)
            return operation(*args, **kwargs or {})

    (folder, model), hooks = family(name), ["resid_post.1", "loss"]
    with started(job_for({"name": folder, "dtype": dtype}, hooks, store="float32"), SAMPLES) as (capturer, _):
        assert_plain_rows(capturer, model, hooks, tolerance)
        with Products():
            members_from(capturer, SAMPLES)
    assert multiplied == {torch.float32}


@pytest.mark.parametrize("kernel", [pointwise._cpu_rms_norm, pointwise._kernel_rms_norm])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("kind", [LlamaRMSNorm, Gemma2RMSNorm, Qwen3NextRMSNorm, torch.nn.RMSNorm])
@torch.no_grad()
def test_fused_norms_equal_the_models_own(kind, dtype, tolerance, kernel):
    generator = torch.Generator().manual_seed(0)
    norm, x = kind(40, eps=0.01).to(dtype), torch.randn(2, 5, 40, generator=generator).to(dtype)
    form = pointwise._rms_form(norm)  # Found while the weights are all 0 or all 1.
    norm.weight.normal_(generator=generator)
    torch.testing.assert_close(kernel(x, norm.weight, *form), norm(x), rtol=tolerance, atol=1e-6)


@pytest.mark.parametrize(
    "norm", [Qwen3NextRMSNormGated(8), Zamba2RMSNormGated(8, 8), torch.nn.LayerNorm(8, bias=False)], ids=type
)
def test_gated_and_centring_norms_are_left_alone(norm):
    assert pointwise._rms_form(norm) is None


@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.parametrize(("name", "norms"), [("Gemma 2", 8), ("Llama", 4)])
def test_every_norm_is_fused_under_a_device_map_too(family, monkeypatch, name, norms, offloaded):
    places = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu", "lm_head": "cpu"}
    run = {"device_map": places | {"model.layers.0": "cpu", "model.layers.1": "disk"}} if offloaded else {}
    (folder, model), calls, kernel = family(name), [], pointwise._cpu_rms_norm
    with started(job_for(folder, ["resid_post.1"], run=run), SAMPLES) as (capturer, _):
        assert_plain_rows(capturer, model, ["resid_post.1"])
        monkeypatch.setattr(pointwise, "_cpu_rms_norm", lambda *args: calls.append(args) or kernel(*args))
        members_from(capturer, SAMPLES[:1])
    assert len(calls) == norms
