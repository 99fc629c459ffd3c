"""The roles that a column may have, and their usual headings."""

from collections.abc import Collection

from tailcause.model.tables import MS, SECOND

# The usual headings for each role, best first. A time's may add a unit, as in `latency_ms`.
ROLES = {
    "start": "start start_time started_at begin arrival_time start_ts",
    "end": "end end_time ended_at finish_time timestamp time ts",
    "duration": "duration latency elapsed step_time response_time",
    "name": "name optype operation",
    "id": "request_id trace_id id",
    "status": "status status_code",
    "success": "success ok",
    "error": "error",
    "rank": "rank global_rank",
    "step": "step iteration",
    "group": "group stage",
    "kind": "kind",
    "host": "host hostname node",
    "pid": "pid",
    "tid": "tid",
    "size": "size input_toks input_tokens prompt_tokens",
    "tokens": "tokens output_toks output_tokens completion_tokens",
    "queue": "queue queued queue_time time_in_queue",
    "first_token": "first_token ttft time_to_first_token",
    # Those of a log of steps are told by their values too, in `meanings`.
    **dict.fromkeys(("elapsed", "interval", "rate", "data_time"), ""),
}
GPU_ROLES = (
    *("gpu_time", "gpu_index", "gpu_util", "gpu_clock", "gpu_throttle", "gpu_temperature"),
    *("gpu_power", "gpu_power_limit", "gpu_memory", "gpu_memory_util", "gpu_memory_clock"),
)
EDGES, TIMES = ("start", "end"), ("start", "end", "duration")
WORDS = ("name", "id", "path", "status", "success", "error", "group", "host")  # and no amounts
UNITS_NS = {"ns": 1, "us": 1000, "ms": MS, "s": SECOND, "min": 60 * SECOND, "h": 3600 * SECOND}
UNIT_WORDS = {
    word: words.split()[0]
    for words in (
        "s sec secs second seconds",
        "ms msec msecs millis milliseconds",
        "us usec micros microseconds \u00b5s \u03bcs",
        "ns nsec nanos nanoseconds",
        "min m mins minutes",
        "h hours",
    )
    for word in words.split()
}


def split_unit(name: str) -> tuple[str, str | None]:
    stem, _, last = name.rpartition("_")
    is_unit = last in UNIT_WORDS and last not in ("min", "m", "h")  # `latency_min` is the least
    return (stem or name, UNIT_WORDS[last]) if is_unit else (name, None)


def has_times(roles: Collection[str]) -> bool:
    return sum(role in roles for role in TIMES) >= 2
