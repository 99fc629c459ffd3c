"""Finds when a GPU reached given points of a thread's work, with events that are read later.

Nothing here waits for the device, makes a context or a stream, or runs during a graph's capture.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from ...interrupts import raise_if_interrupt
from ...ring import GPU_PHASE, holder
from .. import marks

if TYPE_CHECKING:  # Python 3.8 cannot evaluate types like these
    Span = tuple[str, int, float | None]  # its name, its start on the host, and its size
    # The event, the time before it was recorded, a span that it ends, the time after, the phase.
    Point = tuple[Any, int, Span | None, int, int]

captures: set[int] = set()  # the ids of the graphs that any thread is capturing

_MAX_PENDING, _READ_FROM = 16_384, 64
_MAX_DRIFT = 2e-4  # between two quartz clocks
_SHORTEST_NS = 5_000


def busiest(torch: Any) -> Timeline | None:
    """For the device that has most of the process's tensors, and so has a context already."""
    # Not by `torch.accelerator`: in some versions that starts the driver, which breaks forks.
    for kind in ("cuda", "xpu", torch._C._get_privateuse1_backend_name()):
        backend: Any = vars(torch).get(kind)
        if hasattr(backend, "is_current_stream_capturing") and backend.is_initialized():
            break
    else:
        return None
    if captures or backend.is_current_stream_capturing():
        return None
    used_bytes, index = max((backend.memory_allocated(i), i) for i in range(backend.device_count()))
    if not used_bytes:
        return None
    # The neutral event ends each call by setting the current device, which makes a context there.
    if hasattr(torch._C, "_accelerator_getStream") and backend.current_device() == index:
        make, stream = partial(torch.Event, kind), torch._C._accelerator_getStream
    else:
        make, stream = backend.Event, backend.current_stream
    return Timeline(
        partial(make, enable_timing=True),
        partial(stream, index),
        backend.is_current_stream_capturing,
    )


class Timeline:
    """One thread's. An error of the device turns it off, and is left for the job to meet."""

    def __init__(
        self,
        new_event: Callable[[], Any],
        current_stream: Callable[[], Any],
        is_capturing: Callable[[], bool],
    ) -> None:
        self._new_event, self._current_stream = new_event, current_stream
        self._is_capturing = is_capturing
        self.is_on = True
        self._tid = marks.thread_id()
        self._free: list[Any] = []
        self._pending: deque[Point] = deque()
        self._last: Any = None
        # The device's clock counts from the first event, and the host's is `_offset_ns` ahead.
        self._device_ns = self._span_start_ns = 0
        self._offset_ns = 0.0
        self._end_ns = self._unreached_ns = self._behind_ns = 0

    def mark(self, phase: int, span: Span | None = None) -> None:
        """That phase ends here. So does the span, and one with no name only parts the others."""
        pending = self._pending
        try:
            if captures or not self.is_on or self._is_capturing():
                return
            if len(pending) < _MAX_PENDING:
                event = self._free.pop() if self._free else self._new_event()
                stream, before_ns = self._current_stream(), monotonic_ns()
                event.record(stream)
                pending.append((event, before_ns, span, monotonic_ns(), phase))
            if span or len(pending) % _READ_FROM == 0:
                self._read()
        except RuntimeError as error:
            self._fail(error)

    def marker(self, phase: int) -> Callable[[object], object]:
        """A callback that marks once. It has no Python code, in which a signal's handler could run
        and have its exception discarded."""
        event = self._free.pop() if self._free else self._new_event()
        recorded = map(type(event).record, (event,), (self._current_stream(),))
        now_ns = iter(monotonic_ns, None)
        points = zip((event,), now_ns, recorded, now_ns, (phase,))  # noqa: B905 - Python 3.8
        return partial(next, map(self._pending.append, points))

    def flush(self) -> None:
        try:
            if self.is_on and self._pending and not captures and not self._is_capturing():
                self._read()
        except RuntimeError as error:
            self._fail(error)

    def _fail(self, error: RuntimeError) -> None:
        raise_if_interrupt(error)
        self.is_on = False
        marks.report_notice(
            f"CUDA event timing failed ({type(error).__name__}), so later steps are timed on the "
            "host only"
        )

    def _read(self) -> None:
        """Reports all that the device has reached."""
        pending, ring, asked_ns = self._pending, holder.ring, monotonic_ns()
        while pending and pending[0][0].query():
            event, before_ns, span, after_ns, phase = pending.popleft()
            last, self._last = self._last, event
            length_ns = int(last.elapsed_time(event) * 1e6) if last else 0
            if last:
                self._free.append(last)
            self._device_ns = device_ns = self._device_ns + length_ns
            # No event is reached before it is recorded, or before it was found not to be. The
            # latest such bound sets the clocks together, exactly so when the device was idle.
            if before_ns < self._unreached_ns:
                before_ns = self._unreached_ns
            offset_ns = self._offset_ns - length_ns * _MAX_DRIFT
            if offset_ns < before_ns - device_ns or not last:
                offset_ns = before_ns - device_ns
            self._offset_ns, start_ns, end_ns = offset_ns, self._end_ns, device_ns + int(offset_ns)
            if end_ns > start_ns:  # which it need not be on another stream
                self._end_ns = end_ns
                if last and ring and end_ns - start_ns > _SHORTEST_NS:
                    behind_ns = end_ns - (after_ns if after_ns > start_ns else start_ns)
                    self._behind_ns += behind_ns
                    ring.write_event(GPU_PHASE, start_ns, end_ns, phase, self._tid, behind_ns / 1e9)
            if span:
                self._report(*span)
        self._unreached_ns = asked_ns if pending else 0

    def _report(self, name: str, queued_from_ns: int, size: float | None) -> None:
        # By the device's own clock, so that setting it anew lengthens no step.
        length_ns = max(self._device_ns - self._span_start_ns, 0)
        if self._span_start_ns:
            start_ns = max(queued_from_ns, self._end_ns - length_ns)
        else:
            start_ns = queued_from_ns
        if name:
            # A slower core does not slow a step that the device sets the pace of.
            is_paced = 2 * self._behind_ns < self._end_ns - start_ns
            marks.report_step(name, start_ns, self._end_ns, size, is_paced=is_paced)
        self._span_start_ns, self._behind_ns = self._device_ns or 1, 0
