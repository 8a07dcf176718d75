"""Fills the report: one HTML page that needs no other file, no script and no network."""

import base64
import os
from collections import defaultdict
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import yaml

from distcap.errors import DistcapError
from distcap.format.output.rank_record import RankRecord, read_rank_records
from distcap.format.output.reader import Output
from distcap.inspection.images import shown_images
from distcap.inspection.latents import shown_latents
from distcap.inspection.plots import draw_plots
from distcap.inspection.summary import OutputSummary, summarise
from distcap.inspection.token_texts import TokenDecoder, token_decoder
from distcap.inspection.values import TokenMetric, shades
from distcap.job.quantities import counted, format_duration, format_size
from distcap.job.schema import Job
from distcap.read.split import StoredSplit

SHOWN_RANKS = 24
SHOWN_TOKENS = 256

_MARK = b'<meta name="generator" content="distcap report">'


class RankTime(NamedTuple):
    """All launches of one share."""

    name: str
    seconds: dict[str, float]
    shards: int
    tokens: int
    outcome: str

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    @property
    def rate(self) -> int:
        """Tokens a second, once started."""
        working = self.total - self.seconds.get("start_up", 0.0)
        return round(self.tokens / working) if working > 0 else 0


def write_report(split: StoredSplit, target: Path, job: Job | None = None) -> Path:
    """It replaces an earlier report, and no other file."""
    part = target.parent / f".{target.name}.{os.getpid()}.part"
    try:
        if os.path.lexists(target) and not _is_report(target):
            raise DistcapError(
                f"{target} exists and is not a report. Choose another --to, such as report.html."
            )
        page = render(split, job)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            # A lone surrogate in a dataset's text has no UTF-8.
            part.write_bytes(page.encode(errors="backslashreplace"))
            part.replace(target)
        finally:
            part.unlink(missing_ok=True)
    except OSError as error:
        raise DistcapError(f"cannot write {target}: {error}. Choose another --to.") from None
    return target


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return _MARK in file.read(1000)


def render(split: StoredSplit, job: Job | None = None) -> str:
    manifest, summary = split.manifest, summarise(split)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "count": lambda value: f"{value:,}",
        "figure": lambda value: f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}",
        "size": format_size,
        "duration": format_duration,
        "counted": counted,
        "words": lambda name: name.replace("_", " "),
        "base64": lambda content: base64.b64encode(content).decode(),
    }
    ranks, decode = _rank_times(split.output), token_decoder(manifest.tokens)
    return environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8")).render(
        name=split.name,
        manifest=manifest,
        split=split.split,
        totals=split.totals,
        shards=len(split.entries),
        source=_source(manifest.job),
        summaries={hook.name: hook for hook in summary.hooks},
        plots=draw_plots(summary, "tokens" if manifest.tokens else "rows", split.sequences),
        example=_example(split, summary, decode),
        images=shown_images(split, summary, job),
        latents=shown_latents(split, summary.latents, decode),
        rank_count=len(ranks),
        ranks=sorted(ranks, key=lambda rank: -rank.total)[:SHOWN_RANKS]
        if len(ranks) > SHOWN_RANKS
        else ranks,
        job=[
            yaml.safe_dump({key: section}, sort_keys=False, allow_unicode=True)
            for key, section in _without_blanks(manifest.job).items()
        ],
    )


def _source(job: dict[str, Any]) -> str:
    if "import" in job:
        return counted(len(job["import"]["files"]), "imported file")
    if parts := job["data"].get("mix"):
        return f"a mixture of {counted(len(parts), 'part')}"
    sources = job["data"]["source"]
    return str(sources[0]) if len(sources) == 1 else counted(len(sources), "source")


def _without_blanks(settings: Any) -> Any:
    if isinstance(settings, list):
        return [_without_blanks(item) for item in settings]
    if isinstance(settings, dict):
        return {key: _without_blanks(item) for key, item in settings.items() if item not in (None, {}, [])}
    return settings


def _example(split: StoredSplit, summary: OutputSummary, decode: TokenDecoder) -> dict[str, Any] | None:
    """The start of the first sequence, each token with its value and its shade."""
    manifest = split.manifest
    if manifest.tokens is None:
        return None
    hooks = [hook.name for hook in summary.plotted or summary.hooks if not split.is_pooled(hook.name)]
    metric = TokenMetric(split, hooks[len(hooks) // 2]) if hooks else None
    sample = split.sample(0, [metric.hook] if metric else [])
    assert sample.tokens is not None
    values = metric.by_token(sample) if metric else {}
    shade = shades(values)
    texts = decode(sample.tokens[:SHOWN_TOKENS].tolist())
    return {
        "label": metric.label if metric else None,
        "tokens": [(text, values.get(at), shade.get(at, 0.0)) for at, text in enumerate(texts)],
        "more": len(sample.tokens) - len(texts),
    }


def _rank_times(output: Output) -> list[RankTime]:
    by_share: dict[tuple[int, int], list[RankRecord]] = defaultdict(list)
    for record in read_rank_records(output.folder):
        by_share[record.shares, record.share].append(record)
    return [_summed(by_share[share]) for share in sorted(by_share)]


def _summed(launches: Sequence[RankRecord]) -> RankTime:
    last = launches[-1]
    return RankTime(
        name=f"{last.share} of {last.shares}",
        seconds={stage: sum(launch.seconds.get(stage, 0.0) for launch in launches) for stage in last.seconds},
        shards=sum(launch.shards for launch in launches),
        tokens=sum(launch.tokens for launch in launches),
        outcome=last.outcome + (f" after {len(launches)} launches" if len(launches) > 1 else ""),
    )
