"""Looks for a moment at a job that nothing records."""

import os
import time
from contextlib import closing
from dataclasses import replace

from tailcause.collect.collector import host_name
from tailcause.collect.gpu import Nvml
from tailcause.collect.positions.survey import SAMPLE_NS, Survey
from tailcause.collect.positions.threads import Thread
from tailcause.collect.procfs.targets import Targets
from tailcause.collect.sink import Sink
from tailcause.collect.spans.rings import Spans
from tailcause.model.errors import InputError
from tailcause.model.tables import SECOND
from tailcause.pipeline import now
from tailcause.report.whereabouts import Whereabouts
from tailcause.store.status import Status

_LOOK_NS = 1300 * 10**6
_FORBIDDEN = (
    "No permission to read the memory of pid {pid}; run this as its user, or with sudo if "
    "kernel.yama.ptrace_scope is above 0. A job under `tailcause run` needs neither."
)
_BRIEF = (
    "This is a one-second snapshot, so it cannot tell a hang from a long wait; run it again, or "
    "start the job with `tailcause run`."
)


def at(pid: int) -> Whereabouts:
    """At that process and its descendants."""
    targets, sink = Targets([pid]), Sink()
    targets.refresh()
    with closing(Nvml(sink)) as nvml, closing(Spans(sink, targets, 0, 10**7)) as spans:
        survey = Survey(spans.open_memory, nvml, is_one_job=True)
        spans.poll(time.monotonic_ns())
        rings = spans.views()
        views = {one: rings.get(one, []) for one in targets.pids}
        stacks = {one: survey.inspector.stacks(one) for one in views}
        # The pid may be that of `tailcause run`.
        views = {one: own for one, own in views.items() if not any(map(_is_ours, stacks[one]))}
        pythons = {one for one in views if stacks[one]}
        if not pythons:
            raise InputError(_why_unread(pid))
        until_ns = time.monotonic_ns() + _LOOK_NS
        while (now_ns := time.monotonic_ns()) < until_ns:
            list(survey.refresh(now_ns, views, pythons))
            list(survey.follow(now_ns))
            time.sleep(SAMPLE_NS / SECOND)
        positions = list(survey.everyone(now_ns, is_glance=True))
        survey.inspector.keep(set())
        nvml.poll(now_ns)
    node = Status(
        host_name(), time.time_ns() - time.monotonic_ns(), now_ns, positions, sink.is_simulated
    )
    found = now.whereabouts([node])
    return found if found.hangs else replace(found, remarks=[*found.remarks, _BRIEF])


def _is_ours(thread: Thread) -> bool:
    return any("/tailcause/agent/" in file for _, file, _ in thread.places)


def _why_unread(pid: int) -> str:
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except OSError:
        return _FORBIDDEN.format(pid=pid)
    return f"Neither pid {pid} nor its children run CPython 3.8 to 3.14; give the job's pid."
