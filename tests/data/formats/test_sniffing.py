"""A file is read as what it holds, or the job says why not."""

import gzip
import io
import lzma
import random
import tarfile
import wave

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

IDS = np.random.default_rng(0).integers(0, 256, 3000)


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def tar(buffer):
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        member = tarfile.TarInfo("0.txt")
        member.size = 5
        archive.addfile(member, io.BytesIO(b"words"))


def sound(buffer):
    with wave.open(buffer, "w") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(random.Random(0).randbytes(2000))


def image(kind):
    return written(lambda buffer: Image.new("RGB", (8, 8), "red").save(buffer, kind))


def arrow_stream(buffer):
    table = pa.table({"text": ["a", "b"]})
    with pa.ipc.new_stream(buffer, table.schema) as stream:
        stream.write_table(table)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.tar", written(tar), "is a tar archive"),
        ("a.tar.gz", gzip.compress(written(tar)), "is a tar archive"),
        ("a.png", image("png"), "is an image (image/png)"),
        ("a.csv", image("jpeg"), "is an image (image/jpeg)"),
        ("a.wav", written(sound), "is a sound file"),
        ("a.txt", random.Random(0).randbytes(5000), "is binary"),
        ("a.bin", (IDS * 190).astype("<u2").tobytes(), "data.format=uint16"),
        ("a.bin", IDS.astype("<u2").tobytes(), "data.format=uint16"),
        ("a.bin", IDS.astype("<u4").tobytes(), "data.format=uint16 or uint32"),
        ("a", "question,answer\nwhy,because\nhow,so\n", "data.format=csv"),
        ("a.dat", "Export\n\n1\tgood film\n0\tbad film\n1\tfine\n", "data.format=tsv"),
        ("a.fq", "@read\nACGT\n+\nIIII\n", "FASTQ"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_is_not_prose_is_refused_even_when_skipping(refusal, save, name, content, cause):
    assert cause in refusal(save(name, content), on_bad_row="skip")


def test_a_sound_among_whole_files_is_named_for_what_it_is(refusal, save):
    assert "a sound file" in refusal(save("a.wav", written(sound)), text_unit="file")


@pytest.mark.parametrize(
    "content",
    [
        "id,text\n1,a\n2,b\n",
        "id\ttext\r\n1\ta\r\n2\tb\r\n".encode("utf-16"),
        lzma.compress(b"Text;id\na;1\nb;2\n", preset=0),
        '[\n  {"text": "a"},\n  {"text": "b"}\n]',
        '["a", "b"]',
        '{ "data": [{"text": "a"}, {"text": "b"}]}',
        written(arrow_stream),
    ],
    ids=range(7),
)
def test_a_file_with_no_extension_is_read_as_what_it_holds(planned, save, content):
    assert planned(save("export", content)).texts() == ["a", "b"]


@pytest.mark.parametrize(
    "lines",
    [
        ["Well, yes.", "No.", "One, two, three."],
        ["[1] A footnote.", "[[A link]]"],
        ["> Are you coming?", "Yes"],
        ["\x1b[31mred\x1b[0m"] * 30,
        ["BM is how a bitmap starts."],
    ],
)
def test_prose_with_no_extension_is_read_without_a_word(planned, save, caplog, lines):
    assert planned(save("notes", "\n".join(lines))).texts() == lines
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "lines", "key"),
    [
        ("a", ["Hello, world", "Goodbye, moon"], "csv"),
        ("a", ["text", "one", "two"], "csv"),
        ("a", ["id,text", "1,a,b", "2,c,d"], "csv"),
        ("a.txt", ["id\ttext", "1\ta"], "tsv"),
        ("a.txt", [">one", "MKVLA"], "fasta"),
        ("a.txt", ['{"text": "a"}'], "json"),
    ],
)
def test_doubtful_text_warns_until_the_key_settles_it(planned, save, caplog, name, lines, key):
    source = save(name, "\n".join(lines))
    assert planned(source, format="text").texts() == lines
    assert not caplog.text
    assert planned(source).texts() == lines
    assert f"data.format={key}" in caplog.text


def test_the_key_outweighs_names_and_chooses_a_folders_files(planned, refusal, save, tmp_path):
    assert planned(save("a.json", "q,r\nwhy,so\n"), format="csv", column="r").texts() == ["so"]
    save("parts/part-0", "text\na\n")
    assert "data.format" in refusal(tmp_path / "parts")
    assert planned(tmp_path / "parts", format="csv").texts() == ["a"]
    save("parts/b.csv", "text\nb\n")
    assert planned(tmp_path / "parts", format="csv").texts() == ["b"]
    assert "data.format does not apply" in refusal(tmp_path / "parts", format="csv", kind="bytes")
    assert "data.format does not apply" in refusal(tmp_path / "parts", format="csv", text_unit="file")


def test_a_folder_does_not_give_its_documents_twice(planned, save, tmp_path, caplog):
    save("d/a.txt", "MKV")
    save("d/a.txt.xz", lzma.compress(b"MKV", preset=0))
    save("d/a.fasta", ">a\nMKV")
    save("d/b.txt.xz", lzma.compress(b"b", preset=0))
    assert planned(tmp_path / "d").texts() == ["MKV", "b"]
    assert "2 of them" in caplog.text


def test_an_outputs_receipts_are_not_documents(refusal, save, tmp_path):
    for name in ("a", "b"):
        save(f"runs/{name}/job.json", "{}")
        save(f"runs/{name}/receipts/train-00000/000000.{'0' * 32}.json", '{"shard": "words"}')
    runs = tmp_path / "runs"
    for source in ([runs / "a", runs / "b"], runs / "**/*.json", runs):
        assert f"{runs / 'a'} is a distcap output" in refusal(source)


def test_brackets_in_a_folder_that_exists_are_not_a_glob(planned, save, tmp_path, monkeypatch):
    save("run[1]/a.txt", "right")
    save("run1/a.txt", "wrong")
    save("run2/a.txt", "other")
    assert planned(tmp_path / "run[1]/*.txt").texts() == ["right"]
    assert planned(tmp_path / "run[12]/*.txt").texts() == ["wrong", "other"]
    monkeypatch.chdir(tmp_path / "run[1]")
    assert planned("*.txt").texts() == ["right"]
    monkeypatch.setenv("HOME", str(tmp_path / "run[1]"))
    assert planned("~/[a].txt").texts() == ["right"]


def test_a_missing_file_is_not_found_in_a_folder_that_the_brackets_match(refusal, save, tmp_path):
    save("run[1]/a.txt", "right")
    save("run1/b.txt", "wrong")
    assert "does not exist" in refusal(tmp_path / "run[1]/b.txt")


def test_brackets_in_a_remote_folder(planned, tmp_path):
    import fsspec

    root = f"memory://{tmp_path.name}"
    for folder in ("run[1]", "run1"):
        fsspec.filesystem("memory").pipe_file(f"{root}/{folder}/a.txt", folder.encode())
    assert planned(f"{root}/run[1]/*.txt").texts() == ["run[1]"]
