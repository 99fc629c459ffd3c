"""Finds the job's own number for its steps. The recorder counts them, and adds an offset."""

from __future__ import annotations

import sys
from typing import Any

from ....model.frames import ownership
from .. import marks

_COUNTERS = ("global_step", "iter_num", "iteration", "step")
_MAX_FRAMES = 64


class Numbering:
    def __init__(self) -> None:
        self._count = self._offset = 0
        self._is_told = False
        self._first: int | None = None

    def resume(self, finished: object) -> None:
        """A trainer says how many steps lie behind it."""
        if type(finished) is int:
            self._is_told, self._offset = True, finished - self._count
            marks.report_step_offset(self._offset)

    def resume_optimizer(self, optimizer: object, state_dict: Any = None) -> None:
        """Adam counts its steps. Reading a count from the GPU would wait for that."""
        states = state_dict.get("state") if type(state_dict) is dict else None
        state = next(iter(states.values()), None) if type(states) is dict else None
        count: Any = state.get("step") if type(state) is dict else None
        if type(count) is sys.modules["torch"].Tensor and count.is_cpu and count.numel() == 1:
            count = int(count)
        if type(count) is int and not (self._is_told or self._count):
            self._offset = count
            marks.report_step_offset(count)

    def end_step(self) -> None:
        """A counter of the job's counts if it rises by one from the first step to the second."""
        self._count += 1
        if self._count > 2 or self._is_told:
            return
        own = _own_counter()
        if self._count == 1:
            self._first = own
        is_counter = own is not None and own - self._count + 1 == self._first
        marks.report_step_offset(
            own - self._count if own is not None and is_counter else self._offset
        )


def _own_counter() -> int | None:
    """Before Python 3.13, reading a function's locals changes what `locals()` has given it."""
    frame: Any = sys._getframe()
    for _ in range(_MAX_FRAMES):
        if ownership(frame.f_code.co_filename) == 2:
            is_safe = frame.f_code.co_name == "<module>" or sys.version_info >= (3, 13)
            names = frame.f_locals if is_safe else {}
            if found := [names[name] for name in _COUNTERS if type(names.get(name)) is int]:
                return int(found[0]) if 0 <= found[0] < 1 << 40 else None
        if not (frame := frame.f_back):
            break
    return None


steps = Numbering()
