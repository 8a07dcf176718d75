import numpy as np
import pytest

import distcap
from tests.support.outputs import write_output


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
