"""Tells an error of ours from an exception that the job raised in the middle of our code.

A signal's handler runs wherever the main thread is, and one thread can raise in another. Both are
how timeouts are made, so every `except` that does not raise again begins with `raise_if_interrupt`.
That includes `except OSError`, as TimeoutError is one.
"""

from __future__ import annotations

import sys
from opcode import opmap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType
    from typing import Any

_HAS_STAR_ARGS = 4  # a flag of a code object
_RAISED_BARE_BY_C = (MemoryError, StopIteration, StopAsyncIteration)


def raise_if_interrupt(error: BaseException) -> None:
    if is_interrupt(error):
        try:
            raise error
        finally:
            del error  # a cycle through this frame would keep the job's frames alive


def is_interrupt(error: BaseException) -> bool:
    if not isinstance(error, Exception):  # such as KeyboardInterrupt
        return True
    if (trace := error.__traceback__) is None:
        return False
    while trace.tb_next:
        trace = trace.tb_next
        if _is_handler(trace.tb_frame):
            return True
    return _is_from_another_thread(error, trace)


def _is_handler(frame: FrameType) -> bool:
    """A handler is given the frame that it interrupts. One that deleted it is still installed."""
    code, values = frame.f_code, frame.f_locals
    arguments = [values.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & _HAS_STAR_ARGS:
        rest = values.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += rest if type(rest) is tuple else ()
    if frame.f_back and any(argument is frame.f_back for argument in arguments):
        return True
    signals = sys.modules["_signal"]
    return any(_code(signals.getsignal(number)) is code for number in range(1, signals.NSIG))


def _code(handler: Any) -> object:
    if not callable(handler):
        return None
    handler = getattr(handler, "func", handler)  # of a partial
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _is_from_another_thread(error: Exception, innermost: TracebackType) -> bool:
    """PyThreadState_SetAsyncExc makes its class with no arguments, where no `raise` stands."""
    if innermost.tb_frame.f_code.co_code[innermost.tb_lasti] == opmap["RAISE_VARARGS"]:
        return False
    if not error.args:
        return not isinstance(error, _RAISED_BARE_BY_C)
    make: Any = type(error).__init__  # which may supply a message
    return hasattr(make, "__code__") and make.__code__.co_argcount <= 1 + len(
        make.__defaults__ or ()
    )
