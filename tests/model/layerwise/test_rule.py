"""Which jobs run a layer at a time: it follows from the job and from total memory."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers

from distcap.errors import DistcapError
from distcap.model.layerwise import rule
from distcap.model.loading.devices import Placement
from distcap.model.loading.placement import LocalRank
from distcap.model.loading.traced_model import trace_model
from distcap.model.planning import pin_model, plan_hooks
from tests.model.sites.shrinking import tiny_model_of
from tests.support.models import job_for, save_family, token_sample

GB = 10**9
BLOCK = 2 * (2 * 8192 * 8192 + 2 * 8192 * 1024 + 3 * 8192 * 28_672)
EMBEDDINGS = 2 * 128_256 * 8192


@pytest.fixture(scope="module")
def budget_for(tmp_path_factory):
    """For twenty blocks of a 70B Llama, which with its embeddings are 36 GB."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"hidden_size": 8192, "intermediate_size": 28_672, "vocab_size": 128_256, "num_hidden_layers": 20}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    transformers.LlamaConfig(dtype="bfloat16", **sizes, **heads).save_pretrained(folder)
    (folder / "model.safetensors").touch()
    job = job_for(folder, ["resid_post.19"])
    traced = trace_model(job, pin_model(job))

    def budget(monkeypatch, card, run, gpus=1, ranks=1):
        properties = SimpleNamespace(total_memory=card * GB)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(rule, "total_host_memory", lambda: 100 * GB)
        device = torch.device("cuda", 0) if gpus else torch.device("cpu")
        placement = Placement(device, run.get("device_map"), local=LocalRank(0, ranks))
        asked = job_for(folder, ["resid_post.19"], run=run)
        return rule.layerwise_budget(asked, traced, ["model.norm", "lm_head"], placement, 0)

    return budget


@pytest.mark.parametrize(
    ("card", "run", "gpus", "ranks", "streams"),
    [
        (24, {}, 1, 1, True),
        (40, {}, 1, 1, False),
        (24, {"layerwise": False}, 1, 1, False),
        (80, {"layerwise": True}, 1, 1, True),
        (80, {"max_memory": {0: "20GB"}}, 1, 1, True),
        (24, {"device_map": "auto"}, 1, 1, True),
        (24, {"device_map": "auto"}, 2, 1, False),
        (24, {"device_map": "auto"}, 2, 2, True),
        (24, {"device_map": "auto", "max_memory": {0: "3GB"}}, 1, 1, False),
        (24, {"device_map": {"": "disk"}}, 1, 1, False),
        (0, {}, 0, 1, False),
        (0, {}, 0, 2, True),
    ],
)
def test_auto_streams_what_would_be_offloaded(budget_for, monkeypatch, card, run, gpus, ranks, streams):
    assert (budget_for(monkeypatch, card, run, gpus, ranks) is not None) == streams


def test_a_24_gb_card_holds_a_full_sweep_of_a_70b_model(budget_for, monkeypatch):
    budget = budget_for(monkeypatch, 24, {})
    assert budget.footprint.weights_at_once == pytest.approx(EMBEDDINGS + 3 * BLOCK, rel=1e-3)
    assert budget.footprint.token == pytest.approx(3 * 2 * 8192, rel=1e-2)
    assert 0.5 < budget.fraction(250_000 * budget.footprint.token, 250_000 * 2 * 8192) < 1
    assert budget.fraction(0, 17.5 * GB) == 1  # Two sweeps' rows, counted double, in 70% of the host.
    with pytest.raises(DistcapError, match=r"needs 7\.2\d* GB for its weights on cuda:0, and has 3"):
        budget_for(monkeypatch, 24, {"max_memory": {0: "3GB"}})


def test_what_cannot_run_a_layer_at_a_time_is_refused_at_planning(tmp_path):
    save_family("Llama", tmp_path)

    def refusal(hook, **run):
        job = job_for(tmp_path, [hook], run={"layerwise": True} | run)
        with pytest.raises(DistcapError, match=r"run\.layerwise") as caught:
            plan_hooks(job, pin_model(job), token_sample(5))
        return str(caught.value)

    assert "runs no transformer block" in refusal("resid_pre.0")
    assert "run.device_map" in refusal("resid_post.1", device_map={"": "cpu"})
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "x"}}))
    assert "quantised" in refusal("resid_post.1")


def test_a_model_that_rescales_its_blocks_from_outside_is_refused_at_planning(tmp_path):
    tiny_model_of("rwkv").save_pretrained(tmp_path)
    job = job_for(tmp_path, ["resid_post.3"], run={"layerwise": True})
    with pytest.raises(DistcapError, match=r"changes rwkv\.blocks\.0\.attention\.output\.weight outside"):
        plan_hooks(job, pin_model(job), token_sample(5))


@pytest.mark.parametrize(
    ("settings", "capability", "fraction"),
    [
        ({"load_in_4bit": True}, 8, 0.28125),
        ({"quant_method": "fp8"}, 9, 0.5),
        ({"quant_method": "fp8"}, 8, 1),
    ],
)
def test_quantised_blocks_count_as_the_device_will_hold_them(
    tmp_path, monkeypatch, settings, capability, fraction
):
    save_family("Llama", tmp_path)
    job = job_for({"name": tmp_path, "dtype": "bfloat16"}, ["resid_post.2"])
    traced, device = trace_model(job, pin_model(job)), torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    plain = rule.footprint_of(traced, [], 0, device).weights
    traced.module.config.quantization_config = settings
    matrices = 2 * 3 * 24 * (24 + 12 + 12 + 24 + 3 * 44)
    assert plain - rule.footprint_of(traced, [], 0, device).weights == pytest.approx(
        (1 - fraction) * matrices, abs=3
    )
