"""Reads what the probes have gathered, a few times a second and always as arrays."""

import os
import select
import struct
import time

import numpy as np

from tailcause.collect import procfs
from tailcause.collect.bpf import layout, loader, parts
from tailcause.collect.bpf.maps import RingBuffer
from tailcause.collect.bpf.names import Names
from tailcause.collect.bpf.outsiders import Outsiders
from tailcause.collect.procfs import tasks
from tailcause.collect.procfs.sampler import classify_sleep
from tailcause.collect.procfs.targets import Targets
from tailcause.collect.sink import Sink
from tailcause.model.notes import Loss
from tailcause.model.rows import convert, table
from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.model.tables import (
    BIN_NS,
    HIDDEN_ID,
    LEDGER,
    MS,
    SECOND,
    USAGE,
    Call,
    Level,
    Table,
    Use,
)

_HOST_SIGNALS = {
    Signal.SWITCHES: ("switches", SECOND / BIN_NS),
    Signal.RUNQ_DELAY: ("runq_us", 1000 / BIN_NS),
    Signal.NET_RX_RATE: ("net_rx_count", SECOND / BIN_NS),
    Signal.NET_RX_SHARE: ("net_rx_ns", 1 / BIN_NS),
    Signal.STEAL: ("stolen_ns", 1 / BIN_NS),
}
_BUSY_ROWS_PER_S, _BUSY_COUNTS_PER_S = 14_000, 2000  # a rest would nearly fill the room
_LEAST_STEAL_NS = BIN_NS // 20  # a healthy guest loses less than this all the time
_NOTABLE_TURNS = 1000  # between two polls
_SUMMED = (
    "two threads handed a CPU back and forth over 10,000 times a second; those waits are only "
    "summed, and most have no stack"
)
# What the probes take at the level of waits, with what goes with each event. See the benchmarks.
_SWITCH_NS, _SOFTIRQ_NS, _NAME_NS = 1000, 250, 25_000
_TID = np.dtype("u4")


def _mixed(threads: Table) -> Table:
    """The rows of each one's open slice."""
    owner, state = np.nonzero(threads["mix"]["dur_ns"])
    edges_ns = {"start_ns": threads["slice_ns"][owner], "end_ns": threads["since_ns"][owner]}
    mixes = threads["mix"][owner, state]
    return convert(mixes, LEDGER, tid=threads["tid"][owner], state=state, **edges_ns)


