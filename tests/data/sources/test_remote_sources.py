"""Sources on a web server, on S3 and on the Hub, behind a proxy that injects faults."""

import gzip
import io
import itertools
import json
import os
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distcap.errors import DistcapError, FailureError
from distcap.storage import retry
from tests.support.commands import launch
from tests.support.hub import TOKEN, point_client_at, running_hub
from tests.support.jobs import make_texts, read_samples
from tests.support.proxy import running_proxy

TEXTS = make_texts(60)
CARD = b"""---
configs:
- config_name: en
  data_files:
  - {split: train, path: "en/c4-train.*.json.gz"}
  - {split: validation, path: ["en/c4-validation.*.json.gz"]}
- config_name: no
  data_dir: norsk
---
"""


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def parquet(texts):
    buffer = io.BytesIO()
    pq.write_table(pa.table({"text": texts}), buffer, row_group_size=20, compression="none")
    return buffer.getvalue()


FILES = {"a.jsonl": jsonl(TEXTS), "a.jsonl.gz": gzip.compress(jsonl(TEXTS)), "é b.parquet": parquet(TEXTS)}
DATASET = {
    "README.md": CARD,
    "en/c4-train.0.json.gz": gzip.compress(jsonl(TEXTS[:30])),
    "en/c4-train.1.json.gz": gzip.compress(jsonl(TEXTS[30:])),
    "en/c4-validation.0.json.gz": gzip.compress(jsonl(["held out"])),
    "norsk/train/0.parquet": parquet(["norsk"]),
    "norsk/test/0.parquet": parquet(["prøve"]),
}


@pytest.fixture
def hub():
    with running_hub() as server:
        server.files |= FILES
        server.dataset("org/c4", DATASET)
        yield server


@pytest.fixture
def proxy(hub, monkeypatch):
    monkeypatch.setattr(retry, "_BACK_OFF", lambda state: 0.01)
    with running_proxy(hub.url) as server:
        point_client_at(server.url, monkeypatch)
        yield server


def in_turn(*faults):
    turns = itertools.cycle(faults)
    return lambda method, path: next(turns)


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", FILES)
def test_faults_lose_and_repeat_no_document(planned, hub, proxy, small_scale, name, ranges):
    hub.honours_ranges = ranges
    proxy.fault = in_turn(503, "cut", None, 500, "lost", None)
    job = planned(f"{proxy.url}/files/{name}", lanes=1)
    assert job.texts() == TEXTS
    assert {exchange.fault for exchange in proxy.exchanges} >= {500, 503, "cut", "lost"}


@pytest.mark.parametrize("fault", [429, "stall"])
def test_a_rate_limit_is_waited_out_and_a_stall_is_not(planned, proxy, fault):
    job = planned(f"{proxy.url}/files/a.jsonl", run={"retry_seconds": 8})
    proxy.stall_seconds, times = 60, []
    proxy.fault = lambda method, path: times.append(time.monotonic()) or (fault if len(times) == 1 else None)
    assert job.texts() == TEXTS
    assert 0.9 < times[1] - times[0] < 30


def test_a_server_that_stays_down_is_a_failure_and_not_an_empty_source(planned, proxy):
    job = planned(f"{proxy.url}/files/a.jsonl", run={"retry_seconds": 0.1})
    proxy.fault = in_turn(503)
    with pytest.raises(FailureError, match="still fails"):
        job.samples()


def test_a_missing_or_changed_url_is_refused(planned, refusal, hub):
    assert "does not exist" in refusal(f"{hub.url}/files/b.jsonl")
    assert "list of URLs" in refusal(f"{hub.url}/files/*.jsonl")
    job = planned(f"{hub.url}/files/a.jsonl")
    hub.files["a.jsonl"] = FILES["a.jsonl"].replace(b"Note", b"Nope")
    with pytest.raises(DistcapError, match="changed since the job was planned"):
        job.samples()


def test_a_url_without_an_extension(planned, hub):
    hub.files["download"] = FILES["é b.parquet"]
    assert planned(f"{hub.url}/files/download").texts() == TEXTS


