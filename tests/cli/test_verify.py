import json
import shutil
import tarfile
from dataclasses import replace

import pytest
import transformers

from distcap import DistcapError
from distcap.model.capturer import Capturer
from distcap.storage.local import LocalFolder
from tests.support.commands import distcap
from tests.support.jobs import log_versions, read_manifest, shard_bytes


def shard(number):
    return f"shards/train-00000-{number:06d}.tar"


def flip_a_bit(path, at=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if at is None else at] ^= 1
    path.write_bytes(content)


def cut_at_a_member(path):
    with tarfile.open(path) as archive:
        boundary = archive.getmembers()[4].offset
    path.write_bytes(path.read_bytes()[:boundary])


def receipt(output, number, suffix="json"):
    return next(output.glob(f"receipts/train-00000/{number:06d}.*.{suffix}"))


def edit_json(path, change):
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))


def shift_an_offset(record):
    record["members"]["resid_post.1.npy"]["offsets"][1] += 4


DAMAGE = {
    "flipped bit": (lambda out: flip_a_bit(out / shard(1)), shard(1), "checksum"),
    "cut tar": (lambda out: cut_at_a_member(out / shard(2)), shard(2), "its receipt says"),
    "deleted shard": (lambda out: (out / shard(3)).unlink(), shard(3), "is missing"),
    "deleted receipt": (lambda out: receipt(out, 4).unlink(), shard(4), "no receipt"),
    "garbled receipt": (lambda out: receipt(out, 5).write_text("{"), shard(5), "is damaged"),
    "wrong offset": (lambda out: edit_json(receipt(out, 6), shift_an_offset), shard(6), "do not add up"),
    "lost statistics": (lambda out: receipt(out, 7, "safetensors").unlink(), shard(7), "is missing"),
    "flipped moment": (lambda out: flip_a_bit(receipt(out, 8, "safetensors")), shard(8), "checksum"),
    "stray file": (lambda out: (out / "shards/notes.txt").write_text("x"), "shards/notes.txt", "not one of"),
    "garbled manifest": (lambda out: (out / "manifest.json").write_text("[]"), "manifest.json", "is damaged"),
    "edited manifest": (
        lambda out: edit_json(out / "manifest.json", lambda manifest: manifest["shards"].pop()),
        "manifest.json",
        "add up to",
    ),
    "flipped statistics": (lambda out: flip_a_bit(out / "stats.npz", 250), "stats.npz", "is damaged"),
    "garbled lane end": (
        lambda out: (out / "receipts/lanes/train-00000.end.json").write_text(""),
        "receipts/lanes/train-00000.end.json",
        "is damaged",
    ),
}


@pytest.fixture
def output(reference, tmp_path):
    return shutil.copytree(reference, tmp_path / "out")


def problems(*arguments):
    done = distcap("verify", *arguments, "--json")
    found = {problem["path"]: problem["problem"] for problem in json.loads(done.stdout)["problems"]}
    assert done.returncode == (1 if found else 0)
    return found


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_found_and_healed_by_repair_and_rerun(output, reference, job_file, name):
    damage, path, message = DAMAGE[name]
    damage(output)
    found = problems(output)
    assert list(found) == [path]
    assert message in found[path]

    assert "live ranks" in distcap("verify", output, "--repair").stderr
    assert not (output / "manifest.json").exists()
    assert distcap("generate", job_file).returncode == 0
    assert problems(output) == {}
    assert shard_bytes(output) == shard_bytes(reference)
    assert read_manifest(output) == read_manifest(reference)


def test_a_lane_end_that_comes_too_early_does_not_shorten_the_healed_output(output, reference, job_file):
    edit_json(output / "receipts/lanes/train-00000.end.json", lambda end: end.update(shards=3))
    assert "receipts/lanes/train-00000.end.json" in problems(output, "--repair")
    assert distcap("generate", job_file).returncode == 0
    assert read_manifest(output) == read_manifest(reference)


def test_no_manifest_promises_a_shard_that_went_after_its_lane_was_summarised(output, reference, job_file):
    for path in ("manifest.json", "stats.npz", shard(3)):
        (output / path).unlink()
    for command in ("merge", "status"):
        done = distcap(command, output)
        assert (done.returncode, shard(3) in done.stdout, "lost 1 finished" in done.stderr) == (1, True, True)
    assert not (output / "manifest.json").exists()
    assert list(problems(output, "--repair")) == [shard(3)]
    assert distcap("generate", job_file).returncode == 0
    assert shard_bytes(output) == shard_bytes(reference)


