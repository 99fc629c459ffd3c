import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailcause.analysis import confidence
from tailcause.analysis.allocator import allocate
from tailcause.analysis.claims import Claim, Order
from tailcause.analysis.losses import Loss, Losses
from tailcause.model.causes import CAUSES
from tailcause.model.states import State
from tailcause.model.tables import MS
from tailcause.model.verdicts import Basis, EvidenceKind, Fact, Part

STATES = st.sampled_from([State.RUNNING, State.RUNNABLE, State.DISK, State.QUEUED])
AMOUNTS_NS = st.floats(MS, 1e12)
NAMED = st.sampled_from([name for name in CAUSES if name != "unknown"])


def claim(lost, cause, states, most_ns=float("inf"), order=Order.DIRECT):
    return Claim(cause, lost.of(*states), Basis.MEASURED, [Fact("x")], order=order, most_ns=most_ns)


def parts_ns(lost, *claims):
    return {part.cause: part.excess_ns for part in allocate(lost, claims, has_probes=True)}


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.dictionaries(st.builds(Loss, STATES, st.integers(0, 2)), AMOUNTS_NS, min_size=1),
    st.lists(st.tuples(NAMED, st.sets(STATES), AMOUNTS_NS, st.sampled_from(Order)), max_size=8),
)
def test_no_part_exceeds_its_claims_and_the_rest_is_unknown(amounts, wishes):
    lost = Losses(amounts)
    claims = [claim(lost, *wish) for wish in wishes]
    parts = parts_ns(lost, *claims)
    assert lost.ns * 0.999999 - MS < sum(parts.values()) <= lost.ns * 1.000001
    assert list(parts.values()) == sorted(parts.values(), reverse=True)
    for cause in parts.keys() - {"unknown"}:
        most_ns = sum(min(one.most_ns, one.losses.ns) for one in claims if one.cause == cause)
        assert parts[cause] <= most_ns * 1.000001


def test_the_more_specific_claim_is_served_first():
    lost = Losses({Loss(State.DISK): 100 * MS})
    claims = (
        claim(lost, "io_pressure", [State.DISK]),
        claim(lost, "memory_pressure", [State.DISK], 70 * MS, Order.SPECIFIC),
    )
    assert parts_ns(lost, *claims) == pytest.approx({"memory_pressure": 70e6, "io_pressure": 30e6})


def test_a_queue_goes_to_what_caused_it_and_so_does_not_hide_what_is_unknown():
    lost = Losses({Loss(State.DISK): 30e6, Loss(State.RUNNING): 10e6, Loss(State.QUEUED): 360e6})
    claims = (
        claim(lost, "io_pressure", [State.DISK]),
        claim(lost, None, [State.QUEUED], order=Order.PILE_UP),
    )
    assert parts_ns(lost, *claims) == pytest.approx({"io_pressure": 300e6, "unknown": 100e6})


@pytest.mark.parametrize(
    ("counts", "basis", "expected"),
    [((8, 8), Basis.MEASURED, 0.9), ((0, 0), Basis.MEASURED, 0.5), ((8, 8), Basis.NONE, 0)],
)
def test_confidence_is_the_measured_share_pulled_towards_a_half(
    monkeypatch, counts, basis, expected
):
    monkeypatch.setitem(confidence.COUNTS, kind := EvidenceKind(basis), counts)
    assert confidence.measured(Part("peer", 1, kind, ())).confidence == expected
