"""For gunicorn."""

import os
import time
from urllib.request import urlopen

import settings
from flask import Flask
from sqlalchemy import QueuePool, create_engine, event, text

app = Flask(__name__)
pool_size = int(settings.number("POOL"))
engine = create_engine("sqlite://", poolclass=QueuePool, pool_size=pool_size, max_overflow=0,
                       connect_args={"check_same_thread": False})  # fmt: skip
# SQLite is in the process, so a query is made to wait as long as one to a server would.
event.listen(engine, "connect", lambda link, _: link.create_function("wait", 1, time.sleep))
settings.start_up()


@app.get("/health")
def health() -> str:
    return "ok"


@app.get("/work")
def work() -> str:
    settings.back_off()
    if pool_size:
        with engine.connect() as link:
            link.execute(text("select wait(0.03)"))
    if settings.number("CALLS"):
        with urlopen(os.environ["UPSTREAM"]) as reply:
            reply.read()
    return settings.compute(int(settings.number("ROUNDS")) or 4000)
