"""Facts as sentences. Those of a cause are in its registry entry, and the rest are here."""

from collections.abc import Callable
from datetime import datetime
from signal import Signals
from string import Formatter
from typing import Any

from tailcause.model import units
from tailcause.model.causes import CAUSES
from tailcause.model.hangs import Group
from tailcause.model.signals import Signal
from tailcause.model.sites import FRAME_SEPARATOR
from tailcause.model.states import State
from tailcause.model.tables import HIDDEN_ID, SECOND, Use
from tailcause.model.verdicts import Ending, Fact, Suspect
from tailcause.report import sites, tips, waits

STATE_TEXT = {
    State.RUNNING: "running",
    State.SOFTIRQ_NET: "interrupted by packet processing",
    State.SOFTIRQ_OTHER: "interrupted by other softirqs",
    State.STOLEN: "stolen by the hypervisor",
    State.RUNNABLE: "waiting for a CPU",
    State.THROTTLED: "stopped by the CPU quota",
    State.DISK: "waiting for disk",
    State.MEMORY: "reclaiming memory",
    State.NETWORK: "waiting for the network",
    State.THREAD: "waiting for another thread",
    State.TIMER: "asleep on a timer",
    State.DEVICE: "waiting for a device",
    State.STOPPED: "stopped or frozen",
    State.ASLEEP: "asleep, reason unknown",
    State.GPU: "waiting for the GPU",
    State.GC: "collecting garbage",
    State.IMPORT: "importing modules",
    State.QUEUED: "queued",
    State.UNSEEN: "not recorded",
    State.HELPER: "waiting for another thread's work",
    State.HOST: "on the host, with the GPU idle",
}
_METRICS: dict[tuple[type, object], str] = {
    (type(what), what): text
    for what, text in (
        (Signal.SWITCHES, "context switches"),
        (Signal.RUNQ_DELAY, "run-queue delay"),
        (Signal.CPU_PRESSURE, "CPU pressure"),
        (Signal.THROTTLED, "throttled time"),
        (Signal.STEAL, "steal"),
        (Signal.NET_RX_RATE, "NET_RX softirqs"),
        (Signal.NET_RX_SHARE, "NET_RX time"),
        (Signal.RDMA_WAIT, "RDMA transmit waits"),
        (Signal.RDMA_CONGESTION, "RDMA congestion notices"),
        (Signal.DISK_BYTES, "disk throughput"),
        (Signal.IO_PRESSURE, "I/O pressure"),
        (Signal.MEMORY_PRESSURE, "memory pressure"),
        (Signal.REQUESTS_WAITING, "the number of waiting requests"),
        (Signal.PREEMPTIONS, "preemptions"),
        (Signal.GPU_SM_CLOCK, "the SM clock"),
        (Signal.GPU_TEMPERATURE, "GPU temperature"),
        (Signal.GPU_MEMORY_USED, "GPU memory in use"),
        (Signal.GPU_UTIL, "GPU utilisation"),
        (Signal.PCIE_TX, "PCIe traffic from the GPU"),
        (Signal.PCIE_RX, "PCIe traffic to the GPU"),
        (Use.LINK_QUEUE, "NIC queue length"),
        (Use.DISK_SUBMIT, "block I/O"),
        (Use.DISK_DONE, "the disk queue"),
        *((state, f"the job's time {text}") for state, text in STATE_TEXT.items()),
    )
}
_SIGNALS = {one.value: one.name for one in Signals}
_CORRELATES = (
    "by {sigmas:.0f} sigma, and correlates {strength:.2f} with latency at a lag of {lag_ns:t}"
)
# A phrase is a template, or a function of the fact's values.
PHRASES: dict[str, str | Callable[..., str]] = {
    **{key: text for entry in CAUSES.values() for key, text in entry.phrases.items()},
    "text": "{text}",
    # Evidence for any cause
    "changed": "that setting changed between {after:clock} and {by:clock}",
    "that_file": "that file",
    "that_server": "the server",
    "stack": "Python was in {stack:frames}",
    "slow_core_apart": "not counted: {ns:t} because the CPU itself ran slower",
    "events_lost": "some events were lost during this incident",
    "engine_thread": "assuming that the busiest thread, {thread.comm} (tid {thread.tid}), runs "
    "the engine",
    "hooked_engine": "times are for the engine's thread, {thread.comm} (tid {thread.tid})",
    "fitted_thread": "the spans have no thread id; {thread.comm} (tid {thread.tid}) matches their "
    "timing best",
    "busiest_thread": "no thread matches the spans, so only the busiest was analysed: "
    "{thread.comm} (tid {thread.tid})",
    "pool_threads": "the spans have no thread id; each was matched to the thread that ran at its "
    "start and end",
    "rose_with": "{metric:metric} rose " + _CORRELATES,
    "fell_with": "{metric:metric} fell " + _CORRELATES,
    "nothing_rose": "no recorded metric rose with the latency",
    "failed": "{count:,} of {of:#request} in a row failed",
    "try_errors": "read those requests' errors in the log, and the server's own log for that time",
    "errors": "{count:,} ended in an error, most after about {took_ns:t}",
    "abandoned": "clients gave up on {count:,}",
    "died": "{count:,} were still unanswered when their process ended",
    "unanswered": "{count:,} were still unanswered when last seen",
    "refused": "{count:,} could not connect, because nothing was listening on the port",
    "in_flight_all_along": "{count:,} {name} requests started earlier and stayed in flight",
    "stuck_in_line": "requests were queued for {what}, in {frame}",
    "no_replies": "for {ns:t}, requests arrived and none was answered",
    "blocked_in": "a thread was stuck in {stack}",
    "ended": "{ending}",
    "try_its_errors": "read the errors in the server's log for that time",
    "try_timeouts": "see whether those clients' timeout is too short for these requests",
    "try_stacks": "dump the server's native stacks (gdb -p PID -batch -ex 'thread apply all bt'), "
    "and restart it",
    "try_unblocking": "restart the server, and find why {frame} does not return",
    "try_deadline": "find why {frame} blocked for so long, and give it a timeout",
    "try_giving_back": "make {who} release it sooner, or raise the limit",
    "its_holder": "the code that holds it",
    "try_fewer": "limit concurrent {name} requests, because each ties up a thread in {frame}",
    "try_reopening": "restart the server, and check its log for why it closed the port (such as a "
    "max-requests limit)",
    "try_workers": "start new workers, and find why the ones that exited were not replaced",
    "try_killer": "find who sent the signal: check `dmesg` for OOM kills, and the supervisor's "
    "log for timeouts",
    "try_its_log": "read that process's last output",
    # Evidence against a rank
    "late": "{ns:t} later than its group, on average, in {steps:,} of {of:#step}",
    "late_in": "mostly in {name}",
    "whole_node": "the other ranks on {host} were late too",
    "absent": "this rank never entered the collective that the others are waiting in: {sign}",
    "exited": "it exited",
    "step_unfinished": "it did not finish the previous step",
    "fewer_collectives": "it entered fewer collectives than the other ranks",
    "step_not_begun": "it did not begin the step",
    "not_waiting": "it was busy, asleep or stopped while the other ranks waited",
    "other_code": "it was waiting in different code from the other ranks",
    # Hangs
    "stands": "{group:{at}}",
    "as_rank": "rank {rank} {what}",
    "collective": "{what}{place}, which is collective {number:,} of group {group}",
    "ddp_backward": "the all-reduce of a backward pass",
    "of_elements": "{what} of {count:#element}",
    "at_frame": " at {frame}",
    "never_entered": "never entered {what}",
    "never_finished": "never finished {what}, though other ranks did",
    "never_answered": "never matched the send or receive of rank {rank}",
    "entered_other": "entered {own}; the others entered {theirs}",
    "entered_both": "some entered {one}; others entered {other}",
    "went_on_alone": "entered one more collective than the ranks that have exited",
    "no_dump": "wrote no dump, and the other ranks are waiting for it",
    "wait_alike": "all ranks have entered the same collectives and are waiting in the same place",
    "wait_in_circle": "the ranks are deadlocked, waiting for each other in different collectives",
    "ranks_unseen": "there is no data for {ranks:ranks}",
    "try_its_wait": "{group:advice}",
    "try_same_collectives": "make every rank process the same number of batches and call the same "
    "collectives in the same order",
    "try_unseen_ranks": "see whether {ranks:ranks} started, and check their logs",
    "try_fabric": "check the network between the ranks, and `dmesg` on each node for an Xid error",
    "try_dumps": "set TORCH_NCCL_DUMP_ON_TIMEOUT=1 and TORCH_FR_BUFFER_SIZE=2000, and diagnose the "
    "dumps of the next hang",
    "try_those_ranks": "read the last output of {ranks:ranks}; start the job with `tailcause run` "
    "to get the line of code next time",
    "try_their_gpus": "look for an Xid error in `dmesg` on the nodes of {ranks:ranks}",
    "nothing_pending": "In {count:#dump}, every collective has finished, so no rank is stuck in "
    "one.",
    # Trends
    "time_grew": "from {first_ns:t} to {last_ns:t} over {count:#step}, which cost {ns:t}",
    "in_late_steps": "later steps compared with earlier ones: {what}",
    "size_grew": "the batch size grew too, from {first:,.0f} to {last:,.0f}",
    "try_shuffling": "see whether the inputs are sorted by length; step time grows with input size",
    "try_what_piles_up": "look for something that grows every step, such as a list or a log; "
    "`tailcause run --all-detail` names the line",
    "memory_grew": "{whose} grew from {first:b} to {last:b}, by {each:b} a step",
    "own_memory": "the process's memory",
    "helpers_memory": "the workers' memory",
    "cgroup_memory": "the cgroup's memory",
    "shared_memory": "shared memory",
    "gpu_memory": "GPU tensor memory",
    "limit_ahead": "at this rate it reaches the limit of {limit:b} in {ns:long}",
    "hoard": "`{name}` keeps growing{place}, and has {count:,} items that hold {holds}",
    "try_keeping_less": "keep less in {names:list}: store numbers with .item(), or cap its length",
    "try_detaching": "look for tensors that outlive their step, as in `total += loss` with no "
    ".item() or .detach()",
    # The budget
    "every": tips.every,
    "starting": tips.starting,
    "after_last": "{ns:long} after the last step",
    "others_wait": "while the other ranks wait",
    "starts_once": "no action needed; a training job starts only once",
    "syncs": "because every step first waits for the GPU in {frame:s}",
    "guard_failed": "the torch.compile guard that failed: {guard:s}",
    "less_often": tips.less_often,
    "shorten": "shorten {frame:s}, or move it to the background",
    "more_loader_workers": tips.more_workers,
    "lasting_workers": "give the loader persistent_workers=True, as each epoch waits for "
    "{workers:#new worker}",
    "load_less": tips.load_less,
    "fewer_threads": tips.fewer_threads,
    "steady_guard": tips.steady_guard,
    "no_sleep": "remove the sleep in {frame:s}",
    "no_sync": tips.no_sync,
    "pin": "give the loader pin_memory=True, not False, and copy with non_blocking=True",
    "near_gpu": tips.near_gpu,
    "feed_gpu": tips.feed_gpu,
    # Remarks
    "never_ended": "A span named {name} had not ended after {ns:t}, when it was last seen.",
    "crowded": "{rank:rank}{name} spends {share:.0%} of its time waiting for a CPU: the job's "
    "{threads:#thread} are crowded onto CPU {cpus:list} while {idle_cpus:.1f} CPUs are idle. Give "
    "it more CPUs (--cpus-per-task, --bind-to, taskset).",
    "frequent_stalls": "{count:#step} took over {times} times the median of {usual_ns:t}, which "
    "cost {ns:t}, or {share:.0%} of the run. They come too often to be incidents. To see why, "
    "record the job with `tailcause run`.",
    "baseline_differs": "The baseline was not compared: it was recorded with {theirs} and this "
    "run with {ours}. Record both in the same way.",
    "baseline_lacks": "The baseline has too few spans named {name} to compare.",
    "no_slower": "{name} takes {ns:t}, and {before_ns:t} in the baseline: no slower, allowing for "
    "input size and CPU speed.",
    "relaunched": "There are several recordings of {ranks:ranks}; only the latest were compared.",
    "out_of_step": "The steps of {ranks:ranks} do not line up with those of rank {reference}, so "
    "they were not compared.",
    "clock": "The clock of {host} is {offset_s:+.2f} s off from {reference}, and drifts by "
    "{drift:ppm}. This does not affect step matching, but incident times use each host's own "
    "clock.",
    "too_few_steps": "Ranks were not compared: finding a straggler needs {least} steps from two "
    "or more ranks.",
    "moving": "No single rank is the straggler: {ranks:,} different ranks were last in {steps:,} "
    "steps, which cost {ns:t}. Look for uneven batches, or garbage collection that is not "
    "synchronised.",
    "by_design": "Group {group} works {ns:t} per step, compared with {usual_ns:t} in a typical "
    "group. Groups may differ by design, so no rank is blamed for that.",
    "stage": "In every step, {ranks:ranks} do the same extra work, as a pipeline stage would, so "
    "none is blamed. Set TAILCAUSE_GROUP to compare each stage within itself.",
    "hung_on": "The job hung for {ns:t} at the end: {ranks:ranks} never entered the collective.",
    "hung": "The job hung for {ns:t} at the end: all recorded ranks are waiting in the same "
    "place, so check the network and the unrecorded ranks.",
    # What was not observed
    "blind_spot": "{topic}: {text}",
    "lost_events": "lost events: {count:,} {what}",
    "cpu_speed": "why the CPU ran slower at times, which cost {name} {ns:t} ({share:.0%}); "
    "perhaps a busy hyperthread or a lower clock",
    "sparse": "spans: too few to analyse (under {least}) for {names:some}",
    "steps_unsized": "steps: batch sizes are unknown, so a single long GPU wait is assumed to be "
    "a larger batch; `tailcause run` records token counts for vLLM",
    "captured": "spans: {count:#step} ran under the profiler for --kernels, and are left out",
    "no_kernels": "GPU: the trace has no kernels, so only host time is broken down; profile with "
    "ProfilerActivity.CUDA",
    "few_steps": "spans: {why}",
    "unread": "recording: {why}",
    "ranks_missing": "ranks: no steps were recorded for {ranks:ranks}, so the cause could be there",
    # Why there is no answer
    "damaged": "The recording is too damaged to diagnose ({text}); record again.",
    "no_spans": "There are no spans to diagnose: {step}.",
    "no_step_yet": "tailcause saw no step finish; `tailcause status` shows what the job is doing, "
    "and `tailcause run --step-pattern REGEX` reads steps from its output",
    "try_run": "the job uses {names:list}, but tailcause can see its steps only if it launches "
    "the job; start it with `tailcause run -- COMMAND`",
    "try_run_server": "without eBPF, tailcause cannot see the requests of a server that is "
    "already running; start it with `tailcause run -- COMMAND`, which needs no root",
    "try_traffic": "the job listened on a port, but tailcause saw no request; if it did get "
    "requests, record it as root, so that they can be timed with eBPF",
    "steps_unseen": "steps: only requests on sockets were found, but {step}",
    "try_requests": "no HTTP request was answered on port {ports:some}; record while the server "
    "has traffic",
    "try_pattern": "tailcause recognised no training loop or server in the job; if it prints a "
    "line per step, use `tailcause run --step-pattern REGEX`, or else mark its steps with "
    "tailcause.span()",
    "try_hooks": "tailcause could not load its hooks into the job. For Python 3.8 or later, "
    "append to PYTHONPATH instead of replacing it (PYTHONPATH=$PYTHONPATH:DIR), and leave out -I, "
    "-E and -S. For other programs, use `tailcause run --step-pattern REGEX` with a line printed "
    "at each step",
    "no_period": "the job's CUDA calls have no regular pattern to infer steps from; start it with "
    "`tailcause run -- COMMAND`, or add its log: `tailcause diagnose REC LOG`",
    "try_log": "the job reported no steps or requests; add its log of them: `tailcause diagnose "
    "REC LOG`",
    "too_few": "A diagnosis needs {least} spans (steps or requests) with the same name, but found "
    "{count:#span} in total; record for longer.",
    "too_many_cells": "{ranks:,} ranks by {steps:,} steps is too many; diagnose fewer ranks or "
    "steps at a time.",
}


