"""Lets the ranks on one node share a collector. The first to come leads, and the rest join it.

They meet at an abstract socket, which is the node's own and goes with its owner, so a shared
file system holds no lock. A rank that joins loads only the standard library.
"""

import hashlib
import json
import os
import socket
import struct
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from tailcause.model import launch

_LAUNCHERS = ("torchrun", "torch.distributed.run", "deepspeed", "accelerate")
_ANSWER_S, _TRIES = 30, 20


def is_one_of_many(command: list[str]) -> bool:
    """Whether others may be recording to the same folder, here or on other nodes."""
    is_launcher = any(os.path.basename(word) in _LAUNCHERS for word in command[:3])
    rank = launch.rank_of(0, os.environ)
    return is_launcher or (rank is not None and rank.size > 1)


def _peer(link: socket.socket) -> int | None:
    """Its pid, if it is this user's. Any user can reach an abstract socket."""
    pid, uid, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return int(pid) if uid == os.geteuid() else None


def meet(folder: Path) -> socket.socket | dict[str, str] | None:
    """The socket to lead from, the leader's variables for the job, or None to record alone."""
    # A leader in another container could not see us.
    view = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "mnt")]
    key = repr((os.geteuid(), os.path.realpath(folder), launch.job_id(os.environ), view))
    address = f"\0tailcause-{hashlib.sha256(key.encode()).hexdigest()[:32]}"
    for _ in range(_TRIES):
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(address)
            listener.listen(4096)
            return listener
        except OSError:
            listener.close()
        try:
            with socket.socket(socket.AF_UNIX) as link, link.makefile("rb") as answer:
                link.settimeout(_ANSWER_S)
                link.connect(address)
                return dict(json.loads(answer.readline())) if _peer(link) is not None else None
        except TimeoutError:
            break
        except (OSError, ValueError):  # the leader is just starting, or has just ended
            time.sleep(0.05)
    return None


class Leader:
    """The leader's side, polled like any source."""

    period_ns = 250_000_000

    def __init__(
        self, listener: socket.socket, ours: Mapping[str, str], watch: Callable[[int], None]
    ) -> None:
        self._listener, self._answer, self._watch = listener, json.dumps(ours) + "\n", watch
        self.joined: set[int] = set()
        listener.setblocking(False)

    def poll(self, now_ns: int) -> None:
        with suppress(BlockingIOError):
            while True:
                with self._listener.accept()[0] as link, suppress(OSError):
                    if pid := _peer(link):
                        self.joined.add(pid)
                        self._watch(pid)
                        link.send(self._answer.encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._listener.close()
