"""Causes in the host's CPUs, network, disks and memory."""

from tailcause.model.causes.entry import CauseName, Entry
from tailcause.model.coverage import Sensor
from tailcause.model.states import State

ENTRIES: dict[CauseName, Entry] = {
    "cpu_contention": Entry(
        title="CPU contention",
        rules=("cpu",),
        advice="give the job dedicated cores (taskset, cpuset, or static CPU policy)",
        colour="#d1495b",
        states=(State.RUNNABLE,),
        needs=(Sensor.RUN_QUEUES,),
        is_interference=True,
        phrases={
            "cpu_wait": "{ns:t} waiting for a CPU",
            "openmp_wait": "{ns:t} spinning until another OpenMP thread got a CPU",
            "openmp_unseen": "{ns:t} spinning until the other OpenMP threads finished",
            "try_spare_cpu": "lower OMP_NUM_THREADS to leave a CPU free for other work",
            "cpu_held": "{ns:t} waiting for CPU {cpus:list}, held by {who}",
            "own_thread": "mostly the job's own thread {thread.comm} (tid {thread.tid})",
            "affinity": "the job's CPU affinity allows only {allowed} of the host's {cpus} CPUs",
            "affinity_fell": "the job's CPU affinity had shrunk to {allowed:#CPU} (normally "
            "{usual})",
            "try_affinity": "find what limits the job's affinity to {allowed:#CPU} "
            "(sched_setaffinity, OMP_PROC_BIND, KMP_AFFINITY, a cpuset), and undo it",
            "softirqs": "{ns:t} interrupted by timer, disk or RCU softirqs",
            "try_fewer_threads": "run fewer threads or workers, or give the job more cores",
            "try_moving": "move {who.task.process_comm} off CPU {cpus:cpus} (taskset -acp "
            "{free:cpus} {who.task.pid}), or stop it",
            "try_moving_all": "move {who} off CPU {cpus:cpus} (taskset, or a cpuset), or stop it",
            "try_cpus_for_ranks": "the ranks share CPUs: give the job more CPUs, or pin each rank "
            "to separate ones (--cpus-per-task, --bind-to, taskset)",
            "try_cpus_for_both": "give the job more CPUs; it shares them with {who}",
            "try_stopping": "stop {who}, lower its priority (renice), or run it on another host",
        },
    ),
    "cpu_throttling": Entry(
        title="CPU quota throttling",
        rules=("cpu",),
        advice="raise the CPU limit, or run fewer threads",
        colour="#e07b39",
        states=(State.THROTTLED,),
        needs=(Sensor.QUOTA,),
        phrases={
            "throttled": "{ns:t} stopped by a CPU quota",
            "behind_quota": "{ns:t} in a queue that formed while a CPU quota stopped the job",
            "cpu_stat": "cpu.stat of {cgroup} shows {counted_ns:t} throttled",
            "cpu_limit": "the CPU limit is {cores:.2g} cores",
            "busy_threads": "{threads} of the job's threads were runnable most of the time",
            "try_quota": "raise the CPU limit of {cgroup}, or run fewer threads",
            "try_cores": "raise the CPU limit of {cgroup} from {cores:.2g} to {more:#core}",
            "try_cores_or_threads": "{raising}, or run {fewer:#busy thread}, not {threads}",
        },
    ),
    "cpu_steal": Entry(
        title="CPU steal by the hypervisor",
        rules=("cpu",),
        advice="move to a dedicated or larger instance, or to another host",
        colour="#a4508b",
        states=(State.STOLEN,),
        needs=(Sensor.PROBES,),
        is_interference=True,
        phrases={
            "stolen": "{ns:t} taken by the hypervisor",
            "proc_steal": "/proc/stat shows {counted_ns:t} of extra steal on the job's CPUs",
            "woken_late": "{ns:t} of longer waits while the hypervisor took {stolen_ns:t}",
        },
    ),
    "network_contention": Entry(
        title="network contention",
        rules=("network",),
        advice="limit the other traffic, or use a fair queue such as fq_codel on the link",
        colour="#2a9d8f",
        states=(State.NETWORK, State.SOFTIRQ_NET, State.GPU),  # a collective is a GPU wait
        needs=(Sensor.NETWORK,),
        is_interference=True,
        phrases={
            "network_wait": "{ns:t} waiting for the network",
            "link_queue": "{link} had {queued:b} queued (normally {usual:b})",
            "link_drops": "the link dropped {drops:#packet}",
            "link_sender": "{who} sent {rate:b}/s over the link",
            "link_senders": "remote or unidentified senders sent {rate:b}/s over the link",
            "link_slowed": "no one else was sending, so the link itself slowed",
            "resent": "the job retransmitted {segments:#more TCP segment}",
            "syn_resent": "the job's SYN was dropped, and retransmitted after a timeout",
            "timed_out": "a packet was lost, and the job waited for TCP's retransmission timeout",
            "late_ack": "Nagle's algorithm held back a small write until a delayed ACK arrived",
            "try_syn": "check the listen backlog of {what}, and look for packet drops on the "
            "route to it",
            "try_no_delay": "set TCP_NODELAY at both ends of the connection to {what}, or send "
            "each message in one write",
            "incoming": "{link} received {rate:b}/s of traffic that was not for the job",
            "packet_work": "{ns:t} of the job's CPU time was spent on packet processing",
            "foreign_packets": "other traffic added {rate:,.0f} packets a second",
            "fabric_wait": "{ns:t} of waits that nothing on the host explains",
            "rdma_waits": "{port} counted {rate:,.0f} transmit-wait ticks a second (normally "
            "{usual:,.0f})",
            "rdma_notices": "{port} counted {rate:,.0f} congestion notices a second "
            "(normally {usual:,.0f})",
            "rdma_retries": "{port} counted {rate:,.0f} lost, late or reordered packets a second "
            "(normally {usual:,.0f})",
            "try_other_traffic": "limit what {who} sends over {link}, or give the link a fair "
            "queue such as fq_codel",
            "try_link": "check the link's speed, shaping and pause frames",
            "try_switches": "look for drops on the switches and at the other end",
            "try_link_limit": "compare that rate with the link's limit",
            "try_steering": "steer network interrupts away from the job's cores "
            "(IRQ affinity, RPS)",
            "try_fabric": "look for other traffic or a bad link on this port's path through "
            "the fabric",
        },
    ),
    "io_pressure": Entry(
        title="disk pressure",
        rules=("disk",),
        advice="limit the other I/O (io.max, ionice), or move the job's data to another disk",
        site_advice=(
            (None, "limit the other I/O (io.max, ionice), or move {object} to another disk"),
        ),
        colour="#b08900",
        states=(State.DISK,),
        needs=(Sensor.DISK_WAITS,),
        is_interference=True,
        phrases={
            "disk_wait": "{ns:t} waiting for disk",
            "disk_latency": "requests to {disks:list} took {each_ns:t} (normally {usual_ns:t})",
            "disk_user": "{who} read or wrote {rate:b}/s",
            "disk_work": "{ns:t} of the job's CPU time was spent handling disk requests from {who}",
            "mount_wait": "{ns:t} waiting for {mount.text} ({mount.detail})",
            "mount_server": "the mount is served by {who}",
            "try_other_io": "limit the I/O of {who} (io.max, ionice), or move it to another disk",
            "try_disk": "check the disk's health and its throughput limits "
            "(io.max, the volume's IOPS)",
            "try_mount": "check that mount's server, or copy the data to a local disk",
        },
    ),
    "memory_pressure": Entry(
        title="memory pressure",
        rules=("memory",),
        advice="raise the memory limit, or free memory on the host",
        colour="#7b5ea7",
        states=(State.MEMORY,),
        needs=(Sensor.RECLAIM,),
        is_interference=True,
        phrases={
            "reclaiming": "{ns:t} reclaiming memory or reading evicted pages back",
            "reclaim_threads": "{ns:t} queued behind reclaim threads",
            "paging_disk": "{ns:t} waiting for disk while pages were read back",
            "paging_cpu": "{ns:t} more on the CPU while pages were read back",
            "limit_hits": "{cgroup} hit its memory limit {rate:,.0f} more times a second",
            "refaults": "{cgroup} re-read {rate:b}/s of evicted pages",
            "allocator": "{who} was allocating against the same limit",
            "try_memory": "raise the memory limit of {cgroup}, or use less memory",
            "try_own_limit": "give {who} its own memory limit, or move it out of {cgroup}",
        },
    ),
}
