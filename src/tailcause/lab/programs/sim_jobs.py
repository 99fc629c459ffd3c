"""Jobs for the simulated GPU, which wait for it as each framework does. They mark no spans."""

import ctypes as c
import itertools
import os
import queue
import random
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

from tailcause.lab.programs.common import Knob, main, open_knobs, ready, ready_then_pause
from tailcause.lab.programs.sim_device import BLOCKING_EVENT, MAIN, SPINNING_EVENT, SimulatedDevice
from tailcause.lab.programs.sim_replay import Replay
from tailcause.lab.programs.work import Log, compute

_USUAL_STEP_MS = 15  # what the knobs' strengths are meant for
_REQUESTS_PER_S, _SPIN_S = 3, 1


class _Styles:
    def __init__(self, scratch: str, trace: str) -> None:
        self._knobs, self.log = open_knobs(scratch), Log(scratch, with_spans=False)
        self._device = SimulatedDevice(0)
        self._replay = Replay(trace, self._device) if trace else None
        self._scale = self._replay.step_ms / _USUAL_STEP_MS if self._replay else 1

    def _obey_knobs(self) -> None:
        compute(self._knobs[Knob.EXTRA_WORK_MS] * self._scale)
        if ms := self._knobs[Knob.EXTRA_SLEEP_MS]:
            time.sleep(ms * self._scale / 1000)
        if ms := self._knobs[Knob.EXTRA_KERNEL_MS]:
            self._device.launch(ms * self._scale)

    def _launch(self) -> None:
        self._obey_knobs()
        for _ in range(8):
            self._device.launch(1)

    def trace(self, number: int) -> None:
        assert self._replay
        self._obey_knobs()
        self._replay.step(number)

    def pytorch(self, number: int) -> None:
        """`.to(device)` and `.cpu()` wait in their copies, and then synchronise to no effect."""
        compute(5)
        self._device.copy_in(48 << 20, is_pinned=False)
        self._device.wait()
        self._launch()
        self._device.copy_out(4096, is_pinned=False)
        self._device.wait()
        if number % 25 == 0:  # as for logging
            self._device.cuda.cuCtxSynchronize()

    def polling(self, number: int) -> None:
        compute(2)
        self._device.copy_in(24 << 20)
        self._launch()
        self._device.record(SPINNING_EVENT)
        while not self._device.is_done(SPINNING_EVENT):
            pass

    def all_reduce(self, number: int) -> None:
        """As nccl-tests does."""
        self._device.all_reduce((16 << 20) << number % 4)
        self._device.wait()

    def jax(self, number: int) -> None:
        """XLA hears of completion by a callback, which it hands to a thread of its own."""
        if not number:
            self._libc, self._done = c.CDLL(None), queue.SimpleQueue[None]()
            self._semaphore = c.create_string_buffer(32)
            self._libc.sem_init(self._semaphore, 0, 0)
            threading.Thread(target=self._pass_on_callbacks, daemon=True).start()
        compute(2)
        self._device.copy_in(24 << 20)
        self._launch()
        self._device.cuda.cuLaunchHostFunc(c.c_size_t(MAIN), self._libc.sem_post, self._semaphore)
        self._done.get()

    def _pass_on_callbacks(self) -> None:
        while True:
            if not self._libc.sem_wait(self._semaphore):
                self._done.put(None)

    def vllm(self) -> None:
        """It submits a batch before it collects the last, whose event a side thread awaits. A step
        follows its prompts' tokens, and with no request it yields in a loop for a second."""
        arrivals, side = queue.SimpleQueue[tuple[int, int]](), ThreadPoolExecutor(1)
        threading.Thread(target=_arrive, args=[arrivals], daemon=True).start()
        left: list[int] = []  # each request's tokens to come
        pending: tuple[Future[None], float, int] | None = None
        ended = 0.0
        for number in itertools.count():
            new = [] if left or pending else [_await_request(arrivals)]
            began, submitted = time.time(), None
            new += [arrivals.get() for _ in range(arrivals.qsize())]
            if tokens := len(left) + sum(prompt for prompt, _ in new):
                left = [count - 1 for count in (*left, *(n for _, n in new)) if count > 1]
                compute(1)
                self._device.copy_in(8 * tokens)
                self._obey_knobs()
                self._device.launch(7 + tokens / 25)
                self._device.copy_out(4 * tokens, is_pinned=True)
                self._device.record(event := BLOCKING_EVENT + number % 2)
                submitted = side.submit(self._device.await_event, event), began, tokens
            if pending:
                pending[0].result()
                ended = self.log.add("step", max(pending[1], ended), pending[2])
            pending = submitted


def _arrive(arrivals: "queue.SimpleQueue[tuple[int, int]]") -> None:
    chance = random.Random()
    while True:
        time.sleep(chance.expovariate(_REQUESTS_PER_S))
        arrivals.put((int(20 * 40 ** chance.random()), chance.randrange(20, 100)))


def _await_request(arrivals: "queue.SimpleQueue[tuple[int, int]]") -> tuple[int, int]:
    until = time.monotonic() + _SPIN_S
    while arrivals.empty() and time.monotonic() < until:
        os.sched_yield()
    return arrivals.get()


def job(scratch: str, style: str = "pytorch", trace: str = "") -> None:
    """`style` is trace, pytorch, vllm, jax, polling or all_reduce."""
    own = _Styles(scratch, trace)
    ready()
    if style == "vllm":
        own.vllm()
    for number in itertools.count():
        with own.log.timed("step"):
            getattr(own, style)(number)


def tenant(gpu: int, kernel_ms: float = 0, copy_mb: int = 0) -> None:
    """Another user of the GPU. It sleeps through its waits, to take no CPU from the job."""
    ready_then_pause()
    device = SimulatedDevice(gpu, sleeps_in_waits=True)
    while True:
        device.copy_in(copy_mb << 20) if copy_mb else device.launch(kernel_ms)
        device.wait()


if __name__ == "__main__":
    main(job, tenant)
