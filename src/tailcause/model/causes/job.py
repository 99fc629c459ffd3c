"""Causes in the job, its load and those it depends on."""

from tailcause.model.causes.entry import CauseName, Entry
from tailcause.model.coverage import Sensor
from tailcause.model.states import State

ENTRIES: dict[CauseName, Entry] = {
    "peer": Entry(
        title="a late rank or remote service",
        rules=("network", "threads", "polling", "awaits"),
        advice="record the remote service or rank at the same time as this job",
        site_advice=(
            (
                "pipe",
                "see why the other end ({object}) is slow, or use the pipe in a thread",
            ),
            (None, "record the process behind {object} at the same time as this job"),
        ),
        colour="#3a86a8",
        phrases={
            "clear_path": "no queue or loss on the job's path ({links:list}) explains it",
            "late_sender": "the late replies came from {who}",
            "held_up": "that process may itself have been delayed by a busy or slow CPU",
            "process_wait": "{ns:t} waiting for {who}",
            "backlog_full": "the server's accept queue (listen backlog) was full, so the job's "
            "SYN or first packet was dropped, and retransmitted after a timeout",
            "no_reply": "{ns:t} waiting for replies that did not come before the timeout",
            "awaited_reply": "{ns:t} awaiting a reply that had not arrived yet",
            "client_wait": "{ns:t} waiting for clients to send their requests or read the replies",
            "try_buffering": "put a buffering proxy, such as nginx, between the server and slow "
            "clients",
            "spinning": "{ns:t} spinning in a busy-wait loop",
            "retrying": "{ns:t} in a sleep-and-retry loop",
            "busy_partner": "meanwhile {who} had more work than usual",
            "awaited_unseen": "none of the job's own threads was seen to cause the wait",
            "try_backlog": "raise the listen backlog of {what}, or keep connections to it open",
            "try_partner": "see why {who} was late",
            "try_awaited": "find which process the job is waiting for, and record that too",
            "rank_wait": "this rank waited for rank {rank} on {host}",
            "try_slowest_rank": "speed up the rank that waits least; if all ranks wait equally, "
            "check the network and remote services",
            "try_rank": "see why rank {rank} was late",
        },
    ),
    "python_gc": Entry(
        title="Python garbage collection",
        rules=("python_gc",),
        advice="call gc.freeze() after start-up, or raise gc.set_threshold()",
        colour="#6a994e",
        phrases={
            "collecting": "{ns:t} in garbage collection",
            "pauses": "{count:#pause}, the longest {longest_ns:t} in generation {generation}",
            "try_freezing": "call gc.freeze() once start-up is done, so that full collections (up "
            "to {longest_ns:t} here) skip start-up objects",
            "try_threshold": "collect less often, with gc.set_threshold(50_000)",
        },
    ),
    "lock_contention": Entry(
        title="lock or GIL contention",
        rules=("file_locks", "threads"),
        advice="move that thread's work to another process, or out of the lock",
        colour="#c9609a",
        phrases={
            "gil_wait": "{ns:t} waiting for the GIL, held by the job's thread {who.task.comm} "
            "(tid {who.task.tid})",
            "holder_ran": "the lock holder, {thread}, was in {frame}",
            "file_lock_wait": "{ns:t} waiting for a file lock",
            "lock_holder": "the lock was held by {who}",
            "awaited_lock": "{ns:t} awaiting a lock or a pool slot",
            "behind_holder": "{ns:t} waiting for a lock or pool slot held by other code",
            "held_in": "the lock or slot was held by {frame}",
            "try_sooner": "make {frame} release it sooner, or give that code a separate lock or "
            "pool",
            "try_holder": "find what holds the lock or the pool that {frame} awaits",
            "try_other_process": "move the work in {frame} to another process",
            "try_unlocked": "do the work in {frame} outside the lock",
            "try_own_lock": "hold the lock on {what} for less time, or give the job its own copy",
            "lock_wait": "{ns:t} waiting for a lock held by the job's thread {who.task.comm} "
            "(tid {who.task.tid})",
        },
    ),
    "input_pipeline": Entry(
        title="a slow data loader",
        rules=("threads",),
        advice="add loader workers or prefetch, or do less work per item",
        site_advice=((None, "do less work per item in {frame}, or add loader workers"),),
        colour="#8d6e3f",
        phrases={
            "worker_wait": "{ns:t} waiting for the job's worker {who.task.process_comm} (pid "
            "{who.task.pid}), which was not itself blocked",
            "producer_wait": "{ns:t} waiting for the job's thread {who.task.comm} "
            "(tid {who.task.tid}) to fill a queue",
            "loading": "{ns:t} more fetching batches from the loader",
            "starved": "{ns:t} more in the loader, with the GPU idle",
            "loader": "the step waited for {who}, which was not itself blocked",
            "loader_unseen": "what the loader itself waited for was not observed",
            "worker_cpu": "{ns:t} waiting for a CPU that the job's workers were using more than "
            "usual",
        },
    ),
    "cold_start": Entry(
        title="a cold start",
        rules=("cold_start",),
        advice="keep an instance warm, and cache weights and compiled kernels",
        colour="#4ea8de",
        phrases={
            "first_call": "the first call in {task.process_comm} (pid {task.pid})",
            "process_start": "process start: {ns:t}",
            "imports": "imports and library loading: {ns:t}",
            "weights": "reading weights: {ns:t}",
            "cuda_init": "CUDA initialisation: {ns:t}",
            "compiling": "first-use compilation: {ns:t}",
            "first_work": "other work in the first call: {ns:t}",
            "start_unseen": "this covers only the first call, not process start-up",
            "compiler_wait": "first-use compilation: {ns:t} waiting for {who.task.comm}",
            "compiling_again": "{ns:t} compiling",
            "compiled": "the job compiled {what:some}",
            "new_worker": "{ns:t} waiting for {count:#new worker} to start and answer "
            "a first request",
            "try_lasting_workers": "restart workers less often, load the model before they fork "
            "(gunicorn's --preload), or send requests only to workers that are ready",
            "try_max_requests": "set gunicorn's max_requests=0, not {limit}, so that workers are "
            "not restarted",
            "try_max_requests_or_preload": "set gunicorn's max_requests=0, not {limit}; if workers "
            "must be replaced, load the app before they fork (--preload)",
            "try_longer_lives": "restart workers less often: each was replaced after "
            "{count:#request} (gunicorn's max_requests, uvicorn's --limit-max-requests)",
            "try_early_import": "import those modules at start-up",
            "try_warm_up": "warm up every input shape at start-up, and keep the compiler's cache",
        },
    ),
    "queueing": Entry(
        title="queueing behind other requests",
        rules=("queueing",),
        advice="add capacity or shed load",
        colour="#5e60ce",
        phrases={
            "behind": "{ns:t} behind other requests",
            "surge": "{rate:.0f} requests a second arrived (normally {usual_rate:.0f}), and "
            "{in_flight:.1f} were in flight (normally {usual_in_flight:.1f})",
            "queue_share": "queueing was {share:.0%} of the latency; the longest wait was "
            "{longest_ns:t}",
            "waiting": "{level:.0f} requests were waiting on average",
            "preempted": "the KV cache ran out, and {level:.2g} requests a second were preempted",
            "try_kv_cache": "give the KV cache more memory, or admit fewer or shorter sequences",
            "kv_cache": "the KV cache was {level:.0%} full",
            "in_line": "requests waited {by_ns:t} for {what}, in {frame}",
            "line_rate": "that limited throughput to {rate:.3g} requests a second",
            "saturated": "{share:.0%} of {what} was in use; capacity is about {rate:.0f} requests "
            "a second",
            "spent_in": "{share:.0%} of that was spent in {frame}",
            "its_cpus": "the server's {count:#CPU}",
            "its_gil": "the GIL of the server's {count:#worker}",
            "its_main_thread": "the server's main thread",
            "its_workers": "the server's {count:#worker}",
            "its_thread": "the server's thread {thread.comm} (tid {thread.tid})",
            "more_cpus": "add capacity (more CPUs or replicas), or shed load",
            "more_workers": "run {more} workers, not {count}, as there are CPUs to spare",
            "more_processes": "run more workers, as there are CPUs to spare",
            "try_less_work": "do less work per request in {frame}, or {more}",
            "try_limit": "raise that limit, if the backend can take more load: {what}",
            "try_higher_limit": "raise that limit to {more}, if the backend can take more load: "
            "{what}",
            "try_finding_limit": "look for a concurrency limit, such as a pool size; no CPU or "
            "thread was saturated",
            "pile_up": "{ns:t} more in the queue that built up as a result",
            "behind_delay": "{ns:t} queued behind earlier requests delayed by this cause",
        },
    ),
    "larger_input": Entry(
        title="more work than usual",
        rules=("larger_input",),
        advice="limit or split the largest inputs",
        colour="#bc6c25",
        phrases={
            "more_to_do": "{ns:t} processing far more tokens or bytes than usual",
            "big_bytes": "{name} read and wrote {size:b} (normally {usual:b}), in {took_ns:t}",
            "big_size": "{name} had a size of {size:,.0f} (normally {usual:,.0f}), and took "
            "{took_ns:t}",
            "big_count": "that was the worst of {count:,} large inputs",
            "big_means": "responses were unusually long in {count:#interval}; in the worst, "
            "{size:,.0f} tokens on average (normally {usual:,.0f})",
            "tail_sizes": "their inputs were larger: size {size:,.0f} (normally {usual:,.0f})",
            "delayed": "{count:#other request} waited {by_ns:t} because of that work",
            "try_apart": "limit the size of a request, or serve large ones in chunks or on "
            "separate workers",
        },
    ),
    "paused": Entry(
        title="a paused process",
        rules=("pause",),
        advice="find out who pauses the job: a container runtime, a scheduler or a profiler",
        colour="#6d6875",
        states=(State.STOPPED,),
        needs=(Sensor.PROBES,),
        phrases={
            "frozen": "{ns:t} frozen with its cgroup",
            "stopped": "{ns:t} stopped by a signal or a debugger",
            "thawed_by": "the cgroup was unfrozen by {who}",
            "stopped_by": "the job was stopped by {who}",
            "try_pauser": "keep {who} from pausing the job",
        },
    ),
    "application": Entry(
        title="the job's own work",
        rules=("application", "traces", "gpu"),
        advice="check the job's log for what it did at these times, and do that less often",
        site_advice=(
            ("gpu", "see why {object} has more GPU work than usual"),
            ("child", "run {object} less often, or in the background, from {frame}"),
            ("child", "run {object} less often, or in the background"),
            ("disk", "call {call} on {object} less often, or in the background, from {frame}"),
            ("disk", "call {call} on {object} less often, or in the background"),
            ("kernel", "do less in {frame}, which spends its time in the kernel ({call})"),
            ("kernel", "reduce the work that the job causes in the kernel ({call})"),
            ("sleep", "shorten or remove the sleep in {frame}"),
            (None, "do less in {frame}, or run it less often"),
            ("gpu", "see why the step's {phase} phase has more GPU work than usual"),
            (None, "do less in the step's {phase} phase"),
        ),
        colour="#457b9d",
        phrases={
            "own_code": "{ns:t} more on the CPU, in the job's own code",
            "slightly_more": "{ns:t} more on the CPU: slightly more work, or another process "
            "slowed the shared hardware",
            "dearer": "{ns:t} because each request took {each_ns:t} of CPU time (normally "
            "{usual_ns:t})",
            "host_phase": "most of it in the step's {phase} phase",
            "own_sleep": "{ns:t} more in the job's own sleeps and timeouts",
            "awaited_sleep": "{ns:t} more awaiting a sleep, such as a retry or batching delay",
            "other_route": "{name} blocked the thread for {by_ns:t}",
            "newcomers": "{count:,} {name} requests were in flight throughout (normally none)",
            "since_restart": "since the restart, a request takes {share:.0%} longer, not counting "
            "queueing (before: {before_ns:t})",
            "more_cpu": "each request takes {share:.0%} more CPU time (before: {before_ns:t})",
            "try_rollback": "roll the deploy back, or find what it added to each request",
            "own_io": "the job itself read or wrote more than usual: {moved:b}",
            "own_traffic": "the job itself transferred more data than usual: {moved:b}",
            "own_packets": "the extra traffic was the job's own",
            "own_kernels": "not explained by GPU throttling, another GPU user or PCIe",
            "sms_busy": "the GPU's SMs stayed busy, so it was not waiting for another rank",
            "try_kernels": "find which GPU kernel got slower with `tailcause run --kernels`",
            "cache_flushed": "{ns:t} in steps where GPU memory ran out, so PyTorch freed its "
            "cache and reallocated ({count:#time})",
            "try_less_gpu_memory": "use less GPU memory, or set "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
            "kernel_grew": "{ns:t} more in one GPU kernel, while the others took their usual time",
            "thread_wait": "{ns:t} waiting for the job's thread {who.task.comm} (tid "
            "{who.task.tid}), which had more work than usual",
            "child_wait": "{ns:t} waiting for {who}, which the job had just started",
            "children_cpu": "{ns:t} waiting for a CPU held by {count} processes that the job had "
            "just started",
            "in_kernel": "{by_ns:t} of it in the kernel ({work})",
            "busy_thread": "meanwhile the job's thread {thread.comm} (tid {thread.tid}) had more "
            "work than usual",
            "event_loop": "the requests share one thread, so this blocked the whole event loop",
            "try_size": "pass size= to span() if the amount of work varies, so that similar sizes "
            "are compared",
            "try_moving_io": "move that I/O, such as a checkpoint, off the step's thread",
        },
    ),
    "unknown": Entry(
        title="unexplained",
        rules=("application",),
        advice="record the job with `tailcause run`, as root if you can, to see what it waits for",
        colour="#8a8f98",
        phrases={
            "small_parts": "{ns:t} in delays too small to attribute",
            "other_thread": "{ns:t} waiting for another thread, which was slow for an unknown "
            "reason",
            "several_threads": "{ns:t} waiting for several other threads",
            "device_wait": "{ns:t} waiting for a device or a kernel thread",
            "asleep": "{ns:t} asleep for a reason that was not observed",
            "idle_loop": "{ns:t} with the event loop idle; what its requests awaited was not seen",
            "uncovered": "{ns:t} that the recording does not cover",
            "not_kept": "{ns:t} in a period for which the recording kept no wait data",
            "not_written": "{ns:t} in a period that the recorder has not saved yet",
            "try_later": "if recording is still running, diagnose again in 20 s",
            "stacks_not_taken": "too few stacks were sampled to name a line of code",
            "try_all_detail": "record with --all-detail",
            "only_durations": "only the spans' durations are known",
            "too_rare": "with only {count:#span} of that name, the normal duration is unknown",
            "set_against": "so it was compared with a usual {name}",
            "try_longer": "record for longer",
            "tail_unread": "these spans are not part of any incident, so they were not analysed",
            "try_run_again": "record the job with `tailcause run`, or explain the slowest spans "
            "with --slowest N",
            "idle_cpu": "{ns:t} waiting for an idle CPU to wake",
            "slow_core": "{ns:t} because the CPU ran slower (perhaps a busy hyperthread or a "
            "lower clock)",
            "own_processes": "{ns:t} waiting for a CPU held by {who}; without eBPF, tailcause "
            "cannot tell whether the job was waiting for that work",
            "path_not_followed": "packets were not being traced at the time",
            "path_unseen": "the network queues were not observed",
            "packets_unseen": "none of the job's packets were seen",
            "gpu_unseen": "the GPU's clocks and utilisation were not observed",
            "gpu_users_unseen": "{who} started using the GPU, but the driver does not say how much",
            "kernels_grew": "{ns:t} more in GPU kernels: more work, or a slower or shared GPU",
            "more_communication": "{ns:t} more in communication not overlapped with compute: a "
            "late rank, or the network",
            "more_copies": "{ns:t} more in memory copies",
            "host_grew": "{ns:t} more on the host, with the GPU idle",
            "try_beside": "record the job with `tailcause run` to see why",
            "collectives": "this is a multi-GPU job, so it may be a late rank, the network or "
            "slower kernels",
            "try_whole_cores": "give the job whole cores, or a dedicated host",
            "try_ranks": "record the other ranks too",
            "try_recording": "record that rank with `tailcause run` to see why",
        },
    ),
}
