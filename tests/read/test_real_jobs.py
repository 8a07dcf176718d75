"""The reader over outputs that `distcap.run` wrote with a small real model."""

import numpy as np
import pytest
import torch

import distcap
from distcap.errors import DistcapError
from tests.support.jobs import make_texts, read_manifest, read_samples

HOOK = "resid_post.1"


@pytest.fixture(scope="module")
def capture(tiny_model, corpus, tmp_path_factory):
    def capture(hooks, positions="all", **sections):
        output = tmp_path_factory.mktemp("job") / "run"
        job = {"model": {"name": str(tiny_model)}, "data": {"source": str(corpus)}, "tokens": {"length": 32}}
        distcap.run(
            job | {"output": str(output), "capture": {"hooks": hooks, "positions": positions}} | sections
        )
        return output

    return capture


@pytest.fixture(scope="module")
def first(capture):
    return capture([HOOK], shards={"size": "60kB"})


@pytest.fixture(scope="module")
def second(capture):
    compact = [
        {"site": HOOK, "store": store, "name": store[:4]} for store in ("int8", "sign", "topk:5", "bfloat16")
    ]
    return capture([HOOK, *compact, {"site": "logits", "store": "topk:3"}], shards={"size": "100kB"})


@pytest.mark.parametrize("skip_special", [False, True])
def test_statistics_equal_numpys_over_the_rows_that_webdataset_reads(first, skip_special):
    kept = [s[f"{HOOK}.npy"][(s["tokens.npy"] != 0) | (not skip_special)] for s in read_samples(first)]
    rows, acts = np.concatenate(kept), distcap.load(first)
    np.testing.assert_array_equal(acts.arrays(HOOK, skip_special=skip_special), rows)
    stats = acts.stats(HOOK, skip_special=skip_special)
    assert stats.count == len(rows)
    for field in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(
            getattr(stats, field), getattr(rows.astype(float), field)(axis=0), 1e-5, 1e-7
        )


def test_two_jobs_with_other_shard_cuts_line_up_and_every_store_decodes(first, second):
    assert len(read_manifest(first)["shards"]) != len(read_manifest(second)["shards"])
    acts = distcap.load({"a": first, "b": second})
    for batch in acts.batches(list(acts.hooks), 128, buffer="1MB", skip_special=True):
        rows, own = batch[f"a/{HOOK}"], batch[f"b/{HOOK}"]
        torch.testing.assert_close(own, rows)
        torch.testing.assert_close(batch["b/bflo"], own.bfloat16().float(), rtol=0, atol=0)
        torch.testing.assert_close(batch["b/int8"], own, rtol=0, atol=float(own.abs().max()) / 250)
        assert torch.equal(batch["b/sign"], own > 0)
        assert torch.equal(batch["b/topk"], own * (own.abs() >= own.abs().topk(5).values[:, -1:]))
        assert batch["b/logits"].indices.shape == (len(rows), 3)
    assert acts.stats("b/sign").count == acts.stats(f"a/{HOOK}").count
    with pytest.raises(DistcapError, match="have no statistics"):
        acts.stats("b/logits")


def test_a_job_with_another_seed_is_refused_with_the_key(capture, first):
    with pytest.raises(DistcapError, match=r"side by side.*seed: 42 there, 7 here"):
        distcap.load({"a": first, "b": capture([HOOK], seed=7)})


def test_a_packed_row_leads_back_to_its_text(first, tiny_model):
    from transformers import AutoTokenizer

    tokenizer, texts, acts = AutoTokenizer.from_pretrained(tiny_model), make_texts(120), distcap.load(first)
    _, rows = next(acts.batches(HOOK, 100, skip_special=True, with_rows=True))
    for origin in map(acts.locate, rows):
        place = origin.doc["offset"] + origin.position - origin.doc["start"]
        assert tokenizer(texts[origin.doc["row"]])["input_ids"][place] == origin.token


def test_a_csv_of_labels_becomes_a_probes_x_and_y(capture, tmp_path):
    source = tmp_path / "labelled.csv"
    source.write_text("text,label\n" + "".join(f"{t},{i}\n" for i, t in enumerate(make_texts(30, longest=9))))
    output = capture([HOOK], "last", data={"source": str(source), "keep": ["label"]})
    acts, samples = distcap.load(output), read_samples(output)
    assert acts.column("label").tolist() == [sample["json"]["docs"][0]["row"] for sample in samples]
    np.testing.assert_array_equal(acts.arrays(HOOK), np.concatenate([s[f"{HOOK}.npy"] for s in samples]))


def test_an_output_of_tokens_alone_is_read_by_index(capture, tiny_model, first):
    acts = distcap.load(capture([], model=None, tokens={"tokenizer": str(tiny_model), "length": 32}))
    assert [item["tokens"].tolist() for item in acts] == [
        s["tokens.npy"].tolist() for s in read_samples(first)
    ]
    with pytest.raises(DistcapError, match="holds tokens only"):
        acts.batches("tokens")
