"""Our NVML polling and nothing else, so that its cost to a job can be measured."""

import time

from tailcause.collect.gpu import Nvml
from tailcause.collect.sink import Sink
from tailcause.lab.programs.common import main, ready_then_pause


def nvml() -> None:
    sink = Sink()
    source = Nvml(sink)
    source.started.wait()
    ready_then_pause()
    while True:
        time.sleep(0.25)
        source.poll(time.monotonic_ns())
        sink.take()


if __name__ == "__main__":
    main(nvml)
