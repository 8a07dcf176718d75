"""What is loaded, from where, and onto which devices."""

import contextlib
import json
import shutil
import types

import peft
import psutil
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import errors
from transformers import modeling_utils

from distcap.errors import DistcapError
from distcap.model.capture.hooked_model import HookedModel
from distcap.model.capturer import Capturer
from distcap.model.loading import checkpoint, cpu
from distcap.model.loading.devices import Placement
from distcap.model.loading.placement import LocalRank, beside_the_writer
from distcap.model.planning import pin_model, plan_hooks
from tests.support.commands import distcap
from tests.support.models import (
    captured,
    job_for,
    members_from,
    plain_sites,
    save_family,
    started,
    token_sample,
    worst_error,
)

SAMPLES = [token_sample(length, length) for length in (30, 29, 8)]
SMOL = "HuggingFaceTB/SmolLM2-135M"


def test_only_a_job_that_writes_much_for_its_model_leaves_the_writer_a_core():
    table, gpt2, row = 64 * 4096, 90_000_000, 4 * 768
    assert [beside_the_writer(threads, table, 4 * 4096) for threads in (1, 2, 8)] == [1, 1, 7]
    assert [beside_the_writer(threads, gpt2, row) for threads in (2, 64)] == [2, 64]


def test_no_parameter_of_a_later_block_is_held():
    job = job_for(SMOL, ["resid_post.2"], run={"optimize": False})
    with started(job, SAMPLES) as (capturer, _):
        held = dict(capturer.hooked.model.named_parameters())
    assert {name.split(".")[2] for name in held if ".layers." in name} == {"0", "1", "2"}
    planned = plan_hooks(job, pin_model(job), SAMPLES[0]).weight_bytes
    assert planned == sum(weight.nbytes for weight in held.values()) == 2 * (49152 * 576 + 3 * 3_540_096)


@pytest.mark.parametrize(("name", "absent"), [("Llama", "lm_head"), ("Gemma 3, multimodal", "vision_tower")])
def test_heads_and_towers_are_not_loaded(family, name, absent):
    with started(job_for(family(name)[0], ["final_norm"]), SAMPLES) as (capturer, _):
        assert not [path for path, _ in capturer.hooked.model.named_parameters() if absent in path]


@pytest.mark.parametrize("hooks", [["resid_post.1", "attn_q.0"], ["loss", "mlp_out.2"]])
@pytest.mark.parametrize("name", ["GPT-2", "Llama"])
def test_disk_offload_gives_the_same_rows(family, name, hooks, tmp_path):
    folder = family(name)[0]
    run = {
        "device_map": "auto",
        "max_memory": {"cpu": 130_000 if name == "GPT-2" else 30_000},
        "offload_folder": tmp_path,
    }
    with started(job_for(folder, hooks, run=run), SAMPLES) as (capturer, _):
        assert "disk" in capturer.description
        offloaded = members_from(capturer, SAMPLES)
    assert not list(tmp_path.iterdir())
    for members, rows in zip(offloaded, captured(job_for(folder, hooks), SAMPLES), strict=True):
        assert all(worst_error(members[f"{hook}.npy"], rows[hook]) < 1e-5 for hook in hooks)


OFFLOADED = {
    "device_map": {
        "model.embed_tokens": "cpu",
        "model.rotary_emb": "cpu",
        "model.layers": "disk",
        "lm_head": "cpu",
    }
}


@pytest.mark.parametrize(("layers", "run"), [([0, 2], {}), ([2], {}), ([0, 1, 2], OFFLOADED)])
def test_an_adapter_gives_pefts_own_rows(tmp_path, layers, run):
    model = save_family("Llama", tmp_path / "base")
    config = peft.LoraConfig(
        target_modules=["q_proj", "gate_proj"], layers_to_transform=layers, init_lora_weights=False
    )
    peft.get_peft_model(model, config).eval().save_pretrained(tmp_path / "lora")
    keys = {"name": tmp_path / "base", "adapter": tmp_path / "lora"}
    hooks = ["resid_post.1", "mlp_act.1", "attn_q.1"]
    for sample, rows in zip(SAMPLES, captured(job_for(keys, hooks, run=run), SAMPLES), strict=True):
        expected = plain_sites(model, sample.input, 1)
        assert all(worst_error(rows[hook], expected[hook]) < 1e-4 for hook in hooks)


