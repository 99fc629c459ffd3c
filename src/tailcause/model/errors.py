"""Errors whose message names the cause and the next step."""


class TailcauseError(Exception):
    """The command could not do its work."""

    exit_status = 1


class InputError(TailcauseError):
    """An argument or a file is wrong."""

    exit_status = 2
