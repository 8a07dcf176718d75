"""Counts and sizes, as people type them and as they like to read them."""

import re
from collections.abc import Collection
from decimal import Decimal
from itertools import islice

_QUANTITY = re.compile(r"(\d[\d_]{0,40}(?:\.\d{1,20})?(?:e\+?\d{1,2})?)\s*([a-z]*)")
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}


def _parse(value: object, units: dict[str, int]) -> Decimal | None:
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    if match is None or match[2] not in units:
        return None
    return Decimal(match[1].replace("_", "")) * units[match[2]]


def parse_count(value: object) -> int:
    count = _parse(value, _COUNT_UNITS)
    if count is None or count != int(count):
        raise ValueError(f"{value!r} is not a count. Write a whole number such as 10_000, 500k, 1B or 1e9")
    return int(count)


def parse_size(value: object) -> int:
    size = _parse(value, _SIZE_UNITS)
    if size is None:
        raise ValueError(f"{value!r} is not a size. Write bytes, or a size such as 512MB or 2GiB")
    return int(size)


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} PB"


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(names: Collection[str], most: int) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(islice(names, most)) + rest
