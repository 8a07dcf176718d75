"""job.json: everything about a job that is decided once, and that every rank then obeys."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from distcap.errors import DistcapError
from distcap.format.names import ADAPT_PLAN_PATH, DATASETS_PATH, PLAN_PATH, LaneId
from distcap.format.plan.data_plan import DataPlan
from distcap.format.plan.hooks import Hooks
from distcap.format.plan.model_plan import ModelPlan
from distcap.format.records import DamageError, Natural, OutputRecord, Split, VersionedRecord, parse_record
from distcap.format.row_selection import RowSelection
from distcap.job.model_keys import Positions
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


class Plan(VersionedRecord):
    algorithm: Literal[1] = 1
    """The version of the rules for lanes, shuffles and cuts."""
    distcap: str
    fingerprint: str
    job: StoredJob
    positions: Positions = "all"
    hooks: Hooks
    model: ModelPlan | None = None
    data: DataPlan | None = None
    """None for imported activations, which are one lane."""
    tokenizer_files: dict[str, str] = Field(default_factory=dict)
    """A digest of each file of a local tokenizer, by which a change is seen without loading it."""
    limits: ShardLimits
    estimate: Estimate
    trial: list[TrialSequence] = Field(default_factory=list)

    @model_validator(mode="after")
    def _indexes_are_in_range(self) -> Self:
        if self.data is not None:
            source = self.data.source
            if any(piece.file >= len(source.files) for lane in self.data.lanes for piece in lane.pieces):
                raise ValueError("a lane names a file that the source lacks")
            if any(file.folder >= len(source.folders) for file in source.files):
                raise ValueError("a file names a folder that the source lacks")
        return self

    @property
    def rows(self) -> RowSelection:
        return RowSelection(self.positions)

    @property
    def lane_count(self) -> int:
        return len(self.data.lanes) if self.data else 1

    @property
    def splits(self) -> list[Split]:
        return sorted(self.data.volumes) if self.data else ["train"]

    @property
    def lanes(self) -> list[LaneId]:
        """In the manifest's order."""
        return [LaneId(split, number) for split in self.splits for number in range(self.lane_count)]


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
        return parse_record(Plan, raw, folder.where(PLAN_PATH))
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
