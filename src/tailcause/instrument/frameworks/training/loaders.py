"""Times the wait for a batch, in PyTorch's loaders and in those that wrap them."""

from __future__ import annotations

import sys
from collections import UserDict
from collections.abc import Callable, Generator
from functools import wraps
from time import monotonic_ns
from typing import TYPE_CHECKING, Any
from weakref import ref

from ...ring import COPY, DATA, PART_OF_BATCH
from .. import marks
from . import settings
from .loop import Loop, Pass, this_thread
from .wrapping import FAILED, Hook

if TYPE_CHECKING:  # Python 3.8 cannot evaluate types like these
    Wait = tuple[Loop, Pass]

_MAX_PARTS, _MAX_DEPTH = 16, 3


def report_rank() -> None:
    """Called from a loop only: the workers of an inference engine have ranks too, and no steps."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        marks.report_rank(distributed.get_rank(), distributed.get_world_size())


class Loaders:
    def __init__(self, hook: Hook, torch: Any) -> None:
        self._hook, self._tensor, self._has_gradients = hook, torch.Tensor, torch.is_grad_enabled
        self._passes: dict[int, Pass] = {}  # by the iterator's id
        self._rows = 0  # of a tensor in the last batch

    def begin_pass(self, loader: object) -> Wait | None:
        report_rank()
        return self.begin_fetch(loader, Pass(loader))

    def end_start(self, wait: Wait, iterator: object) -> None:
        loop, source = wait
        loop.end_loading()
        if iterator is not FAILED:
            self._follow(iterator, source)

    def begin_fetch(self, iterator: object, source: Pass | None = None) -> Wait | None:
        loop = this_thread.loop
        if loop.is_loading:  # a loader within a loader
            return None
        source = source or self._passes.get(id(iterator)) or self._follow(iterator, Pass())
        if not source.is_training and Loop.has_optimizer:
            source.has_gradients = self._has_gradients()
        loop.begin_loading(source)
        return loop, source

    def end_fetch(self, wait: Wait, batch: object) -> None:
        loop, source = wait
        if batch is FAILED:
            loop.end_loading()
            loop.end_pass(source, is_exhausted=True)
            # Python discards what a signal's handler raises in a weak reference's callback.
            if self._passes.get(source.key) is source:
                del self._passes[source.key]
            source.watcher = None
        else:
            self._rows = 0
            size, most = self._elements(batch, _MAX_DEPTH), source.loader.get("batch_size", 0)
            # A pass's last batch may be short, and a batch's first dimension may be its time.
            samples = min(self._rows or most, most)  # type: ignore[call-overload]
            loop.end_loading(source, size, samples)

    def around_generator(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For an `__iter__` that is a generator, and may read ahead of the job."""
        fetch = self._hook.around(_advance, self.begin_fetch, self.end_fetch)

        @wraps(function)
        def batches(*args: Any, **kwargs: Any) -> Generator[Any, None, None]:
            inner, source = function(*args, **kwargs), Pass()
            self._hook.call(_begin_generator, source, *args[:1])
            try:
                while True:
                    try:
                        held = [fetch(inner, source)]
                    except StopIteration:
                        return
                    yield held.pop()  # a name would keep the batch alive
            finally:
                inner.close()
                self._hook.call(_abandon, source)

        return batches

    def _follow(self, iterator: object, source: Pass) -> Pass:
        """A loop that is left early frees its iterator."""
        key, home = id(iterator), ref(this_thread.loop)

        def leave() -> None:
            if (left := self._passes.pop(key, None)) and home() is this_thread.loop:
                _abandon(left)

        if earlier := self._passes.get(key):  # persistent workers keep their iterator
            earlier.watcher = None
        source.watcher = ref(iterator, self._hook.around(id, lambda _: leave()))
        self._passes[key], source.key = source, key
        return source

    def _elements(self, batch: Any, depth: int) -> int:
        """Of the batch's tensors, by their shapes. Only types whose methods we know are asked."""
        kind = type(batch)
        if kind is self._tensor:
            self._rows = len(batch) if batch.ndim and not batch.is_nested else 0
            return int(batch.numel())
        if kind is not list and kind is not tuple:
            if issubclass(kind, dict):
                batch = dict.values(batch)
            elif UserDict in kind.__mro__:  # as a tokenizer returns
                return self._elements(vars(batch).get("data"), depth - 1) if depth else 0
            elif not issubclass(kind, tuple):
                return 0
        total = 0
        if depth and len(batch) <= _MAX_PARTS:
            for part in batch:
                is_tensor = self._rows and type(part) is self._tensor
                total += part.numel() if is_tensor else self._elements(part, depth - 1)
        return total


def begin_copy(*args: object, **kwargs: object) -> Loop | None:
    """A loader that moves its batch to the GPU waits there for all that was queued before."""
    loop = this_thread.loop
    if not loop.is_loading:
        return None
    marks.report_loading(loop.loading_since_ns, monotonic_ns(), PART_OF_BATCH)
    if loop.gpu:
        loop.gpu.begin(COPY)
    return loop


def end_copy(loop: Loop, batch: object) -> None:
    if loop.gpu:
        loop.gpu.begin(DATA)
    loop.loading_since_ns = monotonic_ns()


def _begin_generator(source: Pass, loader: object = None) -> None:
    report_rank()
    source.loader = settings.of_loader(loader)


def _advance(generator: Generator[Any, None, None], source: Pass) -> Any:
    return next(generator)


def _abandon(source: Pass) -> None:
    if source.fetches:
        this_thread.loop.end_pass(source, is_exhausted=False)
