"""The command as a whole: flags, shards, the output folder and what it prints."""

import json
import os
import pty
import resource
import signal
import struct
import subprocess
import sys
import time
import zlib

import pytest
from chat_helpers import END, ROOT, assistant, chat, jsonl, pair, user
from chatdata.shards import read_shard, read_shards, write_shards

NUMBERED = [pair(f"What is {number}?", "so " * (number % 7) + str(number)) for number in range(600)]
LONG_QUESTION = pair("x" * 200, "A")
TWO_ANSWERS = chat(user("Q"), assistant("A"), user("Q"), assistant("x" * 200))


def command(model, tmp_path, *arguments):
    return [ROOT / "scripts/tokenize.sh", "--model", model.folder, "--out", tmp_path / "out", *arguments]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_shard_bytes_follow_the_format(tmp_path):
    rows = [{"input_ids": [7, 248319], "labels": [-100, 248319]}, {"input_ids": [1, 2, 3], "labels": [-100, 2, -100]}]
    paths = write_shards(tmp_path, "val", [*rows, rows[0]], tokenizer_hash=11, template_hash=12, shard_tokens=5)
    assert [path.name for path in paths] == ["val_0000.bin", "val_0001.bin"]
    bit = 1 << 31
    bodies = [struct.pack("<7I", 7, 248319 | bit, 1, 2 | bit, 3, 2, 3), struct.pack("<3I", 7, 248319 | bit, 2)]
    set_id = zlib.crc32(struct.pack("<2I", *map(zlib.crc32, bodies)))
    for index, (body, counts) in enumerate(zip(bodies, [(2, 5), (1, 2)], strict=True)):
        header = b"QWENSHRD" + struct.pack("<4I2Q3I", 1, set_id, index, 2, *counts, 11, 12, zlib.crc32(body)) + bytes(8)
        assert paths[index].read_bytes() == header + struct.pack("<I", zlib.crc32(header)) + body
    assert read_shards(tmp_path, "val") == [*rows, rows[0]]


@pytest.mark.parametrize("place", ["jinja", "settings", "list", "json", "flag"])
def test_shards_record_the_tokenizer_and_the_template(place, model_copy, tokenize, write, tmp_path):
    template = (model_copy / "chat_template.jinja").read_text() + "{# é #}\r\n"
    (model_copy / "chat_template.jinja").unlink()
    assert "--template FILE" in tokenize(write(NUMBERED[:1]), "--model", model_copy, status=2).stderr
    listed = [{"name": "other", "template": "x"}, {"name": "default", "template": template}]
    content, name = {
        "jinja": (template, "model/chat_template.jinja"),
        "settings": ([{"chat_template": template}], "model/tokenizer_config.json"),
        "list": ([{"chat_template": listed}], "model/tokenizer_config.json"),
        "json": ([{"chat_template": template}], "model/chat_template.json"),
        "flag": (template, "mine.jinja"),
    }[place]
    path = write(content, name)
    tokenize(write(NUMBERED[:1]), "--model", model_copy, *(["--template", path] if place == "flag" else []))
    header, _ = read_shard(tmp_path / "out/train_0000.bin")
    assert header.tokenizer_hash == zlib.crc32((model_copy / "tokenizer.json").read_bytes())
    assert header.template_hash == zlib.crc32(template.encode())


def test_ids_need_only_a_config(tokenize, write, tmp_path):
    bare = write([{"text_config": {"vocab_size": 10}}], "bare/config.json").parent
    rows = [{"input_ids": [1, 9, 3], "labels": [-100, 9, -100]}]
    result = tokenize(write(rows), "--model", bare, "--show=1")
    assert result.train == rows
    assert "1 [[9]] 3" in result.stdout
    header, _ = read_shard(tmp_path / "out/train_0000.bin")
    assert (header.tokenizer_hash, header.template_hash) == (0, 0)
    assert "expected 0 to 9" in tokenize(write([{"input_ids": [1, 10]}]), "--model", bare, status=2).stderr
    assert "tokenizer.json: no such file" in tokenize(write(NUMBERED[:1]), "--model", bare, status=2).stderr


