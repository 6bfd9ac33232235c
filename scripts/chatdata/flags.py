"""What the scripts' command lines share."""

import argparse
import difflib
from collections.abc import Callable
from typing import NoReturn

from chatdata.errors import InputError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")

    def check_flags(self, arguments: list[str]) -> None:
        known = list(self._option_string_actions)
        for argument in arguments[: arguments.index("--")] if "--" in arguments else arguments:
            flag = argument.partition("=")[0]
            if flag.startswith("--") and flag not in known:
                nearest = difflib.get_close_matches(flag, known, n=1, cutoff=0)[0]
                raise InputError(f"unknown flag {flag}. Did you mean {nearest}?")


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"expected at least {least}, found {text}")
        return int(text)

    return whole_number
