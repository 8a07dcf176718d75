"""How long `frame` takes for a million rows. Its cost follows the documents, so both extremes are timed."""

import time

import distcap
from tests.support.outputs import make_samples, write_output

ROWS = 1_000_000
_COPIES = 10


def _columns(number):
    return {"id": str(number), "label": str(number % 2), "score": "" if number % 7 == 0 else str(number / 7)}


def million_rows(folder, rows=ROWS):
    print(f"\nframe(), with three kept columns, of {_COPIES} outputs one after the other")
    for positions, length, rows_each in (("all", 125, 125), ("last", 6, 1)):
        samples = make_samples([length] * (rows // rows_each // _COPIES), positions, columns=_columns)
        written = write_output(folder / positions, samples=samples, positions=positions, per_shard=10_000)
        acts = distcap.load([written.url] * _COPIES)
        start = time.perf_counter()
        lines = len(acts.frame())
        print(f"  {lines:,} rows, positions {positions}: {time.perf_counter() - start:.1f} s", flush=True)
