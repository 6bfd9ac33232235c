"""The inputs of cases/, each with its right value. Its README.md explains the keys."""

import json
from collections import Counter

import pytest
from chat_helpers import CASES, answers_in

RIGHT_VALUES = {case["name"]: case for case in json.loads((CASES / "cases.json").read_text())}
IN_QWENS_WORDS = {"call_flag", "xlam", "result_inside_answer", "row_settings"}
OURS = {"Qwen3.8-27B": "tiny", "Qwen3.6-27B": "strict"}  # that treat earlier answers alike


def runs():
    """Under the published template, and under one of ours where the right value is not in that template's words."""
    for name, case in RIGHT_VALUES.items():
        published = "Qwen3.8-27B" if case["template"].endswith(".jinja") else case["template"]
        yield name, published
        if name not in IN_QWENS_WORDS:
            yield name, OURS[published]


def supervised(row):
    return [label for label in row["labels"] if label != -100]


@pytest.mark.parametrize(("name", "model"), list(runs()), indirect=["model"])
def test_case(name, model, tokenize):
    case = RIGHT_VALUES[name]
    template = ["--template", CASES / case["template"]] if case["template"].endswith(".jinja") else []
    result = tokenize(CASES / case["file"], *template, *case["flags"])
    text = "".join(model.decode(row["input_ids"]) for row in result.train)
    taught = [model.decode(supervised(row)) for row in result.train]

    for key in case.keys() - {"name", "file", "template", "flags", "why"}:
        right = case[key]
        if key == "same_as":
            assert result.train == tokenize(CASES / right, *template).train
        elif key == "taught":
            assert taught == right
        elif key == "context":
            assert all(words in text and words not in "".join(taught) for words in right)
        elif key == "absent":
            assert not any(words in text for words in right)
        elif key == "answers_from":
            assert answers_in(result.train) == answers_in(tokenize(CASES / right).train)
        elif key == "split":
            whole = tokenize(CASES / case["file"]).train
            assert len(result.train) > len(whole)
            assert max(len(row["input_ids"]) for row in result.train) <= int(case["flags"][1])
            assert [t for row in result.train for t in row["labels"][1:]] == [t for r in whole for t in r["labels"][1:]]
        elif key == "val_apart":
            train, val, given = (
                Counter(map(str, rows)) for rows in (result.train, result.val, tokenize(CASES / case["file"]).train)
            )
            assert val
            assert train == {row: copies for row, copies in given.items() if row not in val}
        else:
            assert key == "says"
            lines = result.stdout.replace(str(CASES), "").splitlines()
            assert any(right in line.partition("(first:")[0] for line in lines if "not used" not in line)
