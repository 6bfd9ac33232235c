"""Finds the input files, and gives each to the reader for its container."""

import glob
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from chatdata import json_rows, table_rows
from chatdata.errors import InputError
from chatdata.forms import Columns
from chatdata.rows import Row

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")
HEAD_BYTES = 1 << 16
OTHER_CONTAINERS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"version https://git-lfs": "a Git LFS pointer, not the data",
}
# An array, or an object whose first line opens it and no more.
SPANS_LINES = re.compile(r"\[|\{[^\S\n]*\n")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def data_files(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.rglob("*")
        if suffix_of(path) in SUFFIXES
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def find_files(patterns: Iterable[str]) -> list[Path]:
    """Files, folders and globs, as a list of files."""
    files: list[Path] = []
    for pattern in patterns:
        names = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
        if not names:
            raise InputError(f"{pattern}: no such file or folder")
        paths = map(Path, names)
        found = [file for path in paths for file in (data_files(path) if path.is_dir() else [path])]
        if not found:
            raise InputError(f"{pattern}: expected files named *{', *'.join(SUFFIXES)} (or *.gz), found none")
        files += dict.fromkeys(found)  # ** matches a folder and the files in it
    return files


class CountedFile(io.FileIO):
    """Reports the bytes read, for the progress bar."""

    def __init__(self, path: Path, on_read: Callable[[int], object]) -> None:
        super().__init__(path)
        self.on_read = on_read

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        self.on_read(count)
        return count


def read_stream(path: Path, file: "io.BufferedReader[Any]", columns: Columns, encoding: str | None) -> Iterator[Row]:
    name, suffix = str(path), suffix_of(path)
    if file.peek().startswith(b"\x1f\x8b"):
        file = io.BufferedReader(gzip.GzipFile(fileobj=file), HEAD_BYTES)
    head = file.peek()
    if head.startswith(b"PAR1"):
        yield from table_rows.read_parquet(name, file)
        return
    for magic, kind in OTHER_CONTAINERS.items():
        if head.startswith(magic):
            raise InputError(f"{name}: expected JSONL, JSON, CSV, TSV or parquet, but this is {kind}")
    if suffix == ".parquet":
        raise InputError(f"{name}: not a parquet file: it does not start with PAR1")

    encoding = encoding or json.detect_encoding(head)
    start = head.decode(encoding, errors="replace").lstrip("\ufeff \t\r\n")
    first_line, more, _ = start.partition("\n")
    # Bytes that do not decode become lone surrogates, so that the error can name their row.
    with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
        if start and (suffix in (".csv", ".tsv") or (suffix not in SUFFIXES and start[0] not in "[{")):
            yield from table_rows.read_delimited(name, text, columns, tabs_first=suffix == ".tsv")
        elif SPANS_LINES.match(start) or (suffix == ".json" and more and not first_line.rstrip().endswith("}")):
            yield from json_rows.read_values(name, text)
        else:
            yield from json_rows.read_lines(name, text)


def read_rows(path: Path, columns: Columns, encoding: str | None, on_read: Callable[[int], object]) -> Iterator[Row]:
    try:
        with io.BufferedReader(CountedFile(path, on_read), HEAD_BYTES) as file:
            row = None
            for row in read_stream(path, file, columns, encoding):
                yield row
    except UnicodeError as error:
        raise InputError(f"{path}: {error}. Name the file's encoding with --encoding.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if row is None:
        raise InputError(f"{path}: expected at least one row, found none")
