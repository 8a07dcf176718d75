"""Reading from a real MinIO server, through a proxy that counts the traffic."""

import itertools
import json
import re
import shutil
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
import torch

import distcap
from distcap.errors import DistcapError
from tests.support.outputs import write_output

EIGHT = [f"resid_post.{layer}" for layer in range(8)]


@pytest.fixture(scope="module")
def eight(minio):
    """Eight hooks, in members of 64 KiB."""
    url = f"{minio.new_bucket()}/run"
    return write_output(url, [64] * 40, dict.fromkeys(EIGHT, 256), per_shard=16, options=minio.options)


def moved(proxy, part=""):
    return [
        exchange.reply_bytes
        for exchange in proxy.exchanges
        if part in exchange.path and exchange.method == "GET"
    ]


def in_order(batches):
    rows = torch.cat(list(batches)).numpy()
    return rows[np.argsort(rows[:, 0])]


@pytest.mark.parametrize("buffer", ["2GB", "2MB"])
def test_one_hook_of_eight_moves_little_more_than_its_own_bytes(eight, proxy, buffer):
    acts = distcap.load(eight.url, storage_options=proxy.options)
    np.testing.assert_array_equal(
        in_order(acts.batches(EIGHT[3], 128, buffer=buffer)), eight.stacked(EIGHT[3])
    )
    assert 1 <= sum(moved(proxy)) / eight.stacked(EIGHT[3]).nbytes <= 1.2


def test_ranks_and_start_keep_an_epoch_exact(eight, minio):
    acts = distcap.load(eight.url, storage_options=minio.options)
    options = {"world_size": 2, "buffer": "3MB", "skip_special": True}
    batches = [
        *itertools.islice(acts.batches(EIGHT[:2], 100, rank=0, **options), 7),
        *acts.batches(EIGHT[:2], 100, rank=0, start=7, **options),
        *acts.batches(EIGHT[:2], 100, rank=1, **options),
    ]
    for hook in EIGHT[:2]:
        np.testing.assert_array_equal(in_order(b[hook] for b in batches), eight.stacked(hook)[~eight.special])


def test_an_output_on_s3_joins_one_on_a_disk(eight, minio, tmp_path):
    local = write_output(tmp_path / "run", [64] * 40, {"h": 3}, per_shard=7)
    acts = distcap.load({"near": local.url, "far": eight.url}, storage_options=minio.options)
    batches = list(acts.batches(["near/h", f"far/{EIGHT[1]}"], 128, buffer="3MB"))
    assert all(torch.equal(*(rows[:, 0] for rows in batch.values())) for batch in batches)
    np.testing.assert_array_equal(in_order(batch["near/h"] for batch in batches), local.stacked("h"))


def test_a_buffer_too_small_to_mix_long_runs_warns(eight, minio, caplog):
    acts = distcap.load(eight.url, storage_options=minio.options)
    acts.batches(EIGHT[0], 128)
    assert "mixes better" not in caplog.text
    acts.batches(EIGHT[0], 128, buffer="2MB")
    assert "a larger buffer mixes better" in caplog.text


