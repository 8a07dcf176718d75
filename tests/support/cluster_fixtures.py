"""Fixtures that run ranks on disk or S3, and compare their files with those of one process."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import fsspec
import pytest

import distcap
from tests.support.jobs import make_texts, write_jsonl
from tests.support.proxy import running_proxy
from tests.support.ranks import ForkedRank


@dataclass(frozen=True)
class Case:
    """A job file, and the files that one process writes for it without a break."""

    file: Path
    files: dict[str, bytes]

    @property
    def shards(self):
        return {path: content for path, content in self.files.items() if path.startswith("shards/")}


@dataclass(frozen=True)
class Place:
    """An output on disk or on S3, seen through plain fsspec."""

    url: str
    fs: object

    @property
    def root(self):
        return self.url.removeprefix("s3://")

    def exists(self, path):
        return self.fs.exists(f"{self.root}/{path}")

    def sizes(self, folder):
        found = self.fs.find(f"{self.root}/{folder}", detail=True)
        # s3fs lists the folder itself if its first file arrives between two of its requests.
        files = {path: info for path, info in found.items() if info["type"] == "file"}
        return {path.removeprefix(f"{self.root}/"): info["size"] for path, info in files.items()}

    def files(self, folder=""):
        """Logs and staging aside."""
        paths = [path for path in self.sizes(folder) if not path.startswith((".staging/", "logs/"))]
        return {path: self.fs.cat_file(f"{self.root}/{path}") for path in paths}

    def staged_shards(self):
        if not self.url.startswith("s3://"):
            return [path for path in self.sizes(".staging") if ".tar" in path]
        listing = self.fs.call_s3("list_multipart_uploads", Bucket=self.root.partition("/")[0])
        return [upload["Key"] for upload in listing.get("Uploads", [])]

    def logs(self, suffix):
        paths = sorted(path for path in self.sizes("logs") if path.endswith(suffix))
        return [self.fs.cat_file(f"{self.root}/{path}").decode() for path in paths]

    def assert_holds(self, case):
        found = self.files()
        assert sorted(found) == sorted(case.files)
        assert [path for path in found if found[path] != case.files[path]] == []

    def assert_holds_part_of(self, case):
        found = self.files("shards")
        assert [path for path in found if found[path] != case.files[path]] == []
        assert not self.exists("manifest.json")


@pytest.fixture(scope="session")
def cases(tiny_model, tmp_path_factory):
    """`small` has many shards in three lanes, `multipart` has some over 5 MiB, and `tokens` has no model."""
    root = tmp_path_factory.mktemp("cases")
    for number in range(3):
        write_jsonl(root / "source" / f"{number}.jsonl", make_texts(100, seed=number))
    model = {"model": {"name": str(tiny_model)}, "tokens": {"length": 64}}
    data = {"source": str(root / "source"), "lanes": 3}
    jobs = {
        "small": model
        | {
            "data": data | {"validation_tokens": 384},
            "capture": {"hooks": ["resid_post.1"]},
            "shards": {"size": "100kB"},
        },
        "multipart": model
        | {
            "data": data | {"lanes": 1, "max_tokens": 6000},
            "capture": {"hooks": ["mlp_gate.*", "mlp_hidden.*"]},
            "shards": {"size": "5700kB"},
        },
        "tokens": {
            "data": data,
            "tokens": {"tokenizer": str(tiny_model), "length": 64},
            "shards": {"size": "30kB"},
        },
    }

    @cache
    def case(name):
        run = {"device": "cpu", "threads": 1, "batch_tokens": 256} if "model" in jobs[name] else {}
        job = jobs[name] | {"output": str(root / name), "run": run}
        assert distcap.run(job)
        (root / f"{name}.yaml").write_text(json.dumps(job | {"output": "unnamed"}))
        return Case(root / f"{name}.yaml", Place(job["output"], fsspec.filesystem("file")).files())

    return case


@pytest.fixture
def on_disk(tmp_path):
    return Place(str(tmp_path / "out"), fsspec.filesystem("file"))


@pytest.fixture
def on_s3(bucket, minio):
    return Place(f"{bucket}/out", minio.fs)


@pytest.fixture(params=["on_disk", "on_s3"])
def place(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def proxy(on_s3, minio, monkeypatch):
    """Ranks reach `on_s3` through it, and the test does not."""
    with running_proxy(minio.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        # fsspec would hand out the filesystem that an earlier environment set up.
        type(minio.fs).clear_instance_cache()
        yield proxy
        type(minio.fs).clear_instance_cache()


@pytest.fixture
def start_rank(tmp_path):
    started = []

    def start(case, place, *arguments, **options):
        log = tmp_path / f"rank-{len(started)}.log"
        started.append(ForkedRank([case.file, f"output={place.url}", *arguments], log, **options))
        return started[-1]

    yield start
    for rank in started:
        rank.kill()
