"""`batches` inside a DataLoader's workers."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import distcap

HOOK = "resid_post.2"

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")


class Batches(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return (batch[:, 0].long().tolist() for batch in self.make())


def through_workers(make, workers=2):
    loader = DataLoader(Batches(make), None, num_workers=workers, multiprocessing_context="fork", timeout=120)
    return list(loader)


def flat(batches):
    return sorted(itertools.chain(*batches))


def as_worker(monkeypatch, number, count):
    monkeypatch.setattr(
        torch.utils.data._utils.worker, "_worker_info", SimpleNamespace(id=number, num_workers=count)
    )


def test_workers_serve_each_row_once_and_resume_in_the_loaders_order(acts, ragged):
    whole = through_workers(lambda: acts.batches(HOOK, 200))
    assert flat(whole) == list(range(len(ragged.special)))
    assert through_workers(lambda: acts.batches(HOOK, 200, start=3)) == whole[3:]


def test_an_iterator_made_before_the_workers_is_shared_out_too(released):
    batches = released.batches("resid_post.0", 16, with_rows=True)
    served = through_workers(lambda: (rows[:, None] for _, rows in batches))
    assert flat(served) == list(range(sum(len(item["positions"]) for item in released)))


def test_workers_divide_their_launchers_rank(acts, ragged, monkeypatch, caplog):
    monkeypatch.setenv("WORLD_SIZE", "2")
    shares = []
    for rank, worker in itertools.product(range(2), range(3)):
        monkeypatch.setenv("RANK", str(rank))
        as_worker(monkeypatch, worker, 3)
        shares.append(list(Batches(lambda: acts.batches(HOOK, 64))))
    assert len({len(share) for share in shares}) == 1
    assert flat(itertools.chain(*shares)) == list(range(len(ragged.special)))
    assert not caplog.text


@pytest.mark.parametrize(
    ("rank", "world_size", "warns"), [(1, 2, False), (3, 4, False), (0, 2, True), (0, 1, True)]
)
def test_a_given_rank_is_obeyed_with_a_warning_if_it_ignores_the_workers(
    acts, monkeypatch, caplog, rank, world_size, warns
):
    batches = Batches(lambda: acts.batches(HOOK, 64, rank=rank, world_size=world_size))
    expected = list(batches)
    as_worker(monkeypatch, 1, 2)
    assert list(batches) == expected
    assert ("may serve the same rows" in caplog.text) == warns


def test_a_worker_that_loads_for_itself_is_told_that_it_serves_a_share(ragged, monkeypatch, caplog):
    as_worker(monkeypatch, 0, 2)
    assert sum(map(len, distcap.load(ragged.url).batches(HOOK))) == len(ragged.special) // 2
    assert "must load the same one" in caplog.text
