"""What a rank takes of its node. torch is told of GPUs that are not there, and cgroups are plain folders."""

import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from distcap.errors import DistcapError
from distcap.job.keys.run import RunKeys
from distcap.model.loading import devices
from distcap.model.loading.devices import Placement, place, threads_asked, usable_cores, warn_of_offload
from distcap.model.loading.placement import LocalRank, cores_of, gpus_of, memory_budgets
from distcap.runtime.identity import identify


@given(st.integers(1, 16), st.integers(0, 16))
def test_ranks_get_disjoint_gpus_in_equal_numbers(ranks, spare):
    sets = [gpus_of(LocalRank(rank, ranks), ranks + spare) for rank in range(ranks)]
    assert [gpu for gpus in sets for gpu in gpus] == list(range(ranks + spare))
    assert max(map(len, sets)) - min(map(len, sets)) <= 1


def test_budgets_leave_room_and_count_gpus_within_the_rank():
    local, giga = LocalRank(1, 2), 10**9
    gpus = gpus_of(local, 4)
    budgets = memory_budgets(local, gpus, dict.fromkeys(gpus, 80 * giga), 100 * giga, {"1": giga})
    assert budgets == {2: 68 * giga, 3: giga, "cpu": 35 * giga}
    assert [cores_of(LocalRank(0, ranks), 8, 8) for ranks in (1, 3, 16)] == [8, 2, 1]
    with pytest.raises(DistcapError, match="2 GPUs for 3 ranks"):
        gpus_of(LocalRank(0, 3), 2)


def test_cores_that_srun_bound_to_a_task_are_not_divided_again():
    assert cores_of(LocalRank(1, 4, cpus_each=8), cores=64, affinity=8) == 8
    assert cores_of(LocalRank(1, 4, cpus_each=8), cores=64, affinity=64) == 8
    assert cores_of(LocalRank(1, 4), cores=64, affinity=8) == 2


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def make(gpus=0, cores=64, groups="", files=None):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores), raising=False)
        monkeypatch.setattr(devices.psutil, "cpu_count", lambda logical: cores)
        monkeypatch.setattr(devices, "_CGROUP_ROOT", tmp_path)
        monkeypatch.setattr(devices, "_OWN_CGROUPS", tmp_path / "own")
        for path, text in ({"own": groups} | (files or {})).items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(f"{text}\n" if text else "")

    return make


@pytest.mark.parametrize(
    ("visible", "expected"), [(4, [0, 1, 2, 3]), (1, [0, 0, 0, 0])], ids=["unbound", "bound"]
)
def test_sruns_tasks_each_take_their_own_gpu(machine, caplog, visible, expected):
    machine(gpus=visible)
    step = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_TASKS_PER_NODE": "4", "SLURM_GPUS_PER_TASK": "1"}
    ranks = [identify(step | {"SLURM_LOCALID": str(task)}).local for task in range(4)]
    assert [place(RunKeys(), local).device.index for local in ranks] == expected
    assert not caplog.text


@pytest.mark.parametrize(("gpus", "cores", "warns"), [(8, 15, True), (8, 16, False), (0, 1, False)])
def test_a_rank_with_a_gpu_warns_of_having_one_core(machine, caplog, gpus, cores, warns):
    machine(gpus, cores)
    place(RunKeys(), LocalRank(0, 8))
    assert ("--cpus-per-gpu" in caplog.text) == warns


CGROUPS = {
    "version 2": (
        "0::/job/task",
        {
            "job/memory.max": 300_000_000,
            "job/memory.stat": "anon 100000000\nfile 190000000",
            "job/cpu.max": "550000 100000",
            "job/task/memory.max": "max",
            "job/task/memory.stat": "anon 5",
            "job/task/cpu.max": "max 100000",
        },
    ),
    "version 1, in a container that sees only its own group": (
        "4:memory:/pod/7\n2:cpu,cpuacct:/pod/7\n1:name=systemd:/\n0::/",
        {
            "memory/memory.limit_in_bytes": 300_000_000,
            "memory/memory.stat": "total_cache 190000000\ntotal_rss 100000000",
            "cpu,cpuacct/cpu.cfs_quota_us": 550_000,
            "cpu,cpuacct/cpu.cfs_period_us": 100_000,
            "cpu,cpuacct/pod/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/pod/cpu.cfs_period_us": 100_000,
        },
    ),
}


@pytest.mark.parametrize("version", CGROUPS)
def test_memory_and_cores_stay_within_the_cgroups_limits(machine, caplog, version):
    machine(0, 64, *CGROUPS[version])
    local = LocalRank(1, 2)
    assert usable_cores(local) == 3
    assert place(RunKeys(device_map="auto"), local).max_memory == {"cpu": 70_000_000}
    assert not caplog.text
    assert place(RunKeys(device_map="auto", max_memory={"cpu": "1GB"}), local).max_memory == {"cpu": 10**8}
    assert "lowered to the 100 MB" in caplog.text


@pytest.mark.parametrize(
    ("threads", "variable", "expected"),
    [("auto", "3", 3), ("auto", "4,2", 4), ("auto", "", None), (2, "3", 2)],
)
def test_the_jobs_threads_come_before_omp_num_threads(monkeypatch, threads, variable, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert threads_asked(RunKeys(threads=threads)) == expected


@pytest.mark.parametrize(
    ("device", "homes", "said"),
    [
        ("cuda:0", {"0": 0, "1": 1, "2": 1}, []),
        ("cuda:0", {"0": 0, "1": "cpu", "2": "cpu"}, ["20 GB of weights are offloaded to cpu", "about 1 s"]),
        ("cuda:0", {"": "cpu"}, ["runs on the CPU"]),
        ("cpu", {"": "cpu"}, []),
        (
            "cpu",
            {"0": "cpu", "1": "cpu", "2": "disk"},
            ["10 GB of weights are offloaded to disk", "about 5 s"],
        ),
    ],
)
def test_offloaded_weights_are_reported_with_their_cost(caplog, device, homes, said):
    model = nn.Sequential(*(nn.Linear(50_000, 50_000, bias=False, device="meta") for _ in range(3)))
    model.hf_device_map = homes
    warn_of_offload(model, Placement(torch.device(device), homes))
    assert len(caplog.records) == bool(said)
    assert [words for words in said if words not in caplog.text] == []
