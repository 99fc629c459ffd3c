"""What the serving hooks add to a request, and how near its client's their latency is.

Run: python benchmarks/web_hooks.py

For the cost, two processes, one hooked, drive the real server's code over a loopback connection
from the server's own thread. They take turns over many short rounds, so that the machine's
changing speed hits both alike.
"""

import asyncio
import logging
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

ROUNDS, CALLS = 150, 100
REQUEST = b"GET /%s/7 HTTP/1.1\r\nHost: a\r\nUser-Agent: b\r\nAccept: */*\r\n\r\n"
TESTS = Path(__file__).parent.parent / "tests"
RUN = [sys.executable, "-m", "tailcause", "run", "--no-ebpf", "-o"]


def connected() -> tuple[socket.socket, socket.socket]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(listener.getsockname())
        server = listener.accept()[0]
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return client, server


def uvicorn_round(path: bytes, new_loop: Callable[[], Any]) -> Callable[[], None]:
    import uvicorn
    from fastapi import FastAPI
    from uvicorn.server import ServerState

    app = FastAPI()

    @app.get("/async/{number}")
    async def on_the_loop(number: int) -> str:
        return "end"

    @app.get("/def/{number}")
    def in_a_thread(number: int) -> str:
        return "end"

    config, loop = uvicorn.Config(app, access_log=False, log_level="error"), new_loop()
    config.load()
    client, server = connected()
    client.setblocking(False)
    protocol = config.http_protocol_class(config, ServerState(), {}, loop)  # type: ignore[call-arg]
    loop.run_until_complete(loop.connect_accepted_socket(lambda: protocol, server))

    async def ask() -> None:
        for _ in range(CALLS):
            client.send(REQUEST % path)
            while not (await loop.sock_recv(client, 4096)).endswith(b'"end"'):
                pass

    return lambda: loop.run_until_complete(ask())


def bare_round() -> Callable[[], None]:
    """The ASGI hook with no server's or framework's code between its calls, so with warm caches."""
    from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

    async def app(scope: Any, receive: Any, send: Any) -> None:
        await send({"type": "http.response.start", "headers": [(b"content-length", b"3")]})
        await send({"type": "http.response.body", "body": b"end"})

    async def send(message: Any) -> None:
        pass

    sockets, headers = connected(), [(b"host", b"a"), (b"user-agent", b"b"), (b"accept", b"*/*")]
    cycle: Any = SimpleNamespace(
        scope={"type": "http", "method": "GET", "raw_path": b"/7", "headers": headers},
        transport=SimpleNamespace(is_closing=bool, get_extra_info={"socket": sockets[1]}.get),
        sockets=sockets,
        receive=None,
        send=send,
        response_started=True,
        response_complete=True,
    )

    async def ask() -> None:
        for _ in range(CALLS):
            await RequestResponseCycle.run_asgi(cycle, app)

    loop = asyncio.new_event_loop()
    return lambda: loop.run_until_complete(ask())


def gunicorn_round() -> Callable[[], None]:
    from flask import Flask
    from gunicorn import config, glogging
    from gunicorn.workers import gthread

    app, settings = Flask("app"), config.Config()
    app.add_url_rule("/def/<int:number>", "item", lambda number: "end")
    worker = gthread.ThreadWorker(0, 0, [], None, 30, settings, glogging.Logger(settings))
    worker.wsgi = app
    client, server = connected()
    link = gthread.TConn(settings, server, server.getpeername(), server.getsockname())
    worker.tpool = InlinePool()

    def ask() -> None:
        for _ in range(CALLS):
            client.send(REQUEST % b"def")
            worker.enqueue_req(link)
            while not client.recv(4096).endswith(b"end"):
                pass

    return ask


class InlinePool:
    """Leaves out the handing over between threads, which varies by more than the hooks cost."""

    def submit(self, function: Callable[..., Any], *args: Any) -> "InlinePool":
        function(*args)
        return self

    def add_done_callback(self, callback: object) -> None:
        pass


def engine_round() -> Callable[[], None]:
    sys.path.append(str(TESTS))
    import vllm_stand_in as core

    core.time = type("Clock", (), {"monotonic": float, "sleep": float})  # type: ignore[assignment]
    if hooks := sys.modules.get("_tailcause_run.instrument.frameworks"):
        hooks.connect("vllm", f"{hooks.__name__}.serving.engine_steps.hook_vllm", core)
    engine = core.EngineCoreProc(is_async=True)
    return lambda: engine.run_busy_loop([(1, 0)] * CALLS)


