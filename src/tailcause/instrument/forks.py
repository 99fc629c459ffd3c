"""Notes in the ring where the job forks. No one can read a process's memory during a fork."""

from __future__ import annotations

import os
import struct
import sys
from _thread import get_native_id
from functools import partial
from itertools import accumulate, chain, islice, repeat, takewhile
from operator import attrgetter, methodcaller
from time import monotonic_ns

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .ring import Holder

MAX_WALK, TEXT_BYTES = 200, 8192
# Each frame's function, file and line, with a zero after each; the thread; and when it was over.
NOTE, _END, _NOT_YET = struct.Struct(f"<{TEXT_BYTES}sqq"), struct.Struct("<q"), 2**63 - 1


def watch(holder: Holder) -> None:
    """The callbacks are made of C callables only, as Python code in one could swallow a Ctrl-C."""
    tops = zip(map(sys._getframe, repeat(0)))
    links = map(chain, tops, repeat(repeat("f_back")))
    frames = map(takewhile, repeat(bool), map(accumulate, links, repeat(getattr)))
    place = attrgetter("f_code.co_name", "f_code.co_filename", "f_lineno")
    places = map(partial(map, place), map(islice, frames, repeat(MAX_WALK)))
    texts = map("".join, map(partial(map, "%s\0%s\0%s\0".__mod__), places))
    data = map(methodcaller("encode", errors="replace"), texts)
    notes = map(attrgetter("fork_note"), repeat(holder))
    begin = map(NOTE.pack_into, notes, repeat(0), data, iter(get_native_id, None), repeat(_NOT_YET))
    end = map(_END.pack_into, notes, repeat(NOTE.size - _END.size), iter(monotonic_ns, None))
    os.register_at_fork(before=partial(next, begin), after_in_parent=partial(next, end))
