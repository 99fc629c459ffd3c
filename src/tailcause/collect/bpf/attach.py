"""Puts uprobes on one process's CUDA and NCCL functions, and takes them off again."""

import os
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property

from tailcause.collect import procfs
from tailcause.collect.bpf import canary, symbols
from tailcause.collect.bpf.kernel import BpfError
from tailcause.collect.bpf.programs import Link, Object
from tailcause.collect.bpf.symbols import FUNCTIONS, Function, Library, ProbePoint
from tailcause.model.tables import FIRST_COLLECTIVE, GpuFunction

# What a hit costs the job, as measured in a VM. Bare metal is cheaper.
_TRAP_NS, _SINGLE_STEP_NS = 2000, 13_000

_UNSAFE = (
    "return probes can kill a process under seccomp on this kernel, so wait durations are not "
    "measured; use Linux 6.14 or later"
)
_CUDA = [kind for kind in GpuFunction if kind < FIRST_COLLECTIVE]


@dataclass
class ProbedProcess:
    pid: int
    links: dict[GpuFunction, list[Link]] = field(default_factory=dict)
    cost_ns: dict[GpuFunction, int] = field(default_factory=dict)  # of one call
    done: set[tuple[tuple[str, int], GpuFunction]] = field(default_factory=set)
    paused_until_ns: dict[GpuFunction, int] = field(default_factory=dict)
    pauses: int = 0
    next_scan_ns: int = 0
    scans: int = 0
    fired: set[GpuFunction] = field(default_factory=set)
    has_driver: bool = False
    problem: str = ""


class Attacher:
    def __init__(self, probes: Object) -> None:
        self._entry, self._return = (
            probes.programs["on_gpu_entry"],
            probes.programs["on_gpu_return"],
        )
        self._sites: dict[tuple[str, int], dict[str, ProbePoint]] = {}

    @cached_property
    def _returns_survive_seccomp(self) -> bool:
        return canary.survives_seccomp(self._return)

    def scan(self, process: ProbedProcess, now_ns: int) -> None:
        """Attaches to whatever the process has loaded since the last scan."""
        kinds = {kind for kind in GpuFunction if process.paused_until_ns.get(kind, 0) <= now_ns}
        libraries = symbols.mapped_libraries(process.pid)
        for library in sorted(libraries, key=lambda one: not one.name.startswith("libcuda.")):
            wanted = {kind for kind in kinds if (library.identity, kind) not in process.done}
            if not wanted:
                continue
            process.done |= {(library.identity, kind) for kind in wanted}
            try:
                self._attach(process, library, wanted)
            except BpfError as error:
                if procfs.is_alive(process.pid):
                    process.problem = f"{error} on {library.name}; uprobes may need CAP_SYS_ADMIN"
            except Exception as error:  # the file is the job's, and may hold anything
                process.problem = f"cannot read {library.name} ({error})"

    def _attach(self, process: ProbedProcess, library: Library, kinds: set[GpuFunction]) -> None:
        file = library.open()
        if file is None:
            raise OSError("CAP_SYS_PTRACE is needed for other users' files")
        with file:
            if library.identity not in self._sites:
                self._sites[library.identity] = symbols.find(file, list(FUNCTIONS))
            path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
            sites = self._sites[library.identity]
            # Every call reaches the driver, so the runtime is probed only until that is loaded.
            if "cuStreamSynchronize" in sites and not process.has_driver:
                detach(process, _CUDA)
                process.done |= {(library.identity, kind) for kind in kinds}
                process.has_driver = True
            for name, site in sites.items():
                function = FUNCTIONS[name]
                if function.kind in kinds and not (function.is_runtime and process.has_driver):
                    cost_ns = self._attach_function(process, path, function, site)
                    known_ns = process.cost_ns.get(function.kind, 0)
                    process.cost_ns[function.kind] = max(known_ns, cost_ns)

    def _attach_function(
        self, process: ProbedProcess, path: str, function: Function, site: ProbePoint
    ) -> int:
        """Returns what one call will cost."""
        # For every process alike: a return probe on a shared file can reach a filtered one.
        may_wait = function.kind < GpuFunction.CALLBACK
        awaits_return = may_wait and self._returns_survive_seccomp
        if not self._returns_survive_seccomp:
            process.problem = _UNSAFE
        arguments = (function.count_at, function.datatype_at, function.stream_at)
        flags = (awaits_return, 0, (process.pauses + process.has_driver) % 256)
        cookie = int.from_bytes(struct.pack("<H6B", function.kind, *arguments, *flags), "little")
        for program in (self._return, self._entry) if awaits_return else (self._entry,):
            is_return = program is self._return
            link = program.attach_uprobe(
                process.pid, path, site.offset, cookie, is_return=is_return
            )
            process.links.setdefault(function.kind, []).append(link)
        entry_ns = _SINGLE_STEP_NS if site.is_single_stepped else _TRAP_NS
        return entry_ns + _TRAP_NS if awaits_return else entry_ns


def detach(process: ProbedProcess, kinds: list[GpuFunction]) -> None:
    links = [link for kind in kinds for link in process.links.pop(kind, [])]
    process.done = {(library, kind) for library, kind in process.done if kind not in kinds}
    process.cost_ns = {kind: cost for kind, cost in process.cost_ns.items() if kind not in kinds}
    # Each removal waits for the kernel's readers to pass, and those waits can overlap.
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(Link.close, links))
