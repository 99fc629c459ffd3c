"""Times a request's waits for a lock, a semaphore or a pool's connection, and names them.

Nothing is timed while the resource is free, and no value of the job's is kept but its limit.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from time import monotonic_ns
from types import CodeType, FrameType, ModuleType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from ....model.frames import frame_text, ownership
from ...ring import LONG_OPEN_NS
from ..marks import report_waiting
from .exchange import Exchange, current
from .patch import Guard, call_before, replacing

SHORTEST_NS = 10**6  # a turn of the event loop takes less
_MAX_FRAMES = 64
_limits: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

if TYPE_CHECKING:  # Python 3.8 cannot subscript Callable
    # Takes the object and the frame that called it. Gives its description if it has nothing free.
    Describe = Callable[[Any, FrameType], str | None]


class Holder:
    """Who kept a resource from the others for longest, of late."""

    __slots__ = ("_freed_ns", "_held_ns", "_place", "last_ns")

    def __init__(self) -> None:
        self._place, self._held_ns, self._freed_ns, self.last_ns = "", 0, 0, 0

    def is_outdone(self, held_ns: int, now_ns: int) -> bool:
        return held_ns >= self._held_ns or now_ns - self._freed_ns > self._held_ns

    def note(self, place: str, held_ns: int, now_ns: int) -> None:
        self._place, self._held_ns, self._freed_ns = place, held_ns, now_ns

    def since(self, t_ns: int) -> str:
        return self._place if self._freed_ns >= t_ns else ""


_holders: WeakKeyDictionary[Any, Holder] = WeakKeyDictionary()


def place_of(code: CodeType, line: int) -> str:
    return frame_text(code.co_name, code.co_filename, line)


def _own_place() -> str:
    """The innermost frame of the user's own code in this task, or else of a library's."""
    frame: FrameType | None = sys._getframe(1)
    best, place = -1, ""
    for _ in range(_MAX_FRAMES):
        if frame is None or frame.f_code.co_name in ("_run", "run_asgi", "run_until_complete"):
            break
        if (owned := ownership(frame.f_code.co_filename)) > best:
            best, place = owned, place_of(frame.f_code, frame.f_lineno)
        frame = frame.f_back
    return place


class _Lately:
    told_ns = 0


def _begins(describe: Describe, resource: Any, caller: FrameType) -> str | None:
    """A wait may never end, so now and then one is also told as it begins."""
    what = describe(resource, caller)
    if what and (now_ns := monotonic_ns()) - _Lately.told_ns > LONG_OPEN_NS:
        _Lately.told_ns = now_ns
        report_waiting(now_ns - 1, now_ns, what, _own_place())
    return what


def _ended(exchange: Exchange, resource: Any, what: str, since_ns: int) -> None:
    if (now_ns := monotonic_ns()) - since_ns >= SHORTEST_NS:
        holder = _holders.get(resource)
        exchange.waited(
            since_ns, now_ns, what, _own_place(), holder.since(since_ns) if holder else ""
        )


def note_line(exchange: Exchange, waited_s: float, what: str) -> None:
    """Names a wait that ended as the request began, and is part of its queue time already."""
    if (waited_ns := int(waited_s * 1e9)) >= SHORTEST_NS:
        report_waiting(exchange.start_ns - waited_ns, exchange.start_ns, what, "the server")


def _time(owner: Any, name: str, guard: Guard, describe: Describe) -> None:
    from inspect import iscoroutinefunction

    original = getattr(owner, name)

    async def awaiting(self: Any, *args: Any, **kwargs: Any) -> Any:
        exchange, attempt = current.get(), guard.attempt
        if not (exchange and (what := attempt(_begins, describe, self, sys._getframe().f_back))):
            return await original(self, *args, **kwargs)
        since_ns = monotonic_ns()
        try:
            return await original(self, *args, **kwargs)
        finally:
            guard.attempt(_ended, exchange, self, what, since_ns)

    def blocking(self: Any, *args: Any, **kwargs: Any) -> Any:
        exchange, attempt = current.get(), guard.attempt
        if not (exchange and (what := attempt(_begins, describe, self, sys._getframe().f_back))):
            return original(self, *args, **kwargs)
        since_ns = monotonic_ns()
        try:
            return original(self, *args, **kwargs)
        finally:
            guard.attempt(_ended, exchange, self, what, since_ns)

    replacing(owner, name)(awaiting if iscoroutinefunction(original) else blocking)


def _semaphore(title: str) -> Describe:
    def describe(semaphore: Any, _: FrameType) -> str | None:
        # It does not keep its limit, which is the most that was ever free.
        if semaphore._value > (limit := _limits.get(semaphore, 0)):
            _limits[semaphore] = semaphore._value
        if semaphore._value and not getattr(semaphore, "_waiters", None):
            return None
        return f"{title} with a limit of {limit}" if limit else title

    return describe


def _note_holder(resource: Any, *_: Any) -> None:
    if resource._waiters:
        holder, now_ns = (
            _holders.get(resource) or _holders.setdefault(resource, Holder()),
            monotonic_ns(),
        )
        held_ns, holder.last_ns = now_ns - (holder.last_ns or now_ns - 10**9), now_ns
        if holder.is_outdone(held_ns, now_ns):
            holder.note(_own_place(), held_ns, now_ns)


def hook_primitives(server: ModuleType) -> None:
    """Once a server is hooked, so that other programs pay nothing."""
    import threading

    guard = Guard("locks", server)
    if not hasattr(threading.Semaphore.acquire, "__wrapped__"):
        _time(threading.Semaphore, "acquire", guard, _semaphore("a threading.Semaphore"))
        threading.Semaphore.__enter__ = threading.Semaphore.acquire  # type: ignore[method-assign]
    asyncio = sys.modules.get("asyncio")
    if asyncio and not hasattr(asyncio.Lock.acquire, "__wrapped__"):
        _time(asyncio.Semaphore, "acquire", guard, _semaphore("an asyncio.Semaphore"))
        _time(asyncio.Lock, "acquire", guard, _lock)
        for kind in (asyncio.Semaphore, asyncio.Lock):
            call_before(kind, "release", guard, _note_holder)


def _lock(lock: Any, _: FrameType) -> str | None:
    return "an asyncio.Lock" if lock.locked() or lock._waiters else None


def _pool(library: str, limit: object) -> str:
    return f"{library}'s connection pool, with a limit of {limit}"


def hook_aiohttp(connector: ModuleType) -> None:
    def describe(pool: Any, _: FrameType) -> str:
        return _pool("aiohttp", min(filter(None, (pool.limit, pool.limit_per_host))))

    if hasattr(connector.BaseConnector, name := "_wait_for_available_connection"):  # from 3.10.11
        _time(connector.BaseConnector, name, Guard("aiohttp", connector), describe)


def hook_httpcore(pools: ModuleType) -> None:
    def describe(request: Any, caller: FrameType) -> str | None:
        if request.connection is not None:
            return None
        return _pool("httpx", caller.f_locals["self"]._max_connections)

    for name in {"PoolRequest", "AsyncPoolRequest"}.intersection(vars(pools)):
        _time(vars(pools)[name], "wait_for_connection", Guard("httpx", pools), describe)


def hook_urllib3(pools: ModuleType) -> None:
    def describe(pool: Any, _: FrameType) -> str | None:
        is_full = pool.block and pool.pool is not None and pool.pool.empty()
        return _pool("urllib3", pool.pool.maxsize) if is_full else None

    _time(pools.HTTPConnectionPool, "_get_conn", Guard("urllib3", pools), describe)


def hook_sqlalchemy(pools: ModuleType) -> None:
    def describe(pool: Any, _: FrameType) -> str | None:
        limit = pool.size() + pool._max_overflow
        is_full = pool._max_overflow >= 0 and pool.checkedout() >= limit
        return _pool("SQLAlchemy", limit) if is_full else None

    _time(pools.QueuePool, "_do_get", Guard("sqlalchemy", pools), describe)
