"""What the trainers of EAGLE-3 draft models have in common: some residuals, a last state and a loss mask."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from distcap.convert.export.source import ExportSource
from distcap.errors import DistcapError
from distcap.job.quantities import counted
from distcap.read.split import StoredSplit

if TYPE_CHECKING:
    import torch

FORMATS = ("speculators", "specforge")
_RESIDUALS = 3
_ID_AND_MASK_BYTES = 24


class DraftSample(NamedTuple):
    """Nothing is shifted: both trainers do that themselves."""

    input_ids: "torch.Tensor"
    loss_mask: "torch.Tensor"
    states: "torch.Tensor"
    """`[tokens, hooks, width]`."""


def draft_hooks(split: StoredSplit, format: str, asked: Sequence[str]) -> list[str]:
    """The residuals that the draft model reads, by layer, and then the state that its targets come from."""
    model = split.manifest.model
    if model is None or model.blocks is None or split.manifest.tokens is None:
        raise DistcapError(
            f"--format {format} needs a transformers language model's resid_post and a loss mask, "
            f"which {split.name} lacks",
            remedy="Capture text with capture.mask=response, as configs/eagle3.yaml does.",
        )
    # speculators applies the final norm itself, and SpecForge only the head.
    last = f"resid_post.{model.blocks - 1}" if format == "speculators" else "final_norm"
    names = [split.hook_named(name) for name in asked]
    layers = _asked_layers(split, format, names, last) if names else _default_layers(split, model.blocks)
    sites = [*(f"resid_post.{layer}" for layer in layers), last]
    # Of two hooks at one site, the one that was asked for wins, and else the job's first.
    usable = {_site(split, name): name for name in [*reversed(split.hooks), *names] if _is_whole(split, name)}
    lacks = ["a loss mask"] if split.manifest.mask is None else []
    if missing := [site for site in sites if site not in usable]:
        lacks.insert(0, f"{', '.join(missing)} (for every token, and not as sign or topk)")
    if lacks:
        choice = ", or choose other layers with --hook" if set(missing) - {last} else ""
        raise DistcapError(
            f"--format {format} needs {' and '.join(lacks)}, which {split.name} lacks",
            remedy=f"Capture with 'capture.hooks=[{', '.join(sites)}]' capture.positions=all "
            f"capture.mask=response{choice}.",
        )
    return [usable[site] for site in sites]


def _site(split: StoredSplit, name: str) -> str:
    hook = split.hooks[name]
    return f"{hook.site}" if hook.layer is None else f"{hook.site}.{hook.layer}"


def _is_whole(split: StoredSplit, name: str) -> bool:
    has_every_channel = not split.hooks[name].store.startswith(("sign", "topk"))
    return has_every_channel and split.rows(name) == split.totals.tokens


def _asked_layers(split: StoredSplit, format: str, names: Sequence[str], last: str) -> list[int]:
    hooks = {name: split.hooks[name] for name in names if _site(split, name) != last}
    if others := [name for name, hook in hooks.items() if hook.site != "resid_post"]:
        raise DistcapError(f"a draft model reads resid_post, which {others[0]} is not", key="--hook")
    layers = {hook.layer or 0 for hook in hooks.values()}
    if not layers or (format == "specforge" and len(layers) != _RESIDUALS):
        wanted = "three layers" if format == "specforge" else "one or more layers"
        raise DistcapError(f"{format} takes {wanted} besides {last}, not {len(layers)}", key="--hook")
    return sorted(layers)


def _default_layers(split: StoredSplit, blocks: int) -> list[int]:
    """The only three that are stored, or else those that both trainers take by default."""
    inner = set(range(blocks - 1))
    stored = {hook.layer for hook in split.hooks.values() if hook.site == "resid_post"}
    for layers in (inner.intersection(stored), inner & {1, blocks // 2 - 1, blocks - 4}):
        if len(layers) == _RESIDUALS:
            return sorted(layers)
    raise DistcapError(
        f"the trainers have no default layers for a model of {counted(blocks, 'block')}",
        remedy="Capture three layers of resid_post before the last, or name the layers with --hook.",
    )


def draft_samples(source: ExportSource, dtype: "torch.dtype") -> Iterator[DraftSample]:
    """Without those that have nothing to learn from."""
    import torch

    found = False
    for _, sample in source.samples():
        if sample.mask is not None and sample.mask.any():
            found = True
            states = torch.stack([torch.tensor(source.rows(sample, hook)) for hook in source.hooks], dim=1)
            ids, mask = (torch.tensor(array).long() for array in (sample.tokens, sample.mask))
            yield DraftSample(ids, mask, states.to(dtype))
    if not found:
        raise DistcapError(
            f"the mask of {source.split.name} chooses no token",
            remedy="Check capture.mask and tokens.length.",
        )


def draft_bytes(source: ExportSource, dtype: "torch.dtype") -> int:
    states = sum(map(source.columns, source.hooks)) * dtype.itemsize
    return source.split.totals.tokens * (states + _ID_AND_MASK_BYTES)


def draft_notes(source: ExportSource, written: int) -> list[str]:
    empty = source.split.sequences - written
    left_out = [f"Left out {counted(empty, 'sequence')} in which the mask chooses no token."] if empty else []
    return [*left_out, f"It holds {', '.join(source.hooks)}."]


def draft_layers(source: ExportSource) -> list[int]:
    return [source.split.hooks[hook].layer or 0 for hook in source.hooks[:-1]]
