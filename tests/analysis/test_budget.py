"""Budgets, and the advice that quotes a job's settings."""

import io
from dataclasses import replace

import numpy as np
import pytest
from made_up import JOB, WORKER, Story, diagnosed

import tailcause
from tailcause import pipeline
from tailcause.analysis.node import Options
from tailcause.analysis.queries.budget import intervals
from tailcause.analysis.queries.budget.ranks import without_planned_lateness
from tailcause.analysis.queries.singles import Wanted
from tailcause.model.budgets import Budget, Item
from tailcause.model.notes import Settings, Task
from tailcause.model.result import Result
from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.model.tables import MS, SECOND, Activity, Fetched, SpanSource
from tailcause.model.verdicts import Basis, EvidenceKind, JobId, LateRank, Part
from tailcause.report import lead, terminal

HOOKED = {"pid": JOB, "tid": JOB, "source": SpanSource.STEP_HOOK}


class Training(Story):
    """It starts for 5 s, and counts its steps from 1,000."""

    def __init__(self, **settings):
        super().__init__()
        self.sink.note(Task(0, JOB, JOB, "job", "job", JOB, is_target=True, started_ns=1))
        self.now_ns, self.done = 0, 0
        self.spend(State.IMPORT, 5000)
        for of, values in settings.items():
            self.sink.note(Settings(0, JOB, of, {k: str(v) for k, v in values.items()}))

    def spend(self, state, ms, *rest):
        start_ns = self.now_ns
        self.now_ns += int(ms * MS * self._noise.uniform(0.99, 1.01))
        self.book(JOB, start_ns, self.now_ns, state, *rest)
        return start_ns

    def mark(self, kind, start_ns, value=0):
        self.sink.add_row("activities", start_ns, self.now_ns, kind, 0, JOB, JOB, value)

    def train(self, count, *parts, load=None, start_ms=0):
        for number in range(count):
            start_ns = self.now_ns
            if start_ms and not number:
                self.mark(Activity.LOADING, self.spend(State.RUNNING, start_ms))
            self.mark(
                Activity.LOADING, self.spend(*load or (State.RUNNING, 0.1)), Fetched.BATCH + 32
            )
            for part in parts or [(State.RUNNING, 20)]:
                self.spend(*part)
            self.done += 1
            own = {"is_first": self.done == 1, "step": 1000 + self.done + 1}
            self.sink.add_span("train_step", start_ns, self.now_ns, **own, **HOOKED)
        return self

    def phase(self, name, ms):
        self.sink.add_span(name, self.spend(State.RUNNING, ms), self.now_ns, **HOOKED)
        return self

    def parts(self):
        findings = diagnosed(self.telemetry())
        (budget,) = findings.budgets
        assert sum(x.seconds for x in budget.parts) == pytest.approx(budget.wall_s, 0.002)
        assert budget.wall_s == pytest.approx(self.now_ns / SECOND, 0.002)
        return {part.part: part for part in budget.parts}, findings


def fine_tune():
    job = Training(trainer={"name": "Trainer", "eval_steps": 100})
    for _ in range(6):
        job.train(100).phase("evaluation", 700).phase("checkpoint", 100)
        job.spend(State.TIMER, 50)
    return job


def test_every_second_is_in_one_part_and_start_up_is_no_incident():
    parts, findings = fine_tune().parts()
    expected = {"startup": 5, "cpu": 12, "evaluation": 4.2, "checkpoint": 0.6, "between_steps": 0.3}
    assert {name: parts[name].seconds for name in expected} == pytest.approx(expected, 0.02)
    assert (parts["evaluation"].count, findings.incidents) == (6, ())
    assert findings.budgets[0].samples_per_s == pytest.approx(600 * 32 / 22.16, 0.01)


def test_the_first_screen_leads_with_the_budget_and_one_change():
    terminal.show(fine_tune().parts()[1], printed := io.StringIO())
    lines = printed.getvalue().splitlines()
    assert lines[0].startswith("The job ran 22 s: 600 steps up to step 1,600, 86")
    assert "evaluation: 6 times, every 100 steps" in printed.getvalue()
    change = "evaluate every 300 steps, not 100: eval_steps=300, not 100 (saves 2.5 to 3.1 s)"
    assert f"Change first: {change}" in lines
    assert len(lines) <= 24


def test_a_healthy_job_gets_no_advice():
    parts, findings = Training().train(300).phase("evaluation", 200).train(300).parts()
    assert not any(part.advice for part in parts.values())
    assert not findings.incidents


