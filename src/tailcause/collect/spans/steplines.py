"""Takes steps from the lines that a job prints."""

import os
from contextlib import suppress

from tailcause.collect.sink import Sink
from tailcause.collect.spans import relay
from tailcause.model.tables import MS, SpanSource

_MAX_STEP_MS, _MAX_STEP = 1e9, 2**31 - 1


class StepLines:
    """The relays mark each such line on `marks_fd`."""

    period_ns = 250 * MS

    def __init__(self, sink: Sink, marks_fd: int) -> None:
        self._sink, self._marks_fd = sink, marks_fd
        os.set_blocking(marks_fd, False)
        self._previous: tuple[int, int] | None = None
        sink.unobserved("steps", "no line of the job's output matched --step-pattern")

    def poll(self, now_ns: int) -> None:
        with suppress(BlockingIOError):
            for mark in relay.MARK.iter_unpack(os.read(self._marks_fd, 4096 * relay.MARK.size)):
                self._add(*mark)

    def _add(self, end_ns: int, step: int, step_ms: float) -> None:
        if step == relay.GAP:
            self._previous = None
            self._sink.unobserved(
                "lines", "some lines came too fast to match against --step-pattern"
            )
            return
        previous, self._previous = self._previous, (end_ns, step)
        self._sink.unobserved("steps", "")
        if (
            previous and step >= 0 and step == previous[1]
        ):  # another rank's line, or a redrawn progress bar
            self._previous = previous
            return
        # A line may stand for several steps, and then gives their mean time.
        steps = max(step - previous[1], 1) if previous else 1
        if 0 <= step_ms * steps < _MAX_STEP_MS:
            start_ns = end_ns - int(step_ms * steps * MS)
        elif previous:
            start_ns = previous[0]
        else:
            return
        number = step + 1 if 0 <= step < _MAX_STEP else 0
        self._sink.add_span("step", start_ns, end_ns, steps, source=SpanSource.LINE, step=number)

    def close(self) -> None:
        self.poll(0)
        os.close(self._marks_fd)
