"""Makes private files and folders. Under sudo they belong to the user who ran it.

That user gets only what they could have made themselves, and no link leads a write elsewhere.
"""

import os
import pwd
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def _sudo_user() -> tuple[int, int] | None:
    uid, gid = (os.environ.get(name, "") for name in ("SUDO_UID", "SUDO_GID"))
    if os.geteuid() == 0 and uid.isdecimal() and gid.isdecimal() and int(uid):
        return int(uid), int(gid)
    return None


def no_follow() -> int:
    """The flag for opening what was there before us."""
    return os.O_NOFOLLOW if _sudo_user() else 0


def _may_write(folder: os.stat_result, uid: int, gid: int) -> bool:
    if folder.st_uid == uid or folder.st_mode & stat.S_IWOTH:
        return True
    groups = [gid]
    with suppress(KeyError):
        groups = os.getgrouplist(pwd.getpwuid(uid).pw_name, gid)
    return bool(folder.st_mode & stat.S_IWGRP) and folder.st_gid in groups


def _hand_over(fd: int, parent_fd: int) -> None:
    if (user := _sudo_user()) and _may_write(os.fstat(parent_fd), *user):
        with suppress(OSError):  # some file systems have no owners
            os.fchown(fd, *user)


@contextmanager
def _parent(path: Path) -> Iterator[int]:
    fd = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield fd
    finally:
        os.close(fd)


def new_file(path: str | Path, flags: int) -> int:
    """An opener, which refuses whatever is there already."""
    with _parent(path := Path(path)) as parent_fd:
        fd = os.open(path.name, flags | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent_fd)
        _hand_over(fd, parent_fd)
    return fd


def new_folder(path: Path, mode: int = 0o700) -> None:
    """With any missing parents. Raises FileExistsError."""
    if os.path.lexists(path):
        raise FileExistsError
    with suppress(FileExistsError):
        new_folder(path.parent, 0o777)
    with _parent(path) as parent_fd:
        os.mkdir(path.name, mode, dir_fd=parent_fd)
        fd = os.open(path.name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent_fd)
        try:
            if not os.listdir(fd):  # or another was put in its place
                _hand_over(fd, parent_fd)
        finally:
            os.close(fd)


class Pinned:
    """`path` stays this folder, also if its owner puts a link in its place."""

    def __init__(self, folder: Path) -> None:
        self._fd = os.open(folder, os.O_PATH | os.O_DIRECTORY | no_follow())
        self.path = Path(f"/proc/self/fd/{self._fd}")

    def close(self) -> None:
        os.close(self._fd)
