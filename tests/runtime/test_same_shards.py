"""The job decides the output, and the cluster does not."""

import json
import subprocess
from collections import Counter

import fsspec
import pytest
import transformers

import distcap
from tests.support import commands
from tests.support.jobs import make_texts, read_manifest, read_samples, shard_bytes, write_jsonl

TWO_RANKS = ["launch", "--multi_gpu", "--num_processes", 2]


def whole_output(output):
    return shard_bytes(output) | {
        name: (output / name).read_bytes() for name in ("manifest.json", "stats.npz")
    }


def files_of(sizes):
    def write(folder):
        texts = [make_texts(size, seed) for seed, size in enumerate(sizes)]
        for number, part in enumerate(texts):
            write_jsonl(folder / f"part-{number:02d}.jsonl", part)
        return [text for part in texts for text in part]

    return write


# The source, the overrides, the lanes that they give, and the documents to expect.
CASES = {
    "one file": (files_of([90]), [], 1, 90),
    "three files": (files_of([30] * 3), ["data.lanes=3"], 3, 90),
    "nineteen files": (files_of([5] * 19), ["data.lanes=7"], 7, 95),
    "one file in pieces": (files_of([90]), ["data.lanes=4"], 4, 90),
    "unequal lanes": (files_of([80, 2, 8]), ["data.lanes=3"], 3, 90),
    "a budget": (files_of([40] * 3), ["data.lanes=2", "data.max_docs=50"], 2, 50),
    "more ranks than shards": (files_of([3]), [], 1, 3),
}


@pytest.fixture(scope="module")
def runs(settings, tmp_path_factory):
    """For each case: its folder with `job.yaml` and the output of one process, and its texts."""
    made = {}
    for name, (write, overrides, *_) in CASES.items():
        folder = tmp_path_factory.mktemp("case")
        texts = write(folder / "source")
        job = settings(folder / "one", f"data.source={folder}/source/*.jsonl", *overrides)
        (folder / "job.yaml").write_text(json.dumps(job))
        assert distcap.run(job)
        made[name] = folder, texts
    return made


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_each_document_appears_once(runs, case, tiny_model):
    folder, texts = runs[case]
    *_, lanes, documents = CASES[case]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    stored = Counter(tokenizer.decode(sample["tokens.npy"]) for sample in read_samples(folder / "one"))
    assert stored.total() == len(stored) == documents
    assert set(stored) <= set(texts)
    assert len({name.split("-")[1] for name in shard_bytes(folder / "one")}) == lanes
    assert read_manifest(folder / "one")["totals"]["train"]["docs"] == documents


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_five_shares_one_after_another_equal_one_process(runs, case):
    folder, _ = runs[case]
    said = []
    for share in (3, 0, 4, 1, 2):
        done = commands.distcap(
            "generate", folder / "job.yaml", f"output={folder}/five", "--task", f"{share}/5"
        )
        assert done.returncode == 0, done.stderr
        said.append(done.stdout)
    assert whole_output(folder / "five") == whole_output(folder / "one")
    assert "Share 3 of 5 is done" in said[0]
    assert "The job is complete" in said[-1]


@pytest.mark.slow
def test_make_shards_starts_two_ranks_which_equal_one_process(job_file, reference, tmp_path, request):
    venv = commands.BIN.parent
    make = [
        "make",
        f"--assume-old={venv}/.installed",
        "shards",
        f"VENV={venv}",
        f"CONFIG={job_file}",
        "RANKS=2",
    ]
    done = subprocess.run(make, cwd=request.config.rootpath, capture_output=True, text=True)
    assert "accelerate launch" in done.stdout
    assert done.returncode == 0, done.stderr
    assert whole_output(tmp_path / "out") == whole_output(reference)
    records = [json.loads(path.read_text()) for path in (tmp_path / "out/logs").glob("*.json")]
    assert sorted((record["share"], record["shares"]) for record in records) == [(0, 2), (1, 2)]
    assert sum(record["shards"] for record in records) == len(shard_bytes(reference))


@pytest.mark.slow
def test_two_ranks_under_accelerate_launch_equal_one_process_in_every_case(runs, tmp_path):
    # One launch serves all the cases, since starting the ranks is what takes the time.
    script = tmp_path / "all_cases.py"
    script.write_text(
        "import sys, distcap\n"
        "for folder in sys.argv[1:]:\n"
        "    distcap.run(distcap.Job.from_file(f'{folder}/job.yaml', [f'output={folder}/two']))\n"
    )
    folders = [folder for folder, _ in runs.values()]
    done = commands.launch("accelerate", *TWO_RANKS, script, *folders)
    assert done.returncode == 0, done.stderr
    for folder in folders:
        assert whole_output(folder / "two") == whole_output(folder / "one")
        assert list((folder / "two/logs").glob("*-of-2.json"))


def remote_files(url, reference):
    fs, root = fsspec.url_to_fs(url, use_listings_cache=False)
    assert sorted(fs.ls(f"{root}/shards", detail=False)) == [
        f"{root}/shards/{name}" for name in shard_bytes(reference)
    ]
    return {
        name: fs.cat_file(f"{root}/{'shards/' * name.endswith('.tar')}{name}")
        for name in whole_output(reference)
    }


def test_s3_holds_the_same_bytes_as_a_disk(settings, reference, bucket):
    assert distcap.run(settings(f"{bucket}/a run"))
    assert remote_files(f"{bucket}/a run", reference) == whole_output(reference)


def test_any_other_filesystem_holds_the_same_bytes_but_is_warned_of(settings, reference, caplog):
    assert distcap.run(settings("memory://same-shards/out"))
    assert remote_files("memory://same-shards/out", reference) == whole_output(reference)
    assert "no exclusive create" in caplog.text


def test_no_shard_is_larger_than_asked(reference):
    sizes = [len(content) for content in shard_bytes(reference).values()]
    assert len(sizes) > 8
    assert 200_000 < max(sizes) <= 250_000


def test_keys_and_tokens_do_not_depend_on_the_cuts(settings, reference, tmp_path):
    distcap.run(settings(tmp_path, "shards.size=1", "capture.hooks=resid_pre.0", "data.max_docs=null"))
    ours, theirs = (
        [(sample["__key__"], sample["tokens.npy"].tolist()) for sample in read_samples(output)]
        for output in (tmp_path, reference)
    )
    assert ours == theirs
    assert [key for key, _ in ours] == [f"train-00000-{n:09d}" for n in range(len(shard_bytes(tmp_path)))]
