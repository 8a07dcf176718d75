"""Which share of an epoch a process reads, among a launcher's ranks and a DataLoader's workers."""

import dataclasses
import logging

from torch.utils.data import get_worker_info

from distcap.read.sampler.batches import BatchOptions

_log = logging.getLogger(__name__)


def current_worker() -> tuple[int, int]:
    """This process's number among a DataLoader's workers, and how many they are."""
    info = get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)


def for_this_worker(options: BatchOptions, *, rank_is_given: bool, loaded_here: bool) -> BatchOptions:
    """Workers share their rank's rows, buffer and `start`, unless the caller has divided the rows itself."""
    worker, workers = current_worker()
    if workers == 1:
        return options
    if rank_is_given:
        ranks, rest = divmod(options.world_size, workers)
        if rest or worker not in (options.rank % workers, options.rank // ranks):
            _log.warning(
                "DataLoader worker %d of %d was given rank=%d and world_size=%d, so other workers may serve "
                "the same rows. Leave both out, or count the workers in them",
                *(worker, workers, options.rank, options.world_size),
            )
        return options
    if loaded_here and not worker:
        _log.warning(
            "each of %d DataLoader workers serves only its share of the output that it loaded, so all must "
            "load the same one. To be sure, call distcap.load before the workers start",
            workers,
        )
    # A DataLoader asks its workers in turn, from the first. That one takes over the share whose turn it was.
    start, share = divmod(options.start + worker, workers)
    return dataclasses.replace(
        options,
        rank=options.rank * workers + share,
        world_size=options.world_size * workers,
        start=start,
        buffer=options.buffer // workers,
    )
