"""The job waited for storage, or the kernel's work for another's requests took its CPU."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tailcause.analysis.compare import Claim, Contrast, Losses, Order, Usage
from tailcause.analysis.compare.usage import BUSY_DISK_BYTES_PER_S, DISK_LEAD_NS, SLICE_NS, DiskLoad
from tailcause.model.states import State
from tailcause.model.tables import Use
from tailcause.model.verdicts import Basis, Fact

_FLOOD_BYTES_PER_S = 1e8  # enough requests to keep the kernel busy
_NO_BLOCK_DEVICE = (
    "fuse", "nfs", "lustre", "ceph", "cifs", "smb", "9p", "virtiofs", "gpfs", "beegfs", "wekafs"
)  # fmt: skip
_claim = partial(Claim, "io_pressure")


def claims(c: Contrast, lost: Losses) -> Iterator[Claim]:
    yield from _mounts(c, lost)
    waits = lost.of(State.DISK)
    work = lost.of(State.SOFTIRQ_OTHER).plus(lost.behind_kernel(c, "kworker", "ksoftirqd"))
    if not (waits or work or c.slow.is_event_loop):
        return
    load = DiskLoad(c)
    who = c.suspect(load.senders)
    if who and who.amount > _FLOOD_BYTES_PER_S and not who.task.is_target:
        yield _claim(
            work, Basis.MEASURED, [Fact("disk_work", who=who)], Order.SPECIFIC, suspect=who
        )
    facts = [Fact("disk_wait")]
    if load.is_own:
        facts.append(Fact("own_io", moved=load.own.totals()[0]))
        yield Claim("application", waits, Basis.MEASURED, facts, advice=Fact("try_moving_io"))
        return
    done = Usage.of(c, Use.DISK_DONE, DISK_LEAD_NS, SLICE_NS)
    each_ns, usual_ns = done.means()
    if each_ns and usual_ns:
        measured = set(done.rows[0]["resource"].tolist()) - {0}
        disks = sorted({c.scope.label("disk", disk) for disk in measured})
        facts.append(Fact("disk_latency", disks=disks, each_ns=each_ns, usual_ns=usual_ns))
    claim = _claim(waits, Basis.MEASURED, facts, Order.FALLBACK, advice=Fact("try_disk"))
    if who and who.amount >= BUSY_DISK_BYTES_PER_S:
        theirs = load.others.where(lambda rows, _: rows["pid"] == who.task.pid)
        facts.append(Fact("disk_user", who=who, rate=theirs.rates()[0]))
        advice = None if who.task.is_kernel else Fact("try_other_io", who=who)
        claim = _claim(waits, Basis.CONFIRMED, facts, suspect=who, advice=advice)
    yield claim
    # An event loop that awaits a helper thread is woken by packets all the same.
    if c.slow.is_event_loop:
        helpers = [tid for tid in c.scope.threads(c.slow.pids) if tid not in c.slow.tids]
        if (helpers_ns := c.growth_in(helpers)[State.DISK]) > 0.5 * c.slow.sum_ns:
            awaited = lost.of(State.NETWORK)
            yield replace(claim, losses=awaited, order=Order.SPECIFIC, most_ns=helpers_ns)


def _mounts(c: Contrast, lost: Losses) -> Iterator[Claim]:
    """A network file system's server is slow for every node, also behind a local daemon."""
    for device in lost.by_holder(State.DISK):
        mount = c.scope.labels.get(("mount", device))
        if mount and mount.detail.startswith(_NO_BLOCK_DEVICE):
            facts, who = [Fact("mount_wait", mount=mount)], None
            # A FUSE request is answered by its daemon. Elsewhere the waker only held a lock.
            if "fuse" in mount.detail and (who := c.suspect(c.excess_by(State.DISK, "holder"))):
                facts.append(Fact("mount_server", who=who))
            claim = _claim(lost.held(State.DISK, device), Basis.CONFIRMED, facts, Order.SPECIFIC)
            yield replace(claim, suspect=who, advice=Fact("try_mount"), is_node_at_fault=False)
