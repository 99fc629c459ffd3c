"""The job waited for the network. Was its path congested, or was the other side late?"""

from dataclasses import dataclass

import numpy as np

from tailcause.diagnosis.case import Case
from tailcause.diagnosis.causes import disk, steal
from tailcause.diagnosis.causes.share import LIKELY, MEASURED, PLAUSIBLE, Share, unknown
from tailcause.diagnosis.window import Window
from tailcause.model.signals import Signal
from tailcause.model.tables import BIN_NS, MS, SECOND, Mask, State, Table, Use
from tailcause.model.units import counted, duration, size

_STANDING_QUEUE_BYTES = 3000  # two packets
_BURST_BYTES = 65_536  # one send of the job's own can queue this much
_BUSY_BYTES_PER_S = 1e6
_DISPATCH_NS = MS  # from a request's packet to the start of its span
_RETRANSMIT_COST_NS = 400 * MS  # at most: a timeout and its first doubling


def explain(case: Case) -> list[Share]:
    return [_waiting(case), processing(case, case.excess_ns(State.SOFTIRQ_NET))]


def _is_own(rows: Table, pids: list[int]) -> Mask:
    return np.isin(rows["pid"], pids) | np.isin(rows["peer"], pids)


def softirqs_rose(case: Case) -> bool:
    return case.rise(Signal.NET_RX_SHARE).get("", 0) > 0.03


def processing(case: Case, excess_ns: float) -> Share:
    """Packet processing took the job's CPU."""
    packets = case.usage(Use.LINK_RX)
    is_own = _is_own(packets, sorted(case.telemetry.target_pids))
    senders = case.rise_by_pid(packets[~is_own], packets["count"][~is_own])
    own_rise = sum(case.rise_by_pid(packets[is_own], packets["count"][is_own]).values())
    evidence = f"{duration(excess_ns)} of the job's CPU went to packet processing"
    if sum(senders.values()) <= max(own_rise, 1000):
        return Share("application", excess_ns, PLAUSIBLE, [f"{evidence} for its own traffic"])
    evidence += f", with {sum(senders.values()):,.0f} more packets a second that were not its own"
    advice = "steer network interrupts away from the job's cores (IRQ affinity, RPS)"
    return Share("network_contention", excess_ns, LIKELY, [evidence], case.suspect(senders), advice)


@dataclass(frozen=True)
class _Queue:
    """A link's send queue during some window."""

    backlog_bytes: float
    delay_ns: float
    own_bytes: float
    own_packets: float
    other_bytes: float
    drops: float
    is_hidden: bool  # pfifo_fast counts by CPU, so only what is in the NIC shows


def _queue(case: Case, link: int, window: Window, pids: list[int]) -> _Queue:
    sent, arrivals, drops = (
        rows[rows["resource"] == link]
        for rows in map(case.usage, (Use.LINK_TX, Use.LINK_QUEUE, Use.LINK_DROPS))
    )
    is_own = _is_own(sent, pids)
    backlog_bytes = window.total(arrivals, "amount") / max(window.total(arrivals, "count"), 1)
    return _Queue(
        backlog_bytes,
        backlog_bytes / max(window.rate(sent, "amount"), 1) * SECOND,
        window.total(sent[is_own], "amount"),
        window.total(sent[is_own], "count"),
        window.total(sent[~is_own], "amount"),
        window.total(drops, "amount"),
        bool(len(arrivals)) and not arrivals["peak"].any(),
    )


def _waiting(case: Case) -> Share:
    excess_ns = case.excess_ns(State.NETWORK)
    waited = f"{duration(excess_ns)} waiting for the network"
    if not excess_ns or not (
        case.scene.sees("network traffic") and case.scene.sees("network queues")
    ):
        return unknown(excess_ns, f"{waited}; its queues were not observed")
    pids = case.pids(State.NETWORK)
    packets = np.concatenate([case.usage(Use.LINK_TX), case.usage(Use.LINK_RX)])
    path = np.unique(packets["resource"][_is_own(packets, pids)]).tolist()
    if not path:
        return unknown(excess_ns, f"{waited}, but none of the job's packets were seen")
    window = case.slow.padded(BIN_NS, 0)
    queues = {link: _queue(case, link, window, pids) for link in path}
    for link in sorted(path, key=lambda link: -queues[link].delay_ns):
        if found := _queueing(case, link, queues[link], pids, waited):
            return found
    return _unseen_congestion(case, path, pids, waited) or _late_peer(case, path, waited)


