"""Our NVML calls and nothing else, so that their cost can be measured."""

import inspect
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TextIO

import pynvml as nv

from tailcause.collect.gpu import Nvml, fields
from tailcause.collect.sink import Sink
from tailcause.lab.programs.common import main, ready_then_pause

_POLLING_S, _REPEATS = 4, 5
_inside = threading.local()


def _timed(name: str, function: Callable[..., Any], log: TextIO) -> Callable[..., Any]:
    def timed(*arguments: Any) -> Any:
        if getattr(_inside, "call", None):  # the bindings call each other
            return function(*arguments)
        log.write(f"{name},begun,0\n")
        _inside.call, outcome, start = name, "ok", time.perf_counter()
        try:
            return function(*arguments)
        except nv.NVMLError as error:
            outcome = f"error {error.value}"
            raise
        finally:
            _inside.call = None
            log.write(f"{name},{outcome},{(time.perf_counter() - start) * 1000:.4f}\n")

    return timed


def poll() -> None:
    sink = Sink()
    source = Nvml(sink)
    source.started.wait()
    ready_then_pause()
    while True:
        time.sleep(0.25)
        source.poll(time.monotonic_ns())
        sink.take()


def time_calls(path: str) -> None:
    """Every call that tailcause can make. One that hangs is the log's last line."""
    log = open(path, "a", buffering=1)  # noqa: SIM115 - NVML's threads write until the end
    for name, function in inspect.getmembers(nv, inspect.isfunction):
        if name.startswith("nvml"):
            setattr(nv, name, _timed(name, function, log))
    source = Nvml(Sink())
    time.sleep(_POLLING_S)
    # Polling makes only the calls that this driver does best.
    handle = nv.nvmlDeviceGetHandleByIndex(0)
    getters = [x for some in (fields.FAST | fields.SLOW | fields.PCIE_RATES).values() for x in some]
    getters += [*fields.PCIE_COUNTERS, *fields.PROCESS_LISTS, *fields.MPS_LISTS]
    uses = ("ProcessUtilization", "ProcessesUtilizationInfo")
    getters += [fields.call(name, 0, then=list) for name in uses]
    for getter in getters * _REPEATS:
        with suppress(nv.NVMLError):
            getter(handle)
    source.close()


if __name__ == "__main__":
    main(poll, time_calls)
