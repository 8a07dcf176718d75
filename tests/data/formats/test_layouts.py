"""FASTA, workbooks, JSON that is one object, and flat files of token ids."""

import datetime
import gzip
import json
import random

import numpy as np
import openpyxl
import pandas as pd
import pytest

from tests.data.conftest import Planned

WHOLE = {"mode": "truncate"}
TEXTS = ["Café, s'il vous plaît", "NA", "007", 'two\nlines, "quoted"']


def kept(job):
    return [sample.json["docs"][0]["columns"] for sample in job.samples()]


@pytest.mark.parametrize("name", ["a.fasta", "a.FA.gz", "proteins"])
def test_a_fasta_record_is_a_document(planned, save, name):
    content = b"\xef\xbb\xbf;old\r\n>sp|P1|A_B A  kinase\r\nMKV\r\nLAa \r\n\r\n>empty\r\n>two\r\nGG*"
    source = save(name, gzip.compress(content) if name.endswith("gz") else content)
    job = planned(source, WHOLE, keep=["id", "description"])
    assert job.texts() == ["MKVLAa", "GG*"]
    assert kept(job) == [{"id": "sp|P1|A_B", "description": "A  kinase"}, {"id": "two", "description": ""}]
    assert job.counts()[0].dropped == {"empty": 1}


def test_fasta_in_pieces_gives_each_record_once(planned, save, small_scale):
    draw = random.Random(0)
    proteins = ["".join(draw.choices("ACDEFGHIK", k=draw.choice([1, 20, 90, 2500]))) for _ in range(40)]
    lines = [[f">p{n}", *(p[at : at + 60] for at in range(0, len(p), 60))] for n, p in enumerate(proteins)]
    job = planned(
        save("a.fa", "".join("\n".join(record) + "\n" for record in lines)), {"mode": "chunk"}, lanes=5
    )
    assert len(job.plan.lanes) == 5
    assert job.texts() == proteins
    job.assert_resumes(places=4)


def test_a_new_format_is_stored_as_one_that_released_readers_know(planned, save):
    plan = planned(save("a.fa", ">a\nMKV")).plan
    (stored,) = json.loads(plan.to_bytes())["source"]["files"]
    assert (stored["format"], stored["read_as"], plan.source.files[0].format) == ("text", "fasta", "fasta")


def test_malformed_fasta_records(planned, refusal, save):
    source = save("a.fa", "MKV\n>long\n" + "ACGT\n" * 30 + ">short\nAC\n")
    assert "line 1: not a FASTA record" in refusal(source)
    job = planned(source, on_bad_row="skip", max_doc_bytes=100)
    assert (job.texts(), job.counts()[0].dropped) == (["AC"], {"malformed": 2})


@pytest.fixture
def workbook(tmp_path):
    def write(name="a.xlsx", **sheets):
        book = openpyxl.Workbook()
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / name)
        return tmp_path / name

    return write


@pytest.mark.parametrize("name", ["a.xlsx", "export"])
def test_a_workbook_gives_the_sheet_that_has_the_column(planned, workbook, caplog, small_scale, name):
    rows = [[None, text, number, datetime.date(2020, 1, 2)] for number, text in enumerate(TEXTS * 10)]
    table = [["Reviews"], [], [None, "Text", "label", "day"], *rows[:2], [], *rows[2:], [None, 12, None]]
    job = planned(workbook(name, About=[["By me"]], Reviews=table), WHOLE, keep=["label", "day"])
    assert job.texts() == [*TEXTS * 10, "12"]
    assert kept(job)[:-1] == [{"label": n, "day": "2020-01-02"} for n in range(40)]
    assert kept(job)[-1] == {"label": None, "day": None}
    assert "only the sheet 'Reviews' is read. To read 'About'" in caplog.text
    job.assert_resumes(places=3)


@pytest.mark.parametrize(("cell", "cause"), [("=A2", "result was not saved"), ("#N/A", "the error #N/A")])
def test_a_cell_without_a_value_is_malformed(planned, refusal, workbook, cell, cause):
    source = workbook(Sheet1=[["text"], ["a"], [cell], ["b"]])
    assert "line 3" in (message := refusal(source))
    assert cause in message
    assert planned(source, on_bad_row="skip").texts() == ["a", "b"]


@pytest.mark.parametrize("index", [None, list("wxyz")])
@pytest.mark.parametrize("orient", [None, "index", "split", "table", "records"])
def test_each_of_pandas_json_layouts(planned, save, orient, index):
    frame = pd.DataFrame({"é": [3, 1, 4, 1], "text": TEXTS}, index)
    job = planned(save("a.json", frame.to_json(orient=orient, force_ascii=False)), WHOLE, keep="é")
    assert job.texts() == TEXTS
    assert kept(job) == [{"é": label} for label in (3, 1, 4, 1)]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("layout", ["wrapped", "table"])
