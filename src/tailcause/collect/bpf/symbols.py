"""Finds the CUDA and NCCL functions in the files that a process really maps."""

import os
import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import BinaryIO, NamedTuple

from elftools.elf.elffile import ELFFile

from tailcause.collect import procfs, untrusted
from tailcause.model.tables import GpuFunction

# Static cudart hides its symbols, but still calls the driver. PyTorch may link NCCL in.
_LIBRARY = re.compile(r"lib(cudart|cuda|nccl|torch_cuda)\b[^/]*\.so[^/]*$")
_ANY_FILE = re.compile(" /")
_MOST_MAPPINGS = 2048
# An endbr64, and the driver's test whether it is shutting down: a cmpl and a je. They touch
# neither the stack nor an argument, so what follows them serves as the entry.
_PREAMBLE = re.compile(rb"(\xf3\x0f\x1e\xfa)?(\x81\x3d.{8}\x74.(?=\x55))?", re.DOTALL)
# The kernel emulates a push, nop, jump or call. Anything else it single-steps, at a high price.
_EMULATED = re.compile(rb"\x41?[\x50-\x57]|[\x90\xe8\xe9\xeb]")


@dataclass(frozen=True)
class Function:
    """Arguments count from 1, and 0 is none. A copy's direction is its datatype."""

    kind: GpuFunction
    count_at: int = 0
    datatype_at: int = 0
    stream_at: int = 0
    is_runtime: bool = False  # the runtime's functions call the driver's


def _cuda(names: str, kind: GpuFunction, *places: int) -> dict[str, Function]:
    count_at, datatype_at, stream_at = (*places, 0, 0, 0)[:3]
    return {
        name + version + stream: Function(kind, count_at, datatype_at, stream_at, "cuda" in name)
        for name in names.split()
        for version in (["_v2"] if re.search("DtoH|HtoD", name) else ["", "_v2"])
        for stream in ("", "_ptsz", "_ptds")
    }


_NCCL = {
    "ncclAllReduce": Function(GpuFunction.ALL_REDUCE, 3, 4, 7),
    "ncclReduceScatter": Function(GpuFunction.REDUCE_SCATTER, 3, 4, 7),
    "ncclReduce": Function(GpuFunction.REDUCE, 3, 4, 8),
    "ncclBroadcast": Function(GpuFunction.BROADCAST, 3, 4, 7),
    "ncclGather": Function(GpuFunction.GATHER, 3, 4, 7),
    "ncclScatter": Function(GpuFunction.SCATTER, 3, 4, 7),
    "ncclAllGather": Function(GpuFunction.ALL_GATHER, 3, 4, 6),
    "ncclAlltoAll": Function(GpuFunction.ALL_TO_ALL, 3, 4, 6),
    "ncclSend": Function(GpuFunction.SEND, 2, 3, 6),
    "ncclRecv": Function(GpuFunction.RECV, 2, 3, 6),
}
FUNCTIONS = {
    **_cuda("cudaStreamSynchronize cuStreamSynchronize", GpuFunction.STREAM_WAIT, 0, 0, 1),
    **_cuda("cudaDeviceSynchronize cuCtxSynchronize", GpuFunction.DEVICE_WAIT),
    **_cuda("cudaEventSynchronize cuEventSynchronize", GpuFunction.EVENT_WAIT),
    **_cuda("cudaMemcpy cuMemcpy cuMemcpyDtoH cuMemcpyHtoD", GpuFunction.COPY, 3),
    # The driver has another function for the many copies within a device, which never wait.
    **_cuda("cuMemcpyHtoDAsync", GpuFunction.COPY_IN, 3, 0, 4),
    **_cuda("cuMemcpyDtoHAsync", GpuFunction.COPY_OUT, 3, 0, 4),
    **_cuda("cuMemcpyAsync", GpuFunction.ASYNC_COPY, 3, 0, 4),
    **_cuda("cudaMemcpyAsync", GpuFunction.ASYNC_COPY, 3, 4, 5),
    **_cuda("cudaLaunchHostFunc cuLaunchHostFunc", GpuFunction.CALLBACK, 0, 0, 1),
    **_cuda("cudaStreamAddCallback cuStreamAddCallback", GpuFunction.CALLBACK, 0, 0, 1),
    **_cuda("cuInit cuDevicePrimaryCtxRetain cuCtxCreate cuCtxCreate_v4", GpuFunction.INIT),
    **{name + suffix: one for name, one in _NCCL.items() for suffix in ("", "Config")},
}
NCCL_TYPE_BYTES = (1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1)


@dataclass(frozen=True)
class Library:
    identity: tuple[str, int]  # device and inode
    pid: int
    path: str  # as the process sees it
    addresses: str

    @cached_property
    def name(self) -> str:
        return os.path.basename(self.path)

    def open(self) -> BinaryIO | None:
        """The mapped file itself, even if it is deleted or in another mount namespace."""
        with suppress(OSError):
            pinned = os.open(f"/proc/{self.pid}/map_files/{self.addresses}", os.O_PATH)
            return untrusted.opened(pinned, self.identity[1])
        return self.open_by_path()

    def open_by_path(self) -> BinaryIO | None:
        with suppress(OSError):
            return untrusted.opened(untrusted.pinned_in_root(self.pid, self.path), self.identity[1])
        return None


@dataclass(frozen=True)
class ProbePoint:
    offset: int
    is_single_stepped: bool


class Mapping(NamedTuple):
    start: int
    end: int
    offset: int
    library: Library


def code_mappings(pid: int, pattern: re.Pattern[str] = _ANY_FILE) -> list[Mapping]:
    found = []
    for line in procfs.read(f"/proc/{pid}/maps").split("\n"):
        if " r-x" in line and pattern.search(line):
            addresses, _, offset, device, inode, path = line.split(maxsplit=5)
            start, end = (int(address, 16) for address in addresses.split("-"))
            library = Library((device, int(inode)), pid, path, f"{start:x}-{end:x}")
            found.append(Mapping(start, end, int(offset, 16), library))
            if len(found) == _MOST_MAPPINGS:
                break
    return found


def mapped_libraries(pid: int, pattern: re.Pattern[str] = _LIBRARY) -> list[Library]:
    return list({one.library.identity: one.library for one in code_mappings(pid, pattern)}.values())


def find(file: BinaryIO, names: list[str]) -> dict[str, ProbePoint]:
    """Looks in the hash table, as libtorch_cuda has far too many symbols to list."""
    elf = ELFFile(untrusted.Metered(file))
    hashes = elf.get_section_by_name(".gnu.hash") or elf.get_section_by_name(".hash")
    sites: dict[str, ProbePoint] = {}
    for name in names if hashes else ():
        symbol = hashes.get_symbol(name)
        if (
            symbol is None
            or symbol["st_shndx"] == "SHN_UNDEF"
            or symbol["st_info"]["type"] != "STT_FUNC"
        ):
            continue
        offset = next(elf.address_offsets(symbol["st_value"]))
        code = os.pread(file.fileno(), 32, offset)
        if preamble := _PREAMBLE.match(code):
            offset, code = offset + preamble.end(), code[preamble.end() :]
        if all(site.offset != offset for site in sites.values()):
            is_emulated = platform.machine() == "x86_64" and _EMULATED.match(code)
            sites[name] = ProbePoint(offset, is_single_stepped=not is_emulated)
    return sites
