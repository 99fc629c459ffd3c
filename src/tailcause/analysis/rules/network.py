"""The job waited for the network: on a congested path, or for the other side on a clear one."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from tailcause.analysis.compare import (
    Claim,
    Contrast,
    Focus,
    Losses,
    Order,
    Usage,
    load,
    sites,
    unknown,
)
from tailcause.analysis.compare.contrast import COUNTER_LAG_NS
from tailcause.analysis.compare.scope import involves
from tailcause.model import thresholds as T
from tailcause.model.causes import CauseName
from tailcause.model.coverage import Sensor
from tailcause.model.signals import Signal
from tailcause.model.sites import Doing
from tailcause.model.states import READY, State
from tailcause.model.tables import BIN_NS, BYTES_PER_MEGABIT, MS, SECOND, Call, Use
from tailcause.model.verdicts import Basis, Fact

_STANDING_QUEUE_BYTES = 3000  # two packets
_BURST_BYTES = 65_536  # one send of the job's own can queue this much
_BUSY_BYTES_PER_S, _BUSY_PACKETS_PER_S = 1e6, 1000  # less is under 1% of a link, and of a CPU
_RESENDING_NS = 400 * MS  # at most: a timeout and its first doubling
_RDMA_SIGNS = {  # with the least that counts in a second, which no real fabric has tested
    Signal.RDMA_WAIT: ("rdma_waits", 1e5),
    Signal.RDMA_CONGESTION: ("rdma_notices", 100),
    Signal.RDMA_RETRIES: ("rdma_retries", 1),
}
_TCP_TIMERS: dict[Doing, tuple[CauseName, str, str]] = {
    Doing.BACKLOG_FULL: ("peer", "backlog_full", "try_backlog"),
    Doing.SYN_RESENT: ("network_contention", "syn_resent", "try_syn"),
    Doing.DATA_RESENT: ("network_contention", "timed_out", "try_switches"),
    Doing.LATE_ACK: ("network_contention", "late_ack", "try_no_delay"),
}
_ON_OPENED = (Doing.ON_SOCKET, *_TCP_TIMERS)
_WAITED, _congested = Fact("network_wait"), partial(Claim, "network_contention")


def claims(c: Contrast, lost: Losses) -> Iterator[Claim]:
    if lost.of(State.SOFTIRQ_NET):
        yield _processing(c, lost)
    yield from _fabric(c, lost)
    yield from _unanswered(c, lost.of(State.TIMER))
    if not (waits := lost.of(State.NETWORK)):
        return
    own = (Usage.of(c, x).split(State.NETWORK)[0].rows[0] for x in (Use.LINK_TX, Use.LINK_RX))
    path = np.unique(np.concatenate([rows["resource"] for rows in own])).tolist()
    if is_observed := Sensor.NETWORK in c.observed and c.has_detail:
        queued = filter(None, (_queued(c, waits, link) for link in path))
        yield from (claim for _, claim in sorted(queued, key=lambda found: -found[0]))
        yield from _unseen_queue(c, waits, path)
    yield from _tcp_timers(c, waits)
    if claim := _for_clients(c, waits):
        yield claim
    elif is_observed and path:
        yield _late_peer(c, waits, path)
    elif c.scope.has_probes and not c.has_detail:
        yield unknown(waits, _WAITED, Fact("path_not_followed"), advice=Fact("try_all_detail"))
    else:
        yield unknown(waits, _WAITED, Fact("packets_unseen" if is_observed else "path_unseen"))


def _processing(c: Contrast, lost: Losses) -> Claim:
    """Packets took the job's CPU."""
    packets, work = Usage.of(c, Use.LINK_RX), lost.of(State.SOFTIRQ_NET)
    own = packets.where(lambda rows, side: involves(rows, side.scope.own_pids))
    others = packets.where(lambda rows, side: ~involves(rows, side.scope.own_pids))
    senders, own_rise = others.rise_by_pid("count"), sum(own.rise_by_pid("count").values())
    facts = [Fact("packet_work")]
    if sum(senders.values()) <= max(own_rise, _BUSY_PACKETS_PER_S):
        own_claim = Claim("application", work, Basis.INFERRED, [*facts, Fact("own_packets")])
        return own_claim if own_rise > _BUSY_PACKETS_PER_S else unknown(work, *facts)
    if work.ns > lost.of(State.SOFTIRQ_OTHER).ns:  # then that is what the softirq thread did too
        work = work.plus(lost.behind_kernel(c, "ksoftirqd"))
    facts.append(Fact("foreign_packets", rate=sum(senders.values())))
    who, advice = c.suspect(senders), Fact("try_steering")
    return _congested(work, Basis.MEASURED, facts, Order.SPECIFIC, suspect=who, advice=advice)


