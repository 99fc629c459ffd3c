"""Chooses where a new recording goes. An earlier one is never touched."""

import re
from contextlib import suppress
from itertools import count
from pathlib import Path

from tailcause.model.errors import InputError
from tailcause.store import format, owner


def of_run(path: Path, number: int) -> Path:
    """The place beside `path` for a later run: train.run2.rec for train.rec."""
    if number == 1:
        return path
    path = path if path.name not in ("", "..") else path.resolve()
    stem = path.name.removesuffix(".rec")
    return path.parent / f"{stem}.run{number}{path.name[len(stem) :]}"


def claim(wanted: Path, host: str, *, is_shared: bool) -> tuple[Path, Path]:
    """The folder to diagnose later, and a new, empty one for this collector, which may be the same.
    Every node chooses the same first folder. mkdir is atomic on NFS and Lustre too."""
    try:
        for folder in (of_run(wanted, number) for number in count(1)):
            with suppress(FileExistsError):
                owner.new_folder(folder)
            if folder.is_dir() and not (folder / format.MANIFEST).exists():
                break
        if not is_shared and not any(folder.iterdir()):
            return folder, folder
        name = re.sub(r"[^\w.-]", "_", host).lstrip(".")[:200]
        for number in count(1):
            path = folder / (f"{name}.rec" if number == 1 else f"{name}.{number}.rec")
            with suppress(FileExistsError):
                owner.new_folder(path)
                break
    except OSError as error:
        raise InputError(f"Cannot create {wanted} ({error.strerror}).") from None
    return folder if is_shared else path, path
