"""What the launch scripts ask of SLURM and the launchers, which recorders stand in for here."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
AWKWARD = ["my job's.yaml", "data.where={lang: [a, b]}", 'output=$(touch ran) `touch ran`; * & "x" \\']


class Programs:
    def __init__(self, folder):
        self.folder = folder
        (folder / "bin").mkdir()
        for name in ("distcap", "accelerate", "scontrol"):
            self.set(name, "")
        self.set("sbatch", "echo '17;site'")

    def set(self, name, then):
        program = self.folder / "bin" / name
        program.write_text(f"#!/bin/bash\nprintf '%s\\0' {name} \"$@\" $'\\n' >>calls\n{then}\n")
        program.chmod(0o755)

    @property
    def calls(self):
        path = self.folder / "calls"
        calls = [line.split("\0") for line in path.read_text().split("\0\n\0")[:-1]] if path.exists() else []
        return [call for call in calls if call != ["scontrol", "show", "config"]]

    def start(self, *command, **variables):
        environment = {"PATH": f"{self.folder}/bin:{os.environ['PATH']}"} | variables
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, env=environment, cwd=self.folder, **pipes)

    def run(self, *command, **variables):
        with self.start(*command, **variables) as process:
            said = process.communicate(timeout=60)[0]
        return process.returncode, said

    def submit(self, *arguments):
        return self.run(ROOT / "launch/submit.sh", *arguments)

    def start_task(self, ranks, **variables):
        ids = {"SLURM_ARRAY_JOB_ID": "17", "SLURM_ARRAY_TASK_ID": "2"}
        return self.start("bash", ROOT / "launch/task.sbatch", "8", ranks, *AWKWARD, **ids, **variables)


@pytest.fixture
def programs(tmp_path):
    return Programs(tmp_path)


def test_a_users_words_reach_every_command_as_they_were_typed(programs):
    assert programs.submit("--tasks=8", *AWKWARD, "--", "--comment", "a b; c")[0] == 0
    programs.start_task("1").communicate()
    programs.run("bash", ROOT / "launch/merge.sbatch", *AWKWARD)
    assert [call[-3:] for call in programs.calls] == [AWKWARD] * 5
    plan, array, merge, *_ = programs.calls
    assert plan[:3] == ["distcap", "plan", "--write"]
    assert {"--array=0-7", "a b; c"} <= set(array)
    assert {"--dependency=afterany:17", "--kill-on-invalid-dep=yes"} <= set(merge)
    assert not (programs.folder / "ran").exists()


@pytest.mark.parametrize("problem", ["needs a further round to make up its budget", "cannot be merged"])
def test_the_merge_submits_one_task_only_for_a_round_that_it_opened(programs, problem):
    programs.set("distcap", f"[[ $1 != merge ]] || {{ echo 'error: out {problem}' >&2; exit 1; }}")
    programs.set("sbatch", '[[ $* != *merge.sbatch* ]] || bash "${@: -4}" >log; echo $? >status; echo 17')
    assert (
        programs.submit("--tasks=8", "--ranks=2", *AWKWARD, "--", "--gpus=2", "--comment", "a b; c")[0] == 0
    )
    assert (programs.folder / "status").read_text() == "1\n"
    assert problem in (programs.folder / "log").read_text()
    _, array, _, _, *further = programs.calls
    one_task = [{"--array=0-7": "--array=0", "8": "1"}.get(word, word) for word in array]
    one_task.remove("--parsable")
    assert further == [one_task] * ("further" in problem)
    assert not (programs.folder / "ran").exists()


def test_make_passes_its_variables_on_and_leaves_ranks_to_the_gpus_unless_told(programs):
    (programs.folder / "launch").symlink_to(ROOT / "launch")
    make = ["make", "-f", ROOT / "Makefile", "VENV=.", "-o", ".installed", "slurm", "TASKS=8"]
    config = "my job's $HOME `touch ran`.yaml"
    programs.run(*make, f"CONFIG={config}", "ONLY=2,5", "ARGS=seed=1 'data.keep=[a, b]'", "SBATCH=-p 'a b'")
    programs.run(*make, "RANKS=1")
    first, second = programs.calls[1], programs.calls[4]
    assert first[-5:] == ["8", "auto", config, "seed=1", "data.keep=[a, b]"]
    assert {"--array=2,5", "a b"} <= set(first)
    assert second[-3:] == ["8", "1", "configs/demo.yaml"]


def test_the_merge_asks_for_gpus_only_where_it_is_turned_away_without(programs):
    flags = ["-A", "lab", "--gres", "gpu:4", "--partition=gpu", "-t", "9:00:00", "--mem-per-gpu=9G", "-c8"]
    programs.set("sbatch", "[[ $* == *--gres* ]] && echo 17")
    assert programs.submit("--tasks", "2", "job.yaml", "--", *flags)[0] == 0
    light, full = (call[3:-4] for call in programs.calls[2:])
    assert (light, full) == (["-A", "lab", "--partition=gpu"], flags)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("job.yaml", "how many tasks"),
        ("--tasks 0 job.yaml", "how many tasks"),
        ("--tasks 4", "name a job file"),
        ("job.yaml --tasks", "needs a value"),
        ("--tasks 4 --only= job.yaml", "needs a value"),
        ("--tasks 4 --only 2-4 job.yaml", "no task 4"),
        ("--tasks 4 --only 3-1 job.yaml", "names no task"),
        ("--tasks 4 --only 1;2 job.yaml", "not a list"),
        ("--tasks 4 --ranks all job.yaml", "not a count"),
        ("--tasks 4 job.yaml --gpus=1", "after --"),
        ("--tasks 4 job.yaml -- --array=1-4", "Use --tasks"),
        ("--tasks 4 job.yaml -- -N2", "on one node"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_planned(programs, arguments, message):
    code, said = programs.submit(*arguments.split())
    assert (code, programs.calls) == (2, [])
    assert message in said


def test_a_limit_on_tasks_at_once_is_not_a_task(programs):
    assert programs.submit("--tasks", "4", "--only", "0-3%8", "job.yaml")[0] == 0
    assert "--array=0-3%8" in programs.calls[1]


CPUS, MEMORY = "--cpus-per-gpu=4", "--mem-per-gpu=32G"


@pytest.mark.parametrize(
    ("flags", "lines", "variables", "defaults"),
    [
        ("-- --gpus-per-node=8", "", {}, [CPUS, MEMORY]),
        ("-- --gres gpu:a100:2 --mem-bind=local --constraint=x", "", {}, [CPUS, MEMORY]),
        ("-- -G4 -c 16", "", {}, [MEMORY]),
        ("-- -G4 --mem 0", "", {}, [CPUS]),
        ("-- -G4 --exclusive", "", {}, []),
        ("-- --partition=gpu --gres=tmp:9G", "", {}, []),
        ("--ranks 8", "", {}, ["--cpus-per-task=8"]),
        ("", "#SBATCH --gpus=2\n#SBATCH --mem=9G\n##SBATCH -c 2", {}, [CPUS]),
        ("", "", {"SBATCH_GRES": "gpu:1", "SBATCH_CPUS_PER_GPU": "2"}, [MEMORY]),
    ],
)
def test_a_default_yields_to_every_way_of_asking(programs, flags, lines, variables, defaults):
    launch = shutil.copytree(ROOT / "launch", programs.folder / "launch")
    script = launch / "task.sbatch"
    script.write_text(script.read_text().replace("set -u", f"{lines}\nset -u"))
    assert programs.run(launch / "submit.sh", "--tasks=2", "job.yaml", *flags.split(), **variables)[0] == 0
    _, array, merge = programs.calls
    assert array[3 : array.index("--array=0-1")] == defaults + flags.partition("-- ")[2].split()
    assert not set(defaults) & set(merge)


@pytest.mark.parametrize(
    "setting", ["MaxArraySize    = 1000", "SchedulerParameters = a,max_array_tasks=1000,b"]
)
def test_a_long_array_is_split_and_keeps_its_limit_on_tasks_at_once(programs, setting):
    programs.set("scontrol", f"echo 'MaxArraySize    = 9000'; echo '{setting}'")
    programs.set("sbatch", "echo >>jobs; wc -l <jobs")
    assert programs.submit("--tasks=3500", "--only=7,998-1000,3001-3499%50", "job.yaml")[0] == 0
    *arrays, merge = ([word for word in call[3:] if word.startswith("--")] for call in programs.calls[1:])
    assert arrays == [
        ["--array=7,998-999%50"],
        ["--array=0%50", "--dependency=afterany:1", "--first-task=1000"],
        ["--array=1-499%50", "--dependency=afterany:2", "--first-task=3000"],
    ]
    assert "--dependency=afterany:1:2:3" in merge


def test_tasks_that_a_full_queue_turns_away_are_named(programs):
    programs.set("scontrol", "echo 'MaxArraySize    = 4'")
    programs.set("sbatch", "[[ $* != *--first-task* ]] && echo 17")
    code, said = programs.submit("--tasks=6", "job.yaml")
    assert code == 1
    assert "tasks from 4 on were not accepted" in said


def test_a_job_that_the_plan_refuses_is_not_submitted(programs):
    programs.set("distcap", "exit 2")
    assert programs.submit("--tasks", "4", "job.yaml")[0] == 2
    assert len(programs.calls) == 1


@pytest.mark.parametrize(
    ("ranks", "variables", "expected"),
    [
        ("auto", {}, None),
        ("auto", {"SLURM_GPUS_ON_NODE": "1"}, None),
        ("auto", {"SLURM_GPUS_ON_NODE": "8"}, "8"),
        ("auto", {"CUDA_VISIBLE_DEVICES": "4,5,7"}, "3"),
        ("2", {"SLURM_GPUS_ON_NODE": "8"}, "2"),
        ("1", {"SLURM_GPUS_ON_NODE": "8"}, None),
    ],
)
def test_a_task_has_a_rank_for_each_gpu_and_a_lone_rank_no_launcher(programs, ranks, variables, expected):
    programs.start_task(ranks, **variables).communicate()
    (call,) = programs.calls
    assert call[-5:-3] == ["--task", "2/8"]
    assert call[0] == ("accelerate" if expected else "distcap")
    assert not expected or call[call.index("--num_processes") + 1] == expected


@pytest.mark.parametrize(
    ("signals", "ranks_exit", "restarts", "task_exits", "requeued"),
    [
        pytest.param(["SIGUSR1"], 143, "99", 75, True, id="warned"),
        pytest.param(["SIGUSR1"], 0, "0", 0, False, id="warned as it finishes"),
        pytest.param(["SIGUSR1"], 143, "100", 75, False, id="warned too often"),
        pytest.param(["SIGUSR1", "SIGTERM"], 143, "0", 75, False, id="warned, then cancelled"),
    ],
)
def test_a_task_waits_for_its_ranks_before_it_decides_to_requeue(
    programs, signals, ranks_exit, restarts, task_exits, requeued
):
    waiting = "touch up; until [[ -e go ]]; do sleep 0.02; done"
    programs.set("accelerate", f"trap 'touch told' TERM; {waiting}; exit {ranks_exit}")
    with programs.start_task("2", SLURM_RESTART_COUNT=restarts) as task:
        try:
            wait_until((programs.folder / "up").exists, seconds=30)
            for name in signals:
                task.send_signal(signal.Signals[name])
                wait_until((programs.folder / "told").exists, seconds=30)
                (programs.folder / "told").unlink()
            assert (task.poll(), len(programs.calls)) == (None, 1)
        finally:
            (programs.folder / "go").touch()
        assert task.wait(60) == task_exits
    assert (["scontrol", "requeue", "17_2"] in programs.calls) == requeued
