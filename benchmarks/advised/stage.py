"""Records one run of a program, with its load, its neighbour and its quota."""

import asyncio
import os
import random
import signal
import socket
import sys
import time
from pathlib import Path

from advised.cases import Settings

from tailcause.lab.programs import unedited
from tailcause.lab.rig import Rig, Unavailable, open_rig

HERE = Path(__file__).parent
SHOP = Path(unedited.__path__[0]) / "shop.py"
LENGTH_S, UPSTREAM_S, DEMO_REQUESTS, QUOTA_PERIOD_US = 6, 0.028, 120, 100_000
TAILCAUSE = [sys.executable, "-m", "tailcause"]


def record(program: str, settings: Settings, seed: int, recording: Path) -> None:
    with open_rig(90) as rig, socket.create_server(("127.0.0.1", 0)) as upstream:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        rig.environment = {name: str(x) for name, x in settings.items() if name.isupper()} | {
            "PYTHONPATH": str(HERE),
            "PID_FILE": str(rig.scratch / "pid"),
            "UPSTREAM": f"http://127.0.0.1:{upstream.getsockname()[1]}/",
            "LENGTH_S": str(LENGTH_S),
            "OTHER_CPU": str(rig.other_cpu),
            "OMP_NUM_THREADS": "1",
        }
        if words := str(settings.get("neighbour", "")).split():
            cpus = [int(settings.get("neighbour_cpu", rig.job_cpu))]
            rig.start([sys.executable, str(HERE / "neighbour.py"), *words], cpus=cpus)
        is_free = "all_cpus" in settings or program in ("wsgiref", "cuda", "ranks")
        cpus = rig.allowed_cpus if is_free else [rig.job_cpu]
        groups = [quota(rig, float(settings["cores"]))] if "cores" in settings else []
        job = rig.bounded(command(program, settings, port), cpus=cpus, groups=groups)
        words = [*TAILCAUSE, "run", "-o", str(recording), "--", *job]
        if program == "cuda":
            words = [*TAILCAUSE, "lab", "stand-in", "--", *words]
        run = rig.start(words, is_chatty=program != "wsgiref")
        if program == "wsgiref":
            port = int(run.popen.stdout.readline())
            asyncio.run(client(port, DEMO_REQUESTS))
        elif program in ("gunicorn", "uvicorn"):
            asyncio.run(load(port, upstream, settings, random.Random(seed)))
            os.kill(run.pid, signal.SIGTERM)  # `run` passes it on
        run.popen.wait()
        if not (recording / "finished").exists():
            raise Unavailable(f"{program} was not recorded: {run.last_error()}")


def command(program: str, settings: Settings, port: int) -> list[str]:
    python, train = sys.executable, str(HERE / "train.py")
    flags = [
        f"--{x}={settings[x]}" for x in ("workers", "threads", "max-requests") if x in settings
    ]
    return {
        "wsgiref": [python, str(SHOP), str(DEMO_REQUESTS), str(settings.get("PAUSE_MS"))],
        "gunicorn": [python, "-m", "gunicorn", "flask_app:app", f"--bind=127.0.0.1:{port}", *flags],
        "uvicorn": [python, "-m", "uvicorn", "fastapi_app:app", f"--port={port}"],
        "pytorch": [python, train],
        "cuda": ["python", train],
        "ranks": [python, "-m", "torch.distributed.run", "--nproc-per-node=2",
                  "--master-addr=127.0.0.1", f"--master-port={port}", train],
    }[program]  # fmt: skip


def quota(rig: Rig, cores: float) -> Path:
    group, quota_us = rig.cgroup("cpu"), int(cores * QUOTA_PERIOD_US)
    (group.folder / ("cpu.max" if group.is_v2 else "cpu.cfs_quota_us")).write_text(str(quota_us))
    return group.folder


async def get(port: int, path: str = "/work") -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"GET {path} HTTP/1.1\r\nHost: shop\r\nConnection: close\r\n\r\n".encode())
    await reader.read()
    writer.close()


async def client(port: int, most: int = sys.maxsize) -> None:
    end = time.monotonic() + LENGTH_S
    while (most := most - 1) >= 0 and time.monotonic() < end:
        await get(port)


async def reply_late(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    await reader.readuntil(b"\r\n\r\n")
    await asyncio.sleep(UPSTREAM_S)
    writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nok")
    writer.close()


async def load(port: int, upstream: socket.socket, settings: Settings, dice: random.Random) -> None:
    """A fixed number of clients, or else requests that come at random whatever the server does."""
    async with await asyncio.start_server(reply_late, sock=upstream), asyncio.timeout(60):
        while True:
            try:
                await get(port, "/health")
                break
            except OSError:
                await asyncio.sleep(0.05)
        await asyncio.sleep(0.5 * int(settings.get("workers", 1)))  # until all have started
        async with asyncio.TaskGroup() as tasks:
            for _ in range(int(settings.get("clients", 0))):
                tasks.create_task(client(port))
            due = time.monotonic()
            end = due + LENGTH_S * ("per_s" in settings)
            while due < end:
                await asyncio.sleep(due - time.monotonic())
                tasks.create_task(get(port))
                due += dice.expovariate(float(settings["per_s"]))
