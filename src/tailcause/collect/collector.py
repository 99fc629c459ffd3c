"""Runs every source that works here, each at its own rate."""

import os
import resource
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack

from tailcause.collect.bpf import parts
from tailcause.collect.bpf.kernel import BpfError
from tailcause.collect.bpf.probes import Probes
from tailcause.collect.bpf.samples import Samples
from tailcause.collect.bpf.sockets import Sockets
from tailcause.collect.bpf.uprobes import Uprobes
from tailcause.collect.gpu import Nvml
from tailcause.collect.options import Options
from tailcause.collect.pathless import Pathless, without_paths
from tailcause.collect.positions.source import Positions
from tailcause.collect.procfs import span_hints
from tailcause.collect.procfs.counters import Counters
from tailcause.collect.procfs.environments import Ranks
from tailcause.collect.procfs.exits import Exits, Kills
from tailcause.collect.procfs.listeners import Untimed
from tailcause.collect.procfs.rdma import Rdma
from tailcause.collect.procfs.sampler import Sampler
from tailcause.collect.procfs.targets import Targets
from tailcause.collect.pystacks.source import PythonStacks
from tailcause.collect.schedule import BUDGET, STORM_SHARE, Schedule
from tailcause.collect.sink import Sink, Source
from tailcause.collect.slow_processes import SlowProcesses
from tailcause.collect.spans.rings import Spans
from tailcause.model.notes import Origin, Position
from tailcause.model.tables import MS, SECOND, Level, Reason
from tailcause.model.telemetry import Telemetry

_TICK_NS = 250 * MS
_BRISK_NS = 5 * SECOND
_RESTING_NS = 5600 * MS  # within the probes' bins
_SHORT_REST_NS = 2800 * MS  # within a counter's age, and a new ring's lease
_GLANCE_NS, _RINGS_A_GLANCE = 200 * MS, 32
_PROBES_FILES = 256  # they take half, and rings and the recording need the rest
_DEFAULTS = Options()
_WITHOUT_PROBES = (
    "Without it, waits are sampled from /proc, and who woke a thread, network queues, CUDA waits "
    "and other users' disk traffic are not seen"
)
_WITHOUT_SCHEDULER = (
    "Waits are sampled from /proc instead. Not measured: who woke a thread, network traffic and "
    "queues, memory reclaim, lock holders, other users' disk traffic, and time without a CPU "
    "inside a CUDA wait, which counts as GPU time"
)
_OVER_BUDGET = (
    f"stacks, samples and network use were skipped at times, to keep overhead under {BUDGET:.0%} "
    "of a core; --all-detail removes that limit"
)
_STORM = (
    f"threads switched or started so often that tracing them would take over {STORM_SHARE:.1%} of "
    "a CPU, so they were traced only periodically and while spans were slow; --all-detail "
    "removes that limit"
)

Sleep = Callable[[int, list[int]], None]  # until a monotonic time, or a descriptor can be read


def host_name() -> str:
    """The name that the scheduler uses, where it says."""
    names = (os.environ.get(variable) for variable in ("TAILCAUSE_HOST", "SLURMD_NODENAME"))
    return next(filter(None, names), socket.gethostname())


