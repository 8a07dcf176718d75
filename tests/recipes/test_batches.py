"""The batches of `adapt` hold the sequences of a stored job with the same budget."""

import pytest

import distcap
from distcap.data.plan.planner import plan_data
from distcap.job.schema import parse_job
from distcap.recipes.adapt.batches import TrainingBatches
from distcap.recipes.adapt.records import DataPosition
from tests.support.jobs import make_texts, read_samples, write_jsonl


@pytest.fixture
def settings(tmp_path, tiny_model, monkeypatch):
    """Three lanes, of which the first runs dry."""
    monkeypatch.setattr("distcap.data.plan.source.TOKENISED_BYTES", 0)  # As if too large to count.
    texts = [" " * 150] * 38 + make_texts(82)
    data = {"source": str(write_jsonl(tmp_path / "a.jsonl", texts)), "lanes": 3, "shuffle": False}
    tokens = {"tokenizer": str(tiny_model), "length": 32, "mode": "chunk", "min_length": 2}
    return {"output": str(tmp_path / "out"), "data": data, "tokens": tokens}


def batches_of(settings, makes_up=True):
    job = parse_job(settings)
    adapt = parse_job(settings | {"adapt": {"lora_ranks": 1, "batch_size": 3}}).adapt
    return TrainingBatches(job.model_copy(update={"adapt": adapt}), plan_data(job, None), makes_up=makes_up)


def tokens_from(batches, place):
    return [sample.input.tolist() for batch, _ in batches.read("train", place) for sample in batch]


@pytest.mark.parametrize("budget", [{"max_tokens": 1500}, {"max_docs": 50}])
def test_dry_lanes_are_made_up_for_from_any_checkpoint(settings, budget, caplog):
    settings["data"] |= budget
    distcap.run(settings)
    stored = [sample["tokens.npy"].tolist() for sample in read_samples(settings["output"])]
    batches = batches_of(settings)
    whole = tokens_from(batches, DataPosition())
    assert sorted(whole) == sorted(stored)
    for step, (_, place) in enumerate(list(batches.read("train", DataPosition())), 1):
        assert tokens_from(batches, DataPosition.model_validate_json(place.to_bytes())) == whole[3 * step :]
    assert "has only" not in caplog.text

    released = tokens_from(batches_of(settings, makes_up=False), DataPosition())
    assert released == whole[: len(released)] != whole
    assert "the train split has only" in caplog.text


def test_a_source_that_runs_out_is_warned_of(settings, caplog):
    settings["data"]["max_docs"] = 1000
    tokens_from(batches_of(settings), DataPosition())
    assert "the train split has only 82 of its 1,000 documents" in caplog.text
