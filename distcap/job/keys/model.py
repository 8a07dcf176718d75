"""The `model` and `capture` sections of a job."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from distcap.job.keys.fields import Location, Options, Section, listed
from distcap.job.keys.rows import Pool, Positions, require_one_pool
from distcap.job.site_names import continues_layers

STORE_PATTERN = r"float32|float16|bfloat16|int8|sign|topk:[1-9]\d{0,8}"

_OWN_KEYS = {
    "revision": "model.revision",
    "dtype": "model.dtype",
    "torch_dtype": "model.dtype",
    "attn_implementation": "model.attention",
    "trust_remote_code": "model.trust_remote_code",
    "device_map": "run.device_map",
    "max_memory": "run.max_memory",
    "offload_folder": "run.offload_folder",
}


def _known_store(store: str) -> str:
    if store != "auto" and not re.fullmatch(STORE_PATTERN, store):
        raise ValueError(
            f"{store!r} is not a store. Use auto, float32, float16, bfloat16, int8, sign or topk:K"
        )
    return store


Store = Annotated[str, AfterValidator(_known_store)]


class SpliceKeys(Section):
    site: str
    """The activation to replace, such as `resid_post.6`."""
    sae: Location | None = None
    """A SAELens or sparsify folder or Gemma Scope .npz: a path, or the Hub's `OWNER/REPOSITORY[/PATH]`."""
    revision: str | None = None
    """A Hub SAE's branch, tag or commit. The plan pins its commit."""
    loader: str | None = None
    """`package.module:function` that returns any module from rows to rows, in place of `sae`."""
    kwargs: Options = Field(default_factory=dict)
    """Passed to the loader."""
    special: bool = False
    """Replace special tokens' rows too."""

    @model_validator(mode="after")
    def _named_once(self) -> Self:
        if (self.sae is None) == (self.loader is None):
            raise ValueError("give either sae (a path or a Hub id) or loader (package.module:function)")
        if self.kwargs and self.loader is None:
            raise ValueError("kwargs are passed to a loader, and there is none. Remove them")
        if self.revision and self.sae is None:
            raise ValueError("revision is for an SAE on the Hub, and a loader is given. Remove it")
        return self


def _site_shorthand(hook: object) -> object:
    if not isinstance(hook, dict):
        return {"site": hook} if isinstance(hook, str) else hook
    keys: dict[object, object] = {}
    for key, value in hook.items():
        if value is None and continues_layers(keys.get("site"), key):
            keys["site"] = f"{keys['site']},{key}"
        else:
            keys[key] = value
    return keys


def _not_an_array(vector: object) -> object:
    if hasattr(vector, "shape") or isinstance(vector, list):
        raise ValueError("a vector is given as a file. Save it with numpy.save, and give the path")
    return vector


_VectorFile = Annotated[Location | None, BeforeValidator(_not_an_array)]


class EditKeys(Section):
    site: str
    """The activation to change, such as `resid_post.6` or `resid_post.*`."""
    add: _VectorFile = None
    """A .npy or .safetensors file with one vector, which is added to each row."""
    scale: float = 1
    """What the vector of `add` is multiplied by."""
    project_out: _VectorFile = None
    """Such a file, whose vector's direction is removed from each row."""
    zero: bool = False
    """Set each row to zero."""
    positions: Positions = "all"
    """Which tokens' rows are changed."""

    @model_validator(mode="after")
    def _one_change(self) -> Self:
        if (self.add is not None) + (self.project_out is not None) + self.zero != 1:
            raise ValueError("an edit needs exactly one of add: FILE, project_out: FILE and zero: true")
        if self.scale != 1 and self.add is None:
            raise ValueError("scale multiplies the vector of add, and there is none. Remove it")
        if self.positions == "mean":
            raise ValueError("positions: mean is a pool, and an edit changes tokens' rows. Use content")
        return self

    @property
    def vector(self) -> str | None:
        return self.add or self.project_out


