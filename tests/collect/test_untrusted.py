"""What a job can put in the way of an agent that runs as root."""

import io
import os
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from elftools.common.exceptions import ELFError

from tailcause.collect import mangling, procfs, untrusted
from tailcause.collect.bpf import symbols


@pytest.fixture
def library(tmp_path):
    (tmp_path / "real").mkdir()
    (file := tmp_path / "real/libcuda.so").write_bytes(b"code")
    return symbols.Library(("", file.stat().st_ino), os.getpid(), str(file), "0-0")


def test_no_link_is_followed_on_the_way_to_a_library(library, tmp_path):
    with library.open() as file:
        assert file.read() == b"code"
    (tmp_path / "folder").symlink_to(tmp_path / "real")
    (tmp_path / "file").symlink_to(library.path)
    before = os.listdir("/proc/self/fd")
    for path in ("folder/libcuda.so", "file", "real/../real/libcuda.so", "real/none"):
        assert replace(library, path=f"{tmp_path}/{path}").open() is None
    assert os.listdir("/proc/self/fd") == before


def test_a_pipe_in_a_librarys_place_is_not_opened(library, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    assert replace(library, identity=("", pipe.stat().st_ino), path=str(pipe)).open() is None


def test_a_librarys_own_word_on_its_size_is_not_taken(tmp_path, monkeypatch):
    monkeypatch.setattr(untrusted, "_MOST_READS", 20_000)
    data = bytearray(Path(sys.executable).read_bytes())
    assert symbols.find(io.BytesIO(data), ["cuInit"]) == {}
    # Four billion sections, in a file that is mostly a hole.
    struct.pack_into("<H", data, 0x3C, 0)
    struct.pack_into("<Q", data, struct.unpack_from("<Q", data, 0x28)[0] + 32, 1 << 32)
    with open(tmp_path / "lib.so", "w+b") as file:
        file.write(data)
        file.truncate(1 << 39)
        with pytest.raises(ELFError, match="too large"):
            symbols.find(file, ["cuInit"])


def test_a_huge_file_gives_its_first_whole_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(procfs, "_MOST_BYTES", 100_000)
    (tmp_path / "maps").write_text("a mapping\n" * 100_000)
    text = procfs.read(str(tmp_path / "maps"))
    assert len(text) < 200_000
    assert set(text.splitlines()) == {"a mapping"}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root has privileges to give up")
@pytest.mark.parametrize("may_change_user", [True, False])
def test_the_demangler_keeps_no_privilege(may_change_user):
    code = """
from tailcause.collect.mangling import Demangler
names = Demangler()
assert names.name(b"_Z1fv") == b"f"
print(open(f"/proc/{names._child.pid}/status").read())
"""
    limits = [] if may_change_user else ["--bounding-set=-setuid,-setgid"]  # as in the chart
    command = ["setpriv", "--groups=0,6", *limits, sys.executable, "-c", code]
    lines = subprocess.check_output(command, text=True).strip().splitlines()
    status = {line.split(":")[0]: line.split()[1:] for line in lines}
    assert (int(status["CapPrm"][0], 16), status["NoNewPrivs"]) == (0, ["1"])
    if may_change_user:
        assert (set(status["Uid"] + status["Gid"]), status["Groups"]) == ({"65534"}, [])


def test_a_symbol_that_doubles_at_each_step_costs_only_its_name(monkeypatch):
    monkeypatch.setattr(mangling, "_PAUSE_S", 0)
    digits = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"
    bomb = "_Z1f1pIiiE" + "".join(f"S_IS{digit}_S{digit}_E" for digit in digits)
    names = mangling.Demangler()
    try:
        assert names.name(bomb.encode()) == bomb.encode()
        assert names.name(b"_ZNSt6vectorIiSaIiEE9push_backERKi") == b"std::vector::push_back"
        assert names.name(b"memcpy") == b"memcpy"
    finally:
        names.close()
