"""Turns a job's `capture.hooks` into named points, and refuses those that the model does not have."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple, NoReturn

from torch import nn

from distcap.errors import DistcapError, suggestion
from distcap.format.job_rows import hook_selection
from distcap.format.plan.hooks import HOOK_NAME_RULE, is_hook_name
from distcap.format.row_selection import RowSelection
from distcap.job.keys.model import CaptureKeys, HookKeys
from distcap.job.quantities import first_few
from distcap.job.site_names import layer_spans, names_several, our_spelling
from distcap.model.sites.points import Point
from distcap.model.sites.structure import BLOCK_SITES, MODEL_SITES, SPLICE_SITES, Structure


class Hook(NamedTuple):
    point: Point
    store: str | None
    """The hook's own, if it has one."""
    site: str | None = None
    layer: int | None = None
    sae: str | None = None
    rows: RowSelection = RowSelection("all")

    @property
    def site_name(self) -> str | None:
        return self.site if self.layer is None else f"{self.site}.{self.layer}"


def refuse(problem: str) -> NoReturn:
    raise DistcapError(problem, key="capture.hooks")


def choose_hooks(
    capture: CaptureKeys, model: nn.Module, structure: Structure | None, model_name: str
) -> dict[str, Hook]:
    """`structure` is None where the input is arrays."""
    hooks: dict[str, Hook] = {}
    for keys in capture.hooks:
        if keys.site is None:
            found = list(_module_hooks(keys, model, model_name))
        elif structure is None:
            refuse(f"{keys.site!r} is a site, and sites need tokens. {_offer_modules(model)}")
        else:
            found = list(_site_hooks(keys.site, keys.store, structure, model_name))
        for number, (name, hook) in enumerate(found):
            hook = hook._replace(rows=hook_selection(capture, keys))
            if keys.sae is not None:
                name, hook = f"latents.{name}", hook._replace(sae=keys.sae)
            if keys.name is not None:
                suffix = number if hook.layer is None else hook.layer
                name = f"{keys.name}.{suffix}" if _is_pattern(keys) else keys.name
            _check_name(name, hook)
            if hooks.setdefault(name, hook) != hook:
                refuse(f"two hooks are named {name!r}. Give one of them a `name` of its own.")
    return hooks


def _is_pattern(keys: HookKeys) -> bool:
    return bool(re.search(r"[*?\[]", keys.module) if keys.module else names_several(keys.site or ""))


def _check_name(name: str, hook: Hook) -> None:
    if not is_hook_name(name):
        refuse(f"{name!r} cannot be a hook's name. Give it a `name` of {HOOK_NAME_RULE}.")
    own = None if hook.sae else hook.site_name
    site, _, layer = name.partition(".")
    if name != own and (name in MODEL_SITES + SPLICE_SITES or (site in BLOCK_SITES and layer.isdigit())):
        refuse(f"{name!r} is the name of a site, and this hook is not that site. Give it another `name`.")


def _site_hooks(spec: str, store: str | None, structure: Structure, model: str) -> Iterator[tuple[str, Hook]]:
    site, dot, layers = our_spelling(spec).partition(".")
    if site in MODEL_SITES + SPLICE_SITES:
        if dot:
            refuse(f"{site} has no layer. Write {site!r}, not {spec!r}.")
        found = structure.sites["loss" if site in SPLICE_SITES else site]
        if isinstance(found, str):
            refuse(f"{model} has no {site}: {found}. {_offer_sites(structure, 0, model)}")
        yield site, Hook(found, store, site)
        return
    if site not in BLOCK_SITES:
        _refuse_unknown(spec, structure, model)
    for layer in layers_named(spec, layers, len(structure.blocks), model):
        found = structure.blocks[layer].sites[site]
        if isinstance(found, str):
            refuse(f"{model} has no {site}.{layer}: {found}. {_offer_sites(structure, layer, model)}")
        yield f"{site}.{layer}", Hook(found, store, site, layer)


def _refuse_unknown(spec: str, structure: Structure, model: str) -> NoReturn:
    if spec in structure.trace.calls_of:
        refuse(f"{spec!r} is a module's path, not a site. Write {{module: {spec}}}.")
    if "hook_" in spec:
        refuse(
            f"{spec!r} is not a site. Of SAELens's names only blocks.N.hook_resid_pre, _mid and _post are "
            "accepted; docs/sites.md maps the others."
        )
    nearest = suggestion(spec.partition(".")[0], (*BLOCK_SITES, *MODEL_SITES, *SPLICE_SITES))
    refuse(f"{spec!r} is not a site.{nearest} {_offer_sites(structure, 0, model)}")


def layers_named(spec: str, text: str, blocks: int, model: str) -> list[int]:
    spans = layer_spans(text)
    if spans is None:
        site = spec.partition(".")[0]
        refuse(f"{spec!r} needs a layer, as in {site}.6, {site}.-1, {site}.0-3, {site}.0,2,4 or {site}.*.")
    if blocks == 0:
        refuse(f"{model} has no list of blocks, so no {spec}. Name a module, as in {{module: PATH}}.")
    if any(span.is_backwards for span in spans):
        refuse(f"{spec!r} names no layer. Write the lower one first.")
    if not all(-blocks <= end < blocks for span in spans for end in span):
        refuse(f"{spec!r} is out of range; {model} has blocks 0 to {blocks - 1}.")
    return sorted({layer for first, last in spans for layer in range(first % blocks, last % blocks + 1)})


def _offer_sites(structure: Structure, layer: int, model: str) -> str:
    block = structure.blocks[layer].sites if structure.blocks else {}
    there = [
        f"{site} ({found.module})" if site in ("resid_post", "mlp_in", "attn_z") else site
        for site, found in (block | structure.sites).items()
        if isinstance(found, Point)
    ]
    return f"It has {', '.join(there) or 'no site'}. `distcap sites {model}` lists every module's path."


def hookable_paths(model: nn.Module) -> list[str]:
    containers = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
    return [path for path, module in model.named_modules() if path and not isinstance(module, containers)]


def _module_hooks(keys: HookKeys, model: nn.Module, model_name: str) -> Iterator[tuple[str, Hook]]:
    pattern, paths = keys.module or "", hookable_paths(model)
    matches = [path for path in paths if _matches(path.split("."), pattern.split("."))]
    if not matches:
        refuse(f"{model_name} has no module {pattern!r}.{suggestion(pattern, paths)} {_offer_modules(model)}")
    for path in matches:
        name = path.lower() if keys.side == "output" else f"{path.lower()}.input"
        yield name, Hook(Point(path, keys.side, channels_first=keys.channels_first), keys.store)


def _matches(path: list[str], pattern: list[str]) -> bool:
    """`*` stays within one part of the path, and `**` stands for any number of parts."""
    if pattern[:1] == ["**"]:
        return any(_matches(path[skipped:], pattern[1:]) for skipped in range(len(path) + 1))
    if not path or not pattern:
        return path == pattern
    return fnmatchcase(path[0], pattern[0]) and _matches(path[1:], pattern[1:])


def _offer_modules(model: nn.Module) -> str:
    paths = first_few(hookable_paths(model), 12)
    return f"Write {{module: PATH}} with one of {paths}. `distcap sites` lists them all."