def test_one_large_object_resumes(planned, save, small_scale, layout, indent):
    texts = [f"document {number}" for number in range(200)]
    wrapped = {"info": {"tags": ["]"]}, "data": [{"body": text} for text in texts], "count": 200}
    content = wrapped if layout == "wrapped" else {"body": dict(enumerate(texts))}
    job = planned(save("a.json", json.dumps(content, indent=indent)), WHOLE)
    assert job.texts() == texts
    job.assert_resumes(places=5)


def test_only_a_wrapped_array_may_exceed_the_limit_of_a_document(planned, refusal, save):
    texts = ["words"] * 50
    assert planned(save("a.json", json.dumps({"data": texts})), max_doc_bytes=99).texts() == texts
    table = save("b.json", json.dumps({"text": dict(enumerate(texts))}))
    assert "lines=True" in refusal(table, max_doc_bytes=99, on_bad_row="skip")


def test_an_object_that_is_a_record_stays_one(planned, save):
    assert planned(save("a.json", '{"data": [{"text": "inner"}], "text": "outer"}')).texts() == ["outer"]
    assert planned(save("b.json", '{"body": "a", "rows": [{"text": "b"}]}'), column="body").texts() == ["a"]
    assert planned(save("c.json", '{"meta": {"text": "a"}}'), column="meta.text").texts() == ["a"]
    assert planned(save("d.json", '{"data": [97, 98]}')).texts() == ["ab"]


def test_records_after_the_array_are_not_dropped(refusal, save):
    assert "more records" in refusal(save("a.json", '{"data": ["a"]} {"data": ["b"]}'))
    assert "more records" in refusal(save("b.json", '{"data": ["a"], "rows": ["b"]}'))


def test_a_plan_without_a_layout_is_read_as_it_was_made(planned, save):
    source = save("a.json", '{"data": ["a"]}')
    job = planned([source, save("b.txt", "b")], on_bad_row="skip")
    assert job.texts() == ["a", "b"]
    released = json.loads(job.plan.to_bytes())
    del released["source"]["files"][0]["layout"]
    assert Planned(job.job, type(job.plan).model_validate(released)).texts() == ["b"]


IDS = np.random.default_rng(0).integers(0, 256, 5003)


@pytest.mark.parametrize("saved", ["uint16", "uint32", "llm.c", "npy"])
def test_a_flat_file_gives_consecutive_runs(planned, save, tmp_path, small_scale, saved):
    np.save(tmp_path / "a.npy", IDS)
    header = np.array([20240520, 1, len(IDS), *[0] * 253], "<i4").tobytes() if saved == "llm.c" else b""
    format_ = {"llm.c": "uint16", "npy": "auto"}.get(saved, saved)
    source = tmp_path / "a.npy" if saved == "npy" else save("a.bin", header + IDS.astype(format_).tobytes())
    job = planned(source, {"length": 100}, format=format_, shuffle=True, lanes=2)
    runs = [IDS[start : start + 100].tolist() for start in range(0, len(IDS), 100)]
    assert job.tokens() != runs
    assert sorted(job.tokens()) == sorted(runs)
    job.assert_resumes(places=3)


def test_runs_leave_room_for_special_tokens(planned, save, framing_tokenizer):
    source = save("a.bin", np.arange(10, 15, dtype="<u2").tobytes())
    job = planned(source, {"length": 5, "tokenizer": framing_tokenizer}, format="uint16")
    assert job.tokens() == [[256, 10, 11, 12, 257], [256, 13, 14, 257]]


def test_flat_refusals(refusal, save, tmp_path):
    wide = save("a.bin", IDS.astype("<u4").tobytes())
    np.save(tmp_path / "a.npy", np.ones(5))
    assert "holds uint32 ids" in refusal(wide, format="uint16")
    assert "no documents to pack" in refusal(wide, {"mode": "pack"}, format="uint32")
    assert "outside the vocabulary" in refusal(
        save("b.bin", IDS.astype("<u2")[1:].tobytes()), format="uint32"
    )
    assert "not a whole file of uint16" in refusal(save("c.bin", b"abc"), format="uint16")
    assert "LFS pointer" in refusal(save("e.bin", "version https://git-lfs.example/1"), format="uint16")
    assert "compressed" in refusal(save("d.bin", gzip.compress(b"ab")), format="uint16")
    assert "data.kind=arrays" in refusal(tmp_path / "a.npy")
