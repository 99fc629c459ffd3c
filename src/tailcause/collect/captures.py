"""Takes in the traces that a job leaves under `run --kernels`."""

import os
import re
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tailcause.collect.sink import Sink
from tailcause.importers import profiler
from tailcause.importers.log import LatencyLog
from tailcause.instrument.frameworks.training.kernels import FOLDER_VARIABLE
from tailcause.model.errors import InputError
from tailcause.model.rows import convert, later
from tailcause.model.sites import KERNEL
from tailcause.model.tables import MS, Work

MAX_BYTES = 100_000_000
_NAME = re.compile(r"(\d{1,9})-(\d{1,18})-(\d{1,18})-(usual|slow|busy|unsafe)")
_TOPIC = "--kernels"
_REFUSALS = {
    "busy": "the job runs a profiler itself, so tailcause did not start one",
    "unsafe": "nothing was captured, as this CUDA or PyTorch cannot safely detach the profiler; "
    "set TEARDOWN_CUPTI=0 to capture anyway, which may slow the job from then on",
}


class Captures:
    period_ns = 250 * MS

    def __init__(self, sink: Sink, recording: Path) -> None:
        self._sink = sink
        self._folder = tempfile.TemporaryDirectory(prefix=".kernels-", dir=recording.absolute())
        self.environment = {FOLDER_VARIABLE: self._folder.name}
        # Or the profiler would write to the job's standard error.
        self.environment["KINETO_LOG_LEVEL"] = os.environ.get("KINETO_LOG_LEVEL", "6")
        self._worker = ThreadPoolExecutor(1, "captures")
        self._reading: dict[str, Future[LatencyLog | None]] = {}
        self._has_news = False

    def poll(self, now_ns: int) -> None:
        for name in filter(_NAME.fullmatch, os.listdir(self._folder.name)):
            if name not in self._reading:
                self._reading[name] = self._worker.submit(_read, Path(self._folder.name, name))
        self._take()

    def _take(self) -> None:
        for name in [name for name, reading in self._reading.items() if reading.done()]:
            *numbers, kind = name.split("-")
            (pid, start_ns, end_ns), reading = map(int, numbers), self._reading.pop(name)
            self._has_news = True
            if kind in _REFUSALS:
                self._sink.unobserved(_TOPIC, _REFUSALS[kind])
                continue
            work = Work.SLOW_CAPTURE if kind == "slow" else Work.USUAL_CAPTURE
            self._sink.add_row("kernels", start_ns, end_ns, 0, pid, 0, work)
            try:
                trace = reading.result()
            except (InputError, OSError):
                text = f"a capture was damaged or over {MAX_BYTES // 10**6} MB, and is left out"
                self._sink.unobserved(_TOPIC, text)
                continue
            if trace and trace.kernels is not None and len(rows := trace.kernels):
                used, at = np.unique(rows["what"], return_inverse=True)
                numbers_of = [
                    self._sink.site_labels.number(KERNEL, trace.kernel_names[n]) for n in used
                ]
                rows = convert(rows, rows.dtype, pid=pid, what=np.array(numbers_of)[at])
                self._sink.add("kernels", later(rows, start_ns - int(rows["start_ns"].min())))

    def close(self) -> None:
        self._worker.shutdown()
        self._take()
        if not self._has_news:
            text = "nothing was captured; it needs a PyTorch loop that runs for over 30 steps"
            self._sink.unobserved(_TOPIC, text)
        self._folder.cleanup()


def _read(path: Path) -> LatencyLog | None:
    try:
        if (size_bytes := path.stat().st_size) > MAX_BYTES:
            raise OSError
        return profiler.read(path, path.read_text(errors="replace"))[1] if size_bytes else None
    finally:
        path.unlink(missing_ok=True)
