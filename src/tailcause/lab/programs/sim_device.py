"""The simulated GPU, through the calls that a job would make of CUDA and NCCL."""

import ctypes as c
from collections.abc import Callable

MAIN, SIDE = 1, 2  # streams
SPINNING_EVENT, BLOCKING_EVENT = 0, 4  # each is the first of four
_FLOAT32, _BLOCKING_SYNC = 7, 4
_word = c.c_size_t


class _UniqueId(c.Structure):
    _fields_ = (("text", c.c_char * 128),)


def _made(make: Callable[..., int], *arguments: object) -> c.c_void_p:
    make(c.byref(handle := c.c_void_p()), *arguments)
    return handle


class SimulatedDevice:
    def __init__(self, index: int, *, sleeps_in_waits: bool = False) -> None:
        self.cuda = cuda = c.CDLL("libcuda.so.1")
        cuda.cudaSetDevice(index)
        cuda.cuCtxSetFlags(_BLOCKING_SYNC if sleeps_in_waits else 0)
        self._streams = {MAIN: _word(MAIN), SIDE: _made(cuda.cudaStreamCreate)}
        self._events = [_made(cuda.cuEventCreate, x >= BLOCKING_EVENT) for x in range(8)]
        self._pinned = _made(cuda.cudaHostAlloc, _word(1))  # no bytes move, so one is enough
        cuda.ncclGetUniqueId(c.byref(unique := _UniqueId()))
        self._group = _made(cuda.ncclCommInitRank, 1, unique, 0)

    def launch(self, ms: float) -> None:
        self.cuda.cuLaunchKernel(_word(int(ms * 1e6)))

    def copy_in(self, size_bytes: int, stream: int = MAIN, *, is_pinned: bool = True) -> None:
        source = self._pinned if is_pinned else None
        self.cuda.cuMemcpyHtoDAsync_v2(None, source, _word(size_bytes), self._streams[stream])

    def copy_out(self, size_bytes: int, *, is_pinned: bool) -> None:
        target = self._pinned if is_pinned else None
        self.cuda.cuMemcpyDtoHAsync_v2(target, None, _word(size_bytes), _word(MAIN))

    def all_reduce(self, size_bytes: int, ms: float = 0) -> None:
        """With no length given, it takes as long as its bytes do."""
        self.cuda.simgpu_fix_collectives(self._group, _word(int(ms * 1e6)))
        count = _word(size_bytes // 4)
        self.cuda.ncclAllReduce(None, None, count, _FLOAT32, 0, self._group, _word(MAIN))

    def record(self, event: int) -> None:
        self.cuda.cuEventRecord(self._events[event], _word(MAIN))

    def is_done(self, event: int) -> bool:
        return not self.cuda.cuEventQuery(self._events[event])

    def await_event(self, event: int) -> None:
        self.cuda.cuEventSynchronize(self._events[event])

    def wait(self) -> None:
        self.cuda.cuStreamSynchronize(_word(MAIN))
