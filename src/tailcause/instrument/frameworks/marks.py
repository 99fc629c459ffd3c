"""What hooks write to the ring. Nothing here raises or blocks."""

from __future__ import annotations

import sys
from time import monotonic_ns

from ..ring import (
    ABANDONED,
    AWAITING_GPU,
    AWAITING_WORKERS,
    BY_REQUEST_HOOK,
    BY_STEP_HOOK,
    COMPILING,
    FLUSHING,
    GAP,
    GPU_BYTES,
    IS_TRAINING,
    LOADING,
    LONG_OPEN_NS,
    NOT_GIVEN,
    NOTICE,
    PREEMPTING,
    RANK,
    RANKS,
    REPLY,
    SETTINGS,
    STACKS,
    STEP_OFFSET,
    STEPS,
    WAITING,
    Ring,
    holder,
)
from ..span import _thread, span

_QUICK_STEP_NS = 3 * 10**6
_SHORTEST_WAIT_NS = 100_000  # a call that finds its result ready takes less
_text_numbers: dict[tuple[Ring, str], int] = {}


class Mark(span):
    """A span that begins as it is made. Its `size` and `queued_s` may be set until it ends."""

    __slots__ = ()
    id = None

    def __init__(self, name: str) -> None:
        self._name = name
        self.size = self.queued_s = None
        self.__enter__()

    @property
    def start_ns(self) -> int:
        return self._start_ns

    def end(self, name: str | None = None) -> None:
        if name is not None:
            self._name = name
        self.__exit__(None, None, None)

    def drop(self) -> None:
        """It was no span after all, and must not look like one that is stuck."""
        if (ring := holder.ring) and ring.open_spans.pop(self, None):
            ring.report_open(self, 0, is_over=True)


class Step(Mark):
    __slots__ = ()
    _source = BY_STEP_HOOK


class Period(Step):
    """The time since a loop's last step, which is the next step unless the loop is over.

    Its thread's stacks are sampled, but it can look stuck only while it has a name.
    """

    __slots__ = ("_is_reported", "_tid")

    def __init__(self) -> None:
        self._is_reported, self._tid = False, _thread.ids[1]
        super().__init__("")

    @property
    def start_ns(self) -> int:
        return self._start_ns

    @start_ns.setter
    def start_ns(self, start_ns: int) -> None:
        self.hide(monotonic_ns())  # a recorder knows an open span by its start
        self._start_ns = start_ns

    def go_on(self, name: str) -> None:
        """Ends as a step of that name, and begins again."""
        ring, now_ns = holder.ring, monotonic_ns()
        if ring and now_ns < ring.pace_due_ns and (number := ring.name_ids.get(name)):
            # No chore is due, so a quick step need not pay for leaving and entering.
            size, start_ns, self._start_ns = self.size or NOT_GIVEN, self._start_ns, now_ns
            ring.write_event(number, start_ns, now_ns, size, self._tid, NOT_GIVEN, ring.pace_ns)
            self._name, self._is_reported, self.size = "", False, None
            return
        self.end(name)
        self._name, self._is_reported, self.size = "", False, None
        self.__enter__()

    def begin_again(self) -> None:
        """For a step whose end is not known yet, and is reported later."""
        self.hide(now_ns := monotonic_ns())
        self._start_ns, self.size = now_ns, None
        if (ring := holder.ring) and now_ns > ring.pace_due_ns:
            self.__enter__()

    def report_open(self, name: str) -> None:
        """Reports it now, as it may be long already or keep the GIL. A quick step is spared."""
        self._name = name
        is_worth_it = monotonic_ns() - self._start_ns > _QUICK_STEP_NS and not self._is_reported
        if is_worth_it and (ring := holder.ring):
            self._is_reported = True
            ring.report_open(self, self._tid)

    def hide(self, now_ns: int) -> None:
        if self._is_reported or now_ns - self._start_ns >= LONG_OPEN_NS:
            self._is_reported = False
            if self._name and (ring := holder.ring):
                ring.report_open(self, 0, is_over=True)
        self._name = ""


