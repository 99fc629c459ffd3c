"""The phase of a step that the host lost its time in, for where no line is known."""

from tailcause.analysis.compare import gpu_phases
from tailcause.analysis.compare.contrast import Contrast
from tailcause.model import thresholds as T
from tailcause.model.tables import Phase
from tailcause.model.verdicts import Fact


def facts(c: Contrast) -> list[Fact]:
    if not c.slow.is_gpu_timed:
        return []
    slow_ns, usual_ns = (gpu_phases.by_phase(side.rows)[1] for side in c.sides)
    most = int((grown_ns := (slow_ns - usual_ns).clip(0)).argmax())
    is_clear = (
        min(Phase) <= most < Phase.OTHER and grown_ns[most] > T.DOMINANT_SHARE * grown_ns.sum()
    )
    return [Fact("host_phase", phase=Phase(most).name.lower())] if is_clear else []
