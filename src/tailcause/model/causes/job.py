"""Causes in the job, its load and those it depends on."""

from tailcause.model.causes.entry import CauseName, Entry
from tailcause.model.coverage import Sensor
from tailcause.model.states import State

ENTRIES: dict[CauseName, Entry] = {
    "peer": Entry(
        title="a late rank or remote service",
        rules=("network", "threads", "polling", "awaits"),
        advice="record the other side at the same time",
        site_advice=(
            (
                "pipe",
                "see why the other end ({object}) is slow, or use the pipe in a thread",
            ),
            (None, "record the other side of {object} at the same time"),
        ),
        colour="#3a86a8",
        phrases={
            "clear_path": "no queue or loss on the job's path ({links:list}) explains it",
            "late_sender": "the late replies came from {who}",
            "held_up": "it may itself have been held up, by a busy or slower CPU",
            "process_wait": "{ns:t} waiting for {who}",
            "backlog_full": "the server's accept queue (listen backlog) was full, so the job's "
            "SYN or first packet was dropped, and sent again after a timeout",
            "no_reply": "{ns:t} waiting for replies that did not come before the timeout",
            "awaited_reply": "{ns:t} awaiting a reply that had not come",
            "client_wait": "{ns:t} waiting for clients to send their requests or read the replies",
            "try_buffering": "put a proxy that buffers, such as nginx, between it and slow clients",
            "spinning": "{ns:t} spinning in a loop that only waits",
            "retrying": "{ns:t} in a loop that sleeps and tries again",
            "busy_partner": "meanwhile {who} had more to do",
            "awaited_unseen": "no thread of the job was seen to be the late one",
            "try_backlog": "raise the listen backlog of {what}, or keep connections to it open",
            "try_partner": "see why {who} was late",
            "try_awaited": "find what should end that wait, and record it too",
            "rank_wait": "it waited for rank {rank} on {host}",
            "try_slowest_rank": "speed up the rank that waits least; if all wait alike, it is the "
            "network or a service",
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
            "to {longest_ns:t} here) skip what was loaded by then",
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
            "holder_ran": "the holder, {thread}, was in {frame}",
            "file_lock_wait": "{ns:t} waiting for a file's lock",
            "lock_holder": "it was held by {who}",
            "awaited_lock": "{ns:t} awaiting a lock or a pool's slot",
            "behind_holder": "{ns:t} waiting for what other code held",
            "held_in": "it was held by {frame}",
            "try_sooner": "have {frame} let go of it sooner, or give that code its own",
            "try_holder": "find what holds the lock or the pool that {frame} awaits",
            "try_other_process": "move the work in {frame} to another process",
            "try_unlocked": "do the work in {frame} outside the lock",
            "try_own_lock": "hold the lock on {what} for less long, or give the job its own copy",
            "lock_wait": "{ns:t} waiting for a lock held by the job's thread {who.task.comm} "
            "(tid {who.task.tid})",
        },
    ),
    "input_pipeline": Entry(
        title="a late data loader",
        rules=("threads",),
        advice="add loader workers or prefetch, or do less work for each item",
        site_advice=((None, "do less for each item in {frame}, or add loader workers"),),
        colour="#8d6e3f",
        phrases={
            "worker_wait": "{ns:t} waiting for the job's worker {who.task.process_comm} "
            "(pid {who.task.pid}), which nothing held up",
            "producer_wait": "{ns:t} waiting for the job's thread {who.task.comm} "
            "(tid {who.task.tid}) to fill a queue",
            "loading": "{ns:t} more in fetching batches from the loader",
            "starved": "{ns:t} more in the loader, with no GPU at work",
            "loader": "the step waited for {who}, which nothing held up",
            "loader_unseen": "what the loader itself waited for was not observed",
            "worker_cpu": "{ns:t} waiting for a CPU that the job's workers needed for longer",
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
            "start_unseen": "only the call itself counts, not the start of its process",
            "compiler_wait": "first-use compilation: {ns:t} waiting for {who.task.comm}",
            "compiling_again": "{ns:t} compiling",
            "compiled": "it compiled {what:some}",
            "new_worker": "{ns:t} waiting for {count:#new worker} to start and answer "
            "a first request",
            "try_lasting_workers": "restart workers less often, load the model before they fork "
            "(gunicorn's --preload), or send requests only to those that are ready",
            "try_max_requests": "set gunicorn's max_requests=0, not {limit}, so that workers last",
            "try_max_requests_or_preload": "set gunicorn's max_requests=0, not {limit}; if workers "
            "must be replaced, load the app before they fork (--preload)",
            "try_longer_lives": "let workers last: each was replaced after {count:#request} "
            "(gunicorn's max_requests, uvicorn's --limit-max-requests)",
            "try_early_import": "import that at start-up",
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
            "surge": "{rate:.0f} requests a second came (normally {usual_rate:.0f}), and "
            "{in_flight:.1f} were in flight (normally {usual_in_flight:.1f})",
            "queue_share": "the queue was {share:.0%} of the latency, and the longest wait "
            "{longest_ns:t}",
            "waiting": "{level:.0f} requests were waiting on average",
            "preempted": "the KV cache ran out, and {level:.2g} requests a second were preempted",
            "try_kv_cache": "give the KV cache more memory, or admit fewer or shorter sequences",
            "kv_cache": "the KV cache was {level:.0%} full",
            "in_line": "requests waited {by_ns:t} for {what}, in {frame}",
            "line_rate": "that let {rate:.3g} requests a second through",
            "saturated": "{share:.0%} of {what} was in use; it is full at about {rate:.0f} "
            "requests a second",
            "spent_in": "{share:.0%} of that went to {frame}",
            "its_cpus": "its {count:#CPU}",
            "its_gil": "the GIL of its {count:#worker}",
            "its_main_thread": "its main thread",
            "its_workers": "its {count:#worker}",
            "its_thread": "its thread {thread.comm} (tid {thread.tid})",
            "more_cpus": "add capacity (more CPUs or replicas), or shed load",
            "more_workers": "run {more} workers, not {count}, as there are CPUs to spare",
            "more_processes": "run more workers, as there are CPUs to spare",
            "try_less_work": "do less for each request in {frame}, or else {more}",
            "try_limit": "raise that limit, if what it protects can take more: {what}",
            "try_higher_limit": "raise that limit to {more}, if what it protects can take more: "
            "{what}",
            "try_finding_limit": "look for a limit on requests at once, such as a pool's; neither "
            "its CPUs nor a thread of its was full",
            "pile_up": "{ns:t} more in the queue that formed behind it",
            "behind_delay": "{ns:t} in a queue that formed while this held up earlier requests",
        },
    ),
    "larger_input": Entry(
        title="more work than usual",
        rules=("larger_input",),
        advice="limit or split the largest inputs",
        colour="#bc6c25",
        phrases={
            "more_to_do": "{ns:t} for far more tokens or bytes than usual, which take that long",
            "big_bytes": "{name} read and wrote {size:b} (normally {usual:b}), in {took_ns:t}",
            "big_size": "{name} had a size of {size:,.0f} (normally {usual:,.0f}), and took "
            "{took_ns:t}",
            "big_count": "it was the costliest of {count:,} such",
            "big_means": "in {count:#interval} the answers were that long; in the costliest, "
            "{size:,.0f} tokens on average (normally {usual:,.0f})",
            "tail_sizes": "their size was {size:,.0f} (normally {usual:,.0f}), which takes longer",
            "delayed": "{count:#other request} waited {by_ns:t} behind or beside that work",
            "try_apart": "limit the size of a request, or serve large ones in chunks or apart "
            "from the others",
        },
    ),
    "paused": Entry(
        title="a freeze or a stop",
        rules=("pause",),
        advice="find out who pauses the job: a container runtime, a scheduler or a profiler",
        colour="#6d6875",
        states=(State.STOPPED,),
        needs=(Sensor.PROBES,),
        phrases={
            "frozen": "{ns:t} frozen with its cgroup",
            "stopped": "{ns:t} stopped by a signal or a debugger",
            "thawed_by": "the freeze was lifted by {who}",
            "stopped_by": "it was stopped by {who}",
            "try_pauser": "keep {who} from pausing the job",
        },
    ),
    "application": Entry(
        title="the job's own work",
        rules=("application", "traces", "gpu"),
        advice="find what the job did only at these times, as in its log, and do that less often",
        site_advice=(
            ("gpu", "see why {object} has more to do on the GPU"),
            ("child", "run {object} less often, or in the background, from {frame}"),
            ("child", "run {object} less often, or in the background"),
            ("disk", "call {call} on {object} less often, or in the background, from {frame}"),
            ("disk", "call {call} on {object} less often, or in the background"),
            ("kernel", "do less in {frame}, whose time goes to the kernel ({call})"),
            ("kernel", "give the kernel less of that work ({call})"),
            ("sleep", "shorten or remove the sleep in {frame}"),
            (None, "do less in {frame}, or run it less often"),
            ("gpu", "see why the step's {phase} phase has more to do on the GPU"),
            (None, "do less in the step's {phase} phase"),
        ),
        colour="#457b9d",
        phrases={
            "own_code": "{ns:t} more on the CPU, in the job's own code",
            "slightly_more": "{ns:t} more on the CPU: a little more work, or the same work slowed "
            "by a neighbour's use of the hardware",
            "dearer": "{ns:t} because each request took {each_ns:t} of the job's CPU (normally "
            "{usual_ns:t})",
            "host_phase": "most of it in the step's {phase} phase",
            "own_sleep": "{ns:t} more in the job's own sleeps and timeouts",
            "awaited_sleep": "{ns:t} more awaiting a sleep, as in a retry's or a batcher's delay",
            "other_route": "{name} kept the thread to itself for {by_ns:t}",
            "newcomers": "{count:,} of {name} were in flight all the while, and normally none",
            "since_restart": "since the restart, a request takes {share:.0%} longer, apart from "
            "queueing (before: {before_ns:t})",
            "more_cpu": "it takes {share:.0%} more CPU time (before: {before_ns:t})",
            "try_rollback": "roll the deploy back, or find what it added to each request",
            "own_io": "the job itself read or wrote more than usual: {moved:b}",
            "own_traffic": "the job itself moved more than usual: {moved:b}",
            "own_packets": "it was the job's own traffic that grew",
            "own_kernels": "no throttling, other user or PCIe trouble explains it",
            "sms_busy": "its SMs stayed busy, so it was not waiting for another rank",
            "try_kernels": "find the kernel that grew, with `tailcause run --kernels`",
            "cache_flushed": "{ns:t} in steps in which GPU memory ran out, so that PyTorch freed "
            "its cache and allocated anew ({count:#time})",
            "try_less_gpu_memory": "use less GPU memory, or set "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
            "kernel_grew": "{ns:t} more in one kernel, while the others took their usual time",
            "thread_wait": "{ns:t} waiting for the job's thread {who.task.comm} "
            "(tid {who.task.tid}), which had more to do",
            "child_wait": "{ns:t} waiting for {who}, which it had just started",
            "children_cpu": "{ns:t} waiting for a CPU held by {count} processes that it had just "
            "started",
            "in_kernel": "{by_ns:t} of it in the kernel ({work})",
            "busy_thread": "meanwhile its thread {thread.comm} (tid {thread.tid}) had more to do",
            "event_loop": "the requests share one thread, so this held up the whole event loop",
            "try_size": "pass size= to span() if its work varies, so that like is compared with "
            "like",
            "try_moving_io": "move that I/O, such as a checkpoint, off the step's thread",
        },
    ),
    "unknown": Entry(
        title="unexplained",
        rules=("application",),
        advice="record the job with `tailcause run`, as root if you can, to see what it waits for",
        colour="#8a8f98",
        phrases={
            "small_parts": "{ns:t} in parts too small to tell",
            "other_thread": "{ns:t} waiting for another thread, whose own time does not say why",
            "several_threads": "{ns:t} waiting for several other threads",
            "device_wait": "{ns:t} waiting for a device or a kernel thread",
            "asleep": "{ns:t} asleep for a reason that was not observed",
            "idle_loop": "{ns:t} with the event loop idle; what its requests awaited was not seen",
            "uncovered": "{ns:t} that the recording does not cover",
            "not_kept": "{ns:t} at a time for which the recording did not keep the waits",
            "not_written": "{ns:t} at a time that the recorder had not yet stored",
            "try_later": "if it is still recording, diagnose again in 20 s",
            "stacks_not_taken": "stacks were taken for too little of that time to name a line",
            "try_all_detail": "record with --all-detail",
            "only_durations": "only the spans' durations are known",
            "too_rare": "with only {count:#span} of that name, there is no baseline",
            "set_against": "so it was compared with a usual {name}",
            "try_longer": "record for longer",
            "tail_unread": "these spans are in no incident, and were not examined",
            "try_run_again": "record the job with `tailcause run`, or explain one with --slowest",
            "idle_cpu": "{ns:t} waiting for an idle CPU to wake",
            "slow_core": "{ns:t} while the core ran the same work more slowly, as with a busy "
            "hyperthread or a lower clock",
            "own_processes": "{ns:t} waiting for a CPU held by {who}; without eBPF it cannot be "
            "seen whether the job was waiting for that work",
            "path_not_followed": "packets were not being followed at the time",
            "path_unseen": "its queues were not observed",
            "packets_unseen": "none of the job's packets were seen",
            "gpu_unseen": "its clocks and use were not observed",
            "gpu_users_unseen": "{who} came onto it, but its use is not reported",
            "kernels_grew": "{ns:t} more in kernels: more work, or a slower or shared GPU",
            "more_communication": "{ns:t} more in communication that nothing overlapped: a late "
            "rank, or the fabric",
            "more_copies": "{ns:t} more in copies",
            "host_grew": "{ns:t} more on the host, with no GPU at work",
            "try_beside": "record the job with `tailcause run` to see why",
            "collectives": "it works with other GPUs: a late rank, the fabric or longer kernels",
            "try_whole_cores": "give the job whole cores, or a dedicated host",
            "try_ranks": "record the other ranks too",
            "try_recording": "record that rank with `tailcause run` to see why",
        },
    ),
}
