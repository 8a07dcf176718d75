"""Files as people save them give the documents of a clean file, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from distcap.data.formats.reader import ReadOptions
from distcap.data.formats.registry import open_piece
from distcap.data.sources.opening import SourceFiles

TEXTS = ["Café, s’il vous plaît", "NA", "null", "007", "2020-01-01", 'He said "no"; twice', "1.50"]  # noqa: RUF001
WHOLE = {"mode": "truncate"}
ANY_TEXT = st.text(min_size=1).filter(lambda text: text.strip() and "s>" not in text)


def as_csv(rows, delimiter=",", **options):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return buffer.getvalue()


ROWS = [["id", "text"], *enumerate(TEXTS)]
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
CLEAN = {
    "a.jsonl": "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS),
    "a.json": json.dumps(RECORDS, ensure_ascii=False, indent=2),
    "a.csv": as_csv(ROWS),
    "a.tsv": as_csv(ROWS, "\t"),
    "a.txt": "\n".join(TEXTS) + "\n",
}
ENCODINGS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "blank rows": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no last break": lambda text: text.rstrip().encode(),
    "ctrl-z": lambda text: text.encode() + b"\x1a",
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip padded with zeros": lambda text: gzip.compress(text.encode()) + bytes(512),
    "two gzip members": lambda text: gzip.compress(text.encode()[:30]) + gzip.compress(text.encode()[30:]),
    "two zstd frames": lambda text: (
        zstandard.compress(text.encode()[:30]) + zstandard.compress(text.encode()[30:])
    ),
    "zstd padded with zeros": lambda text: zstandard.compress(text.encode()) + bytes(40_000),
    "two bzip2 streams": lambda text: bz2.compress(text.encode()[:30], 1) + bz2.compress(text.encode()[30:]),
    "xz padded between streams": lambda text: (
        lzma.compress(text.encode()[:30], preset=0) + bytes(8) + lzma.compress(text.encode()[30:], preset=0)
    ),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("name", CLEAN)
def test_each_encoding_gives_the_clean_tokens(planned, save, name, encoding):
    source = save(name, ENCODINGS[encoding](CLEAN[name]))
    assert planned(source).texts() == TEXTS
    assert (
        planned(source, shuffle=True).tokens() == planned(save("clean.jsonl", TEXTS), shuffle=True).tokens()
    )


@pytest.mark.parametrize(
    "content",
    [
        as_csv(ROWS, ";"),
        as_csv(ROWS, "\t"),
        as_csv(ROWS, "|"),
        as_csv(ROWS, quoting=csv.QUOTE_ALL),
        "sep=;\n" + as_csv(ROWS, ";"),
        "My export, by me\nMade on Monday\n\n" + as_csv(ROWS),
        "My export;\n;\n" + as_csv(ROWS, ";"),
        as_csv([["ID", " Text "], *ROWS[1:]]),
        as_csv(ROWS, quoting=csv.QUOTE_ALL).replace('","', '", "'),
        as_csv(ROWS).replace("id,", "id, ").replace("1,NA", "1, NA"),
        as_csv([["", "text"], *ROWS[1:]]),
        as_csv([[*row, "", ""] for row in ROWS]),
        as_csv([*ROWS[:3], ["", ""], ROWS[0], *ROWS[3:]]),
        as_csv([["id", "review"], *ROWS[1:]]),
        "Reviews\n" + as_csv([["id", "review"], *ROWS[1:]], ";"),
        as_csv([[row[1]] for row in ROWS]),
        "text\n" + "\n".join(TEXTS),
    ],
)
def test_csv_layouts(planned, save, content):
    assert planned(save("a.csv", content)).texts() == TEXTS


@pytest.mark.parametrize("name", ["Données d'été/NOTES [v2].CSV", "a b.Csv.GZ"])
def test_paths_as_people_name_them(planned, save, name):
    content = CLEAN["a.csv"].encode()
    job = planned(save(name, gzip.compress(content) if name.endswith("GZ") else content))
    assert job.texts() == TEXTS
    assert job.samples()[0].json["docs"][0]["file"] == name.rpartition("/")[2]


def test_a_value_is_not_taken_for_the_header_and_a_title_is_announced(planned, refusal, save, caplog):
    assert "'review', 'medium'" in refusal(save("a.csv", "review,medium\ngood,video\nbad,text\nfine,audio\n"))
    assert planned(save("b.csv", "Title\nid,text\n1,a\n")).texts() == ["a"]
    assert caplog.text.count("b.csv: line 2 is taken as the header") == 1


def test_a_name_that_is_not_text_is_refused(refusal, save, tmp_path):
    save("d/caf\udce9.txt", "a")
    assert "Rename it" in refusal(tmp_path / "d")


def test_a_header_matches_in_any_case_and_spacing(planned, save):
    source = save("a.csv", "Review Text,Star Rating\ngood,05\nbad,1\n")
    (sample,) = planned(
        source, WHOLE, column="review_text", keep=["star rating"], where={"Star-Rating": "05"}
    ).samples()
    assert sample.json["docs"][0]["columns"] == {"star rating": "05"}


@given(
    st.lists(ANY_TEXT.filter(lambda text: not set(text) & set("\r\0\ufeff\x1a")), min_size=1),
    st.sampled_from(",;\t"),
)
def test_csv_cells_survive(planned, save, small_scale, texts, delimiter):
    job = planned(save("a.csv", as_csv([["id", "text"], *enumerate(texts)], delimiter)))
    assert job.texts() == texts
    job.assert_resumes(places=2)


@given(
    st.lists(ANY_TEXT, min_size=1), st.sampled_from(["lines", "array", "indented", "objects"]), st.booleans()
)
def test_json_values_survive(planned, save, small_scale, texts, layout, escaped):
    records = [{"nested": [{"]": "\\"}, "},"], "text": text} for text in texts]
    indent = None if layout in ("lines", "array") else 2
    values = [records] if layout in ("array", "indented") else records
    content = "\n".join(json.dumps(value, ensure_ascii=escaped, indent=indent) for value in values)
    job = planned(save("a.json", content))
    assert job.texts() == texts
    job.assert_resumes(places=2)


def test_json_values_stay_as_typed(planned, save):
    source = save(
        "a.jsonl", '{"text": "123"}\n{"text": 1.50}\n{"text": 7, "extra": 1}\n{"text": "2020-01-01"}\n'
    )
    assert planned(source).texts() == ["123", "1.50", "7", "2020-01-01"]
    assert planned(save("b.json", '["one", "two"]')).texts() == ["one", "two"]


def test_quoted_line_breaks_and_very_long_cells(planned, save):
    texts = ["two\n\nparagraphs", "long " * 60_000]
    content = as_csv([["id", "text"], *enumerate(texts)]).replace("\n", "\r\n")
    assert planned(save("a.csv", content)).texts() == texts


def test_a_tsv_that_quotes_nothing(planned, save):
    texts = ['"Hello," she said', '"never closed', "plain", 'five feet 2"']
    content = "id\ttext\n" + "".join(f"{index}\t{text}\n" for index, text in enumerate(texts))
    job = planned(save("a.tsv", content), WHOLE)
    assert job.texts() == texts


def test_a_document_a_file(planned, save, tmp_path):
    for name, content in {
        "a.py": "x = 1\r\n\r\ny = 2\r\n",
        "tests/test_b.c": "int b;",
        "c.py": "",
        ".git/d": "d",
    }.items():
        save(f"code/{name}", content)
    save("code/logo.png", b"\x89PNG" + bytes(40))
    job = planned(tmp_path / "code", text_unit="file", on_bad_row="skip")
    assert job.texts() == ["x = 1\n\ny = 2\n", "int b;"]
    assert [file for file, _, _ in job.documents()] == ["a.py", "tests/test_b.c"]
    assert job.counts()[0].dropped == {"empty": 1, "malformed": 1}


def test_windows_1252_is_read_when_its_first_accent_comes_late(planned, save, small_scale):
    texts = ["plain words"] * 40 + ["25°C in São João"]
    assert planned(save("a.txt", "\n".join(texts).encode("cp1252"))).texts() == texts


def test_one_bad_byte_does_not_change_how_the_other_lines_are_read(planned, save):
    texts = ["plain words"] * 40 + ["café", "naïve"]
    job = planned(save("a.txt", "\n".join(texts).encode() + b"\ncaf\xc3\n"), on_bad_row="skip")
    assert job.texts() == texts
    assert job.counts()[0].dropped == {"malformed": 1}


@pytest.mark.parametrize("given", [None, "utf-16", "utf-16-le"])
@pytest.mark.parametrize("saved", ["utf-16-le", "utf-16-be"])
def test_a_released_position_counts_the_byte_order_mark_as_utf8(planned, save, saved, given):
    job = planned(save("a.txt", "\ufeffone\ntwo\n".encode(saved)), encoding=given)
    files, (piece,) = SourceFiles(job.job, job.plan.source), job.plan.lanes[0].pieces
    after_one = (1, len("\ufeffone\n".encode()), 1)
    reader = open_piece(files, piece, ReadOptions(job.job.data, seed=0), after_one)
    assert [fields for fields, _ in reader.records()] == [{"text": "two"}]


def test_keys_settle_what_is_ambiguous(planned, refusal, save):
    russian = save("a.txt", "Привет, мир\n".encode("cp1251"))
    assert "data.encoding" in refusal(russian)
    assert planned(russian, encoding="cp1251").texts() == ["Привет, мир"]
    either = save("a.csv", "a,b;c\n1,2;3\n")
    assert "data.delimiter" in refusal(either)
    assert planned(either, delimiter=";", column="c").texts() == ["3"]
    two = save("b.csv", "question,answer\nwhy,because\n")
    assert "'question', 'answer'" in refusal(two)
    assert planned(two, column="answer").texts() == ["because"]
    assert "header" in refusal(save("c.csv", "This is the first document.\nAnd the second.\n"))


@pytest.mark.parametrize(
    ("name", "content", "line", "cause"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "cut\n{"text": "b"}\n', 3, "unterminated string"),
        ("a.jsonl", b'{"text": "a"\n{"text": "a"}\n{"text": "b"}\n', 1, "not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "c"}\n{"text": "b"}\n', 2, "no column 'text'"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ["c"]}\n{"text": "b"}\n', 2, "a list"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\\ud83d"}\n{"text": "b"}\n', 2, "surrogate"),
        ("a.jsonl", b'{"text": "a"}\n' + b"[" * 5000 + b'\n{"text": "b"}\n', 2, "nested too deeply"),
        (
            "a.jsonl",
            '{"text": "a", "by": "éé"}\n'.encode() + b'{"text": "\xe9"}\n{"text": "b"}',
            2,
            "not UTF-8",
        ),
        ("a.json", b'[\n{"text": "a"},\n{"text": oops},\n{"text": "b"}]', 3, "not valid JSON"),
        ("a.csv", b"id,text\n1,a\n2,c,d\n3,b\n", 3, "3 cells where the header has 2"),
        ("a.csv", b"id,text\n1,a\n2\n3,b\n", 3, "where the header has 2"),
        ("a.csv", b'id,text\n1,a\n2,"c\n3,b\n', 3, "not closed"),
    ],
)
def test_a_malformed_record_stops_the_job_or_is_counted(planned, refusal, save, name, content, line, cause):
    source = save(name, content)
    message = refusal(source)
    assert f"{name}, line {line}: " in message
    assert cause in message
    assert "data.on_bad_row=skip" in message
    job = planned(source, on_bad_row="skip")
    assert job.texts() == ["a", "b"]
    assert job.counts()[0].dropped == {"malformed": 1}


@pytest.mark.parametrize(
    ("name", "before", "filler", "after"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "', "x", '"}\n{"text": "b"}\n'),
        ("a.jsonl.gz", '{"text": "a"}\n{"text": "', "x", '"}\n{"text": "b"}\n'),
        ("a.json", '[{"text": "a"}, {"text": "', "x", '"}, {"text": "b"}]'),
        ("a.txt", "a\n", "x", "\nb\n"),
        ("a.csv", 'id,text\n1,a\n2,"', "x" * 999 + "\n", '"\n3,b\n'),
    ],
)
def test_a_huge_document_is_never_held_whole(planned, refusal, save, name, before, filler, after):
    content = (before + filler * (20_000_000 // len(filler)) + after).encode()
    source = save(name, gzip.compress(content, 1) if name.endswith("gz") else content)
    assert "data.max_doc_bytes" in refusal(source, max_doc_bytes="10kB")
    job = planned(source, max_doc_bytes="10kB", on_bad_row="skip")
    tracemalloc.start()
    texts, peak = job.texts(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert texts == ["a", "b"]
    assert peak < 8_000_000


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl.gz", gzip.compress(CLEAN["a.jsonl"].encode())[:-12], "ends too soon"),
        ("a.jsonl.zst", zstandard.compress(CLEAN["a.jsonl"].encode())[:-12], "ends too soon"),
        ("a.txt.xz", lzma.compress(b"a\n", preset=0)[:-12], "ends too soon"),
        ("a.txt.bz2", bz2.compress(b"a\n") + b"and more", "not a whole compressed file"),
        ("a.txt.gz", gzip.compress(b"a\n")[:-8] + bytes(8), "CRC"),
        ("a.txt", "a line\n".encode("utf-16") * 9 + b"\0\xd8a\0", "damaged UTF-16"),
        ("a.json", b'[{"text": "a"}, {"text": "b"}', "with no ]"),
        ("a.parquet", b"PAR1 and no more", "not a whole Parquet file"),
        ("a.arrow", b"not an arrow file at all", "not a whole Arrow file"),
        ("a.xlsx", b"PK\x03\x04 and so on", "not a whole Excel workbook"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_broken_file_is_refused_even_when_skipping(refusal, save, name, content, cause):
    assert cause in refusal(save(name, content), on_bad_row="skip")


@pytest.mark.parametrize(("body", "form"), [("one\ntwo", "text"), ("Title\nContent\nand more", "mail")])
def test_a_cell_of_several_lines_does_not_move_the_header(planned, save, body, form):
    source = save("a.csv", f'form,body\n{form},"{body}"\nmail,last\n')
    assert planned(source, keep="form").texts() == [body, "last"]


def test_compressed_json_without_an_extension_is_not_read_as_text(planned, save):
    assert planned(save("part-0.gz", gzip.compress(b'{"text": "a"}\n'))).texts() == ["a"]
    assert planned(save("part-1", '\ufeff{"text": "b"}\n')).texts() == ["b"]
    assert planned(save("part-2.gz", gzip.compress(b"c\n"))).texts() == ["c"]


def test_a_csv_with_doubled_carriage_returns(planned, save):
    source = save("a.csv", 'kind,body\r\r\nmail,a\r\r\ntext,"b\r\r\nc"\r\r\n')
    assert planned(source, keep="kind").texts() == ["a", "b\nc"]


def test_a_first_row_with_a_number_is_not_lost_as_the_header(planned, refusal, save):
    assert "not a header" in refusal(save("a.csv", "good film,1\nbad film,0\n"))
    for number in ("-1.3e-05", "+1", "2E3"):
        assert "not a header" in refusal(save("a.csv", f"good film,{number}\nbad film,0\n"))
    assert planned(save("b.csv", "title,2020\ngood film,1\n"), column="title").texts() == ["good film"]


def test_records_inside_an_object_are_not_taken_for_a_chat(refusal, save):
    assert "top-level array" in refusal(save("a.json", '{"posts": [{"text": "a"}]}'))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_a_few_bytes_of_utf16_without_a_mark(planned, save, encoding):
    assert planned(save("a.txt", "hi\n".encode(encoding))).texts() == ["hi"]