CASES: dict[str, Callable[[], Callable[[], None]]] = {
    "FastAPI async def, uvicorn, uvloop": lambda: uvicorn_round(
        b"async", __import__("uvloop").new_event_loop
    ),
    "FastAPI async def, uvicorn, asyncio": lambda: uvicorn_round(b"async", asyncio.new_event_loop),
    "FastAPI def, uvicorn, uvloop": lambda: uvicorn_round(
        b"def", __import__("uvloop").new_event_loop
    ),
    "Flask, gunicorn gthread": gunicorn_round,
    "ASGI hook alone, in a tight loop": bare_round,
    "vLLM step (stand-in engine)": engine_round,
}


def take_turns(case: str) -> None:
    """Prints the CPU time of a call, in microseconds, for each line that it is given."""
    logging.disable()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    one_round = CASES[case]()
    for _ in sys.stdin:
        start_ns = time.process_time_ns()
        one_round()
        print((time.process_time_ns() - start_ns) / CALLS / 1000, flush=True)


def cost(case: str, folder: str) -> None:
    command = [sys.executable, __file__, case]
    options: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with (
        subprocess.Popen(
            [*RUN, f"{folder}/r", "--", *command], stderr=subprocess.DEVNULL, **options
        ) as hooked,
        subprocess.Popen(command, **options) as plain,
    ):

        def turn(process: Any) -> float:
            process.stdin.write(b"\n")
            return float(process.stdout.readline())

        pairs = [(turn(hooked), turn(plain)) for _ in range(ROUNDS)][ROUNDS // 10 :]
        hooked.communicate()
    low, median, high = statistics.quantiles([us - base_us for us, base_us in pairs])
    ratio = statistics.median(us / base_us for us, base_us in pairs)
    print(f"{case:38} {median:5.1f} us (quartiles {low:.1f} to {high:.1f}), {ratio:.2f}x")


def latency(name: str, arguments: str, at_once: int, folder: str) -> None:
    from tailcause.store import reader

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = ["sh", "-c", 'echo $$; exec "$@"', "-", sys.executable, *arguments.format(port).split()]

    def ask(path: str) -> float:
        link = HTTPConnection("127.0.0.1", port, timeout=30)
        link.connect()
        start_ns = time.monotonic_ns()
        link.request("GET", path)
        link.getresponse().read()
        end_ns = time.monotonic_ns()
        link.close()
        return (end_ns - start_ns) / 1e6

    with subprocess.Popen(
        [*RUN, f"{folder}/r", "--", *job],
        cwd=TESTS,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as run:
        assert run.stdout
        pid = int(run.stdout.readline())
        try:
            for _ in range(300):
                try:
                    ask("/")
                    break
                except ConnectionError:
                    time.sleep(0.1)
            with ThreadPoolExecutor(at_once) as pool:
                client_ms = statistics.median(pool.map(ask, ["/items/1"] * 100))
        finally:
            os.kill(pid, signal.SIGTERM)
            run.communicate()
    spans = reader.read(Path(folder, "r"))["spans"][1:]
    ours_ms = statistics.median((spans["end_ns"] - spans["start_ns"]) / 1e6)
    print(
        f"{name}, {at_once} at once".ljust(38),
        f"{len(spans)} of 100 requests, median {ours_ms:.1f} ms, the client's {client_ms:.1f} ms",
    )


def main() -> None:
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            cost(case, folder)
    servers = {
        "uvicorn": "-m uvicorn --port {} --no-access-log --factory web_apps:fastapi_app",
        "gunicorn sync": "-m gunicorn -b 127.0.0.1:{} web_apps:flask_app()",
        "gunicorn gthread": "-m gunicorn -b 127.0.0.1:{} --threads 2 web_apps:flask_app()",
    }
    for name, arguments in servers.items():
        for at_once in (1, 8):
            with tempfile.TemporaryDirectory() as folder:
                latency(name, arguments, at_once, folder)


if __name__ == "__main__":
    take_turns(sys.argv[1]) if sys.argv[1:] else main()
