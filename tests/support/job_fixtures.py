"""Fixtures for one small job: its settings, its file and its finished output."""

import json

import pytest

import distcap
from distcap.job.overrides import overridden


@pytest.fixture(scope="session")
def settings(tiny_model, corpus):
    """A small job's settings for an output, with overrides. It writes a dozen shards."""

    def settings(output, *overrides):
        job = {
            "output": str(output),
            "model": {"name": str(tiny_model)},
            "data": {"source": str(corpus)},
            "tokens": {"length": 96, "mode": "chunk"},
            "capture": {"hooks": ["resid_post.1", "mlp_hidden.0"]},
            "shards": {"size": "250kB"},
            "run": {"threads": 1},
        }
        return overridden(job, overrides)

    return settings


@pytest.fixture
def job_file(settings, tmp_path):
    """That job, with `tmp_path / "out"` as its output."""
    path = tmp_path / "job.yaml"
    path.write_text(json.dumps(settings(tmp_path / "out")))
    return path


@pytest.fixture(scope="session")
def reference(settings, tmp_path_factory):
    """That job, run by one process without a break."""
    output = tmp_path_factory.mktemp("reference")
    assert distcap.run(settings(output))
    return output


@pytest.fixture
def no_weights(monkeypatch):
    """A function after which loading a model fails the test."""

    def forbid():
        monkeypatch.setattr(
            "distcap.model.capturer.Capturer.__init__", lambda *_: pytest.fail("weights were loaded")
        )

    return forbid
