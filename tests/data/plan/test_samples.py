"""What a budget draws from a source, and how much it reads for that."""

import collections
import gzip
import json
import re

import h5py
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distcap.data.plan import partition, validation
from distcap.data.sources.files import RangeFile
from distcap.data.stream import scan
from distcap.errors import FailureError
from tests.support.jobs import make_texts

WHOLE = {"mode": "truncate"}
LABELS, EACH, WIDEST = 14, 200, 96
CHI_SQUARED_LIMIT = 34.53  # One fair sample in a thousand is beyond it, with 13 degrees of freedom.


def write_sorted(path):
    """Rows in order of label, and longer as it rises, so that a sample of bytes is no sample of rows."""
    rows = [{"text": f"{n} " + "x" * 6 * (n // EACH), "label": n // EACH} for n in range(LABELS * EACH)]
    lines, table = "".join(json.dumps(row) + "\n" for row in rows).encode(), pa.Table.from_pylist(rows)
    if path.suffix == ".parquet":
        return pq.write_table(table, path, row_group_size=1000)
    if path.suffix == ".arrow":
        with pa.ipc.new_stream(path, table.schema) as writer:
            return writer.write_table(table)
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for cells in [("text", "label"), *(row.values() for row in rows)]:
            book.active.append(list(cells))
        return book.save(path)
    ids = [np.frombuffer(row["text"].encode(), np.uint8).astype(np.uint16) for row in rows]
    # Arrays have rows of one length, and a flat file has no documents but its sequences.
    padded = np.stack([np.pad(row, (0, WIDEST - len(row)), constant_values=ord(" ")) for row in ids])
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            return file.create_dataset("ids", data=padded)
    if path.suffix == ".npy":
        return np.save(path, padded)
    contents = {
        ".bin": padded.tobytes(),
        ".fasta": "".join(f">{n}\n{row['text'].replace(' ', 'x')}\n" for n, row in enumerate(rows)).encode(),
        ".tsv": "\n".join(["text\tlabel", *(f"{row['text']}\t{row['label']}" for row in rows)]).encode(),
        ".jsonl": lines,
        ".gz": gzip.compress(lines),
        ".json": json.dumps(rows).encode(),
        ".txt": "\n".join(row["text"] for row in rows).encode(),
        ".csv": "\n".join(["text,label", *(f"{row['text']},{row['label']}" for row in rows)]).encode(),
    }
    return path.write_bytes(contents[path.suffix])


def chi_squared(job):
    labels = collections.Counter(int(re.match(r"\d+", text)[0]) // EACH for text in job.texts())
    expected = labels.total() / LABELS
    return sum((labels[label] - expected) ** 2 / expected for label in range(LABELS))


@pytest.mark.parametrize(
    "ending",
    [
        "jsonl",
        "jsonl.gz",
        "json",
        "txt",
        "csv",
        "tsv",
        "parquet",
        "arrow",
        "xlsx",
        "fasta",
        "h5",
        "npy",
        "bin",
    ],
)
def test_a_budget_is_a_uniform_sample_of_a_sorted_source(planned, tmp_path, small_scale, ending):
    write_sorted(path := tmp_path / f"a.{ending}")
    tokens, data = (
        ({"length": WIDEST, "bos": False}, {"format": "uint16"}) if ending == "bin" else (WHOLE, {})
    )
    job = planned(path, tokens, shuffle=True, max_docs=280, **data)
    assert job.plan.shuffle == "records"
    assert len(job.samples()) == 280
    assert chi_squared(job) < CHI_SQUARED_LIMIT
    job.assert_resumes(places=1)


def test_a_small_source_of_more_rows_than_a_window_holds_is_sampled_uniformly(planned, tmp_path, monkeypatch):
    write_sorted(tmp_path / "a.csv")
    monkeypatch.setattr(partition, "_WHOLE_WINDOW", 200_000)
    assert chi_squared(planned(tmp_path / "a.csv", WHOLE, shuffle=True, max_docs=280)) < CHI_SQUARED_LIMIT


def test_a_small_source_under_a_budget_is_the_start_of_its_whole_shuffle(planned, save):
    source = save("a.jsonl", make_texts(200))
    assert (
        planned(source, shuffle=True, max_tokens=5000).tokens() == planned(source, shuffle=True).tokens()[:5]
    )


def test_arrays_are_sampled_with_their_values(planned, tmp_path, small_scale):
    np.save(tmp_path / "a.npy", np.arange(4000, dtype=np.float32).reshape(1000, 4))
    samples = planned(tmp_path / "a.npy", kind="arrays", shuffle=True, max_docs=50).samples()
    rows = [sample.json["docs"][0]["row"] for sample in samples]
    assert [sample.input[0] for sample in samples] == [4 * row for row in rows]
    assert (len(set(rows)), max(rows) > 800) == (50, True)


@pytest.fixture
def bytes_read(monkeypatch):
    counts, read = collections.Counter(), RangeFile.read

    def counting(self, start, end):
        raw = read(self, start, end)
        counts[self.name] += len(raw)
        return raw

    monkeypatch.setattr(RangeFile, "read", counting)
    return counts


def test_one_pass_serves_many_lanes_and_more_passes_change_nothing(
    planned, tmp_path, small_scale, bytes_read, monkeypatch
):
    write_sorted(tmp_path / "a.csv")
    job, again = (planned(tmp_path / "a.csv", shuffle=True, validation_tokens=2000) for _ in range(2))
    bytes_read.clear()
    tokens = job.tokens("validation"), job.tokens()
    assert bytes_read.total() == (tmp_path / "a.csv").stat().st_size
    monkeypatch.setattr(scan, "_PASS_BYTES", 300_000)
    assert (again.tokens("validation"), again.tokens()) == tokens


def test_a_pass_with_nowhere_to_keep_its_documents_says_so(planned, tmp_path, small_scale, monkeypatch):
    write_sorted(tmp_path / "a.csv")
    job = planned(tmp_path / "a.csv", shuffle=True, max_docs=10)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    with pytest.raises(FailureError, match="TMPDIR"):
        job.samples()


@pytest.fixture
def many_files(save, tmp_path, small_scale, monkeypatch):
    """As C4 is: too large to scan, and with a file for each lane."""
    monkeypatch.setattr(partition, "SCANNED_SOURCE", 0)
    monkeypatch.setattr(partition, "WINDOW", 32_000)
    monkeypatch.setattr(partition, "MAX_LANES", 192)
    monkeypatch.setattr("distcap.data.stream.tokens.tokenising._FIRST_BATCH", 100)
    for number in range(192):
        save(f"source/{number}.txt", "\n".join(f"{number} {row} {'x' * 200}" for row in range(100)))
    return tmp_path / "source"


def test_a_small_budget_reads_one_window_from_sixteen_files_and_says_so(
    planned, many_files, bytes_read, caplog
):
    job = planned(many_files, {"length": 64}, shuffle=True, max_tokens=4096, validation_tokens=2048)
    assert "sees the starts of 16 of the 192 pieces" in caplog.text
    bytes_read.clear()
    held_out, train = job.documents("validation"), job.documents()
    assert len({file for file, _, _ in train}) == len(bytes_read) == 16
    assert bytes_read.total() < 32_000
    assert not held_out.keys() & train.keys()
    job.assert_resumes(places=1)


def test_a_stored_plan_says_again_how_little_it_sees(run, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(partition, "SCANNED_SOURCE", 0)
    write_sorted(tmp_path / "a.csv")
    for launch, docs in enumerate([280, 280, 560], 1):
        run("out", {"source": str(tmp_path / "a.csv"), "max_docs": docs}, WHOLE, world=64, ranks=[0])
        assert caplog.text.count("sees only about the first") == launch


@pytest.mark.slow
def test_planning_reads_little_for_validation_and_making_up_reads_nothing_twice(
    run, many_files, bytes_read, monkeypatch
):
    monkeypatch.setattr(validation, "_WINDOW", 100)
    monkeypatch.setattr(partition, "WINDOW", 64_000)
    data, read = {"source": str(many_files), "max_tokens": 3000}, []
    for number, (mode, held_out) in enumerate([("pack", 0), ("chunk", 0), ("pack", 1024)]):
        bytes_read.clear()
        output = run(f"out-{number}", data | {"validation_tokens": held_out}, {"mode": mode})
        read.append(bytes_read.total())
        assert bool(list(output.glob("receipts/lanes/round-*"))) == (mode == "chunk")
    assert read[1] == read[0] <= read[2] < read[0] + partition.WINDOW / 3


@pytest.mark.slow
def test_a_large_budget_or_named_lanes_draw_on_every_file(planned, many_files, caplog):
    large = planned(many_files, shuffle=True, max_tokens=2_000_000)
    assert sum(lane.budgets["train"] > 0 for lane in large.plan.lanes) == 192
    named = planned(many_files, WHOLE, shuffle=True, max_docs=12 * 80, lanes=12)
    assert len({file for file, _, _ in named.documents()}) == 192
    assert "sees" not in caplog.text


def test_a_budget_that_sees_only_the_start_of_one_file_says_so(
    planned, tmp_path, small_scale, monkeypatch, caplog
):
    monkeypatch.setattr(partition, "SCANNED_SOURCE", 0)
    write_sorted(tmp_path / "a.csv")
    planned(tmp_path / "a.csv", WHOLE, shuffle=True, max_docs=280)
    assert "sees only about the first 10% of" in caplog.text
