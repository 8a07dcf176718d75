"""The report's view of a few images, each with a heat map of one hook's norms."""

import io
import logging
from collections.abc import Callable
from typing import NamedTuple

import matplotlib
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from distcap.data.stream.rereading import image_of, is_local
from distcap.errors import DistcapError
from distcap.format.plan.job_plan import read_plan
from distcap.format.shard.sample import DocSpan, origin_among
from distcap.inspection.summary import OutputSummary, spread
from distcap.inspection.values import TokenMetric, shades
from distcap.job.schema import Job, parse_job
from distcap.read.split import StoredSplit

SHOWN_IMAGES = 6
_SIDE = 256
_log = logging.getLogger(__name__)


class HeatMap(NamedTuple):
    png: bytes
    """A pixel for each patch; clear where the patch has no row."""
    low: float
    high: float


class ShownImage(NamedTuple):
    number: int
    name: str
    jpeg: bytes | None
    heat: HeatMap | None


class ShownImages(NamedTuple):
    metric: TokenMetric | None
    """None if no hook has the rows of patches."""
    images: list[ShownImage]
    problem: str | None
    """Why the first of the files that could not be read was not."""


def shown_images(split: StoredSplit, summary: OutputSummary, job: Job | None) -> ShownImages | None:
    """`job` is the reader's own, if they gave one."""
    if split.manifest.media != "images":
        return None
    metric, read = _metric(split, summary), _picture_reader(split, job)
    images, problem = [], None
    for number in spread(range(split.sequences), SHOWN_IMAGES):
        sample = split.sample(number, [metric.hook] if metric else [])
        docs, jpeg = sample.json["docs"], None
        try:
            picture = read(docs[0])
            picture.thumbnail((_SIDE, _SIDE))
            jpeg = _encoded(picture, "JPEG")
        except (DistcapError, OSError) as error:
            problem = problem or str(error)
        heat = _heat_map(metric, metric.by_token(sample)) if metric else None
        images.append(ShownImage(number, origin_among(docs, sample.ordinal, 0), jpeg, heat))
    if problem:
        _log.warning("the report lacks images: %s", problem)
    return ShownImages(metric, images, problem)


def _metric(split: StoredSplit, summary: OutputSummary) -> TokenMetric | None:
    """Of the middle hook among those that have patches."""

    def has_patches(name: str) -> bool:
        geometry = split.hooks[name].geometry
        has_grid = geometry is not None and geometry.grid not in (None, (1, 1))
        return has_grid and not split.selection(name).is_one_row and split.rows(name, skip_special=True) > 0

    hooks = [hook for hook in summary.hooks if has_patches(hook.name)]
    hooks = [hook for hook in hooks if hook.has_norms] or hooks
    return TokenMetric(split, hooks[len(hooks) // 2].name) if hooks else None


def _picture_reader(split: StoredSplit, job: Job | None) -> Callable[[DocSpan], Image.Image]:
    plan = read_plan(split.output.folder)

    def read(doc: DocSpan) -> Image.Image:
        if plan.data is None:
            raise DistcapError("the output does not record its source.")
        if any(folder.startswith("memory://") for folder in plan.data.source.folders):
            raise DistcapError("they were handed to distcap.capture in memory.")
        # An output may be a stranger's, and must not choose the hosts that get the reader's credentials.
        if job is None and not is_local(plan.data):
            raise DistcapError("the source is remote. To fetch them, give the job in place of its output.")
        own = job or parse_job(plan.job | {"output": split.name})
        picture: Image.Image = image_of(own, plan.data, doc, as_seen=True)
        return picture

    return read


def _heat_map(metric: TokenMetric, values: dict[int, float]) -> HeatMap | None:
    geometry = metric.record.geometry
    assert geometry is not None and geometry.grid is not None
    patches = {position: value for position, value in values.items() if geometry.place(position)}
    if not patches:
        return None
    grid: NDArray[np.float64] = np.full(geometry.grid, np.nan)
    for position, shade in shades(patches).items():
        grid[geometry.place(position)] = shade
    colours = Image.fromarray(matplotlib.colormaps["inferno"](grid, bytes=True))
    return HeatMap(_encoded(colours, "PNG"), min(patches.values()), max(patches.values()))


def _encoded(image: Image.Image, format: str) -> bytes:
    image.save(file := io.BytesIO(), format)
    return file.getvalue()