def test_tokenizer_settings_are_honoured_but_not_its_truncation(model, model_copy, tokenize, write):
    saved = json.loads((model_copy / "tokenizer.json").read_text())
    saved["truncation"] = {"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    for token in saved["added_tokens"]:
        token["normalized"] = True
    write([saved], "model/tokenizer.json")
    extra = model.tokenizer.get_vocab_size()
    write([{"added_tokens_decoder": {extra: {"content": "<late>", "special": False}}}], "model/tokenizer_config.json")
    rows = [pair("Hi", f"a{END}b"), pair("Hi", "<late>")]
    spelled, late = tokenize(write(rows), "--model", model_copy).train
    assert spelled == model.encode(rows[0])
    assert extra in late["labels"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", "{"),
        ("config.json", "[]"),
        ("config.json", '{"text_config": 1}'),
        ("tokenizer_config.json", "{"),
    ],
)
def test_a_damaged_model_is_refused(name, content, model_copy, tokenize, write):
    write(content, f"model/{name}")
    assert name in tokenize(write(NUMBERED[:1]), "--model", model_copy, status=2).stderr


def test_dump_is_the_training_examples_and_valid_input(model, tokenize, write, tmp_path):
    dump, validation = tmp_path / "dump.jsonl", write(NUMBERED[5:7], "val.jsonl")
    result = tokenize(write(NUMBERED[:5]), "--dump", dump, "--val", validation, "--val", validation)
    assert result.train == [model.encode(row) for row in NUMBERED[:5]]
    assert result.val == [model.encode(row) for row in NUMBERED[5:7]] * 2
    assert dump.read_text() == jsonl(result.train)
    assert tokenize(dump).train == result.train
    assert "also an input" in tokenize(dump, "--dump", dump, status=2).stderr
    assert "cannot be written" in tokenize(dump, "--dump", tmp_path, status=2).stderr


def test_workers_change_nothing(tokenize, write, tmp_path):
    tokenize(write(NUMBERED))
    alone = contents(tmp_path / "out")
    tokenize(write(NUMBERED), "--workers=3")
    assert contents(tmp_path / "out") == alone
    bad = write([*NUMBERED[:400], {"q": 1}, *NUMBERED[400:], {"q": 2}])
    assert "chats.jsonl:401: unknown form" in tokenize(bad, "--workers=3", status=2).stderr


def test_val_share_is_a_seeded_partition(tokenize, write):
    rows = [{"input_ids": [1, number], "labels": [1, number]} for number in range(200)]
    first, again, other = (tokenize(write(rows), "--val-share=0.1", f"--seed={seed}") for seed in (1, 1, 2))
    assert len(first.val) == 20
    assert sorted(first.train + first.val, key=lambda row: row["input_ids"]) == rows
    assert first.val == again.val != other.val
    assert len(tokenize(write(rows), "--val-share=0.75").val) == 150
    assert "no validation shard" in tokenize(write(rows[:2]), "--val-share=1e-6").stderr


@pytest.mark.parametrize("overflow", ["turns", "cut"])
def test_truncation_that_leaves_no_answer_is_counted_and_nothing_to_learn_is_an_error(overflow, tokenize, write):
    flags = ["--max-tokens=50", "--overflow", overflow]
    result = tokenize(write([LONG_QUESTION, pair("Q", "A"), LONG_QUESTION, chat(user("Q"))]), *flags)
    assert len(result.train) == 1
    assert "2 rows dropped: no answer fits in --max-tokens" in result.stdout
    assert "1 row dropped: nothing to learn from" in result.stdout
    error = tokenize(write([LONG_QUESTION]), *flags, status=2).stderr
    assert "no training row has anything to learn from" in error
    assert "1 row dropped: no answer fits" in error
    assert "no validation row" in tokenize(write(NUMBERED[:1]), "--val", write([chat(user("Q"))], "v"), status=2).stderr


def test_long_rows_lose_turns_or_are_cut_or_dropped(model, tokenize, write):
    short, whole = model.encode(pair("Q", "A")), model.encode(TWO_ANSWERS)
    rows = write([TWO_ANSWERS, pair("Q", "A")])
    for overflow, kept, note in [
        ("turns", [short], "1 row above --max-tokens: lost whole turns"),
        ("cut", [{key: values[:60] for key, values in whole.items()}], "1 row above --max-tokens: cut"),
        ("drop", [], "1 row dropped: above --max-tokens"),
    ]:
        result = tokenize(rows, "--max-tokens=60", "--overflow", overflow)
        assert result.train == [*kept, short]
        assert note in result.stdout
    assert tokenize(rows, "--max-tokens", len(whole["input_ids"])).train == [whole, short]


def test_summary(tokenize, write):
    rows = [{"input_ids": [1] * length, "labels": [-100] * (length - 1) + [1]} for length in range(2, 102)]
    lines = tokenize(write(rows)).stdout.splitlines()
    assert lines[:3] == [
        "read 100 rows",
        "train: 100 rows, 5,150 tokens, 100 supervised (1.9%)",
        "  length: min 2, p50 51, p90 91, p99 100, max 101",
    ]
    assert [int(line.split()[3]) for line in lines[3:-1]] == [13] * 7 + [9]


def test_show_uses_brackets_in_a_pipe(tokenize, write):
    shown = tokenize(write([pair("\x1b[2J", f"{END}!"), pair("Q", "second")]), "--show=1").stdout
    assert f"user\n\\x1b[2J{END}" in shown
    assert f"</think>\n\n[[{END}!{END}]]\n" in shown
    assert "second" not in shown
    assert "1 row with a control token in the text" in shown


def test_a_reader_that_leaves_early_does_not_stop_the_run(model, write, tmp_path):
    with subprocess.Popen(command(model, tmp_path, "--show=9", write(NUMBERED[:9])), stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0
    assert len(read_shards(tmp_path / "out")) == 9


def test_a_terminal_gets_colour_and_a_progress_bar(model, tmp_path):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "NO_COLOR": "", "TQDM_NCOLS": "80", "TQDM_NROWS": "24"}
    arguments = command(model, tmp_path, "--show=1", "/dev/stdin")
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        process.stdin.write(jsonl([pair("Q", "A")]).encode())
        process.stdin.flush()
        seen = b""
        while f"\x1b[30;42mA{END}\x1b[0m".encode() not in seen:
            seen += os.read(ours, 4096)
        time.sleep(1.1)  # short work has no bar
        process.communicate(jsonl([pair("Q", "B")]).encode())
    seen += os.read(ours, 4096)
    os.close(ours)
    assert b"B/s]" in seen
    assert b"[[" not in seen


def test_no_stale_shard_survives_and_other_files_do(tokenize, write, tmp_path):
    tokenize(write(NUMBERED[:3]), "--val", write(NUMBERED[:3]))
    (tmp_path / "out/train_0000.bin").rename(tmp_path / "out/train_other.bin")
    write(b"", "out/train_0007.bin")
    write("mine", "out/notes.txt")
    tokenize(write(NUMBERED[:1]))
    assert sorted(contents(tmp_path / "out")) == ["notes.txt", "train_0000.bin"]


def test_a_file_that_is_no_shard_is_never_deleted(model, write, tmp_path):
    mine = write("mine", "out/train_weights.bin")
    result = subprocess.run(command(model, tmp_path, write(NUMBERED[:1])), capture_output=True, text=True)
    assert (result.returncode, mine.read_text()) == (2, "mine")
    assert "train_weights.bin: not a shard" in result.stderr


def test_a_failed_run_leaves_the_earlier_output_as_it_was(model, tokenize, write, tmp_path):
    dump = ["--dump", tmp_path / "out/dump.jsonl"]
    tokenize(write(NUMBERED[:3]), *dump)
    before = contents(tmp_path / "out")
    tokenize(write([*NUMBERED[:9], {}]), *dump, status=2)
    assert contents(tmp_path / "out") == before

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    arguments = command(model, tmp_path, write(NUMBERED[:99]))
    result = subprocess.run(arguments, capture_output=True, text=True, preexec_fn=fill_the_disk)
    assert result.returncode == 1
    assert result.stderr.startswith("error: ")
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_no_shard_and_no_worker(stop, model, tokenize, write, tmp_path):
    arguments = command(model, tmp_path, "--workers=2", "/dev/stdin")
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **pipes
    ) as process:
        process.stdin.write(jsonl(NUMBERED * 4).encode())  # more than a pipe holds, so the workers have started
        process.stdin.flush()
        assert "another run is writing" in tokenize(write(NUMBERED[:1]), status=2).stderr
        process.send_signal(stop)
        _, stderr = process.communicate(timeout=20)  # the pipes close only once every worker has ended
    assert process.returncode in (128 + stop, -stop)
    assert b"Traceback" not in stderr
    assert not list(tmp_path.glob("out/*.bin"))
    tokenize(write(NUMBERED[:1]))
    assert list(contents(tmp_path / "out")) == ["train_0000.bin"]


