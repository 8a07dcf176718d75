import shutil
from pathlib import Path

import numpy as np
import pytest

import distcap
from tests.support.outputs import write_output
from tests.support.proxy import running_proxy


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def ragged(tmp_path_factory):
    """Sequences of 1 to 40 rows, in three lanes. Channel 0 of each hook is the row's number."""
    lengths = np.random.default_rng(0).integers(1, 41, 150)
    hooks = {"resid_post.2": 8, "mlp_in.1": 5}
    return write_output(tmp_path_factory.mktemp("ragged") / "run", lengths, hooks, per_shard=7, lanes=3)


@pytest.fixture(scope="session")
def acts(ragged):
    return distcap.load(ragged.url)


@pytest.fixture(scope="session")
def released_url(tmp_path_factory):
    """What the first release wrote: every store, with `positions: content`."""
    stored = Path(__file__).parents[1] / "compatibility/format-1/complete"
    return shutil.copytree(stored, tmp_path_factory.mktemp("released") / "run")


@pytest.fixture(scope="session")
def released(released_url):
    return distcap.load(released_url)


@pytest.fixture
def proxy(minio):
    with running_proxy(minio.endpoint) as proxy:
        proxy.options = minio.options | {"endpoint_url": proxy.url}
        yield proxy
