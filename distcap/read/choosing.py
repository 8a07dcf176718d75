"""Checks the split and the hooks that were asked for."""

from collections.abc import Collection, Iterable

from distcap.errors import DistcapError, suggestion
from distcap.job.quantities import first_few
from distcap.job.saelens_names import our_spelling
from distcap.read.split import StoredSplit
from distcap.store.output import Output

_HOOKS_SHOWN = 8


def chosen_split(output: Output, name: str) -> StoredSplit:
    split = StoredSplit(output, name)
    if not split.sequences:
        raise DistcapError(f"the {name} split of {split.name} has no sequence. Choose another --split.")
    return split


def chosen_hooks(split: StoredSplit, asked: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(_stored_name(split, name) for name in asked))


def _stored_name(split: StoredSplit, asked: str) -> str:
    for name in (asked, our_spelling(asked)):
        if name in split.hooks:
            return name
    raise unknown_hook(split.name, asked, split.hooks)


def unknown_hook(output: str, asked: object, hooks: Collection[str]) -> DistcapError:
    return DistcapError(f"{output} has no hook {asked!r}.{suggestion(str(asked), hooks)} {listing(hooks)}")


def listing(hooks: Collection[str]) -> str:
    if not hooks:
        return "The output holds tokens only."
    return f"The hooks are {first_few(hooks, _HOOKS_SHOWN)}."
