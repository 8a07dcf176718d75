"""`run.compile`, with torch's own back end for a CPU."""

import os
import platform
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters

from distcap.model.kernels import compiling
from distcap.model.sites.points import Point, attach
from tests.support.models import job_for, members_from, plain_sites, started, token_sample, worst_error

SAMPLES = [token_sample(length, length) for length in (50, 24, 37, 37, 120, 7, 44)]
EMBEDDING = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu", "lm_head": "cpu"}


@pytest.fixture(autouse=True)
def no_graphs():
    torch.compiler.reset()
    counters.clear()


@pytest.fixture
def without_code_generation(monkeypatch):
    """Graphs are traced and guarded as ever, and then interpreted: building C++ takes most of the time."""
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, options, **rest: real(f, backend="eager", **rest))


def graphs():
    return counters["stats"]["unique_graphs"]


def assert_plain_rows(capturer, model, samples, layer, hooks):
    for sample, members in zip(samples, members_from(capturer, samples), strict=True):
        expected = plain_sites(model, sample.input, layer)
        assert max(worst_error(members[f"{hook}.npy"], expected[hook]) for hook in hooks) < 1e-4


def assert_compiled_once(folder, model, hooks, run):
    """Mixed lengths, one sequence and equal lengths may each have graphs. No other length adds any."""
    counts = []
    with started(job_for(folder, hooks, run=run | {"compile": True}), SAMPLES) as (capturer, _):
        assert "compiled blocks" in capturer.description
        for longer in (0, 5):
            for samples in (SAMPLES, SAMPLES[1:2], SAMPLES[2:4]):
                lengthened = [token_sample(s.length + longer, i) for i, s in enumerate(samples)]
                assert_plain_rows(capturer, model, lengthened, 1, hooks)
            counts.append(graphs())
    assert counts[0] == counts[1] > 0


@pytest.mark.slow
def test_compiled_blocks_give_the_models_rows_and_other_lengths_compile_nothing(family):
    assert_compiled_once(*family("Llama"), ["mlp_in.1", "mlp_gate.1", "attn_k.1"], {})
    cache = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])
    assert cache.name.startswith(platform.machine()) and any(cache.glob("*/*.so"))


@pytest.mark.slow
@pytest.mark.usefixtures("without_code_generation")
@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("GPT-2", {"optimize": False}),
        ("Gemma 2", {"device_map": EMBEDDING | {"model.layers.0": "cpu", "model.layers.1": "disk"}}),
    ],
)
def test_blocks_compile_without_the_other_tunings_and_under_a_device_map(family, name, run):
    assert_compiled_once(*family(name), ["mlp_out.1", "resid_post.1"], run)


@pytest.mark.slow
@pytest.mark.usefixtures("without_code_generation")
@pytest.mark.parametrize(
    "run", [{}, {"device_map": EMBEDDING | {"model.layers": "cpu", "model.embed_tokens": "disk"}}]
)
def test_blocks_share_their_graphs_and_a_later_hook_still_fires(family, run):
    (folder, model), counts, seen = family("Llama"), [], []
    for layer in (0, 2):
        job = job_for(folder, [f"resid_post.{layer}"], run=run | {"compile": True})
        with started(job, SAMPLES) as (capturer, _):
            counts.append(graphs())
            if layer:
                point = Point("model.layers.1.mlp.up_proj", "output")
                with attach(capturer.hooked.model, point, seen.append):
                    members_from(capturer, SAMPLES[:1])
    assert counts[0] == counts[1] > 0
    assert worst_error(seen[0][0].numpy(), plain_sites(model, SAMPLES[0].input, 1)["mlp_up.1"]) < 1e-4


@pytest.mark.slow
@pytest.mark.usefixtures("without_code_generation")
def test_a_pass_stops_inside_a_compiled_block(family):
    with started(job_for(family("Llama")[0], ["attn_q.0"], run={"compile": True}), SAMPLES) as (capturer, _):
        assert "compiled blocks" in capturer.description
        with attach(capturer.hooked.model, Point("model.layers.0.mlp", "input"), pytest.fail):
            assert_plain_rows(capturer, family("Llama")[1], SAMPLES, 0, ["attn_q.0"])


def test_a_job_whose_blocks_cannot_be_compiled_says_why_and_goes_on(family, caplog):
    folder, model = family("Llama")
    run = {"compile": True, "device_map": EMBEDDING | {"model.layers": "disk"}}
    with started(job_for(folder, ["resid_post.1"], run=run), SAMPLES) as (capturer, _):
        assert_plain_rows(capturer, model, SAMPLES, 1, ["resid_post.1"])
    assert "without compiled blocks" in caplog.text and "every block is offloaded" in caplog.text


def test_cpus_with_other_instructions_have_caches_of_their_own(tmp_path, monkeypatch):
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    def folder_of(flags, capability):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(compiling, "instruction_sets", lambda: flags)
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
        compiling.use_this_cpus_cache()
        compiling.use_this_cpus_cache()  # As a process's second job does.
        return Path(cache_dir())

    cpus = [("avx2", "AVX2"), ("avx2 avx512f", "AVX2"), ("avx2 avx512f", "AVX512"), ("avx2", "AVX2")]
    folders = [folder_of(*cpu) for cpu in cpus]
    assert len(set(folders)) == 3 and folders[0] == folders[-1]
    assert {folder.parent for folder in folders} == {tmp_path}
