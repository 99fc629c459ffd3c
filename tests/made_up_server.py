"""A server's telemetry by hand: one thread that serves random arrivals in turn."""

import numpy as np
from made_up import JOB, WALL_NS, Story

from tailcause.model.notes import Exit
from tailcause.model.rows import table
from tailcause.model.states import State
from tailcause.model.tables import MS, SECOND, SPANS, Failure, SpanSource

MASTER = 90


class Server(Story):
    def __init__(self, per_s=40, work_ms=10, seed=0, source="ebpf", has_sites=False):
        super().__init__(source, has_sites)
        self._noise = np.random.default_rng(seed)
        self.per_s, self.work_ms, self.due_ns = per_s, work_ms, self.now_ns
        self._stuck = []
        self.task(MASTER, "job", is_target=True)
        self.start_worker(JOB)

    @property
    def unix(self):
        return (WALL_NS + self.now_ns) / SECOND

    def start_worker(self, pid):
        self.task(pid, "job", is_target=True, parent_pid=MASTER, started_ns=self.now_ns)
        self.pid = pid
        return self

    def end_worker(self, **how):
        self.sink.note(Exit(self.now_ns, self.pid, **how))
        return self

    def _arrivals(self, seconds, per_s):
        until_ns = self.due_ns + int(seconds * SECOND)
        count = self._noise.poisson(seconds * (per_s or self.per_s))
        times_ns = np.sort(self._noise.integers(self.due_ns, until_ns, count))
        self.due_ns = until_ns
        return times_ns.tolist()

    def _spend(self, until_ns, state, *who):
        if until_ns > self.now_ns:
            self.book(self.pid, self.now_ns, until_ns, state, *who)
            self.now_ns = until_ns

    def _columns(self, **more):
        return {"pid": self.pid, "tid": self.pid, "source": SpanSource.REQUEST_HOOK} | more

    def serve(self, seconds, *more, per_s=0, errors=0.0, name="POST /a"):
        """`more` are parts of each request, as a story's steps have them."""
        for due_ns in self._arrivals(seconds, per_s):
            self._spend(due_ns, State.NETWORK)
            columns = self._columns(queue_ns=self.now_ns - due_ns, reply_bytes=1)
            for state, ms, *who in ((State.RUNNING, self.work_ms), *more):
                ns = int(ms * MS * self._noise.lognormal(0, 0.1))
                self._spend(self.now_ns + ns, state, *who)
            if self._noise.random() < errors:
                columns |= {"failed": 1, "failure": Failure.ERROR}
            self.sink.add_span(name, due_ns, self.now_ns, **columns)
        self._spend(self.due_ns, State.NETWORK)
        return self

    def idle(self, seconds):
        self.due_ns += int(seconds * SECOND)
        self._spend(self.due_ns, State.NETWORK)
        return self

    def hang(self, seconds):
        """Requests come, and stay."""
        self._stuck += self._arrivals(seconds, 0)
        self._spend(self.due_ns, State.ASLEEP)
        edges = {"start_ns": np.array(self._stuck), "end_ns": self.now_ns, "size": np.nan}
        columns = self._columns(name=self.sink.number("span", "POST /a"))
        self.sink.add("open_spans", table(SPANS, len(self._stuck), **edges, **columns))
        return self

    def watched(self, live, seconds, act=None):
        """Feeds half seconds of `act`, and returns each update with the time at which it came."""
        updates = []
        for _ in range(int(seconds * 2)):
            (act or self.serve)(0.5)
            live.add(self.now_ns, self.telemetry())
            updates += [(self.unix, update) for update in live.updates(self.now_ns)]
        return updates