def test_a_signature_is_never_stored_and_may_be_renewed(planned, refusal, hub):
    url = f"{hub.url}/files/a.jsonl"
    hub.signature = "X-Amz-Signature=first%2Fsecret"
    job = planned(f"{url}?{hub.signature}")
    assert b"secret" not in job.plan.to_bytes()
    assert "secret" not in json.dumps(job.samples()[0].json)
    hub.signature = "X-Amz-Signature=second"
    message = refusal(f"{url}?X-Amz-Signature=stale-secret")
    assert "403" in message
    assert "secret" not in message
    renewed = planned(f"{url}?{hub.signature}")
    renewed.plan = job.plan
    assert renewed.texts() == TEXTS


@pytest.mark.slow
@pytest.mark.parametrize("content", [jsonl, parquet])
def test_lanes_read_the_source_about_once_and_a_resume_seeks(planned, hub, proxy, content):
    name = f"big.{content.__name__}"
    hub.files[name] = content(
        [f"{index} " + "word " * 400 + text * 20 for index, text in enumerate(TEXTS * 10)]
    )
    job = planned(f"{proxy.url}/files/{name}", {"mode": "truncate", "length": 8}, lanes=2)
    proxy.exchanges.clear()
    samples = [job.lane(number)[0] for number in range(2)]
    assert sum(map(len, samples)) == 600
    assert sum(exchange.reply_bytes for exchange in proxy.exchanges) < 1.2 * len(hub.files[name])
    whole = len(proxy.exchanges)
    proxy.exchanges.clear()
    assert len(job.lane(1, cursor=samples[1][-2].cursor)[0]) == 1
    assert len(proxy.exchanges) < whole / 3


def test_s3_files_folders_and_globs(planned, refusal, bucket, minio, monkeypatch):
    import s3fs

    monkeypatch.setattr(retry, "_BACK_OFF", lambda state: 0.01)
    store = s3fs.S3FileSystem(skip_instance_cache=True)
    for name, content in FILES.items():
        store.pipe_file(f"{bucket}/data/{name}", content)
    assert planned(f"{bucket}/data").texts() == TEXTS * 3
    assert "does not exist" in refusal(f"{bucket}/data/b.jsonl")
    wrong = {"source_options": {"key": "nobody", "secret": "wrong-secret"}}
    assert "credentials" in refusal(f"{bucket}/data/a.jsonl", run=wrong)
    with running_proxy(minio.environment["AWS_ENDPOINT_URL"]) as proxy:
        job = planned(f"{bucket}/data/a.*", run={"source_options": {"endpoint_url": proxy.url}})
        faults = iter([503, "cut", None, 500])
        proxy.fault = lambda method, path: next(faults, None)
        assert job.texts() == TEXTS * 2
        store.pipe_file(f"{bucket}/data/a.jsonl", FILES["a.jsonl"].replace(b"Note", b"Nope"))
        with pytest.raises(DistcapError, match="changed since the job was planned"):
            job.samples()


def test_hub_configs_splits_and_files(planned, proxy):
    job = planned("org/c4", config="en")
    assert job.texts() == TEXTS
    assert job.samples()[0].json["docs"][0]["file"] == "en/c4-train.0.json.gz"
    assert planned("org/c4", config="en", split="validation").texts() == ["held out"]
    assert planned("org/c4", config="no").texts() == ["norsk"]
    assert planned("org/c4", files=["en/*.1.json.gz", "norsk/test"]).texts() == [*TEXTS[30:], "prøve"]
    assert planned("hf://datasets/org/c4@main/norsk/**/*.parquet").texts() == ["prøve", "norsk"]


def test_the_revision_is_pinned_and_ranks_never_list(planned, hub, proxy):
    repository = hub.dataset(
        "org/plain", {"data/train-0.parquet": parquet(["old"]), "data/test-0.parquet": b"x"}
    )
    old = repository.branches["main"]
    job = planned("org/plain")
    repository.commit({"data/train-0.parquet": parquet(["new"])})
    hub.paths.clear()
    assert job.texts() == ["old"]
    assert all(path.startswith(f"/datasets/org/plain/resolve/{old}/") for path in hub.paths)
    assert planned("org/plain").texts() == ["new"]
    assert planned("org/plain", revision=old).texts() == ["old"]


