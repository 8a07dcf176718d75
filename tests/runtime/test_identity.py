import pytest

from distcap.errors import DistcapError
from distcap.model.loading.placement import LocalRank
from distcap.runtime.identity import identify

BATCH_SCRIPT = {"SLURM_PROCID": "0", "SLURM_NTASKS": "2", "SLURM_LOCALID": "0"}
LAUNCHED = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
STEP = {
    "SLURM_PROCID": "5",
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
    "SLURM_STEP_TASKS_PER_NODE": "2(x3),1",
}


def array(*values):
    names = ("ID", "COUNT", "MIN", "MAX", "STEP")
    return {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in zip(names, values, strict=True)}


@pytest.mark.parametrize(
    ("environ", "share", "local"),
    [
        pytest.param({}, (0, 1), LocalRank(0, 1), id="alone"),
        pytest.param(BATCH_SCRIPT, (0, 1), LocalRank(0, 1), id="sbatch -n2 without srun"),
        pytest.param({"RANK": "3"}, (0, 1), LocalRank(0, 1), id="a stray RANK"),
        pytest.param(LAUNCHED, (5, 8), LocalRank(1, 4), id="a launcher"),
        pytest.param(
            STEP | {"SLURM_PROCID": "0"} | LAUNCHED, (5, 8), LocalRank(1, 4), id="a launcher under srun"
        ),
        pytest.param(STEP, (5, 7), LocalRank(1, 2), id="srun"),
        pytest.param(
            STEP | {"SLURM_PROCID": "6", "SLURM_LOCALID": "0", "SLURM_NODEID": "3"},
            (6, 7),
            LocalRank(0, 1),
            id="srun's last node",
        ),
        pytest.param(
            STEP | {"SLURM_GPUS_PER_TASK": "a100:2", "SLURM_CPUS_ON_NODE": "12"},
            (5, 7),
            LocalRank(1, 2, cpus_each=6, gpus_each=2),
            id="srun with GPUs and CPUs for each task",
        ),
    ],
)
def test_the_launcher_or_the_step_says_who_a_rank_is(environ, share, local):
    identity = identify(environ)
    assert (identity.share, identity.shares, identity.local) == (*share, local)


@pytest.mark.parametrize(
    ("ids", "bounds"),
    [([0, 1, 2], (3, 0, 2, 1)), ([1, 3, 5], (3, 1, 5, 2)), ([2], (1, 2, 2, 1))],
    ids=["0-2", "1-5:2", "2"],
)
def test_a_regular_array_numbers_its_tasks_from_0(ids, bounds):
    found = [identify(array(this, *bounds)) for this in ids]
    assert [(one.task, one.tasks) for one in found] == [(number, len(ids)) for number in range(len(ids))]


def test_an_irregular_array_demands_the_task():
    with pytest.raises(DistcapError, match=r"not evenly spaced.*--task"):
        identify(array(7, 2, 3, 7, 1))
    assert identify(array(7, 2, 3, 7, 1), "7/8").share == 7


def test_a_share_counts_ranks_within_tasks_and_messages_name_both():
    identity = identify(LAUNCHED | array(0, 3, 0, 2, 1), "2/4")
    assert (identity.share, identity.shares) == (2 * 8 + 5, 4 * 8)
    assert identity.prefix == "task 2 of 4, rank 5 of 8: "
    assert identify({}).prefix == ""


@pytest.mark.parametrize("task", ["8/8", "1", "-1/2", "0/0", "a/b", "", "1/2/3"])
def test_a_task_outside_its_count_is_refused(task):
    with pytest.raises(DistcapError, match="--task"):
        identify({}, task)


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK is 2, but WORLD_SIZE is 2"),
        ({"RANK": "-1", "WORLD_SIZE": "2"}, "RANK is '-1'"),
        (STEP | {"SLURM_STEP_NUM_TASKS": "many"}, "SLURM_STEP_NUM_TASKS is 'many'"),
    ],
)
def test_nonsense_in_the_environment_is_named(environ, message):
    with pytest.raises(DistcapError, match=message):
        identify(environ)