class Request(Mark):
    __slots__ = ()
    _source = BY_REQUEST_HOOK

    def report_details(self, id: str | None, *, is_abandoned: bool) -> None:
        if ring := holder.ring:
            ring.write_details(self._start_ns, id, *([ABANDONED] if is_abandoned else []))

    def report_gap(self, start_ns: int, end_ns: int) -> None:
        if ring := holder.ring:
            ring.write_event(GAP, self._start_ns, end_ns, (end_ns - start_ns) / 1e9, 0)

    def report_reply(
        self, first_byte_ns: int, reply_bytes: int, first_chunk_ns: int = 0, chunks: int = 0
    ) -> None:
        """Before the end. The times are the monotonic clock's, and only a stream has chunks."""
        if ring := holder.ring:
            first_chunk_s = (first_chunk_ns - self._start_ns) / 1e9 if chunks else 0
            ring.write_event(
                REPLY, self._start_ns, first_byte_ns, reply_bytes, chunks, first_chunk_s
            )


def thread_id() -> int:
    return _thread.ids[1]


def report_step(
    name: str, start_ns: int, end_ns: int, size: float | None = None, *, is_paced: bool = False
) -> None:
    """A span that was known for one only after its end."""
    if ring := holder.ring:
        if (number := ring.name_ids.get(name)) is None:
            number = ring.add_name(name, BY_STEP_HOOK)
        size, pace_ns = NOT_GIVEN if size is None else size, ring.pace_ns if is_paced else 0
        ring.write_event(number, start_ns, end_ns, size, _thread.ids[1], NOT_GIVEN, pace_ns)


def report_loading(start_ns: int, end_ns: int, what: int) -> None:
    if ring := holder.ring:
        ring.write_event(LOADING, start_ns, end_ns, what, _thread.ids[1])


def report_compiling(start_ns: int, end_ns: int, what: str) -> None:
    _report(COMPILING, start_ns, end_ns, text_number(what))


def report_waiting(start_ns: int, end_ns: int, *texts: str) -> None:
    _report(WAITING, start_ns, end_ns, text_number(" < ".join(filter(None, texts))))


def report_preempting(start_ns: int, end_ns: int, requests: int) -> None:
    _report(PREEMPTING, start_ns, end_ns, min(requests, STACKS - 1))


def report_gpu_wait(start_ns: int, end_ns: int) -> None:
    if end_ns - start_ns > _SHORTEST_WAIT_NS:
        _report(AWAITING_GPU, start_ns, end_ns, 0)


def report_worker_wait(start_ns: int, end_ns: int) -> None:
    if end_ns - start_ns > _SHORTEST_WAIT_NS:
        _report(AWAITING_WORKERS, start_ns, end_ns, 0)


def report_flushes(start_ns: int, end_ns: int, count: int) -> None:
    _report(FLUSHING, start_ns, end_ns, min(count, STACKS - 1))


def report_rank(rank: int, ranks: int) -> None:
    if ring := holder.ring:
        ring.header[RANK] = rank
        ring.header[RANKS] = ranks


def report_training() -> None:
    if ring := holder.ring:
        ring.header[IS_TRAINING] = 1


def count_step() -> None:
    if ring := holder.ring:
        ring.header[STEPS] += 1


def report_step_offset(offset: int) -> None:
    if ring := holder.ring:
        ring.header[STEP_OFFSET] = offset


def report_settings(of: str, values: dict[str, object]) -> None:
    text, now_ns = "\t".join([of, *(f"{k}={v}" for k, v in values.items())]), monotonic_ns()
    if (holder.ring, text) not in _text_numbers:
        _report(SETTINGS, now_ns, now_ns, text_number(text))


def report_gpu_memory(*counts_bytes: int) -> None:
    if ring := holder.ring:
        for word, count in enumerate(counts_bytes, GPU_BYTES):
            ring.header[word] = count


def step_aside(framework: str, module: str, error: Exception) -> None:
    """Tells the user that a hook met something that it does not know, and is off."""
    package = sys.modules.get(module.partition(".")[0])
    # Not by getattr, which may make a lazy module import more.
    version = str(getattr(package, "__dict__", {}).get("__version__", "this version"))[:40]
    report_notice(
        f"the {framework} hook does not support {module} ({version}: {type(error).__name__}) and "
        "was turned off; mark the work with tailcause.span()"
    )


def report_notice(text: str) -> None:
    now_ns = monotonic_ns()
    _report(NOTICE, now_ns, now_ns, text_number(text))


def _report(kind: int, start_ns: int, end_ns: int, value: int) -> None:
    if ring := holder.ring:
        ring.write_event(kind, start_ns, end_ns, value, _thread.ids[1])


def text_number(text: str) -> int:
    """0, which is an empty text, once the table is full."""
    if not (ring := holder.ring):
        return 0
    if (number := _text_numbers.get((ring, text), 0)) or not (number := ring.add_text(text)):
        return number
    return _text_numbers.setdefault((ring, text), number)