def test_hub_rate_limits_and_errors_are_retried(planned, proxy):
    proxy.retry_after = 0
    faults = {"info": iter([429, 502]), "tree": iter([429]), "file": itertools.cycle([429, 502, "cut", None])}
    proxy.fault = lambda method, path: next(
        faults["file" if "/resolve/" in path else "tree" if "/tree/" in path else "info"], None
    )
    assert planned("org/c4", config="en").texts() == TEXTS
    assert sum(exchange.fault == 429 for exchange in proxy.exchanges) > 3


@pytest.mark.parametrize(
    ("source", "keys", "expected"),
    [
        ("org/c5", {}, "does not exist, as a path or as a dataset on the Hub"),
        ("org/c4", {}, "data.config is missing. org/c4 has en, no"),
        ("org/c4", {"config": "eng"}, "Did you mean 'en'?"),
        ("org/c4", {"config": "en", "split": "test"}, "It has train, validation"),
        ("org/c4", {"config": "en", "revision": "v9"}, "has no revision 'v9'"),
        ("org/c4", {"files": "de/*"}, "no file of org/c4 matches 'de/*'"),
        ("org/c4", {"files": "en/*", "config": "en"}, "Remove data.config"),
    ],
)
def test_hub_refusals(refusal, proxy, source, keys, expected):
    assert expected in refusal(source, **keys)


def test_a_gated_dataset_says_what_to_do(planned, refusal, hub, proxy, monkeypatch):
    hub.dataset("org/gated", DATASET, gated=True)
    message = refusal("org/gated", config="en")
    assert "gated" in message
    assert "hf auth login" in message
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    job = planned("org/gated", config="en")
    assert job.texts() == TEXTS
    assert TOKEN.encode() not in job.plan.to_bytes()


def test_a_cdn_gets_no_token_and_its_refusal_is_retried(planned, hub, proxy, monkeypatch, caplog):
    hub.dataset("org/gated", DATASET, gated=True)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with running_hub() as hub.cdn:
        hub.cdn.signature = "disposition=inline%3B+filename*%3DUTF-8%27%27a&Signature=a%7Esecret%2F__"
        job = planned("org/gated", config="en")
        hub.stale_signatures = 2
        assert job.texts() == TEXTS
        assert hub.cdn.authorizations == {None}
    assert caplog.text.count("answered 403") == 2
    assert "secret" not in caplog.text


def card(*configs):
    return f"---\nconfigs: {json.dumps(configs)}\n---\n".encode()


def declared(name, **splits):
    return {"config_name": name, "data_files": [{"split": s, "path": path} for s, path in splits.items()]}


