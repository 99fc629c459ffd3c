"""For uvicorn."""

import os

import httpx
import settings
from fastapi import FastAPI

app = FastAPI()
connections = int(settings.number("POOL"))
client = httpx.AsyncClient(limits=httpx.Limits(max_connections=connections or None), timeout=60)
settings.start_up()


@app.get("/health")
async def health() -> str:
    return "ok"


@app.get("/work")
async def work() -> str:
    settings.back_off()
    settings.remember()
    if connections:
        await client.get(os.environ["UPSTREAM"])
    return settings.compute(int(settings.number("ROUNDS")) or 4000)
