import os

import pytest
from hypothesis import HealthCheck, settings

from distcap.data.formats.reader import warn_once
from distcap.storage.local import _warn_of_no_links
from tests.support.commands import skip_unless
from tests.support.jobs import make_texts, save_tiny_model, write_jsonl
from tests.support.minio import HOW_TO_GET, find_minio, running_minio

pytest_plugins = [
    "tests.support.cluster_fixtures",
    "tests.support.drafts",
    "tests.support.job_fixtures",
    "tests.support.latents",
]

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Tests run side by side, where torch's idle threads would spin on each other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_make_parametrize_id(val, argname):
    """Archives hold the time at which they were made, and every worker must name the tests alike."""
    return argname if isinstance(val, bytes) else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def no_warning_was_given_yet():
    """A warning that is given once a process would show only in the first test to cause it."""
    warn_once.cache_clear()
    _warn_of_no_links.cache_clear()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("corpus") / "notes.jsonl", make_texts(120))


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    skip_unless(find_minio(), HOW_TO_GET)
    with running_minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def bucket(minio, monkeypatch):
    """A new bucket's URL, with the environment set to reach it."""
    for name, value in minio.environment.items():
        monkeypatch.setenv(name, value)
    return minio.new_bucket()
