"""Opens a recording, and keeps every whole batch of one that was damaged or cut short."""

import json
import os
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pyarrow as pa

from tailcause.model.coverage import Topic
from tailcause.model.errors import InputError, as_input_error
from tailcause.model.notes import DAMAGED, Loss, Note, Origin, Unobserved
from tailcause.model.store import EARLIEST_NS, LATEST_NS
from tailcause.model.tables import TABLES, Table
from tailcause.model.telemetry import Telemetry
from tailcause.store import blocks, format, places, status
from tailcause.store.packing import SliceFilter, Unpacker

_PIECE_ROWS = 20_000


def find(path: Path) -> list[Path]:
    """The recording, or those in a folder of them."""
    try:
        if not (path / format.MANIFEST).exists() and path.is_dir():
            found = (one for one in path.iterdir() if one.is_dir())
            return sorted(
                one for one in found if one.suffix == ".rec" or (one / format.MANIFEST).exists()
            ) or [path]
    except OSError:
        pass  # reading it says why
    return [path]


def origin(path: Path) -> Origin:
    """Reads only the start."""
    _check_manifest(path)
    first = path / format.file_name(0, format.NOTES)
    runs = _intact(first, format.NOTES).runs[:1] if first.exists() else []
    with suppress(_Damaged):
        return Telemetry.join(_decoding(runs, format.NOTES, 1, None)).origin
    return Telemetry().origin


def read_runs(path: Path, segment: int, name: str, size_bytes: int = 0) -> list[blocks.Run]:
    """One table of one segment, not yet decoded."""
    file = path / format.file_name(segment, name)
    return _intact(file, name, size_bytes).runs if file.exists() else []


def decode(runs: list[blocks.Run], name: str, keep: SliceFilter | None = None) -> Iterator[Table]:
    """In pieces that are not empty, each when it is asked for. `read` tells of any damage."""
    with suppress(_Damaged):
        yield from filter(len, (piece[name] for piece in _decoding(runs, name, None, keep)))


def read_pieces(path: Path, segment: int, name: str) -> Iterator[Table]:
    return decode(read_runs(path, segment, name), name)


def read(
    path: Path,
    leave_out: Container[str] = (),
    reduce: Callable[[str, Table], Table] = lambda _, rows: rows,
) -> Telemetry:
    """What is left out is still checked. `reduce` says what to keep of each piece of a table."""
    damaged = [] if _check_manifest(path) else [format.MANIFEST]
    is_finished, parts, losses = (path / format.FINISHED).exists(), list[Telemetry](), list[Note]()
    has_seals = False
    for file in sorted(path.glob(f"*.*{format.SUFFIX}")):
        if (name := file.name.split(".")[1]) in TABLES or name == format.NOTES:
            found = _intact(file, name)
            has_seals |= found.last_ns != EARLIEST_NS
            runs, count, is_read = [] if name in leave_out else found.runs, len(parts), False
            with suppress(_Damaged):
                for one in _decoding(runs, name, None, None):
                    parts.append(Telemetry({name: reduce(name, one[name])}) if one.tables else one)
                is_read = len(parts) > count or not runs
            if not (is_read and found.has_end) and (is_finished or _has_sequel(file)):
                found.holes_ns.append((found.last_ns, LATEST_NS))
            losses += [Loss(*hole, DAMAGED, 1) for hole in found.holes_ns]
            if found.holes_ns:
                damaged.append(file.name)
    if is_finished and has_seals:  # the first release neither sealed nor listed its files
        listed = (path / format.FINISHED).read_text("ascii", errors="replace")
        names = {name for name in listed.split() if name.endswith(format.SUFFIX)}
        if missing := sorted(names - set(os.listdir(path))):
            damaged += missing
            losses.append(Loss(EARLIEST_NS, LATEST_NS, DAMAGED, len(missing)))
        if not listed.endswith(format.END_OF_LIST):
            damaged.append(format.FINISHED)
    problems = [f"damaged parts of {', '.join(damaged)} were left out"] if damaged else []
    if not is_finished:
        problems += ["it is still being written or was cut off, so its last seconds may be missing"]
    notes = [Unobserved(Topic.RECORDING.value, "; ".join(problems))] if problems else []
    if (later := places.of_run(path, 2)).exists():
        notes.append(
            Unobserved(
                "later runs",
                f"they are in separate recordings next to this one, starting with {later.name}",
            )
        )
    beside = [*status.ending(path), *([] if is_finished else status.last_positions(path))]
    telemetry = Telemetry.join([*parts, Telemetry({}, [*losses, *notes, *beside])])
    if not len(telemetry["clock"]):
        problem = "is damaged" if damaged else "is empty or was cut off before its first second"
        raise InputError(f"{path} {problem}; record again.")
    return telemetry


def _has_sequel(file: Path) -> bool:
    """Then its segment had been closed."""
    number = file.name.partition(".")[0]
    return number.isdigit() and file.with_name(format.file_name(int(number) + 1, "clock")).exists()


def _check_manifest(path: Path) -> bool:
    """Returns whether it is whole."""
    advice = "give a log, or the folder that `tailcause run` or `record` wrote"
    try:
        version = int(json.loads((path / format.MANIFEST).read_text())["version"])
    except PermissionError:
        raise InputError(f"Cannot read {path}; run as the user who recorded it.") from None
    except (OSError, ValueError, KeyError, TypeError):
        if os.path.exists(path / format.file_name(0, "clock")):
            return False
        problem = "is not a recording" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}; {advice}.") from None
    if version > format.VERSION:
        raise InputError(f"{path} has the newer format {version}; upgrade tailcause to read it.")
    return True


def _intact(file: Path, name: str, run_bytes: int = 0) -> blocks.Intact:
    with as_input_error(f"Cannot read {file}", "check its owner"):
        return blocks.intact(file.read_bytes(), format.schema(name), run_bytes)


class _Damaged(Exception):
    pass


def _decoding(
    runs: list[blocks.Run], name: str, most_batches: int | None, is_kept: SliceFilter | None
) -> Iterator[Telemetry]:
    try:
        for since_us, data in runs:
            unpacker = Unpacker(is_kept, since_us)
            for stored in _in_pieces(data, most_batches):
                if name == format.NOTES:
                    yield Telemetry({}, format.decode_notes(stored))
                else:
                    yield Telemetry({name: format.decode_rows(name, stored, unpacker)})
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError, IndexError) as error:
        # With no seal, it is more likely a damaged length that asked for so much.
        if isinstance(error, MemoryError) and blocks.has_seals(data):
            raise
        raise _Damaged from error


def _in_pieces(data: bytes, most_batches: int | None) -> Iterator[pa.Table]:
    """Small enough to be decoded in the CPU's cache. Damage is raised after what came before."""
    batches, rows, damage = [], 0, None
    try:
        options = pa.ipc.IpcReadOptions(use_threads=False)
        for batch in islice(pa.ipc.open_stream(data, options=options), most_batches):
            batch.validate(full=True)
            batches.append(batch)
            if (rows := rows + len(batch)) >= _PIECE_ROWS:
                yield pa.Table.from_batches(batches)
                batches, rows = [], 0
    except (pa.ArrowException, OSError) as error:
        damage = error
    if batches:
        yield pa.Table.from_batches(batches)
    if damage:
        raise damage
