"""One rank's run, from the job to its share of the shards, and the manifest if it is the last."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from distcap.errors import DistcapError, FailureError
from distcap.format.names import MANIFEST_PATH
from distcap.format.output.growth import is_superseded
from distcap.format.output.losses import lost_among, reopen
from distcap.format.output.manifest import Manifest
from distcap.format.output.merge import manifest_of, merge
from distcap.format.output.rank_record import read_rank_records
from distcap.format.plan.job_plan import Plan, find_plan, read_plan
from distcap.format.shard.sample import Sample
from distcap.job.quantities import counted
from distcap.job.schema import Job, parse_job
from distcap.runtime.engine import Engine, load_engine
from distcap.runtime.feed import Feed, own_lanes
from distcap.runtime.identity import Identity, identify
from distcap.runtime.journal import Journal
from distcap.runtime.plan import claim
from distcap.runtime.plan.crowding import warn_of_too_many_shares
from distcap.runtime.plan.inputs import relocated, require_same_inputs, warn_of_a_grown_source
from distcap.runtime.progress import Progress
from distcap.runtime.signals import StopSignal, stop_on_signals
from distcap.runtime.sink import folder_sink
from distcap.runtime.stages import Stages
from distcap.runtime.take_over.passes import TakeOver
from distcap.storage.folder import UploadConflictError

_log = logging.getLogger(__name__)

_NEW_UPLOADS = 8
_LONG_MAKE_UP = 2**22


def run(job: Job | Mapping[str, Any]) -> bool:
    """Write this process's share of a job, and say whether the whole job is now complete.

    The share comes from the launcher or from SLURM; with neither, it is the whole job. A refusal raises
    DistcapError. SIGTERM, SIGUSR1 and Ctrl-C raise KeyboardInterrupt once the finished shards are published.
    """
    with stop_on_signals() as stop:
        return Rank(parse_job(job), identify(os.environ), stop).run() is not None


class Rank:
    def __init__(self, job: Job, identity: Identity, stop: StopSignal, arguments: Sequence[str] = ()) -> None:
        """`arguments` are kept in the output, so that `distcap status` can give the command that goes on."""
        self._job, self._identity, self._stop = job, identity, stop
        self.folder = claim.output_folder(job)
        self.progress = Progress()
        self._journal = Journal(identity, arguments, self.progress)
        self._engine: Engine | None = None
        self._feed: Feed | None = None

    def run(self, announce: Callable[[Plan], None] = lambda plan: None) -> Manifest | None:
        """The manifest, if the whole job is complete. `announce` gets the plan before any weights load."""
        folder = self.folder
        found, manifest = find_plan(folder), None
        if found is not None:
            if self._identity.share == 0 and not folder.exists(MANIFEST_PATH):
                claim.repeat_warnings(found, self._job)
            found = claim.adopt(folder, found, self._job)
            manifest = manifest_of(folder, found)
            thorough = manifest is not None or self._identity.share == 0
            require_same_inputs(folder, found, self._job, thorough=thorough)
            if self._identity.share == 0:
                warn_of_a_grown_source(found, self._job)
            if manifest is not None and not lost_among(folder, manifest.shards):
                return manifest
        with self._journal.listening(), ExitStack() as on_exit:
            folder.probe()
            on_exit.callback(self._unload)
            plan = self._new_plan(announce) if found is None else self._checked(found, announce)
            claim.hold(folder, plan)
            if found is not None:
                has_manifest = manifest is not None or (len(plan.rounds) > 1 and folder.exists(MANIFEST_PATH))
                lanes = own_lanes(plan, self._identity.share, self._identity.shares)
                reopen(folder, lanes, has_manifest=has_manifest)
            try:
                with self._journal.saved_in(folder):
                    return self._write_share(plan)
            except DistcapError as error:
                # So that the corrected job runs in the same folder, unless another rank may be at work there.
                alone = found is None and self._identity.shares == 1
                refused = alone and not isinstance(error, FailureError)
                if refused and not claim.has_running_ranks(folder) and not claim.has_shards(folder):
                    claim.withdraw(folder)
                raise

    def _new_plan(self, announce: Callable[[Plan], None]) -> Plan:
        from distcap.runtime.plan.planner import make_plan  # Slow to import, and a rerun has its plan.

        proposed, first = make_plan(self._job)
        self._load(self._checked(proposed, announce), first)
        plan = claim.claim(self.folder, proposed)
        claim.require_job(self.folder, plan, self._job)
        if (plan.model, plan.hooks) != (proposed.model, proposed.hooks):
            self._unload()
        return plan

    def _load(self, plan: Plan, at_hand: Sequence[Sample]) -> Engine:
        if self._engine is None:
            self._engine = load_engine(self._job, relocated(self._job, plan), self._identity.local, at_hand)
            self._journal.setup = self._engine.setup
            if plan.model is not None:
                self._journal.note(f"{plan.model.name}: {self._engine.description}")
        return self._engine

    def _unload(self) -> None:
        if self._engine is not None:
            self._engine.close()
            self._engine = None

    def _checked(self, plan: Plan, announce: Callable[[Plan], None]) -> Plan:
        announce(plan)
        claim.require_room(self.folder, plan)
        if not self.folder.exclusive:
            _log.warning(
                "%s has no exclusive create (on S3, If-None-Match): do not let two launches run one share at "
                "once, and run `distcap plan --write` before starting several ranks",
                self.folder.name,
            )
        if self._identity.share == 0:
            warn_of_too_many_shares(plan, self._identity.shares)
        return plan

    def _write_share(self, plan: Plan) -> Manifest | None:
        share, shares = self._identity.share, self._identity.shares
        manifest = self._write(plan, share, shares)
        if manifest is None and shares > 1 and plan.makes_up() and not self._others_run():
            manifest = self._make_up(plan)  # This rank was the last one before, and has been started again.
        while manifest is None and is_superseded(self.folder, plan):
            later = read_plan(self.folder)
            if later.latest_fingerprint != plan.latest_fingerprint:
                _log.warning(
                    "another launch has raised the budget of %s, and finishes the job", self.folder.name
                )
                return None
            plan = later
            manifest = self._make_up(plan)
        if manifest is None and shares == 1:
            raise FailureError(f"{self.folder.name} lost shards while the job ran", remedy="Run it again.")
        return manifest

    def _others_run(self) -> bool:
        """A task's ranks start again together, and would each leave the work to another. Its first stays."""
        me = self._identity
        others = [each for each in read_rank_records(self.folder) if each.running and each.share != me.share]
        if me.tasks > 1 and me.rank == 0:
            return any((each.task, each.tasks) != (me.task, me.tasks) for each in others)
        return bool(others)

    def _make_up(self, plan: Plan) -> Manifest | None:
        """Ranks that finished earlier have left, so this one sees to the whole round."""
        share, shares, tokens = self._identity.share, self._identity.shares, sum(plan.loads)
        self._journal.note(f"round {len(plan.rounds) - 1} makes up what the budget still lacks")
        if self._job.run.take_over:
            return self._write(plan, share, shares)
        if tokens > max(_LONG_MAKE_UP, plan.estimate.tokens / shares):
            _log.warning(
                "lanes ran dry, and this rank alone makes up about %s for them. To share that work, stop it "
                "and launch the job again on all ranks",
                counted(tokens, "token"),
            )
        return self._write(plan, 0, 1)

    def _write(self, plan: Plan, share: int, shares: int) -> Manifest | None:
        for _ in range(_NEW_UPLOADS):
            try:
                return self._write_missing(plan, share, shares)
            except UploadConflictError as error:
                # The parts that were sent are not kept, so a new upload needs the rows again.
                _log.warning("%s; computing that shard again", error.problem)
        return self._write_missing(plan, share, shares)

    def _write_missing(self, plan: Plan, share: int, shares: int) -> Manifest | None:
        self._feed = feed = Feed(
            self._job, self.folder, relocated(self._job, plan), share, shares, self._feed
        )
        left = 1 / shares - feed.bytes_finished() / max(plan.estimate.bytes, 1)
        self.progress.expected_tokens = self.progress.tokens + max(0, round(left * plan.estimate.tokens))
        load = partial(self._load, plan)
        if self._job.run.take_over and shares > 1:
            return TakeOver(self.folder, plan, feed, load, self.progress, self._stop).run(self._journal.note)
        Stages(feed.shards, load, folder_sink(self.folder, plan), self.progress, self._stop).run()
        self.folder.before_writing()
        return merge(self.folder, plan, feed.lanes)
