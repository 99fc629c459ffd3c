"""What load generators save."""

import html
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailcause.importers import cells
from tailcause.importers.delimited import Header, split
from tailcause.importers.json_text import Record, objects
from tailcause.importers.layout import NEVER, Layout
from tailcause.importers.sheet import Sheet

_JMETER_FIELDS = "timeStamp elapsed label responseCode responseMessage threadName dataType success"
_GUIDELLM_STARTS = ("request_start", "resolve_start", "worker_start", "queued")
_K6_SKIPS = {
    "other metrics": {"metric_name metric": "(?!(http|grpc)_req_duration$)"},
    "definitions of metrics": {"type": "(?!Point$)"},
}


def jmeter_header(text: str) -> Header | None:
    """Before 3.0 it wrote none by default. The first eight fields have never changed."""
    line = re.search(r"(?m)^\d{13},\d+,.*", text[:10_000])
    row = split(line[0], ",") if line else []
    if not line or row[7:8] not in (["true"], ["false"]):
        return None
    names = [*_JMETER_FIELDS.split(), *(f"field {n + 1}" for n in range(8, len(row)))]
    return Header(names, ",", line.start(), line.start())


def _single_samples(sheet: Sheet) -> Sheet:
    """A transaction's row repeats its samples, unless it was saved in their place."""
    counts = cells.mapped(sheet["response_message"], _samples_in, float)
    if 2 * np.isnan(counts).sum() >= np.nansum(counts):
        counts[counts > 0] = 0
    return _without_sub_results(sheet.without(counts == 0, "totals of transactions"))


def _with_plain_labels(sheet: Sheet) -> Sheet:
    labels = cells.mapped(pc.fill_null(sheet["label"], ""), html.unescape, object)
    return _single_samples(sheet.with_columns(label=pa.array(labels, pa.string())))


def _samples_in(message: str) -> float:
    found = re.match(r"Number of samples in transaction : (\d{1,9})", message)
    return float(found[1]) if found else np.nan


def _without_sub_results(sheet: Sheet) -> Sheet:
    """A redirect or a page's resource follows its sample, as `label-0`, `label-1` and so on."""
    texts, places = cells.distinct(sheet["label"])
    stems = pc.replace_substring_regex(texts, r"(-\d+)+$", "")
    parents = cells.array(pc.index_in(stems, texts).fill_null(-1))[places]
    is_part = (parents >= 0) & (parents != places)
    if not is_part.any():
        return sheet
    above = np.maximum.accumulate(np.where(is_part, 0, np.arange(len(sheet))))
    is_part &= places[above] == parents
    # Samplers may be named so by hand, but a sample's parts always begin with the 0th.
    is_part &= cells.mask(pc.ends_with(texts, "-0"))[places[(above + 1).clip(max=len(sheet) - 1)]]
    return sheet.without(is_part, "sub-samples")


def _k6(marks: str, end: str, duration: str, tags: str) -> Layout:
    named = {"method": "method", "path": "name", "success": "expected_response", "status": "status"}
    columns = {role: tags + name for role, name in named.items()}
    columns["path"] += f" {tags}url"
    return Layout(
        "k6's output",
        {"end": end, "duration": duration, "error": f"{tags}error_code", **columns},
        marks,
        unit="ms",
        failure=r"[45]\d\d\b",  # as its `expected_response` has it, where that is missing
        cuts_seconds=True,
        skips=_K6_SKIPS,
    )


def _guidellm_requests(report: Record) -> Iterator[Record]:
    """Each benchmark of a sweep has another load, and so a name of its own."""
    benchmarks = list(objects(report.get("benchmarks")))
    for number, benchmark in enumerate(benchmarks, 1):
        name = f"benchmark {number}" if benchmarks[1:] else "request"
        for status in ("successful", "errored", "incomplete"):
            for one in objects((benchmark.get("requests") or {}).get(status)):
                start = one.get("request_start_time") or one.get("start_time")
                end = one.get("request_end_time") or one.get("end_time")
                if not (start and end):  # it never reached the server, or the report is terse
                    info = one.get("info") or one.get("scheduler_info") or {}
                    timings = info.get("timings") or info.get("request_timings") or info
                    start = start or next(filter(None, map(timings.get, _GUIDELLM_STARTS)), None)
                    end = end or timings.get("request_end")
                one["request_start_time"], one["request_end_time"] = start, end
                one["status"], one["benchmark"] = status, name
                yield one


def _vllm_requests(result: Record) -> dict[str, list[Any]]:
    if not (firsts := result.get("ttfts")):
        return {"ttfts": []}
    keys = ("start_times", "ttfts", "itls", "input_lens", "output_lens")
    found = {key: result[key] for key in keys if key in result}
    errors = result.get("errors") or [""] * len(firsts)
    found["success"] = [bool(first) and not x for first, x in zip(firsts, errors, strict=True)]
    found["latency"] = (np.array(firsts, float) + list(map(sum, result["itls"]))).tolist()
    found["is_first"] = [True] + [False] * (len(firsts) - 1)
    starts = found.get("start_times", [])
    began_s = next(filter(None, starts), None)
    for at in range(0 if all(starts) else len(starts)):  # one that was never sent has no start
        starts[at] = began_s = starts[at] if starts[at] or found["success"][at] else began_s
    return found


