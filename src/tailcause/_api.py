"""`tailcause.diagnose`: reads the inputs and hands them to the diagnosis."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from tailcause.analysis.node import Method, Options
from tailcause.model.errors import InputError
from tailcause.model.findings import Findings
from tailcause.pipeline import files
from tailcause.sources.files.values import Hints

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
    timezone: str | None = None,
    start_time: str | None = None,
    gpu_interval: float | None = None,
    work: str | None = None,
) -> Findings:
    """Finds the slow spans and late ranks in recordings and logs, and says why they were slow.

    The arguments are those of `tailcause diagnose`. Bad input raises `InputError`.
    """
    if method not in ("auto", "correlation"):
        raise InputError(f"The method {method!r} is not known; use auto or correlation.")
    request = files.Request(
        _paths(recordings),
        _paths(latency),
        _paths(gpu),
        None if baseline is None else Path(baseline),
        Hints(columns or {}, unit, timezone, start_time, gpu_interval, work),
        Options(method, slo_ms),
        cluster,
    )
    return files.diagnose(request).findings


def _paths(given: PathLike | Iterable[PathLike]) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else [Path(p) for p in given]