def _queued(c: Contrast, waits: Losses, link: int) -> tuple[float, Claim] | None:
    """The delay in a link's send queue, and whose doing that is, if it can explain the waits."""
    sent, arrivals, drops = (
        Usage.of(c, kind, BIN_NS).on("link", link)
        for kind in (Use.LINK_TX, Use.LINK_QUEUE, Use.LINK_DROPS)
    )
    own, others = sent.split(State.NETWORK)
    queued, usual = arrivals.means()
    rates = np.maximum(sent.rates(), 1)
    delay_ns, usual_delay_ns = np.array([queued, usual]) / rates * SECOND
    share, usual_share = others.rates() / rates
    has_grown = delay_ns > T.RISE_TIMES * usual_delay_ns or queued > 2 * usual
    is_crowded = share > usual_share + T.MINOR_SHARE or (share > 0.5 and has_grown)
    # In older recordings of pfifo_fast, only what is in the NIC shows.
    is_hidden, dropped = not arrivals.rows[0]["peak"].any(), round(drops.totals()[0])
    most_ns = delay_ns * max(own.totals("count")[0], 1)  # had each packet queued in turn
    could_explain = dropped or (is_hidden and is_crowded) or most_ns > T.NOTABLE_SHARE * waits.ns
    if queued < _STANDING_QUEUE_BYTES or not could_explain:
        return None
    name = c.scope.label("link", link)
    facts = [_WAITED, Fact("link_queue", link=name, queued=queued, usual=usual)]
    if dropped:
        facts.append(Fact("link_drops", drops=dropped))
    if is_crowded:
        who = c.suspect(senders := others.rise_by_pid())
        rate = who.amount if who else sum(senders.values())
        facts.append(Fact("link_sender" if who else "link_senders", who=who, rate=rate))
        advice = Fact("try_other_traffic", who=who, link=name) if who else None
        return delay_ns, _congested(waits, Basis.CONFIRMED, facts, suspect=who, advice=advice)
    if queued < 2 * usual + _BURST_BYTES:
        return None
    moved, usual_moved = own.totals()
    if moved > T.RISE_TIMES * usual_moved * c.reference.weights.mean():
        facts.append(Fact("own_traffic", moved=moved))
        return delay_ns, Claim("application", waits, Basis.MEASURED, facts)
    facts.append(Fact("link_slowed"))
    return delay_ns, _congested(waits, Basis.INFERRED, facts, advice=Fact("try_link"))


def _unseen_queue(c: Contrast, waits: Losses, path: list[int]) -> Iterator[Claim]:
    """A switch's queue is out of sight, but losses and a full downlink give it away."""
    resent, usual = Usage.of(c, Use.RETRANSMIT, BIN_NS, BIN_NS).split(State.NETWORK)[0].totals()
    resent -= usual * float(c.reference.weights.mean())
    if resent >= max(waits.ns / _RESENDING_NS, T.DOMINANT_SHARE):
        facts = [_WAITED, Fact("resent", segments=round(resent))]
        yield _congested(waits, Basis.MEASURED, facts, advice=Fact("try_switches"))
    others = Usage.of(c, Use.LINK_RX).split(State.NETWORK)[1]
    for link in path:
        rate, usual = others.where(lambda rows, _: rows["pid"] == 0).on("link", link).rates()
        if rate >= max(T.LARGE_RISE_TIMES * usual, _BUSY_BYTES_PER_S):
            facts = [_WAITED, Fact("incoming", link=c.scope.label("link", link), rate=rate)]
            label = c.scope.labels.get(("link", link))
            if not (label and label.detail):
                yield unknown(waits, *facts, order=Order.DIRECT, advice=Fact("try_link_limit"))
            elif rate > 0.5 * int(label.detail) * BYTES_PER_MEGABIT:  # bursts then fill the queue
                yield _congested(waits, Basis.MEASURED, facts)


def _tcp_timers(c: Contrast, waits: Losses) -> Iterator[Claim]:
    """The waits ended when one of TCP's timers went off, and not when the other side was done."""
    if waits.ns < T.NOISE_SHARE * c.lost_ns:
        return
    seen = c.samples(focus := Focus((State.NETWORK,)))
    # A slow reply may come just after a timer by chance, but not most of the time.
    doing = seen.leader(lambda one: one.doing if one.doing in _TCP_TIMERS else None)
    timed = seen.where(lambda one: one.doing == doing)
    if doing and timed.ns >= 0.5 * waits.ns:
        (cause, key, advice), where = _TCP_TIMERS[doing], timed.leader(lambda one: one.object)
        place = replace(sites.of(c, focus), object=where)
        advised = Fact(advice, what=where or Fact("that_server"))
        yield Claim(cause, waits, Basis.MEASURED, [_WAITED, Fact(key)], advice=advised, place=place)


