"""What planning finds, pins, estimates and refuses."""

import gzip
import json
import os
import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distcap.data.plan import estimate
from distcap.data.plan import source as planner
from distcap.data.plan.estimate import measure
from distcap.data.plan.planner import plan_data
from distcap.data.stream.lanes import Lanes
from distcap.errors import DistcapError
from distcap.format.plan.model_plan import ModelPlan
from distcap.format.row_selection import RowSelection
from distcap.job.schema import parse_job
from tests.data.conftest import BOS, EOS, save_byte_tokenizer
from tests.support.jobs import WORDS, make_texts

FRAMED = [[BOS, *b"a", EOS], [BOS, *b"b", EOS]]


def model_plan(name, context=128, vocab_size=258):
    return ModelPlan(name=name, revision=None, dtype="float32", context=context, vocab_size=vocab_size)


def test_folders_globs_and_lists(planned, save, tmp_path, caplog):
    files = [save("d/b.jsonl", ["b"]), save("d/a.txt", "a"), save("d/sub/c.csv", "text\nc\n")]
    for name in ("README.md", ".hidden.txt", "notes.docx", "runs/old/job.json", "runs/old/manifest.json"):
        save(f"d/{name}", "not data")
    job = planned(tmp_path / "d")
    assert job.texts() == ["a", "b", "c"]
    assert [file for file, _, _ in job.documents()] == ["a.txt", "b.jsonl", "sub/c.csv"]
    assert "notes.docx" in caplog.text
    assert planned(tmp_path / "d/**/[bc].*").texts() == ["b", "c"]
    assert planned(files).texts() == ["b", "a", "c"]


def test_a_folders_other_splits_are_left_out(planned, save, tmp_path):
    for name in ("train-0", "train-1", "val", "test"):
        save(f"d/{name}.jsonl", [name])
    assert planned(tmp_path / "d").texts() == ["train-0", "train-1"]
    assert planned(tmp_path / "d", split="validation").texts() == ["val"]


def test_a_folder_tells_the_split_before_a_files_name_does(planned, save, tmp_path):
    for name in ("train/a", "train/dev_ops", "test/train_stations", "val"):
        save(f"d/{name}.txt", name)
    assert planned(tmp_path / "d").texts() == ["train/a", "train/dev_ops"]
    assert planned(tmp_path / "d", split="validation").texts() == ["val"]


def test_a_file_without_an_extension_is_known_by_its_content(planned, save, tmp_path):
    pq.write_table(pa.table({"text": ["a"]}), tmp_path / "table")
    assert planned([tmp_path / "table", save("lines", ["b"]), save("plain", "c")]).texts() == ["a", "b", "c"]


def test_a_relative_source_is_pinned_and_its_samples_do_not_say_where(planned, save, tmp_path, monkeypatch):
    save("here/a.jsonl", make_texts(20))
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    monkeypatch.chdir(tmp_path / "here")
    here = planned("a.jsonl", shuffle=True)
    monkeypatch.chdir(tmp_path)
    assert here.documents() == planned("there/a.jsonl", shuffle=True).documents()


