"""The `run` section of a job: settings that may change between restarts."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from distcap.job.keys.fields import AUTO_OR_COUNT, Location, Options, Section, Size
from distcap.job.yaml_text import typed


def _text_keys(value: object) -> object:
    return {str(key): item for key, item in value.items()} if isinstance(value, dict) else value


class RunKeys(Section):
    device: str = "auto"
    """`auto` (this rank's GPU, else the CPU), `cpu`, `cuda`, `cuda:N` or `mps`."""
    device_map: Annotated[Literal["auto"] | dict[str, int | str] | None, BeforeValidator(typed)] = None
    """`auto` spreads the model over this rank's GPUs, the CPU and disk. Or a map, as in transformers."""
    layerwise: bool | Literal["auto"] = "auto"
    """Hold a block or two on the device at a time. `auto` does so where the weights do not fit."""
    max_memory: Annotated[dict[str, Size] | None, BeforeValidator(_text_keys)] = None
    """The most that a device map or `layerwise` may put on each device, as in `{0: 70GB, cpu: 200GB}`."""
    offload_folder: Location | None = None
    """Where a device map offloads weights to disk. Default: the temporary folder."""
    batch_tokens: Annotated[int | Literal["auto"], AUTO_OR_COUNT] = "auto"
    """Tokens that a batch computes, padding included."""
    threads: Annotated[int | Literal["auto"], AUTO_OR_COUNT] = "auto"
    """CPU threads a rank. `auto` is your `OMP_NUM_THREADS`, or else an equal part of the node's cores."""
    optimize: bool = True
    """Use the faster kernels. `false` runs the model's own modules."""
    compile: bool = False
    """Compile the blocks with `torch.compile`, at start-up. It needs a C++ compiler, and on a GPU Triton."""
    take_over: bool = False
    """When this rank's share is done, write other shares' missing shards."""
    retry_seconds: Annotated[float, Field(ge=0)] = 300
    """How long one request to a source or the output is retried before the rank gives up."""
    source_options: Options = Field(default_factory=dict, repr=False)
    """Passed to fsspec for the source; never stored."""
    output_options: Options = Field(default_factory=dict, repr=False)
    """Passed to fsspec for the output; never stored."""
