"""Draws the report's plots as SVG, without pyplot, so that no global state or display is touched."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from distcap.inspection.summary import PLOTTED_HOOKS, HookSummary, OutputSummary, spread
from distcap.job.quantities import counted

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#555555"]
_INK = "#57606a"
_STYLE = {
    "font.size": 9,
    "text.color": _INK,
    "text.parse_math": False,
    "text.usetex": False,
    "axes.labelcolor": _INK,
    "axes.edgecolor": "#d0d7de",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": f"cycler(color={_COLOURS})",
    "grid.color": "#eef1f4",
    "xtick.color": _INK,
    "ytick.color": _INK,
    "lines.linewidth": 1.6,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "svg.hashsalt": "distcap",
}
_PLAIN = FuncFormatter(lambda value, _: f"{value:,.10g}")


class Plot(NamedTuple):
    title: str
    caption: str
    svg: bytes


def draw_plots(summary: OutputSummary, unit: str, sequences: int) -> list[Plot]:
    """Those that the output has the data for. `unit` is what a length counts."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        return list(_plots(summary, unit, sequences))


def _plots(summary: OutputSummary, unit: str, sequences: int) -> Iterator[Plot]:
    if sized := [hook for hook in summary.hooks if hook.has_norms]:
        dotted = " Dotted: special tokens." if any(hook.special_norm for hook in sized) else ""
        yield Plot("Norm by layer", f"The mean norm of a row.{dotted}", _svg(_norm_by_layer(sized)))
    if summary.norms_by_position:
        caption = f"The mean over {counted(summary.sampled, 'sequence')} from all parts of the output."
        yield Plot("Norm by position", caption, _svg(_norm_by_position(summary)))
    if any(hook.has_norms for hook in summary.plotted):
        caption = "Each channel's root mean square over the median channel's."
        yield Plot("Outlier channels", caption, _svg(_outliers(summary)))
    if summary.plotted:
        caption = "How often each channel is above zero."
        yield Plot("Sparsity", caption, _svg(_sparsity(summary)))
    if living := [hook for hook in summary.latents if hook.share_positive.any()]:
        caption = "How many of an SAE's latents fire how often. The dead ones are left out."
        yield Plot("Firing rates", caption, _svg(_firing_rates(spread(living, PLOTTED_HOOKS))))
    if unit == "rows" and summary.lengths.min() == summary.lengths.max():
        return
    whole = len(summary.lengths) == sequences
    caption = f"Of {'all' if whole else 'a sample of'} {counted(len(summary.lengths), 'sequence')}."
    yield Plot("Sequence lengths", caption, _svg(_lengths(summary, unit)))


def _norm_by_layer(hooks: Sequence[HookSummary]) -> Axes:
    axes = _axes("layer", "norm")
    by_site: dict[str, list[tuple[int, HookSummary]]] = defaultdict(list)
    for hook in hooks:
        if hook.record.site and hook.record.layer is not None:
            by_site[hook.record.site].append((hook.record.layer, hook))
    for site, layered in by_site.items():
        layers, same = zip(*sorted(layered, key=lambda pair: pair[0]), strict=True)
        (line,) = axes.plot(layers, [hook.mean_norm for hook in same], "o-", markersize=4, label=site)
        special = [hook.special_norm or np.nan for hook in same]
        axes.plot(
            layers, special, "o:", markersize=4, linewidth=1, color=line.get_color(), markerfacecolor="white"
        )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if not by_site:
        # Modules have no layer, so they stand in the job's order.
        axes.plot([hook.mean_norm for hook in hooks], "o-", markersize=4)
        named = spread(range(len(hooks)), 4)
        axes.set_xticks(named, [_short(hooks[i].name) for i in named])
        axes.set_xlabel("hook")
    _scale_y_axis(axes)
    return axes


def _norm_by_position(summary: OutputSummary) -> Axes:
    axes = _axes("position", "norm")
    for name, means in summary.norms_by_position.items():
        positions = np.flatnonzero(~np.isnan(means))
        axes.plot(positions, means[positions], ".-", markevery=[0], **_line_style(summary, name))
    if max(map(len, summary.norms_by_position.values())) > 32:
        # The first few positions are where norms differ.
        axes.set_xscale("symlog", linthresh=1, linscale=0.35)
        axes.xaxis.set_major_formatter(_PLAIN)
        axes.set_xlim(left=-0.2)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _scale_y_axis(axes)
    return axes


def _outliers(summary: OutputSummary) -> Axes:
    axes = _axes("channels, largest first", "times the median")
    for hook in (hook for hook in summary.plotted if hook.has_norms):
        ordered = np.sort(hook.relative_rms)[::-1]
        axes.plot(
            np.arange(len(ordered)) + 1, ordered, ".-", markevery=[0], **_line_style(summary, hook.name)
        )
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(_PLAIN)
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_ylim(bottom=0)
    return axes


def _sparsity(summary: OutputSummary) -> Axes:
    axes = _axes("channels, most often positive first", "rows above zero")
    for hook in summary.plotted:
        ordered = np.sort(hook.share_positive)[::-1]
        axes.plot(np.linspace(0, 1, len(ordered)), ordered, **_line_style(summary, hook.name))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(-0.02, 1.02)
    return axes


def _firing_rates(hooks: Sequence[HookSummary]) -> Axes:
    axes = _axes("share of the rows", "latents")
    rates = [hook.share_positive[hook.share_positive > 0] for hook in hooks]
    edges = np.geomspace(min(0.01, *(some.min() / 1.01 for some in rates)), 1, 33)
    for hook, some in zip(hooks, rates, strict=True):
        counts, _ = np.histogram(some, edges)
        axes.stairs(counts, edges, fill=len(hooks) == 1, linewidth=1.6, label=_short(hook.name))
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.yaxis.set_major_formatter(_PLAIN)
    return axes


def _lengths(summary: OutputSummary, unit: str) -> Axes:
    axes = _axes(unit, "sequences")
    longest = int(summary.lengths.max())
    step = -(-max(longest, 1) // 40)
    # The bins end at the longest, so that the last holds the full sequences.
    edges = np.arange(longest + 0.5, -step, -step)[::-1]
    axes.hist(summary.lengths, edges.tolist(), rwidth=0.88)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True))
        axis.set_major_formatter(_PLAIN)
    return axes


def _axes(xlabel: str, ylabel: str) -> Axes:
    return Figure(figsize=(4.3, 2.9), layout="constrained").add_subplot(xlabel=xlabel, ylabel=ylabel)


def _scale_y_axis(axes: Axes) -> None:
    heights = np.concatenate([np.asarray(line.get_ydata(), float) for line in axes.lines])
    low, high = np.nanmin(heights), np.nanmax(heights)
    if low > 0 and high > 8 * low:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 1000 * low else (1,)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, high * 1.1 or 1)
    axes.yaxis.set_major_formatter(_PLAIN)


def _line_style(summary: OutputSummary, name: str) -> dict[str, Any]:
    """A hook has the same colour in every plot."""
    return {"label": _short(name), "color": _COLOURS[[hook.name for hook in summary.plotted].index(name)]}


def _short(name: str) -> str:
    # matplotlib leaves a label that starts with an underscore out of the legend.
    return name.lstrip("_") if len(name) <= 18 else f"…{name[-17:]}"


def _svg(axes: Axes) -> bytes:
    figure = axes.figure
    assert isinstance(figure, Figure)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside upper right", ncols=3, handlelength=1.2, columnspacing=1.2)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return svg.getvalue()
