"""Says what stands out in a log that has a server's totals over time, and no single requests."""

from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

import numpy as np

from tailcause.importers import cells, dates, delimited, text_rows
from tailcause.importers.sheet import Sheet, joined
from tailcause.importers.values import Hints
from tailcause.model.errors import InputError
from tailcause.model.tables import SECOND, Floats, Mask

_RUN = "start the server with `tailcause run -- COMMAND`"
_VLLM_LINE = (
    r"(?P<time>\d\d:\d\d:\d\d).{0,200}?Running: \d+ reqs,.{0,40}? (?:Waiting|Pending): "
    r"(?P<waiting>\d+) reqs,.{0,40}? GPU KV cache usage: (?P<cache>\d+\.?\d*)%"
)


def check(path: Path, head: str, blocks: Iterable[str], hints: Hints) -> None:
    if text_rows.has(text_rows.plain(head), _VLLM_LINE):
        rows = text_rows.sheets(path, blocks, [_VLLM_LINE], are_others_lost=False)
        raise InputError(
            f"{path} is vLLM's server log, which does not time each request. "
            f"{_vllm(joined(rows))} To time requests, run `tailcause record --scrape "
            f"http://HOST:PORT/metrics`, or {_RUN}."
        )
    if header := delimited.find_header(head, {"timestamp", "50", "total_request_count"}.issubset):
        found = _locust(joined(delimited.sheets(path, blocks, header)), hints)
        raise InputError(
            f"{path} is Locust's history, which does not time each request: {found} "
            "To time requests, have a listener on events.request write a CSV file with "
            f"start_time,response_time_ms,name,error, or {_RUN}."
        )


def _vllm(sheet: Sheet) -> str:
    waiting, cache = (cells.numbers(sheet, name) for name in ("waiting", "cache"))
    if not waiting.any():
        return f"No request waited in {len(sheet):,} lines; the KV cache was {_range(cache)}% full."
    worst = _worst(waiting > 0, waiting)
    first, last = (sheet.cell("time", row) for row in (worst.start, worst.stop - 1))
    return (
        f"Requests waited in {np.count_nonzero(waiting):,} of {len(sheet):,} lines. At worst, "
        f"from {first} to {last}, {_range(waiting[worst])} requests waited and the KV cache was "
        f"{_range(cache[worst])}% full."
    )


def _locust(sheet: Sheet, hints: Hints) -> str:
    is_total = cells.matches(sheet["name"], "Aggregated$|$")
    is_whole = ~cells.are_missing(sheet["50"]) & ~cells.are_missing(sheet["timestamp"])
    if not len(sheet := sheet.without(~(is_total & is_whole))):
        return "it has no requests."
    took_ms, count = cells.numbers(sheet, "50"), cells.numbers(sheet, "total_request_count")
    total = f"{count.max():,.0f} " if not (count % 1).any() else ""
    found, figure = f"{len(sheet):,} samples of {total}requests", "median"
    is_new = np.diff(count, prepend=0) > 0
    total_ms = count * cells.numbers(sheet, "total_average_response_time")
    # Its percentiles may be of all requests so far. Then only its sums tell of each sample.
    so_far_ms = cells.numbers(sheet, "total_median_response_time")
    if np.allclose(took_ms, so_far_ms, rtol=0.1, atol=1) and is_new.any():
        took_ms = np.diff(total_ms[is_new], prepend=0) / np.diff(count[is_new], prepend=0)
        sheet, took_ms, figure = sheet.without(~is_new), took_ms.round(1), "mean"
    usual_ms, t_ns = np.median(took_ms), dates.unix_ns(sheet, "timestamp", hints)
    if not (is_slow := took_ms > 1.5 * usual_ms).any():
        return f"{found}. Their {figure} was {_range(took_ms)} ms, and typically {usual_ms:g}."
    worst = _worst(is_slow, took_ms - usual_ms)
    first, last = (datetime.fromtimestamp(t / SECOND, hints.zone) for t in t_ns[worst][[0, -1]])
    return (
        f"{found}. Their {figure} rose from {usual_ms:g} to {took_ms[worst].max():g} ms from "
        f"{first:%H:%M:%S} to {last:%H:%M:%S}."
    )


def _worst(is_bad: Mask, amounts: Floats) -> slice:
    """The run of bad rows whose amounts add up to most."""
    edges = np.flatnonzero(np.diff(is_bad, prepend=False, append=False)).reshape(-1, 2)
    return max((slice(*pair) for pair in edges.tolist()), key=lambda run: amounts[run].sum())


def _range(values: Floats) -> str:
    return " to ".join(dict.fromkeys(f"{edge:g}" for edge in (values.min(), values.max())))
