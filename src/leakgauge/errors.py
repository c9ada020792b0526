"""Errors that the user can fix. The command line prints each as one line."""


class LeakgaugeError(Exception):
    """The input cannot be used; the message names the cause."""


class UsageError(LeakgaugeError, ValueError):
    """An option is unknown or out of range."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
