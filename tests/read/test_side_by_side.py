import dataclasses

import numpy as np
import pytest

import distcap
from distcap.errors import DistcapError
from tests.support.outputs import make_samples, write_output

LENGTHS = [5, 30, 12, 9, 21] * 8


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_output(tmp_path_factory.mktemp("base") / "run", LENGTHS, {"h": 8}, per_shard=3, lanes=2)


@pytest.mark.parametrize("skip_special", [False, True])
def test_rows_are_aligned_whatever_the_shard_cuts(base, tmp_path, skip_special):
    chat = write_output(tmp_path / "chat", LENGTHS, {"h": 4, "g": 2}, per_shard=7, lanes=2)
    acts = distcap.load({"base": base.url, "chat": tmp_path / "chat"})
    expected = {"chat/g": chat.stacked("g"), "base/h": base.stacked("h"), "chat/h": chat.stacked("h")}
    assert acts.hooks == {"base/h": 8, "chat/h": 4, "chat/g": 2}
    seen = []
    for batch in acts.batches(list(expected), 16, buffer="20kB", skip_special=skip_special):
        rows = batch["base/h"][:, 0].long().numpy()
        for name, stored in expected.items():
            np.testing.assert_array_equal(batch[name], stored[rows])
        seen += rows.tolist()
    assert sorted(seen) == np.flatnonzero(~base.special | (not skip_special)).tolist()
    np.testing.assert_array_equal(acts[23]["base/h"], base.rows["h"][23])
    np.testing.assert_array_equal(acts[23]["chat/h"], chat.rows["h"][23])
    np.testing.assert_array_equal(acts.stats("chat/g").max, chat.stacked("g").max(axis=0))


def one_token_changed(samples):
    samples[17].input[3] += 1


def two_sequences_swapped(samples):
    samples[1], samples[6] = (dataclasses.replace(samples[i], ordinal=n) for i, n in ((6, 1), (1, 6)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (one_token_changed, "tokens or positions differ"),
        (two_sequences_swapped, "tokens or positions differ"),
        (list.pop, "they hold 40 and 39 sequences"),
    ],
)
def test_outputs_over_other_tokens_are_refused(base, tmp_path, change, message):
    samples = make_samples(LENGTHS)
    change(samples)
    other = write_output(tmp_path / "other", samples=samples, lanes=2)
    with pytest.raises(DistcapError, match=f"'base' .* and 'other' .*{message}"):
        distcap.load({"base": base.url, "other": other.url})


def test_outputs_of_other_positions_are_refused(tmp_path):
    last, mean = (write_output(tmp_path / kind, LENGTHS, positions=kind) for kind in ("last", "mean"))
    with pytest.raises(DistcapError, match="positions are last and mean"):
        distcap.load({"a": last.url, "b": mean.url})
    samples = make_samples(LENGTHS, "last")
    samples[9].positions[0] -= 1
    shifted = write_output(tmp_path / "shifted", samples=samples, positions="last")
    with pytest.raises(DistcapError, match="tokens or positions differ"):
        distcap.load({"a": last.url, "b": shifted.url})


def test_skip_special_is_refused_where_the_tokenizers_disagree_on_it(base, tmp_path):
    samples = make_samples(LENGTHS)
    samples[3].special[2] = True
    chat = write_output(tmp_path / "chat", None, {"h": 4}, samples=samples, lanes=2)
    acts = distcap.load({"base": base.url, "chat": chat.url})
    assert len(next(acts.batches(["base/h", "chat/h"]))["chat/h"]) == sum(LENGTHS)
    with pytest.raises(DistcapError, match="which tokens are special"):
        acts.batches(["base/h", "chat/h"], skip_special=True)