class ModelKeys(Section):
    name: Location | None = None
    """A Hub id or folder."""
    revision: str | None = None
    """A branch, tag or commit. The plan pins its commit."""
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    """The compute dtype. `auto` is the checkpoint's own, never a property of the machine."""
    adapter: Location | None = None
    """A PEFT adapter's Hub id or folder."""
    attention: str | None = None
    """The attention implementation, as transformers names it."""
    trust_remote_code: bool = False
    """Run code from the model's repository."""
    kwargs: Options = Field(default_factory=dict)
    """Passed to `from_pretrained`, or to the loader."""
    loader: str | None = None
    """`package.module:function` that returns any `torch.nn.Module`, in place of `name`."""
    splice: SpliceKeys | None = None
    """Replace an activation by a sparse autoencoder's reconstruction."""
    edits: Annotated[list[Annotated[EditKeys, BeforeValidator(_site_shorthand)]], BeforeValidator(listed)] = (
        Field(default_factory=list)
    )
    """Changes to activations, applied in order, also while generating."""

    @property
    def hub_options(self) -> Options:
        """Those of `kwargs` that say where files come from."""
        names = ("token", "cache_dir", "subfolder", "local_files_only")
        return {name: self.kwargs[name] for name in names if name in self.kwargs}

    @model_validator(mode="after")
    def _named_once(self) -> Self:
        if (self.name is None) == (self.loader is None):
            raise ValueError("give either name (a Hub id or folder) or loader (package.module:function)")
        for key in ("revision", "adapter", "attention", "trust_remote_code"):
            if self.loader is not None and getattr(self, key):
                raise ValueError(f"{key} would be ignored with a loader. Pass what it needs in kwargs")
        for given, key in _OWN_KEYS.items():
            if self.name is not None and given in self.kwargs:
                raise ValueError(f"kwargs may not hold {given}. Set {key} instead")
        return self


class HookKeys(Section):
    site: str | None = None
    """`NAME.LAYER`, where LAYER is `6`, `-1`, `0-3`, `0,2,4` or `*`. A plain string in `hooks` is a site."""
    module: str | None = None
    """A module's path, or a glob of paths, in place of `site`."""
    side: Literal["input", "output"] = "output"
    """Which side of `module` to capture."""
    name: str | None = None
    """The stored name. Default: the site, or the module's path."""
    store: Store | None = None
    """This hook's store. Default: `capture.store`."""
    channels_first: bool = False
    """The module's tensor is `[batch, channels, positions...]`."""
    sae: Location | None = None
    """Store this SAE's latents in place of the rows, as `topk:K`. It is named as in `model.splice.sae`."""
    positions: Positions | None = None
    """This hook's tokens. Default: `capture.positions`."""
    pool: Pool | None = None
    """This hook's pool. Default: `capture.pool`."""

    @model_validator(mode="after")
    def _one_target(self) -> Self:
        require_one_pool(self.positions, self.pool)
        if (self.site is None) == (self.module is None):
            raise ValueError("a hook needs either site or module, as in {site: resid_post.6}")
        if self.site is not None and (self.side != "output" or self.channels_first):
            raise ValueError("side and channels_first go with module. A site has its own")
        if self.sae is not None and not (self.store or "auto").startswith(("auto", "topk")):
            raise ValueError(
                f"an SAE's latents are stored sparse, not as {self.store}. Use topk:K, or no store"
            )
        return self


def _with_whole_layer_lists(given: object) -> list[object]:
    hooks: list[object] = []
    for hook in listed(given):
        if hooks and continues_layers(hooks[-1], hook):
            hooks[-1] = f"{hooks[-1]},{hook}"
        else:
            hooks.append(hook)
    return hooks


_SiteOrHookKeys = Annotated[HookKeys, BeforeValidator(_site_shorthand)]


class CaptureKeys(Section):
    hooks: Annotated[list[_SiteOrHookKeys], BeforeValidator(_with_whole_layer_lists)] = Field(
        default_factory=list
    )
    """What to capture, all in one pass."""
    positions: Positions = "all"
    """Which tokens' rows are stored: a name, `-2`, `"-5:"`, `{match: COLUMN}` or `{span: [START, END]}`."""
    pool: Pool | None = None
    """Makes one row of the chosen ones."""
    mask: Positions | None = None
    """Any `positions` value, stored as a flag for each token. It selects nothing."""
    store: Store = "auto"
    """`auto` (the compute dtype), `float32`, `float16`, `bfloat16`, `int8`, `sign` or `topk:K`."""

    @model_validator(mode="after")
    def _one_pool(self) -> Self:
        require_one_pool(self.positions, self.pool)
        return self
