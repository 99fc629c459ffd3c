"""What the interpreter can tell about itself: collections, imports and running functions.

This runs inside the watched job, perhaps under another Python than ours, so it imports nothing
of ours and lets no error out.
"""

from __future__ import annotations

import gc
import os
import sys
from _thread import start_new_thread
from time import monotonic_ns, sleep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, FrameType

    from tailcause._ring import Ring

    Report = Callable[[int, int, int, float], None]  # kind, start, end, value

GC, IMPORT, STACK = range(3)
_SHORTEST_NS = 500_000
_IMPORT_GAP_NS, _IMPORT_REPORT_NS = 5 * 10**6, 20 * 10**6
_SAMPLE_PERIOD_S, _STACK_DEPTH = 0.04, 4


class GcWatch:
    def __init__(self, report: Report) -> None:
        self._report, self._start_ns = report, 0

    def __call__(self, phase: str, details: dict[str, int]) -> None:
        try:
            now_ns = monotonic_ns()
            if phase == "start":
                self._start_ns = now_ns
            elif self._start_ns and now_ns - self._start_ns >= _SHORTEST_NS:
                self._report(GC, self._start_ns, now_ns, details["generation"])
        except Exception:
            pass


class ImportWatch:
    """A finder that finds nothing. It sees each import begin, and times the stretches between."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._start_ns = self._last_ns = 0

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        try:
            now_ns = monotonic_ns()
            if now_ns - self._last_ns > _IMPORT_GAP_NS and not _is_nested(sys._getframe(1)):
                self.flush()
                self._start_ns = now_ns
            self._last_ns = now_ns
            if now_ns - self._start_ns > _IMPORT_REPORT_NS:
                self.flush()
        except Exception:
            pass

    def flush(self) -> None:
        start_ns, self._start_ns = self._start_ns, self._last_ns
        if start_ns and self._last_ns - start_ns >= _SHORTEST_NS:
            self._report(IMPORT, start_ns, self._last_ns, 0)

    def invalidate_caches(self) -> None:
        pass


def _is_nested(frame: FrameType | None) -> bool:
    """Whether another module's import is still running below this one."""
    imports = 0
    while frame and imports < 2:
        imports += frame.f_code.co_name == "_find_and_load"
        frame = frame.f_back
    return imports > 1


def install(report: Report) -> None:
    # `tailcause run` may have put another copy of this module into the job already.
    if not any(getattr(callback, "is_tailcause", False) for callback in gc.callbacks):
        watch = GcWatch(report)
        watch.is_tailcause = True  # type: ignore[attr-defined]
        gc.callbacks.append(watch)
        sys.meta_path.insert(0, ImportWatch(report))


def start_sampler(ring: Ring) -> None:
    if os.environ.get("TAILCAUSE_STACKS") != "0":
        start_new_thread(_sample, (ring,))


def _sample(ring: Ring) -> None:
    """Notes what each thread with an open span is running, for as long as someone records."""
    try:
        numbers: dict[tuple[CodeType, ...], int] = {}
        last_ns = monotonic_ns()
        while ring.is_recorded(last_ns):
            sleep(_SAMPLE_PERIOD_S)
            start_ns, last_ns = last_ns, monotonic_ns()
            for tid, stack in _stacks(set(ring.open_spans.copy().values())):
                number = numbers.get(stack)
                if number is None and (number := ring.add_stack(" < ".join(map(_place, stack)))):
                    numbers[stack] = number
                if number:
                    ring.write_event(STACK, start_ns, last_ns, number, tid)
    except Exception:
        pass
    ring.has_sampler = False


def _stacks(threads: set[tuple[int, int]]) -> list[tuple[int, tuple[CodeType, ...]]]:
    frames = sys._current_frames() if threads else {}
    found = []
    for ident, tid in threads:
        frame: FrameType | None = frames.get(ident)
        codes: list[CodeType] = []
        while frame and len(codes) < _STACK_DEPTH:
            codes.append(frame.f_code)
            frame = frame.f_back
        found.append((tid, tuple(codes)))
    frames.clear()  # it holds this frame too, and the cycle would keep the job's tensors alive
    return found


def _place(code: CodeType) -> str:
    return f"{code.co_name} ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"
