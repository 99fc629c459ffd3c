"""Reads the table that `nvidia-smi` prints by default, once or with `-l`."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa

from tailcause.importers.sheet import Sheet, given

_PART = re.compile(
    r"(?m)(?P<timestamp>[A-Z][a-z]{2} [A-Z][a-z]{2} +\d\d? \d\d:\d\d:\d\d \d{4})"
    r"|^ *\| +(?P<index>\d{1,3}) [^|\n]*\|[^|\n]*\|[^|\n]*\| *\n+"
    r" *\| *\S+ +(?P<temperature_gpu>\S+) +\S+ +"
    r"(?P<power_draw>[^\s|]+) */ +(?P<power_limit>[^\s|]+)"
    r" *\| *(?:(?P<memory_used>\d+)MiB)?[^|\n]*\| +(?P<utilization_gpu>\d+%|N/A|ERR!)"
)


def read(path: Path, text: str) -> Sheet | None:
    """None if this is some other kind of file. Each table has its date above it."""
    rows, lines, date, line, counted_to = [], [], None, 1, 0
    for found in _PART.finditer(text) if "GPU-Util" in text else ():
        line, counted_to = line + text.count("\n", counted_to, found.start()), found.start()
        date = found["timestamp"] or date
        if found["index"]:
            rows.append(found.groupdict() | {"timestamp": date})
            lines.append(line)
    names = [name for name in _PART.groupindex if date or name != "timestamp"]
    columns = (
        (name, pa.array([None if x[name] == "ERR!" else x[name] for x in rows], pa.string()))
        for name in names
    )
    return Sheet(path, given(columns), np.array(lines)) if rows else None
