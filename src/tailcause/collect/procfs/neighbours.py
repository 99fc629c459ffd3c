"""Who uses the CPUs and disks, as far as /proc shows it without privileges."""

import os

from tailcause.collect import procfs
from tailcause.collect.procfs import disks, tasks
from tailcause.collect.sink import Sink
from tailcause.model.signals import Signal
from tailcause.model.tables import Use

_MAX_FILES = 64


class Neighbours:
    """Reading every process is costly, so it happens only while the job is kept waiting."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._until_ns = self._polled_ns = 0
        self._disks: dict[int, tuple[int, int]] = {}
        self._busy_disks: set[int] = set()
        self._processes: dict[int, tuple[int, int, int]] = {}
        self._named: dict[int, str] = {}

    def look_until(self, t_ns: int) -> None:
        self._until_ns = t_ns

    def poll(self, now_ns: int) -> None:
        self._poll_disks(now_ns)
        if now_ns < self._until_ns:
            self._poll_processes(now_ns)
        else:
            self._processes = {}
        self._polled_ns = now_ns

    def _add(
        self, now_ns: int, kind: Use, resource: int, pid: int, amount: int, count: int
    ) -> None:
        if amount >= 0 and count > 0:
            self._sink.add_usage(self._polled_ns, now_ns, kind, resource, pid, amount, count)

    def _poll_disks(self, now_ns: int) -> None:
        lines, moved_bytes, self._busy_disks = disks.totals(), 0, set()
        # Older kernels count only on an NVMe disk's paths, and newer ones on the disk as well.
        paths = [line for line in lines if line.is_path]
        for disk in (line for line in lines if not line.is_path):
            counted = [path for path in paths if path.name == disk.name] or [disk]
            done, spent_ns = sum(c.requests for c in counted), sum(c.spent_ns for c in counted)
            if not done:
                continue
            if not disks.label(self._sink, disk.number, disk.name):
                moved_bytes += sum(line.moved_bytes for line in counted)
            if before := self._disks.get(disk.number):
                more_ns, more = spent_ns - before[1], done - before[0]
                self._add(now_ns, Use.DISK_DONE, disk.number, 0, more_ns, more)
                self._busy_disks |= {disk.number} if more > 0 else set()
            self._disks[disk.number] = (done, spent_ns)
        if self._disks:
            self._sink.counter(Signal.DISK_BYTES, now_ns, moved_bytes)

    def _poll_processes(self, now_ns: int) -> None:
        earlier, self._processes = self._processes, {}
        for pid in procfs.numbered_entries("/proc"):
            if (stat := procfs.stat(pid)) is None:
                continue
            io = "" if stat.is_kernel else procfs.read(f"/proc/{pid}/io")
            io_bytes = sum(procfs.number(io, key) or 0 for key in ("read_bytes:", "write_bytes:"))
            self._processes[pid] = (stat.cpu_ns, io_bytes, stat.reaped_faults)
            cpu_before_ns, io_before, reaped_before = earlier.get(pid, self._processes[pid])
            if stat.cpu_ns > cpu_before_ns:
                cpus = _busy_cpus(pid) or [stat.cpu]
                for cpu in cpus:
                    self._add(
                        now_ns, Use.CPU, cpu, pid, (stat.cpu_ns - cpu_before_ns) // len(cpus), 1
                    )
            # A parent inherits the totals of each child that it reaps.
            if io_bytes > io_before and stat.reaped_faults == reaped_before:
                self._add(now_ns, Use.DISK_SUBMIT, self._disk_of(pid), pid, io_bytes - io_before, 1)
            is_busy = (stat.cpu_ns, io_bytes) != (cpu_before_ns, io_before)
            if is_busy and self._named.get(pid) != stat.comm:
                self._named[pid] = stat.comm
                if task := tasks.describe(pid, pid, now_ns, is_target=False):
                    self._sink.note(task)
        self._named = {pid: comm for pid, comm in self._named.items() if pid in self._processes}

    def _disk_of(self, pid: int) -> int:
        """The one busy disk that its I/O can have gone to, or 0. /proc gives only a total."""
        busy = self._busy_disks & (open_disks(pid) or self._busy_disks)
        return min(busy) if len(busy) == 1 else 0


def open_disks(pid: int) -> set[int]:
    """Those that hold its open files. A stat of the files could hang on a dead mount."""
    fds = procfs.numbered_entries(f"/proc/{pid}/fdinfo")[:_MAX_FILES]
    used = {procfs.number(procfs.read(f"/proc/{pid}/fdinfo/{fd}"), "mnt_id:") for fd in fds}
    mounts = (line.split() for line in procfs.read(f"/proc/{pid}/mountinfo").splitlines())
    found = set()
    for device in {fields[2] for fields in mounts if int(fields[0]) in used}:
        is_partition = os.path.exists(f"/sys/dev/block/{device}/partition")
        if number := procfs.read(f"/sys/dev/block/{device}/{'../' if is_partition else ''}dev"):
            found.add(procfs.device_number(number))
    return found


def _busy_cpus(pid: int) -> list[int]:
    stats = (procfs.stat(pid, tid) for tid in procfs.threads(pid))
    return [stat.cpu for stat in stats if stat and stat.state == "R"]