def _queueing(case: Case, link: int, slow: _Queue, pids: list[int], waited: str) -> Share | None:
    excess_ns = case.excess_ns(State.NETWORK)
    normal = _queue(case, link, case.normal.padded(BIN_NS, 0), pids)
    other_share = slow.other_bytes / max(slow.other_bytes + slow.own_bytes, 1)
    normal_share = normal.other_bytes / max(normal.other_bytes + normal.own_bytes, 1)
    has_grown = (
        slow.delay_ns > 1.5 * normal.delay_ns or slow.backlog_bytes > 2 * normal.backlog_bytes
    )
    is_crowded = other_share > normal_share + 0.15 or (other_share > 0.5 and has_grown)
    # Even if each of the job's packets had waited in turn, a short queue cannot explain much.
    could_explain = (
        slow.drops > 0
        or (slow.is_hidden and is_crowded)
        or slow.delay_ns * max(slow.own_packets, 1) > 0.25 * excess_ns
    )
    if slow.backlog_bytes < _STANDING_QUEUE_BYTES or not could_explain:
        return None
    evidence = [
        waited,
        f"{case.telemetry.label('link', link)} had {size(slow.backlog_bytes)} queued "
        f"(normally {size(normal.backlog_bytes)})"
        + (f" and dropped {slow.drops:,.0f} packets" if slow.drops >= 1 else ""),
    ]
    if is_crowded:
        sent = case.usage(Use.LINK_TX)
        sent = sent[(sent["resource"] == link) & ~_is_own(sent, pids)]
        senders = case.rise_by_pid(sent, sent["amount"])
        suspect = case.suspect(senders)
        rate = suspect.amount if suspect else sum(senders.values())
        evidence.append(f"{suspect or 'remote or unidentified senders'} put {size(rate)}/s on it")
        return Share("network_contention", excess_ns, MEASURED, evidence, suspect)
    if slow.backlog_bytes < 2 * normal.backlog_bytes + _BURST_BYTES:
        return None
    if slow.own_bytes > 1.5 * normal.own_bytes * case.work_scale:
        evidence.append(f"the job itself moved more than usual: {size(slow.own_bytes)}")
        return Share("application", excess_ns, LIKELY, evidence)
    evidence.append("no one else was sending, so the link itself slowed")
    advice = "check the link's speed, shaping and pause frames"
    return Share("network_contention", excess_ns, PLAUSIBLE, evidence, advice=advice)


def _unseen_congestion(case: Case, path: list[int], pids: list[int], waited: str) -> Share | None:
    """A switch's queue is out of sight, but losses and a full downlink give it away."""
    excess_ns = case.excess_ns(State.NETWORK)
    resent = case.usage(Use.RETRANSMIT)
    resent = resent[_is_own(resent, pids)]
    extra = case.slow.padded(BIN_NS, BIN_NS).total(resent, "amount")
    extra -= case.normal.total(resent, "amount") * case.work_scale
    if extra >= max(excess_ns / _RETRANSMIT_COST_NS, 0.9):
        evidence = [
            waited,
            f"{counted(round(extra), 'more segment')} of the job had to be sent again",
        ]
        return Share(
            "network_contention",
            excess_ns,
            LIKELY,
            evidence,
            advice="look for drops on the switches and at the other end",
        )
    received = case.usage(Use.LINK_RX)
    remote = received[(received["pid"] == 0) & ~_is_own(received, pids)]
    for link in path:
        rows = remote[remote["resource"] == link]
        rate = case.slow.rate(rows, "amount")
        if rate < max(3 * case.normal.rate(rows, "amount"), _BUSY_BYTES_PER_S):
            continue
        label = case.telemetry.labels.get(("link", link))
        capacity = int(label.detail) * 1e6 / 8 if label and label.detail else None
        evidence = [
            waited,
            f"{case.telemetry.label('link', link)} received {size(rate)}/s of "
            "other traffic from elsewhere",
        ]
        if capacity is None:
            return unknown(excess_ns, *evidence, advice="compare that rate with the link's limit")
        if rate > 0.6 * capacity:
            return Share("network_contention", excess_ns, LIKELY, evidence)
    return None