def test_changed_files_are_refused_and_missing_weights_are_never_random(family, tmp_path):
    folder = shutil.copytree(family("Llama")[0], tmp_path / "model")
    job = job_for(folder, ["resid_post.1"])
    plan = pin_model(job)
    hooks = plan_hooks(job, plan, SAMPLES[0]).hooks
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    del weights["model.layers.0.mlp.up_proj.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    with pytest.raises(DistcapError, match=r"has changed since the job was planned \(model.safetensors\)"):
        Capturer(job, plan, hooks, LocalRank())
    with pytest.raises(DistcapError, match=r"no weights for model\.layers\.0\.mlp\.up_proj"):
        captured(job, SAMPLES)


def test_scales_that_transformers_would_ignore_are_refused(family, tmp_path):
    folder = shutil.copytree(family("Llama")[0], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "new"}}))
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    key = "model.layers.1.mlp.up_proj.weight"
    weights |= {key: (weights[key] * 100).to(torch.float8_e4m3fn), f"{key}_scale": torch.tensor(0.01)}
    weights |= {"model.layers.0.self_attn.masked_bias": torch.zeros(1), "score.weight": torch.zeros(2, 24)}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    with pytest.raises(DistcapError, match=r"would ignore model\.layers\.1\.mlp\.up_proj\.weight_scale of "):
        captured(job_for(folder, ["resid_post.1"]), SAMPLES)
    captured(job_for(folder, ["resid_post.0"]), SAMPLES)


@pytest.mark.parametrize("run", [{}, {"device_map": "auto", "max_memory": {"cpu": 30_000}}])
@pytest.mark.parametrize("name", ["GPT-2", "Mixtral"])
def test_files_of_later_blocks_are_never_fetched(family, name, run, tmp_path):
    """They are absent from a Hub cache that may not be added to."""
    model, commit = family(name)[1], "c" * 40
    snapshot = tmp_path / "models--someone--model/snapshots" / commit
    model.save_pretrained(snapshot, max_shard_size=8_000)
    files = json.loads((snapshot / "model.safetensors.index.json").read_text())["weight_map"]
    later = set(files.values()) - {file for key, file in files.items() if key.split(".")[2:3] != ["2"]}
    assert later
    for file in later:
        (snapshot / file).unlink()
    kwargs = {"cache_dir": str(tmp_path), "local_files_only": True}
    keys = {"name": "someone/model", "revision": commit, "kwargs": kwargs}
    [rows] = captured(job_for(keys, ["resid_post.1"], run=run), SAMPLES[:1])
    assert worst_error(rows["resid_post.1"], plain_sites(model, SAMPLES[0].input, 1)["resid_post.1"]) < 1e-4
    with pytest.raises(DistcapError, match="cannot load someone/model"):
        captured(job_for(keys, ["resid_post.2"], run=run), SAMPLES[:1])


@pytest.mark.parametrize("change", ["gone", "called otherwise"])
def test_a_transformers_that_fetches_files_in_another_way_still_loads(family, tmp_path, monkeypatch, change):
    model, fetch = family("Llama")[1], modeling_utils.get_checkpoint_shard_files
    model.save_pretrained(tmp_path, max_shard_size=8_000)
    if change == "gone":
        monkeypatch.setattr(checkpoint, "modeling_utils", types.SimpleNamespace())
    else:
        later = types.SimpleNamespace(
            get_checkpoint_shard_files=lambda *, paths, **rest: fetch(*paths, **rest)
        )
        monkeypatch.setattr(checkpoint, "modeling_utils", later)
        caller = lambda *paths, **rest: later.get_checkpoint_shard_files(paths=paths, **rest)  # noqa: E731
        monkeypatch.setattr(modeling_utils, "get_checkpoint_shard_files", caller)
    [rows] = captured(job_for(tmp_path, ["resid_post.1"]), SAMPLES[:1])
    assert worst_error(rows["resid_post.1"], plain_sites(model, SAMPLES[0].input, 1)["resid_post.1"]) < 1e-4


@pytest.mark.parametrize("packs", [True, False])
def test_only_weights_that_are_used_as_they_are_stay_mapped(tmp_path, monkeypatch, packs):
    monkeypatch.setattr(cpu, "is_onednn_faster", lambda *_: packs)
    save_family("Llama", tmp_path)
    job = job_for(tmp_path, ["resid_post.1"])
    plan = pin_model(job)
    model = HookedModel(
        job, plan, plan_hooks(job, plan, SAMPLES[0]).hooks, Placement(torch.device("cpu"))
    ).model
    regions = [
        region for region in psutil.Process().memory_maps(grouped=False) if str(tmp_path) in region.path
    ]
    spans = [range(*(int(end, 16) for end in region.addr.split("-"))) for region in regions]
    weights = model.model.embed_tokens.weight, model.model.layers[0].mlp.up_proj.weight
    assert [any(weight.data_ptr() in span for span in spans) for weight in weights] == [True, not packs]


def test_batches_go_where_a_map_has_put_the_whole_model(family):
    """As when the rank's first GPU is too full. The meta device stands for that GPU."""
    folder, model = family("Llama")
    job = job_for(folder, ["resid_post.1"])
    plan = pin_model(job)
    placement = Placement(torch.device("meta"), "auto", {"cpu": 10**9})
    rows = HookedModel(job, plan, plan_hooks(job, plan, SAMPLES[0]).hooks, placement).float_rows(SAMPLES[:1])
    expected = plain_sites(model, SAMPLES[0].input, 1)["resid_post.1"]
    assert worst_error(rows["resid_post.1"].values.numpy(), expected) < 1e-4


