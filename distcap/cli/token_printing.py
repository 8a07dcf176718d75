"""Prints tokens with their values, shaded where the terminal has colours."""

import sys
from collections.abc import Iterator, Mapping, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from distcap.cli.printing import printable, say
from distcap.format.output.reader import StoredSample
from distcap.format.shard.sample import origin_among
from distcap.inspection.token_texts import token_decoder
from distcap.inspection.values import CONTEXT_AFTER, CONTEXT_BEFORE, Hit, TokenMetric, shades
from distcap.job.quantities import counted
from distcap.read.origins import doc_at
from distcap.read.split import StoredSplit

_SHOWN_DOCUMENTS = 5
_MARGIN = 7


def say_sample(split: StoredSplit, number: int, metric: TokenMetric | None) -> None:
    sample = split.sample(number, [metric.hook] if metric else [])
    key = split.entry_of(number).shard.lane.key(sample.ordinal)
    values = metric.by_token(sample) if metric else {}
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
    if metric and (pool := split.selection(metric.hook).pool):
        say(
            f"{_one_line(metric.label)}, for the {pool} row: {_figure(values[0]) if values else 'not stored'}"
        )
        values = {}
    elif metric:
        say(f"under each token: {metric.label}")
    console = Console(file=sys.stdout)
    for line in _lines([_one_line(text) for text in texts], values, console.width):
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
        say(f"\n{_figure(hit.value):>{_MARGIN + 2}}  {place} ({_origin(sample, hit.position)})")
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


def _lines(texts: Sequence[str], values: Mapping[int, float], width: int) -> Iterator[Text]:
    """Lines of tokens, each led by its first position, and under it the line of their values."""
    shade = shades(values)
    position = 0
    while position < len(texts):
        tokens, figures = Text(f"{position:>{_MARGIN - 2}}  "), " " * _MARGIN
        while position < len(texts):
            text, figure = texts[position], _figure(values[position]) if position in values else ""
            cells = max(cell_len(text), len(figure), 1)
            if len(figures) > _MARGIN and len(figures) + cells >= width:
                break
            tokens.append(" " * (cells - cell_len(text)) + text, _style(shade.get(position))).append(" ")
            figures += figure.rjust(cells) + " "
            position += 1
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
