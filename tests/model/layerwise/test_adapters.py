"""Adapters a layer at a time, also those that read or rewrite the model's own weights as they load."""

import peft
import pytest
import torch

from distcap.errors import DistcapError
from distcap.model.planning import pin_model, plan_hooks
from tests.model.layerwise.test_rows import LAYERWISE, SAMPLES, assert_same_bytes
from tests.support.models import captured, job_for, save_family, worst_error

pytestmark = pytest.mark.filterwarnings("ignore")

TARGETS = {"target_modules": ["q_proj", "down_proj"], "r": 4}
SLOW = pytest.mark.slow


def lora(**settings):
    return peft.LoraConfig(**TARGETS | {"lora_alpha": 6} | settings)


def trained(model, config, folder):
    """Changes the model, and saves the adapter."""
    adapted = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("Llama", lora(init_lora_weights="pissa")),
        ("GPT-2", lora(init_lora_weights="olora", target_modules=["c_attn", "c_fc"])),
        pytest.param("Llama", lora(init_lora_weights="mica"), marks=SLOW),
        pytest.param("Llama", lora(use_dora=True, modules_to_save=["up_proj"]), marks=SLOW),
        pytest.param("Mixtral", lora(target_modules=[], target_parameters=["experts.down_proj"]), marks=SLOW),
        pytest.param("Llama", peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), marks=SLOW),
    ],
    ids=["PiSSA", "OLoRA", "MiCA", "DoRA and a whole module", "experts", "IA3"],
)
def test_an_adapter_gives_the_rows_that_it_was_trained_with(tmp_path, family, config):
    model = trained(save_family(family, tmp_path / "base"), config, tmp_path / "adapter")
    keys = {"name": tmp_path / "base", "adapter": tmp_path / "adapter"}
    [rows] = captured(job_for(keys, ["resid_post.1"], run=LAYERWISE), SAMPLES[:1])
    with torch.no_grad():
        output = model(input_ids=torch.tensor(SAMPLES[0].input).long()[None], output_hidden_states=True)
    assert worst_error(rows["resid_post.1"], output.hidden_states[2][0]) < 1e-4
    assert_same_bytes(keys, ["resid_post.1"])


@SLOW
@pytest.mark.parametrize("start", ["pissa_niter_2", "olora"])
def test_rewritten_weights_have_the_resident_bytes_in_16_bits_and_with_a_random_svd(tmp_path, start):
    trained(save_family("Llama", tmp_path / "base"), lora(init_lora_weights=start), tmp_path / "adapter")
    keys = {"name": tmp_path / "base", "adapter": tmp_path / "adapter", "dtype": "bfloat16"}
    assert_same_bytes(keys, ["resid_post.*"])


def test_an_adapter_that_computes_the_weights_anew_is_refused(tmp_path, monkeypatch):
    model = save_family("Llama", tmp_path / "base")
    trained(model, lora(kasa_config=peft.KasaConfig()), tmp_path / "adapter")
    job = job_for({"name": tmp_path / "base", "adapter": tmp_path / "adapter"}, ["mlp_in.1"], run=LAYERWISE)
    with pytest.raises(DistcapError, match=r"run\.layerwise.*LoftQ or KaSA"):
        plan_hooks(job, pin_model(job), SAMPLES[0])
    # A method that planning does not know of shows as it loads.
    monkeypatch.setattr("distcap.model.layerwise.rule.adapter_obstacle", lambda *_: None)
    with pytest.raises(DistcapError, match="cannot be repeated as each block loads"):
        captured(job, SAMPLES)
