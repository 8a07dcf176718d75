import pickle

import numpy as np
import pytest
import torch

import distcap
from distcap.errors import DistcapError
from distcap.read.cells import typed
from tests.support.outputs import make_samples, write_output

HOOK = "resid_post.2"


def test_windows_are_equal_parts_of_each_sequence(acts, ragged):
    windows = pickle.loads(pickle.dumps(acts.windows(HOOK, parts=3)))
    expected = [part for rows in ragged.rows[HOOK] for part in np.split(rows[: len(rows) // 3 * 3], 3)]
    assert isinstance(windows, torch.utils.data.Dataset) and len(windows) == 450
    for window, rows in zip(windows, expected, strict=True):
        np.testing.assert_array_equal(window, rows)


def test_a_transform_is_applied_to_each_window(acts, ragged):
    rows = ragged.rows[HOOK][0]
    np.testing.assert_array_equal(acts.windows(HOOK, transform=torch.t)[0], rows[: len(rows) // 4].T)
    with pytest.raises(DistcapError, match="parts=0"):
        acts.windows(HOOK, parts=0)


@pytest.mark.parametrize("positions", ["last", "mean"])
def test_a_single_row_is_not_cut_into_empty_windows(tmp_path, positions):
    acts = distcap.load(write_output(tmp_path / "run", [6] * 3, positions=positions).url)
    with pytest.raises(DistcapError, match="Use parts=1"):
        acts.windows(HOOK)
    assert [window[:, 0].tolist() for window in acts.windows(HOOK, parts=1)] == [[0], [1], [2]]


def owner(sample, position):
    """The helper's second document opens with its BOS in the middle of the sequence."""
    docs = sample.json["docs"]
    return docs[-1] if position >= len(sample.input) // 2 else docs[0]


@pytest.mark.parametrize("positions", ["all", "content", "last"])
def test_a_row_leads_back_to_its_token_context_document_and_columns(tmp_path, positions):
    written = write_output(tmp_path / "run", [12, 3, 20, 9, 2, 15, 8], positions=positions, per_shard=3)
    acts, expected = distcap.load(written.url), []
    for i, sample in enumerate(written.samples):
        stored = range(len(sample.input)) if sample.positions is None else sample.positions
        expected += [(i, position, sample.input.tolist(), owner(sample, position)) for position in stored]
    for row, (sequence, position, tokens, doc) in enumerate(expected):
        origin = acts.locate(row, context=2)
        assert (origin.sequence, origin.position, origin.token) == (sequence, position, tokens[position])
        assert (origin.before, origin.after) == (tokens[:position][-2:], tokens[position + 1 : position + 3])
        assert (origin.doc, origin.columns) == (doc, doc["columns"])
    assert acts.column("label").tolist() == [doc["columns"]["label"] for *_, doc in expected]
    with pytest.raises(IndexError):
        acts.locate(len(expected))


def test_arrays_and_column_leave_out_the_same_special_rows(acts, ragged):
    x, y = acts.arrays(HOOK, skip_special=True), acts.column("label", skip_special=True)
    np.testing.assert_array_equal(x, ragged.stacked(HOOK)[~ragged.special])
    np.testing.assert_array_equal(y, acts.column("label")[~ragged.special])
    assert (x.dtype, y.dtype) == (np.float32, np.int64)


def test_a_mean_row_has_its_document_but_no_token(tmp_path):
    acts = distcap.load(write_output(tmp_path / "run", [10] * 6, positions="mean").url)
    origin = acts.locate(4)
    assert (origin.sequence, origin.position, origin.token, origin.doc["row"]) == (4, None, None, 8)
    assert acts.column("label").tolist() == [0, 2, 1, 0, 2, 1]


def test_a_mean_over_differently_labelled_documents_has_no_label(tmp_path):
    acts = distcap.load(write_output(tmp_path / "run", samples=make_samples([10]), positions="mean").url)
    assert acts.locate(0).doc is None
    with pytest.raises(DistcapError, match="pooled over several documents"):
        acts.column("label")


def test_a_column_is_none_where_a_document_lacks_it(tmp_path):
    write_output(tmp_path, samples=make_samples([2, 1], columns=lambda row: {"late": "x"} if row else {}))
    assert distcap.load(tmp_path).column("late").tolist() == [None, None, "x"]


def test_a_column_that_was_not_kept_is_refused(acts):
    with pytest.raises(DistcapError, match=r"Did you mean 'label'.*data\.keep"):
        acts.column("labels")


@pytest.mark.parametrize(
    ("values", "expected", "dtype"),
    [
        (["0", "1", "-3", " 4"], [0, 1, -3, 4], np.int64),
        (["0.5", 2, "1e3", ".25", "-1.3e-05"], [0.5, 2, 1000, 0.25, -0.000013], np.float64),
        ([True, False], [True, False], np.bool_),
        (["1", "cat"], ["1", "cat"], object),
        (["007", "12"], ["007", "12"], object),
        (["nan", "inf", "1_0"], ["nan", "inf", "1_0"], object),
        ([1, None], [1, None], object),
        ([[1, 2], [3, 4]], [[1, 2], [3, 4]], object),
        ([2**63, -1], [2**63, -1], object),
    ],
)
def test_a_column_is_numbers_only_if_all_of_it_is(values, expected, dtype):
    column = typed(values)
    assert (column.tolist(), column.dtype, column.shape) == (expected, dtype, (len(values),))


def test_labels_that_become_one_number_get_a_warning(caplog):
    typed(["1.10", "1.2", " 1.10", 1.2], "version")
    assert not caplog.text
    assert typed(["1.10", "1.2", "1.100"], "version").tolist() == [1.1, 1.2, 1.1]
    assert "'version' holds both '1.10' and '1.100'" in caplog.text
