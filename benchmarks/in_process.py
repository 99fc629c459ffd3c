"""What `span()` and the embedded mode add to a call. Run: python benchmarks/in_process.py

The cases take turns over many short rounds, so that the machine's changing speed hits all alike.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import tailcause
from tailcause.instrument import ring as _ring

ROUNDS = 40


def per_call_ns(function: Callable[[], object], calls: int) -> float:
    start_ns = time.perf_counter_ns()
    for _ in range(calls):
        function()
    return (time.perf_counter_ns() - start_ns) / calls


def bare() -> None:
    pass


def with_span() -> None:
    with tailcause.span("step"):
        pass


async def app(scope: Any, receive: Any, send: Any) -> None:
    pass


def request(asgi: Any) -> Callable[[], None]:
    def call() -> None:
        try:  # noqa: SIM105 - a context manager would be measured too
            asgi({"type": "http", "method": "GET", "path": "/"}, None, None).send(None)
        except StopIteration:
            pass

    return call


def compare(
    name: str, function: Callable[[], object], base: Callable[[], object], calls: int
) -> None:
    pairs = [(per_call_ns(function, calls), per_call_ns(base, calls)) for _ in range(ROUNDS)]
    low, median, high = statistics.quantiles([(ns - base_ns) / 1000 for ns, base_ns in pairs])
    ratio = statistics.median(ns / base_ns for ns, base_ns in pairs)
    print(
        f"{name:34} {median:6.2f} us (quartiles {low:.2f} to {high:.2f}), "
        f"{ratio:.0f}x an empty call"
    )


def main() -> None:
    with_span()
    time.sleep(_ring.FIRST_LEASE_NS / 1e9)
    compare("span(), not recorded", with_span, bare, 2000)
    with tempfile.TemporaryDirectory() as folder:
        record = [sys.executable, "-m", "tailcause", "record", "--pid", str(os.getpid())]
        with subprocess.Popen([*record, "-o", f"{folder}/r", "--duration", "4"]):
            while (
                not _ring.holder.ring or _ring.holder.ring.header[_ring.LEASE] < time.monotonic_ns()
            ):
                time.sleep(0.1)
            compare("span(), recorded", with_span, bare, 2000)
    explained = tailcause.explain(bare, log=len)
    compare("@explain", explained, bare, 500)
    middleware = tailcause.ExplainMiddleware(app, log=len)
    compare("ExplainMiddleware", request(middleware), request(app), 500)
    sparse_ns = []
    for _ in range(20):
        time.sleep(0.3)
        sparse_ns.append(per_call_ns(explained, 1))
    print(f"{'@explain, after 0.3 s of sleep':34} {statistics.median(sparse_ns) / 1000:6.2f} us")


if __name__ == "__main__":
    main()
