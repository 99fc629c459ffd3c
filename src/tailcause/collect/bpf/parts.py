"""Which probes make up each measurement, and what a recording lacks without them."""

from dataclasses import dataclass

from tailcause.model.coverage import Topic

SCHEDULER = "scheduler"
GPU_CALLS = "CUDA and NCCL calls"
SOCKETS = Topic.SOCKETS.value
_DISKS, _TRAFFIC, _LOCKS = "block I/O", Topic.NETWORK_TRAFFIC.value, "file locks"

ON_DEMAND = "on_failed_call"
# Each is used where the kernel lacks or refuses the probe before it.
STAND_INS = {"on_read": "on_recvmsg", "on_write": "on_sendmsg", "on_dirty_folio": "on_dirty_page"}
# A kernel that lacks the event of one of these has no such thing to see, or shows it elsewhere.
OPTIONAL = ("on_send", "on_sendpage", "on_mm_vmscan_memcg_reclaim", "on_mm_compaction")


@dataclass(frozen=True)
class Part:
    """Probes that run together or not at all, as some of them alone would measure wrongly."""

    topic: str
    measures: str
    programs: tuple[str, ...]  # exits come before entries, so that no flag is left set
    needs: "Part | None" = None


def _reclaim(measures: str, event: str) -> Part:
    return Part(Topic.RECLAIM.value, measures, (f"on_{event}_end", f"on_{event}_begin"), WAITS)


PROCESSES = Part(SCHEDULER, "short-lived processes", ("on_exit", "on_exec", "on_fork"))
# Without the interrupts' probes, whoever was interrupted would be blamed for each wake-up.
WAITS = Part(
    SCHEDULER,
    "exact waits, and who caused them",
    (
        *("on_softirq_exit", "on_softirq_entry", "on_irq_exit", "on_irq_entry"),
        *("on_timer_exit", "on_timer_entry", "on_migrate", "on_wakeup", "on_waking", "on_switch"),
    ),
    PROCESSES,
)
POLLS = Part("what a job polls", "the files and servers that a job retries", (ON_DEMAND,), WAITS)
GPU = Part(GPU_CALLS, "CUDA waits and NCCL collectives", ("on_gpu_entry", "on_gpu_return"))
REQUESTS = Part(
    SOCKETS,
    "requests on a server's sockets",
    ("on_tcp_state", "on_sendpage", "on_write", "on_read", "on_segment"),
    PROCESSES,
)
REFUSALS = Part("refused connections", "connections to a closed port", ("on_dropped",), REQUESTS)
PARTS = (
    PROCESSES,
    WAITS,
    Part(_DISKS, "who uses each disk", ("on_bio",), WAITS),
    Part(_DISKS, "disk latency", ("on_request_done",), WAITS),
    Part("buffered writers", "who wrote what the kernel flushes", ("on_dirty_folio",), WAITS),
    Part(_TRAFFIC, "who owns a bulk transfer", ("on_send",), PROCESSES),
    Part(_TRAFFIC, "packets sent", ("on_transmit",), WAITS),
    Part(_TRAFFIC, "packets received", ("on_receive",), WAITS),
    Part(_TRAFFIC, "TCP retransmits", ("on_retransmit",), WAITS),
    Part(Topic.NETWORK_QUEUES.value, "each link's backlog and drops", ("on_enqueue",), WAITS),
    _reclaim("reclaim when the host is short of memory", "mm_vmscan_direct_reclaim"),
    _reclaim("reclaim at a cgroup's limit", "mm_vmscan_memcg_reclaim"),
    _reclaim("memory compaction", "mm_compaction"),
    Part(_LOCKS, "who holds a flock lock", ("on_flock",), WAITS),
    Part(_LOCKS, "who holds an fcntl lock", ("on_posix_lock",), WAITS),
    Part("who stops a job", "who sent a stop signal", ("on_signal",), WAITS),
    POLLS,
    GPU,
    REQUESTS,
    REFUSALS,
)
