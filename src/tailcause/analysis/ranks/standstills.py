"""Finds the times at which every rank of a job stood still, and gives the verdict on each."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf

from tailcause.analysis.ranks import launches
from tailcause.analysis.ranks.fault import Faults, Standing
from tailcause.model import thresholds as T
from tailcause.model.causes import CauseName
from tailcause.model.hangs import Group, Hang, Sighting
from tailcause.model.notes import Rank
from tailcause.model.tables import SECOND
from tailcause.model.verdicts import Basis, EvidenceKind, Fact, Part
from tailcause.model.waits import FOR_RANKS, KINDS, Wait, end_of, place_of, waits_of

_UNSEEN_WORK_NS = 300 * SECOND  # a rank that is not recorded may be evaluating
_KILLING_S = 45  # schedulers and launchers grant 30 s between their two signals


@dataclass(frozen=True)
class _Stay:
    """A process's standstill, or its absence."""

    seen: Sighting
    since: float
    until: float
    has_stepped: bool = False  # afterwards
    is_open: bool = False  # when its node was last heard from

    @property
    def is_gone(self) -> bool:
        return not self.seen.position.since_ns


def by_job(sightings: Iterable[Sighting]) -> list[list[Sighting]]:
    """A process that is no rank is a job of its own."""
    alone, placed = defaultdict(list), []
    for one in sightings:
        if (at := one.position).rank is None:
            alone[one.host, one.job.node, at.pid].append(one)
        else:
            placed.append((one.host, Rank(at.pid, at.rank, at.size, at.job), one))
    return [*launches.grouped(placed), *alone.values()]


def hangs(sightings: Sequence[Sighting]) -> Iterator[tuple[Hang, list[Sighting]]]:
    """Each with the ranks that it was judged by, the odd one first."""
    by_process = defaultdict(list)
    for one in sightings:
        by_process[_process(one)].append(one)
    lives = (notes for notes in by_process.values() if notes[-1].position.role != "launcher")
    for job in by_job(notes[-1] for notes in lives):
        stays, began = list[_Stay](), dict[int | None, float]()
        # A rank that was started again is no longer gone.
        for last in sorted(job, key=lambda one: -one.unix(one.position.t_ns)):
            notes, rank = by_process[_process(last)], last.position.rank
            stays += _stays(notes, began.get(rank, inf))
            began[rank] = notes[0].unix(notes[0].position.t_ns)
        yield from _of_job(stays, len(began))


def _process(one: Sighting) -> tuple[str, int, int]:
    return one.host, one.job.node, one.position.pid


def _stays(notes: list[Sighting], replaced_unix: float) -> Iterator[_Stay]:
    last = notes[-1]
    for one, after in zip(notes, [*notes[1:], None], strict=True):
        at = one.position
        if at.since_ns and not (after and after.position.since_ns == at.since_ns):
            until = after.unix(after.position.t_ns) if after else one.heard_unix
            has_stepped = (last.position.step or 0) > (at.step or 0)
            placed = replace(at, rank=last.position.rank, size=last.position.size)
            seen = replace(one, position=placed)
            yield _Stay(seen, one.unix(at.since_ns), until, has_stepped, is_open=not after)
    at = last.position
    if at.waits and _kind(last) == "exited":
        yield _Stay(last, last.unix(at.t_ns), replaced_unix)
    else:
        lost = replace(at, since_ns=0, waits=[Wait(at.pid, at.role, "lost")], entered=[])
        yield _Stay(replace(last, position=lost), last.heard_unix, replaced_unix)


def _of_job(stays: list[_Stay], ranks: int) -> Iterator[tuple[Hang, list[Sighting]]]:
    """A hang is judged as it was before any rank left it, as a timeout makes the innocent leave."""
    stays = [one for one in stays if one.until > one.since]
    edges = [(x.since, True, n) for n, x in enumerate(stays)]
    edges += [(x.until, False, n) for n, x in enumerate(stays) if x.until < inf]
    now: dict[int | None, _Stay] = {}
    told: set[int] = set()
    for unix, begins, number in sorted(edges):
        stay, rank = stays[number], stays[number].seen.position.rank
        if begins:
            now[rank] = stay
            continue
        is_whole = len(now) == ranks and not stay.is_gone and id(stay) not in told
        if is_whole and (found := _judged(list(now.values()), unix)):
            told |= set(map(id, now.values()))
            yield found
        if now.get(rank) is stay:
            del now[rank]