def test_a_post_norm_opt_in_a_bin_file_gives_its_own_rows(tmp_path):
    model = save_family("OPT", tmp_path, word_embed_proj_dim=16, do_layer_norm_before=False)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    hooks = ["resid_post.1", "loss"]
    for sample, rows in zip(SAMPLES, captured(job_for(tmp_path, hooks), SAMPLES), strict=True):
        expected = plain_sites(model, sample.input, 1)
        assert all(worst_error(rows[hook], expected[hook]) < 1e-4 for hook in hooks)
    with pytest.raises(DistcapError, match="normalises after it adds"):
        captured(job_for(tmp_path, ["mlp_out.1"]), SAMPLES)


def test_attention_and_kwargs_reach_the_model(family):
    keys = {
        "name": family("Llama")[0],
        "attention": "eager",
        "kwargs": {"rms_norm_eps": 0.5},
        "dtype": "bfloat16",
    }
    with started(job_for(keys, ["resid_post.0"]), SAMPLES) as (capturer, hooks):
        config = capturer.hooked.model.config
    assert (config._attn_implementation, config.rms_norm_eps) == ("eager", 0.5)
    assert hooks["resid_post.0"].store == "bfloat16"


def test_a_repositorys_code_runs_only_when_trusted(family, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(family("Llama")[0], tmp_path / "own")
    (folder / "own.py").write_text(
        "import transformers\nclass OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnForCausalLM(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(DistcapError, match=r"model\.trust_remote_code=true"):
        pin_model(job_for(folder, ["mlp_up.1"]))
    [rows] = captured(job_for({"name": folder, "trust_remote_code": True}, ["mlp_up.1"]), SAMPLES[:1])
    assert (
        worst_error(rows["mlp_up.1"], plain_sites(family("Llama")[1], SAMPLES[0].input, 1)["mlp_up.1"]) < 1e-4
    )


def test_a_hub_model_is_pinned_to_a_commit_with_its_own_dtype():
    plan = pin_model(job_for(SMOL, ["resid_post.0"]))
    assert (len(plan.revision), plan.dtype, plan.context, plan.vocab_size) == (40, "bfloat16", 8192, 49152)
    assert pin_model(job_for({"name": SMOL, "revision": plan.revision}, ["resid_post.0"])) == plan


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.GatedRepoError, "is gated. Accept its terms"),
        (errors.RepositoryNotFoundError, "Check the name"),
        (errors.RevisionNotFoundError, "model.revision: .* has no branch"),
    ],
)
def test_the_hubs_refusals_say_what_to_do(monkeypatch, error, message):
    def refuse(*args, **kwargs):
        raise error.__new__(error)

    monkeypatch.setattr("distcap.model.loading.pinning.hf_hub_download", refuse)
    with pytest.raises(DistcapError, match=message):
        pin_model(job_for("someone/model", ["resid_post.0"]))


def test_sites_lists_a_model_that_has_no_weights(family, tmp_path):
    shutil.copy(family("GPT-NeoX")[0] / "config.json", tmp_path)
    lines = [" ".join(line.split()) for line in distcap("sites", tmp_path).stdout.splitlines()]
    assert "mlp_gate 0-2 44 gpt_neox.layers.*.mlp.dense_h_to_4h output" in lines
    assert "resid_mid 0-2 the block runs attention and the MLP in parallel" in lines
    assert "gpt_neox.layers.*.attention.query_key_value Linear 32 96" in lines


def test_close_restores_the_threads(tiny_model):
    before = torch.get_num_threads()
    with started(job_for(tiny_model, ["resid_pre.0"], run={"threads": before + 1}), SAMPLES):
        assert torch.get_num_threads() == before + 1
    assert torch.get_num_threads() == before


def test_a_plan_with_a_rescaled_blocks_own_output_goes_on_with_it(tmp_path):
    torch.manual_seed(0)
    config = transformers.RwkvConfig(vocab_size=97, hidden_size=16, num_hidden_layers=3, rescale_every=2)
    transformers.RwkvForCausalLM(config).save_pretrained(tmp_path)
    job, samples = job_for(tmp_path, ["resid_post.1"], run={"optimize": False}), [token_sample(9)]
    with started(job, samples) as (capturer, hooks):
        [halved] = members_from(capturer, samples)
    released = {
        "resid_post.1": hooks["resid_post.1"].model_copy(update={"module": "rwkv.blocks.1", "side": "output"})
    }
    with contextlib.closing(Capturer(job, pin_model(job), released, LocalRank())) as capturer:
        [own] = members_from(capturer, samples)
    assert worst_error(own["resid_post.1.npy"], 2 * halved["resid_post.1.npy"]) < 1e-5
