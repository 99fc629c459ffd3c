"""Rare, textual facts that give the tables' numbers their meaning."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Task:
    """A thread as it was named at `t_ns`. Ids are as the recorder sees them."""

    t_ns: int
    tid: int
    pid: int
    comm: str
    process_comm: str
    inner_tid: int = 0  # in the thread's own PID namespace
    parent_pid: int = 0
    cgroup: str | None = None
    owner: str | None = None
    is_kernel: bool = False
    is_target: bool = False
    started_ns: int = 0  # of the process
    uid: int | None = None

    @property
    def job(self) -> str:
        """Processes of one name, owner and user are one job, however briefly each lives."""
        where = self.owner or (self.cgroup if self.cgroup != "/" else None)
        job = f"{self.process_comm} in {where}" if where else self.process_comm
        # A process picks its own name, and may pick its cgroup's, but not its user.
        return f"{job} (uid {self.uid})" if self.uid else job


@dataclass(frozen=True)
class Rank:
    """A process's place in a job of `size` ranks. Its children inherit it."""

    pid: int
    rank: int
    size: int
    job: str = ""
    group: str = ""


@dataclass(frozen=True)
class Uses:
    """What a process has of one kind. The signals of a "cgroup", "rdma" or "server" bear on it,
    and a "framework", "interpreter", "port" or our "launcher" says how to find its spans.
    So does what stayed "unhooked" under `run`: a "Python" process, or "all" of them."""

    pid: int
    kind: str
    names: list[str]


SETTINGS = ("loader", "threads", "trainer", "cpus", "recompiled", "gunicorn")


@dataclass(frozen=True)
class Settings:
    """What a process has set, `of` one of SETTINGS. With no `pid`, `of` is a GPU's UUID."""

    t_ns: int
    pid: int
    of: str
    values: dict[str, str]


# The kind of label on a span's name that came from the user's log. Its detail is the known tool.
LOGGED = "logged"
TRACED = "traced"  # and on one that came from a profiler's trace
# On a process: its CUDA calls have no period, or its steps no known size.
APERIODIC, UNSIZED = "aperiodic", "unsized"


@dataclass(frozen=True)
class Label:
    """The name behind a number: of a span, stack, name, object, link, disk, mount or gpu."""

    kind: str
    id: int
    text: str
    detail: str = ""  # a mount's type, a link's speed in Mbit/s, a GPU's model; see also Stack


@dataclass(frozen=True)
class Series:
    id: int
    signal: str
    resource: str = ""


@dataclass(frozen=True)
class Unobserved:
    """Something that a source cannot see. A later note with no text withdraws it."""

    topic: str
    text: str


DAMAGED = "damaged parts of the recording"
DROPPED = "spans, to keep the recording small"


@dataclass(frozen=True)
class Loss:
    """Events dropped between the two times: of one process, or with no `pid` of any."""

    start_ns: int
    end_ns: int
    what: str
    count: int
    pid: int = 0


@dataclass(frozen=True)
class Unprobed:
    """A process's calls of one GpuFunction came too fast, and were not seen between the times."""

    start_ns: int
    end_ns: int
    pid: int
    function: int


@dataclass(frozen=True)
class GpuFault:
    t_ns: int
    gpu: int
    xid: int | None  # None when the GPU was lost


@dataclass(frozen=True)
class Exit:
    """A target has ended. With neither a status nor a signal, how it ended was not seen."""

    t_ns: int
    pid: int
    status: int | None = None
    signal: int | None = None

    @staticmethod
    def of_code(t_ns: int, pid: int, code: int) -> "Exit":
        """`code` is as `subprocess` gives it: negative for a signal."""
        return Exit(t_ns, pid, None, -code) if code < 0 else Exit(t_ns, pid, code)


@dataclass(frozen=True)
class OomKills:
    """Between the times, the kernel killed so many in a target's cgroup for lack of memory."""

    start_ns: int
    end_ns: int
    count: int


@dataclass(frozen=True)
class Position:
    """Where a process was. A recording has one as it begins to lead a job, as it stands still,
    and as that ends. `waits` are as `Wait`, and `entered` as `Entered`."""

    t_ns: int
    pid: int
    role: str  # "rank" or "main" if it leads; else "worker", "child" or "launcher"
    rank: int | None = None
    size: int = 1
    job: str = ""
    name: str = ""  # of its steps
    step: int | None = None  # how many it has finished
    steps_ended: int = 0  # on its GPU too
    phase: str = ""
    age_ns: int | None = None  # of its last progress
    since_ns: int = 0  # of its standstill, or 0
    limit_ns: int = 0  # a standstill this long is a hang
    is_training: bool = False
    waits: list[Any] = field(default_factory=list)
    entered: list[Any] = field(default_factory=list)
    peer: int | None = None  # of the send or receive that it is in


@dataclass(frozen=True)
class Hoard:
    """A Python container that has grown. `frame` is the line that adds to it, if just one does."""

    t_ns: int
    pid: int
    leader_pid: int
    name: str
    length: int
    holds: str
    frame: str


@dataclass(frozen=True)
class Origin:
    host: str
    ledger_source: str  # "ebpf" or "procfs"
    cpus: int
    run: str = ""  # the same in all that one collector wrote
    has_many_jobs: bool = False  # the targets are a host's tenants, and not one job
    has_sites: bool = False
    has_levels: bool = False  # else all time is in detail, unless it is summed


Note = (
    Task | Rank | Uses | Label | Series | Unobserved | Loss | Unprobed | GpuFault | Exit
    | OomKills | Position | Hoard | Origin | Settings
)  # fmt: skip

NOTE_TYPES: dict[str, type[Note]] = {
    "task": Task,
    "rank": Rank,
    "uses": Uses,
    "label": Label,
    "series": Series,
    "unobserved": Unobserved,
    "loss": Loss,
    "unprobed": Unprobed,
    "gpu_fault": GpuFault,
    "exit": Exit,
    "oom_kills": OomKills,
    "position": Position,
    "hoard": Hoard,
    "origin": Origin,
    "settings": Settings,
}
