"""A row as a container yields it, and the limits on one."""

import json
from dataclasses import dataclass
from typing import Any

from chatdata.errors import BadRow, brief
from chatdata.notes import Note

MAX_ROW_CHARACTERS = 8 << 20  # about 2 million tokens
MAX_NESTING = 64


@dataclass
class Row:
    where: str  # "FILE:LINE", or "FILE: row N" where there are no lines
    value: Any  # the parsed row, or the BadRow that reading it gave
    size: int = 0
    note: Note | None = None  # on how it was read


def too_large() -> BadRow:
    return BadRow("row too large", f"the limit for one row is {MAX_ROW_CHARACTERS:,} characters")


def too_deep() -> BadRow:
    return BadRow("row nested too deeply", f"the limit is {MAX_NESTING} levels of lists and objects")


def checked_size(value: Any) -> int:
    """Roughly the value's characters. Raises BadRow past either limit."""
    size, level = 0, [value]
    for _ in range(MAX_NESTING + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, str):
                size += len(item)
            elif isinstance(item, dict):
                below += item.values()
            elif isinstance(item, list):
                below += item
        size += len(level)
        if size > MAX_ROW_CHARACTERS:
            raise too_large()
        if not below:
            return size
        level = below
    raise too_deep()


def make_row(where: str, value: Any, note: Note | None = None) -> Row:
    try:
        return Row(where, value, checked_size(value), note)
    except BadRow as problem:
        return Row(where, problem)


def parse_json(text: str, what: str) -> Any:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        near = brief(text[max(error.pos - 30, 0) : error.pos + 30])
        raise BadRow("invalid JSON", f"{what}: {error.msg}: character {error.pos + 1}, near {near}") from None
    except ValueError as error:  # an integer of thousands of digits
        raise BadRow("invalid JSON", f"{what}: {error}") from None
    except RecursionError:
        raise too_deep() from None
    checked_size(value)
    return value
