"""Draws one host's picture from what its diagnosis looked at."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from tailcause.diagnosis.case import OWN_DOING, Case, growth_by
from tailcause.diagnosis.envelope import extremes
from tailcause.diagnosis.overlay import cut
from tailcause.diagnosis.picture_signals import signals
from tailcause.diagnosis.scene import Scene
from tailcause.model.clock import Clock
from tailcause.model.findings import Incident
from tailcause.model.picture import Envelope, Ledger, Picture, ThreadStates
from tailcause.model.tables import BIN_NS, MS, SECOND, Ints, State, Table

_BINS = 1500
_CLOSE_UP_BINS = [150] * 10 + [50] * 20 + [12] * 170  # for the costliest incidents in turn
_MARGIN_NS = SECOND  # the least that a close-up shows on each side
_MAX_NAMES, _MAX_SIGNALS, _MAX_THREADS = 8, 24, 6


class Sketch:
    """Notes incidents' extents and ledgers as they are found. Some are discarded later."""

    def __init__(self) -> None:
        self.extents_ns: dict[Incident, tuple[int, int]] = {}
        self.ledgers: dict[Incident, Ledger] = {}

    def note(self, incident: Incident, case: Case) -> None:
        grown = growth_by("tid", case.slow_pieces, case.normal_pieces)
        tids = [tid for tid in grown if tid and grown[tid] > 0.1 * sum(grown.values())]
        self.ledgers[incident] = Ledger(
            case.span_count,
            _by_state_ms(case.slow_pieces),
            _by_state_ms(case.normal_pieces),
            tuple(sorted(tids, key=lambda tid: -grown[tid])[:2]),
        )


def _by_state_ms(pieces: Table) -> dict[State, float]:
    # Another thread's work must not read as the span's own.
    is_helping = (pieces["hops"] > 0) & np.isin(pieces["state"], OWN_DOING)
    sums_ns = np.bincount(np.where(is_helping, State.THREAD, pieces["state"]), pieces["dur_ns"])
    return {State(state): ns / MS for state, ns in enumerate(sums_ns.tolist()) if ns > 0}


def draw(
    scene: Scene, series: Mapping[str, Table], incidents: Sequence[Incident], sketch: Sketch
) -> Picture:
    worst = sorted(incidents, key=lambda incident: -incident.excess_ms)
    clock = Clock(scene.telemetry["clock"])
    windows_ns = {i.id: sketch.extents_ns.get(i) or _extent_ns(clock, i) for i in worst}
    ledgers = {i.id: sketch.ledgers[i] for i in worst if i in sketch.ledgers}
    series = {name: spans for name, spans in series.items() if len(spans)}
    edges_ns = _edges(list(series.values()), list(windows_ns.values()))
    offset_s = clock.unix_seconds(int(edges_ns[0])) - edges_ns[0] / SECOND
    blamed = {cause.cause for incident in worst for cause in incident.causes}
    evidence = sorted(signals(scene, edges_ns), key=lambda one: blamed.isdisjoint(one.causes))
    tids = list(dict.fromkeys(tid for ledger in ledgers.values() for tid in ledger.tids))
    return Picture(
        host=scene.telemetry.origin.host,
        edges_s=edges_ns / SECOND + offset_s,
        latencies=_latencies(series, worst, edges_ns),
        signals=tuple(evidence[:_MAX_SIGNALS]),
        threads=_threads(scene, tids, edges_ns),
        windows_s={
            key: (start_ns / SECOND + offset_s, end_ns / SECOND + offset_s)
            for key, (start_ns, end_ns) in windows_ns.items()
        },
        ledgers=ledgers,
    )


def _extent_ns(clock: Clock, incident: Incident) -> tuple[int, int]:
    start_ns = int(clock.monotonic_ns(np.array([round(incident.start * SECOND)]))[0])
    return start_ns, start_ns + round((incident.end - incident.start) * SECOND)


def _edges(series: list[Table], windows_ns: list[tuple[int, int]]) -> Ints:
    periods_ns = [(spans["start_ns"].min(), spans["end_ns"].max()) for spans in series]
    times_ns = [int(t_ns) for period in periods_ns + windows_ns for t_ns in period]
    first_ns = min(times_ns, default=0)
    last_ns = max([*times_ns, first_ns + BIN_NS])

    def grid(start_ns: int, end_ns: int, bins: int) -> Ints:
        # Steps that divide each other leave no slivers where two grids meet.
        step_ns = BIN_NS << int(np.ceil(np.log2(max((end_ns - start_ns) / bins / BIN_NS, 1))))
        steps = np.arange((start_ns - first_ns) // step_ns, -((first_ns - end_ns) // step_ns) + 1)
        return (first_ns + steps * step_ns).clip(first_ns, last_ns)

    grids = [grid(first_ns, last_ns, _BINS)]
    for (start_ns, end_ns), bins in zip(windows_ns, _CLOSE_UP_BINS, strict=False):
        margin_ns = max((end_ns - start_ns) // 2, _MARGIN_NS)
        grids.append(grid(start_ns - margin_ns, end_ns + margin_ns, bins))
    return np.unique(np.concatenate(grids))


def _latencies(
    series: Mapping[str, Table], incidents: list[Incident], edges_ns: Ints
) -> tuple[Envelope, ...]:
    lost_ms: Counter[str] = Counter()
    for incident in incidents:
        lost_ms[incident.name.removesuffix(" (cold)")] += round(incident.excess_ms)
    found = []
    for name in sorted(series, key=lambda name: (-lost_ms[name], -len(series[name])))[:_MAX_NAMES]:
        start_ns, end_ns = series[name]["start_ns"], series[name]["end_ns"]
        low, high = extremes(edges_ns, start_ns, end_ns, (end_ns - start_ns) / MS)
        found.append(Envelope(name, "ms", low, high))
    return tuple(found)


def _threads(scene: Scene, tids: list[int], edges_ns: Ints) -> tuple[ThreadStates, ...]:
    found, bins = [], len(edges_ns) - 1
    for tid in [tid for tid in tids if tid in scene.timelines.tids][:_MAX_THREADS]:
        at, parts = cut(scene.timelines[tid], edges_ns[:-1], edges_ns[1:])
        sums_ns = np.bincount(at * len(State) + parts["state"], parts["dur_ns"], bins * len(State))
        shares = (sums_ns.reshape(bins, -1).T / np.diff(edges_ns)).clip(0, 1).astype(np.float32)
        shares[State.UNSEEN] = (1 - shares.sum(axis=0)).clip(0)
        task = scene.telemetry.task(tid, int(edges_ns[-1]))
        seen = {state: shares[state] for state in State if shares[state].max() >= 0.02}
        found.append(ThreadStates(tid, task.comm if task else "thread", seen))
    return tuple(found)
