"""Times Triton's compiler and the autotuners, which run when a kernel first meets a shape.

None of these functions is on the path of a kernel's usual launch.
"""

from __future__ import annotations

from time import monotonic_ns

from .. import marks
from .wrapping import Hook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_hook = Hook("triton", "triton")


def hook_compiler(compiler: Any) -> None:
    _hook.wrap((compiler, "compile", _begin_kernel, _end))


def hook_build(build: Any) -> None:
    _hook.wrap((build, "_build", _begin_launcher, _end))


def hook_autotuner(autotuner: Any) -> None:
    _hook.wrap((autotuner.Autotuner, "_bench", _begin_tuning, _end))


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


def _end(token: tuple[int, str], result: object) -> None:
    marks.report_compiling(token[0], monotonic_ns(), token[1])
