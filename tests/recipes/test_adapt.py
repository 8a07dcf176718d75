import json
import os
import shutil
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional

import distcap
from distcap.model.capture import predictions
from distcap.recipes.adapt.sweep import Sweep
from distcap.recipes.adapt.training import Training
from distcap.storage.opening import open_folder
from tests.support import commands
from tests.support.jobs import make_texts, read_manifest, read_samples, write_jsonl

STEPS = 13
LOOPBACK = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}


@pytest.fixture(scope="module", autouse=True)
def several_pieces():
    """As a real vocabulary calls for."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(predictions._PIECE_ELEMENTS, "cpu", 40 * 384)
        yield


@pytest.fixture(scope="module")
def settings(tiny, corpus, lossy_sae):
    """The last batch holds one sequence, so that of two ranks one has nothing to do."""
    return {
        "model": {"name": tiny("gpt2"), "splice": {"site": "resid_post.1", "sae": lossy_sae}},
        "data": {"source": str(corpus), "max_docs": 4 * STEPS - 3, "validation_tokens": 150, "lanes": 2},
        "tokens": {"length": 24, "mode": "truncate", "bos": True},
        "run": {"device": "cpu", "threads": 1},
        "adapt": {"lora_ranks": 4, "lr": 5e-3, "batch_size": 4, "eval_every": 5},
    }


@pytest.fixture(scope="module")
def job_file(settings, tmp_path_factory):
    path = tmp_path_factory.mktemp("job") / "job.yaml"
    path.write_text(json.dumps(settings))
    return path


@pytest.fixture(scope="module")
def adapt(job_file):
    def run(output, *overrides, code=0):
        done = commands.distcap("adapt", job_file, f"output={output}", *overrides)
        assert done.returncode == code, done.stderr
        return done

    return run


@pytest.fixture(scope="module")
def finished(adapt, tmp_path_factory):
    output = tmp_path_factory.mktemp("finished")
    adapt(output)
    return output


def result_of(output, lora_rank=4):
    return json.loads(Path(output, "results.json").read_text())["lora_ranks"][str(lora_rank)]


def adapter_of(output, lora_rank=4):
    return load_file(Path(output, f"lora-{lora_rank}", "adapter_model.safetensors"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def assert_same_run(output, other):
    torch.testing.assert_close(adapter_of(output), adapter_of(other), rtol=0, atol=0)
    assert result_of(output)["validation_curve"] == result_of(other)["validation_curve"]


@contextmanager
def after_step(number, action):
    real = Training._step

    def step(training, *arguments):
        real(training, *arguments)
        if training._state.step == number:
            action()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Training, "_step", step)
        yield


@contextmanager
def terminated_after_step(number):
    """A stopped command leaves its handlers in place, since its process is about to end."""
    handlers = {each: signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)}
    with after_step(number, lambda: os.kill(os.getpid(), signal.SIGTERM)):
        yield
    for each, handler in handlers.items():
        signal.signal(each, handler)


def test_adapting_lowers_the_validation_kl(finished):
    result = result_of(finished)
    curve = result["validation_curve"]
    assert [point["step"] for point in curve] == [0, 5, 10, STEPS]
    assert curve[-1]["kl"] == result["kl"] < 0.9 * curve[0]["kl"]
    assert {point["base_loss"] for point in curve} == {result["base_loss"]}
    assert result["cross_entropy_increase"] == pytest.approx(result["spliced_loss"] - result["base_loss"])
    assert result["training_minutes"] > 0
    assert not list(finished.rglob("checkpoint*"))


def test_the_adapter_equals_that_of_a_plain_training_loop(settings, finished, tmp_path):
    """One sequence at a time, with whole logits, torch's own KL, and the SAE written out."""
    tokenising = {"output": tmp_path, "data": settings["data"], "tokens": dict(settings["tokens"])}
    tokenising["tokens"]["tokenizer"] = name = settings["model"]["name"]
    distcap.run(tokenising)
    sequences = [torch.tensor(sample["tokens.npy"]).long()[None] for sample in read_samples(tmp_path)]
    teacher, student = (transformers.AutoModelForCausalLM.from_pretrained(name) for _ in range(2))

    def keep_largest(block, inputs, rows):
        kept = rows * (rows.abs() >= rows.abs().topk(8).values[..., -1:])
        return torch.cat([rows[:, :1], kept[:, 1:]], dim=1)

    student.transformer.h[1].register_forward_hook(keep_largest)
    torch.manual_seed(42)
    config = peft.LoraConfig(
        r=4, lora_alpha=4, target_modules=["c_attn", "c_proj", "c_fc"], fan_in_fan_out=True
    )
    student = peft.get_peft_model(student, config).eval()
    weights = [weight for weight in student.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=5e-3)
    for start in range(0, len(sequences), 4):
        got, expected = (
            torch.cat([model(tokens).logits[0, :-1] for tokens in sequences[start : start + 4]]).log_softmax(
                -1
            )
            for model in (student, teacher)
        )
        functional.kl_div(got, expected.detach(), reduction="batchmean", log_target=True).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(
        adapter_of(finished), peft.get_peft_model_state_dict(student), rtol=0, atol=2e-4
    )


