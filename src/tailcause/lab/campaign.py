"""A whole lab run. It goes on until each cause has had enough faults that did harm."""

import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from tailcause.lab import harm, plan, runner
from tailcause.lab.plan import Kind, Session

_MAX_ROUNDS = 4


class Campaign:
    """Only latency decides whether more trials are run. No diagnosis is made until the end."""

    def __init__(
        self,
        folder: Path,
        seed: int,
        say: Callable[[str], None],
        is_live: bool = False,
        traces: Sequence[Path] = (),
    ) -> None:
        self._traces = traces
        self._folder, self._say, self._is_live = folder, say, is_live
        self._chance = random.Random(seed)
        self._sessions = 0
        self._tried: Counter[Kind] = Counter()
        self._harmful: Counter[Kind] = Counter()

    def run(
        self, workloads: list[str], causes: list[str], trials: int, pairs: int, control_s: float
    ) -> None:
        choices = plan.options(workloads, causes)
        sessions = plan.singles(self._chance, choices, dict.fromkeys(choices, trials))
        if "loop" in workloads:
            sessions += plan.pairs(self._chance, pairs)
            sessions += [plan.warm_up()] if trials and ("application", False) in choices else []
        self._run_all(sessions + plan.controls(self._chance, workloads, control_s))
        for _ in range(_MAX_ROUNDS - 1):
            counts = {
                kind: math.ceil(
                    (trials - self._harmful[kind]) / max(self._harmful[kind] / tried, 0.4)
                )
                for kind, tried in self._tried.items()
                if self._harmful[kind] < trials
            }
            self._run_all(plan.singles(self._chance, choices, counts))

    def _run_all(self, sessions: list[Session]) -> None:
        sessions = plan.among_jobs(sessions, self._traces)
        for number, session in enumerate(sessions):
            left_s = sum(map(runner.length_s, sessions[number:]))
            left = f"about {left_s / 60:.0f} min left in this round"
            what = "a control" if session.is_control else f"{len(session.trials)} trials"
            self._say(f"[{number + 1}/{len(sessions)}] {session.workload}: {what}; {left}.")
            self._sessions += 1
            folder = self._folder / f"{self._sessions:02d}-{session.workload}"
            with runner.skipping(self._folder, f"{session.workload}, {what}", self._say):
                runner.run_session(session, folder, self._say, self._is_live)
                self._count(folder, session.workload)

    def _count(self, folder: Path, workload: str) -> None:
        log, trials = harm.read_log(folder / runner.LOG), runner.read_labels(folder)[1]
        for trial in trials:
            if len(trial.faults) == 1:
                kind = plan.kind(workload, trial.faults[0])
                self._tried[kind] += 1
                self._harmful[kind] += harm.lost_ms(log, trial, trials)[1]