def test_a_part_of_the_run_has_a_budget_of_its_own():
    period = 1_800_000_006, 1_800_000_016
    (budget,) = pipeline.explain([fine_tune().telemetry()], Options(period=period)).findings.budgets
    assert budget.wall_s == pytest.approx(10, 0.05)
    assert "startup" not in [part.part for part in budget.parts]


def with_extra(state, gaps):
    job = Training()
    for gap in gaps:
        job.train(gap - 1).train(1, (State.RUNNING, 20), (state, 500))
    return job.train(30)


def test_work_that_keeps_to_a_count_of_steps_is_a_line_and_no_incident():
    parts, findings = with_extra(State.RUNNING, [50] * 8).parts()
    own = parts["between_steps"]
    assert (own.count, own.evidence, findings.incidents) == (8, ("every 50 steps",), ())
    assert own.seconds == pytest.approx(4, 0.02)


@pytest.mark.parametrize(
    ("state", "gaps"), [(State.RUNNING, [50, 81, 64, 120, 93]), (State.STOPPED, [50] * 8)]
)
def test_uneven_stalls_and_those_that_nobody_planned_stay_incidents(state, gaps):
    findings = with_extra(state, gaps).parts()[1]
    assert sum(one.slow_spans for one in findings.incidents) == len(gaps)
    assert findings.incidents[0].first_step == 1050


def test_a_planned_step_that_takes_far_longer_is_an_incident():
    job = with_extra(State.RUNNING, [50] * 6).train(19)
    job.train(1, (State.RUNNING, 520), (State.STOPPED, 3000)).train(30)
    (incident,) = job.parts()[1].incidents
    assert (incident.first_step, incident.causes[0].cause) == (1350, "paused")


def test_a_step_is_found_by_its_number_and_routine_is_not_among_the_slowest():
    job = fine_tune().train(1, (State.RUNNING, 20), (State.STOPPED, 300)).train(20)
    options = Options(wanted=Wanted(slowest=1, step=1007))
    asked, slowest = pipeline.explain([job.telemetry()], options).findings.slowest
    assert (asked.first_step, asked.last_step, asked.causes) == (1007, 1007, ())
    assert (slowest.name, slowest.first_step) == ("train_step", 1601)


def loading(load, cpus, **loader):
    settings = {"num_workers": 0, "persistent_workers": False} | loader
    job = Training(loader=settings, cpus={"allowed": " ".join(map(str, range(cpus)))})
    return job.train(200, load=load).parts()[0]["input_pipeline"]


def test_a_loader_gets_as_many_workers_as_its_replay_needs():
    part = loading((State.RUNNING, 50), cpus=8)
    assert part.advice == "give the loader num_workers=3, not 0"
    least_s, most_s = part.saving_range_s
    assert 8 < least_s < 200 * (0.05 - 0.0015) < most_s < 11.5


def test_more_workers_are_not_advised_where_no_cpu_is_free():
    part = loading((State.RUNNING, 50), cpus=1)
    assert "give the job more than 1 CPU" in part.advice
    assert part.saving_range_s is None
    assert "num_workers=3" in loading((State.TIMER, 50), cpus=1).advice


def test_workers_would_repeat_an_iterable_dataset():
    assert "get_worker_info" in loading((State.TIMER, 50), cpus=8, is_iterable=True).advice


def test_workers_that_start_in_every_epoch_are_to_be_kept():
    job = Training(loader={"num_workers": 2, "persistent_workers": False})
    for _ in range(8):
        job.train(50, start_ms=600)
    parts, findings = job.parts()
    assert "persistent_workers=True" in parts["input_pipeline"].advice
    assert not findings.incidents


@pytest.mark.parametrize(
    ("threads", "advice"),
    [
        ({"count": 16}, "set OMP_NUM_THREADS=2: PyTorch runs 16 threads, and the job has a quota"),
        ({"count": 16, "OMP_NUM_THREADS": 4}, "call torch.set_num_threads(2)"),
        ({"count": 2}, None),
    ],
)
def test_threads_are_held_against_the_cpus_allowed(threads, advice):
    job = Training(threads=threads, cpus={"allowed": "0 1 2 3"})
    job.task(WORKER, "job", JOB, is_target=True)
    job.train(200, (State.RUNNING, 20), (State.THROTTLED, 30))
    for t_ns in range(0, job.now_ns, SECOND):
        job.sink.gauge(Signal.CPU_QUOTA, t_ns, 2, "/job")
    found = job.parts()[0]["cpu_throttling"].advice
    assert found.startswith(advice) if advice else "PyTorch" not in found