def _cpu_list(cpus: list[int]) -> str:
    """As taskset takes it: "0-3,8"."""
    firsts, lasts = ([cpu for cpu in sorted(cpus) if cpu + step not in cpus] for step in (-1, 1))
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))


_SPECS: dict[str, Callable[[Any], str]] = {
    "t": units.duration,
    "long": units.long_duration,
    "b": units.size,
    "list": lambda items: ", ".join(map(str, items)),
    "some": lambda texts: units.some(texts, 5),
    "clock": lambda unix_s: datetime.fromtimestamp(unix_s).strftime("%H:%M:%S.%f")[:-4],
    "frames": lambda text: FRAME_SEPARATOR.join(text.split(FRAME_SEPARATOR)[:4]),
    "ranks": units.ranks,
    "cpus": _cpu_list,
    "rank": lambda rank: "" if rank is None else f"Rank {rank}: ",
    "ppm": lambda share: f"{share * 1e6:+.0f} ppm",
    "metric": lambda what: _METRICS[type(what), what],
}


class _Writer(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if isinstance(value, Fact):
            return say(value)
        if isinstance(value, Ending):
            return how_it_ended(value)
        if isinstance(value, Group):
            return (
                waits.advice(value)
                if format_spec == "advice"
                else waits.stands(value, int(format_spec))
            )
        if isinstance(value, Suspect):
            return _who(value)
        if isinstance(value, str) and not format_spec:
            return sites.readable(value)
        if format_spec.startswith("#"):
            return units.counted(int(value), format_spec[1:])
        return _SPECS[format_spec](value) if format_spec in _SPECS else format(value, format_spec)


def say(fact: Fact) -> str:
    phrase = PHRASES[fact.key]
    return phrase(**fact.values) if callable(phrase) else _Writer().format(phrase, **fact.values)


def how_it_ended(ending: Ending) -> str:
    task, one = ending.task, ending.exit
    how = "ended" if one.status is None else f"exited with status {one.status}"
    if one.signal:
        how = f"was killed by {_SIGNALS.get(one.signal, f'signal {one.signal}')}"
    if ending.is_out_of_memory:
        is_own = one.signal == Signals.SIGKILL
        how = "was killed" if is_own else f"{how}, after the kernel killed a process of the job"
        how += " for lack of memory; raise the limit, or use less memory"
    who = f"rank {ending.rank}" if ending.rank is not None and ending.is_main else task.process_comm
    parts = [f"{'the worker ' if ending.is_worker else ''}{who} (pid {task.pid}) {how}"]
    if ending.is_first_rank:
        parts.append("it was the first rank to fail")
    if ending.died_spans:
        parts.append(f"it left {units.counted(ending.died_spans, 'request')} unanswered")
    if ending.replacement:
        parts.append(f"pid {ending.replacement.pid} replaced it")
    if ending.without_ns:
        parts.append(f"no worker answered for {units.duration(ending.without_ns)}")
    elif ending.awaits_ns > SECOND:
        parts.append(f"no worker had answered {units.duration(ending.awaits_ns)} later")
    return "; ".join(parts)


def _who(suspect: Suspect) -> str:
    task = suspect.task
    details = [f"pid {task.pid}" if task.pid < HIDDEN_ID else "outside this PID namespace"]
    details += ["part of the job"] if task.is_target else [task.owner] if task.owner else []
    others = f" and {suspect.processes - 1} more with that name" if suspect.processes > 1 else ""
    return f"{task.process_comm} ({', '.join(details)}){others}"