class Probes:
    period_ns = 250 * MS

    def __init__(self, sink: Sink, targets: Targets) -> None:
        self._sink, self._targets = sink, targets
        self.loaded = loader.load()
        self.has_ledger = self.loaded.has(parts.WAITS)  # else waits must be sampled from /proc
        # The collector itself reports the scheduler's probes, and sockets' if a target listens.
        self._told: set[parts.Part] = set()
        if not self.loaded.has(parts.REQUESTS):
            self._told |= {parts.REQUESTS, parts.REFUSALS}
        if not self.has_ledger:
            self._told |= self.loaded.missing.keys() - {parts.GPU}
        self._tell_of_missing()
        find = self.loaded.object.map
        self._threads, self._usage = find("threads"), find("usage")
        self._cpus, self._host = find("cpus").view(layout.CPU), find("host").view(layout.HOST)
        self._ledger_ring = RingBuffer(find("ledger_ring"), layout.ROW)
        self._name_ring = RingBuffer(find("name_ring"), layout.NAME)
        self._names, self._alarm = Names(sink), select.epoll()
        # By edge, as a ring can be read whenever it holds any name, urgent or not.
        self._alarm.register(find("name_ring").fd, select.EPOLLIN | select.EPOLLET)
        self.alarm_fd = self._alarm.fileno()
        self.outsiders, self._host_signals = Outsiders(), dict(_HOST_SIGNALS)
        if not os.path.exists("/proc/self/schedstat"):  # so the kernel does not time its queues
            del self._host_signals[Signal.RUNQ_DELAY]
        self.is_busy = False
        self._wanted = Level.DETAIL, True
        self.level = Level.DETAIL if self.has_ledger else Level.COUNTERS
        # Their share of the busiest CPU since the poll before, and for how long they ran in it.
        self.load_share, self.loaded_ns = 0.0, 0
        self._watched_pids: set[int] = set()
        self._renamed: set[int] = set()
        self._snapshot_keys = np.zeros(0, np.int64)
        self._lost = np.zeros(len(layout.LOSSES), np.uint64)
        # The probes' clock ignores time namespaces.
        self.clock_offset_ns = procfs.monotonic_offset_ns(os.getpid())
        self._polled_ns = time.monotonic_ns()
        self._next_bin = (self._polled_ns - self.clock_offset_ns) // BIN_NS + 1

    @property
    def is_alarmed(self) -> bool:
        """Whether a target has started a process or begun to listen, or a ring could overflow."""
        if not self._name_ring.is_empty and (self._alarm.poll(0) or self._name_ring.is_filling):
            return True
        return self._ledger_ring.is_filling

    def _tell_of_missing(self) -> None:
        loaded = self.loaded
        for topic in {part.topic for part in loaded.missing.keys() - self._told}:
            text = f"{loaded.failures[topic]}. Not measured: {loaded.unmeasured(topic)}"
            self._sink.unobserved(topic, text)
        self._told |= loaded.missing.keys()

    def poll(self, now_ns: int) -> None:
        self._tell_of_missing()
        records = self._name_ring.drain()
        for column in ("at_ns", "started_ns"):
            records[column] += self.clock_offset_ns
        for task in self._names.add(records):
            if task.is_target and task.tid == task.pid:
                self._renamed.add(task.pid)
            # The probes see even children that were orphaned before we could look.
            if task.is_target and task.pid < HIDDEN_ID and task.pid not in self._watched_pids:
                self._watched_pids.add(task.pid)
                if task.pid in self._names.alive:
                    self._targets.pids.add(task.pid)
        for pid in self._targets.pids - self._watched_pids:
            self._watch(pid)
        self._watched_pids = set(self._targets.pids)
        rows = self._read_ledger()
        last_bin = (now_ns - self.clock_offset_ns - MS) // BIN_NS - 1
        self.loaded_ns = (last_bin + 1 - self._next_bin) * BIN_NS * (self.level > Level.COUNTERS)
        if self.loaded_ns > 0:
            self.load_share = (self._read_host(last_bin) + len(records) * _NAME_NS) / self.loaded_ns
        counts = self._read_usage(last_bin)
        elapsed_s = max(now_ns - self._polled_ns, self.period_ns) / SECOND
        self.is_busy = max(len(rows) / _BUSY_ROWS_PER_S, counts / _BUSY_COUNTS_PER_S) > elapsed_s
        self._read_losses(now_ns)
        self._polled_ns = now_ns

    def want(self, level: Level, *, times_sockets: bool) -> None:
        if (level, times_sockets) == self._wanted:
            return
        self._wanted, was_off = (level, times_sockets), self.level == Level.COUNTERS
        if was_off and level > Level.COUNTERS and self.loaded.has(parts.WAITS):
            self._start_anew()
        self.loaded.want(level, times_sockets=times_sockets)
        self.level = level if self.loaded.has(parts.WAITS) else Level.COUNTERS
        if self.level == Level.COUNTERS and not was_off:
            threads = self._threads.items(_TID, layout.THREAD)[1]
            self._threads.delete(threads["tid"][threads["depth"] > 0])
            self._end_timelines(threads)

    def _start_anew(self) -> None:
        """What the probes last knew of each CPU and thread is out of date."""
        self._read_losses(now_ns := time.monotonic_ns())
        for cpu in range(len(self._cpus)):
            self.loaded.object.map("cpus").put(struct.pack("I", cpu), table(layout.CPU, 1))
        self._lost[:] = 0
        self._next_bin = (now_ns - self.clock_offset_ns) // BIN_NS + 1
        for tid, pid in self._threads.items(_TID, layout.THREAD)[1][["tid", "pid"]].tolist():
            self._watch_thread(pid, tid, anew=True)

    def _read_ledger(self) -> Table:
        rows = self._ledger_ring.drain()
        self.outsiders.hear(rows)
        self.add("ledger", convert(rows, LEDGER))
        return rows

    def take_renamed(self) -> set[int]:
        """The targets that are new, or may have become another program, since the last call."""
        renamed, self._renamed = self._renamed, set()
        return renamed

    def add(self, table_name: str, rows: Table) -> None:
        """Stores rows whose times are the kernel's."""
        if self.clock_offset_ns:
            rows["start_ns"] += self.clock_offset_ns
            rows["end_ns"] += self.clock_offset_ns
        self._sink.add(table_name, rows)

    def _watch(self, pid: int) -> None:
        done: set[int] = set()
        # A thread that is not watched yet may start another meanwhile.
        for _ in range(3):
            for tid in set(procfs.threads(pid)) - done:
                done.add(tid)
                self._watch_thread(pid, tid)

    def _watch_thread(self, pid: int, tid: int, *, anew: bool = False) -> None:
        now_ns, key = time.monotonic_ns(), struct.pack("I", tid)
        task, stat = tasks.describe(pid, tid, now_ns, is_target=True), procfs.stat(pid, tid)
        if task is None or stat is None or stat.has_exited:
            return
        self._sink.note(task)
        known = self._threads.get(key, layout.THREAD)
        if known is not None and not known["depth"][0] and not anew:
            return
        # Until the probes are back, it may fall asleep unseen. They put that guess right.
        state, call = State.ASLEEP if anew else State.RUNNABLE, Call.OTHER
        if stat.state != "R":
            state, call = classify_sleep(stat.state, procfs.read(f"/proc/{pid}/task/{tid}/wchan"))
        since_ns = time.monotonic_ns() - self.clock_offset_ns
        fields = {"since_ns": since_ns, "slice_ns": since_ns, "state": state, "what": call}
        fields |= {"tid": tid, "pid": pid, "cpu": stat.cpu}
        if not self._threads.put(key, table(layout.THREAD, 1, **fields)):
            self._sink.note(Loss(now_ns, now_ns, "threads", 1))

    def _read_host(self, last_bin: int) -> int:
        """Returns about how long the probes ran on the busiest CPU."""
        first_bin = max(self._next_bin, last_bin - layout.HOST_BINS + 2)
        if first_bin > self._next_bin:
            lost = first_bin - self._next_bin
            self._sink.note(
                Loss(self._polled_ns, self._polled_ns + lost * BIN_NS, "host samples", lost)
            )
        numbers = np.arange(first_bin, last_bin + 1)
        self._next_bin = max(self._next_bin, last_bin + 1)
        bins = self._host["bins"][:, numbers % layout.HOST_BINS]
        is_current = bins["bin"] == numbers.astype(np.uint32)
        t_ns = (numbers + 1) * BIN_NS + self.clock_offset_ns
        for signal, (column, scale) in self._host_signals.items():
            self._sink.gauges(signal, t_ns, (bins[column] * is_current).sum(axis=0) * scale)
        cpu, at = np.nonzero(is_current & (bins["stolen_ns"] >= _LEAST_STEAL_NS))
        edges_ns = {"start_ns": t_ns[at] - BIN_NS, "end_ns": t_ns[at]}
        stolen = {"resource": cpu, "amount": bins["stolen_ns"][cpu, at], "count": 1}
        self._sink.add("usage", table(USAGE, len(at), kind=Use.STEAL, **edges_ns, **stolen))
        each_ns = bins["switches"] * np.int64(_SWITCH_NS) + bins["net_rx_count"] * _SOFTIRQ_NS
        return int((each_ns * is_current).sum(axis=1).max())

    def _read_usage(self, last_bin: int) -> int:
        """Returns how many counts it took."""
        keys, values = self._usage.items(layout.USAGE_KEY, layout.USAGE_VALUE)
        # Bin numbers wrap after 497 days, so ages are taken in 32 bits.
        age = (np.uint32(last_bin % 2**32) - keys["bin"]).astype(np.int32)
        # Only bins that are over: deleting a live one would lose counts.
        keys, values, age = (column.compress(age >= 0) for column in (keys, values, age))
        if not len(keys):
            return 0
        self._usage.delete(keys)
        start_ns = (last_bin - age.astype(np.int64)) * BIN_NS
        sums = {name: values[name] for name in ("amount", "count", "peak")}
        rows = convert(keys, USAGE, start_ns=start_ns, end_ns=start_ns + BIN_NS, **sums)
        rows["on_cpu"] = keys["cpu"] + 1
        self.add(
            "usage", rows.take(np.lexsort((start_ns, rows["pid"], rows["resource"], rows["kind"])))
        )
        is_disk = (rows["kind"] == Use.DISK_SUBMIT) | (rows["kind"] == Use.DISK_DONE)
        self._names.label_disks(set(rows["resource"][is_disk].tolist()))
        return len(keys)

    def _read_losses(self, now_ns: int) -> None:
        lost = self._cpus["lost"].sum(axis=0)
        for what, count in zip(layout.LOSSES, (lost - self._lost).tolist(), strict=True):
            if what == "samples":  # which costs a site, and no cause
                self._sink.samples_lost += count
            elif what == "turns":
                if count > _NOTABLE_TURNS:
                    self._sink.unobserved("rapid context switches", _SUMMED)
            elif count:
                self._sink.note(Loss(self._polled_ns, now_ns, what, count))
        self._lost = lost

    def snapshot(self) -> None:
        """Stores the time that threads have not sent yet, once for each change."""
        if self.level == Level.COUNTERS:
            return
        threads = self._threads.items(_TID, layout.THREAD)[1]
        # After the copy, so that no sent row is missing before it.
        self._read_ledger()
        if len(
            gone := self.outsiders.unneeded(threads, time.monotonic_ns() - self.clock_offset_ns)
        ):
            threads = threads.compress(~np.isin(threads["tid"], gone["tid"]))
            self._threads.delete(gone["tid"])
            self._end_timelines(gone)
        keys = threads["since_ns"] + threads["tid"] + threads["state"]
        changed = threads[~np.isin(keys, self._snapshot_keys)]
        self._snapshot_keys = keys
        # A row with no length is a state that goes on.
        current = convert(changed, LEDGER, start_ns=changed["since_ns"], end_ns=changed["since_ns"])
        self.add("unfinished", np.concatenate([_mixed(changed), current]))

    def _end_timelines(self, threads: Table) -> None:
        """Or each one's last snapshot would seem to go on."""
        end_ns = time.monotonic_ns() - self.clock_offset_ns
        sent = self._read_ledger()
        if self.level > Level.COUNTERS:  # these have moved on since
            threads = threads.compress(~np.isin(threads["tid"], sent["tid"]))
        start_ns = threads["since_ns"]
        rows = convert(threads, LEDGER, start_ns=start_ns, end_ns=end_ns, dur_ns=end_ns - start_ns)
        self.add("ledger", np.concatenate([_mixed(threads), rows]))

    def close(self) -> None:
        self.snapshot()
        self._read_usage((time.monotonic_ns() - self.clock_offset_ns) // BIN_NS)
        self._alarm.close()
        self.loaded.close()
        # The mappings keep the kernel's maps alive.
        del self._cpus, self._host, self._ledger_ring, self._name_ring
