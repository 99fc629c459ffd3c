"""Splits a process's first call, and the start-up before it, into phases."""

import re

import numpy as np

from tailcause.diagnosis import ledger
from tailcause.diagnosis.causes.first_use import COMPILERS
from tailcause.diagnosis.causes.share import LIKELY, MEASURED
from tailcause.diagnosis.detect import MIN_EXCESS_NS
from tailcause.diagnosis.incidents import Extent
from tailcause.diagnosis.scene import Scene
from tailcause.diagnosis.window import Window
from tailcause.model.advice import ADVICE
from tailcause.model.findings import Cause
from tailcause.model.notes import Task
from tailcause.model.tables import MS, SPANS, Activity, Call, GpuFunction, State, Table, table
from tailcause.model.units import duration

START, IMPORTS, WEIGHTS, CUDA, COMPILING, OTHER = _PHASES = (
    "process start",
    "imports and library loading",
    "reading weights",
    "CUDA initialisation",
    "first-use compilation",
    "other work in the first call",
)
# Cached weights and in-process compilers look like any computation, but not on the stack.
_STACKS = {
    WEIGHTS: re.compile(
        r"serialization\.py|safetensors|load_state_dict|_load_from_state|read_array"
    ),
    CUDA: re.compile(r"_lazy_init|cuda_init"),
    COMPILING: re.compile(r"compil|codecache|codegen|autotun"),
}
_MAX_START_NS = 20 * 60 * 10**9
_IDLE = (State.NETWORK, State.TIMER, State.ASLEEP, State.THREAD, State.STOPPED)


def explain(
    scene: Scene, span: Table, tid: int, expected_ns: float, *, is_one_of_many: bool
) -> tuple[Extent, Cause] | None:
    """A lone process's start-up is news only if its first call was slow too."""
    call_ns, end_ns = int(span["start_ns"][0]), int(span["end_ns"][0])
    slow_ns = end_ns - call_ns - expected_ns
    task = scene.telemetry.task(tid, end_ns) if tid else None
    spans = scene.telemetry["spans"]
    # The first evaluation, an hour into training, has no start-up before it.
    follows_start = (
        task is not None
        and call_ns - task.started_ns < _MAX_START_NS
        and call_ns <= spans["start_ns"][spans["pid"] == task.pid].min(initial=call_ns)
    )
    if task is None or not (
        (is_one_of_many and follows_start) or slow_ns > max(expected_ns, MIN_EXCESS_NS)
    ):
        return None
    scene = scene.around(task.started_ns if follows_start else call_ns, end_ns)
    phases = _phases(scene, task, span, OTHER)
    phases[OTHER] = max(phases[OTHER] - expected_ns, 0)
    main = scene.telemetry.task(task.pid, end_ns) or task
    saw_start = follows_start and scene.telemetry["clock"]["t_ns"][0] <= task.started_ns < call_ns
    if saw_start:
        before = table(SPANS, 1, start_ns=task.started_ns, end_ns=call_ns)
        for phase, dur_ns in _phases(scene, main, before, START).items():
            phases[phase] += dur_ns
    total_ns = sum(phases.values())
    if total_ns < max(expected_ns, MIN_EXCESS_NS):
        return None
    evidence = [f"{phase}: {duration(phases[phase])}" for phase in _PHASES if phases[phase] >= MS]
    if not saw_start:
        evidence.append("only the call itself counts, not the start of its process")
    cause = Cause(
        cause="cold_start",
        excess_ms=round(total_ns / MS, 1),
        confidence=MEASURED if phases[OTHER] < total_ns / 2 else LIKELY,
        evidence=(f"the first call in {task.process_comm} (pid {task.pid})", *evidence),
        advice=ADVICE["cold_start"],
    )
    start_ns = task.started_ns if saw_start else call_ns
    return Extent(start_ns, end_ns, 1, total_ns, expected_ns, end_ns - start_ns), cause


def _phases(scene: Scene, task: Task, span: Table, rest: str) -> dict[str, float]:
    pieces = ledger.pieces(scene.timelines, span, np.array([task.tid]), np.ones(1))
    state = pieces["state"]
    tasks = (
        scene.telemetry.task(tid, int(span["end_ns"][0]))
        for tid in np.unique(pieces["tid"]).tolist()
    )
    compilers = [other.tid for other in tasks if other and other.comm in COMPILERS]
    is_unfollowed_child = (state == State.ASLEEP) & (pieces["what"] == Call.CHILD)
    rules = [
        (COMPILING, np.isin(pieces["tid"], compilers) | is_unfollowed_child),
        (IMPORTS, state == State.IMPORT),
        (CUDA, (state == State.GPU) & (pieces["what"] == GpuFunction.INIT)),
        (WEIGHTS, state == State.DISK),
        # Before the first call, a wait is for that call to come.
        ("", np.isin(state, _IDLE) & (rest == START)),
    ]
    phase = np.select([mask for _, mask in rules], [name for name, _ in rules], rest)
    phases = {name: float(pieces["dur_ns"][phase == name].sum()) for name in _PHASES}
    left = pieces[phase == rest]
    samples = scene.timelines.activities(task, Activity.STACK)[0]
    samples = samples[samples["start_ns"] < span["end_ns"][0]]
    texts = [scene.telemetry.label("stack", number) for number in samples["value"].tolist()]
    for name, pattern in _STACKS.items():
        chosen = samples[[bool(pattern.search(text)) and "importlib" not in text for text in texts]]
        if len(chosen):
            moved_ns = min(
                Window(chosen["start_ns"], chosen["end_ns"]).total(left, "dur_ns"), phases[rest]
            )
            phases[name] += moved_ns
            phases[rest] -= moved_ns
    return phases
