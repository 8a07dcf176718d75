"""Every store, by every way of reading; statistics; and normalisation."""

import numpy as np
import pytest
import torch

import distcap
from distcap.errors import DistcapError
from tests.support.outputs import noise, write_output

WIDTH = 45  # Neither 8 nor 32 divides it.
STORES = {name: name for name in ("float32", "float16", "bfloat16", "int8", "sign")} | {"topk": "topk:6"}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    hooks = {name: (WIDTH, store) for name, store in STORES.items()} | {"logits": (WIDTH, "topk:4")}
    return write_output(tmp_path_factory.mktemp("stores") / "run", [9, 1, 14, 20] * 4, hooks, values=noise)


@pytest.fixture(scope="module")
def stores(written):
    return distcap.load(written.url)


def by_batches(acts, hook):
    batches, rows = zip(*acts.batches(hook, 10, buffer="30kB", with_rows=True), strict=True)
    return torch.cat(batches)[torch.cat(rows).argsort()]


WAYS = {
    "items": lambda acts, hook: torch.cat([item[hook] for item in acts]),
    "batches": by_batches,
    "windows": lambda acts, hook: torch.cat(list(acts.windows(hook, parts=1))),
    "arrays": lambda acts, hook: torch.from_numpy(acts.arrays(hook)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("hook", STORES)
def test_each_store_decodes_to_the_rows_that_went_in(stores, written, hook, way):
    got, rows = WAYS[way](stores, hook), torch.from_numpy(written.stacked(hook))
    if hook == "sign":
        rows = rows > 0
    if hook == "topk":
        rows = rows * (rows.abs() >= rows.abs().topk(6).values[:, -1:])
    rtol = {"float16": 2**-11, "bfloat16": 2**-7}.get(hook, 0)
    atol = {"float16": 1e-7, "int8": float(rows.float().abs().max()) / 254}.get(hook, 0)
    torch.testing.assert_close(got, rows, rtol=rtol, atol=atol)


def test_logits_stay_a_pair_of_values_and_indices(stores, written):
    expected = torch.from_numpy(written.stacked("logits")).topk(4)
    batch = next(stores.batches(["logits", "sign"], 1000, shuffle=False))["logits"]
    for got, count in ((batch, 176), (stores[0]["logits"], 9), (stores.windows("logits", 3)[0], 3)):
        torch.testing.assert_close(got.values, expected.values[:count], rtol=0, atol=0)
        torch.testing.assert_close(got.indices, expected.indices[:count])
    values, indices = stores.arrays("logits")
    np.testing.assert_array_equal(np.take_along_axis(written.stacked("logits"), indices, 1), values)


@pytest.mark.parametrize("hook", STORES)
def test_dtype_is_applied_to_every_store(stores, hook):
    expected = next(stores.batches(hook, 50)).to(torch.bfloat16)
    torch.testing.assert_close(next(stores.batches(hook, 50, dtype=torch.bfloat16)), expected, rtol=0, atol=0)
    assert stores.windows(hook, dtype=torch.float64)[0].dtype == torch.float64


def test_a_dtype_that_the_rows_served_would_overflow_is_refused(tmp_path):
    def huge_bos(hook, first, count, width):
        return np.tile(np.float32([[-70_000], [3], [5]]), width)

    acts = distcap.load(write_output(tmp_path / "run", [3] * 4, {"h": 2}, values=huge_bos).url)
    for read in (acts.batches, acts.windows):
        with pytest.raises(DistcapError, match=r"reaches 70,000, and torch\.float16 ends at 65,504"):
            read("h", 3, dtype=torch.float16)
    for way_out in ({"skip_special": True}, {"normalize": "standard"}, {"dtype": torch.bfloat16}):
        assert next(acts.batches("h", **{"dtype": torch.float16} | way_out)).isfinite().all()


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_batches_arrive_on_the_device(stores, device):
    plain = next(stores.batches(["bfloat16", "int8"], 50, device=device, normalize="standard"))
    pair = next(stores.batches("logits", 50, device=device))
    assert {tensor.device.type for tensor in (*plain.values(), *pair)} == {device}


@pytest.mark.parametrize("hook", ["sign", "logits"])
def test_signs_and_logits_are_not_normalised(stores, hook):
    with pytest.raises(DistcapError, match="cannot be normalised"):
        stores.batches(hook, normalize="standard")


def awkward(hook, first_row, count, width):
    """A mean of 1e4 with a spread of 1, a channel below zero, a constant zero, and huge first rows."""
    rows = noise(hook, first_row, count, width)
    rows[0, 3:] += 100
    rows[:, 0] += 1e4
    rows[:, 1] = -1 - abs(rows[:, 1])
    rows[:, 2] = 0
    return rows


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    return write_output(
        tmp_path_factory.mktemp("skewed") / "run", range(1, 50), {"h": 6}, values=awkward, lanes=3
    )


def served(written, skip_special):
    return written.stacked("h")[~written.special | (not skip_special)].astype(np.float64)


@pytest.mark.parametrize("skip_special", [False, True])
def test_statistics_equal_numpys_over_the_stored_rows(skewed, skip_special):
    stats, rows = distcap.load(skewed.url).stats("h", skip_special=skip_special), served(skewed, skip_special)
    assert stats.count == len(rows)
    assert stats.mean_norm == pytest.approx(np.linalg.norm(rows, axis=1).mean())
    np.testing.assert_allclose(stats.share_positive, (rows > 0).mean(axis=0), rtol=1e-6)
    for field in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(getattr(stats, field), getattr(rows, field)(axis=0), rtol=1e-6)


def safely(scale):
    return np.where(scale > 0, scale, 1)


NORMALISED = {
    "max": lambda x: x / safely(x.max(axis=0)),
    "standard": lambda x: (x - x.mean(axis=0)) / safely(x.std(axis=0)),
    "norm": lambda x: x * np.sqrt(6) / np.linalg.norm(x, axis=1).mean(),
    "sample": lambda x: (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True),
}


@pytest.mark.parametrize("skip_special", [False, True])
@pytest.mark.parametrize("normalize", NORMALISED)
def test_normalize_uses_the_statistics_of_the_rows_served(skewed, normalize, skip_special):
    batches = distcap.load(skewed.url).batches(
        "h", 99, shuffle=False, normalize=normalize, skip_special=skip_special
    )
    expected = NORMALISED[normalize](served(skewed, skip_special))
    # Near 1e4, float32 itself is only good to 5e-4.
    np.testing.assert_allclose(
        torch.cat(list(batches)), expected, 1e-5, 1e-3 if normalize == "standard" else 1e-7
    )


def test_a_window_is_normalised_as_a_whole(skewed):
    acts, rows = distcap.load(skewed.url), skewed.rows["h"][19][10:].astype(np.float64)
    np.testing.assert_allclose(
        acts.windows("h", 2, normalize="sample")[39], (rows - rows.mean()) / rows.std(), 1e-5
    )
    highest = safely(skewed.stacked("h").max(axis=0))
    np.testing.assert_allclose(acts.windows("h", 2, normalize="max")[39], rows / highest, 1e-5)


@pytest.mark.parametrize("normalize", NORMALISED)
def test_rows_of_zeros_stay_zeros(tmp_path, normalize):
    written = write_output(tmp_path / "run", [4], {"h": 3}, values=lambda *arguments: 0 * noise(*arguments))
    assert next(distcap.load(written.url).batches("h", normalize=normalize)).eq(0).all()
