import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailcause.analysis import allocator
from tailcause.analysis.compare import Claim, Losses, Order
from tailcause.analysis.compare.losses import Wait
from tailcause.model import confidence
from tailcause.model.causes import CAUSES
from tailcause.model.states import State
from tailcause.model.tables import MS
from tailcause.model.verdicts import Basis, EvidenceKind, Fact

STATES = st.sampled_from([State.RUNNING, State.RUNNABLE, State.DISK, State.QUEUED])
AMOUNTS_NS = st.floats(MS, 1e12)
NAMED = st.sampled_from([name for name in CAUSES if name != "unknown"])


def claim(lost, cause, states, most_ns=float("inf"), order=Order.DIRECT):
    return Claim(cause, lost.of(*states), Basis.MEASURED, [Fact("x")], order, most_ns=most_ns)


def parts_ns(lost, *claims, waiters=0):
    """Each delay can have held up that many other requests."""
    grants = allocator.granted(lost, claims)
    grants = allocator.with_backlog(grants, lambda _, delay: waiters * delay.ns)
    causes = allocator.by_cause(grants, lost.ns)
    parts = (allocator.part(own, lost.ns, has_probes=True, doubts=[]) for own in causes)
    return {part.cause: part.excess_ns for part in parts}


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.dictionaries(st.builds(Wait, STATES, st.integers(0, 2)), AMOUNTS_NS, min_size=1),
    st.lists(st.tuples(NAMED, st.sets(STATES), AMOUNTS_NS, st.sampled_from(Order)), max_size=8),
    st.sampled_from([0, 3]),
)
def test_no_part_exceeds_its_claims_and_the_rest_is_unknown(amounts, wishes, waiters):
    lost = Losses(amounts)
    claims = [claim(lost, *wish) for wish in wishes]
    parts = parts_ns(lost, *claims, waiters=waiters)
    assert lost.ns * 0.999999 - MS < sum(parts.values()) <= lost.ns * 1.000001
    assert list(parts.values()) == sorted(parts.values(), reverse=True)
    for cause in parts.keys() - {"unknown"}:
        most_ns = sum(min(one.most_ns, one.losses.ns) for one in claims if one.cause == cause)
        assert parts[cause] <= most_ns * (1 + waiters) * 1.000001


def test_the_more_specific_claim_is_served_first():
    lost = Losses({Wait(State.DISK): 100 * MS})
    claims = (
        claim(lost, "io_pressure", [State.DISK]),
        claim(lost, "memory_pressure", [State.DISK], 70 * MS, Order.SPECIFIC),
    )
    assert parts_ns(lost, *claims) == pytest.approx({"memory_pressure": 70e6, "io_pressure": 30e6})


@pytest.mark.parametrize(
    ("waiters", "expected"),
    [
        (20, {"io_pressure": 300e6, "unknown": 100e6}),
        (2, {"queueing": 280e6, "io_pressure": 90e6, "unknown": 30e6}),
    ],
)
def test_a_backlog_goes_to_the_delays_as_far_as_they_explain_it(waiters, expected):
    lost = Losses({Wait(State.DISK): 30e6, Wait(State.RUNNING): 10e6, Wait(State.QUEUED): 360e6})
    claims = (
        claim(lost, "io_pressure", [State.DISK]),
        Claim("unknown", lost.of(State.RUNNING), Basis.NONE, [Fact("x")]),
        claim(lost, "queueing", [State.QUEUED], order=Order.BACKLOG),
    )
    assert parts_ns(lost, *claims, waiters=waiters) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("counts", "basis", "expected"),
    [((8, 8), Basis.MEASURED, 0.9), ((0, 0), Basis.MEASURED, 0.5), ((8, 8), Basis.NONE, 0)],
)
def test_confidence_is_the_measured_share_pulled_towards_a_half(
    monkeypatch, counts, basis, expected
):
    monkeypatch.setitem(confidence.COUNTS, kind := EvidenceKind(basis), counts)
    assert kind.confidence == expected
