"""Notes, as a recording ends, what could have given spans. It serves if none were found."""

from tailcause.collect import procfs
from tailcause.collect.procfs import listeners
from tailcause.collect.procfs.targets import Targets
from tailcause.collect.sink import Sink
from tailcause.model.notes import Uses

_FRAMEWORKS = {"PyTorch": "/libtorch_python.so", "JAX": "/jaxlib/"}
_MAX_PROCESSES = 8


def note(sink: Sink, targets: Targets) -> None:
    for pid in sorted(targets.pids)[:_MAX_PROCESSES]:
        mapped = procfs.read(f"/proc/{pid}/maps")
        if frameworks := [name for name, path in _FRAMEWORKS.items() if path in mapped]:
            sink.note(Uses(pid, "framework", frameworks))
        if "/lib/python3" in mapped:
            sink.note(Uses(pid, "interpreter", ["Python"]))
        if ports := sorted({str(one.port) for one in listeners.find({pid})}):
            sink.note(Uses(pid, "port", ports))
