"""Names block devices, and finds the disks below arrays, volumes and NVMe paths."""

import os
import re
from dataclasses import dataclass
from glob import glob

from tailcause.collect import procfs
from tailcause.collect.sink import Sink
from tailcause.model.tables import MS

SYS_BLOCK, DISKSTATS = "/sys/block", "/proc/diskstats"
_SECTOR_BYTES = 512
# Under NVMe multipath, requests are sent to nvme0n1 and complete on a hidden nvme0c1n1.
_NVME_PATH = re.compile(r"(?<=^nvme)(\d+)c\d+(?=n\d+$)")


@dataclass(frozen=True)
class Totals:
    """Of one line of /proc/diskstats. A path has the name of the disk that it leads to."""

    number: int
    name: str
    is_path: bool
    requests: int
    spent_ns: int
    moved_bytes: int


def totals() -> list[Totals]:
    """Partitions are left out, as their disks count them."""
    found = []
    for line in procfs.read(DISKSTATS).splitlines():
        major, minor, name, *texts = line.split()
        if len(texts) >= 8 and os.path.exists(f"{SYS_BLOCK}/{name}"):
            requests, _, sectors, spent_ms = (int(texts[i]) + int(texts[i + 4]) for i in range(4))
            number, disk = procfs.device_number(f"{major}:{minor}"), _NVME_PATH.sub(r"\1", name)
            counts = requests, spent_ms * MS, sectors * _SECTOR_BYTES
            found.append(Totals(number, disk, disk != name, *counts))
    return found


def below(name: str) -> set[str]:
    """The disks at the bottom of an array or a volume. A plain disk has none."""
    found: set[str] = set()
    for member in map(os.path.realpath, glob(f"{SYS_BLOCK}/{name}/slaves/*")):
        is_partition = os.path.exists(f"{member}/partition")
        disk = os.path.basename(os.path.dirname(member) if is_partition else member)
        found |= below(disk) or {disk}
    return found


def label(sink: Sink, number: int, name: str) -> set[str]:
    """Returns the disks below it, which are the label's detail."""
    members = below(name)
    sink.label("disk", number, name, " ".join(sorted(members)))
    return members
