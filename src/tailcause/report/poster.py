"""Posts updates as JSON. A dead receiver costs a bounded queue, and never holds up the agent."""

import queue
import threading
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPException

from tailcause._http import host_of
from tailcause.model.updates import Update

_MAX_PENDING, _TIMEOUT_S = 200, 5
_RETRY_AFTER_S = (1, 5, 0)


class Poster:
    def __init__(
        self, url: str, encode: Callable[[Update], str], on_drop: Callable[[], None]
    ) -> None:
        host_of(url)
        self._url, self._encode, self._on_drop = url, encode, on_drop
        self._queue: queue.Queue[Update | None] = queue.Queue(_MAX_PENDING)
        self._thread = threading.Thread(target=self._run, name="poster", daemon=True)
        self._thread.start()

    def publish(self, update: Update) -> None:
        try:
            self._queue.put_nowait(update)
        except queue.Full:
            self._on_drop()

    def close(self) -> None:
        with suppress(queue.Full):
            self._queue.put_nowait(None)
            self._thread.join(_TIMEOUT_S)

    def _run(self) -> None:
        while update := self._queue.get():
            body = self._encode(update).encode()
            for pause_s in _RETRY_AFTER_S:
                request = urllib.request.Request(
                    self._url, body, {"Content-Type": "application/json"}
                )
                with (
                    suppress(OSError, HTTPException, ValueError),
                    urllib.request.urlopen(request, timeout=_TIMEOUT_S),
                ):
                    break
                time.sleep(pause_s)
            else:
                self._on_drop()
