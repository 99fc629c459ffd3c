"""Each fault, the advice that is known to the benchmark, and the change that it asks for."""

from collections.abc import Callable
from typing import NamedTuple

Settings = dict[str, float | str]


class Case(NamedTuple):
    """`fault` takes a strength near 1, and `change` the groups of `advice`. A setting in capitals
    is a variable for the program, and the others are for `stage.py`."""

    program: str
    figure: str
    part: str
    fault: Callable[[float], Settings]
    advice: str
    change: Callable[..., Settings]


_SLEEP = r"remove the sleep in (?:back_off|respect_rate_limit) ", lambda: {"PAUSE_MS": 0}
_HOG = r"move transcode off CPU \S+ \(taskset -acp (\d+)", lambda cpu: {"neighbour_cpu": int(cpu)}
_QUOTA = r"raise the CPU limit of \S+ from \S+ to (\d+) core", lambda cores: {"cores": int(cores)}
_FREEZE = r"call gc\.freeze\(\) once start-up is done", lambda: {"FREEZE": 1}
_POOL = r"raise that limit to (\d+).*connection pool", lambda limit: {"POOL": limit}

CASES = {
    "demo": Case("wsgiref", "p50", "sleep", lambda x: {"PAUSE_MS": 15, "clients": 1}, *_SLEEP),
    "max_requests": Case(
        "gunicorn", "p99", "cold_start",
        lambda x: {"max-requests": int(120 * x), "LOAD_ROUNDS": 200_000, "per_s": 90},
        r"max_requests=0, not \d+", lambda: {"max-requests": 0},
    ),
    "one_worker": Case(
        "gunicorn", "p50", "queueing", lambda x: {"workers": 1, "CALLS": 1, "per_s": 26 * x**0.5},
        r"run (\d+) workers, not 1", lambda count: {"workers": count},
    ),
    "two_threads": Case(
        "gunicorn", "p50", "queueing", lambda x: {"threads": 2, "CALLS": 1, "per_s": 58 * x**0.5},
        r"raise that limit to (\d+).*--threads", lambda count: {"threads": count},
    ),
    "database_pool": Case(
        "gunicorn", "p50", "queueing", lambda x: {"threads": 32, "POOL": 2, "per_s": 60 * x**0.5},
        *_POOL,
    ),
    "server_quota": Case(
        "gunicorn", "p99", "cpu_throttling",
        lambda x: {"cores": 0.28 / x**0.5, "per_s": 80}, *_QUOTA
    ),
    "server_sleep": Case(
        "gunicorn", "p50", "sleep", lambda x: {"PAUSE_MS": 12 * x, "clients": 4}, *_SLEEP
    ),
    "http_pool": Case(
        "uvicorn", "p50", "queueing", lambda x: {"POOL": 2, "per_s": 54 * x**0.5}, *_POOL
    ),
    "blocked_loop": Case(
        "uvicorn", "p50", "sleep", lambda x: {"PAUSE_MS": 10 * x, "per_s": 45}, *_SLEEP
    ),
    "server_hog": Case(
        "uvicorn", "p50", "cpu_contention",
        lambda x: {"neighbour": "transcode 60 0", "ROUNDS": int(20_000 * x), "per_s": 30}, *_HOG,
    ),
    "server_gc": Case(
        "uvicorn", "p99", "python_gc",
        lambda x: {"OBJECTS": int(400_000 * x), "CACHED": 2000, "per_s": 90}, *_FREEZE,
    ),
    "server_stops": Case(
        "uvicorn", "p99", "paused",
        lambda x: {"neighbour": f"profiler {0.15 * x} 1.4", "per_s": 90},
        r"keep profiler .* from pausing the job", lambda: {"neighbour": ""},
    ),
    "hog": Case(
        "pytorch", "p50", "cpu_contention", lambda x: {"neighbour": "transcode 60 0"}, *_HOG
    ),
    "hog_bursts": Case(
        "pytorch", "p99", "cpu_contention",
        lambda x: {"neighbour": f"transcode {0.4 * x} 1.2"}, *_HOG
    ),
    "quota": Case("pytorch", "p99", "cpu_throttling", lambda x: {"cores": 0.5 / x}, *_QUOTA),
    "gc": Case(
        "pytorch", "p99", "python_gc", lambda x: {"OBJECTS": int(200_000 * x), "CACHED": 8000},
        *_FREEZE,
    ),
    "gil": Case(
        "pytorch", "p50", "lock_contention",
        lambda x: {"LOGGED": int(100_000 * x), "all_cpus": 1},
        r"move the work in (?:log_metrics|<genexpr>) .* to another process",
        lambda: {"LOG_IN_PROCESS": 1},
    ),
    "simulated_gpu": Case("cuda", "p50", "sleep", lambda x: {"PAUSE_MS": 15 * x}, *_SLEEP),
    "late_rank": Case("ranks", "p50", "sleep", lambda x: {"PAUSE_MS": 25 * x}, *_SLEEP),
}  # fmt: skip
