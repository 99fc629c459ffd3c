"""An asyncio server under open-loop load. Requests overlap on one thread, with no queue time."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from tailcause.lab.programs.common import PEER_PORT, SERVER_PORT, main, ready
from tailcause.lab.programs.work import REQUEST, Log, Work, compute, grow_up

_CONNECTIONS, _MAX_IN_FLIGHT = 8, 30
_QUERY_BYTES, _CONTEXT_BYTES = 4000, 48_000

Link = tuple[asyncio.StreamReader, asyncio.StreamWriter]


async def _serve(work: Work, log: Log, peer: str) -> None:
    loop, disk_thread = asyncio.get_running_loop(), ThreadPoolExecutor(1)
    links: asyncio.Queue[Link] = asyncio.Queue()
    for _ in range(_CONNECTIONS):
        links.put_nowait(await asyncio.open_connection(peer, PEER_PORT))
    in_flight: set[asyncio.Task[None]] = set()

    async def answer(tokens: int) -> None:
        with log.timed("answer", tokens):
            reader, writer = await links.get()
            writer.write(REQUEST.pack(_QUERY_BYTES, _CONTEXT_BYTES) + bytes(_QUERY_BYTES))
            await reader.readexactly(_CONTEXT_BYTES)
            links.put_nowait((reader, writer))
            await loop.run_in_executor(disk_thread, work.read, 3, 24)
            compute(tokens / 25)
            work.obey_knobs()

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while True:
            tokens = REQUEST.unpack(await reader.readexactly(REQUEST.size))[1]
            if len(in_flight) < _MAX_IN_FLIGHT:
                task = asyncio.create_task(answer(tokens))
                in_flight.add(task)
                task.add_done_callback(in_flight.discard)

    server = await asyncio.start_server(accept, "0.0.0.0", SERVER_PORT)
    ready()
    await server.serve_forever()


def server(folder: str, scratch: str, peer: str) -> None:
    """Each request asks a service, reads files on a helper thread, and computes on the loop."""
    work = Work(folder, scratch)
    work.warm_cache()
    grow_up(scratch)
    asyncio.run(_serve(work, Log(scratch), peer))


if __name__ == "__main__":
    main(server)
