import io
import json
import tarfile

import numpy as np
import pandas as pd
import pytest

import distcap
from tests.support.outputs import make_samples, write_output


@pytest.mark.parametrize("skip_special", [False, True])
def test_a_line_says_where_its_row_came_from(acts, ragged, skip_special):
    lines = [
        (
            n,
            position,
            token,
            "notes.jsonl",
            0,
            row := 2 * n + (len(s.input) >= 8 and position >= len(s.input) // 2),
            row % 3,
        )
        for n, s in enumerate(ragged.samples)
        for position, token in enumerate(s.input.tolist())
        if not (skip_special and s.special[position])
    ]
    expected = pd.DataFrame(lines, columns=["sequence", "position", "token", "file", "byte", "row", "label"])
    pd.testing.assert_frame_equal(acts.frame(skip_special=skip_special), expected)


def test_empty_cells_of_numbers_are_nan_and_kept_columns_win(tmp_path):
    cells = {
        "score": ["1.5", "", None, "-2"],
        "token": ["a", "", "007", "b"],
        "id": [2**60 + 1, None, 3, 4],
        "tags": [[1], [2], None, [3]],
    }
    samples = make_samples([3] * 4, "last", columns=lambda i: {name: c[i // 2] for name, c in cells.items()})
    frame = distcap.load(write_output(tmp_path / "run", samples=samples, positions="last").url).frame()
    np.testing.assert_array_equal(frame["score"].to_numpy(), [1.5, np.nan, np.nan, -2])
    assert [frame[name].tolist() for name in ("token", "tags")] == [cells["token"], cells["tags"]]
    assert frame["id"][0] == 2**60 + 1 and pd.isna(frame["id"][1])
    assert frame["position"].tolist() == [2] * 4
    mine = pd.DataFrame({"row": [6, 4, 2, 0], "name": list("dcba")})
    assert frame.merge(mine, on="row", how="left")["name"].tolist() == list("abcd")


def test_a_pooled_row_has_only_what_its_documents_share(tmp_path):
    samples = make_samples([4, 10], columns=lambda i: {"label": i, "same": "x"})
    frame = distcap.load(write_output(tmp_path / "run", samples=samples, positions="mean").url).frame()
    assert frame[["position", "token"]].isna().all(axis=None)
    assert frame[["file", "row", "label"]].isna().to_numpy().tolist() == [[False] * 3, [True] * 3]
    assert frame["same"].tolist() == ["x", "x"]


def test_a_released_outputs_frame_agrees_with_its_tars(released, released_url):
    expected = []
    for shard in sorted(released_url.glob("shards/train-*")):
        with tarfile.open(shard) as tar:
            for key in (name.removesuffix(".json") for name in tar.getnames() if name.endswith(".json")):
                tokens, positions = (
                    np.lib.format.read_array(io.BytesIO(tar.extractfile(f"{key}.{name}.npy").read()))
                    for name in ("tokens", "positions")
                )
                docs = json.load(tar.extractfile(f"{key}.json"))["docs"]
                for at in positions:
                    (doc,) = (doc for doc in docs if doc["start"] <= at < doc["end"])
                    expected.append([at, tokens[at], doc["file"], doc["row"]])
    assert released.frame()[["position", "token", "file", "row"]].to_numpy().tolist() == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-01-02", "2024-01-03 10:00:00"],
        [2**64 + 1, 3],
        [2**60 + 1, None],
        [True, None],
        [1, "one"],
        [True, "yes"],
        [{"a": 1}, {"b": 2}],
        [[1], [2.5]],
        [[None, None], [None, 1]],
        ["é\0🙂", "two\nlines"],
        ["\ud800", "a"],
        ["\udc00", "a"],
        [0.1 + 0.2, float("inf")],
        [None, None],
        [json.loads("[" * 300 + "]" * 300), "a"],
    ],
    ids=lambda cells: ascii(cells)[:30],
)
def test_kept_values_come_back_as_they_were_stored(tmp_path, cells):
    samples = make_samples([3, 3], "last", columns=lambda i: {"kept": cells[i // 2]})
    acts = distcap.load(write_output(tmp_path, samples=samples, positions="last", per_shard=2).url)
    assert ascii(acts.column("kept").tolist()) == ascii(cells)