def _unanswered(c: Contrast, sleeps: Losses) -> Iterator[Claim]:
    """A wait on a socket that ran out of time ends as a sleep does, but was for a reply."""
    if sleeps.ns < T.NOISE_SHARE * c.lost_ns:
        return
    polls = c.samples(focus := Focus((State.TIMER,))).where(lambda x: x.doing == Doing.ON_SOCKET)
    if polls.ns >= T.NOTABLE_SHARE * sleeps.ns:
        where = polls.leader(lambda one: one.object)
        place = replace(sites.of(c, focus), state="network", object=where)
        claim = Claim("peer", sleeps, Basis.MEASURED, [Fact("no_reply")], Order.SPECIFIC)
        yield replace(claim, most_ns=polls.ns, place=place)


def _fabric(c: Contrast, lost: Losses) -> Iterator[Claim]:
    """An RDMA port's counters are not the job's alone, so they show only a coincidence."""
    waits = lost.of(State.GPU, State.NETWORK, State.ASLEEP, State.THREAD, State.DEVICE)
    signs = [
        Fact(key, port=port, rate=rate, usual=usual)
        for signal, (key, least) in _RDMA_SIGNS.items()
        for port, (rate, usual) in c.levels(signal, c.slow.window.padded(0, COUNTER_LAG_NS)).items()
        if usual is not None and rate > T.LARGE_RISE_TIMES * usual + least
    ]
    if signs and waits.ns >= 0.5 * c.lost_ns:
        facts, advice = [Fact("fabric_wait"), *signs], Fact("try_fabric")
        yield _congested(waits, Basis.INFERRED, facts, Order.COINCIDENT, advice=advice)


def _for_clients(c: Contrast, waits: Losses) -> Claim | None:
    """Only a connection that the job opened can lead to a dependency."""
    if not c.slow.series.is_requests:
        return None
    seen = c.sampled(Focus((State.NETWORK,)))[0].samples
    accepted_ns = sum(x.ns for one, x in seen.items() if one.doing == Doing.ON_ACCEPTED)
    opened_ns = sum(x.ns for one, x in seen.items() if one.doing in _ON_OPENED)
    is_polling = c.grown_share("resource", Call.POLL)[State.NETWORK] > 0.5
    is_loop = is_polling and load.shares_threads(c.slow)
    # Any new request ends an event loop's wait, so that alone is no sign of a dependency.
    if opened_ns >= T.NOISE_SHARE * accepted_ns and (opened_ns or not (is_loop and seen)):
        return None
    if is_loop:
        return unknown(waits, Fact("idle_loop"), order=Order.LAST_BACKLOG)
    return Claim("peer", waits, Basis.MEASURED, [Fact("client_wait")], advice=Fact("try_buffering"))


def _late_peer(c: Contrast, waits: Losses, path: list[int]) -> Claim:
    facts = [_WAITED, Fact("clear_path", links=sorted({c.scope.label("link", x) for x in path}))]
    senders = c.excess_by(State.NETWORK, "holder")
    if c.slow.is_event_loop:
        senders = {pid: senders[pid] for pid in _dependencies(c) & senders.keys()}
    who = c.suspect(senders)
    if who and who.task.pid not in c.pids(c.slow, State.NETWORK):
        facts.append(Fact("late_sender", who=who))
        if not _was_held_up(c, who.task.pid, waits.ns):
            return Claim("peer", waits, Basis.CONFIRMED, facts, suspect=who)
        facts.append(Fact("held_up"))
    return Claim("peer", waits, Basis.INFERRED, facts, Order.FALLBACK)


def _dependencies(c: Contrast) -> set[int]:
    """Who answered on a connection that the job opened. An event loop's waits are also ended by
    its clients."""
    seen = c.sampled(Focus((State.NETWORK,)))[0].samples
    return {one.who for one in seen if one.doing in _ON_OPENED}


def _was_held_up(c: Contrast, pid: int, late_ns: float) -> bool:
    """A local peer has a ledger too, and is no culprit if it was a victim."""
    threads = c.scope.threads([pid])
    grown, usual = c.growth_in(threads), c.reference.time_of(c.counterparts(threads))
    slower_core_ns = min(grown[State.RUNNING], (T.MAX_SLOW_CORE_TIMES - 1) * usual[State.RUNNING])
    held_up_ns = grown[[*READY, State.STOLEN, State.SOFTIRQ_NET]].sum() + slower_core_ns
    return bool(held_up_ns >= T.LEADER_SHARE * late_ns)
