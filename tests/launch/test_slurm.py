"""The launch scripts on a real SLURM. The store turns one shard away, which holds its task in mid-run."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.support.commands import BIN, distcap, skip_unless
from tests.support.slurm import HOW_TO_GET, can_run_slurm, running_slurm
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# With three lanes and three tasks, each task has one lane.
HELD = "shards/train-00002-000001.tar"


@pytest.fixture(scope="module")
def cluster():
    skip_unless(can_run_slurm(), HOW_TO_GET)
    with running_slurm() as cluster:
        yield cluster


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.cancel_all()


@pytest.fixture
def home(tmp_path):
    """A user's folder, far from any checkout."""
    folder = tmp_path / "Ana's $HOME"
    assert distcap("init", folder).returncode == 0
    return folder


class Submission:
    def __init__(self, slurm, home, *command, env=None):
        self._slurm, self._home = slurm, home
        said = slurm.run(*command, cwd=home, env=env)
        *self.arrays, self.merge = re.search(r"scancel ([\d ]+)", said.stdout)[1].split()
        self.array, self.warnings = self.arrays[0], said.stderr

    def log(self, pattern="*"):
        return "".join(path.read_text() for path in sorted(self._home.glob(f"slurm-logs/{pattern}.log")))

    def task(self, number):
        return self._slurm.job(f"{self.array}_{number}")

    def wait_until(self, reached):
        wait_until(reached, lambda: self._slurm.queue() + self.log())

    def wait_until_held(self, proxy):
        self.wait_until(lambda: any(one.fault for one in proxy.exchanges))
        proxy.exchanges.clear()

    def release(self, number):
        """SLURM would keep it waiting for two minutes. Its old credential is revoked to the second."""
        self.wait_until(lambda: self.task(number)["JobState"] == "PENDING")
        self._slurm.run("scontrol", "update", f"JobId={self.array}_{number}", "StartTime=now+2")

    def wait_for_merge(self):
        self.wait_until(lambda: not self._slurm.queue())
        return self._slurm.job(self.merge)["JobState"]


def hold(proxy):
    proxy.fault = lambda method, path: 503 if path.endswith(HELD) and method == "PUT" else None


def let_go(proxy):
    proxy.fault = lambda method, path: None


def submit(slurm, home, case, place, *arguments, **options):
    command = ["launch/submit.sh", "--tasks", 3, case.file, f"output={place.url}", *arguments]
    return Submission(slurm, home, *command, **options)


def test_an_array_of_three_with_a_task_requeued_in_mid_run_gives_one_process_shards(
    slurm, home, cases, on_s3, proxy, minio
):
    case = cases("small")
    hold(proxy)
    # Only the job says where the store is, so every script has to pass its overrides on.
    overrides = [f"output={on_s3.url}", f"run.output_options={{endpoint_url: '{proxy.url}'}}"]
    make = ["make", "-f", ROOT / "Makefile", f"VENV={BIN.parent}", "-o", BIN.parent / ".installed"]
    variables = [f"CONFIG={case.file}", "TASKS=3", f"ARGS={shlex.join(overrides)}"]
    job = Submission(
        slurm, home, *make, "slurm", *variables, env={"AWS_ENDPOINT_URL": minio.endpoint + "/no"}
    )
    job.wait_until_held(proxy)
    job.wait_until(lambda: [job.task(number)["JobState"] for number in (0, 1)] == ["COMPLETED"] * 2)
    # The last task's own id is the array's, by which all three would be requeued.
    assert job.task(2)["JobId"] == job.array
    slurm.run("scancel", "--batch", "--signal=USR1", f"{job.array}_2")
    job.wait_until(lambda: "requeueing" in job.log())
    assert on_s3.exists("shards/train-00002-000000.tar")
    assert not on_s3.exists(HELD)
    let_go(proxy)
    job.release(2)
    assert job.wait_for_merge() == "COMPLETED", job.log()
    on_s3.assert_holds(case)
    assert [job.task(number)["Restarts"] for number in range(3)] == ["0", "0", "1"]
    assert re.search("restarts: 0.*stopped by SIGTERM.*restarts: 1", job.log("*_2"), re.S)
    assert "The job is complete" in job.log("*merge*")


def test_a_two_task_srun_gives_one_process_shards(slurm, cases, on_disk):
    case = cases("small")
    slurm.run("srun", "--ntasks=2", "distcap", "generate", case.file, f"output={on_disk.url}")
    on_disk.assert_holds(case)
    records = [json.loads(text) for text in on_disk.logs(".json")]
    assert sorted((one["share"], one["shares"], one["shards"] > 0) for one in records) == [
        (0, 2, True),
        (1, 2, True),
    ]


