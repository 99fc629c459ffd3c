"""The C for another machine, and the loader on a kernel that refuses a part of it."""

import runpy
import shutil

import pytest
from elftools.elf.elffile import ELFFile
from support import ROOT

from tailcause.collect.bpf import loader


@pytest.fixture(scope="module")
def arm64_build(tmp_path_factory):
    """With a block probe that no verifier accepts, and one that reads a field of no kernel."""
    root = tmp_path_factory.mktemp("build")
    for folder in ("src/tailcause/collect/bpf/c", "src/tailcause/lab/simgpu"):
        shutil.copytree(ROOT / folder, root / folder, ignore=shutil.ignore_patterns("*.so"))
    for name, sound, broken in (
        ("block.h", "bio = (void *)args[0]", "bio = (void *)args[9]"),
        ("kernel.h", "u64 jobctl;", "u64 jobctl, renamed;"),
        ("sched.h", "sender->flags", "sender->renamed"),
    ):
        path = root / "src/tailcause/collect/bpf/c" / name
        path.write_text(path.read_text().replace(sound, broken))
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
    assert [part.programs for part in loaded.missing] == [("on_bio",), ("on_signal",)]
    assert "the kernel refused on_bio (invalid bpf_context access" in loaded.failures["block I/O"]
    assert "a field that this kernel does not have" in loaded.failures["who stops a job"]
    assert {"on_request_done", "on_switch", "on_transmit", "on_gpu_entry"} <= running
