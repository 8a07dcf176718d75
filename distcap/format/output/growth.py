"""Opens a new round of an output: for a larger budget, or to make up what the last round left short."""

from collections.abc import Mapping

from distcap.format.names import PLAN_PATH, round_path
from distcap.format.output.inventory import list_lane_records, read_lane_end
from distcap.format.plan.budgets import lane_budgets, lane_loads
from distcap.format.plan.data_plan import LaneCounts
from distcap.format.plan.job_plan import Plan, Round
from distcap.storage.background import map_ahead
from distcap.storage.folder import Folder


def is_superseded(folder: Folder, plan: Plan) -> bool:
    """Whether another process has opened a round since this plan was read."""
    return folder.exists(round_path(len(plan.rounds)))


def grow(folder: Folder, plan: Plan, larger: Plan) -> None:
    """Take on the budget of a plan of the same job. If another process opens the round first, its stands."""
    wanted, ends = larger.rounds[0], _ends(folder, plan)
    if plan.algorithm == 1:
        # The first release knows no rounds, and would take the new shards for damage.
        folder.replace(PLAN_PATH, plan.first.model_copy(update={"algorithm": 2}).to_bytes(indent=1))
    if takes_a_grown_source(plan, larger):
        done = [ends[lane].budget_used if lane in ends else 0 for lane in range(plan.lane_count)]
        loads = [max(1, load - used) for load, used in zip(wanted.loads, done, strict=True)]
        folder.create(round_path(len(plan.rounds)), wanted.model_copy(update={"loads": loads}).to_bytes())
    else:
        _open(folder, plan, wanted, _budgets(plan, wanted, ends))


def takes_a_grown_source(plan: Plan, larger: Plan) -> bool:
    """Only all of it: a part of a larger output is divided among its lanes in another way."""
    wanted = larger.rounds[0]
    return wanted.source != plan.rounds[-1].source and set(wanted.budgets) == {None}


def open_make_up_round(folder: Folder, plan: Plan) -> bool:
    """Once every lane has ended, open a round if the budget lacks what some can give. Says if so."""
    latest = plan.rounds[-1]
    if plan.algorithm == 1 or None in latest.budgets:
        return False
    budgets = _budgets(plan, latest, _ends(folder, plan))
    if budgets != latest.budgets:
        _open(folder, plan, latest, budgets)
    return budgets != latest.budgets


def _ends(folder: Folder, plan: Plan) -> dict[int, LaneCounts]:
    lanes = [lane for lane in plan.lanes if lane.split == "train"]
    ends = map_ahead(lambda lane: read_lane_end(folder, lane), lanes, folder.requests_at_once)
    return {lane.number: end.counts for lane, end in zip(lanes, ends, strict=True) if end}


def _budgets(plan: Plan, wanted: Round, ends: Mapping[int, LaneCounts]) -> list[int | None]:
    earlier = [budget for budget in plan.rounds[-1].budgets if budget is not None]
    if plan.data is None or wanted.budget is None or len(earlier) < plan.lane_count:
        return [None] * plan.lane_count
    return [*lane_budgets(plan.data, wanted.budget, wanted.in_docs, earlier, ends)]


def _open(folder: Folder, plan: Plan, wanted: Round, budgets: list[int | None]) -> None:
    assert plan.data is not None
    latest, records = plan.rounds[-1], list_lane_records(folder)
    unfinished = {lane.number for lane in plan.lanes if lane.summary_path not in records}
    before = lane_loads(plan.data, latest.in_docs)
    loads = lane_loads(plan.data.with_budgets("train", budgets), latest.in_docs)
    for lane in set(range(plan.lane_count)) - unfinished:
        loads[lane] = 0 if budgets[lane] == latest.budgets[lane] else max(1, loads[lane] - before[lane])
    record = wanted.model_copy(update={"budgets": budgets, "loads": loads, "source": latest.source})
    folder.create(round_path(len(plan.rounds)), record.to_bytes())
