"""InfiniBand and RoCE port counters. RDMA bypasses the queues that the probes see."""

from pathlib import Path

from tailcause.collect import procfs
from tailcause.collect.sink import Sink
from tailcause.model.signals import Signal
from tailcause.model.tables import SECOND

ROOT = Path("/sys/class/infiniband")
# The files that add up to each signal, and what one count is worth.
_COUNTERS = {
    Signal.RDMA_TX: (("counters/port_xmit_data",), 4),
    Signal.RDMA_RX: (("counters/port_rcv_data",), 4),
    Signal.RDMA_WAIT: (("counters/port_xmit_wait",), 1),
    Signal.RDMA_CONGESTION: (("hw_counters/np_cnp_sent", "hw_counters/rp_cnp_handled"), 1),
    Signal.RDMA_RETRIES: (
        (
            "hw_counters/out_of_sequence",
            "hw_counters/packet_seq_err",
            "hw_counters/local_ack_timeout_err",
        ),
        1,
    ),
}
_SATURATED = 2**32 - 1


class Rdma:
    period_ns = SECOND  # each read is a command to the card's firmware

    def __init__(self, sink: Sink, root: Path = ROOT) -> None:
        self._sink = sink
        self.ports = {f"{p.parents[1].name}/{p.name}": p for p in sorted(root.glob("*/ports/*"))}

    def poll(self, now_ns: int) -> None:
        for name, port in self.ports.items():
            if "ACTIVE" not in procfs.read(f"{port}/state"):
                continue
            for signal, (files, unit) in _COUNTERS.items():
                texts = (procfs.read(f"{port}/{file}").strip() for file in files)
                counts = [int(text) for text in texts if text.isdigit()]
                if _SATURATED in counts:
                    self._sink.unobserved("RDMA", f"a counter of {name} is full; reset it")
                elif counts:
                    self._sink.counter(signal, now_ns, sum(counts) * unit, name)

    def close(self) -> None:
        pass
