"""The phases that a process's start-up and its first call were spent in."""

import re

import numpy as np

from tailcause.analysis.compare.span_set import SpanSet
from tailcause.analysis.window import Window
from tailcause.model.rows import is_in
from tailcause.model.sites import STACK, Stack
from tailcause.model.states import State
from tailcause.model.tables import Activity, Call, GpuFunction, Mask, Table

COMPILERS = frozenset(
    ("cc", "gcc", "g++", "c++", "cc1", "cc1plus", "as", "ld", "collect2", "clang", "clang++",
     "ninja", "nvcc", "cicc", "ptxas", "hipcc")
)  # fmt: skip
_PHASES = ("process_start", "imports", "weights", "cuda_init", "compiling", "first_work")
# Cached weights and in-process compilers look like any computation, but not on the stack.
_FRAMES = {
    "weights": r"serialization\.py|safetensors|load_state_dict|_load_from_state|read_array",
    "cuda_init": r"_lazy_init|cuda_init",
    "compiling": r"compil|codecache|codegen|autotun",
}
_IDLE = (State.NETWORK, State.TIMER, State.ASLEEP, State.THREAD, State.STOPPED)


def is_start_up(spans: Table) -> Mask:
    """A start-up is given as a span that ends as its first call begins."""
    is_before = (spans["end_ns"][:-1] == spans["start_ns"][1:]) & (spans["is_first"][1:] > 0)
    return np.asarray(np.r_[is_before, False][: len(spans)] & (spans["is_first"] > 0))


def phases(side: SpanSet, usual_ns: float) -> dict[str, float]:
    """A wait in the start-up is for the call to come."""
    rows, scope, state = side.rows, side.scope, side.rows["thread_state"]
    is_start = is_start_up(side.sample.spans)[rows["span"]]
    tasks = filter(None, map(scope.task, np.unique(rows["tid"]).tolist()))
    is_compiler = is_in(rows["tid"], [task.tid for task in tasks if task.comm in COMPILERS])
    is_compiler |= rows["activity"] == Activity.COMPILING
    masks = {
        "compiling": is_compiler | ((state == State.ASLEEP) & (rows["resource"] == Call.CHILD)),
        "imports": state == State.IMPORT,
        "cuda_init": (state == State.GPU) & (rows["resource"] == GpuFunction.INIT),
        "weights": state == State.DISK,
        "idle": is_start & is_in(state, _IDLE),
        "process_start": is_start,
    }
    phase = np.select(list(masks.values()), list(masks), "first_work")
    found = {name: float(rows["dur_ns"][phase == name].sum()) for name in _PHASES}
    samples = side.activities(Activity.STACK)
    labels = (scope.labels.get((STACK, number)) for number in samples["value"].tolist())
    stacks = [" ".join(Stack.of(x).innermost) if x else "" for x in labels]
    for name, pattern in _FRAMES.items():
        chosen = samples[[bool(re.search(pattern, s)) and "importlib" not in s for s in stacks]]
        for rest in ("process_start", "first_work") if len(chosen) else ():
            moved_ns = min(Window.of(chosen).total(rows[phase == rest], "dur_ns"), found[rest])
            found[name] += moved_ns
            found[rest] -= moved_ns
    found["first_work"] = max(found["first_work"] - usual_ns, 0)
    return found