def _last_run(sheet: Sheet) -> Sheet:
    """`--append-result` adds a run to the file, and each has a clock of its own."""
    last = np.flatnonzero(cells.mask(sheet["is_first"].cast(pa.bool_()))).max(initial=0)
    sheet = sheet.without(np.arange(len(sheet)) < last, "requests of earlier runs", is_loss=True)
    return replace(sheet, lines=np.arange(1, len(sheet) + 1), place="request")


_JMETER = Layout(
    "JMeter's results",
    {
        "start": "timestamp",
        "duration": "elapsed",
        "name": "label",
        "success": "success",
        "status": "response_code",
    },
    "timestamp elapsed response_code|thread_name|all_threads|response_message|data_type",
    unit="ms",
    other_times="latency connect idle_time",
    failure=r"[45]\d\d\b|Non HTTP",
    prepare=_single_samples,
    needs="label response_message",
)
LAYOUTS = (
    _JMETER,
    replace(_JMETER, marks="timestamp elapsed label success"),
    replace(
        _JMETER,
        title="JMeter's XML",
        marks="",
        has_other_text=True,
        prepare=_with_plain_labels,
        # A sample's parts are indented.
        lines=(
            r'^<(?:httpS|s)ample(?=[^>]*? t="(?P<elapsed>\d+)")(?=[^>]*? ts="(?P<timestamp>\d+)")',
            r' lb="(?P<label>[^"]*)"',
            r' s="(?P<success>\w+)"',
        ),
    ),
    _k6("metric_name timestamp metric_value", "timestamp", "metric_value", ""),
    _k6("metric type data_time data_value", "data_time", "data_value", "data_tags_"),
    Layout(
        "Gatling's simulation.log",
        {"start": "start", "end": "end", "name": "name", "status": "status"},
        lines=(
            r"^REQUEST\t(?:[^\t]*\t){1,3}(?P<name>[^\t]*)\t(?P<start>\d{13})\t(?P<end>\d{13})\t"
            r"(?P<status>OK|KO)",
        ),
        failure="KO",
        has_other_text=True,
    ),
    Layout(
        "hey's results",
        {"start": "offset", "duration": "response_time", "status": "status_code"},
        "response_time dns_dialup|response_delay",
        unit="s",
        has_own_clock=True,
    ),
    Layout(
        "LLMPerf's responses",
        {
            "duration": "end_to_end_latency_s",
            "first_token": "ttft_s",
            "size": "number_input_tokens",
            "tokens": "number_output_tokens",
            "error": "error_code",
        },
        "end_to_end_latency_s number_input_tokens|number_output_tokens|error_code",
    ),
    Layout(
        "AIPerf's records",
        {
            "start": "metadata_request_start_ns metadata_timestamp_ns",
            "end": "metadata_request_end_ns",
            "duration": "metrics_request_latency_value",
            "first_token": "metrics_time_to_first_token_value metrics_ttft_value",
            "gaps": "metrics_inter_chunk_latency_value",
            "size": "metrics_input_sequence_length_value",
            "tokens": "metrics_output_sequence_length_value metrics_output_token_count_value",
            "id": "metadata_x_request_id",
            "status": "metadata_was_cancelled",
            "error": "error",
        },
        "metadata_request_start_ns|metadata_timestamp_ns "
        "metadata_request_end_ns|metrics_request_latency_value",
        failure=NEVER,
        cut_short="true",
        skips={"warm-up requests": {"metadata_benchmark_phase": "warmup$"}},
    ),
    Layout(
        "a GuideLLM report",
        {
            "start": "request_start_time",
            "end": "request_end_time",
            "duration": "request_latency",
            "first_token": "time_to_first_token_ms",
            "size": "prompt_tokens",
            "tokens": "output_tokens",
            "id": "request_id",
            "status": "status",
            "name": "benchmark",
        },
        "benchmarks",
        unit="s",
        has_own_clock=True,
        failure="errored",
        cut_short="incomplete",
        rows=_guidellm_requests,
        inside='"errored"',
    ),
    Layout(
        "vLLM's or SGLang's benchmark",
        {
            "start": "start_times",
            "duration": "latency",
            "first_token": "ttfts",
            "gaps": "itls",
            "size": "input_lens",
            "tokens": "output_lens",
            "success": "success",
        },
        "ttfts itls|input_lens|start_times",
        unit="s",
        has_own_clock=True,
        rows=_vllm_requests,
        prepare=_last_run,
        needs="is_first",
    ),
)
