"""Presents Python objects as a source, and refuses one of which documents would be dropped unasked."""

import io
import json
import math
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from decimal import Decimal
from itertools import count, islice
from typing import Any
from uuid import UUID

import fsspec
import xxhash

from distcap.data.formats.columns import as_json
from distcap.data.formats.reader import PLAIN_COLUMN
from distcap.data.sources.listed_files import is_listed
from distcap.data.stream.lanes import Lanes
from distcap.data.stream.media import Place
from distcap.errors import DistcapError
from distcap.format.plan.data_plan import DataPlan
from distcap.job.keys.data import DataKeys
from distcap.job.quantities import counted, format_size
from distcap.job.schema import Job
from distcap.live.media import as_data_url, is_media, without_decoding
from distcap.model.loading.devices import free_host_memory

_ASKED_FOR = ("filtered", "malformed", "short", "too_long")
"""Each needs a key of the job to happen at all."""
_REASONS = {"null": "missing", "no_positions": "with no token at the chosen positions"}
_COPIES = 4  # Of the documents: the caller's, the file, a shuffle window, and their tokens.


def names_a_source(documents: object) -> bool:
    """A list of strings is always the documents themselves."""
    if isinstance(documents, str) and " " in documents and not re.search(r"[/*]|\.\w+$", documents):
        if not os.path.exists(documents):
            raise DistcapError(
                "a string names a file, a folder or a dataset",
                key="documents",
                remedy="Put a single text in a list.",
            )
        return True
    if isinstance(documents, list | tuple):
        return bool(documents) and all(isinstance(item, os.PathLike) for item in documents)
    return documents is None or isinstance(documents, str | os.PathLike)


@contextmanager
def as_source(documents: Any, data: DataKeys) -> Iterator[str]:
    """The URL of a file in memory. It holds the content's digest, so other documents make another job."""
    is_a_prefix = not (data.shuffle or data.where or data.validation_tokens or data.on_bad_row == "skip")
    content = _as_lines(
        islice(_items(without_decoding(documents)), data.max_docs if is_a_prefix else None), data
    )
    url = f"memory://distcap-{xxhash.xxh3_128_hexdigest(content)}/documents.jsonl"
    memory = fsspec.filesystem("memory")
    memory.pipe_file(url, content)
    del content
    try:
        yield url
    except DistcapError as error:
        error.args = (_in_python_terms(str(error), url),)
        raise
    finally:
        memory.rm_file(url)


def _in_python_terms(message: str, url: str) -> str:
    message = re.sub(
        rf"(?:{url}|documents\.jsonl), line (\d+)\b(?! after)",
        lambda at: f"documents[{int(at[1]) - 1}]",
        message,
    )
    message = re.sub(r"documents\.jsonl, row (\d+)\b(?! after)", r"documents[\1]", message)
    return message.replace(url, "documents")


def _items(documents: Any) -> Iterable[Any]:
    if (pandas := sys.modules.get("pandas")) and isinstance(documents, pandas.DataFrame):
        cells = documents.astype(object).where(documents.notna(), None)
        return (dict(zip(cells.columns, row, strict=True)) for row in cells.itertuples(index=False))
    if isinstance(documents, Mapping | set | frozenset | bytes) or not isinstance(documents, Iterable):
        if hasattr(documents, "__getitem__") and not isinstance(documents, Mapping | bytes):
            return iter(documents)  # A map-style dataset.
        raise DistcapError(
            f"a {type(documents).__name__} is not a sequence of documents",
            key="documents",
            remedy="Pass a list, a DataFrame or one split of a dataset.",
        )
    return documents


def _as_lines(items: Iterable[Any], data: DataKeys) -> bytes:
    lines, room = io.BytesIO(), free_host_memory() // _COPIES
    encode = json.JSONEncoder(default=_plain, separators=(",", ":")).encode
    for index, item in enumerate(items):
        try:
            lines.write(encode(_record(item, data)).encode() + b"\n")
        except (TypeError, ValueError) as error:
            raise DistcapError(str(error), key=f"documents[{index}]") from None
        if lines.tell() > room:
            raise DistcapError(
                f"the first {index + 1:,} take {format_size(lines.tell())}, and memory holds no more",
                key="documents",
                remedy="Set data.max_docs, or save them to a file and pass its path.",
            )
    if not lines.tell():
        raise DistcapError("there is none", key="documents", remedy="Pass at least one.")
    return lines.getvalue()


def _record(item: Any, data: DataKeys) -> dict[str, Any]:
    if is_media(item):
        return {PLAIN_COLUMN: as_data_url(item)}
    if isinstance(item, Mapping):
        if item.keys() == {"role", "content"} and data.column is None:
            raise ValueError("this is one message of a chat. Put the whole chat in a list of chats.")
        return {str(name): _cell(value) for name, value in item.items()}
    if not (item is None or isinstance(item, str | list | tuple) or getattr(item, "ndim", None)):
        raise TypeError(
            f"its type is {type(item).__name__}. A document is a string, a chat, a list of token ids, "
            "an image, or a dict that holds one."
        )
    return {PLAIN_COLUMN: item}


def _cell(value: Any) -> Any:
    if isinstance(value, float) and math.isnan(value):
        return None
    return as_data_url(value) if is_media(value) else value


def _plain(value: Any) -> Any:
    if is_media(value):
        return as_data_url(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping | bytes | Decimal | UUID) or hasattr(value, "isoformat"):
        return as_json(value)
    raise TypeError(f"it holds a {type(value).__name__}, which is no text or number. Leave that column out.")


def require_every_document(job: Job, plan: DataPlan, place: Place, check: Callable[[], None]) -> None:
    """Where each document is a sequence, a missing one would shift all later rows against their labels."""
    if job.data.on_bad_row == "skip" or ((cut := plan.tokens or plan.media) and cut.mode != "truncate"):
        return
    lanes, dropped, rows = Lanes(job, plan, place=place), Counter[str](), set[int]()
    for lane in range(len(plan.lanes)):
        with closing(lanes.open("train", lane)) as reader:
            for sample in reader:
                check()
                rows.update(doc["row"] for doc in sample.json["docs"] if not doc["byte"])
            dropped.update(reader.counts.dropped)
    unasked = Counter({reason: number for reason, number in dropped.items() if reason not in _ASKED_FOR})
    if not +unasked:
        return
    reasons = ", ".join(f"{number:,} {_REASONS.get(reason, reason)}" for reason, number in unasked.items())
    first = ""
    if (
        unasked == dropped
        and len(plan.source.files) == 1
        and not (job.data.shuffle or is_listed(plan.source))
    ):
        first = f", the first at index {next(row for row in count() if row not in rows):,}"
    raise DistcapError(
        f"{counted(unasked.total(), 'document')} would be dropped ({reasons}){first}",
        key="documents",
        remedy="Leave them out, or allow that with data={'on_bad_row': 'skip'}.",
    )
