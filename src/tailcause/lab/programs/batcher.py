"""A dynamic batcher: one engine thread serves whatever has arrived, from a memory-mapped table."""

import mmap
import os
import queue
import random
import socket
import threading

import numpy as np

from tailcause.lab.programs.common import SERVER_PORT, main, ready
from tailcause.lab.programs.work import (
    BLOCK_BYTES,
    DATASET_BYTES,
    REQUEST,
    Log,
    Work,
    grow_up,
    receive,
)

_MAX_BATCH, _MAX_WAITING, _WIDTH = 4, 30, 256
_LOOKUPS_PER_REQUEST = 24


def _engine(work: Work, log: Log, table: mmap.mmap, requests: "queue.SimpleQueue[int]") -> None:
    chance, weights = random.Random(0), np.ones((_WIDTH, _WIDTH), np.float32) / _WIDTH
    while True:
        batch = [requests.get()]
        while len(batch) < _MAX_BATCH and not requests.empty():
            batch.append(requests.get())
        with log.timed("batch", sum(batch)):
            work.exchange(2_000 * len(batch), 24_000)
            work.read(2, 0)
            for _ in range(_LOOKUPS_PER_REQUEST * len(batch)):
                at = chance.randrange(DATASET_BYTES // BLOCK_BYTES) * BLOCK_BYTES
                table[at : at + BLOCK_BYTES : 2 * mmap.PAGESIZE]
            hidden = np.ones((sum(batch), _WIDTH), np.float32)
            for _ in range(12):
                hidden = np.tanh(hidden @ weights)
            work.obey_knobs()


def server(folder: str, scratch: str, peer: str) -> None:
    work = Work(folder, scratch, peer)
    work.warm_cache()
    table = mmap.mmap(os.open(f"{folder}/cached", os.O_RDONLY), 0, prot=mmap.PROT_READ)
    table.madvise(mmap.MADV_RANDOM)
    grow_up(scratch)
    requests: queue.SimpleQueue[int] = queue.SimpleQueue()
    threading.Thread(
        target=_engine, args=[work, Log(scratch), table, requests], daemon=True
    ).start()
    with socket.create_server(("", SERVER_PORT)) as listener:
        ready()
        link = listener.accept()[0]
        while True:
            tokens = REQUEST.unpack(receive(link, REQUEST.size))[1]
            if requests.qsize() < _MAX_WAITING:
                requests.put(tokens)


if __name__ == "__main__":
    main(server)
