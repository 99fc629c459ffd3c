"""Boots Debian's kernels under QEMU and runs guest.py on each. Run: make kernels"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import image
import qemu

UNPACK = Path(__file__).parents[2] / "scripts/unpack-debian"
# The cloud builds have NVMe and ext4 built in, so they boot with no modules.
PACKAGES = {
    "5.10": ("bullseye", "linux-image-cloud-{}"),
    "6.1": ("bookworm", "linux-image-cloud-{}"),
    "6.12": ("bookworm", "linux-image-6.12-cloud-{}"),
}


def passes(architecture: str, kernel: Path, disk: Path, blank: Path) -> bool:
    """The guest also gets a disk with two paths, a slow disk, and a link that nobody reads."""
    link, unread = socket.socketpair()
    hardware = [
        # The guest's clock counts its instructions, so load on the host is no fault in the guest.
        *("-m", "1G", "-icount", "shift=1"),
        *("-drive", f"file={blank},format=raw,if=none,id=shared,snapshot=on"),
        *("-drive", f"file={blank},format=raw,if=none,id=plain,snapshot=on,iops_rd=100"),
        *("-device", "nvme-subsys,id=two,nqn=two"),
        *("-device", "nvme,serial=shared,subsys=two") * 2,
        *("-device", "nvme-ns,drive=shared,shared=on"),
        *("-device", "nvme,drive=plain,serial=plain"),
        *("-netdev", f"socket,id=link,fd={link.fileno()}"),
        *("-device", "virtio-net-pci,netdev=link,romfile="),
    ]
    with link, unread:
        return qemu.passes(architecture, kernel, disk, "init=/init", hardware, [link.fileno()])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "kernels",
        nargs="*",
        default=list(PACKAGES),
        help=f"{', '.join(PACKAGES)}, or the path of a vmlinuz with NVMe and ext4 built in",
    )
    parser.add_argument("--arm64", type=Path, metavar="WHEEL", help="boot arm64, with this wheel")
    arguments = parser.parse_args()
    wanted, architecture = arguments.kernels, "arm64" if arguments.arm64 else "amd64"
    if missing := [name for name in wanted if name not in PACKAGES and not Path(name).is_file()]:
        parser.error(f"no such kernel: {', '.join(missing)}")
    failed = []
    with tempfile.TemporaryDirectory(prefix="tailcause-kernels-") as temporary:
        debian, root, disk, blank = (
            Path(temporary, name) for name in ("debian", "root", "disk", "blank")
        )
        suites = {"bookworm": ["busybox-static"]}
        for suite, package in (PACKAGES[name] for name in wanted if name in PACKAGES):
            suites.setdefault(suite, []).append(package.format(architecture))
        for suite, packages in suites.items():
            environment = os.environ | {"DEBIAN_SUITE": suite}
            subprocess.run([UNPACK, debian, architecture, *packages], env=environment, check=True)
        image.build(root, debian, arguments.arm64)
        qemu.make_disk(root, disk, 2)
        blank.write_bytes(bytes(16 << 20))
        for name in wanted:
            print(f"Booting {name} on {architecture}.", flush=True)
            started_s = time.monotonic()
            kernel = next(debian.glob(f"boot/vmlinuz-{name}.*")) if name in PACKAGES else Path(name)
            if not passes(architecture, kernel, disk, blank):
                failed.append(name)
            verdict = "FAILED" if name in failed else "passed"
            print(f"{name} {verdict} in {time.monotonic() - started_s:.0f} s.", flush=True)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
