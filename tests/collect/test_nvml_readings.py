"""What is made of a driver's awkward answers, through the real bindings' types."""

from types import SimpleNamespace

import pynvml as nv
import pytest

from tailcause.collect.gpu import gpu
from tailcause.collect.sink import Sink
from tailcause.model.signals import Signal
from tailcause.model.tables import MS, Use


@pytest.fixture
def driver(monkeypatch):
    """Every call is unsupported until `answer` gives it a value, a function or an error."""

    def answer(**calls):
        for name, value in calls.items():

            def call(*_, value=value):
                if isinstance(value, nv.NVMLError):
                    raise value
                return value() if callable(value) else value

            monkeypatch.setattr(nv, f"nvmlDeviceGet{name}", call)

    names = [x.removeprefix("nvmlDeviceGet") for x in dir(nv) if x.startswith("nvmlDeviceGet")]
    answer(**dict.fromkeys(names, nv.NVMLError(nv.NVML_ERROR_NOT_SUPPORTED)))
    answer(HandleByIndex=1, UUID="GPU-0", Name="a GPU")
    found = SimpleNamespace(answer=answer, sink=Sink(), now_ns=10**12)
    clock = SimpleNamespace(monotonic_ns=lambda: found.now_ns, time_ns=lambda: found.now_ns)
    monkeypatch.setattr(gpu, "time", clock)
    found.gpu = gpu.Gpu(0, found.sink, lambda action, *arguments: action(*arguments), set())
    return found


def use(percent):
    return [nv.c_nvmlProcessUtilizationSample_t(pid=1, smUtil=percent)]


@pytest.mark.parametrize(
    ("older", "newer", "percents"),
    [
        (use(70), nv.NVMLError(nv.NVML_ERROR_FUNCTION_NOT_FOUND), [70]),
        (nv.NVMLError(nv.NVML_ERROR_NOT_FOUND), use(60), [60]),
        (nv.NVMLError(nv.NVML_ERROR_NOT_SUPPORTED), use(60), [60]),
        (nv.NVMLError(nv.NVML_SUCCESS), use(60), [60]),
        (use(0), use(60), [60]),
        (use(0), nv.NVMLError(nv.NVML_ERROR_ARGUMENT_VERSION_MISMATCH), []),
    ],
)
def test_process_use_comes_from_whichever_call_has_it(driver, older, newer, percents):
    driver.answer(ProcessUtilization=older, ProcessesUtilizationInfo=newer)
    driver.gpu.poll_slow()
    seen = driver.sink.take()
    assert seen["usage"]["amount"][seen["usage"]["kind"] == Use.GPU_BUSY].tolist() == percents
    assert "NVML errors" not in seen.unobserved
    assert "per-process" not in seen.unobserved["GPU fields"]


def test_process_use_that_neither_call_has_is_unobserved(driver):
    driver.gpu.poll_slow()
    assert "per-process utilisation" in driver.sink.take().unobserved["GPU fields"]


@pytest.mark.parametrize(
    ("generation", "gb_per_s", "bits", "counted", "sampled"),
    [(4, 25, 32, 8, 0), (5, 50, 32, 0, 1), (5, 50, 64, 9, 0), (0, 25, 32, 0, 1)],
)
def test_pcie_rate_that_may_have_wrapped_is_unknown(
    driver, generation, gb_per_s, bits, counted, sampled
):
    def fields():
        field = nv.c_nvmlFieldValue_t(fieldId=198, valueType=nv.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG)
        field.value.ullVal = driver.now_ns * gb_per_s % 2**bits
        return [field]

    driver.answer(CurrPcieLinkGeneration=generation, CurrPcieLinkWidth=16, FieldValues=fields)
    driver.answer(PcieThroughput=gb_per_s * 10**9 // 1024)
    for gap_ms in [100] * 5 + [300] + [100] * 4:  # once the poller is held up
        driver.now_ns += gap_ms * MS
        driver.gpu.poll_fast()
    driver.now_ns += MS
    driver.gpu.poll_slow()
    rates = driver.sink.take().series(Signal.PCIE_RX)["GPU-0"]["value"]
    assert rates.tolist() == pytest.approx([gb_per_s * 1e9] * (counted + sampled))
