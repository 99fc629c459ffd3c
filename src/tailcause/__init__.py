"""Says why a GPU job's slow steps or requests were slow.

The names in `__all__` are the public interface. Every submodule is private.
"""

from __future__ import annotations

from tailcause.instrument.span import span

TYPE_CHECKING = False  # `typing` is slow to import, and jobs import this module
if TYPE_CHECKING:
    from tailcause._api import compare, diagnose
    from tailcause.instrument.embedded import ExplainMiddleware, explain
    from tailcause.model.errors import InputError
    from tailcause.model.findings import (
        Budget,
        BudgetPart,
        Cause,
        Change,
        Comparison,
        Culprit,
        Ending,
        Figures,
        Findings,
        Hang,
        Incident,
        Load,
        PartChange,
        Profile,
        RankGroup,
        Site,
        SlowSpan,
        StepPhase,
        Straggler,
        TailCause,
        TokenGaps,
        Trend,
        TypicalPart,
    )

__all__ = [
    "Budget",
    "BudgetPart",
    "Cause",
    "Change",
    "Comparison",
    "Culprit",
    "Ending",
    "ExplainMiddleware",
    "Figures",
    "Findings",
    "Hang",
    "Incident",
    "InputError",
    "Load",
    "PartChange",
    "Profile",
    "RankGroup",
    "Site",
    "SlowSpan",
    "StepPhase",
    "Straggler",
    "TailCause",
    "TokenGaps",
    "Trend",
    "TypicalPart",
    "compare",
    "diagnose",
    "explain",
    "span",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'tailcause' has no attribute {name!r}")
    from importlib import import_module

    homes = {"diagnose": "_api", "compare": "_api", "InputError": "model.errors"}
    homes |= dict.fromkeys(("explain", "ExplainMiddleware"), "instrument.embedded")
    home = homes.get(name, "model.findings")
    return getattr(import_module(f"tailcause.{home}"), name)