@pytest.mark.parametrize(
    ("content", "data", "tokens", "expected"),
    [
        ("", {}, {}, "is empty"),
        ("\n\n", {}, {}, "is empty"),
        ([""], {}, {}, "yields no sequence (dropped: 1 empty)"),
        (["a"], {}, {"mode": "chunk", "min_length": 5}, "Lower tokens.min_length"),
        (["a"], {"validation_tokens": 5000}, {}, "data.validation_tokens leaves no training sequence"),
        (["a"], {"config": "en"}, {}, "data.config is for Hub datasets"),
        (["a"], {"split": "test"}, {}, "data.split is for"),
        (["a"], {"delimiter": ";"}, {}, "data.delimiter does not apply"),
        (["a"], {"delimiter": ";;"}, {}, "is not a delimiter"),
        (["a"], {"encoding": "klingon"}, {}, "is not a text encoding"),
        (["a"], {"where": {"a": {"b": 1}}}, {}, "meta.name"),
        (["a"], {"bytes": {"chunk": 8}}, {}, "data.kind=bytes"),
        (["a"], {"kind": "bytes", "keep": "a"}, {}, "data.keep does not apply"),
        (["a"], {"positions": "assistant"}, {}, "is for chats"),
        (["a"], {}, {"chat": {"system": "Hi"}}, "tokens.chat.user"),
        (["a"], {}, {"chat": {"assistant": "text"}}, "tokens.chat.user"),
        (["a"], {}, {"chat": {"user": "text"}}, "has no chat template"),
        (["a"], {}, {"overflow": "drop"}, "tokens.overflow does not apply"),
        (["a"], {}, {"min_length": 2}, "tokens.min_length does not apply"),
        (["a"], {}, {"mode": "chunk", "separator": 5}, "tokens.separator does not apply"),
        (["a"], {}, {"separator": 258}, "outside the vocabulary"),
        (["a"], {}, {"length": 1}, "leaves no room"),
        (["a"], {}, {"mode": "chunk", "length": 4, "min_length": 5}, "above tokens.length"),
    ],
)
def test_refusals(refusal, save, content, data, tokens, expected):
    assert expected in refusal(save("a.jsonl", content), tokens, **data)


def test_missing_sources_and_tokenizers(refusal, save, tmp_path):
    source = save("notes.jsonl", ["a"])
    assert "Did you mean 'notes.jsonl'?" in refusal(tmp_path / "note.jsonl")
    assert "matches no file" in refusal(tmp_path / "*.csv")
    assert "twice" in refusal([source, source])
    save("pictures/a.png", "a")
    assert "holds no data file" in refusal(tmp_path / "pictures")
    assert "tokens.tokenizer" in refusal(source, {"tokenizer": str(tmp_path / "pictures")})
    assert "is not a folder" in refusal(source, {"tokenizer": str(tmp_path / "nowhere")})
    save("bare/config.json", '{"model_type": "gpt2"}')
    assert "tokens.tokenizer" in refusal(source, {"tokenizer": str(tmp_path / "bare")})


def test_the_model_bounds_the_tokens(planned, refusal, save, byte_tokenizer):
    source = save("a.jsonl", ["a"])
    assert planned(source, model=model_plan("m")).plan.tokens.length == 128
    assert planned(source, model=model_plan("m", context=4096)).plan.tokens.length == 1024
    assert "above the context of m (128)" in refusal(source, {"length": 129}, model=model_plan("m"))
    assert "takes only 200" in refusal(source, model=model_plan("m", vocab_size=200))
    assert planned(source, model=model_plan("m", vocab_size=257)).texts() == ["a"]
    message = refusal(save("b.jsonl", ["a", "</s>"]), model=model_plan("m", vocab_size=257))
    assert "b.jsonl, row 1: token 257" in message


def test_the_tokenizer_is_the_models_unless_a_loader_brings_none(save, byte_tokenizer):
    settings = {
        "output": "x",
        "data": {"source": save("a.jsonl", ["a"])},
        "capture": {"hooks": "resid_pre.0"},
    }
    job = parse_job(settings | {"model": {"name": byte_tokenizer}})
    assert plan_data(job, model_plan(byte_tokenizer)).tokens.tokenizer == byte_tokenizer
    with pytest.raises(DistcapError, match=r"tokens\.tokenizer is missing"):
        plan_data(parse_job(settings | {"model": {"loader": "a:b"}}), model_plan("a:b"))


def test_a_changed_vocabulary_is_refused(save, tmp_path):
    from transformers import AutoTokenizer

    folder = save_byte_tokenizer(tmp_path / "tokenizer")
    job = parse_job(
        {"output": "x", "data": {"source": save("a.jsonl", ["a"])}, "tokens": {"tokenizer": folder}}
    )
    plan = plan_data(job, None)
    changed = AutoTokenizer.from_pretrained(folder)
    changed.add_tokens(["new"])
    changed.save_pretrained(folder)
    with pytest.raises(DistcapError, match=r"vocabulary of .* changed"):
        Lanes(job, plan)


