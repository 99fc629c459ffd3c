"""Makes the guest's root: a Python, tailcause with its dependencies, and BusyBox."""

import compileall
import lzma
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from debian_root import MIRROR
from packaging.requirements import Requirement

import tailcause

_HERE = Path(__file__).parent
_SITE = "site"
_MODULES = (
    *("md-mod", "raid1", "dm-mod", "virtio_ring", "virtio", "virtio_pci_legacy_dev"),
    *("virtio_pci_modern_dev", "virtio_pci", "failover", "net_failover", "virtio_net"),
)


def _copy(source: Path, target: Path) -> None:
    """Keeps the file's time, or the guest would compile every module again."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(source, target)


def _dependencies(name: str) -> set[str]:
    requirements = map(Requirement, metadata.requires(name) or [])
    direct = {r.name for r in requirements if not r.marker or r.marker.evaluate({"extra": ""})}
    return direct.union(*map(_dependencies, direct))


def _add_python(root: Path, python: Path) -> None:
    stdlib = sysconfig.get_path("stdlib")
    unused = shutil.ignore_patterns("site-packages", "test", "config-*", "*.opt-?.pyc")
    shutil.copytree(stdlib, f"{root}{stdlib}", ignore=unused)
    _copy(python, Path(f"{root}{python}"))
    for name in _dependencies("tailcause"):
        for file in metadata.files(name) or []:
            if not {"..", "tests", "include"} & set(file.parts) and os.path.exists(file.locate()):
                _copy(Path(file.locate()), root / _SITE / file)
    shutil.copytree(Path(tailcause.__file__).parent, root / _SITE / "tailcause")
    compileall.compile_dir(root / _SITE, quiet=2, stripdir=str(root), prependdir="/")


def _add_libraries(root: Path, python: Path) -> None:
    binaries = [python, *root.rglob("*.so")]
    needed = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    for path in set(re.findall(r"(/\S+) \(0x", needed)):
        if not path.startswith(str(root)):
            _copy(Path(path), Path(f"{root}{path}"))
    _copy(Path("/etc/ld.so.cache"), root / "etc/ld.so.cache")


def _add_arm64_python(root: Path, wheel: Path) -> Path:
    """Debian's, with the wheel. Nothing of that machine's has to run here."""
    extract = ["mmdebstrap", "--quiet", "--variant=extract", "--arch=arm64"]
    subprocess.run([*extract, "--include=python3,libstdc++6", "bookworm", root, MIRROR], check=True)
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 37)]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:"]
    target = ["--python-version=3.11", *platforms, f"--target={root / _SITE}"]
    subprocess.run([*install, *target, wheel], check=True)
    compileall.compile_dir(root / "usr/lib/python3.11", quiet=2, stripdir=str(root), prependdir="/")
    return Path("/usr/bin/python3")


def _add_modules(root: Path, debian: Path) -> None:
    """Numbered in the order to load them in. Those that a kernel has built in are not found."""
    for folder in debian.glob("lib/modules/*"):
        (target := root / "modules" / folder.name).mkdir(parents=True)
        for number, name in enumerate(_MODULES):
            for path in folder.rglob(f"{name}.ko*"):
                with (lzma.open if path.suffix == ".xz" else open)(path, "rb") as file:
                    (target / f"{number:02}-{name}.ko").write_bytes(file.read())


def build(root: Path, debian: Path, arm64_wheel: Path | None) -> None:
    if arm64_wheel:
        python = _add_arm64_python(root, arm64_wheel)
    else:
        python = Path(sys.executable).resolve()
        _add_python(root, python)
        _add_libraries(root, python)
    _add_modules(root, debian)
    _copy(debian / "bin/busybox", root / "bin/busybox")
    for path in (_HERE / "init", *_HERE.glob("*.py"), _HERE.parent / "socket_server.py"):
        _copy(path, root / path.name)
    for name in ("proc", "sys", "dev", "tmp", "var/tmp"):
        (root / name).mkdir(parents=True, exist_ok=True)
    (root / "environment").write_text(
        f"export PATH=/bin PYTHONPATH=/{_SITE} PYTHON={shlex.quote(str(python))}\n"
    )
