"""A recording with the user's files laid over it, as one store."""

from collections.abc import Collection

from tailcause.model.store import EARLIEST_NS, LATEST_NS, Store
from tailcause.model.tables import TABLES
from tailcause.model.telemetry import Telemetry


class Overlay:
    """The files' spans take the place of the recorded ones, and the rest is added."""

    def __init__(self, recording: Store, files: Telemetry) -> None:
        self._recording, self._files = recording, files
        self._last: tuple[Telemetry, Telemetry] | None = None

    def read(
        self,
        tables: Collection[str] = TABLES,
        start_ns: int = EARLIEST_NS,
        end_ns: int = LATEST_NS,
        tids: tuple[int, ...] = (),
    ) -> Telemetry:
        recorded = self._recording.read(tables, start_ns, end_ns, tids)
        if not self._last or self._last[0] is not recorded:
            kept = {name: rows for name, rows in recorded.tables.items() if name != "spans"}
            self._last = recorded, Telemetry.join([Telemetry(kept, recorded.notes), self._files])
        return self._last[1]
