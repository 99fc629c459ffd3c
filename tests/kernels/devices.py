"""Runs in the guest: a volume on an array on NVMe multipath, a stalled link, and io_uring."""

import fcntl
import mmap
import os
import platform
import signal
import socket
import struct
import subprocess
import time
from pathlib import Path

import uring
from expecting import expect

from tailcause.collect.bpf.probes import Probes
from tailcause.collect.procfs.neighbours import Neighbours
from tailcause.collect.procfs.targets import Targets
from tailcause.collect.sink import Sink
from tailcause.model.states import State
from tailcause.model.tables import Use
from tailcause.model.telemetry import Telemetry

WRITES, WRITE_BYTES = 16, 64 << 10
QUEUE_PACKETS, PACKET_BYTES, HEADER_BYTES = 200, 1000, 42
WAIT_S = 0.2
_DM_CREATE, _DM_RESUME, _DM_LOAD, _IP_RECVERR = 0xC138FD03, 0xC138FD06, 0xC138FD09, 11


def shell(script: str) -> None:
    subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.DEVNULL)


def disk_called(serial: str) -> str:
    disks = Path("/sys/block").glob("nvme?n1")
    return next(d.name for d in disks if (d / "device/serial").read_text().strip() == serial)


def make_volume(shared: str, plain: str) -> None:
    """dm-0 on the mirror md0, of one disk and the other's first partition."""
    shell(f"""
        printf 'n\\np\\n1\\n\\n+8M\\nn\\np\\n2\\n\\n\\nw\\n' | fdisk /dev/{plain} 2>&1
        echo md0 >/sys/module/md_mod/parameters/new_array
        cd /sys/block/md0/md
        echo none >metadata_version; echo raid1 >level; echo 2 >raid_disks
        echo none >resync_start; echo 4096 >component_size
        cat /sys/class/block/{shared}/dev >new_dev; echo 0 >dev-{shared}/slot
        cat /sys/class/block/{plain}p1/dev >new_dev; echo 1 >dev-{plain}p1/slot
        echo active >array_state
    """)
    table = struct.pack("QQiI16s32s", 0, 8192, 0, 0, b"linear", b"/dev/md0 0")
    with open("/dev/mapper/control", "rb") as control:
        for call, targets in ((_DM_CREATE, 0), (_DM_LOAD, 1), (_DM_RESUME, 0)):
            head = struct.pack("6I24x264s", 4, 0, 0, 312 + len(table), 312, targets, b"volume")
            fcntl.ioctl(control, call, head + table)


def write_directly(device: str) -> int:
    disk = os.open(f"/dev/{device}", os.O_RDWR | os.O_DIRECT)
    for _ in range(WRITES):
        os.write(disk, mmap.mmap(-1, WRITE_BYTES))
    return disk


def overfill_link() -> int:
    """Returns how many packets the queue refused."""
    sender, refused = socket.socket(type=socket.SOCK_DGRAM), 0
    sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
    sender.setsockopt(socket.IPPROTO_IP, _IP_RECVERR, 1)
    sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8 << 20)
    for sent in range(1500):
        time.sleep(0.02 * (sent % 250 == 0))  # the emulator takes packets until its socket is full
        try:
            sender.sendto(bytes(PACKET_BYTES), ("192.0.2.255", 9))
        except OSError:
            refused += 1
    time.sleep(0.05)
    # The tracepoint sees only packets that get in, and another band still has room.
    sender.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, 6)
    sender.sendto(bytes(PACKET_BYTES), ("192.0.2.255", 9))
    return refused


def forked(work) -> int:
    """A process that does the work once it is continued."""
    if not (pid := os.fork()):
        try:
            os.kill(os.getpid(), signal.SIGSTOP)
            work()
        finally:
            os._exit(0)
    os.waitpid(pid, os.WUNTRACED)
    return pid


def await_socket_then_timer() -> None:
    ring = uring.Ring()
    with socket.create_server(("127.0.0.1", 0)) as server:
        if not os.fork():
            time.sleep(WAIT_S)
            socket.create_connection(server.getsockname())
            os._exit(0)
        ring.await_readable(server.fileno())
    ring.await_timer(WAIT_S)


def await_reads(device: str) -> None:
    ring, disk = uring.Ring(), os.open(f"/dev/{device}", os.O_RDONLY | os.O_DIRECT)
    for _ in range(WRITES):
        ring.await_read(disk, WRITE_BYTES)


