import pytest
import torch

from distcap.errors import DistcapError
from distcap.job.keys.adapt import AdaptKeys
from distcap.job.schema import parse_job
from distcap.model.loading.devices import Placement
from distcap.model.loading.traced_model import trace_model
from distcap.model.loading.weights import load_model
from distcap.model.planning import pin_model
from distcap.recipes.adapt.lora import Lora, choose_targets

PROJECTIONS = {
    "gpt2": {"attn": "attn.c_attn attn.c_proj", "gate": "mlp.c_fc", "up": "mlp.c_fc", "down": "mlp.c_proj"},
    "llama": {
        "attn": "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj",
        "gate": "mlp.gate_proj",
        "up": "mlp.up_proj",
        "down": "mlp.down_proj",
    },
    "phi3": {
        "attn": "self_attn.qkv_proj self_attn.o_proj",
        "gate": "mlp.gate_up_proj",
        "up": "mlp.gate_up_proj",
        "down": "mlp.down_proj",
    },
}
GROUPS = {
    "attn": "attn",
    "mlp": "gate up down",
    "both": "attn gate up down",
    "pre-mlp": "gate up",
    "gate": "gate",
    "up": "up",
}


def job_and_blueprint(folder):
    job = parse_job({"output": ".", "model": {"name": folder}, "data": {"source": "demo"}, "adapt": {}})
    return job, trace_model(job, pin_model(job))


@pytest.mark.parametrize("family", PROJECTIONS)
def test_each_group_names_the_familys_own_projections(tiny, family):
    _, traced = job_and_blueprint(tiny(family))
    blocks = "transformer.h" if family == "gpt2" else "model.layers"
    for group, parts in GROUPS.items():
        names = [name for part in parts.split() for name in PROJECTIONS[family][part].split()]
        expected = {f"{blocks}.{layer}.{name}" for layer in (0, 2) for name in names}
        assert set(choose_targets(AdaptKeys(group=group, layers=[0, -1]), traced)) == expected


@pytest.mark.parametrize(
    ("group", "moving"), [("gate", [True, False]), ("up", [False, True]), ("pre-mlp", [True, True])]
)
def test_in_a_fused_projection_only_the_groups_half_moves(tiny, group, moving):
    job, traced = job_and_blueprint(tiny("phi3"))
    model = load_model(job, traced, Placement(torch.device("cpu")))
    lora = Lora(model, choose_targets(AdaptKeys(group=group, layers="1"), traced), 2, 0, None)
    optimizer, tokens = torch.optim.AdamW(lora.weights.values()), torch.arange(20)[None]
    for _ in range(2):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    change = model.model.layers[1].mlp.gate_up_proj.get_delta_weight("default")
    assert [bool(half.any()) for half in change.chunk(2)] == moving


def test_experts_are_refused_and_their_attention_is_not(tiny):
    _, traced = job_and_blueprint(tiny("mixtral"))
    assert len(choose_targets(AdaptKeys(group="attn", layers="0-1"), traced)) == 8
    with pytest.raises(DistcapError, match=r"adapt\.group: both .* mixture of experts"):
        choose_targets(AdaptKeys(), traced)
