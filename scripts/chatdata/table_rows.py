"""Streams the rows of CSV, TSV and parquet files."""

import csv
import itertools
from collections.abc import Iterator
from typing import IO, Any, TextIO

from chatdata.errors import BadRow, InputError, brief
from chatdata.forms import COLUMN_ADVICE, EXPECTED_COLUMNS, Columns
from chatdata.rows import MAX_ROW_CHARACTERS, Row, make_row, too_large

HEADER_SEARCH_LINES = 50


def bounded_lines(name: str, text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{name}:{number}: {too_large().reason}: {too_large().detail}")
        yield line


def find_header(name: str, lines: list[str], columns: Columns, delimiters: str) -> tuple[int, str, list[str]]:
    """The first line that names a form's columns, the delimiter with which it does, and its cells."""
    lone_name = None  # a header of one column, unless it proves to be a title above a wider one
    widest = dict.fromkeys(delimiters, 0)
    for index, line in enumerate(lines):
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            width = sum(bool(cell.strip()) for cell in cells)
            form = columns.form_of(map(columns.canonical, cells))
            if form and width == 1:
                lone_name = lone_name or (index, delimiter, cells)
            # One name is weak evidence: under a line as wide as this one, it is a cell of data that reads "text".
            elif form and (len(form) > 1 or width > widest[delimiter]):
                return index, delimiter, cells
            widest[delimiter] = max(widest[delimiter], width)
    if lone_name:
        return lone_name
    raise InputError(
        f"{name}: no header in the first {HEADER_SEARCH_LINES} lines: {EXPECTED_COLUMNS}; "
        f"the file starts with {brief(lines[0].strip())}. {COLUMN_ADVICE}."
    )


def read_delimited(name: str, text: TextIO, columns: Columns, tabs_first: bool) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = bounded_lines(name, text)
    head = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    index, delimiter, header = find_header(name, head, columns, "\t,;|" if tabs_first else ",;\t|")
    names = [cell for cell in header if cell.strip()]
    if len(set(names)) < len(names):
        raise InputError(f"{name}:{index + 1}: two columns have the same name, in {brief(names)}. Rename one.")
    needed = max(position for position, cell in enumerate(header) if cell.strip()) + 1
    # In "a, b, c" the spaces belong to the delimiter; the header shows whether this file is written so.
    spaced = len(header) > 1 and head[index].count(delimiter + " ") == len(header) - 1
    body = itertools.chain(head[index + 1 :], lines)
    reader = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    while True:
        where = f"{name}:{index + 2 + reader.line_num}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise InputError(
                f"{where}: invalid CSV: {error}. A cell that starts with a quote must end with one, "
                "and quotes inside it are doubled."
            ) from None
        if cells is None:
            return
        if not any(map(str.strip, cells)) or cells == header:  # files joined with cat repeat the header
            continue
        if len(cells) < needed or any(map(str.strip, cells[needed:])):
            detail = (
                f"expected {needed}, found {len(cells)}. A cell that holds {delimiter!r} or a new line needs quotes"
            )
            yield Row(where, BadRow("wrong number of cells", detail))
        else:
            yield make_row(where, {key: cell for key, cell in zip(header, cells, strict=False) if key.strip()})


def without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all the others, with null for those that it lacks."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def read_parquet(name: str, file: IO[bytes]) -> Iterator[Row]:
    import pyarrow.parquet  # slow to import, and most runs never need it

    try:
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        batches = parquet.iter_batches(batch_size=64, use_threads=False)
        values = (value for batch in batches for value in batch.to_pylist(maps_as_pydicts="strict"))
        for number, value in enumerate(values, 1):
            yield make_row(f"{name}: row {number}", without_nulls(value))
    except (pyarrow.ArrowException, KeyError) as error:
        raise InputError(f"{name}: not a readable parquet file: {error}") from None
