"""Rows fit to train on: `skip_first`, `max_norm`, `covariance` and whitening."""

import itertools

import numpy as np
import pytest
import torch

import distcap
from distcap.errors import DistcapError
from tests.support.outputs import noise, write_output

LENGTHS = [1, 40, 3, 25, 2, 33] * 12
MIXER = np.random.default_rng(0).standard_normal((6, 6)).astype(np.float32)


def with_outliers(hook, first_row, count, width):
    """Correlated rows. Position 0 is huge, and so is position 5 of `h` or position 7 of `g`."""
    rows = noise(hook, first_row, count, width) @ MIXER + 3
    rows[[at for at in (0, 5 if hook == "h" else 7) if at < count]] += 1e5
    return rows


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    url = tmp_path_factory.mktemp("outliers") / "run"
    return write_output(url, LENGTHS, {"h": 6, "g": 6}, values=with_outliers, per_shard=7)


@pytest.fixture(scope="module")
def huge(written):
    return distcap.load(written.url)


POSITIONS = np.concatenate([np.arange(length) for length in LENGTHS])


def numbers(acts, hooks, size=32, **options):
    return [rows.tolist() for _, rows in acts.batches(hooks, size, with_rows=True, **options)]


def flat(batches):
    return sorted(itertools.chain(*batches))


def usual(rows, times):
    norms = np.linalg.norm(rows, axis=1)
    return norms <= times * np.median(norms)


@pytest.mark.parametrize("skip_special", [False, True])
def test_skip_first_keeps_ranks_even_and_start_exact(huge, written, skip_special):
    options = {"skip_first": 3, "skip_special": skip_special, "world_size": 3, "buffer": "20kB"}
    shares = [numbers(huge, "h", rank=rank, **options) for rank in range(3)]
    kept = (POSITIONS >= 3) & ~(written.special & skip_special)
    assert flat(itertools.chain(*shares)) == np.flatnonzero(kept).tolist()
    assert len({len(share) for share in shares}) == 1
    assert numbers(huge, "h", rank=1, start=5, **options) == shares[1][5:]


def test_skip_first_counts_positions_and_not_stored_rows(released):
    positions = np.concatenate([item["positions"] for item in released])
    assert len({int(item["positions"][1]) for item in released} - {1}) > 0
    for first in (1, 2, 4):
        served = flat(numbers(released, "resid_post.0", skip_first=first))
        assert served == np.flatnonzero(positions >= first).tolist()


def test_skip_first_is_refused_for_pooled_rows(tmp_path):
    with pytest.raises(DistcapError, match="pooled over positions"):
        distcap.load(write_output(tmp_path / "run", positions="mean").url).batches(
            "resid_post.2", skip_first=1
        )


