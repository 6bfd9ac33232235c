"""Sources' weights, held-out rows, and long documents."""

import re
from collections import Counter

import pytest
from chat_helpers import assistant, chat, user
from chatdata.notes import Note


def numbered(first, count, targets=1):
    return [{"input_ids": [1] + [number] * targets} for number in range(first, first + count)]


def copies(rows):
    return Counter(row["input_ids"][1] for row in rows)


def test_weights_repeat_and_sample_and_the_report_has_each_share(tokenize, write):
    small, large, other = write(numbered(0, 10, 2), "a=b"), write(numbered(100, 100), "l"), write(numbered(10, 25), "o")
    flags = [small, large, other, "--weight", f"{small}=2.5", "--weight", f"{large}=0.25"]
    result = tokenize(*flags)
    counts = copies(result.train)
    assert sorted(counts[number] for number in range(10)) == [2] * 5 + [3] * 5
    assert [count for number, count in counts.items() if number >= 100] == [1] * 25
    shares = re.findall(r"([\d.]+)% (\S+) \(weight", result.stdout)
    assert shares == [("50.0", str(small)), ("25.0", str(large)), ("25.0", str(other))]
    assert tokenize(*flags).train == result.train != tokenize(*flags, "--seed=1").train


def test_no_copy_is_on_both_sides_across_sources_weights_and_masks(tokenize, write):
    first = write(numbered(0, 40), "a")
    second = write([{**row, "labels": [-100, row["input_ids"][1]]} for row in numbered(0, 40)], "b")
    result = tokenize(first, second, "--weight", f"{first}=3", "--val-share=0.25")
    assert len(copies(result.val)) == 10
    assert copies(result.train) == {number: 4 for number in range(40) if number not in copies(result.val)}


@pytest.mark.parametrize("model", ["strict"], indirect=True)
def test_the_examples_of_one_chat_stay_on_one_side(model, tokenize, write):
    rows = [chat(user(f"#{number}#"), assistant("A"), user("Q"), assistant("B")) for number in range(20)]
    result = tokenize(write(rows), "--val-share=0.5")
    for side in (result.train, result.val):
        assert list(Counter(model.decode(row["input_ids"]).split("#")[1] for row in side).values()) == [2] * 10


def test_validation_files_that_repeat_training_rows_are_reported(tokenize, write):
    report = tokenize(write(numbered(0, 5)), "--val", write(numbered(3, 5), "val")).stdout
    assert f"2 rows {Note.ALSO_TRAINED.value}" in report


@pytest.mark.parametrize("length", [9, 10, 15, 16])
def test_a_split_document_teaches_each_token_once(model, length):
    ids = list(range(length))
    pieces = model.examples({"input_ids": ids}, max_tokens=8)
    assert [label for piece in pieces for label in piece["labels"][1:]] == ids[1:]
    assert all(2 <= len(piece["input_ids"]) <= 8 for piece in pieces)
    assert model.outcome({"input_ids": ids}, max_tokens=8, overflow="drop").notes == {Note.TOO_LONG}


def test_a_length_past_the_models_positions_is_reported(tokenize, write):
    bare = write([{"text_config": {"vocab_size": 99, "max_position_embeddings": 5}}], "bare/config.json").parent
    report = tokenize(write(numbered(1, 3, targets=4) + numbered(1, 2, targets=5)), "--model", bare).stdout
    assert "2 rows longer than the model's max_position_embeddings" in report
