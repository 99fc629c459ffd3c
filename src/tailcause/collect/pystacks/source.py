"""Decides when each process is sampled, on a thread of the recorder's, and delivers the stacks.

In detail, threads with an open span are sampled often, and the others and worker processes less so.
While a span is slow, all are sampled more often, as is a process that has no ring.
"""

import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import cycle

from tailcause.collect import procfs
from tailcause.collect.pystacks import runtime
from tailcause.collect.pystacks.interpreter import Interpreter
from tailcause.collect.pystacks.memory import GoneError, TornError
from tailcause.collect.pystacks.process import Process, Rings, Sample
from tailcause.collect.sink import Sink
from tailcause.collect.slow_processes import SlowProcesses
from tailcause.collect.spans.ring_view import RingView
from tailcause.instrument import ring
from tailcause.model.sites import STACK
from tailcause.model.tables import MS, SECOND, Activity

TOPIC = "Python stacks"
# A fixed period would fall in step with the job's own.
_PERIODS_S = (0.040, 0.023, 0.051, 0.034, 0.057, 0.029, 0.046)
_PERIOD_NS = 40 * MS  # a row begins a period before its stack was taken, which gives its weight
# Half periods between looks at an idle process, and between samples of a worker that is not slow.
_CALM_TICKS, _WORKER_TICKS = 12, 4
_SHARE_OF_ONE, _SHARE_OF_ALL, _BURST_NS = 0.05, 0.2, 100 * MS  # of a core
_SIGHTING_S = 0.25
_MAX_RINGLESS, _MAX_WAITING, _RETRY_NS = 32, 65_536, 10 * SECOND
_MISSED = "a hung step or request may be missed"
_UNKNOWN_BUILD = (
    f"the job's Python cannot be read, and {_MISSED}; use CPython 3.8 to 3.14, with the GIL"
)
_FORBIDDEN = (
    f"there is no permission to read the job's memory, and {_MISSED}; start it with `tailcause "
    "run`, or record as root with CAP_SYS_PTRACE"
)


class _Target:
    """The polling thread makes it and sets `views`. The rest is the sampling thread's."""

    def __init__(self, pid: int) -> None:
        self.pid, self.views = pid, list[RingView]()
        self.parent_pid = stat.parent_pid if (stat := procfs.stat(pid)) else 0
        self.rings: Rings = []
        self.has_spans = self.is_worker = self.is_off = False
        self.process: Process | None = None
        self.fd: int | None = None
        self.uid = self.retry_ns = 0
        self.spent_until_ns = 0.0

    def read_rings(self) -> None:
        self.rings = [(view, view.published()) for view in self.views]
        self.has_spans = any(published.open_spans for _, published in self.rings)
        self.is_worker = any(published.is_worker for _, published in self.rings)
        self.is_off = any(published.is_off for _, published in self.rings)

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
        self.fd = self.process = None