@pytest.mark.parametrize(("now", "how"), [(["b"], "modified"), (["a", "b"], "bytes then"), (None, "gone")])
def test_a_file_that_changed_since_the_plan_is_refused(planned, save, now, how):
    source = save("a.jsonl", ["a"])
    job = planned(source)
    os.utime(source, (0, 0))
    assert job.texts() == ["a"]
    save("a.jsonl", now) if now else os.remove(source)
    with pytest.raises(DistcapError, match=f"a.jsonl changed since the job was planned .*{how}"):
        job.samples()


def test_a_small_jobs_volumes_are_exact(planned, save):
    job = planned(
        save("a.jsonl", ["abc", "de", "f"]), {"mode": "truncate"}, positions="last", validation_tokens=1
    )
    volumes = {split: (v.sequences, v.tokens, v.rows, v.exact) for split, v in job.plan.volumes.items()}
    assert volumes == {"train": (2, 3, 2, True), "validation": (1, 3, 1, True)}


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """Documents whose lengths have a long tail, in three formats."""
    rng, folder = random.Random(0), tmp_path_factory.mktemp("varied")
    texts = [" ".join(rng.choices(WORDS, k=1 + int(rng.lognormvariate(2, 0.9)))) for _ in range(6000)]
    lines = "".join(json.dumps({"text": text, "even": i % 2}) + "\n" for i, text in enumerate(texts)).encode()
    (folder / "a.jsonl").write_bytes(lines)
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(lines))
    pq.write_table(pa.table({"text": texts}), folder / "a.parquet", row_group_size=500)
    return folder


@pytest.mark.parametrize(
    ("name", "mode", "data"),
    [
        ("a.jsonl", "pack", {"where": {"even": 0}}),
        ("a.jsonl", "truncate", {"max_docs": 3000, "shuffle": True}),
        ("a.jsonl.gz", "chunk", {}),
        ("a.parquet", "pack", {"validation_tokens": 50_000}),
    ],
)
def test_volumes_from_a_sample_are_within_five_percent(planned, varied, monkeypatch, name, mode, data):
    monkeypatch.setattr(estimate, "_READ_WHOLE_LOCALLY", 0)
    monkeypatch.setattr(estimate, "_SMALLEST_SAMPLE", 600_000)
    for module in (estimate, planner):
        monkeypatch.setattr(module, "TOKENISED_BYTES", 20_000)
    job = planned(varied / name, {"mode": mode, "length": 64}, positions="content", **data)
    for split, volume in job.plan.volumes.items():
        real = measure(job.samples(split), RowSelection("content"))
        assert not volume.exact
        for amount in ("sequences", "tokens", "rows", "json_bytes"):
            assert getattr(volume, amount) == pytest.approx(getattr(real, amount), rel=0.05)


def test_the_plan_of_1024_files_and_lanes_is_small(planned, save, tmp_path):
    for index in range(1024):
        save(f"c4/c4-train.{index:05}-of-01024.json", ["a"])
    job = planned(tmp_path / "c4", lanes=1024, max_docs=1024, shuffle=True)
    assert len(job.plan.lanes) == 1024
    assert len(job.plan.to_bytes()) < 250_000


@pytest.mark.parametrize(
    ("family", "expected"), [("GPT-2", [[BOS, *b"a", BOS, *b"b"]]), ("BERT", FRAMED), ("T5 encoder", FRAMED)]
)
def test_a_model_that_is_not_causal_gets_each_document_alone_and_framed(
    planned, save, tmp_path, framing_tokenizer, caplog, family, expected
):
    from distcap.model.planning import pin_model
    from tests.support.models import job_for, save_family

    save_family(family, tmp_path / "model", vocab_size=258)
    model = pin_model(job_for(str(tmp_path / "model"), ["resid_post.0"]))
    source, keys = save("a.jsonl", ["a", "b"]), {"tokenizer": framing_tokenizer}
    assert planned(source, keys, model=model).tokens() == expected
    assert "not causal" not in caplog.text
    planned(source, keys | {"mode": "pack"}, model=model)
    assert ("not causal" in caplog.text) == (expected == FRAMED)
