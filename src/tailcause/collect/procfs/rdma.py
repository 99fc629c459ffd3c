"""Counters of the targets' InfiniBand and RoCE ports. RDMA bypasses the queues that probes see."""

import re
from pathlib import Path

from tailcause.collect import procfs
from tailcause.collect.procfs.targets import Targets
from tailcause.collect.sink import Sink, Source
from tailcause.model.notes import Uses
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
_SATURATED, _SURVEY_NS = 2**32 - 1, 10 * SECOND


class Rdma(Source):
    period_ns = SECOND  # each read is a command to the card's firmware

    def __init__(self, sink: Sink, targets: Targets, root: Path = ROOT) -> None:
        self._sink, self._targets, self._root = sink, targets, root
        self._used: dict[int, list[str]] = {}
        self._next_survey_ns = 0
        self.ports = {f"{p.parents[1].name}/{p.name}": p for p in sorted(root.glob("*/ports/*"))}

    def poll(self, now_ns: int) -> None:
        if now_ns >= self._next_survey_ns:
            self._next_survey_ns, known = now_ns + _SURVEY_NS, self._used
            self._used = {pid: self._ports_of(pid) for pid in self._targets.pids}
            for pid, names in self._used.items():
                if names != known.get(pid, []):
                    self._sink.note(Uses(pid, "rdma", names))
        for name in sorted({name for names in self._used.values() for name in names}):
            port = self.ports[name]
            if "ACTIVE" not in procfs.read(f"{port}/state"):
                continue
            for signal, (files, unit) in _COUNTERS.items():
                texts = (procfs.read(f"{port}/{file}").strip() for file in files)
                counts = [int(text) for text in texts if text.isdigit()]
                if _SATURATED in counts:
                    self._sink.unobserved("RDMA", f"a counter of {name} is full; reset it")
                elif counts:
                    self._sink.counter(signal, now_ns, sum(counts) * unit, name)

    def _ports_of(self, pid: int) -> list[str]:
        """A process maps the doorbells of each device that it has opened."""
        verbs = set(re.findall(r"/dev/infiniband/(uverbs\d+)", procfs.read(f"/proc/{pid}/maps")))
        devices = {procfs.read(f"{self._root}_verbs/{name}/ibdev").strip() for name in verbs}
        return [name for name in self.ports if name.partition("/")[0] in devices]
