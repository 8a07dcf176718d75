"""Where images and sound come from: folders, metadata, tables and tars."""

import json
import os
import shutil
import tarfile

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset

from distcap.data.sources.changes import changed_files, warn_of_new_files
from distcap.data.sources.named_files import named_location
from distcap.data.stream.lanes import Lanes
from distcap.data.stream.rereading import image_of
from distcap.errors import DistcapError
from tests.support.hub import point_client_at, running_hub
from tests.support.media import encoded, picture, tone, write_images, write_sound


def names(job, split="train"):
    return [sample.json["docs"][0]["file"] for sample in job.undecoded(split)]


def assert_are(job, images, processor):
    """In any order, each once, and each can be read again."""
    samples = sorted(job.samples(), key=lambda sample: sample.json["docs"][0]["width"])
    assert len(samples) == len(images)
    for sample, image in zip(samples, images, strict=True):
        np.testing.assert_array_equal(sample.input, processor(image)["pixel_values"][0])
        assert image_of(job.job, job.plan, sample.json["docs"][0]).tobytes() == image.tobytes()
    return [sample.json["docs"][0] for sample in samples]


def test_a_folder_gives_the_processors_output_with_labels(image_job, processor, tmp_path, caplog):
    images = write_images(tmp_path, 7)
    for junk in (
        "cat/._000.png",
        "__MACOSX/a.png",
        "Thumbs.db",
        "README.md",
        "cat/clip.MOV",
        "a.mov",
        "NOTES",
    ):
        (tmp_path / junk).parent.mkdir(exist_ok=True)
        (tmp_path / junk).write_bytes(b"junk")
    job = image_job(tmp_path, "data.keep=label")
    docs = assert_are(job, list(images.values()), processor)
    assert [(doc["file"], doc["columns"], doc["height"]) for doc in docs] == [
        (name, {"label": name[:3]}, 20) for name in images
    ]
    assert "3 files not named as images (2 .mov, 1 with no extension)" in caplog.text
    seen = np.asarray(image_of(job.job, job.plan, docs[0], as_seen=True)).transpose(2, 0, 1)
    plain = processor(picture(0), do_rescale=False, do_normalize=False)["pixel_values"][0]
    np.testing.assert_array_equal(seen, plain)


def test_globs_lists_filters_and_order(image_job, tmp_path):
    images = sorted(write_images(tmp_path, 12))
    assert names(image_job(tmp_path, "data.shuffle=false", "data.lanes=3")) == images
    assert names(image_job(tmp_path, "data.shuffle=false", "data.lanes=3", "data.max_docs=5")) == images[:5]
    assert sorted(names(image_job(f"{tmp_path}/*/00[01].png"))) == ["cat/000.png", "dog/001.png"]
    assert sorted(names(image_job(tmp_path, "data.where.label=dog"))) == images[6:]
    given = [tmp_path / images[7], tmp_path / images[0]]
    assert names(image_job(given, "data.shuffle=false")) == [images[7], images[0]]
    one, other = names(image_job(tmp_path)), names(image_job(tmp_path, "seed=1"))
    assert images != one != other and sorted(one) == images
    with pytest.raises(DistcapError, match=r"000.png twice"):
        image_job([tmp_path, tmp_path / images[0]])
    with pytest.raises(DistcapError, match=r"no column 'lable'. Did you mean 'label'"):
        image_job(tmp_path, "data.keep=lable")


@pytest.mark.parametrize("lanes", ["auto", 3])
def test_budgets_nest_and_validation_stands_apart(image_job, tmp_path, lanes):
    images = write_images(tmp_path, 40)
    keys = f"data.lanes={lanes}", "data.validation_tokens=24"
    small, large = (
        image_job(tmp_path, *keys, "data.max_docs=7"),
        image_job(tmp_path, *keys, "data.max_tokens=80"),
    )
    held_out = names(small, "validation")
    assert (len(names(small)), len(names(large)), len(held_out)) == (7, 20, 6)
    assert set(names(small)) < set(names(large)) and held_out == names(large, "validation")
    assert sorted(names(image_job(tmp_path, *keys)) + held_out) == sorted(images)


