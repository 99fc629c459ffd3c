"""Results go to standard output, and everything else to standard error."""

import json
import sys
from contextlib import suppress


def say(text: str) -> None:
    from tailcause.report.terminal import plain

    with suppress(OSError):  # a closed terminal must not end a recording
        print(f"tailcause: {plain(text)}", file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))