def test_cancelled_and_failed_tasks_stay_down_and_the_merges_list_resubmits_them(
    slurm, home, cases, on_s3, proxy
):
    case = cases("tokens")
    faults = {HELD: 503, "shards/train-00000-000001.tar": 403}
    proxy.fault = lambda method, path: faults.get(path.partition("/out/")[2])
    job = submit(slurm, home, case, on_s3)
    job.wait_until(lambda: any(one.fault == 503 for one in proxy.exchanges))
    slurm.run("scancel", f"{job.array}_2")
    assert job.wait_for_merge() == "FAILED"
    ends = [(job.task(number)["JobState"], job.task(number)["Restarts"]) for number in range(3)]
    assert ends == [("FAILED", "0"), ("COMPLETED", "0"), ("CANCELLED", "0")]
    listed = re.search(r"unfinished tasks +(\S+) \(of 3\)", job.log("*merge*"))[1]
    assert listed == "0,2"
    let_go(proxy)
    # As from a shell that `srun --ntasks=4 --pty` opened.
    inside_a_step = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}
    again = submit(slurm, home, case, on_s3, "--only", listed, env=inside_a_step)
    assert again.wait_for_merge() == "COMPLETED", again.log()
    on_s3.assert_holds(case)
    assert not again.log(f"*{again.array}_1")


def test_a_preempted_task_with_a_rank_for_each_gpu_comes_back_but_not_once_it_is_cancelled(
    slurm, home, cases, on_s3, proxy
):
    hold(proxy)
    job = submit(slurm, home, cases("tokens"), on_s3, "--only", 2, "--", "--gpus-per-node", 2)
    job.wait_until_held(proxy)
    assert "ranks: 2, GPUs: 2" in job.log()
    assert "gpu" not in slurm.run("scontrol", "show", "job", job.merge).stdout.partition("Command=")[0]
    slurm.run("sbatch", "--partition=urgent", "--exclusive", "--wait", "--wrap=true", cwd=home)
    assert "task 2 of 3, rank 1 of 2: stopped by SIGTERM" in job.log()
    proxy.exchanges.clear()
    job.release(2)
    job.wait_until(lambda: "restarts: 1" in job.log())
    assert slurm.job(job.merge)["JobState"] == "PENDING"
    slurm.run("scancel", f"{job.array}_2")
    job.wait_for_merge()
    assert (job.task(2)["JobState"], job.task(2)["Restarts"]) == ("CANCELLED", "1")


@pytest.mark.parametrize(
    ("flags", "granted", "warns"),
    [
        ("--gres=gpu:1", "4 32768", False),
        ("--gpus=1 -c 3 --mem=1G", "3 1024", False),
        pytest.param("--gpus-per-node=2", "8 500", True, id="the node lacks 64G"),
    ],
)
def test_each_gpu_comes_with_cpus_and_memory(slurm, home, flags, granted, warns):
    (home / "bin").mkdir()
    for name in ("distcap", "accelerate"):
        memory = "$SLURM_MEM_PER_GPU$SLURM_MEM_PER_NODE$SLURM_MEM_PER_CPU"
        (home / "bin" / name).write_text(f'#!/bin/sh\necho "granted $SLURM_CPUS_ON_NODE {memory}."\n')
        (home / "bin" / name).chmod(0o755)
    path = {"PATH": f"{home}/bin:{slurm.environment['PATH']}"}
    job = Submission(slurm, home, "launch/submit.sh", "--tasks=1", "job.yaml", "--", *flags.split(), env=path)
    job.wait_for_merge()
    assert f"granted {granted}." in job.log("*_0")
    assert ("without the default --mem-per-gpu" in job.warnings) == warns


def test_more_tasks_than_an_array_may_have_give_one_process_shards(slurm, home, cases, on_disk):
    case = cases("tokens")
    job = Submission(slurm, home, "launch/submit.sh", "--tasks", 4, case.file, f"output={on_disk.url}")
    assert job.wait_for_merge() == "COMPLETED", job.log()
    assert len(job.arrays) == 2
    on_disk.assert_holds(case)
    assert sorted(json.loads(text)["task"] for text in on_disk.logs(".json")) == [0, 1, 2, 3]


# The node's two GPUs are make-believe, so this counts those that CUDA would show.
WHERE_A_RANK_GOES = """
import os
from distcap.model.loading.placement import cores_of, gpus_of
from distcap.runtime.identity import identify

local, visible = identify(os.environ).local, os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
print([visible[gpu] for gpu in gpus_of(local, len(visible))], cores_of(local, 64, 64))
"""


@pytest.mark.parametrize("binding", ["", "--gpu-bind=none"])
@pytest.mark.parametrize("allocation", ["", "salloc --ntasks=2 --cpus-per-task=3 --gpus-per-task=1"])
def test_each_task_of_an_srun_takes_its_own_gpu_and_cpus(slurm, allocation, binding):
    srun = f"{allocation} srun --ntasks=2 --cpus-per-task=3 --gpus-per-task=1 {binding}".split()
    said = slurm.run(*srun, sys.executable, "-c", WHERE_A_RANK_GOES).stdout
    assert sorted(said.splitlines()) == ["['0'] 3", "['1'] 3"]
