"""The C for another machine, and the loader on a kernel that refuses a part of it."""

import runpy
import shutil

import pytest
from elftools.elf.elffile import ELFFile
from support import ROOT

from tailcause.collect.bpf import libbpf, loader


@pytest.fixture(scope="module")
def arm64_build(tmp_path_factory):
    """With one block probe that no verifier accepts."""
    root = tmp_path_factory.mktemp("build")
    for folder in ("src/tailcause/collect/bpf/c", "src/tailcause/lab/simgpu"):
        shutil.copytree(ROOT / folder, root / folder, ignore=shutil.ignore_patterns("*.so"))
    block = root / "src/tailcause/collect/bpf/c/block.h"
    block.write_text(block.read_text().replace("bio = (void *)args[0]", "bio = (void *)args[9]"))
    runpy.run_path(str(ROOT / "hatch_build.py"))["compile_all"](root, "aarch64")
    return root


def machine(path):
    with open(path, "rb") as file:
        return ELFFile(file)["e_machine"]


def test_the_c_compiles_for_arm64(arm64_build):
    stand_ins = (arm64_build / "src/tailcause/lab/simgpu").glob("*.c")
    assert {machine(source.with_suffix(".so")) for source in stand_ins} == {"EM_AARCH64"}
    assert machine(arm64_build / "src/tailcause/collect/bpf/probes.bpf.o") == "EM_BPF"


def test_a_probe_that_the_verifier_refuses_costs_only_its_signal(ebpf, arm64_build, monkeypatch):
    monkeypatch.setattr(loader, "_OBJECT", arm64_build / "src/tailcause/collect/bpf/probes.bpf.o")
    loaded = loader.load()
    running = {name for name, program in loaded.object.programs.items() if program.is_loaded}
    loaded.close()
    assert list(loaded.failures) == ["block I/O"]
    assert {"on_switch", "on_transmit", "on_gpu_entry"} <= running


def test_a_group_that_attaches_in_part_is_detached(ebpf, monkeypatch):
    attach, close, attached = libbpf.Program.attach, libbpf.Link.close, {}

    def refuse_one(program):
        if program.name == "on_receive":
            raise libbpf.BpfError("refused")
        link = attach(program)
        attached[link] = program.name
        return link

    monkeypatch.setattr(libbpf.Program, "attach", refuse_one)
    monkeypatch.setattr(libbpf.Link, "close", lambda link: (attached.pop(link), close(link)))
    loaded = loader.load()
    names = set(attached.values())
    loaded.close()
    assert loaded.failures == {"network traffic": "refused"}
    assert "on_enqueue" in names
    assert not names & set(loader.GROUPS["network traffic"])
