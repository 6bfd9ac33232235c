"""Streams the rows of CSV, TSV, parquet and Arrow files."""

import csv
import itertools
from collections.abc import Iterator
from typing import IO, Any, TextIO

from chatdata.errors import BadRow, InputError, brief
from chatdata.forms import COLUMN_ADVICE, EXPECTED_COLUMNS, Columns
from chatdata.notes import Note
from chatdata.rows import MAX_ROW_CHARACTERS, Row, make_row, too_large

HEADER_SEARCH_LINES = 50
PARQUET, ARROW_FILE, ARROW_STREAM = COLUMNAR = (b"PAR1", b"ARROW1\0\0", b"\xff\xff\xff\xff")  # how each starts
BATCH_ROWS = 64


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


def starts_a_table(lines: list[str], columns: Columns) -> bool:
    """For a .txt file, in which a line of prose or a title may happen to hold a column's name."""
    try:
        index, _, cells = find_header("", lines[:HEADER_SEARCH_LINES] or [""], columns, ",;\t|")
    except (InputError, csv.Error):
        return False
    if len(columns.form_of(map(columns.canonical, cells)) or ()) > 1:
        return True
    return index == 0 and all(cell.strip().isidentifier() for cell in cells) and (len(cells) > 1 or lines[0].islower())


def read_records(
    name: str, lines: Iterator[str], number: int, width: int, quotes: str, **dialect: Any
) -> Iterator[tuple[str, list[str], Note | None]]:
    """Each record's place and cells. `number` is that of the first line."""
    taken: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    delimiter = dialect["delimiter"]
    quoting = csv.QUOTE_NONE if quotes == "off" else csv.QUOTE_MINIMAL
    try:
        for cells in csv.reader(recorded(), strict=True, quoting=quoting, **dialect):  # type: ignore[arg-type]
            # A cell that starts with a quote, and one that ends with a quote lines below, make one cell of all between.
            rows = [line.rstrip("\n").split(delimiter) for line in taken] if quotes == "auto" and taken[1:] else []
            swallowed = rows and width > 1 and all(len(row) == width for row in rows if "".join(row).strip())
            if swallowed and delimiter == "\t" and '""' not in "".join(taken):
                yield from ((f"{name}:{line}", row, Note.STRAY_QUOTE) for line, row in enumerate(rows, number))
            else:
                yield f"{name}:{number}", cells, Note.SWALLOWED_LINES if swallowed else None
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        raise InputError(
            f"{name}:{number}: invalid CSV: {error}. A cell that starts with a quote must end with one, "
            "and quotes inside it are doubled. If this file's quotes are plain text, add --quotes off."
        ) from None


def read_delimited(name: str, text: TextIO, columns: Columns, tabs_first: bool, quotes: str) -> Iterator[Row]:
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
    if quotes == "auto" and head[index].startswith('"'):  # what quotes its header leaves no quote stray
        quotes = "on"
    body = itertools.chain(head[index + 1 :], lines)
    records = read_records(name, body, index + 2, len(header), quotes, delimiter=delimiter, skipinitialspace=spaced)
    for where, cells, note in records:
        if not any(map(str.strip, cells)) or cells == header:  # files joined with cat repeat the header
            continue
        if len(cells) < needed or any(map(str.strip, cells[needed:])):
            detail = (
                f"expected {needed}, found {len(cells)}. A cell that holds {delimiter!r} or a new line needs quotes"
            )
            yield Row(where, BadRow("wrong number of cells", detail))
        else:
            yield make_row(where, {key: cell for key, cell in zip(header, cells, strict=False) if key.strip()}, note)


def without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all the others, with null for those that it lacks."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def read_batches(file: IO[bytes], head: bytes) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if head.startswith(PARQUET):
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        yield from parquet.iter_batches(batch_size=BATCH_ROWS, use_threads=False)
        return
    options = pyarrow.ipc.IpcReadOptions(use_threads=False)
    if head.startswith(ARROW_FILE):
        reader = pyarrow.ipc.open_file(file, options=options)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(file, options=options)
    for batch in batches:
        batch.validate(full=True)  # unlike parquet's, these bytes are used as they are
        yield from (batch.slice(first, BATCH_ROWS) for first in range(0, len(batch), BATCH_ROWS))


def read_columnar(name: str, file: IO[bytes], head: bytes) -> Iterator[Row]:
    import pyarrow  # slow to import, and most runs never need it

    try:
        values = (value for batch in read_batches(file, head) for value in batch.to_pylist(maps_as_pydicts="strict"))
        for number, value in enumerate(values, 1):
            yield make_row(f"{name}: row {number}", without_nulls(value))
    except (pyarrow.ArrowException, KeyError) as error:
        kind = "parquet" if head.startswith(PARQUET) else "Arrow"
        raise InputError(f"{name}: not a readable {kind} file: {error}") from None
