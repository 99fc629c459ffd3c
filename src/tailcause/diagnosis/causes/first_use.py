"""A warm process loaded something for the first time."""

from tailcause.diagnosis.case import Case
from tailcause.diagnosis.causes.share import MEASURED, Share
from tailcause.model.tables import State
from tailcause.model.units import duration

COMPILERS = frozenset(
    ("cc", "gcc", "g++", "c++", "cc1", "cc1plus", "as", "ld", "collect2", "clang", "clang++",
     "ninja", "nvcc", "cicc", "ptxas", "hipcc")
)  # fmt: skip


def explain(case: Case) -> list[Share]:
    excess_ns = case.excess_ns(State.IMPORT)
    evidence = [f"imports and library loading: {duration(excess_ns)}"]
    return [Share("cold_start", excess_ns, MEASURED, evidence, advice="import that at start-up")]


def compiling(excess_ns: float, compiler: str) -> Share:
    evidence = [f"first-use compilation: {duration(excess_ns)} waiting for {compiler}"]
    advice = "warm up every input shape at start-up, and keep the compiler's cache"
    return Share("cold_start", excess_ns, MEASURED, evidence, advice=advice)
