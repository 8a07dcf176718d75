"""How a hook's rows are laid out as .npy members, and how they are decoded."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field, model_validator

from distcap.format.plan.geometry import Geometry
from distcap.format.records import Natural, OutputRecord, when_set
from distcap.job.keys.model import STORE_PATTERN
from distcap.job.keys.rows import Pool, Positions

INT8_GROUP = 32
LOSS_SITES = ("loss", "base_loss", "kl", "ablated_loss")
"""One number for each token that is predicted. Position 0 holds a 0."""
_NAME_PATTERN = r"[a-z0-9_][a-z0-9_.-]{0,199}"

_RESERVED = ("tokens", "positions", "docs", "json")
HOOK_NAME_RULE = f"lower-case letters, digits, '_', '.' and '-', other than {', '.join(_RESERVED)}"
HookName = Annotated[str, Field(pattern=f"^{_NAME_PATTERN}$")]


def is_hook_name(name: str) -> bool:
    return bool(re.fullmatch(_NAME_PATTERN, name)) and name not in _RESERVED


class Member(NamedTuple):
    """One `[rows, columns]` array of each sample. Its name in the tar is `KEY.name`."""

    name: str
    dtype: np.dtype[Any]
    columns: int

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * self.columns


def members_of(hook: str, store: str, width: int) -> list[Member]:
    kind, _, k = store.partition(":")
    layouts = {
        "float32": [("", "<f4", width)],
        "float16": [("", "<f2", width)],
        "bfloat16": [(".bf16", "<u2", width)],
        "int8": [(".int8", "i1", width), (".scale", "<f4", math.ceil(width / INT8_GROUP))],
        "sign": [(".sign", "u1", math.ceil(width / 8))],
        "topk": [(".values", "<f4", int(k or 0)), (".indices", "<i4", int(k or 0))],
    }
    return [
        Member(f"{hook}{suffix}.npy", np.dtype(dtype), columns) for suffix, dtype, columns in layouts[kind]
    ]


class HookRecord(OutputRecord):
    module: str
    side: Literal["input", "output"]
    width: Annotated[int, Field(ge=1, le=2**26)]
    store: Annotated[str, Field(pattern=f"^({STORE_PATTERN})$")]
    members: list[str]
    site: str | None = None
    """The site without its layer, such as `resid_post` or `loss`. None for a module path, and latents."""
    layer: Natural | None = None
    rows: Natural | None = None
    """Where the input is not tokens: the rows that the first sample gave, for estimates."""
    skips_first: bool = False
    """A mean of losses leaves out position 0, which has none. Plans without this average its 0 in."""
    sae: str | None = None
    """The rows are this SAE's latents. A key of the model's `saes`."""
    geometry: Geometry | None = None
    """For images and sound."""
    positions: Positions | None = when_set()
    pool: Pool | None = when_set()
    """With `positions`, the hook's own selection. Without, it has the job's."""

    @classmethod
    def named(cls, name: str, *, store: str, width: int, **fields: Any) -> Self:
        members = [member.name for member in members_of(name, store, width)]
        return cls(store=store, width=width, members=members, **fields)

    @model_validator(mode="after")
    def _members_fit_the_store(self) -> Self:
        layout = members_of("", self.store, self.width)
        if len(layout) != len(self.members) or layout[0].columns > self.width:
            raise ValueError(f"the members do not fit the store {self.store}")
        if self.sae is not None and not self.is_top_k:
            raise ValueError(f"latents cannot have the store {self.store}")
        return self

    @property
    def has_own_rows(self) -> bool:
        """The positions and special rows that are recorded for the whole job are not this hook's."""
        return self.positions is not None or self.geometry is not None

    @property
    def is_top_k(self) -> bool:
        return self.store.startswith("topk")

    @property
    def is_loss(self) -> bool:
        return self.site in LOSS_SITES

    @property
    def layout(self) -> list[Member]:
        unnamed = members_of("", self.store, self.width)
        return [member._replace(name=name) for member, name in zip(unnamed, self.members, strict=True)]

    @property
    def row_bytes(self) -> int:
        return sum(member.row_bytes for member in self.layout)


def input_shape(hooks: Mapping[str, HookRecord]) -> tuple[int, ...] | None:
    """What the processor makes of each image or clip, if that has one shape."""
    return next((hook.geometry.input for hook in hooks.values() if hook.geometry), None)


def _named_after_their_hooks(hooks: dict[str, HookRecord]) -> dict[str, HookRecord]:
    for name, hook in hooks.items():
        if hook.members != [member.name for member in members_of(name, hook.store, hook.width)]:
            raise ValueError(f"the members of {name} are not named after it")
    return hooks


Hooks = Annotated[dict[HookName, HookRecord], AfterValidator(_named_after_their_hooks)]


def decode(hook: HookRecord, arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Dense `[rows, width]` from a hook's members: float32, or bool for `sign`. May be a view of them."""
    first = arrays[0]
    if hook.store == "bfloat16":
        return (first.astype(np.uint32) << 16).view(np.float32)
    if hook.store == "int8":
        scales = np.repeat(arrays[1], INT8_GROUP, axis=-1)[:, : hook.width]
        scales *= first
        return scales
    if hook.store == "sign":
        return np.unpackbits(first, axis=-1, count=hook.width).view(np.bool_)
    if hook.is_top_k:
        dense = np.zeros((len(first), hook.width), np.float32)
        np.put_along_axis(dense, arrays[1], first, axis=-1)
        return dense
    return first.astype(np.float32, copy=False)
