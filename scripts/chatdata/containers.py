"""Gives each input file to the reader for its container."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from chatdata import json_rows, table_rows
from chatdata.conversation import Text
from chatdata.errors import BadRow, InputError
from chatdata.folders import SUFFIXES, suffix_of
from chatdata.forms import Columns
from chatdata.rows import Row, parse_json

HEAD_BYTES = 1 << 16
DOCUMENT_BLOCK = 1 << 20  # characters
ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame, or the skippable one that pzstd starts with
OTHER_CONTAINERS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\xfd7zXZ": "compressed with xz",
    b"version https://git-lfs": "a Git LFS pointer, not the data",
}
# An array, or an object whose first line opens it and no more.
SPANS_LINES = re.compile(r"\[|\{[^\S\n]*\n")
JSON_ROWS = re.compile(r'[\[\s]*\{\s*"')


@dataclass(frozen=True)
class ReadOptions:
    columns: Columns
    encoding: str | None = None
    quotes: str = "auto"


class CountedFile(io.FileIO):
    """Reports the bytes read, for the progress bar."""

    def __init__(self, path: Path, on_read: Callable[[int], object]) -> None:
        super().__init__(path)
        self.on_read = on_read

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        self.on_read(count)
        return count


def decompressed(file: "io.BufferedReader[Any]") -> "io.BufferedReader[Any]":
    if file.peek().startswith(b"\x1f\x8b"):
        return io.BufferedReader(gzip.GzipFile(fileobj=file), HEAD_BYTES)
    if ZSTD.match(file.peek()):
        import pyarrow  # slow to import, and most runs never need it

        return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"), HEAD_BYTES)
    return file


def read_document(name: str, text: TextIO) -> Iterator[Row]:
    """A text file is one document. A large one comes in blocks of whole lines, and only the last one ends it."""
    line, block = 1, text.read(DOCUMENT_BLOCK).removeprefix("\ufeff")
    while block:
        block += text.readline(DOCUMENT_BLOCK)
        following = text.read(DOCUMENT_BLOCK)
        yield Row(f"{name}:{line}", Text(block, ends=not following), len(block))
        line, block = line + block.count("\n"), following


def is_turn_list(line: str) -> bool:
    try:
        value = parse_json(line.rstrip().removesuffix(","), "")
    except BadRow:
        return False
    return isinstance(value, list) and any(map(json_rows.opens_a_chat, value[:1]))


def read_text(name: str, suffix: str, start: str, text: TextIO, options: ReadOptions) -> Iterator[Row]:
    """`start` is the first 64 KiB, which show what kind of text it is."""
    first_line, more, _ = start.partition("\n")
    if suffix == ".txt" and not JSON_ROWS.match(start):
        is_table = table_rows.starts_a_table(start.splitlines(), options.columns)
        if not is_table:
            return read_document(name, text)
    else:
        is_table = bool(start) and (suffix in (".csv", ".tsv") or (suffix not in SUFFIXES and start[0] not in "[{"))
    if is_table:
        return table_rows.read_delimited(name, text, options.columns, suffix == ".tsv", options.quotes)
    if is_turn_list(first_line):
        return json_rows.read_lines(name, text)
    if SPANS_LINES.match(start) or (suffix == ".json" and more and not first_line.rstrip().endswith("}")):
        return json_rows.read_values(name, text)
    return json_rows.read_lines(name, text)


def read_stream(path: Path, file: "io.BufferedReader[Any]", options: ReadOptions) -> Iterator[Row]:
    name, suffix, head = str(path), suffix_of(path), file.peek()
    if head.startswith(table_rows.COLUMNAR):
        yield from table_rows.read_columnar(name, file, head)
        return
    for magic, kind in OTHER_CONTAINERS.items():
        if head.startswith(magic):
            raise InputError(f"{name}: expected JSONL, JSON, CSV, TSV, parquet, Arrow or text, but this is {kind}")
    if suffix == ".parquet":
        raise InputError(f"{name}: not a parquet file: it does not start with PAR1")
    if suffix == ".arrow":
        raise InputError(f"{name}: not an Arrow file: it starts with {head[:8]!r}")

    encoding = options.encoding or json.detect_encoding(head)
    start = head.decode(encoding, errors="replace").lstrip("\ufeff \t\r\n")
    # Bytes that do not decode become lone surrogates, so that the error can name their row.
    with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
        yield from read_text(name, suffix, start, text, options)


def read_rows(path: Path, options: ReadOptions, on_read: Callable[[int], object]) -> Iterator[Row]:
    try:
        with io.BufferedReader(CountedFile(path, on_read), HEAD_BYTES) as file:
            row = None
            for row in read_stream(path, decompressed(file), options):
                yield row
    except UnicodeError as error:
        raise InputError(f"{path}: {error}. Name the file's encoding with --encoding.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if row is None:
        raise InputError(f"{path}: expected at least one row, found none")
