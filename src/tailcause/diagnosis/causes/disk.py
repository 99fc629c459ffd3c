"""The job waited for storage."""

import numpy as np

from tailcause.diagnosis.case import Case, Suspect
from tailcause.diagnosis.causes import memory
from tailcause.diagnosis.causes.share import LIKELY, MEASURED, Share
from tailcause.diagnosis.window import Window
from tailcause.model.notes import Label
from tailcause.model.tables import MS, Floats, State, Table, Use
from tailcause.model.units import duration, size

_REQUEST_BYTES = 32_768  # a request costs a disk about as much as this many bytes
_BUSY_BYTES_PER_S, _FLOOD_BYTES_PER_S = 4e6, 1e8
_NO_BLOCK_DEVICE = (
    "fuse",
    "nfs",
    "lustre",
    "ceph",
    "cifs",
    "smb",
    "9p",
    "virtiofs",
    "gpfs",
    "beegfs",
    "wekafs",
)


def explain(case: Case) -> list[Share]:
    excess_ns = case.excess_ns(State.DISK)
    shares = []
    for device, amount_ns in case.excess_by("what", State.DISK).items():
        mount = case.telemetry.labels.get(("mount", device))
        if mount and mount.detail.startswith(_NO_BLOCK_DEVICE):
            shares.append(_slow_mount(case, amount_ns, mount))
            excess_ns -= amount_ns
    return [*shares, slow_disk(case, excess_ns)] if excess_ns > 1 else shares


def flooder(case: Case) -> Suspect | None:
    """Someone else who sent the disks enough for their requests to keep the kernel busy."""
    sent = case.usage(Use.DISK_SUBMIT)
    sent = sent[~np.isin(sent["pid"], list(case.telemetry.target_pids))]
    suspect = case.suspect(case.rise_by_pid(sent, _load(sent)))
    return suspect if suspect and suspect.amount > _FLOOD_BYTES_PER_S else None


def processing(excess_ns: float, suspect: Suspect) -> Share:
    evidence = [
        f"{duration(excess_ns)} of the job's CPU went to the kernel's work "
        f"on disk requests from {suspect}"
    ]
    return Share("io_pressure", excess_ns, LIKELY, evidence, suspect)


def _slow_mount(case: Case, excess_ns: float, mount: Label) -> Share:
    evidence = [f"{duration(excess_ns)} waiting for {mount.text} ({mount.detail})"]
    # A FUSE request is answered by its daemon. Elsewhere the waker is only a lock's last holder.
    suspect = case.suspect(case.excess_by("who", State.DISK)) if "fuse" in mount.detail else None
    if suspect:
        evidence.append(f"it is served by {suspect}")
    advice = "check that mount's server, or copy the data to a local disk"
    return Share("io_pressure", excess_ns, MEASURED, evidence, suspect, advice)


def _load(rows: Table) -> Floats:
    return np.asarray(rows["amount"] + rows["count"] * float(_REQUEST_BYTES))


def _latency_ns(done: Table, window: Window) -> float | None:
    count = window.total(done, "count")
    return window.total(done, "amount") / count if count else None


def slow_disk(case: Case, excess_ns: float) -> Share:
    evidence = [f"{duration(excess_ns)} waiting for disk"]
    sent, done = case.usage(Use.DISK_SUBMIT), case.usage(Use.DISK_DONE)
    is_own = np.isin(sent["pid"], case.pids(State.DISK))
    own, others = sent[is_own], sent[~is_own]
    if own["resource"].any():
        others = others[np.isin(others["resource"], own["resource"])]
        done = done[np.isin(done["resource"], own["resource"])]
    # What clogs a disk was sent a little before the wait, and completes a little after.
    window = case.slow.padded(
        100 * MS if case.scene.has_probes else 0, 20 * MS if case.scene.has_probes else 200 * MS
    )
    senders = case.rise_by_pid(others, _load(others), window)
    own_load = float(window.shares(own) @ _load(own))
    usual_load = case.normal.shares(own) @ _load(own) / case.normal.length_s * window.length_s
    if (
        own_load > 2 * usual_load
        and own_load - usual_load > sum(senders.values()) * window.length_s
    ):
        moved = size(window.total(own, "amount"))
        if sign := memory.sign(case):
            return Share(
                "memory_pressure",
                excess_ns,
                LIKELY,
                [f"{evidence[0]}, moving {moved} for lack of memory", sign],
                memory.suspect(case),
            )
        evidence.append(f"the job itself read or wrote more than usual: {moved}")
        advice = "move that I/O, such as a checkpoint, off the step's thread"
        return Share("application", excess_ns, LIKELY, evidence, advice=advice)

    slow_ns, normal_ns = _latency_ns(done, window), _latency_ns(done, case.normal)
    if slow_ns is not None:
        disks = ", ".join(
            case.telemetry.label("disk", disk) for disk in np.unique(done["resource"]).tolist()
        )
        usual = "" if normal_ns is None else f" (normally {duration(normal_ns)})"
        evidence.append(f"requests to {disks} took {duration(slow_ns)}{usual}")
    suspect = case.suspect(senders)
    if suspect is None or suspect.amount < _BUSY_BYTES_PER_S:
        advice = "check the disk's health and its throughput limits (io.max, the volume's IOPS)"
        return Share("io_pressure", excess_ns, LIKELY, evidence, advice=advice)
    theirs = others[others["pid"] == suspect.task.pid]
    evidence.append(f"{suspect} read or wrote {size(window.rate(theirs, 'amount'))}/s")
    return Share("io_pressure", excess_ns, MEASURED, evidence, suspect)
