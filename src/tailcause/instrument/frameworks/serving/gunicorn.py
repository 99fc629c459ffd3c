"""Requests of gunicorn's WSGI workers.

The app and what it returns are left as they are, since gunicorn's own hooks hand the app to the
user, and sendfile goes by the type of the result.
"""

from __future__ import annotations

import os
from _thread import _local
from collections.abc import Callable
from time import monotonic_ns
from types import ModuleType
from typing import Any

from ...interrupts import raise_if_interrupt
from ..marks import report_settings
from . import arrival, waits
from .exchange import Exchange, current, id_among, note_reply_ended, request_bytes, serve
from .patch import Guard, call_after, call_before, expect_parameters, replacing

_told: list[bool] = []


def _begin(request: Any, queued_s: float) -> Exchange | None:
    method, headers = request.method, request.headers
    if ("UPGRADE", "websocket") in headers:
        return None
    return Exchange(
        method, request_bytes(method, request.uri, headers), queued_s, id_among(headers)
    )


def _tell_settings(worker: Any) -> None:
    _told.append(True)
    config, names = getattr(worker, "cfg", None), ("max_requests", "preload_app")
    report_settings("gunicorn", {name: getattr(config, name, "") for name in names})


def _hook_worker(
    workers: Any, guard: Guard, begin: Callable[..., Exchange | None], *parameters: str
) -> None:
    def hook(name: str) -> None:
        original = getattr(workers, name)
        expect_parameters(original, "self", *parameters)

        @replacing(workers, name)
        def handle(self: Any, *args: Any, **kwargs: Any) -> Any:
            exchange = guard.attempt(begin, *args)
            if exchange and not _told:  # a process has its ring from its first span on
                guard.attempt(_tell_settings, self)
            return serve(exchange, original, self, *args, **kwargs)

    hook("handle_request")
    if hasattr(workers, "handle_http2_request"):
        hook("handle_http2_request")


def _begin_on_socket(listener: Any, request: Any, connection: Any, *_: Any) -> Exchange | None:
    return _begin(request, arrival.waited_s(connection))


def hook_sync_worker(sync: ModuleType) -> None:
    guard = Guard("gunicorn", sync)
    _hook_worker(sync.SyncWorker, guard, _begin_on_socket, "listener", "req", "client")


def hook_async_worker(base_async: ModuleType) -> None:
    """gevent's and eventlet's."""
    guard = Guard("gunicorn", base_async)
    _hook_worker(base_async.AsyncWorker, guard, _begin_on_socket, "listener_name", "req", "sock")


def hook_thread_worker(gthread: ModuleType) -> None:
    workers, guard, thread = gthread.ThreadWorker, Guard("gunicorn", gthread), _local()

    def note_pooled(worker: Any, link: Any) -> None:
        link._tailcause_pooled_ns = monotonic_ns()

    def note_taken(worker: Any, link: Any) -> None:
        link._tailcause_pooled_s = (monotonic_ns() - link._tailcause_pooled_ns) / 1e9
        # If this thread was free, any delay was in waking it.
        if getattr(thread, "free_since_ns", 0) > link._tailcause_pooled_ns:
            link._tailcause_line = f"gunicorn's --threads, with a limit of {worker.cfg.threads}"

    def note_free(*_: Any) -> None:
        thread.free_since_ns = monotonic_ns()

    def begin(request: Any, link: Any, *_: Any) -> Exchange | None:
        pooled_s = vars(link).pop("_tailcause_pooled_s", 0)
        waited_s = arrival.waited_s(link.sock, pooled_s, may_be_early=True)
        exchange = _begin(request, waited_s)
        if exchange and (what := vars(link).pop("_tailcause_line", None)):
            waits.note_line(exchange, min(pooled_s, waited_s), what)
        return exchange

    _hook_worker(workers, guard, begin, "req", "conn")
    waits.hook_primitives(gthread)
    call_before(workers, "enqueue_req", guard, note_pooled)
    call_before(workers, "handle", guard, note_taken)
    call_after(workers, "handle", guard, note_free)


def hook_replies(wsgi: ModuleType) -> None:
    replies, guard = wsgi.Response, Guard("gunicorn", wsgi)

    def note_head(reply: Any) -> None:
        if (exchange := current.get()) and not exchange.head_ns:
            exchange.reply_length = reply.response_length
            exchange.sends_head(getattr(reply, "sock", None), reply.status)

    def note_written(reply: Any, data: bytes) -> None:
        if exchange := current.get():
            exchange.reply_length = reply.response_length
            exchange.sent_head(reply.status)
            exchange.sent_body(reply.sent - exchange.reply_bytes, data)

    def note_file_begun(reply: Any, *_: Any) -> None:
        if exchange := current.get():
            exchange.sent_head()

    def note_file_sent(reply: Any, wrapper: Any) -> None:
        # What sendfile sent is not in gunicorn's own count.
        if (exchange := current.get()) and not reply.sent and reply.req.method != "HEAD":
            exchange.sent_body(reply.response_length or _bytes_left(wrapper.filelike))

    call_before(replies, "send_headers", guard, note_head)
    call_after(replies, "write", guard, note_written)
    call_before(replies, "write_file", guard, note_file_begun)
    call_after(replies, "write_file", guard, note_file_sent)
    call_after(replies, "close", guard, note_reply_ended)


def _bytes_left(file: Any) -> int:
    """gunicorn puts the file's position back."""
    try:
        return max(os.fstat(file.fileno()).st_size - os.lseek(file.fileno(), 0, os.SEEK_CUR), 0)
    except (OSError, AttributeError, ValueError) as error:
        raise_if_interrupt(error)
        return 0
