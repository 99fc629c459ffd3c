"""`tailcause.span`. Loads only the standard library, and never blocks or raises."""

from __future__ import annotations

from _thread import get_native_id
from time import monotonic_ns

from tailcause._ring import HEAD, LEASE, SLOT, SLOTS, SLOTS_AT, holder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    Function = TypeVar("Function", bound=Callable[..., Any])

_pack = SLOT.pack_into
_SLOT_BYTES = SLOT.size
_NO_SIZE = float("nan")


class span:
    """Marks one step or request, as a context manager or a decorator.

    `size` is the amount of work, such as tokens or bytes. Spans are compared with others of the
    same name and a similar size. It can also be set on the span before it ends.
    """

    __slots__ = ("_name", "_start_ns", "size")

    def __init__(self, name: str, *, size: float | None = None) -> None:
        self._name = name
        self.size = size

    def __enter__(self) -> span:
        if holder.ring is None:
            try:  # noqa: SIM105 - contextlib is one more import for the job
                holder.create()
            except Exception:
                pass
        self._start_ns = monotonic_ns()
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        end_ns = monotonic_ns()
        ring = holder.ring
        if ring is None or end_ns > ring.header[LEASE]:
            return
        try:
            name_id = ring.name_ids.get(self._name)
            if name_id is None:
                name_id = ring.add_name(self._name)
            size = _NO_SIZE if self.size is None else float(self.size)
            if end_ns > ring.pace_due_ns:
                ring.measure_pace(end_ns)
            tid = get_native_id()
            number = next(ring.sequence)
            at = SLOTS_AT + number % SLOTS * _SLOT_BYTES
            start_ns, pace_ns = self._start_ns, ring.pace_ns
            _pack(ring.memory, at, number, start_ns, end_ns, size, tid, name_id, pace_ns, number)
            ring.header[HEAD] = number
        except Exception:
            pass

    def __call__(self, function: Function) -> Function:
        from functools import wraps
        from inspect import iscoroutinefunction

        name, size = self._name, self.size

        @wraps(function)
        async def timed_coroutine(*args: object, **kwargs: object) -> object:
            with span(name, size=size):
                return await function(*args, **kwargs)

        @wraps(function)
        def timed(*args: object, **kwargs: object) -> object:
            with span(name, size=size):
                return function(*args, **kwargs)

        return timed_coroutine if iscoroutinefunction(function) else timed  # type: ignore[return-value]
