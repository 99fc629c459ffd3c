"""What a case sets in a program. Changing one stands for the edit that the advice asks for."""

import gc
import hashlib
import os
import time
from pathlib import Path


def number(name: str) -> float:
    return float(os.environ.get(name, 0))


def compute(rounds: int = 4000) -> str:
    """A millisecond or two."""
    return hashlib.pbkdf2_hmac("sha256", b"basket", b"salt", rounds).hex()


def back_off() -> None:
    if pause_ms := number("PAUSE_MS"):
        time.sleep(pause_ms / 1000)


_catalogue: list[object] = []
_recent: list[object] = []


def start_up() -> None:
    _catalogue.extend({"id": n, "tags": [n]} for n in range(int(number("OBJECTS"))))
    compute(int(number("LOAD_ROUNDS")) or 1)
    if number("FREEZE"):
        gc.freeze()
    Path(os.environ["PID_FILE"]).write_text(str(os.getpid()))


def remember() -> None:
    """A cache that fills and is emptied, so that objects live long enough for full collections."""
    _recent.extend([n] for n in range(int(number("CACHED"))))
    if len(_recent) > 10 * number("CACHED"):
        _recent.clear()
