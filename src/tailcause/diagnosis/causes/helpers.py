"""The job waited for another thread, and nothing held that one up."""

from tailcause.diagnosis.case import OWN_DOING, Case, growth_by
from tailcause.diagnosis.causes.share import LIKELY, Share, unknown
from tailcause.model.units import duration


def explain(case: Case) -> list[Share]:
    excess_ns = case.helpers_excess_ns
    slow, normal = (found[found["hops"] > 0] for found in case.pieces(*OWN_DOING))
    helper = case.suspect(growth_by("tid", slow, normal))
    waited = f"{duration(excess_ns)} waiting for"
    if helper is None:
        return [unknown(excess_ns, f"{waited} several other threads")]
    if helper.task.pid not in case.telemetry.target_pids:
        return [Share("peer", excess_ns, LIKELY, [f"{waited} {helper}"], helper)]
    thread = f"the job's thread {helper.task.comm} (tid {helper.task.tid})"
    return [Share("application", excess_ns, LIKELY, [f"{waited} {thread}, which had more to do"])]