class Collector:
    def __init__(self, targets: Targets, options: Options = _DEFAULTS) -> None:
        self.targets = targets
        self.sink = sink = Sink()
        from_servers = options.server_sources(sink, targets)
        self.probes = self._load_probes(options)
        self._ledger_probes = self.probes if self.probes and self.probes.has_ledger else None
        has_probes = self._ledger_probes is not None
        sink.note(
            Origin(
                host_name(),
                "ebpf" if has_probes else "procfs",
                os.cpu_count() or 1,
                os.urandom(8).hex(),
                options.has_many_jobs,
                has_sites=True,
                has_levels=True,
            )
        )
        self.spans = Spans(sink, targets, time.monotonic_ns(), options.most_spans_per_s)
        self.nvml = Nvml(sink, lambda: bool(targets.pids) or not options.has_many_jobs)
        ledger = self._ledger_probes or Sampler(sink, targets)
        period_ns = _TICK_NS if has_probes else 100 * MS
        self._counters = Counters(sink, targets, period_ns, has_probes=has_probes)
        self.positions = Positions(
            sink, targets, self.spans, self.nvml, is_one_job=not options.has_many_jobs
        )
        self._sources: list[Source] = [
            *([self.probes] if self.probes and not has_probes else []),
            ledger,
            self.spans,
            self._counters,
            self.nvml,
            Ranks(sink, targets),
            *([rdma] if (rdma := Rdma(sink, targets)).ports else []),
            *([] if self._has(parts.PROCESSES) else [Exits(sink, targets, _most_files() // 8)]),
            Kills(sink, targets),
            self.positions,
            *from_servers,
        ]
        self._slow_processes = SlowProcesses()
        self._schedule = Schedule(self._slow_processes, keeps_all=options.keeps_all_detail)
        self._pathless = None if options.keeps_paths else Pathless()
        self._samples = self._ledger_probes and Samples(
            sink, targets, self._ledger_probes, self._slow_processes
        )
        self._stacks = PythonStacks(
            sink, self._slow_processes, self.spans.views, self.spans.open_memory
        )
        self._sources += filter(None, (self._samples, self._stacks))
        self.uprobes = None
        if self.probes and self._has(parts.GPU):
            self.uprobes = Uprobes(sink, targets, self.probes)
            self._sources.append(self.uprobes)
        self.sockets = self._socket_source()
        self._sources.append(self.sockets)
        self._due_ns: dict[Source, int] = {}
        self._next_tick_ns = self._next_refresh_ns = self._brisk_until_ns = 0
        self._known_pids: set[int] = set()
        self.is_fresh = False  # every source was read at the last poll, or nearly so
        # A wake-up finds the caches cold, and costs more than the work that has piled up.
        restless = *from_servers, *(() if has_probes else (ledger, self._counters))
        self._longest_rests_ns: dict[Source | None, int] = dict.fromkeys(restless, 0)
        self._longest_rests_ns |= dict.fromkeys((self.probes, self._samples), _RESTING_NS)
        self._untimed_rest_ns = 0 if from_servers else options.resting_period_ns
        self._resting_ns, self._glance_ns, self._is_live = 0, _GLANCE_NS, options.has_many_jobs
        self._level_since_ns, self._cpu_ns = time.monotonic_ns(), time.process_time_ns()

    def add(self, source: Source) -> None:
        """It is polled at its own rate, also while the others rest."""
        self._sources.append(source)
        self._longest_rests_ns[source] = 0

    def tell_positions(self, hear: Callable[[list[Position]], None]) -> None:
        """Every few seconds, from another thread."""
        leave_out = without_paths if self._pathless else lambda one: one
        self.positions.on_status = lambda found: hear(list(map(leave_out, found)))

    def _load_probes(self, options: Options) -> Probes | None:
        problem = options.ebpf_problem if options.use_ebpf else "turned off with --no-ebpf"
        most_files = _most_files()
        if not problem and most_files < _PROBES_FILES:
            problem = f"it needs `ulimit -n {_PROBES_FILES}`, and the limit is {most_files}"
        if not problem:
            try:
                probes = Probes(self.sink, self.targets)
            except BpfError as error:
                problem = str(error)
            else:
                if not probes.has_ledger:
                    problem = probes.loaded.failures[parts.SCHEDULER]
                    self.sink.unobserved(parts.SCHEDULER, f"{problem}. {_WITHOUT_SCHEDULER}")
                return probes
        self.sink.unobserved("eBPF", f"{problem}. {_WITHOUT_PROBES}")
        return None

    def _has(self, part: parts.Part) -> bool:
        return self.probes is not None and self.probes.loaded.has(part)

    def _socket_source(self) -> Sockets | Untimed:
        if self.probes is None:
            reason = "sockets are timed only with eBPF"
            return Untimed(self.sink, self.targets, reason, "record with eBPF, as root")
        if problem := self.probes.loaded.failures.get(parts.SOCKETS):
            return Untimed(self.sink, self.targets, problem, "use Linux 6.3 or later")
        return Sockets(self.sink, self.targets, self.probes)

    def hurry(self, for_ns: int = _BRISK_NS) -> None:
        """Polls at the full rate for a while."""
        self._brisk_until_ns = max(self._brisk_until_ns, time.monotonic_ns() + for_ns)
        self._wake()

    def wake_by(self, due_ns: int) -> None:
        """Cuts the rest that is about to begin."""
        self._next_tick_ns = min(self._next_tick_ns, due_ns)
        self._due_ns = {source: min(ns, due_ns) for source, ns in self._due_ns.items()}

    def _wake(self) -> None:
        if self._resting_ns:
            self._resting_ns = self._next_tick_ns = self._next_refresh_ns = 0
            self._due_ns.clear()

    def poll(self, *, everything: bool = False) -> int:
        """Polls the sources that are due, and returns when the next one is."""
        now_ns, probes = time.monotonic_ns(), self.probes
        self.is_fresh = everything or now_ns >= self._next_tick_ns
        is_told_of_forks = self._has(parts.PROCESSES) and not self.targets.has_cgroups
        if self.is_fresh:
            self._sample_clock()
        if self.is_fresh or now_ns >= self._next_refresh_ns:
            self.targets.refresh(is_told_of_forks=is_told_of_forks)
        due = [x for x in self._sources if everything or now_ns >= self._due_ns.get(x, 0)]
        for source in due:
            source.poll(time.monotonic_ns())
        if probes in due and probes.loaded_ns > 0:
            self._schedule.measure(probes.load_share, probes.loaded_ns, now_ns)
        if self.targets.pids != self._known_pids or (self.is_fresh and self._is_busy()):
            self._known_pids = set(self.targets.pids)
            self.hurry()
        if self.is_fresh:
            self._steer(time.monotonic_ns())
            self._resting_ns = self._rest_ns(now_ns)
            self._next_tick_ns = _next_multiple(now_ns, self._resting_ns or _TICK_NS)
        for source in due:
            rest_ns = min(self._resting_ns, self._longest_rests_ns.get(source, _SHORT_REST_NS))
            self._due_ns[source] = _next_multiple(now_ns, max(rest_ns, source.period_ns))
        # Without the probes' word, a new process is found only by looking.
        period_ns = _SHORT_REST_NS if is_told_of_forks else _TICK_NS
        self._next_refresh_ns = _next_multiple(now_ns, period_ns)
        return min(self._next_tick_ns, self._next_refresh_ns, *self._due_ns.values())

    def _rest_ns(self, now_ns: int) -> int:
        """Less is allowed while an incident is followed, and none while a storm is judged."""
        slow, schedule = self._slow_processes, self._schedule
        is_judged = schedule.is_stormy and schedule.level > Level.COUNTERS
        if now_ns < self._brisk_until_ns or (is_judged and schedule.reason != Reason.SLOW):
            return 0
        if slow.serious(now_ns):
            return 0 if self._is_live else SECOND
        return (
            self._untimed_rest_ns if slow.is_untimed or not self._untimed_rest_ns else _RESTING_NS
        )

    def rest(self, until_ns: int, sleep: Sleep, is_done: Callable[[], object]) -> None:
        """Sleeps until then, or until a poll is needed, and glances at the spans meanwhile."""
        probes = self.probes if self._resting_ns else None
        alarms = [probes.alarm_fd] if probes else []  # a target has started a process
        while not is_done() and (now_ns := time.monotonic_ns()) < until_ns:
            glance_ns = _next_multiple(now_ns, self._glance_ns)
            sleep(min(glance_ns, until_ns), alarms)
            if (now_ns := time.monotonic_ns()) >= glance_ns:
                rings = self.spans.glance(self._slow_processes, now_ns)
                self._glance_ns = _GLANCE_NS * (rings // _RINGS_A_GLANCE + 1 if rings else 3)
                if not self._schedule.is_settled(now_ns, time.time_ns()):
                    self._steer(now_ns)
            is_alarmed = probes and (probes.is_alarmed or self.sockets.is_filling)
            if is_alarmed or self.positions.is_urgent or self._rest_ns(now_ns) < self._resting_ns:
                self._wake()
                return

    def _steer(self, now_ns: int) -> None:
        schedule, spent_ns = self._schedule, 0
        before = schedule.level, schedule.reason
        if schedule.level == Level.DETAIL:
            cpu_ns = time.process_time_ns()
            spent_ns, self._cpu_ns = cpu_ns - self._cpu_ns, cpu_ns
        schedule.decide(now_ns, time.time_ns(), spent_ns)
        if self.probes:
            self.probes.want(schedule.level, times_sockets=self.sockets.has_listeners)
        if Reason.SLOW in (before[1], schedule.reason):
            self._stacks.poll(now_ns)
            if now_ns > self._counters.polled_ns + _GLANCE_NS // 2:  # they do not rest meanwhile
                self._counters.poll(now_ns)
        if (schedule.level, schedule.reason) != before:
            self._end_level(*before)
            self._cpu_ns = time.process_time_ns()
            self._stacks.want(schedule.level == Level.DETAIL)

    def _end_level(self, level: Level, reason: Reason) -> None:
        if self._ledger_probes and not self._has(parts.WAITS):  # they could not be attached again
            level = Level.COUNTERS
        since_ns, self._level_since_ns = self._level_since_ns, time.monotonic_ns()
        self.sink.add_row("levels", since_ns, self._level_since_ns, level, reason)

    def _is_busy(self) -> bool:
        """Whether a buffer could fill during a rest, or a GPU probe overrun its budget."""
        sources = (self.probes, self.spans, self.uprobes, self.sockets, self._samples)
        return any(source and source.is_busy for source in sources)

    def _sample_clock(self) -> None:
        # The tightest of three pairs, as we may lose the CPU between two readings.
        tries = [(time.monotonic_ns(), time.time_ns(), time.monotonic_ns()) for _ in range(3)]
        before_ns, wall_ns, after_ns = min(tries, key=lambda times: times[2] - times[0])
        self.sink.add_row("clock", (before_ns + after_ns) // 2, wall_ns)

    def take(self) -> Telemetry:
        """What was measured since the last call."""
        if self.probes:
            self.probes.snapshot()
        self._stacks.deliver()
        chunk, now_ns = self._taken(), time.monotonic_ns()
        self._slow_processes.see(chunk, self.targets.pids, now_ns)
        if self._slow_processes.pids(now_ns):  # sampling them must not wait for the next poll
            self._steer(now_ns)
            if self._samples:
                self._samples.look_for_failures(now_ns)
        return chunk

    def _taken(self) -> Telemetry:
        schedule = self._schedule
        self._end_level(schedule.level, schedule.reason)
        self.sink.unobserved("some detail", _OVER_BUDGET if schedule.has_run_out else "")
        self.sink.unobserved("some waits", _STORM if schedule.has_sheltered else "")
        chunk = self.sink.take()
        return Telemetry(chunk.tables, self._pathless(chunk.notes)) if self._pathless else chunk

    def close(self) -> Telemetry:
        # Whatever fails, every probe comes off the job.
        with ExitStack() as closing:
            for source in self._sources:
                closing.callback(source.close)
            self.poll(everything=True)
            self.positions.finish()
            self._sample_clock()
            span_hints.note(self.sink, self.targets)
        return self._taken()


def _most_files() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _next_multiple(now_ns: int, period_ns: int) -> int:
    """Sources share their wake-ups, which are most of the cost."""
    return (now_ns // period_ns + 1) * period_ns
