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
    State.ASLEEP: "asleep, reason not seen",
    State.GPU: "waiting for the GPU",
    State.GC: "collecting garbage",
    State.IMPORT: "importing modules",
    State.QUEUED: "queued",
    State.UNSEEN: "not recorded",
    State.HELPER: "waiting for another thread's work",
    State.HOST: "on the host, with no GPU at work",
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
    "changed": "that was set between {after:clock} and {by:clock}",
    "that_file": "that file",
    "that_server": "the server",
    "stack": "Python was in {stack:frames}",
    "slow_core_apart": "not counted: {ns:t} because the core ran the same work more slowly",
    "events_lost": "some events were lost during this incident",
    "engine_thread": "the engine's thread is taken to be {thread.comm} (tid {thread.tid}), the "
    "busiest",
    "hooked_engine": "the time is that of the engine's thread, {thread.comm} (tid {thread.tid})",
    "fitted_thread": "the spans name no thread; {thread.comm} (tid {thread.tid}) fits their ends "
    "best",
    "busiest_thread": "no thread fits the spans, so only what befell the job's busiest counts, "
    "{thread.comm} (tid {thread.tid})",
    "pool_threads": "the spans name no thread; each has the one that ran at both its ends",
    "rose_with": "{metric:metric} rose " + _CORRELATES,
    "fell_with": "{metric:metric} fell " + _CORRELATES,
    "nothing_rose": "no recorded metric rose with the latency",
    "failed": "{count:,} of {of:#request} in a row failed",
    "try_errors": "read those requests' errors in the log, and the server's own log for that time",
    "errors": "{count:,} ended in an error, most after about {took_ns:t}",
    "abandoned": "clients gave up on {count:,}",
    "died": "{count:,} were still unanswered when their process ended",
    "unanswered": "{count:,} had no reply when last seen",
    "refused": "{count:,} could not connect, as nothing listened on the port any more",
    "in_flight_all_along": "{count:,} of {name} began before that, and stayed in flight",
    "stuck_in_line": "requests were in line for {what}, in {frame}",
    "no_replies": "for {ns:t}, requests came and none was answered",
    "blocked_in": "a thread stood in {stack}",
    "ended": "{ending}",
    "try_its_errors": "read the server's own log for that time, which has the errors",
    "try_timeouts": "see whether those clients' timeout is too short for these requests",
    "try_stacks": "take the server's native stacks (gdb -p PID -batch -ex 'thread apply all bt'), "
    "and restart it",
    "try_unblocking": "restart the server, and find why {frame} does not return",
    "try_deadline": "find why {frame} blocked for so long, and give it a deadline",
    "try_giving_back": "have {who} give it back sooner, or raise its limit",
    "its_holder": "the code that holds it",
    "try_fewer": "limit how many of {name} run at once, as each keeps a thread in {frame}",
    "try_reopening": "restart the server, and see in its log why it closed its port, as at a limit "
    "on its requests",
    "try_workers": "start new workers, and find why nothing replaced those that ended",
    "try_killer": "see who sent it: `dmesg` shows kills for lack of memory, and a supervisor's "
    "log its timeouts",
    "try_its_log": "read that process's last output",
    # Evidence against a rank
    "late": "{ns:t} later than its group, on average, in {steps:,} of {of:#step}",
    "late_in": "most of all in {name}",
    "whole_node": "so were the other ranks on {host}",
    "absent": "it never entered the collective that the others wait in: {sign}",
    "exited": "it exited",
    "step_unfinished": "it did not finish the step before",
    "fewer_collectives": "it entered fewer collectives than they did",
    "step_not_begun": "it did not begin the step",
    "not_waiting": "it was busy, asleep or stopped while they waited",
    "other_code": "it waited in other code than they did",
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
    "no_dump": "wrote no dump, and the others wait for it",
    "wait_alike": "all ranks have entered the same collectives, and wait alike",
    "wait_in_circle": "the ranks wait for each other, in different collectives",
    "ranks_unseen": "nothing is known of {ranks:ranks}",
    "try_its_wait": "{group:advice}",
    "try_same_collectives": "have every rank take as many batches, and call the same collectives "
    "in the same order",
    "try_unseen_ranks": "see whether {ranks:ranks} started, and where they are",
    "try_fabric": "check the network between the ranks, and `dmesg` on each node for an Xid error",
    "try_dumps": "set TORCH_NCCL_DUMP_ON_TIMEOUT=1 and TORCH_FR_BUFFER_SIZE=2000, and diagnose the "
    "dumps of the next hang",
    "try_those_ranks": "read the last output of {ranks:ranks}; under `tailcause run`, the next "
    "hang has the line",
    "try_their_gpus": "look for an Xid error in `dmesg` on the nodes of {ranks:ranks}",
    "nothing_pending": "In {count:#dump}, every collective has finished, so no rank waits in one.",
    # Trends
    "time_grew": "from {first_ns:t} to {last_ns:t} over {count:#step}, which cost {ns:t}",
    "in_late_steps": "the late steps, against the early ones: {what}",
    "size_grew": "the size of a batch grew too, from {first:,.0f} to {last:,.0f}",
    "try_shuffling": "see whether the inputs are sorted by length; the time follows their size",
    "try_what_piles_up": "look for what each step adds to, such as a list or a log; under "
    "`tailcause run --all-detail`, the line that grows is named",
    "memory_grew": "{whose} grew from {first:b} to {last:b}, by {each:b} a step",
    "own_memory": "the process's memory",
    "helpers_memory": "the memory of its workers",
    "cgroup_memory": "the memory of its cgroup",
    "shared_memory": "its shared memory",
    "gpu_memory": "the memory of its tensors on the GPU",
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
    "starts_once": "nothing, as a training job starts only once",
    "syncs": "as every step first waits for the GPU in {frame:s}",
    "guard_failed": "the guard that failed: {guard:s}",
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
    "{threads:#thread} are crowded onto CPU {cpus:list} while {idle_cpus:.1f} CPUs idle. Allow it "
    "more (--cpus-per-task, --bind-to, taskset).",
    "baseline_differs": "The baseline was not compared: its ledger is from {theirs} and this "
    "run's from {ours}. Record both in the same way.",
    "baseline_lacks": "The baseline has too few spans named {name} to compare.",
    "no_slower": "{name} takes {ns:t}, and {before_ns:t} in the baseline: no slower, for its size "
    "and the CPU's speed.",
    "relaunched": "Of several recordings of {ranks:ranks}, only the latest were compared.",
    "out_of_step": "The steps of {ranks:ranks} do not end with those of rank {reference}, so they "
    "were not compared.",
    "clock": "The clock of {host} is {offset_s:+.2f} s from that of {reference}, and drifts by "
    "{drift:ppm}. Steps were matched without it, but each incident's times are its own host's.",
    "too_few_steps": "No rank is named: that needs {least} steps of two or more ranks.",
    "moving": "A delay moves among the ranks, so none is blamed for it: {ranks:,} of them were "
    "the last in {steps:,} steps, at a cost of {ns:t}. Look for uneven batches, or garbage "
    "collection that is not synchronised.",
    "by_design": "Group {group} works {ns:t} a step, against {usual_ns:t} in the usual group. "
    "Groups may differ by design, so no rank is blamed for that.",
    "stage": "In every step, {ranks:ranks} do the same extra work, as a pipeline stage would, so "
    "none is blamed. Set TAILCAUSE_GROUP to compare each stage within itself.",
    "hung_on": "The job hung for {ns:t} at its end: {ranks:ranks} never entered the collective.",
    "hung": "The job hung for {ns:t} at its end: every recorded rank waits alike, so check the "
    "fabric and the unrecorded ranks.",
    # What was not observed
    "blind_spot": "{topic}: {text}",
    "lost_events": "lost events: {count:,} {what}",
    "cpu_speed": "CPU speed: {name} lost {ns:t} ({share:.0%}) while the core ran the same work "
    "more slowly, as with a busy hyperthread or a lower clock",
    "sparse": "spans: fewer than {least}, too few for a baseline, of {names:some}",
    "steps_unsized": "steps: their work varies and its size was not seen, so one long wait for the "
    "GPU is taken for a larger batch; under `tailcause run`, vLLM's steps have token counts",
    "captured": "spans: {count:#step} ran under the profiler for --kernels, and are left out",
    "no_kernels": "GPU: the trace has no kernels, so only the host's time is split; profile with "
    "ProfilerActivity.CUDA",
    "few_steps": "spans: {why}",
    "unread": "recording: {why}",
    "ranks_missing": "ranks: no steps were recorded of {ranks:ranks}, where the cause may lie",
    # Why there is no answer
    "damaged": "Too little is left of the recording, as {text}; record again.",
    "no_spans": "There are no spans to diagnose: {step}.",
    "no_step_yet": "the job finished no step that the hooks know; `tailcause status` shows where "
    "it is, and `run --step-pattern REGEX` takes steps from its output",
    "try_run": "the job uses {names:list}, whose steps are found only from its start; start it "
    "with `tailcause run -- COMMAND`",
    "try_run_server": "without eBPF, a running server's requests are not seen; start it with "
    "`tailcause run -- COMMAND`, which needs no root",
    "try_traffic": "the job listened, but the hooks saw no request; if it had some, they do not "
    "know this server, so run it with eBPF, as root",
    "steps_unseen": "steps: only requests on sockets were found, but {step}",
    "try_requests": "no HTTP request was answered on port {ports:some}; record while it is in use",
    "try_pattern": "the job ran no loop or server that the hooks know; if it prints a line for "
    "each step, give `run --step-pattern REGEX`, and if not, mark its steps with tailcause.span()",
    "try_hooks": "the hooks never got into the job's program; if it is Python 3.8 or later, append "
    "to PYTHONPATH where the job sets it (PYTHONPATH=$PYTHONPATH:DIR) and leave out -I, -E and -S, "
    "and if not, give `run --step-pattern REGEX` for a line that it prints at each step",
    "no_period": "the job's CUDA calls repeat with no period, so they give no steps; start it with "
    "`tailcause run -- COMMAND`, or give its log with --latency",
    "try_log": "the job marked none; give its log of steps or requests with --latency",
    "too_few": "A baseline needs {least} spans of one name and there are {count:#span} in all; "
    "record for longer.",
    "too_many_cells": "{ranks:,} ranks by {steps:,} steps is too many; give a part.",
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
        how += " for lack of memory; raise the limit, or hold less"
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
    others = f" and {suspect.processes - 1} more of that name" if suspect.processes > 1 else ""
    return f"{task.process_comm} ({', '.join(details)}){others}"