def test_a_capture_with_the_adapter_measures_the_same_loss(settings, finished, tmp_path):
    model = settings["model"] | {"adapter": str(finished / "lora-4")}
    distcap.run(
        settings | {"output": tmp_path, "model": model, "adapt": None, "capture": {"hooks": ["loss"]}}
    )
    measured = read_manifest(tmp_path)["measures"]["validation"]["mean_loss"]
    assert measured == pytest.approx(result_of(finished)["spliced_loss"], 1e-5)


@pytest.mark.slow
def test_a_sweep_trains_each_rank_as_if_alone_and_changes_no_other_weight(
    adapt, finished, tmp_path, monkeypatch
):
    train, step, modes = Sweep.train, Training._step, set()

    def watched(sweep, *arguments):
        frozen = torch.nn.ModuleList([sweep.model, sweep.splice.module])
        before = {name: tensor.clone() for name, tensor in frozen.state_dict().items()}
        train(sweep, *arguments)
        torch.testing.assert_close(dict(frozen.state_dict()), before, rtol=0, atol=0)

    def noting_the_mode(training, *arguments):
        modes.add(training._student.training)
        step(training, *arguments)

    monkeypatch.setattr(Sweep, "train", watched)
    monkeypatch.setattr(Training, "_step", noting_the_mode)
    done = adapt(tmp_path, "adapt.lora_ranks=[1,4]")
    assert modes == {True}
    assert_same_run(tmp_path, finished)
    assert {min(weight.shape) for weight in adapter_of(tmp_path, 1).values()} == {1}
    assert f"{tmp_path}/lora-1" in done.stdout


def test_a_resumed_run_equals_an_uninterrupted_one(adapt, finished, tmp_path):
    with terminated_after_step(3):
        assert "run the same command again" in adapt(tmp_path, code=75).stderr
    with after_step(12, lambda: 1 / 0):  # A crash saves nothing, so steps 11 and 12 are done twice.
        assert "step 0 " not in adapt(tmp_path, code=1).stderr
    assert "step 10 " not in adapt(tmp_path).stderr
    assert_same_run(tmp_path, finished)


