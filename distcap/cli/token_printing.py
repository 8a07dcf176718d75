"""Prints tokens with their values, shaded where the terminal has colours."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from distcap.cli.printing import printable, say
from distcap.format.output.reader import StoredSample
from distcap.format.plan.geometry import Geometry
from distcap.format.shard.sample import DocSpan, origin_among
from distcap.inspection.token_texts import token_decoder
from distcap.inspection.values import CONTEXT_AFTER, CONTEXT_BEFORE, Hit, TokenMetric, shades
from distcap.job.quantities import counted
from distcap.read.origins import doc_at, place_of
from distcap.read.split import StoredSplit

_SHOWN_DOCUMENTS = 5
_MARGIN = 7


def say_sample(split: StoredSplit, number: int, metric: TokenMetric | None) -> None:
    sample = split.sample(number, [metric.hook] if metric else [])
    key = split.entry_of(number).shard.lane.key(sample.ordinal)
    values = metric.by_token(sample) if metric else {}
    if metric and metric.record.geometry:
        say(f"sample {number} ({key}): {_origin(sample, 0)}")
        _say_media(metric, metric.record.geometry, sample.json["docs"][0], values)
        return
    if sample.tokens is None:
        texts = [f"#{position}" for position in range(max(values, default=-1) + 1)]
    else:
        texts = token_decoder(split.manifest.tokens)(sample.tokens.tolist())
    say(f"sample {number} ({key}): {counted(len(texts), 'position' if sample.tokens is None else 'token')}")
    starts = [doc["start"] for doc in sample.json["docs"]]
    for start in starts[:_SHOWN_DOCUMENTS]:
        say(f"  from position {start}: {_origin(sample, start)}")
    if len(starts) > _SHOWN_DOCUMENTS:
        say(f"  and {counted(len(starts) - _SHOWN_DOCUMENTS, 'more document')}")
    if response := sample.json.get("response"):
        about = f"from position {response['start']}: the model's response, ended by {response['finish']}"
        say(f"  {_one_line(about)}")
    if metric and split.is_pooled(metric.hook):
        _say_pooled(metric, values)
        values = {}
    elif metric:
        say(f"under each token: {metric.label}")
    _say_lines(dict(enumerate(map(_one_line, texts))), values)


def _say_pooled(metric: TokenMetric, values: Mapping[int, float]) -> None:
    pool = metric.split.selection(metric.hook).pool
    say(f"{_one_line(metric.label)}, for the {pool} row: {_figure(values[0]) if values else 'not stored'}")


def _say_media(metric: TokenMetric, geometry: Geometry, doc: DocSpan, values: Mapping[int, float]) -> None:
    if metric.split.is_pooled(metric.hook):
        _say_pooled(metric, values)
        return
    label, places = _one_line(metric.label), {at: place_of(geometry, doc, at) for at in values}
    times = {at: f"{time:.2f}" for at, (_, time) in places.items() if time is not None}
    patches = {at: values[at] for at, (patch, _) in places.items() if patch}
    if geometry.frames is not None:
        padding = len(values) - len(times)
        without = f", without {counted(padding, 'frame')} of padding" if padding else ""
        say(f"under each frame's time in seconds: {label}{without}")
        _say_lines(times, {at: values[at] for at in times})
        return
    for at in sorted(values.keys() - patches.keys()):
        say(f"{label} at position {at}, which is no patch: {_figure(values[at])}")
    if patches:
        say(f"by the patch's row and column: {label}")
        _say_grid(geometry, patches)


def _say_grid(geometry: Geometry, values: Mapping[int, float]) -> None:
    """In blocks of as many columns as fit."""
    assert geometry.grid is not None
    console, shade, (height, width) = Console(file=sys.stdout), shades(values), geometry.grid
    cell = 1 + max(len(str(width)), *(len(_figure(value)) for value in values.values()))
    step = max(1, (console.width - _MARGIN) // cell)
    for first in range(0, width, step):
        columns = range(first, min(first + step, width))
        console.print(Text("\n" + " " * (_MARGIN - 2) + "".join(f"{c:>{cell}}" for c in columns), "dim"))
        for row in range(height):
            line = Text().append(f"{row:>{_MARGIN - 2}}", "dim")
            for at in (geometry.special + row * width + column for column in columns):
                line.append((_figure(values[at]) if at in values else "").rjust(cell), _style(shade.get(at)))
            console.print(line, soft_wrap=True)


def _say_lines(texts: Mapping[int, str], values: Mapping[int, float]) -> None:
    console = Console(file=sys.stdout)
    for line in _lines(texts, values, console.width):
        console.print(line, soft_wrap=True)


def say_hits(metric: TokenMetric, hits: Sequence[Hit]) -> None:
    split = metric.split
    decode, console = token_decoder(split.manifest.tokens), Console(file=sys.stdout)
    nothing = "it never fires" if metric.record.sae else "no value is stored"
    say(f"{metric.label}: {'the ' + counted(len(hits), 'largest value') if hits else nothing}")
    for hit in hits:
        sample = split.sample(hit.number, [metric.hook])
        whole = split.is_pooled(metric.hook)
        place = f"sample {hit.number}" + ("" if whole else f", position {hit.position}")
        if metric.record.sae and metric.channel is None:
            place = f"latent {metric.strongest_latent(sample, hit.position)}, {place}"
        origin = _one_line(metric.origin(sample, hit.position))
        say(f"\n{_figure(hit.value):>{_MARGIN + 2}}  {place} ({origin})")
        if sample.tokens is None:
            continue
        first = max(0, hit.position - CONTEXT_BEFORE)
        after = CONTEXT_AFTER + (CONTEXT_BEFORE if whole else 0)
        texts = decode(sample.tokens[first : hit.position + 1 + after].tolist())
        shade = {} if whole else shades(metric.by_token(sample))
        context = Text(" " * (_MARGIN + 4))
        for position, text in enumerate(texts, first):
            marked = position == hit.position and not whole
            context.append(_one_line(f"«{text}»" if marked else text), _style(shade.get(position)))
        console.print(context, soft_wrap=True)


def _lines(texts: Mapping[int, str], values: Mapping[int, float], width: int) -> Iterator[Text]:
    """Lines of tokens, each led by its first position, and under it the line of their values."""
    shade, waiting = shades(values), deque(texts)
    while waiting:
        tokens, figures = Text(f"{waiting[0]:>{_MARGIN - 2}}  "), " " * _MARGIN
        while waiting:
            position = waiting[0]
            text, figure = texts[position], _figure(values[position]) if position in values else ""
            cells = max(cell_len(text), len(figure), 1)
            if len(figures) > _MARGIN and len(figures) + cells >= width:
                break
            tokens.append(" " * (cells - cell_len(text)) + text, _style(shade.get(position))).append(" ")
            figures += figure.rjust(cells) + " "
            waiting.popleft()
        tokens.right_crop(1)
        yield Text()
        yield tokens
        if values:
            yield Text(figures.rstrip(), "dim")


def _style(shade: float | None) -> str:
    return (
        "" if shade is None else f"#000000 on rgb(255,{255 - round(96 * shade)},{255 - round(215 * shade)})"
    )


def _figure(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _one_line(text: str) -> str:
    """With line breaks spelt out, and whatever the terminal's encoding lacks."""
    line = printable(text).replace("\n", "\\n").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")
    encoding = sys.stdout.encoding or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)


def _origin(sample: StoredSample, position: int) -> str:
    doc = doc_at(sample.json["docs"], position)
    return _one_line(origin_among([doc] if doc else [], sample.ordinal, position))