def check_disks(seen: Telemetry, pids: list[int], shared: str, plain: str) -> None:
    job, neighbour, _, reader = pids
    usage, moved = seen["usage"], WRITES * WRITE_BYTES
    sent: dict[tuple[int, str], int] = {}
    for row in usage[usage["kind"] == Use.DISK_SUBMIT]:
        if (disk := seen.label("disk", row["resource"])) != disk_called("root"):
            sent[row["pid"], disk] = sent.get((row["pid"], disk), 0) + row["amount"]
    sent.pop((reader, plain), None)
    wanted = {(job, "dm-0"): moved, (neighbour, plain): moved}
    expect("writes to a volume, and beside it, count once", sent == wanted, sent)
    check_names("the probes", seen, shared, plain)


def check_names(source: str, seen: Telemetry, shared: str, plain: str) -> None:
    usage = seen["usage"]
    timed = {seen.label("disk", disk) for disk in usage["resource"][usage["kind"] == Use.DISK_DONE]}
    below = {label.text: set(label.detail.split()) for label in seen.labels.values()}
    expect(
        f"by {source}, a volume's disks are known and timed, one of them by its paths",
        below.get("dm-0") == {shared, plain} <= timed,
        (below, timed),
    )


def check_link(seen: Telemetry, refused: int) -> None:
    usage = seen["usage"]
    last = max(usage[usage["kind"] == Use.LINK_QUEUE], key=lambda row: row["start_ns"])
    as_packets = last["amount"] / last["count"] / (PACKET_BYTES + HEADER_BYTES)
    drops = usage["amount"][usage["kind"] == Use.LINK_DROPS].sum()
    # The kernel frees a ring's slots in batches, so a full one may hold a few less.
    is_full = QUEUE_PACKETS - 32 <= last["peak"] <= QUEUE_PACKETS + 1
    expect("pfifo_fast's length is seen", is_full, last)
    # Newer drivers also say what they hold, which is at most a ring of 256.
    expect("and its bytes", is_full and 0 <= as_packets - last["peak"] <= 256, as_packets)
    expect(f"and its {refused} drops", drops == refused > 0, drops)


def check_uring(seen: Telemetry, waiter: int, reader: int) -> None:
    def waits_s(pid: int) -> dict[str, float]:
        rows = seen["ledger"][seen["ledger"]["tid"] == pid]
        states = (State.DISK, State.NETWORK, State.TIMER, State.DEVICE)
        return {s.name: rows["dur_ns"][rows["state"] == s].sum() / 1e9 for s in states}

    other, disk = waits_s(waiter), waits_s(reader)
    expect(
        "io_uring's waits for a socket and a timer are not the disk's",
        min(other["NETWORK"], other["TIMER"]) > WAIT_S / 2 > 10 * other["DISK"],
        other,
    )
    expect("and those for a disk are", disk["DISK"] > 0.9 * sum(disk.values()), disk)


def check_devices() -> None:
    modules = Path("/modules", platform.release())
    if not modules.exists():
        print("note: this kernel came without modules, so no array or link is made")
        return
    shell(f"""
        echo pfifo_fast >/proc/sys/net/core/default_qdisc
        echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6
        echo 16000000 >/proc/sys/net/core/wmem_max
        for module in {modules}/*; do insmod $module; done
        ifconfig eth0 txqueuelen {QUEUE_PACKETS} 192.0.2.1 netmask 255.255.255.0 up
    """)
    shared, plain = disk_called("shared"), disk_called("plain")
    make_volume(shared, plain)
    children = _, _, waiter, reader = [
        forked(lambda: write_directly("dm-0")),
        forked(lambda: write_directly(f"{plain}p2")),
        forked(await_socket_then_timer),
        forked(lambda: await_reads(plain)),
    ]
    write_directly("dm-0")  # /proc gives totals, and a disk with none is left out
    sink, proc_sink = Sink(), Sink()
    probes, from_proc = Probes(sink, Targets([waiter, reader])), Neighbours(proc_sink)
    probes.poll(time.monotonic_ns())
    from_proc.poll(time.monotonic_ns())
    for pid in children:
        os.kill(pid, signal.SIGCONT)
        os.waitpid(pid, 0)
    refused = overfill_link()
    probes.poll(time.monotonic_ns())
    from_proc.poll(time.monotonic_ns())
    probes.close()
    shell("ifconfig eth0 down")
    check_disks(seen := sink.take(), children, shared, plain)
    check_names("/proc", proc_sink.take(), shared, plain)
    check_link(seen, refused)
    check_uring(seen, waiter, reader)