class PythonStacks:
    period_ns = 250 * MS

    def __init__(
        self,
        sink: Sink,
        slow_processes: SlowProcesses,
        views: Callable[[], dict[int, list[RingView]]],
        open_memory: Callable[[int], int],
    ) -> None:
        self._sink, self._slow_processes = sink, slow_processes
        self._views, self._open_memory = views, open_memory
        self.is_on = os.environ.get(ring.STACKS_VARIABLE) != "0"
        self._targets: dict[int, _Target] = {}
        self._slow: set[int] = set()
        self._samples: deque[tuple[int, int, int, Sample]] = deque(maxlen=_MAX_WAITING)
        self._problem = ""
        self._thread: threading.Thread | None = None
        self._is_closed, self._cpu_ns = False, 0
        self._is_wanted, self._news = True, threading.Event()

    def want(self, is_wanted: bool) -> None:
        self._is_wanted = is_wanted
        if is_wanted:
            self._news.set()

    def poll(self, now_ns: int) -> None:
        views, slow = self._views(), self._slow_processes.serious(now_ns)
        children = {child for pid in slow for child in procfs.children(pid)} - views.keys()
        ringless = [*slow - views.keys(), *children][:_MAX_RINGLESS]
        self._slow = (slow & views.keys()).union(ringless)
        pids = views.keys() | self._slow if self.is_on else set()
        targets = {pid: self._targets.get(pid) or _Target(pid) for pid in pids}
        for pid, target in targets.items():
            target.views = views.get(pid, [])
        has_lost_some, self._targets = self._targets.keys() - pids, targets
        if has_lost_some:
            self._news.set()
        if targets and self._thread is None:
            self._thread = threading.Thread(target=self._run, name="stacks", daemon=True)
            try:
                self._thread.start()
            except RuntimeError:
                self._problem = "no thread could be started; raise the limit on processes"
        self.deliver()

    def deliver(self) -> None:
        for _ in range(len(self._samples)):
            pid, uid, period_ns, (at_ns, lasting_ns, tid, label) = self._samples.popleft()
            number = self._sink.site_labels.number(STACK, *label, uid)
            times = at_ns - (period_ns if lasting_ns == 1 else _PERIOD_NS), at_ns + lasting_ns
            self._sink.add_row("activities", *times, Activity.STACK, 0, pid, tid, number)
        self._sink.unobserved(TOPIC, self._problem)

    def _run(self) -> None:
        known: dict[int, _Target] = {}
        periods_s, tick = cycle(_PERIODS_S), 0  # in half periods
        try:
            while not self._is_closed:
                if known is not (targets := self._targets):
                    for target in set(known.values()).difference(targets.values()):
                        target.close()
                    known = targets
                if not self._is_wanted:
                    self._news.wait(_SIGHTING_S if self._sight(known) else None)
                    self._news.clear()
                    tick += -tick % _CALM_TICKS
                    continue
                ticks, cost_ns = self._round(known, tick)
                ticks -= tick % ticks
                least_s = cost_ns / _SHARE_OF_ALL / SECOND
                tick += ticks
                time.sleep(max(next(periods_s) * ticks / 2, min(least_s, 1)))
        except Exception as error:
            self._problem = f"reading them stopped on an internal error ({error!r})"
        finally:
            for target in known.values():
                target.close()

    def _sight(self, targets: dict[int, _Target]) -> bool:
        """Follows the long spans that were open when detail ended. Returns whether any still is."""
        open_ones = [x for x in targets.values() if any(view.sighted[1] for view in x.views)]
        for target in open_ones:
            try:
                if target.process:
                    target.process.sight(target.rings)
            except GoneError:
                target.close()
        return any(target.process for target in open_ones)

    def _round(self, targets: dict[int, _Target], tick: int) -> tuple[int, int]:
        """Samples those that are due. Returns the briskest one's period in ticks, and the cost."""
        now_ns, least_ticks, total_ns = time.monotonic_ns(), _CALM_TICKS, 0
        for pid, target in targets.items():
            is_settled = target.has_spans and tick % (8 * _CALM_TICKS)
            if (tick % _CALM_TICKS == 0 and not is_settled) or len(target.rings) != len(
                target.views
            ):
                target.read_rings()
            is_slow = pid in self._slow or (target.is_worker and target.parent_pid in self._slow)
            is_wanted = is_slow or target.has_spans or target.is_worker
            if not is_wanted or target.is_off or now_ns < target.retry_ns:
                continue
            ticks = 1 if is_slow else 2 if target.has_spans else _WORKER_TICKS
            least_ticks = min(least_ticks, ticks)
            if tick % ticks == 0 and target.spent_until_ns < now_ns + _BURST_NS / _SHARE_OF_ONE:
                start_ns = time.monotonic_ns()
                self._sample(target, is_slow)
                total_ns += (cost_ns := self._cost_ns(time.monotonic_ns() - start_ns))
                target.spent_until_ns = max(target.spent_until_ns, now_ns) + cost_ns / _SHARE_OF_ONE
        return least_ticks, total_ns

    def _cost_ns(self, took_ns: int) -> int:
        """The thread's own clock is slow to read, and needed only if we may have waited."""
        if took_ns < MS:
            self._cpu_ns += took_ns
            return took_ns
        before_ns, self._cpu_ns = self._cpu_ns, time.thread_time_ns()
        return min(took_ns, max(self._cpu_ns - before_ns, 0))

    def _attach(self, target: _Target) -> Process:
        target.fd = self._open_memory(target.pid)
        target.uid = os.fstat(target.fd).st_uid
        maps = procfs.read(f"/proc/{target.pid}/maps")
        mapped = set(map(int, re.findall(rf" (\d+) +/memfd:{ring.MEMFD_NAME}", maps)))
        for view in target.views:
            if maps and view.inode not in mapped:  # it is from before an exec
                view.close()
        target.read_rings()
        if (found := runtime.find(target.pid, target.fd)) is None:
            raise runtime.UnknownBuildError if mapped else GoneError
        return Process(target.pid, Interpreter(*found))

    def _sample(self, target: _Target, is_slow: bool) -> None:
        problem, period_ns = "", _PERIOD_NS // 2 if is_slow else _PERIOD_NS
        try:
            target.process = target.process or self._attach(target)
            for sample in target.process.sample(
                target.rings, is_slow=is_slow, is_worker=target.is_worker
            ):
                self._samples.append((target.pid, target.uid, period_ns, sample))
            return
        except GoneError:
            pass
        except (runtime.UnknownBuildError, TornError):
            problem = _UNKNOWN_BUILD
        except OSError as error:
            is_python = target.views or "python" in procfs.read(f"/proc/{target.pid}/comm")
            is_forbidden = isinstance(error, PermissionError)
            problem = _FORBIDDEN if is_forbidden else f"the job cannot be read ({error.strerror})"
            problem = problem if is_python else ""
        target.close()
        target.retry_ns = time.monotonic_ns() + SECOND
        if problem and procfs.read(f"/proc/{target.pid}/cmdline"):  # empty as it exits
            self._problem, target.retry_ns = problem, time.monotonic_ns() + _RETRY_NS
            for view in target.views:
                view.say_unread()

    def close(self) -> None:
        self._is_closed = True
        self._news.set()
        self.deliver()
