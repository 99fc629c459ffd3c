"""Follows a request from its event loop into a pool's thread."""

from __future__ import annotations

from _thread import _local, get_ident, get_native_id
from collections.abc import Callable
from time import monotonic_ns
from types import ModuleType
from typing import Any

from .exchange import Exchange, current
from .patch import expect_parameters, replacing


class _Thread(_local):
    def __init__(self) -> None:
        self.ids, self.free_since_ns = (get_ident(), get_native_id()), 0


_thread = _Thread()


class _Call:
    """Stands for the function, also where a pool asks for its name."""

    __slots__ = ("__wrapped__", "_exchange", "_given_ns")

    def __init__(self, function: Callable[..., Any], exchange: Exchange) -> None:
        self.__wrapped__, self._exchange, self._given_ns = function, exchange, monotonic_ns()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        exchange, start_ns = self._exchange, monotonic_ns()
        if is_followed := not exchange.is_over:
            # If the thread was free, any delay was in waking it, and shows in its own timeline.
            had_to_wait = _thread.free_since_ns > self._given_ns
            exchange.enter_thread(_thread.ids, start_ns, self._given_ns if had_to_wait else 0)
        token = current.set(exchange)
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            current.reset(token)
            _thread.free_since_ns = end_ns = monotonic_ns()
            if is_followed:
                exchange.leave_thread(_thread.ids, end_ns, start_ns)


def hook_anyio(starlette_concurrency: ModuleType) -> None:
    """Starlette and FastAPI run `def` endpoints, dependencies and generators through this."""
    to_thread = starlette_concurrency.anyio.to_thread
    original = to_thread.run_sync
    expect_parameters(original, "func", "args")

    @replacing(to_thread, "run_sync")
    async def run_sync(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        exchange = current.get()
        return await original(_Call(func, exchange) if exchange else func, *args, **kwargs)


def hook_executors() -> None:
    """`asyncio.to_thread`, `run_in_executor`, Django's sync views and WSGI apps under ASGI."""
    from concurrent.futures import ThreadPoolExecutor

    original: Any = ThreadPoolExecutor.submit
    if hasattr(original, "follows_requests"):
        return

    @replacing(ThreadPoolExecutor, "submit")
    def submit(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        exchange = current.get()
        # A subclass may pickle the function.
        if exchange and exchange.is_async and args and type(self) is ThreadPoolExecutor:
            args = (_Call(args[0], exchange), *args[1:])
        return original(self, *args, **kwargs)

    vars(ThreadPoolExecutor.submit)["follows_requests"] = True
