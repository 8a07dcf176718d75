"""A model's sites and modules as tables, with the blocks that are alike folded into one line."""

from itertools import groupby

from torch import nn

from distcap.model.sites.choosing import hookable_paths
from distcap.model.sites.geometry import axes_at
from distcap.model.sites.points import Point, Side, is_within
from distcap.model.sites.structure import BLOCK_SITES, Structure

Line = tuple[str | int, ...]


def list_sites(structure: Structure) -> tuple[list[Line], list[Line]]:
    """Those that the model has, and those that it refuses, with the reason."""

    def described(site: str, found: Point | str) -> Line:
        if isinstance(found, str):
            return (found,)
        others = (f" {'-' if p.scale < 0 else '+'} {_folded(p.module, structure)}" for p in found.plus)
        modules = _folded(found.module, structure) + "".join(others)
        return structure.site_width(site, found) or "-", modules, found.side

    lines: list[Line] = []
    for site in BLOCK_SITES:
        facts = [described(site, block.sites[site]) for block in structure.blocks]
        for fact, run in groupby(range(len(facts)), key=facts.__getitem__):
            first, *others = run
            lines.append((site, f"{first}-{others[-1]}" if others else str(first), *fact))
    lines += [(site, "", *described(site, found)) for site, found in structure.sites.items()]
    return [line for line in lines if len(line) > 3], [line for line in lines if len(line) == 3]


def list_modules(model: nn.Module, structure: Structure | None, *, media: bool = False) -> list[Line]:
    """With the width of each side, or `-` where a side does not give one row a position, once a pass."""

    def width(path: str, side: Side) -> str:
        calls = structure.trace.calls_of.get(path, []) if structure else []
        if (
            structure is None
            or len(calls) != 1
            or not (calls[0].inputs if side == "input" else calls[0].outputs)
        ):
            return "-"
        if media:
            axes = axes_at(Point(path, side), structure.trace)
            return "-" if isinstance(axes, str) else str(axes.width)
        return str(structure.width(Point(path, side)) or "-")

    paths = hookable_paths(model)
    if media and structure:  # A text tower or a decoder never runs.
        paths = [path for path in paths if structure.trace.calls_of.get(path)]

    lines = (
        (
            _folded(path, structure),
            type(model.get_submodule(path)).__name__,
            width(path, "input"),
            width(path, "output"),
        )
        for path in paths
    )
    return list(dict.fromkeys(lines))


def _folded(path: str, structure: Structure | None) -> str:
    for block in structure.blocks if structure else []:
        if is_within(path, block.path):
            return f"{block.path.rpartition('.')[0]}.*{path.removeprefix(block.path)}".lstrip(".")
    return path
