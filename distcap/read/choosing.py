"""Checks the split and the hooks that a command was asked for."""

import re
from collections.abc import Iterable
from typing import cast

from distcap.errors import DistcapError, suggestion
from distcap.store.output import Output
from distcap.store.records import Split

_SAELENS_SPELLING = re.compile(r"blocks\.(\d+)\.hook_(resid_(?:pre|mid|post))")


def chosen_split(output: Output, split: str) -> Split:
    if not output.shards(split):
        raise DistcapError(
            f"the {split} split of {output.folder.name} has no sequence. Choose another --split."
        )
    return cast(Split, split)


def chosen_hooks(output: Output, asked: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(_stored_name(output, name) for name in asked))


def _stored_name(output: Output, asked: str) -> str:
    hooks = list(output.manifest.hooks)
    for name in (asked, _SAELENS_SPELLING.sub(r"\2.\1", asked)):
        if name in hooks:
            return name
    known = ", ".join(hooks[:8]) + (f" and {len(hooks) - 8} more" if len(hooks) > 8 else "")
    raise DistcapError(
        f"{output.folder.name} has no hook {asked!r}; it has {known or 'only tokens'}."
        + suggestion(asked, hooks)
    )
