"""A lane gives each document of its pieces once, shuffled by the seed."""

import collections
import gzip
import itertools
import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distcap.data.stream.tokens.tokenizer import Tokenizer
from distcap.hashing import hashes, permutation
from tests.support.jobs import make_texts

WHOLE = {"mode": "truncate"}


def test_hashes_are_splitmix64():
    import xxhash

    state, expected = xxhash.xxh3_64_intdigest(b"42 0 7"), []
    for _ in range(5):
        state = mixed = (state + 0x9E3779B97F4A7C15) % 2**64
        mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % 2**64
        expected.append(mixed ^ mixed >> 31)
    assert hashes(3, 42, 0, 7, start=2).tolist() == expected[2:]
    assert permutation(5, 42, 0, 7) == sorted(range(5), key=expected.__getitem__)


def test_a_small_source_is_shuffled_whole_by_the_seed(planned, save):
    texts = make_texts(400, longest=3)
    source = save("a.jsonl", texts)
    first, again, other = (planned(source, WHOLE, shuffle=True, seed=seed).texts() for seed in (1, 1, 2))
    assert first == again != other
    assert sorted(first) == sorted(texts)
    assert abs(np.corrcoef(range(400), [texts.index(text) for text in first])[0, 1]) < 0.15


def write(path, texts):
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    table = pa.table({"text": texts})
    if path.suffix == ".parquet":
        return pq.write_table(table, path, row_group_size=17)
    if path.suffix == ".arrow":
        with pa.ipc.new_stream(path, table.schema) as writer:
            return writer.write_table(table, max_chunksize=17)
    contents = {
        ".jsonl": lines,
        ".gz": gzip.compress(lines),
        ".json": json.dumps([{"text": text} for text in texts], indent=1).encode(),
        ".txt": "\r\n".join(texts).encode("utf-16" if "wide" in path.name else "utf-8"),
        ".csv": "".join(f'{i},"{text}"\n' for i, text in enumerate(["text", *texts])).encode(),
    }
    return path.write_bytes(contents[path.suffix])


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "name", ["a.jsonl", "a.jsonl.gz", "a.json", "a.txt", "wide.txt", "a.csv", "a.parquet", "a.arrow"]
)
def test_every_format_gives_each_document_once_and_resumes(planned, tmp_path, small_scale, name, shuffle):
    texts = make_texts(150, longest=20)
    write(tmp_path / name, texts)
    job = planned(tmp_path / name, {"length": 200}, shuffle=shuffle)
    assert (job.texts() == texts) != shuffle
    assert sorted(job.texts()) == sorted(texts)
    assert (len(job.plan.lanes) > 1) == (name in ("a.jsonl", "a.txt", "a.parquet"))
    job.assert_resumes(places=5)


@pytest.mark.parametrize("files", [1, 3, 19])
def test_files_of_unequal_size_give_each_document_once(planned, save, tmp_path, small_scale, files):
    texts = [make_texts(200 // (1 + index), seed=index, longest=9) for index in range(files)]
    for index, part in enumerate(texts):
        save(f"source/{index}.jsonl", part)
    job = planned(tmp_path / "source", shuffle=True)
    assert sorted(job.texts()) == sorted(itertools.chain(*texts))
    job.assert_resumes(places=2)


@given(st.lists(st.text("abé ", max_size=30), min_size=1, max_size=12), st.integers(2, 9), st.booleans())
def test_a_split_file_gives_each_line_once_and_says_where(planned, save, lines, lanes, ends_in_a_break):
    content = ("\n".join(["first", *lines]) + "\n" * ends_in_a_break).encode()
    job = planned(save("a.txt", content), WHOLE, lanes=lanes)
    assert job.texts() == [line for line in ["first", *lines] if line.strip()]
    for (_, byte, row), tokens in job.documents().items():
        assert content[byte:].split(b"\n")[row] == bytes(tokens)


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz"])
def test_a_tenth_of_ten_labelled_files_has_all_ten(planned, save, tmp_path, request, large, suffix):
    if large:
        request.getfixturevalue("small_scale")
    for label in range(10):
        lines = "".join(
            json.dumps({"text": text, "label": label}) + "\n" for text in make_texts(200, label, 9)
        )
        save(f"source/{label}{suffix}", gzip.compress(lines.encode()) if "gz" in suffix else lines)
    job = planned(tmp_path / "source", WHOLE, shuffle=True, max_docs=200, keep=["label"])
    labels = collections.Counter(sample.json["docs"][0]["columns"]["label"] for sample in job.samples())
    assert labels.total() == 200
    assert len(labels) == 10
    assert max(labels.values()) < 45


def test_a_budget_is_met_when_a_filter_empties_most_files(planned, save, tmp_path, small_scale):
    for label in range(8):
        lines = "".join(json.dumps({"text": text, "label": label}) + "\n" for text in make_texts(200, label))
        save(f"source/{label}.jsonl.gz", gzip.compress(lines.encode()))
    assert (
        len(planned(tmp_path / "source", WHOLE, shuffle=True, max_docs=150, where={"label": 3}).samples())
        == 150
    )


def test_more_lanes_than_pieces_warns(planned, save, caplog):
    job = planned(save("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 50)), lanes=4)
    assert len(job.plan.lanes) == 1
    assert "only 1 piece" in caplog.text


def test_a_small_budget_and_a_resume_tokenise_little(planned, save, monkeypatch):
    source = save("a.jsonl", make_texts(3000))
    whole, small = planned(source, shuffle=True), planned(source, shuffle=True, max_tokens=1000)
    cursor = whole.samples()[-3].cursor
    sizes, encode = [], Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda self, texts: sizes.extend(map(len, texts)) or encode(self, texts)
    )
    small.samples()
    assert len(whole.lane(cursor=cursor)[0]) == 2
    assert sum(sizes) < os.path.getsize(source) / 20
    assert len(json.dumps(cursor)) < 200


def test_the_demo_is_real_text(planned):
    job = planned("demo", {"mode": "chunk"}, keep=["title"], where={"title": ["assert", "textwrap.dedent"]})
    statement, docstring = job.texts()
    assert "assert" in statement
    assert "whitespace" in docstring