def _judged(stays: list[_Stay], until: float) -> tuple[Hang, list[Sighting]] | None:
    standing = [one for one in stays if not one.is_gone]
    since = max(one.since for one in standing)
    # A recorder that stopped long before says nothing of its rank now.
    stays = [x for x in stays if _kind(x.seen) != "lost" or x.since > since - _KILLING_S]
    since = max(one.since for one in stays if _kind(one.seen) != "lost")
    length_ns, positions = (until - since) * SECOND, [one.seen.position for one in standing]
    limit_ns = max(one.limit_ns for one in positions)
    has_stepped = any(one.has_stepped for one in standing)
    was_killed = not has_stepped and any(
        until - _KILLING_S < unix < until + _KILLING_S and unix > since + 1
        for one in standing
        for unix in one.seen.failed_unix
    )
    is_open = any(one.is_open for one in standing)
    if not any(one.is_training for one in positions):
        # An inference engine's ranks stand still whenever it has no request.
        is_idle = positions[0].size > 1 and all(_kind(x.seen) != "collective" for x in standing)
        if is_idle or not (was_killed or (is_open and standing[0].seen.is_cut_off)):
            return None
    elif was_killed:
        limit_ns = int(limit_ns * T.NOTABLE_SHARE)
    if length_ns < limit_ns:
        return None
    hang, ordered = verdict([one.seen for one in stays], since, length_ns)
    is_unsure = len(stays) < positions[0].size and not (hang.ranks_at_fault or was_killed)
    if is_unsure and length_ns < _UNSEEN_WORK_NS:
        return None
    return replace(hang, has_recovered=has_stepped or not (was_killed or is_open)), ordered


def _kind(one: Sighting) -> str:
    return end_of(waits_of(one.position)).kind


def verdict(
    sightings: list[Sighting], since_unix: float, length_ns: float
) -> tuple[Hang, list[Sighting]]:
    size, ranks = sightings[0].position.size, {x.position.rank or 0: x for x in sightings}
    standing = Standing(ranks)
    faults = standing.at_fault() if size > 1 else {}
    groups = grouped(ranks, faults)
    odd = groups[0]
    first = min(odd.ranks, default=0)
    facts = [Fact("stands", group=odd, at=at) for at in range(len(odd.waits))]
    facts += [Fact("as_rank", rank=first, what=x) for x in filter(None, [faults.get(first)])]
    facts += [Fact("stands", group=one, at=len(one.waits) - 1) for one in groups[1 : T.MIN_REPEATS]]
    cause: CauseName = KINDS[end_of(odd.waits).kind].cause
    if any(one.kind == "loader" for one in odd.waits) and cause != "paused":
        cause = "input_pipeline"
    advice = Fact("try_its_wait", group=odd)
    if (why := faults.get(first)) and why.key in ("entered_other", "went_on_alone"):
        cause, advice = "application", Fact("try_same_collectives")
    elif size > 1 and not faults and standing.waiting:
        cause, (more, advice) = "unknown", _with_no_fault(standing, set(range(size)) - ranks.keys())
        facts += filter(None, [more])
    basis = Basis.NONE if cause == "unknown" else Basis.MEASURED
    kind, place = EvidenceKind(basis, is_clear=True), place_of(odd.waits)
    part = Part(cause, length_ns, kind, tuple(facts), advice=advice, place=place)
    name = next(filter(None, (one.position.name for one in sightings)), "startup")
    ordered = [ranks[rank] for one in groups for rank in one.ranks or ranks]
    return Hang(name, since_unix, length_ns, groups, part), ordered


def _with_no_fault(standing: Standing, missing: set[int]) -> tuple[Fact | None, Fact]:
    if standing.difference:
        return standing.difference, Fact("try_same_collectives")
    if standing.is_circular:
        return Fact("wait_in_circle"), Fact("try_same_collectives")
    if missing:
        return Fact("ranks_unseen", ranks=missing), Fact("try_unseen_ranks", ranks=missing)
    if standing.are_alike:
        return Fact("wait_alike"), Fact("try_fabric")
    return None, Fact("try_dumps")


def grouped(ranks: Mapping[int, Sighting], faults: Faults) -> tuple[Group, ...]:
    """Those at fault come first, then those that wait for no other rank, and then the fewest."""
    alike = defaultdict(list)
    for rank, one in sorted(ranks.items()):
        place = place_of(waits := waits_of(one.position))
        alike[rank in faults, end_of(waits).kind, place.frame].append((rank, one))
    groups = []
    for (is_at_fault, *_), members in alike.items():
        at, host = members[0][1].position, members[0][1].host
        numbers = () if at.rank is None else tuple(rank for rank, _ in members)
        steps = (one.position.step for _, one in members)
        step = min((step for step in steps if step is not None), default=None)
        chain = tuple(waits_of(at))
        groups.append(Group(numbers, host, step, chain, is_at_fault, at.phase, at.age_ns))
    return tuple(
        sorted(
            groups,
            key=lambda x: (not x.is_at_fault, end_of(x.waits).kind in FOR_RANKS, len(x.ranks)),
        )
    )