def test_a_small_budget_draws_on_all_of_a_large_sorted_folder(image_job, tmp_path):
    for label in range(10):
        (tmp_path / str(label)).mkdir()
        for number in range(420):
            (tmp_path / f"{label}/{number}.jpg").touch()
    job = image_job(tmp_path, "data.max_docs=200")
    assert len(job.plan.lanes) == 2 and job.plan.whole.docs == 4200 and len(job.plan.to_bytes()) < 4200 * 30
    assert np.bincount([int(name[0]) for name in names(job)]).min() >= 8


def test_a_small_budget_draws_on_all_of_a_sorted_table_of_paths(image_job, tmp_path, monkeypatch):
    monkeypatch.setattr("distcap.data.plan.partition._WHOLE_WINDOW", 1_000_000)
    (table := tmp_path / "a.csv").write_text("path\n" + "".join(f"{number}.jpg\n" for number in range(2000)))
    rows = [sample.json["docs"][0]["row"] for sample in image_job(table, "data.max_docs=100").undecoded()]
    assert len(rows) == 100 and np.bincount(np.array(rows) // 500, minlength=4).min() >= 12


def test_a_lane_goes_on_from_every_cursor(image_job, sound_job, tmp_path):
    write_images(tmp_path / "images", 5)
    for number in range(3):
        write_sound(tmp_path / f"sound/{number}.wav", tone(0.5 + number / 5))
    chunks = sound_job(tmp_path / "sound", "tokens.mode=chunk", "tokens.length=10")
    for job in (image_job(tmp_path / "images"), chunks):
        samples = job.undecoded()
        for place, sample in enumerate(samples):
            rest = Lanes(job.job, job.plan).open("train", 0, json.loads(json.dumps(sample.cursor)))
            assert [(s.ordinal, s.json) for s in rest] == [(s.ordinal, s.json) for s in samples[place + 1 :]]
            assert rest.counts == job.counts[0]


def test_only_folders_name_splits(image_job, tmp_path):
    write_images(tmp_path / "divided/data", 4, ("train/cat", "val/cat", "train/test", "val/train"))
    assert sorted(names(image_job(tmp_path / "divided"))) == ["cat/000.png", "test/002.png"]
    assert sorted(names(image_job(tmp_path / "divided", "data.split=validation"))) == [
        "cat/001.png",
        "train/003.png",
    ]
    write_images(tmp_path / "vehicles", 4, ("train", "car"))
    assert len(names(image_job(tmp_path / "vehicles"))) == 4
    write_images(tmp_path / "classes", 5, ("bullet_train", "test_tube", "cat", "dog", "yawl"))
    assert len(names(image_job(tmp_path / "classes"))) == 5
    write_images(tmp_path / "extras", 5, ("train", "val", "a", "b", "c"))
    assert names(image_job(tmp_path / "extras")) == ["000.png"]


def test_odd_names_are_read_and_thumbnails_and_second_links_are_not(image_job, tmp_path, caplog):
    images = write_images(tmp_path, 3, ("__background__", "Ñandú [1]", "cat"))
    picture(4).save(tmp_path / "cat/w=1?h=2.PNG")
    write_images(tmp_path / "cat/@eaDir", 1)
    (tmp_path / "kitten").symlink_to(tmp_path / "cat")
    assert sorted(doc["file"] for doc in image_job(tmp_path).docs()) == sorted([*images, "cat/w=1?h=2.PNG"])
    assert f"leaving out {tmp_path}/kitten" in caplog.text


@pytest.mark.parametrize("table", ["metadata.csv", "metadata.jsonl"])
def test_metadata_gives_the_columns_that_datasets_does(image_job, tmp_path, table):
    folder = tmp_path / "photos"
    rows = [{"file_name": name, "caption": f"é, {name}", "label": "x"} for name in write_images(folder, 4)]
    frame = datasets.Dataset.from_list(rows[::-1])
    frame.to_csv(folder / table) if table.endswith("csv") else frame.to_json(folder / table)
    from datasets.packaged_modules.imagefolder.imagefolder import ImageFolder

    files = {"train": [str(path) for path in folder.rglob("*.*")]}
    builder = ImageFolder(
        data_files=datasets.data_files.DataFilesDict.from_patterns(files), cache_dir=str(tmp_path)
    )
    expected = {row.pop("image").width: row for row in builder.as_streaming_dataset("train")}
    for source in (folder, f"{folder}/*/*.png"):
        assert {doc["width"]: doc["columns"] for doc in image_job(source, "data.keep='*'").docs()} == expected


def test_metadata_that_does_not_fit_is_told_of(image_job, tmp_path, caplog):
    write_images(tmp_path, 3)
    table = tmp_path / "cat/metadata.csv"
    table.write_text("file_name,age\n./000.png,3\ngone.png,4\n")
    job = image_job(tmp_path, "data.keep=[age,label]", "data.shuffle=false")
    assert [tuple(doc["columns"].values()) for doc in job.docs()] == [
        ("3", "cat"),
        (None, "cat"),
        (None, "dog"),
    ]
    assert "no row for 2 files" in caplog.text and "gone.png" in caplog.text
    table.write_text("file_name,age\n000.png,3\n000.png,4\n")
    assert changed_files(job.job, job.plan.source, is_given=True, remote=True) == ["metadata.csv"]
    with pytest.raises(DistcapError, match=r"metadata.csv, line 3: '000.png' has a row already"):
        image_job(tmp_path, "data.keep=age")
    table.write_text("id,age\n000,3\n")
    with pytest.raises(DistcapError, match="needs a column file_name"):
        image_job(tmp_path, "data.keep=age")


def test_a_metadata_row_of_numbers_without_a_file_is_malformed(image_job, tmp_path):
    write_images(tmp_path, 1)
    rows = {"file_name": ["cat/000.png", None], "box": [[1, 2], [3, 4]]}
    pq.write_table(pa.table(rows), tmp_path / "metadata.parquet")
    with pytest.raises(DistcapError, match=r"metadata.parquet, row 1: it has no file_name"):
        image_job(tmp_path, "data.keep=box")


def test_metadata_from_windows_names_files_from_macos(image_job, tmp_path):
    write_images(tmp_path, 1, ["cafe\u0301"])
    (tmp_path / "metadata.csv").write_text("File Name;n\r\ncaf\xe9\\000.png;1\r\n", "utf-8-sig", newline="")
    assert image_job(tmp_path, "data.keep=n").docs()[0]["columns"] == {"n": "1"}


def test_files_are_pinned_and_may_move(image_job, tmp_path, monkeypatch, caplog):
    write_images(tmp_path / "a/photos", 3)
    monkeypatch.chdir(tmp_path / "a")
    job = image_job("photos")
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    monkeypatch.chdir(tmp_path / "b")
    shutil.rmtree(tmp_path / "a")
    warn_of_new_files(job.job, job.plan.source)
    assert len(job.samples()) == 3 and not caplog.text
    assert not changed_files(job.job, job.plan.source, is_given=True, remote=True)
    picture(9).save("photos/dog/001.png")
    picture(9).save("photos/dog/new.png")
    assert changed_files(job.job, job.plan.source, is_given=True, remote=False) == ["dog/001.png"]
    warn_of_new_files(job.job, job.plan.source)
    assert "new.png" in caplog.text
    with pytest.raises(DistcapError, match=r"001.png changed since"):
        job.samples()


@pytest.mark.parametrize("saved", ["parquet", "arrow", "bytes", "paths", "csv"])
def test_tables_of_bytes_or_paths(image_job, processor, tmp_path, saved):
    images = write_images(tmp_path / "photos", 5)
    labels, source = list(range(5)), tmp_path / "table.parquet"
    dataset = datasets.Dataset.from_dict({"label": labels, "img": list(map(picture, labels))})
    paths = [f"photos/{name}" for name in images]
    if saved == "parquet":
        dataset.to_parquet(source, batch_size=2)
    elif saved == "arrow":
        dataset.save_to_disk(source := tmp_path / "saved")
    elif saved == "csv":
        (source := tmp_path / "a.csv").write_text("label,p\n" + "".join(map("{},{}\n".format, labels, paths)))
    else:
        cells = (
            [{"bytes": None, "path": p} for p in paths] if saved == "paths" else map(encoded, images.values())
        )
        pq.write_table(pa.table({"label": labels, "x": list(cells)}), source)
    docs = assert_are(image_job(source, "data.keep='*'"), list(images.values()), processor)
    assert [(doc["row"], {k: int(v) for k, v in doc["columns"].items()}) for doc in docs] == [
        (number, {"label": number}) for number in labels
    ]


def test_a_split_tables_images_can_be_read_again(image_job, processor, tmp_path):
    images = write_images(tmp_path, 12)
    (table := tmp_path / "a.jsonl").write_text("".join(json.dumps({"p": name}) + "\n" for name in images))
    docs = assert_are(image_job(table, "data.lanes=2"), list(images.values()), processor)
    assert any(doc["byte"] for doc in docs)


def test_a_tables_missing_file_is_malformed(image_job, tmp_path):
    write_images(tmp_path, 1)
    (table := tmp_path / "a.jsonl").write_text('{"p": "cat/000.png"}\n{"p": "gone.png"}\n{"p": null}\n')
    with pytest.raises(DistcapError, match=r"a.jsonl, line 2 \(gone.png\): there is no file"):
        image_job(table).samples()
    assert [doc["path"] for doc in image_job(table, "data.on_bad_row=skip").docs()] == ["cat/000.png"]


@pytest.mark.parametrize(
    ("path", "table", "location"),
    [
        ("../x/a.png", "/data/t/a.csv", "/data/x/a.png"),
        ("s3://b/a.png", "/data/a.csv", "s3://b/a.png"),
        ("https://example.invalid/a.png", "/data/a.csv", None),
        ("../x/a.png", "s3://b/t/a.csv", "s3://b/x/a.png"),
        ("s3://b/a.png", "s3://b/t/a.csv", "s3://b/a.png"),
        ("s3://other/a.png", "s3://b/t/a.csv", None),
        ("/data/a.png", "s3://b/t/a.csv", None),
        ("file:///data/a.png", "hf://datasets/o/n/a.csv", None),
        ("../m/a.png", "hf://datasets/o/n/a.csv", None),
    ],
)
def test_what_a_table_may_name(path, table, location):
    assert named_location(path, table) == location


def write_tar(path, count):
    with webdataset.TarWriter(str(path), encoder=False) as tar:
        for seed in range(count):
            ending = ("png", "bmp")[seed % 2]
            members = {ending: encoded(picture(seed), ending), "mask.png": encoded(picture(50))}
            tar.write(
                {"__key__": f"k{seed}", "cls": b"%d" % seed, "json": b'{"a": 1}', "txt": b"hi"} | members
            )
    return path


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_webdataset_tars(image_job, processor, tmp_path, name):
    write_tar(tmp_path / name, 4)
    docs = assert_are(image_job(tmp_path, "data.keep='*'"), list(map(picture, range(4))), processor)
    assert docs[1]["path"] == "k1.bmp"
    assert docs[1]["columns"] == {"__key__": "k1", "cls": 1, "json": {"a": 1}, "txt": "hi"}
    masks = image_job(tmp_path, "data.column=mask.png", "data.where={json.a: 1}").docs()
    assert [doc["width"] for doc in masks] == [74] * 4


def test_a_tar_from_macos_keeps_each_image_with_its_label(image_job, tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name, raw in {"0.png": encoded(picture(0)), "0.cls": b"7"}.items():
            for member, content in ((f"cat/._{name}", b"\0\5\26\7"), (f"cat/{name}", raw)):
                (tmp_path / "member").write_bytes(content)
                tar.add(tmp_path / "member", member)
    assert [doc["columns"] for doc in image_job(tmp_path / "a.tar", "data.keep=cls").docs()] == [{"cls": 7}]


def test_a_tar_of_text(planned, tmp_path):
    assert planned(write_tar(tmp_path / "a.tar", 3), column="txt").texts() == ["hi"] * 3


@pytest.mark.parametrize("damage", ["between members", "within one", "a header"])
def test_a_damaged_tar_is_refused(image_job, tmp_path, damage):
    path = write_tar(tmp_path / "a.tar", 4)
    with tarfile.open(path) as tar:
        member = next(member for member in tar if member.name.startswith("k2"))
    if damage == "a header":
        with path.open("r+b") as file:
            file.seek(member.offset)
            file.write(b"x" * 512)
    else:
        os.truncate(path, member.offset if damage == "between members" else member.offset_data)
    with pytest.raises(DistcapError, match=r"a.tar is not a whole WebDataset tar"):
        image_job(path).samples()


def test_a_bucket_of_images_and_of_sound(
    image_job, sound_job, processor, tmp_path, bucket, minio, monkeypatch
):
    monkeypatch.setattr("distcap.data.sources.remote._PAGE", 2)
    images = write_images(tmp_path / "photos", 4)
    (tmp_path / "photos/metadata.csv").write_text("file_name,n\n" + "".join(f"{n},1\n" for n in images))
    write_sound(tmp_path / "sound/a.flac", tone(1))
    minio.fs.put(f"{tmp_path}/", f"{bucket}/in/", recursive=True)
    for source in ("photos", "photos/*/*.png", "photos/metadata.csv"):
        docs = assert_are(image_job(f"{bucket}/in/{source}", "data.keep=n"), list(images.values()), processor)
        assert all(doc["columns"] == {"n": "1"} for doc in docs)
    np.testing.assert_allclose(sound_job(f"{bucket}/in/sound").samples()[0].input, tone(1), atol=1e-4)


def test_hub_datasets_of_files_and_of_tables(image_job, processor, tmp_path, monkeypatch):
    images = write_images(tmp_path, 4)
    files = {f"train/{name}": encoded(image) for name, image in images.items()}
    metadata = ("file_name,n\n" + "".join(f"{name},1\n" for name in images)).encode()
    rows = {"image": list(images.values()), "n": ["1"] * 4}
    datasets.Dataset.from_dict(rows).to_parquet(tmp_path / "a.parquet")
    table = {"data/train-0.parquet": (tmp_path / "a.parquet").read_bytes(), "figure.png": encoded(picture(9))}
    with running_hub() as hub:
        point_client_at(hub.url, monkeypatch)
        hub.dataset("org/files", files | {"train/metadata.csv": metadata, "test/a.png": encoded(picture(9))})
        hub.dataset("org/table", table)
        for source in ("org/files", "org/table", "hf://datasets/org/files/train/metadata.csv"):
            docs = assert_are(image_job(source, "data.keep=n"), list(images.values()), processor)
            assert all(doc["columns"] == {"n": "1"} for doc in docs)
        hub.files["a.png"] = encoded(picture(0))
        assert_are(image_job(f"{hub.url}/files/a.png"), [picture(0)], processor)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tokens.length=8", "tokens.length does not apply"),
        ("tokens.mode=pack", "tokens.mode=pack does not apply"),
        ("data.kind=audio", "takes images, not sound"),
        ("data.column=x", "names files, which are the documents"),
        ("data.split=test", "has no split 'test'"),
    ],
)
def test_keys_that_make_no_sense_are_refused(image_job, tmp_path, override, message):
    write_images(tmp_path, 2)
    with pytest.raises(DistcapError, match=message):
        image_job(tmp_path, override)


def test_a_source_of_another_kind_is_refused(image_job, sound_job, tmp_path):
    write_images(tmp_path / "photos", 2)
    for source in (tmp_path / "photos", tmp_path / "photos/cat/000.png"):
        with pytest.raises(DistcapError, match=r"000.png.* Name a model of images"):
            sound_job(source)
    (tmp_path / "memos").mkdir()
    (tmp_path / "memos/a.m4a").write_bytes(b"\0\0\0 ftypM4A ")
    with pytest.raises(DistcapError, match=r"a.m4a. Convert them to one of wav"):
        sound_job(tmp_path / "memos")
    (tmp_path / "a.jsonl").write_text('{"text": "a cat"}\n')
    with pytest.raises(DistcapError, match="none seems to hold the images"):
        image_job(tmp_path / "a.jsonl")
