"""The settings that make a trainer evaluate or save less often, within what it accepts."""

from collections.abc import Mapping
from contextlib import suppress
from math import inf, lcm

Change = tuple[str, str, str]  # a setting, its value, and the one to give it
_EPOCHS, _BATCHES = "check_val_every_n_epoch", "val_check_interval"


def longer(trainer: Mapping[str, str], part: str, times: int) -> tuple[int, list[Change]]:
    """It may have to be fewer times as long."""

    def multiplied(name: str) -> Change:
        return name, trainer[name], str(int(trainer[name]) * times)

    with suppress(KeyError, ValueError, ZeroDivisionError):  # then no setting is quoted
        if part == "checkpoint":
            return times, [multiplied("save_steps")]
        if part == "evaluation" and _BATCHES in trainer:
            most = _most_within_an_epoch(trainer)
            if most < 2:
                return times, [multiplied(_EPOCHS)]
            times, now = int(min(times, most)), trainer[_BATCHES]
            if now.isdecimal():
                return times, [multiplied(_BATCHES)]
            return times, [(_BATCHES, now, str(round(float(now) * times, len(now))))]
        if part == "evaluation":
            changes = [multiplied("eval_steps")]
            if (
                trainer.get("load_best_model_at_end") == "True"
            ):  # it then saves only as it evaluates
                now, every = trainer["save_steps"], int(changes[0][2])
                changes.append(("save_steps", now, str(lcm(int(now), every))))
            return times, [change for change in changes if change[1] != change[2]]
    return times, []


def _most_within_an_epoch(lightning: Mapping[str, str]) -> float:
    """A float is a share of an epoch. A count of batches may pass its end only with no epochs."""
    if not (interval := lightning[_BATCHES]).isdecimal():
        return 1 / float(interval)
    has_epochs = lightning.get(_EPOCHS, "").isdecimal()
    return float(lightning["batches"]) / int(interval) if has_epochs else inf
