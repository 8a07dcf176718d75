"""Keeps one block's matrices on the device, and reads the next block's meanwhile."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from distcap.job.schema import Job
from distcap.model.layerwise.adapting import Rewrite, showing_weights
from distcap.model.layerwise.checkpoint import BlockReader
from distcap.model.layerwise.kernel_queue import KernelQueue
from distcap.model.layerwise.passes import Attributes, in_step, pause
from distcap.model.layerwise.quantised import forget_packed, is_packed
from distcap.model.layerwise.rule import MemoryBudget
from distcap.model.loading.adapters import adapter_options, add_adapter
from distcap.model.loading.devices import Placement
from distcap.model.loading.meta_model import configs_of
from distcap.model.loading.traced_model import TracedModel, model_keys
from distcap.model.loading.weights import load_model
from distcap.model.sites.points import current_pass
from distcap.storage.background import in_background

T = TypeVar("T")

Step = Callable[[int | None], None]
"""Told the number of each pass that enters a block, and None now and then while a block loads."""

_POLL_SECONDS = 0.05


class StreamedBlocks:
    """A matrix that is not loaded is a NaN of its shape, so that the model looks like a resident one."""

    def __init__(self, job: Job, traced: TracedModel, unneeded: Sequence[str], budget: MemoryBudget) -> None:
        self.budget, self._paths = budget, budget.footprint.blocks
        self.reader = BlockReader(self._paths, budget.device)
        self.model = load_model(job, traced, Placement(budget.device), unneeded, self.reader.load_the_rest)
        self._weights: list[dict[str, nn.Parameter]] = [
            {key: getattr(*place) for key, place in self.reader.places[path].items()} for path in self._paths
        ]
        self._absent = {weight: weight.data for block in self._weights for weight in block.values()}
        self._forms: dict[nn.Parameter, Callable[[], Tensor]] = {}
        self._formed: dict[nn.Parameter, Tensor] = {}
        self._rewrites: dict[nn.Parameter, Rewrite] = {}
        self._kernels = KernelQueue(budget.device)
        self._loaded: int | None = None
        self._next: tuple[int, Future[dict[str, Tensor]], threading.Event] | None = None
        if (adapter := traced.plan.adapter) is not None:
            options = adapter_options(model_keys(job))
            add_adapter(self.model, adapter, options, [*unneeded], budget.device, self._adapting)
            self.model.requires_grad_(False)
        for number, path in enumerate(self._paths):
            block = self.model.get_submodule(path)
            vars(block)["_call_impl"] = partial(self._call, number, block._call_impl)

    @property
    def is_sweeping(self) -> bool:
        return current_pass.get() is not None

    def streams(self, weight: Tensor) -> bool:
        return weight in self._absent

    def replace(
        self, weight: nn.Parameter, form: Callable[[], Tensor], undo: ExitStack
    ) -> Callable[[], Tensor]:
        """Each time the weight has loaded, `form` makes what takes its place. The result fetches that."""
        self._unload()
        self._forms[weight] = form
        undo.callback(self._unload)
        undo.callback(self._forms.pop, weight)
        return lambda: self._formed[weight]

    def sweep(self, runs: Sequence[Callable[[], T]], own: Attributes, step: Step) -> list[T]:
        def before(run: int, block: int) -> None:
            self._load(block, step)
            self._kernels.limit()
            step(run)

        # Our attention is switched on in the model's configurations, for one pass.
        switches = [(config, "_attn_implementation_internal") for config in configs_of(self.model)]
        return in_step(runs, [*own, *switches], before)

    def close(self) -> None:
        self._cancel()
        self._unload()

    @contextmanager
    def _adapting(self, config: Any) -> Iterator[None]:
        def load(module: nn.Module) -> list[nn.Parameter]:
            for number, path in enumerate(self._paths):
                if places := [place for place in self.reader.places[path].values() if place[0] is module]:
                    self._load(number, lambda _: None)
                    return [getattr(*place) for place in places]
            return []

        try:
            with showing_weights(config, load, self._rewrites):
                yield
        finally:
            self.close()
        for weight in self.model.parameters():
            if 0 in weight.stride() and not self.streams(weight):  # A copy for `modules_to_save` to fill.
                weight.data = weight.data.contiguous()

    def _call(self, number: int, block: Callable[..., T], /, *args: object, **kwargs: object) -> T:
        """Not a hook: torch lists those first, and would go on to call the ones of passes that have ended."""
        pause(number)
        self._load(number, lambda _: None)
        return block(*args, **kwargs)

    def _load(self, number: int, step: Step) -> None:
        if number == self._loaded:
            return
        self._unload()
        future = self._read(number)
        while not wait([future], _POLL_SECONDS).done:
            step(None)
        self._next = None
        tensors = future.result()
        for key, weight in self._weights[number].items():
            if is_packed(tensors[key]):
                setattr(*self.reader.places[self._paths[number]][key], tensors.pop(key))
                continue
            weight.data = tensors.pop(key)
            if weight in self._rewrites:
                weight.data = self._rewrites[weight](weight.data)
            if weight in self._forms:
                self._formed[weight] = self._forms[weight]()
                weight.data = self._absent[weight]
        self._loaded = number
        self._kernels.drain()  # As in `_unload`: a rewrite has freed matrices that it may still be reading.
        if len(self._paths) > 1:
            self._read((number + 1) % len(self._paths))

    def _read(self, number: int) -> Future[dict[str, Tensor]]:
        if self._next is None or self._next[0] != number:
            self._cancel()
            cancelled = threading.Event()
            future = in_background(partial(self.reader.read, self._paths[number], cancelled))
            self._next = number, future, cancelled
        return self._next[1]

    def _cancel(self) -> None:
        """It waits for the tensor in hand: a thread that is inside torch at the exit aborts the process."""
        if self._next is not None:
            (_, future, cancelled), self._next = self._next, None
            cancelled.set()
            wait([future])

    def _unload(self) -> None:
        if self._loaded is None:
            return
        # The reader's stream will be given this memory, and does not wait for the block's kernels.
        self._kernels.drain()
        for key, (module, name) in self.reader.places[self._paths[self._loaded]].items():
            weight = self._weights[self._loaded][key]
            weight.data = self._absent[weight]
            if is_packed(getattr(module, name)):
                setattr(module, name, weight)
                forget_packed(module)
        self._formed.clear()
        self._loaded = None