@pytest.mark.parametrize("hooks", [["h"], ["h", "g"]])
@pytest.mark.parametrize("buffer", ["25kB", "2GB"])
def test_max_norm_leaves_whole_batches_of_the_usual_rows(huge, written, hooks, buffer):
    kept = np.flatnonzero(np.all([usual(written.stacked(hook), 10) for hook in hooks], axis=0))
    batches = list(huge.batches(hooks, 50, max_norm=10, epochs=2, buffer=buffer, with_rows=True))
    assert [len(rows) for _, rows in batches] == 2 * [*[50] * (len(kept) // 50), len(kept) % 50]
    rows = torch.cat([rows for _, rows in batches]).numpy()
    assert sorted(rows[: len(kept)]) == sorted(rows[len(kept) :]) == kept.tolist()
    for hook in hooks:
        np.testing.assert_array_equal(torch.cat([x[hook] for x, _ in batches]), written.stacked(hook)[rows])


def test_max_norm_gives_ranks_endless_whole_batches_of_their_own(huge, written):
    options = {"max_norm": 10, "epochs": None, "drop_last": True, "world_size": 2, "with_rows": True}
    shares = [
        np.array([rows for _, rows in itertools.islice(huge.batches("h", 100, rank=rank, **options), 20)])
        for rank in (0, 1)
    ]
    assert np.shape(shares) == (2, 20, 100)
    assert usual(written.stacked("h"), 10)[np.ravel(shares)].all()
    assert len(np.unique([share[:5] for share in shares])) == 1000


def test_endless_epochs_that_can_fill_no_batch_are_an_error(huge):
    with pytest.raises(DistcapError, match="cannot fill a batch of 1,200"):
        next(huge.batches("h", 1200, max_norm=10, epochs=None, drop_last=True))


@pytest.mark.parametrize(
    "hook", ["resid_post.0", "resid_post.1", "attn_out.0", "mlp_hidden.0", "mlp_hidden.1"]
)
def test_max_norm_covariance_and_top_work_on_every_released_store(released, hook):
    rows = np.concatenate([item[hook] for item in released])
    kept = np.flatnonzero(usual(rows, 1.05))
    assert 0 < len(kept) < len(rows)
    assert flat(numbers(released, hook, max_norm=1.05)) == kept.tolist()
    np.testing.assert_allclose(released.covariance(hook), np.cov(rows.T, bias=True), rtol=1e-5, atol=1e-12)
    np.testing.assert_array_equal(released.top(hook, 3)[1], np.argsort(-rows, axis=0, kind="stable")[:3].T)


def test_signs_and_logits_have_no_norm_but_may_ride_along(released):
    for hook in ("mlp_gate.0", "logits"):
        with pytest.raises(DistcapError, match="have no norm"):
            released.batches(hook, max_norm=2)
        alone = numbers(released, "resid_post.0", max_norm=1.05)
        assert numbers(released, [hook, "resid_post.0"], max_norm=1.05) == alone


@pytest.mark.parametrize("normalize", ["standard", "norm", "max", "whiten"])
@pytest.mark.parametrize("options", [{"skip_first": 6}, {"max_norm": 10}])
def test_normalize_uses_the_statistics_of_the_rows_served(huge, written, normalize, options):
    stored = written.stacked("h").astype(np.float64)
    x = stored[POSITIONS >= 6 if "skip_first" in options else usual(stored, 10)]
    _, spreads, directions = np.linalg.svd((x - x.mean(0)) / np.sqrt(len(x)), full_matrices=False)
    expected = {
        "standard": (x - x.mean(0)) / x.std(0),
        "norm": x * 6**0.5 / np.linalg.norm(x, axis=1).mean(),
        "max": x / x.max(0),
        "whiten": (x - x.mean(0)) @ directions.T / spreads @ directions,
    }[normalize]
    served = torch.cat(list(huge.batches("h", 100, shuffle=False, normalize=normalize, **options)))
    np.testing.assert_allclose(served, expected, atol=1e-4)


def test_whitening_does_not_blow_up_a_direction_without_variance(tmp_path):
    def centred(*shape):
        rows = noise(*shape)
        return rows - rows.mean(axis=1, keepdims=True)

    acts = distcap.load(write_output(tmp_path / "run", [50] * 4, {"h": 5}, values=centred).url)
    with torch.autocast("cpu"):
        served = next(acts.batches("h", normalize="whiten")).numpy()
    np.testing.assert_allclose(np.linalg.eigvalsh(np.cov(served.T, bias=True)), [0, 1, 1, 1, 1], atol=1e-4)


def test_float16_is_refused_only_if_a_served_row_overflows(huge):
    assert next(huge.batches("h", dtype=torch.float16, max_norm=10)).isfinite().all()
    with pytest.raises(DistcapError, match="ends at 65,504"):
        next(huge.batches("h", dtype=torch.float16, skip_first=1))


@pytest.mark.parametrize("skip_special", [False, True])
def test_covariance_is_numpys_whatever_the_mean(tmp_path, monkeypatch, skip_special):
    monkeypatch.setattr("distcap.read.sampler.batches._SCAN_BATCH_BYTES", 1000)
    written = write_output(tmp_path / "run", [30] * 9, {"h": 6}, values=lambda *s: noise(*s) @ MIXER + 1e6)
    rows = written.stacked("h")[~written.special | (not skip_special)]
    covariance = distcap.load(written.url).covariance("h", skip_special)
    np.testing.assert_allclose(covariance, np.cov(rows.T, bias=True), rtol=1e-5)


def test_a_sample_spans_the_output_and_is_the_same_on_every_rank(acts, ragged, monkeypatch):
    sampled = acts.covariance("resid_post.2", max_rows=300)
    # Channel 0 is the row's number, so the first 300 rows would have a hundredth of its variance.
    assert sampled[0, 0] == pytest.approx(len(ragged.special) ** 2 / 12, rel=0.05)
    assert not torch.equal(sampled, acts.covariance("resid_post.2"))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert torch.equal(sampled, acts.covariance("resid_post.2", max_rows=300))


def test_a_covariance_that_memory_cannot_hold_is_refused(tmp_path):
    acts = distcap.load(write_output(tmp_path / "run", [1], {"h": (2**20, "topk:1")}).url)
    with pytest.raises(DistcapError, match="not enough memory for the covariance"):
        acts.covariance("h")
