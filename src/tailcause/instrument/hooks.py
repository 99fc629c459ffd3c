"""What the interpreter can tell about itself: collections and imports.

This runs inside the watched job, perhaps under another Python than ours, and lets no error out.
"""

from __future__ import annotations

import gc
import os
import sys
from functools import partial
from itertools import chain, repeat
from operator import itemgetter
from time import monotonic_ns

from .interrupts import raise_if_interrupt

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import FrameType

    from .ring import Holder, Ring

    Report = Callable[[int, int], None]  # start and end

_SHORTEST_NS, _MAX_MODULES = 500_000, 50_000
_IMPORT_GAP_NS, _IMPORT_REPORT_NS = 5 * 10**6, 20 * 10**6


def gc_callback(action: Iterator[object]) -> Callable[..., object]:
    """A callback that advances `action` as each collection starts, and again as it stops.

    It must be made of C callables only. Python code would run the handler of a signal that came
    during the collection, and the collector discards what a callback raises: a Ctrl-C, say.
    """
    # `min` calls its key once for each of the callback's two arguments.
    twice = chain.from_iterable(zip(map(bool, action), repeat(False)))
    return partial(min, key=partial(next, chain(twice, repeat(False))))


def gc_generations() -> Iterator[int]:
    """Right after a collection, its generation: the counts of all younger ones are then zero."""
    older_counts = map(itemgetter(1, 2), iter(gc.get_count, None))
    flags = map(tuple, map(partial(map, bool), older_counts))
    return map({(False, False): 2, (False, True): 1}.get, flags, repeat(0))


def watch_collections(ring: Ring) -> None:
    # `tailcause run` may have put another copy of this module into the job already.
    if not any(hasattr(callback, "tailcause_pid") for callback in gc.callbacks):
        callback = gc_callback(ring.gc_stamps(gc_generations()))
        callback.tailcause_pid = os.getpid()  # type: ignore[attr-defined]
        gc.callbacks.append(callback)


def _forget_parents_ring() -> None:
    pid = os.getpid()
    gc.callbacks[:] = [c for c in gc.callbacks if getattr(c, "tailcause_pid", pid) == pid]


class ImportWatch:
    """A finder that finds nothing. It sees each import begin, and times the stretches between."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self._seen: set[str] = set()
        self._start_ns = self._last_ns = 0

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        try:
            if name in self._seen or len(self._seen) > _MAX_MODULES:  # a failing import, retried
                return
            self._seen.add(name)
            now_ns = monotonic_ns()
            if now_ns - self._last_ns > _IMPORT_GAP_NS and not _is_nested(sys._getframe(1)):
                self.flush()
                self._start_ns = now_ns
            self._last_ns = now_ns
            if now_ns - self._start_ns > _IMPORT_REPORT_NS:
                self.flush()
        except Exception as error:
            raise_if_interrupt(error)

    def flush(self) -> None:
        start_ns, self._start_ns = self._start_ns, self._last_ns
        if start_ns and self._last_ns - start_ns >= _SHORTEST_NS:
            self.report(start_ns, self._last_ns)

    def invalidate_caches(self) -> None:
        pass


def _is_nested(frame: FrameType | None) -> bool:
    """Whether another module's import is still running below this one."""
    imports = 0
    while frame and imports < 2:
        if frame.f_code.co_name == "_find_and_load":
            imports += 1
        frame = frame.f_back
    return imports > 1


def install(holder: Holder, *, in_forks_too: bool = False) -> Ring | None:
    """Makes the process's ring, and connects the hooks to it."""

    def connect() -> Ring | None:
        try:
            return holder.create(watch_collections)
        except Exception as error:
            raise_if_interrupt(error)
            return None

    if not holder.has_hooks:
        os.register_at_fork(after_in_child=_forget_parents_ring)
        if in_forks_too:
            os.register_at_fork(after_in_child=connect)
        if not any(
            getattr(getattr(f, "report", None), "__name__", "") == "report_import"
            for f in sys.meta_path
        ):
            sys.meta_path.insert(0, ImportWatch(holder.report_import))
        holder.has_hooks = True
    return connect()
