"""Notes, as a recording ends, what could have given spans. It serves if none were found."""

from tailcause.collect import procfs
from tailcause.collect.procfs import listeners
from tailcause.collect.procfs.targets import Targets
from tailcause.collect.sink import Sink
from tailcause.model.notes import Uses
from tailcause.model.tables import SECOND

_FRAMEWORKS = {"PyTorch": "/libtorch_python.so", "JAX": "/jaxlib/"}
_MAX_PROCESSES = 8


class Leads:
    period_ns = 3600 * SECOND

    def __init__(self, sink: Sink, targets: Targets) -> None:
        self._sink, self._targets = sink, targets

    def poll(self, now_ns: int) -> None:
        pass

    def close(self) -> None:
        for pid in sorted(self._targets.pids)[:_MAX_PROCESSES]:
            mapped = procfs.read(f"/proc/{pid}/maps")
            found = {
                "framework": [name for name, path in _FRAMEWORKS.items() if path in mapped],
                "interpreter": ["Python"] * ("/lib/python3" in mapped),
                "port": sorted({str(one.port) for one in listeners.find({pid})}),
            }
            for kind, names in found.items():
                if names:
                    self._sink.note(Uses(pid, kind, names))
