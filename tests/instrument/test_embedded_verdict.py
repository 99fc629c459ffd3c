"""How the embedded mode splits a slow call, on made-up counters. A usual call takes 10 ms."""

import random

import pytest

from tailcause.instrument.embedded import verdict
from tailcause.instrument.embedded.gpu import ClockDrop
from tailcause.instrument.embedded.meters import SharedTotals
from tailcause.model.confidence import Basis, EvidenceKind

MS = 10**6
USUAL = verdict.Spent(10 * MS, 10 * MS, 0, 0, 0, 0, 8, 1, 1000, 0)


def causes(wall=1010, throttled=0, stolen=0, stalled=0, mhz=None, blocks=8, in_flight=1, **more_ms):
    call = USUAL._replace(wall_ns=wall * MS, blocks=blocks, in_flight=in_flight)
    more = {f"{key}_ns": getattr(USUAL, f"{key}_ns") + ms * MS for key, ms in more_ms.items()}
    before, after = (
        SharedTotals(0, 0, 0, 0, 1000),
        SharedTotals(0, throttled * MS, stolen * MS, stalled * MS, 1000),
    )
    drop = mhz and ClockDrop(0, mhz, 1010, "heat")
    return verdict.causes(call._replace(**more), USUAL, before, after, (MS, 2), drop)


@pytest.mark.parametrize(
    ("counters", "cause", "basis"),
    [
        ({"throttled": 600}, "cpu_throttling", Basis.MEASURED),
        ({"queued": 600}, "cpu_contention", Basis.MEASURED),
        ({"gc": 600, "cpu": 600}, "python_gc", Basis.MEASURED),
        ({"import": 600, "cpu": 600}, "cold_start", Basis.MEASURED),
        ({"cpu": 600}, "application", Basis.MEASURED),
        ({"cpu": 600, "in_flight": 2}, "application", Basis.INFERRED),
        ({"cpu": 600, "in_flight": 40}, "queueing", Basis.INFERRED),
        ({"mhz": 410}, "gpu_throttling", Basis.INFERRED),
        ({"stalled": 600}, "io_pressure", Basis.INFERRED),
        ({"stalled": 600, "blocks": 10**5}, "application", Basis.INFERRED),
        ({"siblings_cpu": 600}, "lock_contention", Basis.INFERRED),
        ({"stolen": 600}, "cpu_steal", Basis.INFERRED),
    ],
)
def test_a_cause_gets_what_its_counter_shows(counters, cause, basis):
    first, rest = causes(**counters)
    assert (first.cause, first.excess_ms) == (cause, 600)
    assert first.confidence == EvidenceKind(basis).confidence
    assert "600 ms" in first.evidence[0]
    assert (rest.cause, rest.excess_ms, rest.confidence) == ("unknown", 400, 0)


@pytest.mark.parametrize("counter", ["stalled", "siblings_cpu"])
def test_a_call_that_never_slept_waited_for_no_disk_or_lock(counter):
    assert [one.cause for one in causes(cpu=1000, **{counter: 1000})] == ["application"]


def test_parts_add_up_and_none_exceeds_its_counter():
    rng = random.Random(1)
    counter_of = {
        "cpu_throttling": "throttled",
        "cpu_contention": "queued",
        "cpu_steal": "stolen",
        "io_pressure": "stalled",
        "lock_contention": "siblings_cpu",
        "python_gc": "gc",
        "cold_start": "import",
        "application": "cpu",
    }
    for _ in range(500):
        counters = {key: rng.choice([0, rng.randrange(1000)]) for key in counter_of.values()}
        found = causes(**counters)
        assert sum(one.excess_ms for one in found) == pytest.approx(1000, abs=0.5)
        for one in found:
            assert one.cause == "unknown" or one.excess_ms <= counters[counter_of[one.cause]]


@pytest.mark.parametrize(("start_ms", "basis"), [(5000, Basis.MEASURED), (100, Basis.INFERRED)])
def test_a_cold_start_that_is_mostly_guessed_is_inferred(start_ms, basis):
    call = USUAL._replace(wall_ns=1010 * MS, blocks=10**5)
    (found,) = verdict.cold_start(call, start_ms * MS, 50 * MS, 300 * MS)
    assert (found.excess_ms, len(found.evidence)) == (start_ms + 1050, 4)
    assert found.confidence == EvidenceKind(basis, is_clear=True).confidence


def test_throttling_that_shows_as_run_queue_time_counts_once():
    assert [one.cause for one in causes(throttled=1000, queued=1000)] == ["cpu_throttling"]
