"""Boots Debian's kernels under QEMU and runs guest.py on each. Run: make kernels"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import image

UNPACK = Path(__file__).parents[2] / "scripts/unpack-debian"
# The cloud builds have NVMe and ext4 built in, so they boot with no modules.
PACKAGES = {"6.1": "linux-image-cloud-amd64", "6.12": "linux-image-6.12-cloud-amd64"}
TIMEOUT_S = 600


def passes(kernel: Path, disk: Path) -> bool:
    options = (
        "console=ttyS0 loglevel=3 panic=-1 root=/dev/nvme0n1 rootwait rw init=/init "
        "cgroup_no_v1=all mitigations=off cryptomgr.notests"
    )
    command = [
        *("qemu-system-x86_64", "-nodefaults", "-no-reboot", "-display", "none"),
        *("-accel", "tcg", "-cpu", "Nehalem", "-m", "1G", "-serial", "stdio"),
        # The guest's clock counts its instructions, so load on the host is no fault in the guest.
        *("-icount", "shift=1"),
        *("-drive", f"file={disk},format=raw,if=none,id=root,snapshot=on"),
        *("-device", "nvme,drive=root,serial=root", "-kernel", str(kernel), "-append", options),
    ]
    with subprocess.Popen(
        ["timeout", "--foreground", str(TIMEOUT_S), *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as guest:
        assert guest.stdout
        try:
            has_passed = False
            for line in guest.stdout:
                print(f"  {line}", end="", flush=True)
                has_passed |= line.strip() == "guest exit status: 0"
        finally:
            guest.terminate()
    return has_passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "kernels",
        nargs="*",
        default=list(PACKAGES),
        help=f"{' or '.join(PACKAGES)}, or the path of a vmlinuz with NVMe and ext4 built in",
    )
    wanted = parser.parse_args().kernels
    if missing := [name for name in wanted if name not in PACKAGES and not Path(name).is_file()]:
        parser.error(f"no such kernel: {', '.join(missing)}")
    failed = []
    with tempfile.TemporaryDirectory(prefix="tailcause-kernels-") as temporary:
        debian, root, disk = (Path(temporary, name) for name in ("debian", "root", "disk"))
        packages = [PACKAGES[name] for name in wanted if name in PACKAGES]
        subprocess.run([UNPACK, debian, "amd64", "busybox-static", *packages], check=True)
        image.build(root, debian / "bin/busybox", disk)
        for name in wanted:
            print(f"Booting {name}.", flush=True)
            started_s = time.monotonic()
            kernel = next(debian.glob(f"boot/vmlinuz-{name}.*")) if name in PACKAGES else Path(name)
            if not passes(kernel, disk):
                failed.append(name)
            verdict = "FAILED" if name in failed else "passed"
            print(f"{name} {verdict} in {time.monotonic() - started_s:.0f} s.", flush=True)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
