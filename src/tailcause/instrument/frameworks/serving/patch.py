"""Puts our code around a framework's, so that a fault in ours stays ours."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from ...interrupts import raise_if_interrupt
from .. import marks


class Guard:
    """Runs what reads a framework's insides. After one error it says so, and runs no more."""

    def __init__(self, framework: str, module: ModuleType) -> None:
        self._framework, self._module = framework, module.__name__
        self.is_on = True

    def attempt(self, function: Callable[..., Any], *args: Any) -> Any:
        if self.is_on:
            try:
                return function(*args)
            except Exception as error:
                raise_if_interrupt(error)
                self.give_up(error)
        return None

    def give_up(self, error: Exception) -> None:
        # These two are the job's own trouble, and say nothing of the version.
        if self.is_on and not isinstance(error, (RecursionError, MemoryError)):
            self.is_on = False
            marks.step_aside(self._framework, self._module, error)


def replacing(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """A decorator that puts its function in the place of `owner.name`."""
    original = getattr(owner, name)
    return lambda function: setattr(owner, name, wraps(original)(function))


def call_before(owner: Any, name: str, guard: Guard, note: Callable[..., None]) -> None:
    """`note` gets the positional arguments of each call of the method."""
    original = getattr(owner, name)

    @replacing(owner, name)
    def method(*args: Any, **kwargs: Any) -> Any:
        guard.attempt(note, *args)
        return original(*args, **kwargs)


def call_before_awaiting(owner: Any, name: str, guard: Guard, note: Callable[..., None]) -> None:
    from inspect import iscoroutinefunction

    original = getattr(owner, name)
    if not iscoroutinefunction(original):
        raise TypeError(name)

    @replacing(owner, name)
    async def method(*args: Any, **kwargs: Any) -> Any:
        guard.attempt(note, *args)
        return await original(*args, **kwargs)


def call_after(owner: Any, name: str, guard: Guard, note: Callable[..., None]) -> None:
    """Only after a call that returned."""
    original = getattr(owner, name)

    @replacing(owner, name)
    def method(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        guard.attempt(note, *args)
        return result


def expect_parameters(function: Callable[..., Any], *names: str, exactly: bool = False) -> None:
    """For where we pass arguments of our own."""
    from inspect import signature

    if tuple(signature(function).parameters)[: None if exactly else len(names)] != names:
        raise TypeError(function.__name__)
