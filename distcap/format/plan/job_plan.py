"""job.json: everything about a job that is decided once, and that every rank then obeys."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PrivateAttr, model_validator

from distcap.errors import DistcapError
from distcap.format.names import ADAPT_PLAN_PATH, DATASETS_PATH, PLAN_PATH, LaneId, round_path
from distcap.format.plan.data_plan import DataPlan
from distcap.format.plan.hooks import Hooks
from distcap.format.plan.model_plan import ModelPlan
from distcap.format.plan.selections import Selections
from distcap.format.records import (
    DamageError,
    Natural,
    OutputRecord,
    Split,
    VersionedRecord,
    find_record,
    parse_record,
    when_set,
)
from distcap.format.row_selection import RowSelection
from distcap.job.keys.rows import Pool, Positions
from distcap.job.quantities import first_few
from distcap.storage.folder import STAGING, Folder

_IGNORED_NAMES = {STAGING, DATASETS_PATH, ".DS_Store", "lost+found"}

Limit = Annotated[int, Field(ge=1, lt=2**62)]
IdsAsText = Annotated[str, Field(pattern=r"^([0-9]{1,9}( [0-9]{1,9})*)?$")]


class _Data(OutputRecord):
    source: list[str] = Field(default_factory=list)
    max_tokens: Natural | None = None
    max_docs: Natural | None = None
    validation_tokens: Natural = 0


class _Sections(OutputRecord):
    """Only the keys that readers use. The job's own schema would refuse one that a later version adds."""

    model: dict[str, Any] | None = None
    data: _Data = Field(default_factory=_Data)
    tokens: dict[str, Any] = Field(default_factory=dict)
    capture: dict[str, Any] = Field(default_factory=dict)


def _readable(settings: dict[str, Any]) -> dict[str, Any]:
    _Sections.model_validate(settings, strict=True)
    return settings


StoredJob = Annotated[dict[str, Any], AfterValidator(_readable)]


class ShardLimits(OutputRecord):
    """A shard ends before the sequence that would take it past any of these."""

    bytes: Limit
    tokens: Limit
    sequences: Limit


class Estimate(OutputRecord):
    """Of the whole job."""

    sequences: Natural
    tokens: Natural
    shards: Natural
    bytes: Natural
    """Of the shards."""
    record_bytes: Natural
    """Of the receipts and statistics."""
    weight_bytes: Natural
    exact: bool


class TrialSequence(OutputRecord):
    """Kept here so that every rank checks its kernels on the same input, without reading the same lane."""

    tokens: IdsAsText
    """Ids between spaces, which keeps job.json readable."""
    positions: IdsAsText | None
    docs: list[dict[str, Any]]
    marks: dict[str, list[tuple[Natural, Natural]]] | None = when_set()
    response_start: Natural | None = when_set()


class Round(VersionedRecord):
    """How far each lane's training split goes. A shard ends where a round does, so none is rewritten."""

    fingerprint: str
    job: StoredJob
    budgets: list[Natural | None]
    loads: list[Natural]
    limits: ShardLimits
    """Of the shards that this round adds."""
    estimate: Estimate
    source: str | None = when_set()
    """The revision of the output that is the source, which can grow too."""

    @property
    def in_docs(self) -> bool:
        return bool(self.job.get("data", {}).get("max_docs"))

    @property
    def budget(self) -> int | None:
        budget: int | None = self.job.get("data", {}).get("max_docs" if self.in_docs else "max_tokens")
        return budget


