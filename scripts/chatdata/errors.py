"""What can go wrong, and the exit status that each kind gets."""

import re
import signal
import sys
from collections.abc import Callable

UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\udc80-\udcff]")  # and the bytes of a name that is not UTF-8


class InputError(Exception):
    """Bad flags or input: exit status 2."""


class RunError(Exception):
    """A failure while running: exit status 1."""


class BadRow(Exception):
    """One row cannot be used. `reason` is the same for all rows of its kind, so that they can be counted."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail


def brief(value: object) -> str:
    """A value as an error message quotes it."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def printable(text: str) -> str:
    """With what a terminal would act on spelled out."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def exit_status(action: Callable[[], object]) -> int:
    """Runs a command's work, and turns its failure into one message."""
    try:
        action()
    except (InputError, RunError, OSError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0
