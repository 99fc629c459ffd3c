"""Follows a step counter through epochs, restarts and later programs."""

from dataclasses import dataclass

import numpy as np

from tailcause.importers import cells
from tailcause.importers.sheet import Sheet
from tailcause.model import units
from tailcause.model.columns import lean
from tailcause.model.tables import SECOND, Floats, Ints, Mask, Table

_STOP_TIMES, _STOP_NS, _MAX_TOLD = 10, 60 * SECOND, 5


@dataclass(frozen=True)
class Counter:
    """Each array has a value for each row."""

    step: Floats  # as logged
    usual: float  # the steps from one row to the next
    is_first: Mask  # of a try, an epoch or a program
    is_restart: Mask
    is_mark: Mask  # the row only announces a try
    before: Floats  # the steps of earlier epochs, where the counter begins again with each
    program: Table

    @staticmethod
    def of(sheet: Sheet, roles: dict[str, str]) -> "Counter":
        name = roles.get("step")
        step = cells.numbers(sheet, name) if name else np.arange(len(sheet), dtype=float) + 1
        strides, is_mark = np.diff(step, prepend=step[0]), ~cells.are_missing(sheet["begins"])
        is_first = (strides <= 0) | is_mark
        usual = 1 if is_first.all() else np.quantile(strides[~is_first], 0.5, method="higher")
        rows = np.flatnonzero(is_first)[1:]  # where the counter went back
        was, now = (_totals(sheet, one) for one in (rows - 1, rows))
        is_epoch = (was == now) & (was > 0) & (step[rows - 1] + 2 * usual >= was)
        if "epoch" in roles:
            epoch = cells.numbers(sheet, roles["epoch"])
            is_epoch |= epoch[rows] > epoch[rows - 1]
        is_epoch &= step[rows] <= 2 * usual
        is_program = ~is_epoch & (was != now) & (step[rows] <= usual)
        is_restart = np.zeros(len(step), bool)
        is_restart[rows] = ~is_epoch & ~is_program
        done = np.maximum(was, step[rows - 1] + ((step[rows] == 0) & (was == 0))) * is_epoch
        before, program, numbers = [0.0], [0], {_totals(sheet, np.array([0]))[0]: 0}
        for total, steps, is_new in zip(now, done, is_program, strict=True):
            before.append(0 if is_new else before[-1] + steps)
            program.append(numbers.setdefault(total, len(numbers)) if is_new else program[-1])
        lengths = np.diff(np.r_[0, rows, len(step)])
        of_rows = (lean(np.repeat(x, lengths)) for x in (before, np.array(program, np.uint32)))
        return Counter(step, float(usual), is_first, is_restart, is_mark, *of_rows)

    @property
    def strides(self) -> Floats:
        found = np.diff(self.step, prepend=0)
        found[self.is_first] = 0
        return found

    def since_last_line(self) -> Floats:
        """How many steps a mean is of. Where lines are missing, that is the usual interval."""
        step, usual, strides = self.step, self.usual, self.strides
        is_steady = (strides == np.roll(strides, 1)) | (strides == np.roll(strides, -1))
        if np.mean(step % usual == 0) > 0.5:
            guessed = np.where(step > 0, (step - 1) % usual + 1, 1)
        else:
            guessed = np.clip(step + ((step + 1) % usual == 0), 1, usual)  # it may count from 0
        return np.where(~self.is_first & (is_steady | (strides <= usual)), strides, guessed)

    def remarks(self, counts: Floats, dur_ns: Floats, end_ns: Ints | None) -> list[str]:
        """A try also ends where the log is silent for far longer than its steps took."""
        step, found, is_stop, idle_ns = self.step, [], self.is_restart, np.zeros(len(self.step))
        if end_ns is not None:
            np.subtract(end_ns[1:], end_ns[:-1], out=idle_ns[1:])
            most_ns = max(_STOP_TIMES * np.median(idle_ns[:: len(step) // 10_000 + 1]), _STOP_NS)
            np.subtract(idle_ns, dur_ns, out=idle_ns, where=np.isfinite(dur_ns))
            is_silent = idle_ns > most_ns
            is_stop = is_stop | (is_silent & ~self.is_first)
        rows = np.flatnonzero(is_stop & ~np.roll(self.is_mark, 1))
        for row in rows[:_MAX_TOLD]:
            stop = f"stopped for {idle_ns[row] / SECOND:,.0f} s" if idle_ns[row] > 0 else "stopped"
            timed = 1 if np.isnan(dur_ns[row]) else max(counts[row], 1)
            again = step[row] + 1 - (0 if self.is_mark[row] else timed)
            how = f"restarted from step {again:.0f}" if self.is_first[row] else "then continued"
            both = "; the repeated steps count twice" if again <= step[row - 1] else ""
            found.append(f"After step {step[row - 1]:.0f} the job {stop}, and {how}{both}.")
        if (more := len(rows) - _MAX_TOLD) > 0:
            found.append(f"It stopped {units.counted(more, 'more time')}.")
        if self.before.any():
            found.append("The log's step numbers restart each epoch; those in this report do not.")
        if count := int(self.program.max()):
            found.append(f"The log holds {count + 1} programs, which are analysed separately.")
        return found


def _totals(sheet: Sheet, rows: Ints) -> Floats:
    """How many steps those rows say that there are in all, or 0."""
    if "of" not in sheet.columns:
        return np.zeros(len(rows))
    return np.asarray(np.nan_to_num(cells.numbers(sheet, "of")[rows]))
