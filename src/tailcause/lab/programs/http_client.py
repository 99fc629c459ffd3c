"""Load for a real HTTP server, with each request's latency as the client's socket saw it."""

import json
import random
import socket
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from queue import LifoQueue
from typing import Any

from tailcause.lab.programs.common import SERVER_PORT, Knob, main, open_knobs, ready
from tailcause.lab.programs.services import USUAL_TOKENS, arrivals
from tailcause.lab.programs.work import Log

Request = tuple[str, bytes | None]  # the path, and the body of a POST

_TIMEOUT_S = 60
_SO_TIMESTAMPNS, _TIMESPEC = 35, struct.Struct("qq")
_IDLE_S = 1.5  # before any server would close a connection
_PAGE_BYTES_A_TOKEN, _TEXT_BYTES_A_TOKEN = 2000, 8
_MOST_PROMPT_TOKENS, _ANSWER_TOKENS, _VOCABULARY = 3900, 6, range(10, 250)
_HEADERS = {"Content-Type": "application/json", "Accept-Encoding": "gzip"}


class _StampedSocket(socket.socket):
    """Keeps the kernel's time of arrival of the last bytes that were read."""

    arrived = 0.0

    def recv_into(self, buffer: Any, *_: Any, **__: Any) -> int:
        size, notes, *_rest = self.recvmsg_into([buffer], socket.CMSG_SPACE(_TIMESPEC.size))
        for *_kind, stamp in notes:
            seconds, ns = _TIMESPEC.unpack(stamp)
            self.arrived = seconds + ns / 1e9
        return size


class _Link(HTTPConnection):
    """Times an exchange from its first byte out to its last byte in. The client shares a CPU with
    the recorders, and its own work and waits there are not the server's latency."""

    sent = 0.0

    def connect(self) -> None:
        self.sock = self.stamped = _StampedSocket()
        self.sock.settimeout(self.timeout)
        self.sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock.connect((self.host, self.port))

    def send(self, data: Any) -> None:
        self.sent = self.sent or time.time()
        super().send(data)

    def exchange(self, path: str, body: bytes | None) -> tuple[float, float]:
        self.sent = 0
        self.request("POST" if body else "GET", path, body, _HEADERS)
        with self.getresponse() as reply:
            reply.read()
            if reply.status != 200:
                raise HTTPException(reply.status)
        # The kernel begins to stamp packets a moment after it is first asked to.
        return self.sent, self.stamped.arrived or time.time()


def _prediction(tokens: int) -> Request:
    return "/predict/small", json.dumps({"text": "x" * (tokens * _TEXT_BYTES_A_TOKEN)}).encode()


def _page(tokens: int) -> Request:
    return f"/{tokens * _PAGE_BYTES_A_TOKEN}", None


def _completion(tokens: int) -> Request:
    """No two prompts begin alike, so no cache helps."""
    prompt = random.choices(_VOCABULARY, k=min(tokens // 2 + 1, _MOST_PROMPT_TOKENS))
    body = {"prompt": prompt, "max_tokens": _ANSWER_TOKENS, "stream": True, "ignore_eos": True}
    return "/v1/completions", json.dumps(body | {"model": "tiny", "temperature": 0}).encode()


_KINDS: dict[str, Callable[[int], Request]] = {
    "prediction": _prediction,
    "page": _page,
    "completion": _completion,
}


def _ask_for_exports(scratch: str, address: str) -> None:
    """Another user's requests, which are in no log."""
    knobs = open_knobs(scratch)
    while True:
        if knobs[Knob.OTHER_ROUTE_MS]:
            with closing(_Link(address, SERVER_PORT, _TIMEOUT_S)) as link, suppress(OSError):
                link.exchange("/export", None)
        time.sleep(0.2)


def load(scratch: str, address: str, kind: str, per_s: float, most_in_flight: int) -> None:
    """Ready once the server has answered. Arrivals beyond `most_in_flight` are not sent."""
    log, request = Log(scratch, with_spans=False), _KINDS[kind]
    links: LifoQueue[tuple[_Link, float]] = LifoQueue()
    for _ in range(most_in_flight):
        links.put((_Link(address, SERVER_PORT, _TIMEOUT_S), 0))

    def ask(link: _Link, used: float, tokens: int) -> bool:
        asked = request(tokens)
        try:
            if time.time() - used > _IDLE_S:
                link.close()
            try:
                start, used = link.exchange(*asked)
            except ConnectionError:  # the server had closed a connection that was kept alive
                link.close()
                start, used = link.exchange(*asked)
            log.add("request", start, end=used)
            return True
        except (OSError, HTTPException):
            used = 0
            return False
        finally:
            links.put((link, used))

    while not ask(*links.get(), USUAL_TOKENS):
        time.sleep(0.2)
    ready()
    threading.Thread(target=_ask_for_exports, args=[scratch, address], daemon=True).start()
    with ThreadPoolExecutor(most_in_flight) as pool, suppress(SystemExit):
        for tokens, huge_times in arrivals(scratch, per_s, seed=1):
            if not links.empty():
                pool.submit(ask, *links.get(), int(USUAL_TOKENS * huge_times) or tokens)


if __name__ == "__main__":
    main(load)
