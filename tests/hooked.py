"""Runs a job with the hooks in it, and reads its rings as a recorder would."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from tailcause.collect.pystacks.source import PythonStacks
from tailcause.collect.sink import Sink
from tailcause.collect.slow_processes import SlowProcesses
from tailcause.collect.spans.ring_reader import RingReader
from tailcause.collect.spans.rings import Mailbox
from tailcause.instrument import ring
from tailcause.model.coverage import Topic
from tailcause.model.notes import Rank
from tailcause.model.tables import Activity
from tailcause.model.telemetry import Telemetry

INJECT = os.path.join(os.path.dirname(ring.__file__), "inject")


@dataclass
class Seen:
    """What the rings held, and what the job printed as its last line."""

    telemetry: Telemetry
    notice: str
    said: object
    stderr: str
    period_ns: tuple = (0, 1 << 62)

    def part(self, name):
        """For a job that prints {name: {"period_ns": ..., ...}}, as `jobs/parts.py` does."""
        said = self.said[name]
        return Seen(self.telemetry, self.notice, said["result"], self.stderr, said["period_ns"])

    def rows(self, table):
        rows = self.telemetry[table]
        rows = rows[(rows["end_ns"] >= self.period_ns[0]) & (rows["end_ns"] <= self.period_ns[1])]
        return np.sort(rows, order="start_ns")

    def names(self, table="spans"):
        return [self.telemetry.label("span", number) for number in self.rows(table)["name"]]

    @property
    def counts(self):
        return dict(Counter(self.names()))

    def spans(self, name):
        return self.rows("spans")[[each == name for each in self.names()]]

    def ms(self, name):
        spans = self.spans(name)
        return (spans["end_ns"] - spans["start_ns"]) / 1e6

    def activities(self, kind):
        rows = self.rows("activities")
        return rows[rows["kind"] == kind]

    def within_ms(self, kind, name):
        """For each span of that name, its time in that activity."""
        spans, rows = self.spans(name)[:, None], self.activities(kind)
        ends_ns = np.minimum(spans["end_ns"], rows["end_ns"])
        return (ends_ns - np.maximum(spans["start_ns"], rows["start_ns"])).clip(0).sum(1) / 1e6

    @property
    def compiled(self):
        return [
            self.telemetry.label("stack", n) for n in self.activities(Activity.COMPILING)["value"]
        ]

    @property
    def ranks(self):
        return sorted((note.rank, note.size) for note in self.telemetry.all(Rank))


def _command(arguments, python=sys.executable):
    return [python, *map(str, arguments)]


def _last_line(output):
    return json.loads(output.splitlines()[-1]) if output else None


def plain(*arguments, cwd):
    done = subprocess.run(_command(arguments), cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return _last_line(done.stdout)


def hooked(*arguments, cwd, python=sys.executable, **variables):
    sink, mailbox, readers = Sink(), Mailbox(), []

    def views():
        return {a.pid: [b.view for b in readers if b.pid == a.pid] for a in readers}

    stacks = PythonStacks(sink, SlowProcesses(), views, lambda pid: os.open(f"/proc/{pid}/mem", 0))
    paths = os.pathsep.join(filter(None, [INJECT, variables.pop("PYTHONPATH", "")]))
    env = os.environ | variables | {ring.SOCKET_VARIABLE: mailbox.name, "PYTHONPATH": paths}
    deadline_s, output = time.monotonic() + 300, None
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(_command(arguments, python), cwd=cwd, env=env, **pipes) as job:
        try:
            while output is None:
                assert time.monotonic() < deadline_s, "the job did not end"
                with suppress(subprocess.TimeoutExpired):
                    output = job.communicate(timeout=0.05)
                readers += [RingReader(fd, pid, sink, 0) for fd, pid in mailbox.receive()]
                for source in (*readers, stacks):
                    source.poll(time.monotonic_ns())
        finally:
            job.kill()
            for each in (stacks, *readers, mailbox):
                each.close()
    assert job.returncode == 0, output[1]
    notice = sink.blind_spots.get(Topic.HOOKS, "")
    return Seen(sink.take(), notice, _last_line(output[0]), output[1])
