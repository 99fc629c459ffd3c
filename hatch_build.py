"""Compiles the probes and the lab's stand-ins with the compiler in the `ziglang` wheel."""

import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

GLIBC_MINOR = 17


def compile_c(source: Path, output: Path, *flags: str) -> None:
    compiler = [sys.executable, "-m", "ziglang", "cc", "-O2", "-Wall", "-Werror"]
    subprocess.run([*compiler, *flags, str(source), "-o", str(output)], check=True)


def compile_all(root: Path, machine: str = platform.machine()) -> None:
    """The probes are the same on every machine; `machine` is for the stand-ins."""
    bpf = root / "src/tailcause/collect/bpf"
    flags = ["-target", "bpfel-freestanding", "-mcpu=v3", "-g", "-c"]
    compile_c(bpf / "c/probes.bpf.c", bpf / "probes.bpf.o", *flags)
    simulator = root / "src/tailcause/lab/simgpu"
    flags = ["-target", f"{machine}-linux-gnu.2.{GLIBC_MINOR}", "-shared", "-fPIC", "-s"]
    for source in simulator.glob("*.c"):
        compile_c(source, source.with_suffix(".so"), *flags, "-fno-omit-frame-pointer")


class CompileHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name == "wheel":
            machine = os.environ.get("TAILCAUSE_MACHINE", platform.machine())
            compile_all(Path(self.root), machine)
            build_data["pure_python"] = False
            # Only the stand-ins use the C library.
            system = f"manylinux_2_{GLIBC_MINOR}" if platform.libc_ver()[0] == "glibc" else "linux"
            build_data["tag"] = f"py3-none-{system}_{machine}"


if __name__ == "__main__":
    compile_all(Path(__file__).parent)
