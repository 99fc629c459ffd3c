"""What a workload talks to: a remote service, a client, and a FUSE mount."""

import random
import socket
import stat
import threading
import time
from contextlib import suppress
from typing import Any

from tailcause.lab.programs.common import PEER_PORT, SERVER_PORT, Knob, main, open_knobs, ready
from tailcause.lab.programs.work import REQUEST, connect, receive


def peer(scratch: str) -> None:
    knobs = open_knobs(scratch)

    def serve(link: socket.socket) -> None:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with link, suppress(ConnectionError):
            while True:
                sent_bytes, reply_bytes = REQUEST.unpack(receive(link, REQUEST.size))
                receive(link, sent_bytes)
                if delay_ms := knobs[Knob.PEER_DELAY_MS]:
                    time.sleep(delay_ms / 1000)
                link.sendall(bytes(reply_bytes))

    with socket.create_server(("", PEER_PORT)) as listener:
        ready()
        while True:
            threading.Thread(target=serve, args=[listener.accept()[0]], daemon=True).start()


def client(scratch: str, address: str, per_s: float, seed: int) -> None:
    """Open-loop load: requests arrive at random, whether or not earlier ones are done."""
    chance, knobs = random.Random(seed), open_knobs(scratch)
    link = connect(address, SERVER_PORT)
    ready()
    due = time.monotonic()
    with suppress(ConnectionError):
        while True:
            due += chance.expovariate(per_s + knobs[Knob.EXTRA_REQUESTS_PER_S])
            time.sleep(max(due - time.monotonic(), 0))
            link.sendall(REQUEST.pack(0, min(int(chance.lognormvariate(4, 0.6)) + 1, 400)))


def mount(scratch: str, point: str) -> None:
    import mfusepy

    knobs = open_knobs(scratch)

    class OneFile(mfusepy.Operations):  # type: ignore[misc]
        use_ns = True

        def init(self, path: str) -> None:
            ready()

        def getattr(self, path: str, handle: Any = None) -> dict[str, int]:
            return {
                "st_mode": (stat.S_IFDIR if path == "/" else stat.S_IFREG) | 0o500,
                "st_size": 4096,
            }

        def read(self, path: str, size: int, offset: int, handle: Any) -> bytes:
            if delay_ms := knobs[Knob.MOUNT_DELAY_MS]:
                time.sleep(delay_ms / 1000)
            return bytes(size)

    mfusepy.FUSE(OneFile(), point, foreground=True, nothreads=True, direct_io=True)


if __name__ == "__main__":
    main(peer, client, mount)
