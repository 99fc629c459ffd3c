"""Runs each node's work: here, in local processes, or on a Dask cluster."""

import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from tailcause.analysis.engine import Map
from tailcause.model.errors import InputError, TailcauseError

_MAX_PROCESSES, _CONNECT_S = 8, 10


@contextmanager
def workers(cluster: str | None) -> Iterator[Map]:
    if cluster is None:
        yield _locally
        return
    try:
        from distributed import Client
    except ImportError:
        raise TailcauseError("--cluster needs Dask; pip install 'tailcause[dask]'.") from None
    try:
        client = Client(cluster, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {cluster} ({error}); check it.") from None

    def on_cluster(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        # Wrapped, or Dask would search the arguments for tasks of its own.
        futures = deque(client.map(_call, [partial(function, item) for item in items], pure=False))
        while futures:  # a worker keeps a result for as long as we keep its future
            yield futures.popleft().result()

    with client:
        try:
            client.wait_for_workers(1, timeout=6 * _CONNECT_S)
        except TimeoutError:
            raise TailcauseError(f"The cluster at {cluster} has no workers; start some.") from None
        yield on_cluster


def _call(work: Callable[[], Any]) -> Any:
    return work()


def _locally(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    count = min(len(os.sched_getaffinity(0)), len(items), _MAX_PROCESSES)
    # Any other way to start a process runs the caller's script again, and a fork with threads
    # may deadlock.
    if count < 2 or threading.active_count() > 1 or multiprocessing.current_process().daemon:
        yield from map(function, items)
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"))
    try:
        yield from pool.map(function, items)
    except BrokenExecutor:
        raise TailcauseError(
            "A worker was killed, most likely for lack of memory; raise the memory limit, or use "
            "--cluster."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
