"""PyTorch's flight-recorder dumps: a pickle or a JSON file for each rank, named by its number."""

import io
import json
import pickle
import re
from pathlib import Path
from typing import Any, NoReturn

from tailcause.model.errors import InputError, as_input_error
from tailcause.model.frames import describe
from tailcause.model.ranks import Call, Dump

_NAME = re.compile(r"(\d{1,7})(\.(json|pkl|pickle))?$")
_START = re.compile(rb"\x80[\x02-\x05]|(\xef\xbb\xbf)?\s*\{")
_KEYS = re.compile(rb"pg_config|pg_status|collective_seq_id")
_PEEK_BYTES, _MOST_BYTES = 1 << 16, 1 << 30
_PEERS = re.compile(r"(\d+)(?:->|<-)(\d+)")
_SAME_SHAPE = ("all_reduce", "broadcast", "reduce")  # on every rank


class _Data(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and a dump holds only data")


def find(path: Path) -> list[Path]:
    """The dumps in a folder, or the file if it is one."""
    try:
        files = sorted(path.iterdir()) if path.is_dir() else [path]
    except OSError:
        return []  # reading it as a recording says why
    with as_input_error(f"Cannot read the files of {path}", "check their permissions"):
        return [file for file in files if _NAME.search(file.name) and _is_dump(file)]


def _is_dump(file: Path) -> bool:
    if not file.is_file():
        return False
    with open(file, "rb") as stream:
        start = stream.read(_PEEK_BYTES)
    return bool(_START.match(start) and _KEYS.search(start))


def read(files: list[Path]) -> list[Dump]:
    found: dict[int, Path] = {}
    for file in files:
        rank = int(_NAME.search(file.name)[1])  # type: ignore[index]
        if found.setdefault(rank, file) != file:
            raise InputError(
                f"{found[rank]} and {file} are both dumps of rank {rank}; move away the older one."
            )
    members: dict[str, tuple[int, ...]] = {}  # by their text, as every rank lists the same
    return [_read(file, rank, members) for rank, file in found.items()]


def _read(file: Path, rank: int, members: dict[str, tuple[int, ...]]) -> Dump:
    with as_input_error(f"Cannot read {file}", "check its permissions"):
        if file.stat().st_size > _MOST_BYTES:
            raise InputError(f"{file} is over 1 GB; rerun with a smaller TORCH_FR_BUFFER_SIZE.")
        data = file.read_bytes()
    try:
        dump = _Data(io.BytesIO(data)).load() if data[0] == pickle.PROTO[0] else json.loads(data)
        return _parsed(dump, rank, members)
    except Exception as error:  # a damaged pickle may raise anything
        raise InputError(
            f"{file} is not a complete flight-recorder dump ({error}); copy it again, or move it "
            "out of the folder."
        ) from None


def _parsed(dump: Any, rank: int, known: dict[str, tuple[int, ...]]) -> Dump:
    members = {}
    for name, group in dump.get("pg_config", {}).items():
        if (text := str(group["ranks"])) not in known:
            known[text] = tuple(map(int, json.loads(text)))
        members[str(name)] = known[text]
    pending, finished, last = [], dict[str, int](), None
    for entry in dump.get("entries", ()):
        call = _call(entry, members)
        # Gloo's entries have no events, and stay "scheduled" until they are retired.
        is_gloo = entry["profiling_name"].startswith("gloo")
        is_done = entry["state"] == "completed" or (is_gloo and entry.get("retired"))
        last = call if is_gloo and not entry.get("is_p2p") else None
        if not is_done:
            pending.append(call)
        if not entry.get("is_p2p") and not any(x.group == call.group for x in pending[:-1][:64]):
            finished[call.group] = max(finished.get(call.group, 0), call.number - (not is_done))
    statuses = dump.get("pg_status", {}).items()
    by_id = {int(key): int(one["last_completed_collective"]) for key, one in statuses}
    return Dump(rank, members, pending, finished, by_id, last)


def _call(entry: Any, members: dict[str, tuple[int, ...]]) -> Call:
    group, description = map(str, entry["process_group"])
    name, peer = str(entry["profiling_name"]).partition(":")[2].lstrip("_"), None
    if entry.get("is_p2p") and (pair := _PEERS.search(name)):  # numbered within the group
        peer = members[group][int(pair[2])] if members.get(group) else int(pair[2])
    frames = [(x["name"], x["filename"], int(x["line"])) for x in entry.get("frames") or ()]
    return Call(
        group=group,
        group_id=int(entry["pg_id"]),
        description=description if description not in ("", "undefined") else f"group {group}",
        number=int(entry["p2p_seq_id" if entry.get("is_p2p") else "collective_seq_id"]),
        name=name,
        shape=str(entry.get("input_sizes", ""))[1:-1] if name in _SAME_SHAPE else "",
        peer=peer,
        created_ns=int(entry["time_created_ns"]),
        stack=describe([x for x in frames if x[1].endswith((".py", ">"))], ""),
    )