class Plan(VersionedRecord):
    """Once read, `job`, `estimate` and the lanes' budgets are the latest round's."""

    algorithm: Literal[1, 2] = 1
    """The version of the rules for lanes, shuffles and cuts."""
    distcap: str
    fingerprint: str
    """Of the first round's job. Receipts and the lanes' records carry it."""
    job: StoredJob
    positions: Positions = "all"
    pool: Pool | None = when_set()
    mask: Positions | None = when_set()
    hooks: Hooks
    model: ModelPlan | None = None
    data: DataPlan | None = None
    """None for imported activations, which are one lane."""
    tokenizer_files: dict[str, str] = Field(default_factory=dict)
    """A digest of each file of a local tokenizer, by which a change is seen without loading it."""
    limits: ShardLimits
    estimate: Estimate
    trial: list[TrialSequence] = Field(default_factory=list)
    _first: "Plan | None" = PrivateAttr(None)
    _later: tuple[Round, ...] = PrivateAttr(())

    @model_validator(mode="after")
    def _indexes_are_in_range(self) -> Self:
        if self.data is None:
            return self
        if self.data.parts and self.data.part_lanes[-1].stop != len(self.data.lanes):
            raise ValueError("the parts' lanes are not the mixture's")
        for data in (self.data, *(part.data for part in self.data.parts)):
            source = data.source
            if any(piece.file >= len(source.files) for lane in data.lanes for piece in lane.pieces):
                raise ValueError("a lane names a file that the source lacks")
            if any(file.folder >= len(source.folders) for file in source.files):
                raise ValueError("a file names a folder that the source lacks")
        return self

    @property
    def rows(self) -> RowSelection:
        return RowSelection(self.positions, self.pool)

    @property
    def selections(self) -> Selections:
        return Selections(self.hooks, self.rows, None if self.mask is None else RowSelection(self.mask))

    @property
    def lane_count(self) -> int:
        return len(self.data.lanes) if self.data else 1

    @property
    def splits(self) -> list[Split]:
        return sorted(self.data.volumes) if self.data else ["train"]

    @property
    def lanes(self) -> list[LaneId]:
        """Those that have a budget, in the manifest's order."""
        if self.data is None:
            return [LaneId("train", 0)]
        rounds, lanes = self.rounds, []
        for split in self.splits:
            for number, lane in enumerate(self.data.lanes):
                if lane.budgets.get(split) != 0 or self.algorithm == 1:
                    latest = rounds_of(rounds, number)[-1:] if split == "train" else []
                    lanes.append(LaneId(split, number, *latest))
        return lanes

    @property
    def loads(self) -> list[int]:
        return [lane.load for lane in self.data.lanes] if self.data else [1]

    @property
    def first(self) -> "Plan":
        """As job.json has it."""
        return self._first or self

    @property
    def rounds(self) -> list[Round]:
        plan = self.first
        own = Round.model_construct(
            fingerprint=plan.fingerprint,
            job=plan.job,
            budgets=[lane.budgets.get("train") for lane in plan.data.lanes] if plan.data else [None],
            loads=plan.loads,
            limits=plan.limits,
            estimate=plan.estimate,
            source=plan.data.source.revision if plan.data and plan.data.kind == "sequences" else None,
        )
        return [own, *self._later]

    @property
    def latest_fingerprint(self) -> str:
        """Of the job that the output is now of. The manifest carries it."""
        return self._later[-1].fingerprint if self._later else self.fingerprint

    def makes_up(self, number: int = -1) -> bool:
        """Whether a round only finishes the budget of the one before it."""
        fingerprints = [each.fingerprint for each in self.rounds]
        number %= len(fingerprints)
        return number > 0 and fingerprints[number] == fingerprints[number - 1]

    def after(self, rounds: Sequence[Round]) -> "Plan":
        assert self.data is not None
        data = self.data.with_budgets("train", rounds[-1].budgets).with_loads(rounds[-1].loads)
        data = data.with_revision(rounds[-1].source)
        plan = self.model_copy(update={"job": rounds[-1].job, "estimate": rounds[-1].estimate, "data": data})
        plan._first, plan._later = self, tuple(rounds)
        return plan


def needed_format(plan: Plan) -> Literal[1, 2]:
    """1, unless the first release would misread the output, or call it damaged."""
    has_new_rows = not plan.rows.fits_format_1 or any(hook.has_own_rows for hook in plan.hooks.values())
    return 2 if has_new_rows or plan.mask is not None else 1


def rounds_of(rounds: Sequence[Round], lane: int) -> list[int]:
    """The numbers of those that raised a lane's budget, or gave it a larger source."""
    extents = [(0, rounds[0].source), *((each.budgets[lane], each.source) for each in rounds)]
    return [number for number in range(len(rounds)) if extents[number + 1] != extents[number]]


def _with_rounds(folder: Folder, plan: Plan) -> Plan:
    rounds: list[Round] = []
    while plan.algorithm > 1 and (found := find_record(Round, folder, path := round_path(len(rounds) + 1))):
        if plan.data is None or not len(found.budgets) == len(found.loads) == plan.lane_count:
            raise DamageError("is not of this plan's lanes", key=folder.where(path))
        rounds.append(found)
    return plan.after(rounds) if rounds else plan


def find_plan(folder: Folder) -> Plan | None:
    """The folder's plan, or None if the folder is free to take. Somebody else's files are refused."""
    raw = folder.read_if_present(PLAN_PATH)
    if raw is None:
        others = sorted(set(folder.names("")) - _IGNORED_NAMES)
        if not others:
            return None
        if ADAPT_PLAN_PATH in others:
            raise DistcapError(f"{folder.name} holds adapters, not shards. Its results.json describes them.")
        # Another rank may have written the plan since we looked.
        raw = folder.read_if_present(PLAN_PATH)
        if raw is None:
            shown = first_few([repr(name) for name in others], 3)
            raise DistcapError(
                f"{folder.name} holds files that are not distcap's ({shown}). Choose a new output."
            )
    try:
        return _with_rounds(folder, parse_record(Plan, raw, folder.where(PLAN_PATH)))
    except DamageError as error:
        problem = f"{error.key} {error.problem}, or is not distcap's"
        raise DistcapError(problem, remedy="Restore it, or choose a new output.") from None


def read_plan(folder: Folder) -> Plan:
    # The listing names the cause if it is a missing bucket, and makes NFS forget that the file was absent.
    is_ours = folder.exists(PLAN_PATH) or {PLAN_PATH, ADAPT_PLAN_PATH}.intersection(folder.names(""))
    plan = find_plan(folder) if is_ours else None
    if plan is None:
        raise DistcapError(f"{folder.name} is not a distcap output: it has no {PLAN_PATH}. Check the path.")
    return plan
