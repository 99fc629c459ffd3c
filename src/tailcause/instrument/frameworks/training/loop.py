"""Turns what a thread does with loaders, gradients and optimizers into spans.

Every hook of PyTorch and of the trainers on top of it tells the same `Loop`, which is why no work
is counted twice. It holds no object of the job's, but by weak reference.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from time import monotonic_ns
from typing import TYPE_CHECKING, Any
from weakref import ref

from ...ring import BATCH, NO_BATCH, OPTIMIZER, OTHER
from .. import marks
from . import device, numbering, phases, settings
from .turns import Turns
from .wrapping import FAILED

if TYPE_CHECKING:  # Python 3.8 cannot evaluate types like these
    Phase = tuple["Loop", marks.Step, str]  # with the name of the phase around it

TRAIN_STEP, INFERENCE_STEP = "train_step", "inference_step"
EVALUATION, CHECKPOINT = "evaluation", "checkpoint"
_MAX_REMEMBERED = 16
after_step: list[Callable[[], None]] = []


class Pass:
    """One pass over a loader. Until a gradient follows its batches, it may be an evaluation."""

    __slots__ = ("fetches", "has_gradients", "is_training", "key", "loader", "start_ns", "watcher")

    def __init__(self, loader: object = None) -> None:
        self.loader = settings.of_loader(loader)
        self.start_ns = self.fetches = 0  # since it was last taken for an evaluation
        self.is_training, self.has_gradients = False, True
        self.watcher: object = None
        self.key = 0  # its iterator's id


class Loop:
    has_optimizer = False  # anywhere in the process

    def __init__(self) -> None:
        self.is_loading = self.is_optimizing = False
        self.loading_since_ns = 0
        self.is_led = False  # another hook knows better where a step ends
        self._is_main = threading.current_thread() is threading.main_thread()
        self._period: marks.Period | None = None
        self.gpu: phases.Phases | None = None  # with one, spans end when the device gets there
        self._is_loose = True  # the loop was interrupted, and goes on with its next batch
        self._phase: marks.Step | None = None
        self.phase_name = ""
        self._turns = Turns()
        self._leader: Callable[[], object] = type(None)
        self._first_round: set[int] = set()
        self.steps = self._backwards = self._usual_backwards = self._longest_ns = 0
        self.is_due = False
        self._undecided: list[Pass] = []
        self._in_eval_mode: list[ref[Any]] = []
        self._eval_mode_ns, self._eval_mode_step = 0, -2

    def __del__(self) -> None:
        try:  # its thread has ended, and perhaps the interpreter
            self._stop()
            if self.gpu:
                self.gpu.finish()
        except Exception:
            pass

    # Loaders

    def begin_loading(self, source: Pass) -> None:
        self.is_loading = True
        if not self.phase_name:
            self._before_batch(source)
        if self.gpu:
            self.gpu.begin_loading()
        self.loading_since_ns = monotonic_ns()

    def _before_batch(self, source: Pass) -> None:
        if source.is_training or Loop.has_optimizer:
            if self._undecided or self._in_eval_mode:
                self._find_evaluation(going_on=source)
        elif source.fetches:
            self._end_batch(source)
        elif self._turns.leader is None:
            self._is_loose = True
        period = self._restart() if self._is_loose or not self._period else self._period
        self._is_loose = False
        if source.is_training:
            period._name = TRAIN_STEP
        elif self._turns.leader is source:
            period._name = INFERENCE_STEP
        else:
            source.start_ns = source.start_ns or monotonic_ns()

    def end_loading(self, source: Pass | None = None, size: int = 0, samples: int = 0) -> None:
        """With a source, it gave a batch."""
        self.is_loading, now_ns = False, monotonic_ns()
        marks.report_loading(self.loading_since_ns, now_ns, BATCH + samples if source else NO_BATCH)
        if self.gpu:
            self.gpu.end_loading()
        if self.phase_name or not (period := self._period):
            return
        if not self.is_due:
            period.hide(now_ns)  # the job may leave its loop with this batch in hand
        if source is None:
            return
        source.fetches += 1
        if size:
            period.size = (period.size or 0) + size
        if not source.is_training and Loop.has_optimizer and source not in self._undecided:
            self._undecided = [*self._undecided[-_MAX_REMEMBERED:], source]

    def end_pass(self, source: Pass, *, is_exhausted: bool) -> None:
        fetches, source.fetches = source.fetches, 0
        if self.phase_name or self.is_loading or not (period := self._period):
            return
        if self._turns.leader is source:
            # An iterator may be freed long after the loop, and then the step's end is not known.
            if not is_exhausted and monotonic_ns() - period.start_ns < 2 * self._longest_ns:
                self._end_batch(source)
            self._turns.hand_to(None)
            self._stop()
        elif fetches < (1 if is_exhausted else 2):  # a look at one batch
            return
        elif source.is_training:
            self.is_due, self._is_loose = False, not self._backwards
            period.hide(monotonic_ns())
        elif Loop.has_optimizer and self._may_loop:
            self._end_evaluation(source.start_ns)

    def end_passes(self) -> None:
        if isinstance(source := self._turns.leader, Pass):
            self._end_batch(source)
        for each in (source, *self._undecided):
            if isinstance(each, Pass):
                self.end_pass(each, is_exhausted=True)

    def _end_batch(self, source: Pass) -> None:
        """With no optimizer, a step lasts from one request for a batch to the next."""
        # In another thread, a loader is more likely to be prefetching for the real loop.
        if self.is_led or not self._is_main or not (period := self._period):
            return
        name, now_ns = TRAIN_STEP if self._backwards else INFERENCE_STEP, monotonic_ns()
        if self._turns.leader is not source and source.fetches > 1:
            period.start_ns = max(period.start_ns, source.start_ns)
        if self._turns.take(source, name, period, now_ns):
            self._longest_ns = max(self._longest_ns, now_ns - period.start_ns)
            self.end_step(name)

    # Gradients and optimizers

    def add_optimizer(self) -> None:
        Loop.has_optimizer = True
        marks.report_training()
        if isinstance(self._turns.leader, Pass):
            self._turns.hand_to(None)
            self._backwards = 0
        if not (self._backwards or self.phase_name or self.is_optimizing):
            self.interrupt()

    def begin_backward(self) -> None:
        if self.phase_name or self.is_loading or not self._period:
            return
        if self._undecided or self._in_eval_mode:
            self._take_for_training()
        self._is_loose = False
        self._backwards += 1
        # Only the step's last one promises an optimizer step.
        if self._backwards == self._usual_backwards:
            if Loop.has_optimizer and not self.is_led:
                self.is_due = True
                self._period.report_open(TRAIN_STEP)
        elif self.is_due and not (self.is_led or self.is_optimizing):
            self.expect_step(False)

    def expect_step(self, is_due: bool = True) -> None:
        """From here, a step that does not end is a stuck one."""
        if self._period and is_due:
            self._period.report_open(TRAIN_STEP)
        elif self._period and self.is_due:
            self._period.hide(monotonic_ns())
        self.is_due = is_due

    def begin_optimizing(self) -> None:
        Loop.has_optimizer = True
        if not self.phase_name:
            if self._undecided or self._in_eval_mode:
                self._take_for_training()
            if not self._period:
                self._restart()
            if self.steps:
                self.expect_step()

    @staticmethod
    def end_optimizing(token: tuple[Loop, object], result: object) -> None:
        self, optimizer = token
        self.is_optimizing = False
        steps = self.steps
        if self.gpu and self.gpu.phase == OTHER:  # its closure has run
            self.gpu.phase = OPTIMIZER
        if result is FAILED or device.captures:
            self.expect_step(False)
        elif self._period and not (self.is_led or self.phase_name):
            self._take_turn(optimizer, self._period)
        if self.gpu and self.steps == steps:
            self.gpu.begin(OTHER)

    def _take_turn(self, optimizer: object, period: marks.Period) -> None:
        if (leader := self._leader()) is optimizer and not self._turns.followers:
            self.end_step(TRAIN_STEP)  # as in most steps of most jobs
            return
        key, turns = id(optimizer), self._turns
        if leader is None:
            self._first_round = {key}
            turns.hand_to(None)
        elif self.steps == 1 and key not in self._first_round and period.size is None:
            # The first round is not over: steps are to end with the last of its optimizers.
            self._first_round.add(key)
            turns.hand_to(key)
            self._leader = ref(optimizer)
            self._usual_backwards += self._backwards
            self._backwards = 0
            self._restart()
            return
        if turns.take(key, TRAIN_STEP, period, monotonic_ns()):
            self._leader = ref(optimizer)
            self.end_step(TRAIN_STEP)
        else:
            self.expect_step(False)

    def end_step(self, name: str) -> None:
        self.gpu = phases.of_this_thread()
        if self._period and name == TRAIN_STEP:
            numbering.steps.end_step()
        if self.steps == 1:
            settings.report_threads()
        if not (period := self._period):
            self._restart()
        elif self.gpu:
            self.gpu.end_span(name, period.start_ns, period.size)
            period.begin_again()
        else:
            period.go_on(name)
        self.steps += 1
        marks.count_step()
        for handler in after_step:
            handler()
        self._usual_backwards, self._backwards = self._backwards, 0
        self.is_due = self._is_loose = False
        if self._in_eval_mode:
            self._in_eval_mode.clear()

    def _take_for_training(self) -> None:
        self._find_evaluation()
        for source in self._undecided:
            source.is_training = source.has_gradients
            source.start_ns = 0
            if not source.is_training:
                source.fetches = 0
            elif source.loader:
                marks.report_settings("loader", source.loader)
        self._undecided.clear()

    # What lies between steps

    @property
    def _may_loop(self) -> bool:
        """Another thread is more likely prefetching, unless it trains, as in Ray Train."""
        return self._is_main or self.steps > 0

    def note_eval_mode(self, module: object) -> None:
        if self.phase_name or self.is_loading or not (self.steps and Loop.has_optimizer):
            return
        if not self._in_eval_mode:
            last_step, self._eval_mode_step = self._eval_mode_step, self.steps
            if last_step >= self.steps - 1:  # what every step does is part of the step
                return
            self._eval_mode_ns = monotonic_ns()
        if len(self._in_eval_mode) < _MAX_REMEMBERED:
            self._in_eval_mode.append(ref(module))

    def _find_evaluation(self, going_on: Pass | None = None) -> None:
        """One that no loader's end has marked."""
        starts_ns = []
        if going_on is None or going_on.is_training or not going_on.start_ns:
            starts_ns = [
                source.start_ns
                for source in self._undecided
                if source.fetches > 1 and not source.has_gradients
            ]
        if any(getattr(module(), "training", False) for module in self._in_eval_mode):
            starts_ns.append(self._eval_mode_ns)
        if starts_ns and self._may_loop:
            self._end_evaluation(min(starts_ns))

    def _end_evaluation(self, start_ns: int) -> None:
        if self._period:
            start_ns = max(start_ns, self._period.start_ns)
            if self.gpu:
                self.gpu.end_span(EVALUATION, start_ns)
            else:
                marks.report_step(EVALUATION, start_ns, monotonic_ns())
        self.interrupt()

    def begin_phase(self, name: str, *, is_kept: bool) -> marks.Step:
        """It ends a phase that is in progress."""
        if self._phase:
            self._end(self._phase)
        elif not self.phase_name:
            self._find_evaluation()
        self._stop()
        phase = marks.Step(name)
        if self.gpu:
            self.gpu.end_span("", 0)
        if not is_kept:
            phase.drop()
        self._phase, self.phase_name = phase if is_kept else None, name
        return phase

    def end_phase(self, phase: marks.Step, outer_name: str) -> None:
        if self._phase is phase:
            self._end(phase)
        self._phase, self.phase_name = None, outer_name
        if not outer_name:
            self.interrupt()

    def _end(self, phase: marks.Step) -> None:
        if self.gpu:
            phase.drop()
            self.gpu.end_span(self.phase_name, phase.start_ns)
        else:
            phase.end()

    def interrupt(self) -> None:
        """The time since the last step is no part of the next."""
        for source in self._undecided:
            source.start_ns = source.fetches = 0
        self._undecided.clear()
        self._in_eval_mode.clear()
        self._restart()
        self._is_loose = True

    def _restart(self) -> marks.Period:
        self._stop()
        self._period = marks.Period()
        self.gpu = phases.of_this_thread() if self._may_loop else None
        if self.gpu:
            self.gpu.end_span("", 0)
        return self._period

    def _stop(self) -> None:
        if self._period:
            self._period.drop()
        self._period, self.is_due = None, False


class _Threads(threading.local):
    def __init__(self) -> None:
        self.loop = Loop()


this_thread = _Threads()


def forget() -> None:
    this_thread.loop = Loop()


def begin_phase(name: str, *, may_nest: bool = False, is_kept: bool = True) -> Phase | None:
    """Within a phase, another counts only if it may nest and is of another kind."""
    loop = this_thread.loop
    outer_name = loop.phase_name
    if loop.is_loading or outer_name == name or (outer_name and not may_nest):
        return None
    return loop, loop.begin_phase(name, is_kept=is_kept), outer_name


def begin_checkpoint(*args: object, **kwargs: object) -> Phase | None:
    """What a job with no optimizer saves is its results, and part of its steps."""
    return begin_phase(CHECKPOINT) if Loop.has_optimizer else None


def end_phase(token: Phase, result: object) -> None:
    token[0].end_phase(*token[1:])


os.register_at_fork(after_in_child=forget)
