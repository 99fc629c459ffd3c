"""Programs for the simulated GPU. They call CUDA and NCCL as any job would, and mark no spans."""

import ctypes as c
import itertools
import time

from tailcause.lab.programs.common import Knob, main, open_knobs, ready, ready_then_pause
from tailcause.lab.programs.work import Log, compute

_FLOAT32, _TO_DEVICE, _TO_HOST = 7, 1, 2
_MAIN, _SIDE = c.c_void_p(1), c.c_void_p(2)  # streams


class _Device:
    def __init__(self, index: int) -> None:
        self.cuda, self._nccl = c.CDLL("libcudart.so.12"), c.CDLL("libnccl.so.2")
        self.cuda.cudaSetDevice(index)

    def launch(self, ms: float) -> None:
        """The simulator takes a kernel's address for its length in nanoseconds."""
        self.cuda.cudaLaunchKernel(c.c_void_p(int(ms * 1e6)), _MAIN)

    def copy(self, size_bytes: int, direction: int) -> None:
        self.cuda.cudaMemcpy(None, None, c.c_size_t(size_bytes), direction)

    def all_reduce(self, size_bytes: int, stream: c.c_void_p) -> None:
        self._nccl.ncclAllReduce(None, None, c.c_size_t(size_bytes // 4), _FLOAT32, 0, None, stream)


def job(scratch: str, style: str = "plain", gpu: int = 0, load_after_s: float = 0) -> None:
    """`style` is plain, uniform, overlap, graph, poll or all_reduce."""
    knobs, log = open_knobs(scratch), Log(scratch, with_spans=False)
    ready()
    time.sleep(load_after_s)
    device = _Device(gpu)
    cuda = device.cuda

    def plain(number: int) -> None:
        compute(5)
        device.copy(48 << 20, _TO_DEVICE)
        for _ in range(8):
            device.launch(1 + knobs[Knob.EXTRA_KERNEL_MS] / 8)
        cuda.cudaStreamSynchronize(_MAIN)
        device.copy(4, _TO_HOST)
        if number % 25 == 0:  # as for logging
            cuda.cudaDeviceSynchronize()

    def uniform(number: int) -> None:
        for host_ms, kernel_ms in ((2, 1), (0.2, 6), (0.2, 2)):
            compute(host_ms)
            device.launch(kernel_ms)
            cuda.cudaStreamSynchronize(_MAIN)

    def overlap(number: int) -> None:
        compute(1)
        for bucket in range(4):
            device.launch(3 + knobs[Knob.EXTRA_KERNEL_MS] / 4)
            device.all_reduce((8 + bucket) << 20, _SIDE)
        cuda.cudaDeviceSynchronize()

    def graph(number: int) -> None:
        compute(1)
        cuda.cudaGraphLaunch(c.c_void_p(10**7), _MAIN)
        cuda.cudaEventRecord(None, _MAIN)
        cuda.cudaEventSynchronize(None)

    def poll(number: int) -> None:
        device.launch(10 + knobs[Knob.EXTRA_KERNEL_MS])
        cuda.cudaEventRecord(None, _MAIN)
        while cuda.cudaEventQuery(None):
            pass

    def all_reduce(number: int) -> None:
        device.all_reduce((16 << 20) << number % 4, _MAIN)
        cuda.cudaStreamSynchronize(_MAIN)

    step = {f.__name__: f for f in (plain, uniform, overlap, graph, poll, all_reduce)}[style]
    for number in itertools.count():
        with log.timed("step"):
            step(number)


def tenant(gpu: int, kernel_ms: float = 0, copy_mb: int = 0) -> None:
    """Another user of the GPU. It sleeps through its waits, to take no CPU from the job."""
    ready_then_pause()
    device = _Device(gpu)
    device.cuda.cudaSetDeviceFlags(4)
    while True:
        if copy_mb:
            device.copy(copy_mb << 20, _TO_DEVICE)
        else:
            device.launch(kernel_ms)
            device.cuda.cudaStreamSynchronize(_MAIN)


if __name__ == "__main__":
    main(job, tenant)
