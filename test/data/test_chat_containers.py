"""Files, as different programs save them."""

import codecs
import csv
import gzip
import io
import json

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
from chat_helpers import END, assistant, call, chat, jsonl, pair, tool, user
from chatdata import containers, json_rows
from chatdata.rows import MAX_NESTING, MAX_ROW_CHARACTERS

PAIRS = [("Größe, bitte?", 'Say "big";\n\nthen\tstop'), ("Line\u2028separator €", "007"), ("a|b", "[not JSON]")]
ROWS = [pair(*texts) for texts in PAIRS]
LINES = jsonl(ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)


def table(rows=PAIRS, header=("prompt", "completion"), delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows([header, *rows])
    return text.getvalue()


def parquet(rows):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer, row_group_size=2)
    return buffer.getvalue()


def arrow(rows, writer):
    buffer, table = io.BytesIO(), pyarrow.Table.from_pylist(rows)
    with writer(buffer, table.schema) as file:
        file.write_table(table, max_chunksize=2)
    return buffer.getvalue()


def zstd(text):
    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


def crlf(text):
    return text.replace("\n", "\r\n")


WINDOWS = {
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "crlf.jsonl": crlf(LINES),
    "blank lines.jsonl": "\n" + LINES.replace("\n", "\n \n"),
    "no last newline.jsonl": LINES.rstrip(),
    "array.jsonl": crlf(ARRAY).encode("utf-8-sig"),
    "utf16.JSONL": crlf(LINES).encode("utf-16"),
    "utf16 big endian.json": codecs.BOM_UTF16_BE + ARRAY.encode("utf-16-be"),
    "joined.jsonl": b"".join(jsonl([row]).encode("utf-8-sig") for row in ROWS),
    "excel.csv": crlf(table()).encode("utf-8-sig"),
    "unicode text.txt": crlf(table(delimiter="\t")).encode("utf-16"),
    "semicolons.csv": "sep=;\n" + table(delimiter=";") + ";\n;\n",
    "title.csv": "Our chats, March\nExported,today\n,\n" + table(header=("Prompt ", " COMPLETION")),
    "title like a column.csv": "Text;\n" + table(delimiter=";"),
    "empty columns.csv": table([("", *texts, "") for texts in PAIRS], ("", "prompt", "completion", "")),
}
OTHERS = {
    "one line.json": json.dumps(ROWS),
    "lines.json": LINES,
    "commas.jsonl": LINES.replace("\n", ",\n"),
    "indented.jsonl": "".join(json.dumps(row, indent=1) + "\n" for row in ROWS),
    "no suffix": LINES,
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.csv.gz": gzip.compress(table().encode()),
    "a.tsv": table(delimiter="\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "joined.csv": table(PAIRS[:1]) + table(PAIRS[1:]),
    "json cells.csv": table([[json.dumps(row["messages"])] for row in ROWS], ["messages"]),
    "pandas cells.csv": table([[index, row["messages"]] for index, row in enumerate(ROWS)], ["", "messages"]),
    "a.parquet": parquet(ROWS),
    "stream.arrow": arrow(ROWS, pyarrow.ipc.new_stream),
    "file.arrow": arrow(ROWS, pyarrow.ipc.new_file),
    "a.csv.zst": zstd(table()),
    "two frames.jsonl.zst": zstd(jsonl(ROWS[:1])) + zstd(jsonl(ROWS[1:])),
    "lines.txt": LINES,
    "lists.json": json.dumps([row["messages"] for row in ROWS], indent=1),
    "lists on one line.json": json.dumps([row["messages"] for row in ROWS]),
}


@pytest.fixture
def clean(model):
    return [model.encode(row) for row in ROWS]


@pytest.mark.parametrize("name", WINDOWS)
def test_a_file_saved_on_windows_gives_the_same_shards(name, tokenize, write, clean):
    assert tokenize(write(WINDOWS[name], name)).train == clean


@pytest.mark.parametrize("name", OTHERS)
def test_every_container_gives_the_same_shards(name, tokenize, write, clean):
    assert tokenize(write(OTHERS[name], name)).train == clean


def test_parquet_nulls_for_absent_tool_arguments_are_not_rendered(tokenize, write):
    rows = [
        chat(
            user("Q"),
            assistant(None, tool_calls=[call(name, **{key: value})]),
            tool("R"),
            assistant("A"),
            tools=[{"name": name, "parameters": {"properties": {key: {"type": "any"}}}}],
        )
        for name, key, value in [("weather", "city", "Oslo"), ("add", "terms", [1, 2])]
    ]
    stored = pyarrow.parquet.read_table(io.BytesIO(parquet(rows))).to_pylist()
    assert stored[0]["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"city": "Oslo", "terms": None}
    assert tokenize(write(parquet(rows), "a.parquet")).train == tokenize(write(rows)).train


def test_folders_and_globs_are_read_in_name_order(tokenize, write, clean, tmp_path):
    write(ROWS[2:], "my [data]/sub/c.jsonl")
    write(parquet(ROWS[1:2]), "my [data]/b.parquet")
    write(ROWS[:1], "my [data]/a.jsonl")
    write("notes", "my [data]/README.md")
    write("{", "my [data]/.cache/x.json")
    result = tokenize(tmp_path / "my [data]")
    assert result.train == clean
    assert f"files passed over (name one to read it): {tmp_path}/my [data]/README.md\n" in result.stdout
    assert tokenize(tmp_path / "my*/**/*.jsonl").train == [clean[0], clean[2]]
    assert "no such file" in tokenize(tmp_path / "*.csv", status=2).stderr


def test_a_saved_data_set_with_splits_gives_its_training_split(tokenize, write, clean, tmp_path):
    write("{}", "saved/dataset_dict.json")
    write(arrow(ROWS[:2], pyarrow.ipc.new_stream), "saved/train/data-00000-of-00001.arrow")
    held_out = write(arrow(ROWS[2:], pyarrow.ipc.new_stream), "saved/test/data-00000-of-00001.arrow")
    result = tokenize(tmp_path / "saved")
    assert result.train == clean[:2]
    assert str(held_out) in result.stdout


def test_a_text_file_is_one_document_however_large(model, tokenize, write, tmp_path, monkeypatch):
    texts = ["Text\n\nA prompt, and no completion.\n", "[1] A note\n" * 9]
    for number, text in enumerate(texts):
        write(crlf(text).encode("utf-8-sig"), f"books/{number}.txt")
    assert tokenize(tmp_path / "books").train == [model.encode({"text": text}) for text in texts]
    monkeypatch.setattr(containers, "DOCUMENT_BLOCK", 30)
    blocks = tokenize(tmp_path / "books/1.txt").train
    assert len(blocks) == 3
    assert "".join(model.decode(row["input_ids"]) for row in blocks) == texts[1] + END


def test_quotes_that_are_text_can_be_named_so(model, tokenize, write):
    path = write('prompt,completion\nSong?,"Row\nNail?,3"\n', "a.csv")
    assert "add --quotes off" in tokenize(path).stdout
    assert tokenize(path, "--quotes=off").train == [
        model.encode(pair("Song?", '"Row')),
        model.encode(pair("Nail?", '3"')),
    ]


def test_a_table_with_a_quoted_header_has_no_stray_quotes(model, tokenize, write):
    texts = ("A table?", "a\nb\tc")
    path = write(table([texts], delimiter="\t", quoting=csv.QUOTE_ALL), "a.tsv")
    assert tokenize(path).train == [model.encode(pair(*texts))]


def test_another_encoding_is_named_not_guessed(tokenize, write, clean):
    path = write(table(PAIRS[:1]).encode("cp1252"), "a.csv")
    error = tokenize(path, status=2).stderr
    assert "a.csv:2: invalid Unicode" in error
    assert "--encoding cp1252" in error
    assert tokenize(path, "--encoding=cp1252").train == clean[:1]


@pytest.mark.parametrize("block", [1, 2, 3, 7, 64])
def test_an_array_is_read_alike_wherever_its_blocks_end(block, monkeypatch):
    monkeypatch.setattr(json_rows, "BLOCK", block)
    values = [{"a": [True, None, -1.5e10, '👩 "\\'], "b": {}}, *ROWS]
    rows = json_rows.read_values("f", io.StringIO("[\n" + ",\n".join(map(json.dumps, values)) + "\n]"))
    assert [(row.where, row.value) for row in rows] == [(f"f:{line}", value) for line, value in enumerate(values, 2)]


DEEP = '{"text": "a", "extra": ' + "[" * 100_000 + "]" * 100_000 + "}"
HUGE = "x" * MAX_ROW_CHARACTERS
DAMAGED = {
    "syntax.jsonl": (LINES + "\n{oops}\n", ":5: invalid JSON"),
    "cut.json": (ARRAY[:-1], "invalid JSON: expected ',' or ']' after a row, found the end of the file"),
    "syntax.json": ('[\n{"text": "a"},\n{"text":\n oops}]', ":4: invalid JSON"),
    "role.json": (ARRAY.replace('"user",\n        "content": "a|b"', '"x", "content": ""'), ":26: unknown role"),
    "role.parquet": (parquet([*ROWS, chat({"role": "x", "content": ""})]), ": row 4: unknown role"),
    "list.jsonl": ('[{"role": "user"}, {"role": "assistant", "content": "A"}]', ":1: turn without content"),
    "cut.parquet": (parquet(ROWS)[:-9], "not a readable parquet file"),
    "text.parquet": (LINES, "not a parquet file"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-12], "cannot be read"),
    "cut.jsonl.zst": (zstd(LINES)[:-12], "cannot be read"),
    "cut.arrow": (arrow(ROWS, pyarrow.ipc.new_file)[:-9], "not a readable Arrow file"),
    "cut stream.arrow": (arrow(ROWS, pyarrow.ipc.new_stream)[:-30], "cannot be read"),
    "text.arrow": (LINES, "not an Arrow file"),
    "latin.txt": ("Größe".encode("cp1252"), ":1: invalid Unicode"),
    "cut utf16.jsonl": (LINES.encode("utf-16")[:-1], "--encoding"),
    "cells.csv": (table() + "a,b,c\n", ":7: wrong number of cells: expected 2, found 3"),
    "quote.csv": (table() + 'a,"b\nc,d\n', ":7: invalid CSV"),
    "header.csv": ("q,a,kind\nHi,Hello,text\nHo,Hey,text\n", "no header"),
    "twice.csv": ("text,text\na,b\n", ":1: two columns have the same name"),
    "empty.jsonl": ("\n", "found none"),
    "book.xlsx": (b"PK\x03\x04...", "Excel workbook"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "deep.jsonl": (DEEP, f":1: row nested too deeply: the limit is {MAX_NESTING}"),
    "deep.json": (f"[{DEEP}]", ":1: row nested too deeply"),
    "deep string.jsonl": (jsonl([chat(user("Q"), tools="[" * 70 + "]" * 70)]), ":1: row nested too deeply"),
    "huge.jsonl": (f'{{"text": "{HUGE}"}}', ":1: row too large: the limit for one row is 8,388,608 characters"),
    "huge.json": (f'[{{"text": "{HUGE * 3}', ":1: row too large"),
    "huge.csv": (f"text\n{HUGE}\n", ":2: row too large"),
    "huge.parquet": (parquet([{"text": HUGE}]), ": row 1: row too large"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_file_is_named_with_the_place_and_the_cause(name, tokenize, write, tmp_path):
    content, message = DAMAGED[name]
    error = tokenize(write(content, name), status=2).stderr
    assert error.startswith(f"error: {tmp_path / name}")
    assert message in error
    assert not (tmp_path / "out").exists()


def test_bad_rows_are_skipped_by_flag_and_counted_by_reason(tokenize, write, clean):
    path = write(f'{{oops\n{{"text": "{HUGE}"}}\n{LINES}{{"q": 1}}\n}}\n')
    result = tokenize(path, "--skip-bad-rows")
    assert result.train == clean
    assert result.stdout.splitlines()[:4] == [
        "read 7 rows",
        f"  2 rows skipped: invalid JSON (first: {path}:1)",
        f"  1 row skipped: row too large (first: {path}:2)",
        f"  1 row skipped: unknown form (first: {path}:6)",
    ]
