"""Hooks JAX's jitted calls and its compiler, and leaves the jitted objects as they are.

A call takes one of two ways: through Python, as it does whenever it compiles, or through C++,
which afterwards calls the hook that JAX has for finding NaNs.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from time import monotonic_ns, time
from types import CodeType
from typing import Any
from weakref import ref

from .. import marks
from .compilers import describe
from .jax_loop import Function, forget, this_thread
from .jax_queue import Queue
from .wrapping import FAILED, Hook

_COMPILE_EVENTS = "/jax/core/compile/"
_MAX_FUNCTIONS, _MAX_WRAPPERS, _MAX_EQUATIONS, _MAX_FRAMES = 4096, 16, 100_000, 64

_hook = Hook("jax", "jax", forget)
_by_id: dict[int, Function] = {}  # the job's own, by the id of what it gave to `jit`
_watchers: dict[int, object] = {}
_by_source: dict[object, Function] = {}  # a function that is jitted anew is still the same


def hook(jax: Any) -> None:
    api, pjit, array = jax._src.api, jax._src.pjit, jax._src.array.ArrayImpl
    calls = _Calls(os.path.dirname(jax.__file__) + os.sep, jax._src.core.trace_state_clean)
    jax.monitoring.register_event_time_span_listener(
        Hook("jax", "jax.monitoring").around(_ignore, calls.report_compiling)
    )
    after_call, value = _AfterCall(api._post_hook_state), array._value
    Queue.array_type, block = array, array.block_until_ready

    def block_until_ready(self: object) -> object:  # as C++'s own has no name to copy
        return block(self)

    _hook.wrap(
        (pjit, "_run_python_pjit", calls.begin_in_python, calls.end_in_python),
        (api, "block_until_ready", _begin_wait, _end_wait),
    )
    array.block_until_ready = _hook.around(block_until_ready, _begin_wait, _end_wait)
    jax.block_until_ready = api.block_until_ready
    array._value = property(_hook.around(value.fget, _begin_wait, _end_wait))
    after_call.set_global(api._post_hook_state.get_global())
    api._post_hook_state = after_call


class _AfterCall:
    """Shares JAX's one hook, which it sets and clears whenever `debug_nans` changes."""

    def __init__(self, state: Any) -> None:
        self._state = state

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state, name)

    def set_global(self, theirs: Callable[..., None] | None) -> None:
        self._state.set_global(partial(_after_both, theirs) if theirs else _after_call)

    def set_local(self, theirs: Callable[..., None] | None) -> None:
        self._state.set_local(partial(_after_both, theirs) if theirs else _after_call)


def _after_both(theirs: Callable[..., None], *args: Any) -> None:
    theirs(*args)
    _after_call(*args)


def _after_call(jitted: object = None, *args: object) -> None:
    # Every `jnp` operation comes by here, and must leave at once.
    if function := _by_id.get(id(getattr(jitted, "_fun", None))):
        _hook.call(_end_call, function, *args[2:3])


def _end_call(function: Function, output: object = None) -> None:
    this_thread.loop.end_call(function, output)


def _begin_wait(*args: object, **kwargs: object) -> int | None:
    return this_thread.loop.begin_wait()


def _end_wait(start_ns: int, result: object) -> None:
    this_thread.loop.end_wait(start_ns)


def _ignore(*args: object, **kwargs: object) -> None:
    pass


class _Calls:
    def __init__(self, jax_folder: str, is_outermost: Callable[[], bool]) -> None:
        self._jax_folder, self._is_outermost = jax_folder, is_outermost

    def begin_in_python(
        self, p: Any, args_flat: object, fun: object, *args: object
    ) -> tuple[Function, int] | None:
        if not self._is_outermost():
            return None
        function, jaxpr = self._function(fun), p.params["jaxpr"]
        if function.jaxpr_id != id(jaxpr):
            function.jaxpr_id = id(jaxpr)
            function.is_training = function.is_training or _has_gradient(jaxpr)
        start_ns, this_thread.traced_ns = this_thread.traced_ns or monotonic_ns(), 0
        if not (function.is_the_jobs or function.is_training):
            return None
        if (key := id(fun)) not in _by_id and len(_by_id) < _MAX_FUNCTIONS:
            # The id is free for another object as soon as this one is freed.
            _watchers[key] = ref(fun, partial(_forget_id, key, _by_id, _watchers))
            _by_id[key] = function
        return function, start_ns

    def end_in_python(self, token: tuple[Function, int], result: Any) -> None:
        if result is not FAILED:
            token[0].calls_in_python += 1
            this_thread.loop.end_call(token[0], result[0], token[1])

    def report_compiling(self, event: str, start_s: float, end_s: float, **kwargs: Any) -> None:
        # What is compiled while another function is traced is part of that one's time.
        if not event.startswith(_COMPILE_EVENTS) or not self._is_outermost():
            return
        now_ns = monotonic_ns()
        start_ns = now_ns - max(int((time() - start_s) * 1e9), 0)
        if (fun := _function_in_call()) is None:
            what = str(kwargs.get("fun_name", "a JAX function"))
        else:
            function = self._function(fun)
            code = function.code if function.is_the_jobs else None
            what = describe(function.name, code, is_again=function.calls_in_python > 0)
            if event.endswith("jaxpr_trace_duration"):
                this_thread.traced_ns = start_ns
        marks.report_compiling(start_ns, now_ns, what)

    def _function(self, fun: object) -> Function:
        if known := _by_id.get(id(fun)):
            return known
        name, code = _source(fun)
        key = (name, code.co_filename, code.co_firstlineno) if code else name
        if known := _by_source.get(key):
            return known
        is_jaxs = code.co_filename.startswith(self._jax_folder) if code else False
        function = Function(name, code, is_the_jobs=not is_jaxs)
        if len(_by_source) < _MAX_FUNCTIONS:
            _by_source[key] = function
        return function


def _forget_id(key: int, by_id: dict[int, Any], watchers: dict[int, Any], _: object) -> None:
    by_id.pop(key, None)
    watchers.pop(key, None)


def _source(fun: Any) -> tuple[str, CodeType | None]:
    """The name and code beneath `partial`, `grad`, `vmap` and other decorators."""
    for _ in range(_MAX_WRAPPERS):
        inner = fun.func if isinstance(fun, partial) else getattr(fun, "__wrapped__", None)
        if inner is None:
            break
        fun = inner
    if hasattr(fun, "__code__"):
        return str(fun.__name__), fun.__code__
    return type(fun).__name__, getattr(type(fun).__call__, "__code__", None)


def _function_in_call() -> object:
    """JAX's event has only a name, and the function is in the frame that found no executable."""
    frame = sys._getframe()
    for _ in range(_MAX_FRAMES):
        if frame.f_code.co_name == "cache_miss":
            return frame.f_locals.get("fun")
        if not frame.f_back:
            break
        frame = frame.f_back
    return None


def _has_gradient(jaxpr: Any) -> bool:
    """JAX notes on each equation of a backward pass that it came from transposing."""
    waiting, left = [jaxpr], _MAX_EQUATIONS
    while waiting and left > 0:
        equations = waiting.pop().eqns
        left -= len(equations)
        for equation in equations:
            if "transpose(" in str(equation.source_info.name_stack):
                return True
            for value in equation.params.values():
                parts = value if type(value) is tuple else (value,)
                waiting += [part for part in parts if hasattr(type(part), "eqns")]
    return False