@pytest.mark.slow
def test_two_cpu_ranks_end_with_the_adapter_of_one(adapt, job_file, finished, tmp_path):
    output = tmp_path / "out"
    with terminated_after_step(2):
        adapt(output, code=75)
    done = commands.launch(
        *("accelerate", "launch", "--multi_gpu", "--num_processes", 2, "--main_process_port", free_port()),
        *(Path(__file__).with_name("each_rank_saves.py"), tmp_path),
        *(job_file, f"output={output}", "run.batch_tokens=24"),
        env=LOOPBACK,
    )
    assert done.returncode == 0, done.stderr
    first, second = (load_file(tmp_path / f"{rank}.safetensors") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(adapter_of(output), adapter_of(finished), rtol=0, atol=2e-4)
    assert result_of(output)["kl"] == pytest.approx(result_of(finished)["kl"], 1e-3)


@pytest.mark.slow
def test_a_finished_rank_is_kept_and_other_settings_are_refused(adapt, tmp_path):
    short = ("data.max_docs=4", "adapt.group=gate")
    adapt(tmp_path, *short)
    saved = tmp_path / "lora-4/adapter_model.safetensors"
    first, written = result_of(tmp_path), saved.stat().st_mtime_ns
    assert "LoRA rank 4," not in adapt(tmp_path, *short, "adapt.lora_ranks=[4,2]").stderr
    assert "adapt.clip: 1.0 there, 0.5 here" in adapt(tmp_path, *short, "adapt.clip=0.5", code=2).stderr
    (tmp_path / "results.json").unlink()
    assert adapt(tmp_path, *short).stderr == ""
    assert (result_of(tmp_path), saved.stat().st_mtime_ns) == (first, written)
    assert result_of(tmp_path, 2)["adapter"] == "lora-2"
    weights = saved.read_bytes()
    saved.unlink()
    adapt(tmp_path, *short)
    assert saved.read_bytes() == weights


def test_a_moved_project_goes_on_and_changed_inputs_are_refused(adapt, settings, tmp_path, monkeypatch):
    shutil.copytree(settings["model"]["name"], tmp_path / "old/model")
    shutil.copytree(settings["model"]["splice"]["sae"], tmp_path / "old/sae")
    write_jsonl(tmp_path / "old/a.jsonl", make_texts(60))
    job = ("out", "model.name=model", "model.splice.sae=sae", "data.source=a.jsonl", "data.max_docs=4")
    monkeypatch.chdir(tmp_path / "old")
    adapt(*job)
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    adapt(*job, "adapt.lora_ranks=[4,2]")
    assert result_of("out", 2)["base_loss"] == result_of("out", 4)["base_loss"]
    for file in ("a.jsonl", "model/config.json", "model/tokenizer.json", "sae/cfg.json"):
        Path(file).write_text(Path(file).read_text() + "\n")
    message = adapt(*job, code=2).stderr
    for key in ("data.source", "model.name", "tokens.tokenizer", "model.splice.sae"):
        assert f"{key}: " in message


@pytest.mark.parametrize(("dtype", "site"), [("bfloat16", "resid_mid.1"), ("float16", "attn_v.1")])
def test_a_half_precision_model_learns_float32_adapters_through_the_splice(adapt, tmp_path, dtype, site):
    adapt(tmp_path, f"model.dtype={dtype}", f"model.splice.site={site}", "adapt.layers=0", "data.max_docs=4")
    assert all(weight.dtype == torch.float32 and weight.any() for weight in adapter_of(tmp_path).values())


def test_a_damaged_checkpoint_is_named(adapt, tmp_path):
    with terminated_after_step(1):
        adapt(tmp_path, code=75)
    checkpoint = tmp_path / "lora-4/checkpoint.safetensors"
    checkpoint.write_bytes(checkpoint.read_bytes()[:-1])
    assert f"{checkpoint} is damaged" in adapt(tmp_path, code=1).stderr


def test_a_run_resumes_on_s3(adapt, finished, bucket):
    with terminated_after_step(7):
        adapt(f"{bucket}/run", code=75)
    assert "only a local folder" in adapt(f"{bucket}/run", "adapt.trackers=tensorboard", code=2).stderr
    adapt(f"{bucket}/run")
    name = "lora-4/adapter_model.safetensors"
    assert open_folder(f"{bucket}/run").read(name) == (finished / name).read_bytes()


def test_metrics_reach_tensorboard(adapt, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    adapt(tmp_path, "data.max_docs=8", "adapt.trackers=tensorboard")
    events = EventAccumulator(str(tmp_path / "tensorboard/lora-4")).Reload()
    curve = [(point["step"], pytest.approx(point["kl"])) for point in result_of(tmp_path)["validation_curve"]]
    assert [(event.step, event.value) for event in events.Scalars("validation/kl")] == curve
    assert [event.step for event in events.Scalars("train/kl")] == [1, 2]


def test_a_tracker_that_is_not_installed_is_refused(adapt, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in adapt(tmp_path, "adapt.trackers=wandb", code=2).stderr


def test_training_that_diverges_saves_no_adapter(adapt, tmp_path):
    assert "not finite" in adapt(tmp_path, "adapt.lr=1e30", code=2).stderr
    assert not list(tmp_path.rglob("adapter_*"))


def test_several_srun_tasks_are_refused(adapt, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    assert "accelerate launch" in adapt(tmp_path, code=2).stderr


def test_more_ranks_than_gpus_are_refused(adapt, tmp_path, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert "at most 1 ranks a node" in adapt(tmp_path, "run.device=auto", code=2).stderr


def test_ranks_that_accelerate_leaves_apart_are_refused(adapt, finished, tmp_path, monkeypatch):
    """Accelerate keeps the state of `finished`'s run: one process. So it does on GPUs without LOCAL_RANK."""
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "each would train alone" in adapt(tmp_path, code=2).stderr


@pytest.mark.slow
def test_ranks_that_find_different_checkpoints_are_refused(adapt, job_file, tmp_path):
    """Two ranks, as on two nodes whose own disks have the same path. One disk has a checkpoint."""
    nodes = [tmp_path / "node-0", tmp_path / "node-1"]
    with terminated_after_step(1):
        adapt(nodes[0] / "out", code=75)
    nodes[1].mkdir()
    checkpoint = nodes[0] / "out/lora-4/checkpoint.safetensors"
    before = checkpoint.read_bytes()
    group = LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}

    def run(rank):
        env = group | {"RANK": str(rank), "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        return commands.launch("distcap", "adapt", job_file, "output=out", env=env, cwd=nodes[rank])

    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(run, (0, 1)):
            assert done.returncode == 2 and "every node shares" in done.stderr, done.stderr
    assert checkpoint.read_bytes() == before


def test_a_mixture_is_refused(adapt, tmp_path):
    parts = "data.mix=[{name: a, weight: 1, source: a.txt}, {name: b, weight: 1, source: b.txt}]"
    done = adapt(tmp_path, "data.source=null", "data.max_tokens=1k", "data.max_docs=null", parts, code=2)
    assert "data.mix does not apply" in done.stderr


def test_a_folder_of_other_files_is_refused(adapt, tmp_path):
    (tmp_path / "results.json").write_text("mine")
    assert "not distcap's" in adapt(tmp_path, code=2).stderr


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("adapt=null", "capture.hooks is missing"),
        ("model.splice=null", "model.splice is missing"),
        ("data.validation_tokens=0", "data.validation_tokens is missing"),
        ("capture.hooks=kl", "capture.hooks does not apply"),
        ("model.adapter=other", "model.adapter does not apply"),
        ("run.device_map=auto", "run.device_map does not apply"),
        ("adapt.layers=first", "'first' is not a layer"),
        ("adapt.layers=1-3", "adapt.layers: '1-3' is out of range"),
        ("adapt.lora_ranks=[]", "adapt.lora_ranks"),
        ("model.splice.site=mlp_act.1", "128 wide"),
    ],
)
def test_a_job_that_cannot_work_is_refused_and_leaves_its_folder_free(adapt, tmp_path, override, message):
    assert message in adapt(tmp_path, override, code=2).stderr
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
