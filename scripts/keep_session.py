"""Makes a lab session small and anonymous enough to commit.

Usage: python scripts/keep_session.py lab-DIR/NN-WORKLOAD tests/sessions/NAME
"""

import gzip
import shutil
import sys
from pathlib import Path

from tailcause.lab import runner
from tailcause.lab.blind import blind
from tailcause.store import reader, writer


def keep(source: Path, target: Path) -> None:
    for recording in source.glob("*.rec"):
        out = writer.Writer(target / recording.name)
        out.append(blind(reader.read(recording)))
        out.close()
    (target / f"{runner.LOG}.gz").write_bytes(gzip.compress((source / runner.LOG).read_bytes()))
    shutil.copy(source / runner.LABELS, target)


if __name__ == "__main__":
    keep(*map(Path, sys.argv[1:]))