LAYOUTS = {
    "fineweb": (
        "data/CC-1/000.parquet sample/10BT/000.parquet sample/10BT/001.parquet sample/100BT/000.parquet",
        {"README.md": card(declared("default", train="data/*/*"), declared("s", train="sample/10BT/*"))},
        {"config": "s"},
    ),
    "imdb": (
        "plain_text/train-00000-of-00001.parquet plain_text/unsupervised-00000-of-00001.parquet",
        {"README.md": card(declared("plain_text", train="plain_text/train-*", more="plain_text/unsup*"))},
        {},
    ),
    "pile": ("train/00.jsonl train/01.jsonl val.jsonl test.jsonl", {}, {}),
    "a folder outweighs a name": ("train/a.jsonl test/train_stations.jsonl", {}, {}),
    "other sharded splits": (
        "data/train-00000-of-00001.parquet data/train_gen-00000-of-00001.parquet",
        {},
        {},
    ),
    "leftovers of an earlier upload": ("data/train-00000-of-00001.parquet raw/train.parquet", {}, {}),
    "the data twice": ("a.parquet a.jsonl", {}, {}),
    "a file of statistics": ("data/a.parquet data/b.parquet stats.json", {}, {}),
    "a split by folder": ("en/dev/a.jsonl en/train/dev_ops.jsonl", {}, {"split": "validation"}),
    "a glob that matches nothing": (
        "a/1.jsonl a/.old/1.jsonl b/1.jsonl",
        {"README.md": card(declared("default", train=["./a/**", "c/*"]))},
        {},
    ),
    "a card beside the README": (
        "a.jsonl b.jsonl",
        {".huggingface.yaml": card(declared("x", train="b.*"))[4:-4]},
        {},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_repository_gives_the_files_that_datasets_loads(planned, hub, proxy, save, tmp_path, layout):
    import datasets

    names, cards, keys = LAYOUTS[layout]
    files = cards | {name: (parquet if "parquet" in name else jsonl)([name]) for name in names.split()}
    hub.dataset("org/data", files)
    for name, content in files.items():
        save(f"clone/{name}", content)
    builder = datasets.load_dataset_builder(
        str(tmp_path / "clone"), keys.get("config"), cache_dir=str(tmp_path)
    )
    paths = builder.config.data_files[keys.get("split", "train")]
    assert planned("org/data", **keys).texts() == [
        os.path.relpath(path, tmp_path / "clone") for path in paths
    ]


def test_a_glob_leaves_out_metadata_files_and_code_has_no_splits(planned, hub, proxy):
    hub.dataset(
        "org/code", {name: name.encode() for name in (".gitattributes", "README.md", "a.py", "train.py")}
    )
    assert planned("org/code", files="*").texts() == ["a.py", "train.py"]
    assert planned("org/code", files="README.md").texts() == ["README.md"]
    assert planned("org/code", text_unit="file").texts() == ["a.py", "train.py"]


def test_brackets_in_a_datasets_folder_are_not_a_glob(planned, hub, proxy):
    hub.dataset("org/runs", {"run[1]/a.txt": b"right", "run1/a.txt": b"wrong"})
    assert planned("org/runs", files="run[1]/*.txt").texts() == ["right"]


def test_a_dataset_is_found_by_its_former_name(planned, hub, proxy):
    hub.renamed["c4"] = "org/c4"
    job = planned("c4", config="en")
    assert (job.plan.source.repository, job.texts()) == ("org/c4", TEXTS)


def test_a_card_that_cannot_be_followed_says_so(planned, refusal, hub, proxy, caplog):
    hub.dataset("org/a", {"README.md": card({"config_name": "a", "sample_by": "document"}), "a.txt": b"a"})
    assert planned("org/a").texts() == ["a"]
    assert "its card sets sample_by" in caplog.text
    hub.dataset("org/b", {"README.md": card(declared("b", train="gone.txt")), "a.txt": b"a"})
    assert "names 'gone.txt'" in refusal("org/b")
    hub.dataset("org/c", {"README.md": card({"config_name": "c", "data_files": [{"path": "a.txt"}]})})
    assert "Name its files in data.files" in refusal("org/c")
    hub.dataset(
        "org/e", {"README.md": card(declared("e", train=["*.txt", f"{hub.url}/files/*"])), "a.txt": b"a"}
    )
    assert "not among its files" in refusal("org/e")
    hub.dataset("org/d", {"README.md": b"Nothing yet."})
    assert "holds no data file" in refusal("org/d")


def test_a_script_only_dataset_shows_keys_that_work(planned, refusal, hub, proxy):
    repository = hub.dataset("org/old", {"old.py": b"raise SystemExit"})
    repository.commit({"default/train/0000.parquet": parquet(["converted"])}, "refs/convert/parquet")
    assert "data.revision=refs/convert/parquet data.files='default/train/*.parquet'" in refusal("org/old")
    job = planned("org/old", revision="refs/convert/parquet", files="default/train/*.parquet")
    assert job.texts() == ["converted"]


@pytest.mark.slow
def test_a_budget_on_a_hub_parquet_file_exits_cleanly(hub, byte_tokenizer, tmp_path):
    hub.dataset("org/big", {"data/train-0.parquet": parquet(make_texts(5000))})
    keys = ["data.source=org/big", "data.max_docs=3", "data.shuffle=false", "tokens.mode=truncate"]
    environment = {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_OFFLINE": "0",
        "HF_HOME": str(tmp_path / "home"),
        "HF_TOKEN": "",
    }
    output = tmp_path / "out"
    done = launch(
        "distcap",
        "generate",
        f"output={output}",
        f"tokens.tokenizer={byte_tokenizer}",
        *keys,
        env=environment,
    )
    assert done.returncode == 0, done.stderr
    assert [bytes(sample["tokens.npy"].tolist()).decode() for sample in read_samples(output)] == make_texts(3)
