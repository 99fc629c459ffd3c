"""Diagnosis inside the serving process, for sandboxes with no privilege and no other process.

It loads only the standard library, writes no file, and never raises into the handler.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, TypeVar, overload

from tailcause.instrument.embedded.watcher import Call, Log, Watcher
from tailcause.instrument.span import wrap
from tailcause.model import routes

_Function = TypeVar("_Function", bound=Callable[..., Any])
_App = Callable[[MutableMapping[str, Any], Any, Any], Awaitable[None]]
_MAX_ROUTES, _NO_ROUTE = 256, "(no route)"


@overload
def explain(function: _Function, /) -> _Function: ...
@overload
def explain(
    *, name: str | None = None, log: Log | None = None
) -> Callable[[_Function], _Function]: ...
def explain(function: Any = None, /, *, name: str | None = None, log: Log | None = None) -> Any:
    """Decorates a handler, plain or async, so that each slow call logs one JSON line.

    `log` takes the line, and by default writes it to standard error.
    """

    def decorate(handler: _Function) -> _Function:
        watcher = Watcher(name or getattr(handler, "__name__", "handler"), log)
        return wrap(handler, lambda: Call(watcher, whole_process=False))

    return decorate if function is None else decorate(function)


class ExplainMiddleware:
    """ASGI middleware that logs one JSON line for each slow HTTP request.

    Each method and route has its own baseline.
    """

    def __init__(self, app: _App, *, log: Log | None = None) -> None:
        self._app, self._log = app, log
        self._watchers: dict[str, Watcher] = {}
        self._requests: dict[str, int] = {}  # of each path that no template named
        self._other = Watcher("(other routes)", log)

    async def __call__(self, scope: MutableMapping[str, Any], receive: Any, send: Any) -> None:
        if scope.get("type") != "http":
            return await self._app(scope, receive, send)
        # Frameworks run plain handlers in a pool, so the work may be on any thread.
        with Call(self._other, whole_process=True) as call:
            try:
                return await self._app(scope, receive, send)
            finally:
                call.watcher = self._watcher(scope)

    def _watcher(self, scope: MutableMapping[str, Any]) -> Watcher:
        """The route's template is known only after routing."""
        template = getattr(scope.get("route"), "path", None)
        name = f"{scope.get('method')} {template or routes.of_path(str(scope.get('path')))}"[:127]
        if name not in self._watchers and len(self._watchers) < _MAX_ROUTES:
            self._watchers[name] = Watcher(name if template else _NO_ROUTE, self._log)
            if not template:
                self._requests[name] = 0
        watcher = self._watchers.get(name, self._other)
        # A path that few asked for may be one client's secret, however plain it looks.
        if name in self._requests:
            self._requests[name] += 1
            if self._requests[name] >= routes.MIN_REQUESTS:
                watcher.name = name
        return watcher
