"""Times `torch.compile` and Triton, and says what a compiler was working on."""

from __future__ import annotations

import os
import re
import sys
from time import monotonic_ns
from types import CodeType
from typing import Any

from .. import marks
from .wrapping import Hook

_MAX_FUNCTIONS = 4096
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+)_at_\d+")  # the rest after a graph break
# What is put off until a compiled function runs.
_DEFERRED = {"LAZY_BACKWARD": "the backward pass", "CUDAGRAPH_RECORDING": "a CUDA graph"}

_REASONS = "get_and_maybe_log_recompilation_reasons"
_GUARD = re.compile(r"(?:\d+/\d+: )?([^\n#]*)")  # less the graph's number, and a comment

_compiled: set[tuple[str, str, int]] = set()
_deferred_ns = 0
_triton = Hook("triton", "triton")


def describe(name: str, code: CodeType | None, *, is_again: bool) -> str:
    place = f" ({os.path.basename(code.co_filename)}:{code.co_firstlineno})" if code else ""
    return f"{name}{place}{', recompiled' if is_again else ''}"


def _end(token: tuple[int, str], result: object) -> None:
    marks.report_compiling(token[0], monotonic_ns(), token[1])


# torch.compile, in a way that outlasts `torch._dynamo.reset()` and its callbacks


def hook_dynamo(convert_frame: Any) -> None:
    wrappers = Hook("dynamo", "torch._dynamo")
    wrappers.wrap((convert_frame, "_compile", _begin_frame, _end))
    if hasattr(convert_frame, _REASONS):
        wrappers.wrap((convert_frame, _REASONS, None, _report_guard))
    callbacks = sys.modules.get("torch._dynamo.callback")
    if callbacks and hasattr(callbacks, "CallbackTrigger"):
        handler = callbacks.CompilationCallbackHandler
        wrappers.wrap(
            (handler, "run_start_callbacks", _begin_deferred, None),
            (handler, "run_end_callbacks", _end_deferred, None),
        )


def _begin_frame(
    code: CodeType, globals: object, locals: Any, *args: object, **kwargs: object
) -> tuple[int, str]:
    name = _RESUMED.sub(r"\1", code.co_name)
    # One of PyTorch's own modules is compiled through a function that only calls it.
    if is_forwarding := code.co_filename.endswith("external_utils.py") and "fn" in locals:
        name = getattr(locals["fn"], "__name__", type(locals["fn"]).__name__)
    key = name, code.co_filename, hash(code)
    what = describe(name, None if is_forwarding else code, is_again=key in _compiled)
    if len(_compiled) < _MAX_FUNCTIONS:
        _compiled.add(key)
    return monotonic_ns(), what


def _report_guard(token: object, reasons: object) -> None:
    """The first is that of the graph that ran last."""
    if isinstance(reasons, list) and reasons and (found := _GUARD.match(str(reasons[0]))):
        marks.report_settings("recompiled", {"guard": " ".join(found[1].split())})


def _begin_deferred(handler: object, args: Any) -> None:
    global _deferred_ns  # the handler calls this for the outermost only, under its lock
    _deferred_ns = monotonic_ns()


def _end_deferred(handler: object, args: Any) -> None:
    global _deferred_ns
    start_ns, _deferred_ns = _deferred_ns, 0
    if start_ns and (what := _DEFERRED.get(args.callback_trigger.name)):
        marks.report_compiling(start_ns, monotonic_ns(), what)


# Triton and the autotuners. They run when a kernel first meets a shape, and not in a usual launch.


def hook_triton_compiler(compiler: Any) -> None:
    _triton.wrap((compiler, "compile", _begin_kernel, _end))


def hook_triton_build(build: Any) -> None:
    _triton.wrap((build, "_build", _begin_launcher, _end))


def hook_triton_autotuner(autotuner: Any) -> None:
    _triton.wrap((autotuner.Autotuner, "_bench", _begin_tuning, _end))


def hook_inductor(heuristics: Any) -> None:
    """It tunes a kernel at its first launch, after `torch.compile` has returned."""
    Hook("triton", "torch").wrap((heuristics.CachingAutotuner, "bench", _begin_tuning, _end))


def _begin_kernel(src: object = None, *args: object, **kwargs: object) -> tuple[int, str]:
    return monotonic_ns(), f"the Triton kernel {getattr(src, 'name', '')}".rstrip()


def _begin_launcher(*args: object, **kwargs: object) -> tuple[int, str]:
    return monotonic_ns(), "Triton's launcher"


def _begin_tuning(tuner: Any, /, *args: object, **kwargs: object) -> tuple[int, str]:
    name = getattr(getattr(tuner, "base_fn", tuner.fn), "__name__", "")
    return monotonic_ns(), f"the Triton kernel {name}".rstrip() + ", autotuning"
