"""`tailcause.diagnose` and `tailcause.compare`: they hand their inputs to the pipeline."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from tailcause.analysis.node import Method, Options
from tailcause.importers.values import Hints
from tailcause.model.errors import InputError
from tailcause.model.findings import Comparison, Findings
from tailcause.pipeline import files, runs, span_queries

PathLike = str | os.PathLike[str]


def diagnose(
    *recordings: PathLike,
    latency: PathLike | Iterable[PathLike] = (),
    gpu: PathLike | Iterable[PathLike] = (),
    baseline: PathLike | None = None,
    method: Method = "auto",
    slo_ms: float = 0,
    cluster: str | None = None,
    columns: Mapping[str, str] | None = None,
    unit: str | None = None,
    date_order: str | None = None,
    timezone: str | None = None,
    start_time: str | None = None,
    gpu_interval: float | None = None,
    work: str | None = None,
    min_loss_ms: float | None = None,
    slowest: int = 0,
    at: str | float | None = None,
    id: str | None = None,
    step: int | None = None,
    since: str | float | None = None,
    until: str | float | None = None,
) -> Findings:
    """Finds the slow spans and late ranks in recordings and logs, and says why they were slow.

    The arguments are those of `tailcause diagnose`, so `recordings` may be files of any kind. Bad
    input raises `InputError`.
    """
    if method not in ("auto", "correlation"):
        raise InputError(f"The method {method!r} is not known; use auto or correlation.")
    wanted = span_queries.wanted(slowest, id, step)
    request = files.Request(
        _paths(recordings),
        _paths(latency),
        _paths(gpu),
        None if baseline is None else Path(baseline),
        Hints(columns or {}, unit, timezone, start_time, gpu_interval, work, date_order),
        Options(method, slo_ms, min_loss_ms=min_loss_ms, wanted=wanted),
        cluster,
        at=_text(at),
        since=_text(since),
        until=_text(until),
    )
    return files.diagnose(request).findings


def compare(
    before: PathLike,
    after: PathLike,
    *,
    columns: Mapping[str, str] | None = None,
    unit: str | None = None,
    date_order: str | None = None,
    since: str | float | None = None,
    until: str | float | None = None,
) -> Comparison:
    """Says how the median and the p99 changed between two runs, and which parts account for it.

    Each is a recording, a folder of them, or a log. Bad input raises `InputError`.
    """
    hints = Hints(columns or {}, unit, date_order=date_order)
    return runs.compare(Path(before), Path(after), hints, _text(since), _text(until)).comparison


def _text(time: str | float | None) -> str | None:
    return None if time is None else str(time)


def _paths(given: PathLike | Iterable[PathLike]) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else [Path(p) for p in given]