def _late_peer(case: Case, path: list[int], waited: str) -> Share:
    excess_ns = case.excess_ns(State.NETWORK)
    if stolen := steal.behind(case, excess_ns, "waiting for a reply"):
        return stolen
    is_event_loop = case.spans_overlap and len(case.span_tids) == 1
    if is_event_loop and _has_helper_on_disk(case):
        return disk.slow_disk(case, excess_ns)
    links = ", ".join(sorted({case.telemetry.label("link", link) for link in path}))
    evidence = [waited, f"no queue or loss on the job's path ({links}) explains it"]
    senders = case.excess_by("who", State.NETWORK)
    if is_event_loop:
        senders = {pid: ns for pid, ns in senders.items() if not _is_client(case, pid)}
    suspect = case.suspect(senders)
    if suspect and suspect.task.pid in case.pids(State.NETWORK):
        suspect = None
    if suspect:
        evidence.append(f"the late replies came from {suspect}")
        if not _was_late_by_itself(case, suspect.task.pid, excess_ns):
            evidence.append("it may itself have been held up, by a busy or slower CPU")
            return Share("peer", excess_ns, LIKELY, evidence)
    return Share("peer", excess_ns, MEASURED if suspect else LIKELY, evidence, suspect)


def _has_helper_on_disk(case: Case) -> bool:
    """A loop that awaits a helper thread is woken by packets all the same."""
    tasks = filter(None, map(case.task, case.scene.timelines.tids - case.span_tids))
    for tid in (task.tid for task in tasks if task.pid in case.span_pids):
        rows = case.scene.timelines[tid]
        rows = rows[rows["state"] == State.DISK]
        if case.slow.rate(rows, "dur_ns") - case.normal.rate(rows, "dur_ns") > SECOND / 2:
            return True
    return False


def _is_client(case: Case, pid: int) -> bool:
    """An event loop's waits are also ended by its clients, whose packets start new spans."""
    (tid,) = case.span_tids
    rows = case.scene.timelines[tid]
    is_whole = rows["dur_ns"] == rows["end_ns"] - rows["start_ns"]
    woken_ns = rows["end_ns"][is_whole & (rows["state"] == State.NETWORK) & (rows["who"] == pid)]
    starts_ns = np.sort(case.all_spans["start_ns"])
    started = np.searchsorted(starts_ns, woken_ns + _DISPATCH_NS) > np.searchsorted(
        starts_ns, woken_ns
    )
    return bool(started.sum() >= len(woken_ns) / 2)


def _was_late_by_itself(case: Case, pid: int, excess_ns: float) -> bool:
    """A local peer has a ledger too, and is no culprit if it was a victim."""
    tasks = filter(None, map(case.task, case.scene.timelines.tids))
    slow, normal = case.ledgers_of(
        {task.tid: case.scene.timelines.row_count(task.tid) for task in tasks if task.pid == pid}
    )
    grown = np.maximum(slow - normal, 0).sum(axis=0)
    held_up_ns = grown[[State.RUNNABLE, State.THROTTLED, State.STOLEN, State.SOFTIRQ_NET]].sum()
    slower_core_ns = min(grown[State.RUNNING], 1.3 * normal[:, State.RUNNING].sum())
    return bool(held_up_ns + slower_core_ns < 0.35 * excess_ns)
