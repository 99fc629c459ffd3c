"""Opens a recording, and keeps every whole batch of one that was cut short."""

import json
import os
from collections.abc import Container, Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa

from tailcause.model.coverage import Topic
from tailcause.model.errors import InputError
from tailcause.model.notes import Note, Origin, Unobserved
from tailcause.model.tables import TABLES, Table
from tailcause.model.telemetry import Telemetry
from tailcause.store import format
from tailcause.store.packing import SliceFilter, Unpacker

_END_OF_STREAM = b"\xff\xff\xff\xff\x00\x00\x00\x00"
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
    return Telemetry.join(_read_stream(first, format.NOTES, 1)[0] if first.exists() else []).origin


def read_pieces(
    path: Path, segment: int, name: str, is_kept: SliceFilter | None = None
) -> list[Table]:
    """One table of one segment, in parts that are not empty."""
    file = path / format.file_name(segment, name)
    pieces = _read_stream(file, name, is_kept=is_kept)[0] if file.exists() else []
    return [piece[name] for piece in pieces if len(piece[name])]


def read(path: Path, leave_out: Container[str] = ()) -> Telemetry:
    _check_manifest(path)
    parts = []
    damaged = []
    for file in sorted(path.glob(f"*.*{format.SUFFIX}")):
        name = file.name.split(".")[1]
        if name in leave_out:
            damaged += [] if _has_end(file) else [file.name]
        elif name in TABLES or name == format.NOTES:
            pieces, is_whole = _read_stream(file, name)
            parts += pieces
            if not is_whole:
                damaged.append(file.name)
    telemetry = Telemetry.join([*parts, Telemetry({}, _damage_notes(path, damaged))])
    if not len(telemetry["clock"]):
        raise InputError(f"{path} is empty or was cut off before its first second; record again.")
    return telemetry


def _has_end(file: Path) -> bool:
    try:
        with open(file, "rb") as stream:
            stream.seek(-len(_END_OF_STREAM), os.SEEK_END)
            return stream.read() == _END_OF_STREAM
    except OSError:
        return False


def _damage_notes(path: Path, damaged: list[str]) -> list[Note]:
    if not (path / format.FINISHED).exists():
        text = "it is still being written or was cut off, so its last seconds may be missing"
    elif damaged:
        text = f"the end of {', '.join(damaged)} is damaged and was left out"
    else:
        return []
    return [Unobserved(Topic.RECORDING.value, text)]


def _check_manifest(path: Path) -> None:
    advice = "give the folder that `tailcause run` or `record` wrote"
    advice += ", or give a log with --latency" if os.path.isfile(path) else ""
    try:
        version = int(json.loads((path / format.MANIFEST).read_text())["version"])
    except PermissionError:
        raise InputError(f"Cannot read {path}; run as the user who recorded it.") from None
    except (OSError, ValueError, KeyError, TypeError):
        problem = "is not a recording" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}; {advice}.") from None
    if version > format.VERSION:
        raise InputError(f"{path} has the newer format {version}; upgrade tailcause to read it.")


def _read_stream(
    file: Path, name: str, most_batches: int | None = None, is_kept: SliceFilter | None = None
) -> tuple[list[Telemetry], bool]:
    """The file's pieces, and whether that is all of it."""
    try:
        data = file.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {file} ({error.strerror}); check its owner.") from None
    pieces, unpacker = [], Unpacker(is_kept)
    try:
        for stored in _in_pieces(data, most_batches):
            if name == format.NOTES:
                pieces.append(Telemetry({}, format.decode_notes(stored)))
            else:
                pieces.append(Telemetry({name: format.decode_rows(name, stored, unpacker)}))
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError, IndexError):
        return pieces, False
    return pieces, bool(pieces) and data.endswith(_END_OF_STREAM)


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
