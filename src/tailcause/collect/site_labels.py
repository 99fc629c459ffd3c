"""Numbers for stacks, paths and symbols. Jobs choose them, so they come at a bounded rate."""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import count

from tailcause.model.notes import Label, Note
from tailcause.model.sites import OBJECT

MAX_CHARS = 8192
BURST, PER_S = 4096, 10  # new texts of one kind and user
MAX_FILES_IN_FOLDER = 32
_MAX_REMEMBERED = 16_384


class SiteLabels:
    def __init__(self, note: Callable[[Note], None]) -> None:
        self._note, self._ids = note, count(1)
        self._numbers: dict[tuple[str, str, str], int] = {}
        self._spent_until_s: dict[tuple[str, int], float] = {}
        self._files: dict[str, set[str]] = defaultdict(set)
        self.left_out = 0

    @property
    def in_use(self) -> set[int]:
        return set(self._numbers.values())

    def number(self, kind: str, text: str, detail: str = "", uid: int = 0) -> int:
        """0 for no text, and past the limit. It holds until the next call to `Sink.take`."""
        key = kind, text[:MAX_CHARS], detail[:MAX_CHARS]
        if not text or key in self._numbers:
            return self._numbers.get(key, 0)
        now_s = time.monotonic()
        until_s = max(self._spent_until_s.get((kind, uid), now_s), now_s) + 1 / PER_S
        if until_s > now_s + BURST / PER_S:
            self.left_out += 1
            return 0
        self._spent_until_s[kind, uid] = until_s
        if len(self._numbers) >= _MAX_REMEMBERED:
            self._numbers.clear()
            self._files.clear()
        self._numbers[key] = number = next(self._ids)
        self._note(Label(kind, number, *key[1:]))
        return number

    def object(self, text: str, *, is_notable: bool = False) -> int:
        """A dataset's files are too many to name, so past a few their folder stands for them."""
        folder, name = os.path.split(text)
        if folder and not is_notable and len(self._files) < _MAX_REMEMBERED:
            names = self._files[folder]
            if len(names) < MAX_FILES_IN_FOLDER:
                names.add(name)
            elif name not in names:
                text = os.path.join(folder, "*")
        return self.number(OBJECT, text)
