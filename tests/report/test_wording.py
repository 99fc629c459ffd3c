"""The one place where the words for facts are tested."""

import pytest
from made_up import NEIGHBOUR, WORK, diagnosed, episode

from tailcause.model.notes import Task
from tailcause.model.result import Result
from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.model.tables import HIDDEN_ID, Use
from tailcause.model.verdicts import Fact, JobId, Suspect
from tailcause.report.findings import findings
from tailcause.report.phrases import say


def who(pid=7, processes=1, **fields):
    return Suspect(Task(0, pid, pid, "t", "{hog}", **fields), 1, processes)


def rose(metric):
    return Fact("rose_with", metric=metric, sigmas=9.2, strength=0.8, lag_ns=2e7)


CORRELATES = "rose by 9 sigma, and correlates 0.80 with latency at a lag of 20 ms"


@pytest.mark.parametrize(
    ("fact", "text"),
    [
        (
            Fact("cpu_held", ns=1.5e9, cpus=[1, 3], who=who(owner="Slurm job 4")),
            "1.50 s waiting for CPU 1, 3, held by {hog} (pid 7, Slurm job 4)",
        ),
        (
            Fact("disk_user", who=who(HIDDEN_ID | 7, 3), rate=2.5e6),
            "{hog} (outside this PID namespace) and 2 more with that name read or wrote 2.5 MB/s",
        ),
        (
            Fact("process_wait", ns=3e6, who=who(is_target=True)),
            "3 ms waiting for {hog} (pid 7, part of the job)",
        ),
        (
            Fact("pauses", count=1, longest_ns=4e7, generation=2),
            "1 pause, the longest 40 ms in generation 2",
        ),
        (
            Fact("absent", sign=Fact("exited")),
            "this rank never entered the collective that the others are waiting in: it exited",
        ),
        (
            Fact("hung_on", ns=2e10, ranks=[3, 1, 2, 8]),
            "The job hung for 20.00 s at the end: ranks 1-3, 8 never entered the collective.",
        ),
        (rose(Signal.STEAL), f"steal {CORRELATES}"),
        (rose(Use.DISK_DONE), f"the disk queue {CORRELATES}"),
        (rose(State.DISK), f"the job's time waiting for disk {CORRELATES}"),
    ],
)
def test_a_fact_as_a_sentence(fact, text):
    assert say(fact) == text


def test_a_cause_has_its_evidence_and_advice():
    (incident,) = diagnosed(
        episode([WORK], [WORK, (State.RUNNABLE, 20, NEIGHBOUR)]).telemetry()
    ).incidents
    assert incident.causes[0].evidence == ("1.20 s waiting for CPU 0, held by neighbour (pid 200)",)
    assert incident.causes[0].advice == "move neighbour off CPU 0 (taskset -acp 1 200), or stop it"


def test_a_blind_spot_is_said_once_and_with_its_hosts_unless_all_have_it():
    hosts = [f"n{number}" for number in range(9)]
    common, rare = (Fact("blind_spot", topic=topic, text="no") for topic in ("GPU", "PSI"))
    losses = [(Fact("lost_events", what="rows", count=n), host) for n, host in enumerate(hosts)]
    unobserved = [*((common, host) for host in hosts), (rare, "n1"), (rare, "n2"), *losses]
    result = Result(unobserved=unobserved, hosts=set(hosts), jobs=list(map(JobId, range(9))))
    assert findings(result).unobserved == (
        "GPU: no",
        "PSI: no (on n1, n2)",
        *(f"lost events: {n} rows (on n{n})" for n in range(3)),
        "lost events: 3 rows (on n3) (5 more like it)",
    )
