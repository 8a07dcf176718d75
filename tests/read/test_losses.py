"""Position 0 has no loss, and its placeholder enters no mean and no statistic."""

import json

import numpy as np
import pytest
import torch
import transformers

import distcap
from distcap.format.plan.hooks import HookRecord
from tests.support.saes import save_lossy

DOCUMENTS = [[5, 9, 33, 7, 12, 40, 8], [11, 6, 21], [0, 17, 30, 4]]
"""Id 0 is special."""


@pytest.fixture(scope="module")
def losses(tiny_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model).requires_grad_(False)
    tokens = map(torch.tensor, DOCUMENTS)
    cross_entropy = torch.nn.CrossEntropyLoss(reduction="none")
    return [cross_entropy(model(ids[None]).logits[0, :-1], ids[1:]).numpy() for ids in tokens]


@pytest.fixture
def capture(tiny_model, tmp_path):
    def capture(positions, hooks=("loss",), **model):
        source, output = tmp_path / "ids.jsonl", tmp_path / positions
        source.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in DOCUMENTS))
        job = {
            "output": str(output),
            "model": {"name": str(tiny_model), **model},
            "data": {"source": str(source), "shuffle": False},
            "tokens": {"length": 16, "mode": "truncate", "bos": False},
            "capture": {"hooks": list(hooks), "positions": positions},
        }
        distcap.run(job)
        acts = distcap.load(output)
        assert [item["tokens"].tolist() for item in acts] == DOCUMENTS
        return acts

    return capture


def assert_statistics(stats, values):
    assert (stats.count, stats.share_positive) == (len(values), 1)
    found = [stats.mean[0], stats.std[0], stats.min[0], stats.max[0], stats.mean_norm]
    expected = [f(values) for f in (np.mean, np.std, np.min, np.max, np.mean)]
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("positions", ["all", "content"])
def test_statistics_are_of_the_predicted_tokens(capture, losses, positions):
    acts = capture(positions)
    for skip_special in (False, True):
        assert_statistics(acts.stats("loss", skip_special=skip_special), np.concatenate(losses))


def test_a_mean_is_of_the_predicted_tokens(capture, losses, caplog):
    acts, means = capture("mean"), [loss.mean() for loss in losses]
    np.testing.assert_allclose(acts.arrays("loss")[:, 0], means, atol=1e-5)
    assert_statistics(acts.stats("loss"), means)
    assert "placeholder" not in caplog.text


def test_so_are_the_means_that_compare_a_splice(capture, losses, tmp_path):
    hooks = ["loss", "base_loss", "kl"]
    save_lossy(tmp_path / "sae")
    splice = {"sae": str(tmp_path / "sae"), "site": "resid_post.1"}
    by_token, pooled = (capture(positions, hooks, splice=splice) for positions in ("all", "mean"))
    np.testing.assert_allclose(pooled.arrays("base_loss")[:, 0], [loss.mean() for loss in losses], atol=1e-5)
    for hook in hooks:
        means = [item[hook][1:].mean() for item in by_token]
        np.testing.assert_allclose(pooled.arrays(hook)[:, 0], means, atol=1e-5)
        assert by_token.stats(hook).count == sum(map(len, losses))


def test_a_released_plan_keeps_its_means_and_gets_right_statistics(capture, losses, monkeypatch, caplog):
    named = HookRecord.named
    monkeypatch.setattr(HookRecord, "named", lambda name, skips_first, **fields: named(name, **fields))
    acts = capture("mean")
    diluted = [losses[0].sum() / 7, losses[1].sum() / 3, losses[2].mean()]
    np.testing.assert_allclose(acts.arrays("loss")[:, 0], diluted, atol=1e-5)
    assert "averaged position 0's placeholder into 'loss'" in caplog.text
    assert_statistics(acts.stats("loss"), [loss.mean() for loss in losses])
