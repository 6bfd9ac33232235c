"""Streams the rows of JSONL and of JSON arrays, each with its line number."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from chatdata.errors import BadRow, InputError, brief
from chatdata.messages import is_turn
from chatdata.rows import MAX_ROW_CHARACTERS, Row, make_row, parse_json, too_deep, too_large
from chatdata.values import fold

BLOCK = 1 << 16
SPACE = re.compile(r"[\s\ufeff]*")  # files joined with cat carry a byte order mark each
CHAT_IDS = ("conversation_id", "chat_id", "thread_id", "session_id", "dialogue_id", "message_tree_id")


def opens_a_chat(value: Any) -> bool:
    """Whether an array that starts with this is one chat, and not the rows of a table that has a turn in each."""
    if not is_turn(value):
        return False
    keys = {fold(key) for key in value}
    return (len(keys) == 1 or bool(keys & {"content", "value", "parts"})) and not keys & set(CHAT_IDS)


def read_lines(name: str, text: TextIO) -> Iterator[Row]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        where = f"{name}:{number}"
        if len(line) > MAX_ROW_CHARACTERS:
            yield Row(where, too_large())
            while line and not line.endswith("\n"):
                line = text.readline(BLOCK)
        elif not SPACE.fullmatch(line):
            try:
                value = parse_json(line.lstrip("\ufeff").strip().removesuffix(","), "the line")
            except BadRow as problem:
                value = problem
            yield Row(where, value, len(line))


class Cursor:
    """A window that slides over a JSON text, so that a large array is never in memory whole."""

    def __init__(self, name: str, text: TextIO) -> None:
        self.name, self.text = name, text
        self.window, self.position, self.line = "", 0, 1
        self.decoder = json.JSONDecoder()

    @property
    def where(self) -> str:
        return f"{self.name}:{self.line}"

    def advance(self, position: int) -> None:
        self.line += self.window.count("\n", self.position, position)
        self.position = position

    def read_more(self) -> bool:
        more = self.text.read(max(BLOCK, len(self.window) - self.position))
        self.window, self.position = self.window[self.position :] + more, 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            space = SPACE.match(self.window, self.position)
            assert space
            self.advance(space.end())
            if self.position < len(self.window) or not self.read_more():
                return self.window[self.position : self.position + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.position += found
        return found

    def broken(self, problem: str, offset: int = 0) -> InputError:
        """Past a syntax error nothing says where the next row starts, so it cannot be skipped."""
        self.advance(self.position + offset)
        rest = self.window[self.position : self.position + 40]
        return InputError(
            f"{self.where}: invalid JSON: {problem}, found {brief(rest) if rest else 'the end of the file'}"
        )

    def value(self) -> Any:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.window, self.position)
            except json.JSONDecodeError as error:
                offset = error.pos - self.position
                may_be_cut = error.msg.startswith("Unterminated") or len(self.window) - error.pos < 16
                if may_be_cut and len(self.window) - self.position > MAX_ROW_CHARACTERS:
                    raise InputError(f"{self.where}: {too_large().reason}: {too_large().detail}") from None
                if not (may_be_cut and self.read_more()):
                    raise self.broken(error.msg, offset) from None
            except ValueError as error:
                raise self.broken(str(error)) from None
            except RecursionError:
                raise InputError(f"{self.where}: {too_deep().reason}: {too_deep().detail}") from None
            else:
                self.advance(end)
                return value

    def row(self) -> Row:
        self.peek()
        return make_row(self.where, self.value())


def read_items(cursor: Cursor) -> Iterator[Row]:
    while not cursor.take("]"):
        yield cursor.row()
        if not cursor.take(",") and cursor.peek() != "]":
            raise cursor.broken("expected ',' or ']' after a row")


def read_array(cursor: Cursor) -> Iterator[Row]:
    """An array of rows, or the turns of one chat."""
    items = read_items(cursor)
    for first in itertools.islice(items, 1):
        if not opens_a_chat(first.value):
            yield first
            yield from items
            return
        turns, size = [first.value], first.size
        for item in items:
            size += MAX_ROW_CHARACTERS if isinstance(item.value, BadRow) else item.size
            if size <= MAX_ROW_CHARACTERS:
                turns.append(item.value)
        yield Row(first.where, turns if size <= MAX_ROW_CHARACTERS else too_large(), size)


def read_values(name: str, text: TextIO) -> Iterator[Row]:
    """Arrays, or rows that span lines, one after another."""
    cursor = Cursor(name, text)
    while cursor.peek():
        if cursor.take("["):
            yield from read_array(cursor)
        else:
            yield cursor.row()
