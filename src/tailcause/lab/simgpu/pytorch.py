"""PyTorch's real CUDA build for the simulated GPU: its Python, and the libraries it needs."""

import json
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from elftools.elf.elffile import ELFFile

from tailcause.lab.real import install
from tailcause.lab.rig import Unavailable
from tailcause.lab.simgpu import shim

VARIABLE = "TAILCAUSE_CUDA_PYTHON"
# These would bring NVIDIA's wheels, which PyTorch loads in preference to the stand-in.
_ALONE = ["torch==2.11.0", "accelerate==1.16.0", "lightning", "torchmetrics"]
_OTHERS = ["transformers==5.27.1", "lightning-utilities", "numpy", "psutil", "sympy", "networkx"]
_OTHERS += ["jinja2", "setuptools<82"]
_FUNCTION = re.compile(
    r"_*(cu[A-Z]|cu(da|blas|dnn|fft|rand|solver|sparse|pti)|nccl|nvrtc)|.*nvshmem"
)
_LIBRARY = re.compile(r"lib(cu|nccl|nv)")
_SYMBOL_BYTES, _NO_OPS = 24, "libno-ops.so"
_output = partial(
    install.output,
    failure="There is no PyTorch for the simulated GPU ({}); "
    f"set {VARIABLE} to a Python that has its CUDA build and none of NVIDIA's wheels.",
)


def python(say: Callable[[str], None]) -> Path:
    """The one that the variable names, or else ours, which is installed at its first use."""
    if given := os.environ.get(VARIABLE):
        return Path(given).absolute()

    def create(folder: Path) -> None:
        say(f"Installing PyTorch's CUDA build in {folder} (1.4 GB).")
        pip = folder / "bin/python", "-m", "pip", "install", "--no-compile"
        _output(sys.executable, "-m", "venv", folder)
        _output(*pip, *_OTHERS)
        _output(*pip, "--no-deps", *_ALONE)

    return install.kept("cuda-python", json.dumps(_ALONE + _OTHERS), create) / "bin/python"


def add_libraries(folder: Path, python: Path) -> None:
    """Each NVIDIA library that this Python's PyTorch needs leads to the stand-in in `folder`,
    and after it to a function that does nothing for each one that the stand-in lacks."""
    code = "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    torch = Path(_output(python, "-c", code).strip())
    if not (torch / "lib/libtorch_cuda.so").exists() or any(torch.parent.glob("nvidia/*/lib")):
        raise Unavailable(
            f"{python} must have PyTorch's CUDA build and none of NVIDIA's wheels; "
            f"unset {VARIABLE}, and one is installed."
        )
    functions, libraries = set[str](), set[str]()
    for path in torch.glob("lib/*.so"):
        imported, needed = _imports(path)
        functions.update(filter(_FUNCTION.match, imported))
        libraries.update(filter(_LIBRARY.match, needed))
    shim.write(folder / _NO_OPS, sorted(functions))
    for name in libraries:
        if not (folder / name).exists():
            shim.write(folder / name, needed=["libcuda.so.1", _NO_OPS])


def _imports(path: Path) -> tuple[list[str], list[str]]:
    """Its undefined symbols, and the libraries that it needs."""
    with open(path, "rb") as file:
        elf = ELFFile(file)
        needed = [tag.needed for tag in elf.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")]
        symbols, strings = (elf.get_section_by_name(x).data() for x in (".dynsym", ".dynstr"))
    # There are too many for pyelftools to list. A symbol of section 0 is undefined.
    places = (
        int.from_bytes(symbols[at : at + 4], "little")
        for at in range(0, len(symbols), _SYMBOL_BYTES)
        if symbols[at + 6 : at + 8] == b"\0\0"
    )
    return [strings[at : strings.index(0, at)].decode() for at in places], needed