@pytest.mark.parametrize("suffix", ["jsonl", "json"])
def test_ten_times_the_input_takes_no_more_memory(suffix, model, write, tmp_path):
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    row = json.dumps({"input_ids": [1] * 500, "note": "x" * 20_000})
    peaks = []
    for count in (200, 2000):
        path = write("\n".join([row] * count) if suffix == "jsonl" else f"[{','.join([row] * count)}]", f"a.{suffix}")
        arguments = [sys.executable, "-c", measure, *command(model, tmp_path, "--workers=2", path)]
        peaks.append(int(subprocess.check_output(arguments).split()[-1]) * 1024)
    assert peaks[1] - peaks[0] < path.stat().st_size / 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-token=5"], "Did you mean --max-tokens?"),
        (["--max-tokens=1"], "--max-tokens: expected at least 2"),
        (["--val-share=10"], "--val-share: expected a share"),
        (["--val-share=nan"], "--val-share: expected a share"),
        (["--loss=user"], "--loss: invalid choice"),
        (["--column=reply"], "NAME=COLUMN"),
        (["--encoding=hex"], "--encoding: expected a text encoding"),
        (["--weight=chats.jsonl"], "--weight: expected SOURCE=X"),
        (["--weight=chats.jsonl=-1"], "--weight: expected SOURCE=X"),
        (["--weight=other.jsonl=2"], "expected one of the sources"),
        (["--split=test"], "need --dataset"),
        (["--model=nowhere"], "--model nowhere: no such folder"),
        (["--template=nowhere"], "nowhere: cannot be read"),
        (["--out", __file__], "expected a folder"),
    ],
)
def test_bad_flags(flags, message, tokenize, write):
    error = tokenize(write(NUMBERED[:1]), *flags, status=2).stderr
    assert message in error
    assert error.count("\n") == 1
