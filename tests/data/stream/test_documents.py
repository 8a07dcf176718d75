"""Columns: filters, kept labels, tables and token ids."""

import datetime
import json

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from distcap.job.schema import Job
from tests.data.conftest import BOS

WHOLE = {"mode": "truncate"}


def kept(job):
    return [sample.json["docs"][0]["columns"] for sample in job.samples()]


def test_empty_null_and_filtered_documents_are_counted_by_reason(planned, save):
    rows = [("a", 1), ("", 1), (None, 1), (" \n", 1), ("b", 2), ("c", "1"), ("d", 3)]
    job = planned(
        save("a.jsonl", [{"text": text, "label": label} for text, label in rows]), where={"label": [1, 3]}
    )
    assert job.texts() == ["a", "c", "d"]
    assert [row for _, _, row in job.documents()] == [0, 5, 6]
    assert job.counts()[0].dropped == {"empty": 2, "null": 1, "filtered": 1}


@pytest.mark.parametrize(
    ("where", "expected"), [("{lang: no}", "a"), ("{id: 007}", "b"), ("{ok: true}", "a")]
)
def test_where_compares_as_text(planned, save, where, expected):
    source = save("a.csv", "text,lang,id,ok\na,no,7,TRUE\nb,false,007,False\n")
    job = Job.from_file(
        save("job.yaml", f"output: x\ntokens: {{tokenizer: x}}\ndata: {{source: x, where: {where}}}")
    )
    assert planned(source, where=job.data.where).texts() == [expected]


def test_nested_columns_are_named_with_dots(planned, save):
    source = save("a.jsonl", [{"text": "a", "meta": {"set": "C"}}, {"text": "b", "meta": {"set": "Go"}}, "c"])
    assert kept(planned(source, WHOLE, where={"meta.set": "C"}, keep=["meta.set"])) == [{"meta.set": "C"}]
    assert planned(source, where={"meta.set": None}).texts() == ["c"]


def test_kept_values_are_plain_json(planned, tmp_path):
    columns = {
        "day": [datetime.date(2020, 1, 1)],
        "score": [float("nan")],
        "label": [3],
        "tags": [[1, 2]],
        "meta": [{"a": True}],
    }
    pq.write_table(pa.table({"text": ["a"], "image": [b"\xff"]} | columns), tmp_path / "a.parquet")
    found = kept(planned(tmp_path / "a.parquet", WHOLE, keep=list(columns)))
    expected = {"day": "2020-01-01", "score": None, "label": 3, "tags": [1, 2], "meta": {"a": True}}
    assert json.loads(json.dumps(found, allow_nan=False)) == [expected]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize("key", ["column", "keep", "where"])
def test_a_misspelt_column_is_refused(refusal, save, tmp_path, name, key):
    save("a.jsonl", [{"text": "a", "label": "b"}])
    save("a.csv", "text,label\na,b\n")
    pq.write_table(pa.table({"text": ["a"], "label": ["b"]}), tmp_path / "a.parquet")
    message = refusal(tmp_path / name, **{key: {"lable": 1} if key == "where" else "lable"})
    assert message.startswith(f"data.{key}: ")
    assert "Did you mean 'label'?" in message


def test_a_filter_that_nothing_passes_shows_the_values(refusal, save):
    assert "'Python'" in refusal(save("a.jsonl", [{"text": "a", "lang": "Python"}]), where={"lang": "python"})


def test_later_files_may_have_more_columns_but_not_fewer(planned, refusal, save):
    first = save("1.csv", "text\na\n")
    assert planned([first, save("2.csv", "extra,text\n1,b\n"), save("3.csv", "")]).texts() == ["a", "b"]
    assert "4.csv has no column 'text'" in refusal([first, save("4.csv", "id,body\n1,b\n")])


def test_save_to_disk_folders_and_arrow_files(planned, refusal, tmp_path):
    import datasets

    train, test = (datasets.Dataset.from_dict({"text": texts}) for texts in (["a", "007", "c"], ["d"]))
    train.save_to_disk(tmp_path / "one", num_shards=2)
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "both")
    pa.feather.write_feather(train.data.table, tmp_path / "a.arrow")
    for source in ("one", "both", "a.arrow"):
        assert planned(tmp_path / source).texts() == ["a", "007", "c"]
    assert planned(tmp_path / "both", split="test").texts() == ["d"]
    assert "It has train, test" in refusal(tmp_path / "both", split="validation")


def test_token_ids_in_every_form(planned, save, tmp_path):
    rows = [[5, 17, 9], [3, 1, 4]]
    pq.write_table(pa.table({"input_ids": [*rows, None], "mask": [[1]] * 3}), tmp_path / "a.parquet")
    np.save(tmp_path / "a.npy", np.array(rows, np.uint16))
    for source in (
        save("a.jsonl", [{"input_ids": row} for row in rows]),
        tmp_path / "a.parquet",
        tmp_path / "a.npy",
    ):
        assert planned(source, WHOLE).tokens() == rows
    for source in (save("a.txt", "5 17 9\n\n3  1 4\n"), save("a.csv", 'n,ids\n1,"[5, 17, 9]"\n2,3 1 4\n')):
        assert planned(source, kind="ids").tokens() == [[BOS, *rows[0], BOS, *rows[1]]]


@pytest.mark.parametrize("rows", [[[5, 17, 9]], [[7] * 30_000, [8]]])
def test_a_jsonl_line_that_is_a_list_is_one_document(planned, save, rows):
    source = save("a.jsonl", "\n".join(map(json.dumps, rows)))
    assert list(planned(source).documents().values()) == rows


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("5 258", "id 258 is outside"),
        ("-1", "id -1 is outside"),
        ("5 x", "not a list"),
        ("1.5", "not a list"),
    ],
)
def test_a_bad_id_names_its_row(refusal, save, line, cause):
    message = refusal(save("a.txt", f"1 2\n{line}\n"), kind="ids")
    assert "a.txt, line 2" in message
    assert cause in message
