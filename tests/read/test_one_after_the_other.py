import pickle

import numpy as np
import pytest
import torch

import distcap
from distcap.errors import DistcapError
from tests.support.outputs import make_samples, noise, write_output


def shifted(by):
    return lambda *shape: noise(*shape) * (1 + by) + by


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    shapes = [([5, 30, 12] * 5, "float32"), ([9, 1] * 4, "float16"), ([21] * 6, "float32")]
    return [
        write_output(
            folder / str(n),
            None,
            {"h": (6, store), "g": 2},
            samples=make_samples(lengths, seed=n),
            values=shifted(n),
        )
        for n, (lengths, store) in enumerate(shapes)
    ]


@pytest.fixture(scope="module")
def joined(parts):
    return distcap.load([part.url for part in parts])


def expected(parts, hook, skip_special=False):
    rows = [part.stacked(hook) for part in parts]
    if hook == "h":
        rows[1] = rows[1].astype(np.float16)
    return np.concatenate(rows)[~np.concatenate([part.special for part in parts]) | (not skip_special)]


@pytest.mark.parametrize("hook", ["h", "g"])
@pytest.mark.parametrize("skip_special", [False, True])
def test_rows_follow_each_other_and_statistics_are_merged(parts, joined, hook, skip_special):
    rows = expected(parts, hook, skip_special)
    np.testing.assert_array_equal(joined.arrays(hook, skip_special=skip_special), rows)
    stats = joined.stats(hook, skip_special=skip_special)
    assert stats.count == len(rows)
    assert stats.mean_norm == pytest.approx(np.linalg.norm(rows, axis=1).mean(), rel=1e-5)
    np.testing.assert_allclose(
        [stats.mean, stats.std, stats.min, stats.max, stats.share_positive],
        [rows.mean(0), rows.std(0), rows.min(0), rows.max(0), (rows > 0).mean(0)],
        atol=1e-5,
    )


def test_batches_mix_all_outputs_and_ranks_serve_each_row_once(parts, joined):
    options = {"skip_special": True, "with_rows": True, "world_size": 2, "buffer": "20kB"}
    served = [pair for rank in (0, 1) for pair in joined.batches(["h", "g"], 40, rank=rank, **options)]
    rows = torch.cat([rows for _, rows in served]).numpy()
    assert sorted(rows) == np.flatnonzero(~np.concatenate([part.special for part in parts])).tolist()
    for hook in ("h", "g"):
        np.testing.assert_array_equal(torch.cat([x[hook] for x, _ in served]), expected(parts, hook)[rows])
    assert rows[:40].min() < len(parts[0].special) < len(parts[0].special) + 40 < rows[:40].max()


def test_sequences_windows_and_origins_are_numbered_through_all_outputs(parts, joined):
    samples = [sample for part in parts for sample in part.samples]
    assert [item["tokens"].tolist() for item in joined] == [sample.input.tolist() for sample in samples]
    np.testing.assert_array_equal(joined[15]["h"], parts[1].rows["h"][0].astype(np.float16))
    windows = pickle.loads(pickle.dumps(joined.windows("h", 3)))
    np.testing.assert_array_equal(windows[-2], parts[2].rows["h"][-1][7:14])
    origin = joined.locate(len(parts[0].special) + 3)
    assert (origin.sequence, origin.position, origin.token) == (15, 3, samples[15].input[3])
    alone = [distcap.load(part.url).column("label") for part in parts]
    np.testing.assert_array_equal(joined.column("label"), np.concatenate(alone))
    assert joined.frame()["sequence"].tolist() == [n for n, s in enumerate(samples) for _ in s.input]


def test_an_empty_output_adds_nothing(parts, tmp_path):
    empty = write_output(tmp_path / "run", [4], {"h": 6, "g": 2}, finish=False)
    next((tmp_path / "run/shards").iterdir()).unlink()
    acts = distcap.load([empty.url, parts[0].url, empty.url], partial=True)
    assert acts.stats("h").count == len(acts.frame()) == sum(map(len, acts.batches("h"))) == 235
    assert distcap.load(empty.url, partial=True).frame().shape == (0, 6)


def test_lists_go_side_by_side_only_in_the_same_order(parts):
    urls = [part.url for part in parts]
    both = distcap.load({"a": urls, "b": urls})
    np.testing.assert_array_equal(both.arrays("b/g"), expected(parts, "g"))
    for other, message in ((urls[::-1], "they hold 15 and 6 sequences"), (urls[:2], "list 3 and 2")):
        with pytest.raises(DistcapError, match=message):
            distcap.load({"a": urls, "b": other})


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"h": 6}, "has the hook 'g'"),
        ({"h": 7, "g": 2}, "widths 6 and 7"),
        ({"h": (6, "sign"), "g": 2}, "stored as float32 and as sign"),
    ],
)
def test_outputs_whose_hooks_disagree_are_refused(parts, tmp_path, hooks, message):
    with pytest.raises(DistcapError, match=message):
        distcap.load([parts[0].url, write_output(tmp_path / "run", [4], hooks).url])


def test_a_released_output_twice_has_its_rows_twice(released, released_url):
    twice = distcap.load([released_url, released_url])
    for hook in released.hooks.keys() - {"logits"}:
        rows = np.concatenate([item[hook] for item in released] * 2)
        np.testing.assert_array_equal(twice.arrays(hook), rows)
    rows = twice.arrays("resid_post.0")
    np.testing.assert_allclose(twice.stats("resid_post.0").std, rows.std(0), rtol=1e-4)
