"""The job's own code ran or slept for longer."""

from dataclasses import replace

from tailcause.diagnosis.case import Case
from tailcause.diagnosis.causes import gpu, steal
from tailcause.diagnosis.causes.share import LIKELY, MEASURED, PLAUSIBLE, Share, unknown
from tailcause.diagnosis.overlay import cut
from tailcause.model.tables import SECOND, State
from tailcause.model.units import duration

# Neighbours can stretch the same code by this much through the caches, and by more through the
# core itself where its speed was not measured.
_CACHE_STRETCH, _CORE_STRETCH = 0.5, 1.0


def explain(case: Case) -> list[Share]:
    running = (replace(share, is_own_cpu_time=True) for share in _running(case))
    return [_with_stack(case, share) for share in (*running, _sleeping(case))]


def _with_stack(case: Case, share: Share) -> Share:
    is_main = share.cause == "application" and share.excess_ns > case.total_ns / 3
    stack = case.grown_stack(share.excess_ns) if is_main else None
    if stack is None:
        return share
    if "importlib" in stack:  # one long native import, which the import hook cannot time
        return replace(
            share, cause="cold_start", evidence=[*share.evidence, "Python was importing a module"]
        )
    advice = f"look at {stack.partition(' < ')[0]}"
    evidence = [*share.evidence, f"Python was in {stack}"]
    if case.slow_ns > 1.5 * case.slow.length_s * SECOND and len(set(case.spans["tid"])) == 1:
        evidence.append("the requests share one thread, so this held up the whole event loop")
        advice += ", and move it off the event loop"
    return replace(share, evidence=evidence, advice=advice)


def _running(case: Case) -> list[Share]:
    excess_ns = case.excess_ns(State.RUNNING)
    evidence = f"{duration(excess_ns)} more on the CPU"
    if case.scene.gpus and not len(case.pieces(State.GPU)[1]) and excess_ns > case.total_ns / 4:
        # A job that polls its GPU, or whose waits we cannot probe, only seems to be computing.
        evidence += ", perhaps spinning in a GPU wait that was not observed"
        return gpu.outside_causes(case, excess_ns, evidence) or [unknown(excess_ns, evidence)]
    if _is_other_requests(case):
        return [
            Share(
                "application",
                excess_ns,
                PLAUSIBLE,
                [f"{evidence}, for other requests"],
                is_crowding=True,
            )
        ]
    normal = case.pieces(State.RUNNING)[1]
    usual_ns = normal["dur_ns"][normal["hops"] == 0].sum()
    if excess_ns > usual_ns * (_CACHE_STRETCH if case.knows_pace else _CORE_STRETCH):
        strength = MEASURED if excess_ns > usual_ns else LIKELY
        return [Share("application", excess_ns, strength, [f"{evidence}, in the job's own code"])]
    caveat = "a little more work, or the same work slowed by a neighbour's use of the hardware"
    return [Share("application", excess_ns, PLAUSIBLE, [f"{evidence}: {caveat}"])]


def _is_other_requests(case: Case) -> bool:
    """A request that waits on an event loop also sees the loop's work for all the others."""
    if len(case.span_tids) != 1:
        return False
    (tid,) = case.span_tids
    ended = [case.slow.padded(0, 1), case.normal.padded(0, 1)]
    served = [max(window.count(case.all_spans["end_ns"]), 1) for window in ended]
    if served[0] <= case.span_count and not case.spans_overlap:
        return False
    parts = (cut(case.scene.timelines[tid], *window.intervals())[1] for window in ended)
    slow_ns, normal_ns = (rows["dur_ns"][rows["state"] == State.RUNNING].sum() for rows in parts)
    return bool(slow_ns / served[0] < (1 + _CACHE_STRETCH) * normal_ns / served[1])


def _sleeping(case: Case) -> Share:
    excess_ns = case.excess_ns(State.TIMER)
    evidence = [f"{duration(excess_ns)} more in the job's own sleeps and timeouts"]
    return steal.behind(case, excess_ns, "oversleeping") or Share(
        "application", excess_ns, LIKELY, evidence
    )
