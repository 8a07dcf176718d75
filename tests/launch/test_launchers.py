"""Real launchers give the files of one process. Tokenising is enough to show who did what."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.commands import launch
from tests.support.minio import free_port

CONFIGS = Path(__file__).parents[2] / "launch/accelerate"


def generate(case, place):
    return "-m", "distcap.generate", case.file, f"output={place.url}"


def assert_two_ranks_wrote(place, case, *results):
    assert [result.returncode for result in results] == [0] * len(results), [r.stderr for r in results]
    place.assert_holds(case)
    records = [json.loads(text) for text in place.logs(".json")]
    assert sorted((record["share"], record["shares"]) for record in records) == [(0, 2), (1, 2)]
    assert sum(record["shards"] for record in records) == len(case.shards)


@pytest.mark.slow
def test_torchrun(cases, on_disk):
    case = cases("tokens")
    meeting = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    result = launch("torchrun", "--nproc-per-node", 2, *meeting, *generate(case, on_disk))
    assert_two_ranks_wrote(on_disk, case, result)


@pytest.mark.slow
def test_accelerate_with_the_one_node_config(cases, on_disk):
    case = cases("tokens")
    result = launch(
        "accelerate", "launch", "--config_file", CONFIGS / "one-node.yaml", *generate(case, on_disk)
    )
    assert_two_ranks_wrote(on_disk, case, result)


@pytest.mark.slow
def test_accelerate_on_two_nodes(cases, on_disk):
    case = cases("tokens")
    shared = ["--config_file", CONFIGS / "multi-node.yaml", "--num_processes", 2]
    shared += ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]

    def node(number):
        return launch("accelerate", "launch", *shared, "--machine_rank", number, *generate(case, on_disk))

    with ThreadPoolExecutor(2) as pool:
        assert_two_ranks_wrote(on_disk, case, *pool.map(node, (0, 1)))


@pytest.mark.slow
@pytest.mark.parametrize("users", [None, 1])
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_the_users_omp_num_threads_is_told_from_the_launchers(tmp_path, monkeypatch, launcher, users):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if users:
        monkeypatch.setenv("OMP_NUM_THREADS", str(users))
    script = tmp_path / "rank.py"
    script.write_text(
        "import os; from distcap.job.launcher import users_omp_threads\n"
        "print(f'set {os.environ[\"OMP_NUM_THREADS\"]}, by the user {users_omp_threads(os.environ)}')"
    )
    two_ranks = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    result = launch(launcher, *(two_ranks if launcher == "torchrun" else ["launch"]), script)
    assert f"set 1, by the user {users}" in result.stdout, result.stderr
