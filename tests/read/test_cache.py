"""`load(url, cache=...)` on a real MinIO server, through a proxy that counts the traffic."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import distcap
from distcap.errors import DistcapError
from tests.support.outputs import noise, write_output


def fetched(proxy, part):
    return sum(exchange.reply_bytes for exchange in proxy.exchanges if part in exchange.path)


def epoch(acts, hook="h", **options):
    x, rows = zip(*acts.batches(hook, 128, with_rows=True, **options), strict=True)
    return torch.cat(x)[torch.cat(rows).argsort()].numpy()


def upload(minio, url, lengths, **options):
    return write_output(url, lengths, {"h": 256, "g": 256}, per_shard=4, options=minio.options, **options)


def test_later_epochs_and_loads_fetch_no_byte_again(minio, bucket, proxy, tmp_path):
    written = upload(minio, f"{bucket}/run", [100] * 8)
    acts = distcap.load(written.url, storage_options=proxy.options, cache=tmp_path)
    np.testing.assert_array_equal(epoch(acts, buffer="2MB"), written.stacked("h"))
    assert 1 <= fetched(proxy, "/shards/") / written.stacked("h").nbytes <= 1.1
    proxy.exchanges.clear()
    again = distcap.load(written.url, storage_options=proxy.options, cache=tmp_path)
    for reader in (acts, again, pickle.loads(pickle.dumps(acts))):
        np.testing.assert_array_equal(epoch(reader, seed=1, buffer="3MB"), written.stacked("h"))
    assert fetched(proxy, "/shards/") == fetched(proxy, "/receipts/") == 0


def test_a_grown_output_fetches_only_its_new_shards_and_a_replaced_one_all(minio, bucket, proxy, tmp_path):
    def written_over(name, lengths, stays=None, **options):
        written = write_output(tmp_path / name, lengths, {"h": 256, "g": 256}, per_shard=4, **options)
        if minio.fs.exists(f"{bucket}/run/receipts"):
            minio.fs.rm(f"{bucket}/run/receipts", recursive=True)
        for path in (tmp_path / name).rglob("*.*"):
            if path.is_file() and not (stays and path.name.endswith(stays)):
                minio.fs.put_file(str(path), f"{bucket}/run/{path.relative_to(tmp_path / name)}")
        proxy.exchanges.clear()
        acts = distcap.load(f"{bucket}/run", storage_options=proxy.options, cache=tmp_path / "cache")
        np.testing.assert_array_equal(epoch(acts), written.stacked("h"))
        return acts, {e.path[-5:] for e in proxy.exchanges if "/shards/" in e.path and e.method == "GET"}

    old, _ = written_over("first", [100] * 4)
    assert written_over("grown", [100] * 8, stays="0.tar")[1] == {"1.tar"}
    assert written_over("other", [100] * 8, values=noise)[1] == {"0.tar", "1.tar"}
    with pytest.raises(DistcapError, match="was replaced after it was loaded"):
        old.arrays("g")


def test_a_repaired_shard_is_fetched_again_and_no_other(minio, bucket, proxy, tmp_path, monkeypatch):
    written = upload(minio, f"{bucket}/run", [100] * 8)
    shard = min(minio.fs.ls(f"{bucket}/run/shards"))
    sound = minio.fs.cat_file(shard)
    at = sound.index(written.stacked("h")[3].tobytes())
    minio.fs.pipe_file(shard, sound[:at] + bytes(8) + sound[at + 8 :])
    old = distcap.load(written.url, storage_options=proxy.options, cache=tmp_path)
    assert (old.arrays("h") != written.stacked("h")).sum() == 2
    minio.fs.pipe_file(shard, sound)
    proxy.exchanges.clear()
    new = distcap.load(written.url, storage_options=proxy.options, cache=tmp_path)
    np.testing.assert_array_equal(new.arrays("h"), written.stacked("h"))
    assert fetched(proxy, "0.tar") > fetched(proxy, "1.tar") == 0
    monkeypatch.setattr("distcap.format.output.reader._VERSION_SECONDS", 0)
    np.testing.assert_array_equal(old.arrays("h"), written.stacked("h"))


def test_a_released_output_is_read_whole_from_the_cache(
    minio, bucket, proxy, released, released_url, tmp_path
):
    minio.fs.put(str(released_url), f"{bucket}/run", recursive=True)
    for _ in range(2):
        proxy.exchanges.clear()
        acts = distcap.load(f"{bucket}/run", storage_options=proxy.options, cache=tmp_path)
        np.testing.assert_array_equal(epoch(acts, "attn_out.0"), released.arrays("attn_out.0"))
        assert acts.frame().equals(released.frame())
    assert fetched(proxy, "/shards/") == 0


def test_a_cache_is_of_no_use_to_a_local_output(ragged, tmp_path, caplog):
    distcap.load(ragged.url, cache=tmp_path).arrays("mlp_in.1")
    assert "cache is ignored" in caplog.text
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("cache", [True, "", "s3://bucket/cache", Path(__file__)])
def test_a_cache_must_be_a_local_folder(ragged, cache):
    with pytest.raises(DistcapError, match=r"cache: .*folder"):
        distcap.load(ragged.url, cache=cache)
