"""How active a GPU's units are, from GPM. Hopper and later have it."""

from typing import Any

import pynvml as nv

from tailcause.model.signals import Signal

_MIB = 1 << 20
# By GPM's number: the signal, and the factor to its unit.
METRICS = {
    2: (Signal.GPU_SM_ACTIVE, 1),
    5: (Signal.GPU_TENSOR_ACTIVE, 1),
    10: (Signal.GPU_MEMORY_ACTIVE, 1),
    20: (Signal.PCIE_TX, _MIB),
    21: (Signal.PCIE_RX, _MIB),
    60: (Signal.GPU_NVLINK_RX, _MIB),
    61: (Signal.GPU_NVLINK_TX, _MIB),
}


class Activity:
    """A metric is the mean between two samples, which must be over 100 ms apart."""

    def __init__(self) -> None:
        self._samples: list[Any] = []
        self._has_first = False

    def read(self, handle: Any) -> dict[Signal, float]:
        """Since the last call."""
        if not self._samples:
            if not nv.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
                raise nv.NVMLError(nv.NVML_ERROR_NOT_SUPPORTED)
            self._samples = [nv.nvmlGpmSampleAlloc() for _ in range(2)]
        had_first, self._has_first = self._has_first, False
        self._samples.reverse()
        nv.nvmlGpmSampleGet(handle, self._samples[1])
        self._has_first = True
        if not had_first:
            return {}
        request = nv.c_nvmlGpmMetricsGet_t(
            nv.NVML_GPM_METRICS_GET_VERSION, len(METRICS), *self._samples
        )
        metrics = request.metrics[: len(METRICS)]
        for metric, number in zip(metrics, METRICS, strict=True):
            metric.metricId = number
        nv.nvmlGpmMetricsGet(request)
        return {
            signal: metric.value * factor
            for metric, (signal, factor) in zip(metrics, METRICS.values(), strict=True)
            if metric.nvmlReturn == 0 and metric.value >= 0
        }

    def close(self) -> None:
        while self._samples:
            nv.nvmlGpmSampleFree(self._samples.pop())
