"""Errors whose message names the cause and the next step."""

from collections.abc import Iterator
from contextlib import contextmanager


class TailcauseError(Exception):
    """The command could not do its work."""

    exit_status = 1


class InputError(TailcauseError):
    """An argument or a file is wrong."""

    exit_status = 2


@contextmanager
def as_input_error(failure: str, next_step: str = "choose another path") -> Iterator[None]:
    """Words an OSError for the user."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{failure} ({error.strerror}); {next_step}.") from None
