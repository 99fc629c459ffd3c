"""The JAX hook's steps on a modelled GPU, whose clock is the test's."""

from types import SimpleNamespace

import numpy as np
import pytest

from tailcause.instrument.frameworks.training import jax_loop, jax_queue

MS = 10**6


class Device:
    """It queues up to 32 calls, as JAX does. It also stands in for the module `marks`."""

    def __init__(self):
        self.now_ns, self.ends_ns, self.steps_ms, self.waits = 10**9, [0], [], []
        device = self

        class Array:
            sharding = SimpleNamespace(device_set=[SimpleNamespace(platform="gpu")])
            is_donated = False

            def __init__(self):
                self.ready_ns = device.ends_ns[-1]

            def is_deleted(self):
                return self.is_donated

            def is_ready(self):
                assert not self.is_donated
                return device.now_ns >= self.ready_ns

        class Period:
            def __init__(self):
                self.start_ns = device.now_ns

            def go_on(self, name):
                device.report_step(name, self.start_ns, device.now_ns)
                self.start_ns = device.now_ns

        self.Array, self.Period = Array, Period

    def report_step(self, name, start_ns, end_ns):
        self.steps_ms.append((end_ns - start_ns) / MS)

    def report_gpu_wait(self, start_ns, end_ns):
        self.waits.append((start_ns, end_ns))

    def train(self, count, every, host_ms=1, gpu_ms=lambda step: 50, lag=0, is_read_seen=True):
        loop, function = jax_loop.JaxLoop(), jax_loop.Function("step", None, is_the_jobs=True)
        function.is_training, losses, state = True, [], {"weights": self.Array()}
        for step in range(count):
            self.now_ns = max(self.now_ns + host_ms * MS, self.ends_ns[-32:][0])
            self.ends_ns.append(max(self.now_ns, self.ends_ns[-1]) + gpu_ms(step) * MS)
            state["weights"].is_donated = True
            output = self.Array(), {"weights": self.Array()}
            loop.end_call(function, output)
            losses, state = [*losses[-1:], output[0]], output[1]
            if (step + 1) % every == 0 and len(losses) > lag:
                start_ns = loop.begin_wait()
                self.now_ns = max(self.now_ns, losses[-1 - lag].ready_ns)
                if is_read_seen:
                    loop.end_wait(start_ns)
        return np.array(self.steps_ms[1:])


@pytest.fixture
def device(monkeypatch):
    device = Device()
    for module in (jax_loop, jax_queue):
        monkeypatch.setattr(module, "marks", device)
        monkeypatch.setattr(module, "monotonic_ns", lambda: device.now_ns)
    monkeypatch.setattr(jax_queue.Queue, "array_type", device.Array)
    monkeypatch.setattr(jax_loop.with_loaders.this_thread.loop, "is_led", False)
    return device


@pytest.mark.parametrize("is_read_seen", [True, False])
@pytest.mark.parametrize("host_ms", [1, 35])
@pytest.mark.parametrize("every", [1, 10, 50, 500, 10**6])
def test_steady_loop_has_even_steps_however_rarely_it_reads(device, every, host_ms, is_read_seen):
    steps_ms = device.train(1500, every, host_ms, is_read_seen=is_read_seen)
    assert 1400 < len(steps_ms) < 1500
    # After each read the device does idle, until the host has queued the next step.
    assert steps_ms.mean() == pytest.approx(50 + host_ms / every, rel=0.01)
    assert 47 < steps_ms.min() <= steps_ms.max() <= 50 + host_ms + 2


@pytest.mark.parametrize(("every", "lag"), [(1, 0), (1, 1), (10**6, 0)])
def test_loop_that_the_device_paces_shows_one_slow_step_as_one(device, every, lag):
    steps_ms = device.train(600, every, gpu_ms=lambda step: 450 if step == 400 else 50, lag=lag)
    assert steps_ms[steps_ms > 60].tolist() == pytest.approx([450], abs=2)


def test_slower_device_loses_as_much_in_a_loop_that_runs_ahead(device):
    steps_ms = device.train(600, 20, gpu_ms=lambda step: 100 if 300 <= step < 340 else 50)
    assert steps_ms[steps_ms > 60].tolist() == pytest.approx([100] * 40, abs=1)


def test_only_time_in_which_the_device_had_work_is_a_wait_for_it(device):
    device.train(100, 10**6, host_ms=60)
    assert device.waits == []
    start_ns = device.now_ns
    device.train(100, 10, host_ms=10)
    waited_ns = sum(end_ns - since_ns for since_ns, end_ns in device.waits)
    assert waited_ns == pytest.approx(100 * 50 * MS, rel=0.01)
    assert waited_ns < device.now_ns - start_ns
