"""Runs every source that works here, each at its own rate."""

import os
import resource
import socket
import time
from contextlib import ExitStack

from tailcause.collect.bpf import loader
from tailcause.collect.bpf.libbpf import BpfError
from tailcause.collect.bpf.probes import Probes
from tailcause.collect.bpf.samples import Samples
from tailcause.collect.bpf.sockets import Sockets
from tailcause.collect.bpf.uprobes import Uprobes
from tailcause.collect.gpu import Nvml
from tailcause.collect.options import Options
from tailcause.collect.pathless import Pathless
from tailcause.collect.procfs import span_hints
from tailcause.collect.procfs.counters import Counters
from tailcause.collect.procfs.environments import Ranks
from tailcause.collect.procfs.listeners import Untimed
from tailcause.collect.procfs.rdma import Rdma
from tailcause.collect.procfs.sampler import Sampler
from tailcause.collect.procfs.targets import Targets
from tailcause.collect.pystacks.source import PythonStacks
from tailcause.collect.sink import Sink, Source
from tailcause.collect.slow_processes import SlowProcesses
from tailcause.collect.spans.rings import Spans
from tailcause.model.notes import Origin
from tailcause.model.tables import MS, SECOND
from tailcause.model.telemetry import Telemetry

_TICK_NS = 250 * MS
_BRISK_NS = 5 * SECOND
_PROBES_FILES = 256  # they take half, and rings and the recording need the rest
_DEFAULTS = Options()
_WITHOUT_PROBES = (
    "Without it, waits are sampled from /proc, and wakers, network queues, CUDA waits and "
    "other users' disk traffic are not seen"
)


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
        has_probes = self.probes is not None
        sink.note(
            Origin(
                host_name(),
                "ebpf" if has_probes else "procfs",
                os.cpu_count() or 1,
                os.urandom(8).hex(),
                options.has_many_jobs,
                has_sites=True,
            )
        )
        self.spans = Spans(sink, targets, time.monotonic_ns(), options.most_spans_per_s)
        self.nvml = Nvml(sink, lambda: bool(targets.pids) or not options.has_many_jobs)
        self._sources: list[Source] = [
            self.probes or Sampler(sink, targets),
            self.spans,
            Counters(sink, targets, _TICK_NS if has_probes else 100 * MS, has_probes=has_probes),
            self.nvml,
            Ranks(sink, targets),
            *([rdma] if (rdma := Rdma(sink, targets)).ports else []),
            *from_servers,
        ]
        self._slow_processes = SlowProcesses()
        self._pathless = None if options.keeps_paths else Pathless()
        self._samples = self.probes and Samples(sink, targets, self.probes, self._slow_processes)
        self._stacks = PythonStacks(
            sink, self._slow_processes, self.spans.views, self.spans.open_memory
        )
        self._stacks.is_on &= options.takes_samples
        self._sources += filter(None, (self._samples, self._stacks))
        self.uprobes = None
        if self.probes and loader.GPU_CALLS not in self.probes.loaded.failures:
            self.uprobes = Uprobes(sink, targets, self.probes)
            self._sources.append(self.uprobes)
        self.sockets = self._socket_source()
        self._sources.append(self.sockets)
        self._due_ns: dict[Source, int] = {}
        self._next_tick_ns = self._brisk_until_ns = 0
        self._known_pids: set[int] = set()
        # A wake-up finds the caches cold, and costs more than the work that has piled up.
        can_rest = has_probes and not from_servers and not targets.has_cgroups
        self._resting_ns = options.resting_period_ns if can_rest else 0

    def add(self, source: Source) -> None:
        """It is polled at its own rate, so there is no more rest."""
        self._sources.append(source)
        self._resting_ns = 0

    def _load_probes(self, options: Options) -> Probes | None:
        problem = options.ebpf_problem if options.use_ebpf else "turned off with --no-ebpf"
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if not problem and most_files < _PROBES_FILES:
            problem = f"it needs `ulimit -n {_PROBES_FILES}`, and the limit is {most_files}"
        if not problem:
            try:
                return Probes(self.sink, self.targets, takes_samples=options.takes_samples)
            except BpfError as error:
                problem = str(error)
        self.sink.unobserved("eBPF", f"{problem}. {_WITHOUT_PROBES}")
        return None

    def _socket_source(self) -> Sockets | Untimed:
        if self.probes is None:
            reason = "sockets are timed only with eBPF"
            return Untimed(self.sink, self.targets, reason, "record with eBPF, as root")
        if problem := self.probes.loaded.failures.get(loader.SOCKETS):
            return Untimed(self.sink, self.targets, problem, "use Linux 6.3 or later")
        return Sockets(self.sink, self.targets, self.probes)

    def alarms_until(self, due_ns: int) -> list[int]:
        """Descriptors that end a rest when they can be read: a target has started a process."""
        is_resting = due_ns > self._next_tick_ns
        return [self.probes.alarm_fd] if self.probes and is_resting else []

    def hurry(self, for_ns: int = _BRISK_NS) -> None:
        """Polls at the full rate for a while."""
        self._brisk_until_ns = max(self._brisk_until_ns, time.monotonic_ns() + for_ns)

    def poll(self, *, everything: bool = False) -> int:
        """Polls the sources that are due, and returns when the next one is."""
        now_ns = time.monotonic_ns()
        if everything or now_ns >= self._next_tick_ns:
            self._next_tick_ns = _next_multiple(now_ns, _TICK_NS)
            self._sample_clock()
            self.targets.refresh(
                is_told_of_forks=self.probes is not None and not self.targets.has_cgroups
            )
        for source in self._sources:
            if everything or now_ns >= self._due_ns.get(source, 0):
                self._due_ns[source] = _next_multiple(now_ns, source.period_ns)
                source.poll(time.monotonic_ns())
        if self.targets.pids != self._known_pids or self._is_busy():
            self._known_pids = set(self.targets.pids)
            self.hurry()
        has_news = self.probes and self.probes.has_news  # it would end the rest at once
        if self._resting_ns and now_ns > self._brisk_until_ns and not has_news:
            return _next_multiple(now_ns, self._resting_ns)
        return min(self._next_tick_ns, *self._due_ns.values())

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
        self._slow_processes.see(chunk, now_ns)
        if self._slow_processes.pids(now_ns):  # sampling them must not wait for the next poll
            self._stacks.poll(now_ns)
            if self._samples:
                self._samples.look_for_failures(now_ns)
        return chunk

    def _taken(self) -> Telemetry:
        chunk = self.sink.take()
        return Telemetry(chunk.tables, self._pathless(chunk.notes)) if self._pathless else chunk

    def close(self) -> Telemetry:
        # Whatever fails, every probe comes off the job.
        with ExitStack() as closing:
            for source in self._sources:
                closing.callback(source.close)
            self.poll(everything=True)
            self._sample_clock()
            span_hints.note(self.sink, self.targets)
        return self._taken()


def _next_multiple(now_ns: int, period_ns: int) -> int:
    """Sources share their wake-ups, which are most of the cost."""
    return (now_ns // period_ns + 1) * period_ns
