"""Counts a ring's steps, and gives those that the hooks found the job's own numbers."""

import re

import numpy as np

from tailcause.collect.spans.ring_file import RingFile
from tailcause.collect.spans.ring_view import Steps
from tailcause.instrument import ring
from tailcause.model.rows import lengths_ns
from tailcause.model.tables import SpanSource, Table

_STEP_NAME, _FADING = re.compile(r"step$|^iter", re.IGNORECASE), 0.9
_MAX_OFFSET = 1 << 40


class StepCounter:
    def __init__(self, file: RingFile) -> None:
        self._file = file
        self._count: int | None = None  # of training steps, if none was missed

    def lose_count(self) -> None:
        self._count = None

    def count(self, spans: Table, numbers: Table, steps: Steps) -> Steps:
        """`numbers` are those of the spans' names in the ring. It fills in their `step`."""
        if steps.has_requests or (spans["source"] == SpanSource.REQUEST_HOOK).any():
            return steps._replace(has_requests=True)
        for number in set(numbers.tolist()):
            name = self._file.text(ring.HEADER_BYTES + number * ring.NAME_BYTES, ring.NAME_BYTES)
            if _STEP_NAME.search(name) and (name == steps.name or not steps.is_training):
                own = spans.compress(numbers == number)
                # One long step is soon forgotten, and a long one now and then is not.
                each_ns = np.r_[steps.length_ns, lengths_ns(own) * (own["is_first"] == 0)][-100:]
                length_ns = int((each_ns[::-1] * _FADING ** np.arange(len(each_ns))).max())
                count = len(own) + steps.count * (name == steps.name)
                is_training = name == "train_step" or own["source"][0] == SpanSource.MARKED
                steps = Steps(count, name, length_ns, int(own["tid"][-1]), bool(is_training))
                if name == "train_step" and own["source"][0] == SpanSource.STEP_HOOK:
                    spans["step"][numbers == number] = self._numbers(own)
        return steps

    def _numbers(self, steps: Table) -> Table:
        if steps["is_first"][0]:
            self._count = 0
        if self._count is None:
            return np.zeros(len(steps), int)
        offset = int.from_bytes(self._file.read(8, ring.STEP_OFFSET * 8), "little", signed=True)
        counts = self._count + 1 + np.arange(len(steps))
        self._count += len(steps)
        return (counts + offset + 1).clip(0) if abs(offset) < _MAX_OFFSET else counts * 0