def test_a_recompilation_names_its_guard():
    job = Training().train(200)
    start_ns = job.now_ns
    guard = "tensor 'x' size mismatch at index 0. expected 32, actual 7"
    job.sink.note(Settings(start_ns, JOB, "recompiled", {"guard": guard}))
    job.train(1, (State.RUNNING, 3000)).mark(Activity.COMPILING, start_ns)
    parts, findings = job.train(200).parts()
    cause = findings.incidents[0].causes[0]
    assert f"the torch.compile guard that failed: {guard}" in cause.evidence
    assert "drop_last=True" in cause.advice
    assert parts["cold_start"].advice == cause.advice


def test_steps_that_overlap_are_no_training_run():
    story = Story()
    for start_ns in np.arange(100) * 5 * MS:
        story.sink.add_span("step", start_ns, start_ns + 20 * MS, pid=JOB, tid=JOB)
    assert diagnosed(story.telemetry()).budgets == ()


def test_the_rank_that_waits_least_stands_for_the_job():
    findings = fine_tune().parts()[1]
    (own,) = findings.budgets
    waiting = replace(own, rank=0, parts=(replace(own.parts[0], part="communication"),))
    assert lead.budget_of(replace(findings, budgets=(waiting, replace(own, rank=1)))).rank == 1


@pytest.mark.parametrize(
    ("others_ns", "late_ns", "stays"), [(0, 3e9, 0), (3e9, 3e9, 1), (0, 9e9, 1)]
)
def test_a_rank_that_evaluates_alone_is_no_straggler(others_ns, late_ns, stays):
    budgets = [
        Budget(JobId(rank=rank), "node", "", 0, (Item("evaluation", ns),), 1, None, None, False)
        for rank, ns in enumerate((3e9, others_ns))
    ]
    part = Part("application", late_ns, EvidenceKind(Basis.MEASURED), ())
    result = Result(budgets=budgets, late_ranks=[LateRank(0, "node", late_ns, part)])
    without_planned_lateness(result, {one.job for one in budgets})
    assert (len(result.late_ranks), len(result.budgets[0].items[0].facts)) == (stays, 1 - stays)


def logged(tmp_path, numbers, line):
    (path := tmp_path / "train.log").write_text("".join(map(line, numbers)))
    findings = tailcause.diagnose(path)
    return findings, {part.part: part for part in findings.budgets[0].parts}


def test_a_log_says_what_its_long_steps_hold(tmp_path):
    def line(n):
        before, ms = ("validation loss: 4.9\n", 8900) if n % 50 == 0 else ("", 900 + n % 7)
        return f"{before}step {n} | loss: 5.1 | lr 3e-04 | dt: {ms}.00ms | tok/sec: 1\n"

    findings, parts = logged(tmp_path, range(300), line)
    assert (parts["evaluation"].count, findings.incidents) == (6, ())
    assert parts["evaluation"].seconds == pytest.approx(48, 0.01)


def test_steps_that_a_log_leaves_out_are_still_steps(tmp_path):
    line = "iter {}: loss 2.5, time 100.00ms, mfu 3%\n".format
    findings, parts = logged(tmp_path, range(0, 500, 10), line)
    assert (findings.budgets[0].steps, list(parts)) == (491, ["unknown"])


def lightning(interval, epochs=1, batches=120):
    return {"val_check_interval": interval, "check_val_every_n_epoch": epochs, "batches": batches}


@pytest.mark.parametrize(
    ("settings", "times", "changes"),
    [
        (lightning(0.25), 4, {"val_check_interval": "1.0"}),
        (lightning(0.4), 2, {"val_check_interval": "0.8"}),
        (lightning(1.0), 6, {"check_val_every_n_epoch": "6"}),
        (lightning(30), 4, {"val_check_interval": "120"}),
        (lightning(120), 6, {"check_val_every_n_epoch": "6"}),
        (lightning(120, None), 6, {"val_check_interval": "720"}),
        (lightning(30, batches="inf"), 6, {"val_check_interval": "180"}),
        ({"eval_steps": 10, "save_steps": 20}, 6, {"eval_steps": "60"}),
        (
            {"eval_steps": 10, "save_steps": 20, "load_best_model_at_end": True},
            6,
            {"eval_steps": "60", "save_steps": "60"},
        ),
    ],
)
def test_a_longer_interval_is_one_that_the_trainer_accepts(settings, times, changes):
    found = intervals.longer({k: str(v) for k, v in settings.items()}, "evaluation", 6)
    assert (found[0], {name: new for name, _, new in found[1]}) == (times, changes)
