"""Puts our code around a framework's function, where the job cannot feel it."""

from __future__ import annotations

import atexit
from functools import partial, wraps

from ...interrupts import is_interrupt, raise_if_interrupt
from .. import marks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Handler = Callable[..., Any]

FAILED = object()  # in place of the result of a call that raised


def _never() -> bool:
    return False


def _always() -> bool:
    return True


# Dynamo takes PyTorch's `is_dynamo_compiling` for a constant, and traces a wrapper as a bare call.
_is_bypassed: Callable[[], bool] = _never
_set_frame_hook: Callable[[Any], Any] = {None: None}.get  # does nothing until Dynamo is there


def bypass_while(is_compiling: Callable[[], bool]) -> None:
    global _is_bypassed
    if _is_bypassed is _never:
        _is_bypassed = is_compiling


def bypass_for_good() -> None:
    global _is_bypassed
    _is_bypassed = _always


def hide_from_dynamo(skip_code: Handler, set_frame_hook: Handler) -> None:
    """After a graph break, Dynamo would compile each of our frames as if it were the job's."""
    global _set_frame_hook
    wrappers = Hook("", "").around(_never), left_out_of_pickles(_never, _never, _never)
    for function in (*wrappers, Hook.call, _always):
        skip_code(function.__code__)
    set_frame_hook(set_frame_hook(None))
    _set_frame_hook = set_frame_hook


class _Detour:
    """Its `func` is our wrapper, and after pickling the function itself."""

    def __init__(self, hooked: Handler, function: Handler) -> None:
        self.func, self._function = hooked, function

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._function,)


def left_out_of_pickles(hooked: Handler, function: Handler, is_tracing: Handler) -> Handler:
    """For a method of the job's own class. cloudpickle and dill may copy such a function with all
    that it refers to, and the copy must load where we are not installed."""
    detour = _Detour(hooked, function)

    @wraps(function)
    def method(*args: Any, **kwargs: Any) -> Any:
        return (function if is_tracing() else detour.func)(*args, **kwargs)

    return method


class Hook:
    """One framework's wrappers. At the first error of ours, they all step aside.

    `give_up` drops what the handlers have half done. It is also called when an exception of the
    job's interrupts them, and then the hook stays on.
    """

    def __init__(self, framework: str, module: str, give_up: Handler = _never) -> None:
        self._framework, self._module, self._give_up = framework, module, give_up
        self.is_on = True

    def call(self, handler: Handler, *args: Any) -> None:
        """Not for where Dynamo may be at work."""
        if self.is_on and _is_bypassed is not _always:
            try:
                handler(*args)
            except BaseException as error:
                if is_interrupt(error) or not isinstance(error, Exception):
                    self._give_up()
                    raise
                self._step_aside(error)

    def _step_aside(self, error: Exception) -> None:
        self.is_on = False
        marks.step_aside(self._framework, self._module, error)
        self._give_up()

    def around(
        self, function: Handler, begin: Handler | None = None, end: Handler | None = None
    ) -> Handler:
        """`begin` gets the arguments. Unless it returns None, `end` gets that and the result."""

        # In one piece, as between a framework's calls the caches are cold and each frame is dear.
        @wraps(function)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            if _is_bypassed() or not self.is_on:
                return function(*args, **kwargs)
            is_whole = False
            try:
                token: object = True
                if begin:
                    frame_hook = _set_frame_hook(None)
                    try:
                        token = begin(*args, **kwargs)
                    except Exception as error:
                        raise_if_interrupt(error)
                        token = None
                        self._step_aside(error)
                    finally:
                        if frame_hook is not None:
                            _set_frame_hook(frame_hook)
                if token is None or end is None:
                    is_whole = True
                    return function(*args, **kwargs)
                result = FAILED
                try:
                    result = function(*args, **kwargs)
                    return result
                finally:
                    frame_hook = _set_frame_hook(None)
                    try:
                        end(token, result)
                    except Exception as error:
                        raise_if_interrupt(error)
                        self._step_aside(error)
                    finally:
                        if frame_hook is not None:
                            _set_frame_hook(frame_hook)
                    is_whole = True
            finally:
                if not is_whole:  # an interrupt came between `begin` and the end of `end`
                    frame_hook = _set_frame_hook(None)
                    self._give_up()
                    _set_frame_hook(frame_hook)

        return hooked

    def wrap(self, *places: tuple[Any, str, Handler | None, Handler | None]) -> None:
        """Each place is an owner, its attribute, `begin` and `end`. It wraps all or none."""
        functions = [getattr(owner, name) for owner, name, _, _ in places]
        if not all(map(callable, functions)):
            raise TypeError("not a function")
        for index, (owner, name, begin, end) in enumerate(places):
            setattr(owner, name, self.around(functions[index], begin, end))


# What is freed as the interpreter ends says nothing about the job's loop.
atexit.register(bypass_for_good)
