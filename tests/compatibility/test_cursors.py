"""cursors.jsonl holds what the first release read from format-1/ in each mode. Never regenerate or edit it.

A line has a job, its plan (with a shuffle window of a few documents), and each lane's counts and samples,
as ordinal, input and cursor.
"""

import json
from pathlib import Path

import pytest

from distcap.data.stream.lanes import Lanes
from distcap.format.plan.data_plan import DataPlan
from distcap.job.schema import parse_job

PROJECT = Path(__file__).with_name("format-1")
LINES = Path(__file__).with_name("cursors.jsonl").read_text().replace("/PROJECT", str(PROJECT)).splitlines()


@pytest.mark.parametrize("released", list(map(json.loads, LINES)), ids=lambda released: released["name"])
def test_every_released_cursor_gives_the_samples_and_cursors_that_followed_it(released):
    lanes = Lanes(parse_job(released["job"]), DataPlan.model_validate_json(json.dumps(released["plan"])))
    for lane in released["lanes"]:
        for done, cursor in enumerate([None, *(cursor for _, _, cursor in lane["samples"])]):
            reader = lanes.open(lane["split"], lane["lane"], cursor)
            rest = [[sample.ordinal, sample.input.tolist(), sample.cursor] for sample in reader]
            assert json.dumps(rest) == json.dumps(lane["samples"][done:])
            assert reader.counts.model_dump().items() >= lane["counts"].items()
