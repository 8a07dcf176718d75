"""Decides, from their manifests alone, whether outputs can be read side by side."""

from collections.abc import Mapping

from distcap.errors import DistcapError
from distcap.job.fingerprint import differences
from distcap.read.split import StoredSplit

_DECIDE_THE_TOKENS = ("seed", "data", "tokens")
_SHOWN = 3


def require_same_samples(splits: Mapping[str, StoredSplit]) -> None:
    (first_name, first), *others = splits.items()
    for name, other in others:
        if reason := _difference(first, other):
            raise DistcapError(
                f"{first_name!r} ({first.name}) and {name!r} ({other.name}) cannot be read side by side: "
                f"{reason}{_differing_keys(first, other)}. Capture both with the same seed, data, tokens "
                "and capture.positions, and let both finish."
            )


def _difference(first: StoredSplit, other: StoredSplit) -> str | None:
    positions = [split.manifest.positions for split in (first, other)]
    if positions[0] != positions[1]:
        return f"their positions are {positions[0]} and {positions[1]}"
    if first.sequences != other.sequences:
        return f"they hold {first.sequences:,} and {other.sequences:,} sequences"
    if _sample_sum(first) != _sample_sum(other):
        return "their tokens or positions differ"
    return None


def _sample_sum(split: StoredSplit) -> int:
    return sum(int(entry.sample_sum, 16) for entry in split.entries) % 2**64


def _differing_keys(first: StoredSplit, other: StoredSplit) -> str:
    there, here = ({key: s.manifest.job.get(key) for key in _DECIDE_THE_TOKENS} for s in (first, other))
    found = list(differences(there, here))[:_SHOWN]
    return f" ({'; '.join(found)})" if found else ""