def test_repair_lists_the_damage_where_uploads_may_not_be_listed(output, monkeypatch):
    def deny(*_):
        raise DistcapError("access is denied")

    monkeypatch.setattr(LocalFolder, "clear_staging", deny)
    flip_a_bit(output / shard(1))
    assert list(problems(output, "--repair")) == [shard(1)]


def test_every_bad_shard_is_listed_and_kept_aside(output):
    for name in ("flipped bit", "cut tar", "deleted shard", "deleted receipt"):
        DAMAGE[name][0](output)
    flipped = (output / shard(1)).read_bytes()
    listed = distcap("verify", output, "--repair").stdout
    assert [line.partition(":")[0] for line in listed.splitlines()[:4]] == [shard(n) for n in (1, 2, 3, 4)]
    assert next(output.glob(f"damaged/*/{shard(1)}")).read_bytes() == flipped


def test_repair_leaves_a_sound_output_complete(output):
    (output / ".staging").mkdir(exist_ok=True)
    (output / ".staging/left-behind.tar.part").write_text("x")
    assert distcap("verify", output, "--repair").returncode == 0
    assert (output / "manifest.json").exists()
    assert not list(output.glob(".staging/*"))


def test_an_unfinished_job_is_not_damage(job_file, tmp_path):
    distcap("generate", job_file, "--task", "0/2")
    assert problems(tmp_path / "out", "--recompute", 2) == {}


def test_a_rank_refuses_a_shard_without_a_receipt(job_file, tmp_path):
    distcap("generate", job_file, "--task", "0/2")
    receipt(tmp_path / "out", 0).unlink()
    done = distcap("generate", job_file)
    assert (done.returncode, "verify --repair" in done.stderr) == (1, True)


def test_repair_on_s3_heals_and_clears_only_this_jobs_uploads(job_file, reference, bucket, minio):
    output, fs, name = f"{bucket}/out", minio.fs, bucket.removeprefix("s3://")
    fs.put(f"{reference}/", output, recursive=True)
    fs.pipe(f"{output}/{shard(1)}", fs.cat(f"{output}/{shard(1)}")[:-2048] + bytes([1]) * 2048)
    fs.rm(f"{output}/{shard(3)}")
    for key in (f"out/{shard(9)}", f"out2/{shard(9)}"):
        upload = fs.call_s3("create_multipart_upload", Bucket=name, Key=key)["UploadId"]
    assert list(problems(output, "--repair")) == [shard(1), shard(3)]
    assert [u["Key"] for u in fs.call_s3("list_multipart_uploads", Bucket=name)["Uploads"]] == [
        f"out2/{shard(9)}"
    ]
    # MinIO lists every bucket's uploads, so other tests would see this one.
    fs.call_s3("abort_multipart_upload", Bucket=name, Key=key, UploadId=upload)
    assert distcap("generate", job_file, f"output={output}").returncode == 0
    assert json.loads(fs.cat(f"{output}/manifest.json")) == read_manifest(reference)


def test_recompute_passes_right_rows(output):
    done = distcap("verify", output, "--recompute", 5)
    assert (done.returncode, "recomputed 5 samples" in done.stdout) == (0, True)


def test_recompute_finds_wrong_rows_behind_a_right_checksum(job_file, tmp_path, monkeypatch):
    capture = Capturer.capture

    def of_reversed_tokens(self, samples):
        for batch in capture(self, [replace(sample, input=sample.input[::-1].copy()) for sample in samples]):
            batch.samples = [samples[index] for index in batch.indices]
            yield batch

    with monkeypatch.context() as patch:
        patch.setattr(Capturer, "capture", of_reversed_tokens)
        distcap("generate", job_file, "data.max_docs=4")
    assert problems(tmp_path / "out") == {}
    assert "resid_post.1" in problems(tmp_path / "out", "--recompute", 1)[shard(0)]

    assert "ranks wrote" not in distcap("verify", tmp_path / "out", "--recompute", 1).stderr
    log_versions(tmp_path / "out", transformers="4.0", pillow="1.0")
    said = distcap("verify", tmp_path / "out", "--recompute", 1).stderr
    assert f"with transformers 4.0 (here {transformers.__version__}). " in said


def test_recompute_runs_no_code_that_only_the_output_names(job_file, tmp_path, monkeypatch):
    overrides = ["model.trust_remote_code=true", "data.max_docs=2"]
    distcap("generate", job_file, *overrides)
    with monkeypatch.context() as patch:
        patch.setattr(
            "distcap.format.output.verify.verify_output", lambda *_: pytest.fail("refused too late")
        )
        refused = distcap("verify", tmp_path / "out", "--recompute", 1)
    assert (refused.returncode, "Give its job file" in refused.stderr) == (2, True)
    assert problems(job_file, *overrides, "--recompute", 1) == {}