@pytest.mark.slow
def test_short_sequences_are_fetched_in_longer_runs_and_mix_as_well(minio, proxy, monkeypatch):
    monkeypatch.setattr("distcap.read.sampler.batches._REMOTE_RUN_BYTES", 1)
    monkeypatch.setattr("distcap.read.rows._TINY_REMOTE", 1)
    monkeypatch.setattr("distcap.read.rows.GAP_BYTES", 4096)
    url = f"{minio.new_bucket()}/run"
    write_output(url, [4] * 2600, {"h": 512}, per_shard=1300, options=minio.options)
    acts = distcap.load(url, storage_options=proxy.options)
    # The second of two fills, so that nothing else is being read.
    ((_, rows),) = acts.batches("h", 5200, buffer="60MB", start=1, with_rows=True)
    assert len(set((rows // 4).tolist())) >= 1280
    assert np.histogram(rows, 10, (0, 10_400))[0].min() > 400
    assert len(moved(proxy, "/shards/")) <= 270


def test_tiny_members_are_read_in_whole_stretches(minio, proxy):
    url, hooks = f"{minio.new_bucket()}/run", dict.fromkeys(EIGHT, 256)
    written = write_output(url, [9] * 400, hooks, positions="last", per_shard=200, options=minio.options)
    acts = distcap.load(url, storage_options=proxy.options)
    np.testing.assert_array_equal(in_order(acts.batches(EIGHT[5], 64)), written.stacked(EIGHT[5]))
    assert len(acts.column("label")) == 400
    assert len(moved(proxy, "/shards/")) == 4


def test_a_window_fetches_only_its_own_rows(eight, proxy):
    window = distcap.load(eight.url, storage_options=proxy.options).windows(EIGHT[2], parts=4)[4 * 20 + 1]
    np.testing.assert_array_equal(window, eight.rows[EIGHT[2]][20][16:32])
    assert moved(proxy, "/shards/") == [16 * 256 * 4]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
def test_windows_work_in_forked_dataloader_workers(eight, minio):
    windows = distcap.load(eight.url, storage_options=minio.options).windows(EIGHT[0], parts=2)
    windows[0]  # So that the workers inherit a filesystem that is in use.
    loader = torch.utils.data.DataLoader(
        windows, 8, num_workers=2, multiprocessing_context="fork", timeout=120
    )
    np.testing.assert_array_equal(torch.cat(list(loader)).flatten(0, 1), eight.stacked(EIGHT[0]))
    np.testing.assert_array_equal(windows[1], eight.rows[EIGHT[0]][0][32:])


@pytest.mark.parametrize("case", ["plain", "refused", "other options", "proxy"])
def test_presigned_urls_carry_the_rows_unless_they_fail_or_would_ignore_a_setting(
    eight, proxy, monkeypatch, case
):
    options = proxy.options | ({"config_kwargs": {"read_timeout": 30}} if case == "other options" else {})
    if case == "refused":
        proxy.fault = lambda method, path: 403 if "X-Amz-Signature" in path else None
    if case == "proxy":
        monkeypatch.setattr("urllib.request.getproxies", lambda: {"http": proxy.url})
        monkeypatch.setattr("urllib.request.proxy_bypass", lambda host: False)
    acts = distcap.load(eight.url, storage_options=options)
    np.testing.assert_array_equal(
        acts.arrays(EIGHT[0], skip_special=True), eight.stacked(EIGHT[0])[~eight.special]
    )
    assert sum(moved(proxy, "X-Amz-Signature")) == (sum(moved(proxy, "/shards/")) if case == "plain" else 0)


def test_passing_faults_lose_no_row(eight, proxy):
    faults = iter([503, None, "cut", None, 500])
    acts = distcap.load(eight.url, storage_options=proxy.options)
    proxy.fault = lambda method, path: next(faults, None) if "/shards/" in path and method == "GET" else None
    np.testing.assert_array_equal(in_order(acts.batches(EIGHT[0])), eight.stacked(EIGHT[0]))
    assert {exchange.fault for exchange in proxy.exchanges} == {None, 503, "cut", 500}


@pytest.mark.parametrize("state", ["missing", "cut short"])
def test_a_cut_or_missing_object_is_an_error(minio, bucket, state):
    shard = write_output(f"{bucket}/run").url + "/shards/train-00000-000001.tar"
    minio.fs.rm_file(shard) if state == "missing" else minio.fs.pipe_file(
        shard, minio.fs.cat_file(shard, 0, 4096)
    )
    with pytest.raises(DistcapError, match=f"{shard} is {state}"):
        list(distcap.load(f"{bucket}/run").batches("resid_post.2"))


def test_any_fsspec_url_can_be_read(ragged, tmp_path):
    archive = shutil.make_archive(tmp_path / "run", "zip", Path(ragged.url).parent)
    acts = distcap.load("zip://run", storage_options={"fo": archive})
    np.testing.assert_array_equal(in_order(acts.batches("mlp_in.1")), ragged.stacked("mlp_in.1"))


@pytest.mark.slow
def test_the_first_batch_of_50_000_shards_takes_few_receipts_and_long_requests(minio, proxy, tmp_path):
    hook, bucket = "resid_post.2", minio.new_bucket()
    local = Path(write_output(tmp_path / "run", [256] * 4, {hook: 1792, "other": 64}).url)
    manifest = json.loads((local / "manifest.json").read_text())
    receipt = json.loads(next(local.glob("receipts/train-00000/*.json")).read_text())
    (entry,) = manifest["shards"]
    manifest["shards"] = [entry | {"path": f"shards/train-00000-{n:06d}.tar"} for n in range(50_000)]
    manifest["totals"]["train"]["sequences"] *= 50_000
    minio.fs.pipe_file(f"{bucket}/manifest.json", json.dumps(manifest).encode())
    tar, created = (local / entry["path"]).read_bytes(), set()

    def create_on_demand(method, path):
        path = unquote(path.partition("?")[0])
        if path not in created and (number := re.search(r"[-/](\d{6})\.", path)):
            of_shard = json.dumps(receipt | {"shard": manifest["shards"][int(number[1])]}).encode()
            minio.fs.pipe_file(path, tar if path.endswith(".tar") else of_shard)
            created.add(path)

    acts = distcap.load(bucket, storage_options=proxy.options)
    proxy.exchanges.clear()
    proxy.fault = create_on_demand
    # Begun at the last batch, so that no read is still under way when the test ends.
    last = 50_000 * (1024 - entry["special_rows"]) // 500 - 1
    ((batch, rows),) = acts.batches(hook, 500, buffer="60MB", skip_special=True, start=last, with_rows=True)
    assert batch[:, 0].tolist() == (rows % 1024).tolist()
    assert rows.max() - rows.min() > 0.5 * 50_000 * 1024
    assert len(moved(proxy, "/receipts/")) < 50
    assert np.mean(moved(proxy)) >= 256 * 1024
