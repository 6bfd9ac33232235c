"""The forms of a row, and the rows that are refused."""

import json
import re

import pytest
from chat_helpers import CASES, END, ROOT, TOOLS, WEATHER, assistant, call, chat, pair, system, tool, user
from chatdata.notes import Note

OTHER_FORMS = ["anthropic", "bedrock", "gemini", "responses", "hermes", "span_flags"]


def share_gpt(*turns, **fields):
    return {"conversations": [{"from": role, "value": value} for role, value in turns], **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def test_one_conversation_in_every_form(model):
    expected = model.encode(chat(system("S"), user("Q1"), assistant("A1"), user("Q2\nmore"), assistant("A2")))
    turns = [("human", "Q1"), ("gpt", "A1"), ("human", "Q2\nmore"), ("gpt", "A2")]
    for row in [
        share_gpt(*turns, system="S"),
        share_gpt(("system", "S"), *turns, system="S", tools=""),
        {"instruction": "Q2", "input": "more", "output": "A2", "system": "S", "history": [["Q1", "A1"]]},
        {"prompt": "Q2\nmore", "completion": "A2", "system": "S", "history": '[["Q1", "A1"]]'},
        {" Messages": [{"ROLE": role.title(), "Content": text} for role, text in [("developer", "S"), *turns]]},
        expected,
    ]:
        assert model.encode(row) == expected, row


def test_one_tool_conversation_in_every_form(model):
    asking = assistant("", tool_calls=[call(city="Oslo")])
    expected = model.encode(chat(user("Q"), asking, tool('{"c": 3}'), assistant("A"), tools=TOOLS))
    function = {"name": "weather", "arguments": {"city": "Oslo"}}
    turns = [("human", "Q"), ("function_call", json.dumps(function)), ("observation", '{"c": 3}'), ("gpt", "A")]
    typed = assistant([{"type": "tool_call", "value": json.dumps(function)}])
    legacy = [assistant(None, function_call=function), {"role": "function", "content": {"c": 3}}]
    for row in [
        share_gpt(*turns, tools=json.dumps([WEATHER])),
        chat(user("Q"), typed, tool(parts('{"c": 3}')), assistant("A"), tools=json.dumps(TOOLS)),
        chat(user("Q"), *legacy, assistant("A"), functions=[WEATHER]),
    ]:
        assert model.encode(row) == expected, row


def test_each_providers_reasoning_and_logged_response(model):
    answer = assistant("A", reasoning_content="Hm.")
    anthropic = assistant([{"type": "thinking", "thinking": "Hm.", "signature": "x"}, *parts("A")], type="message")
    bedrock = assistant([{"reasoningContent": {"reasoningText": {"text": "Hm."}}}, {"text": "A"}])
    gemini = {"role": "model", "parts": [{"text": "Hm.", "thought": True}, {"text": "A"}]}
    items = [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}, assistant(parts("A"))]
    for row in [
        chat(user("Q"), response={"choices": [{"message": answer}], "usage": {}}),
        chat(user("Q"), choices=[{"message": answer}]),
        chat(user("Q"), response=anthropic),
        chat(user([{"text": "Q"}]), response={"output": {"message": bedrock}}),
        {"contents": [{"parts": [{"text": "Q"}]}], "candidates": [{"content": gemini}]},
        {"input": "Q", "output": items},
        {"input": [user("Q")], "response": {"object": "response", "output": items}},
    ]:
        assert model.encode(row) == model.encode(chat(user("Q"), answer)), row


def test_content_as_a_string_or_as_parts_gives_equal_ids_and_an_image_is_refused(tokenize, write):
    rows = [pair("Hello there", "Hi"), pair(parts("Hello", " there"), parts("Hi"))]
    first, second = tokenize(write(rows)).train
    assert first == second
    rows.append(pair([*parts("See"), {"type": "image_url", "image_url": {"url": "cat.png"}}], "A cat"))
    assert re.search(r"chats.jsonl:3: .*turn 1: .*'image_url'", tokenize(write(rows), status=2).stderr)


def test_only_the_completion_of_a_prompt_of_turns_gets_loss(model):
    row = {"prompt": [user("1?"), assistant("A"), user("2?")], "completion": [assistant("B")]}
    assert model.targets(row) == ["B" + END]
    assert model.encode({key: json.dumps(turns) for key, turns in row.items()}) == model.encode(row)


def test_plain_text(model):
    assert model.targets({"text": "Once upon a time"}) == ["Once upon a time" + END]
    end, rendered = model.tokenizer.token_to_id(END), {"text": f"a{END}b{END}c"}
    assert model.encode(rendered)["input_ids"].count(end) == 1
    assert model.outcome(rendered).notes == {Note.CONTROL_TOKEN}
    assert model.encode(rendered, rendered_text=True)["input_ids"] == model.tokenizer.encode(rendered["text"]).ids
    assert model.outcome({"text": " "}).notes == {Note.NO_TARGET}


def test_ids_without_labels_and_with_padding(model):
    assert model.encode({"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]}) == {
        "input_ids": [5, 6],
        "labels": [5, 6],
    }
    assert model.outcome({"input_ids": [5, 6], "labels": [5, -100]}).notes == {Note.NO_TARGET}


def test_columns_named_by_flag_win_over_those_that_are_recognised(model, tokenize, write):
    rows = write([{"My Query": "Q", "reply": "A", "prompt": "other", **pair("not", "this")}])
    result = tokenize(rows, "--column", "prompt=my query", "--column=completion=Reply")
    assert result.train == [model.encode(pair("Q", "A"))]
    assert "columns not used: 'messages'" in result.stdout


def test_a_column_flag_that_matches_nothing_is_an_error(tokenize, write):
    rows = write([{"prompt": "Q", "completion": "A", "persona": "S"}])
    assert "--column system=presona" in tokenize(rows, "--column", "system=presona", status=2).stderr


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"query": "Q", "reply": "A"}, "unknown form"),
        ({"prompt": "Q", "completion": None, "text": "Q"}, "unknown form"),
        (7, "wrong type"),
        ({"messages": 7}, "wrong type"),
        ({"messages": ["Hi"]}, "wrong type"),
        ({"messages": []}, "no turns"),
        ({"prompt": "Q", "Prompt": "R", "completion": "A"}, "key given twice"),
        ({"prompt": "Q", "completion": float("nan")}, "unknown form"),
        ({"prompt": "Q", "completion": "A", "history": [["Q"]]}, "wrong type"),
        (chat({"role": "narrator", "content": "x"}), "unknown role"),
        (pair("Q", None), "turn without content"),
        ({"prompt": "Q", "completion": [assistant(None)]}, "turn without content"),
        (chat(user("Q", tool_calls=[call()])), "misplaced field"),
        (chat(user("Q"), assistant("A", weight=0.5)), "weight is not 0 or 1"),
        (chat(system("S"), user("Q"), assistant("A"), system="T"), "two system prompts"),
        (pair("Q", [{"executableCode": {"code": "1"}}]), "part that is not text"),
        (chat(user("Q"), assistant("A"), images=["cat.png"]), "part that is not text"),
        (chat(user("Q"), assistant("", tool_calls=[{"name": "f", "arguments": '{"a":'}])), "invalid JSON"),
        (chat(user("Q"), assistant("", tool_calls=[{"name": "f", "arguments": "[1]"}])), "wrong type"),
        (chat(user("Q"), assistant("", tool_calls=[{"arguments": {}}])), "function without a name"),
        (pair("Q", "<think>cut off"), "think block is not closed"),
        (chat(user("Q"), assistant("<think>a</think>A", reasoning_content="b")), "reasoning given twice"),
        (pair("Q", "half an emoji \ud83d"), "invalid Unicode"),
        (pair("\ufdd0\ufdef1text\ufdd2", "A"), "reserved characters"),
        ({"input_ids": [1, 2], "labels": [1]}, "lengths differ"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "label differs from its token"),
        ({"input_ids": [1, -2]}, "token id out of range"),
        ({"input_ids": [1, 2**40]}, "token id out of range"),
        ({"input_ids": [1, True]}, "wrong type"),
    ],
)
def test_a_bad_row_has_its_reason(model, row, reason):
    assert model.outcome(row).problem.reason == reason


def test_any_value_in_any_field_is_an_example_or_a_bad_row(model):
    asking = assistant([*parts("A"), {"type": "tool_call", "value": call()}], tool_calls=[call(a=1)], weight=1)
    rows = [
        chat(user("Q"), asking, tool("R"), tools=TOOLS, system="S"),
        {"instruction": "Q", "input": "I", "output": "A", "history": [["Q", "A"]], "reasoning": "R"},
        {"input_ids": [1, 2], "labels": [1, 2], "attention_mask": [1, 1]},
        {"text": "T"},
        {"input_ids": [1, 2], "completion_mask": [0, 1], "seq_lengths": [2], "position_ids": [0, 1]},
        {"prompt": "Q", "chosen": "A", "rejected": "B", "context": ["C"], "chat_template_kwargs": {"a": 1}},
        *(json.loads((CASES / f"{name}.jsonl").read_text()) for name in OTHER_FORMS),
        *(json.loads((CASES / f"{name}.json").read_text())[0] for name in ("chatgpt_export", "xlam")),
    ]
    values = [
        None,
        True,
        3,
        1e999,
        "",
        "x",
        "[",
        "{1}",
        "[(1,)]",
        "{(1,): 2}",
        b"x",
        [],
        [[]],
        [None],
        {},
        [{}],
        {"type": []},
    ]

    def mutations(value):
        yield from values
        keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []
        for key in keys:
            for replacement in mutations(value[key]):
                copy = value.copy()
                copy[key] = replacement
                yield copy

    for row in rows:
        for mutated in mutations(row):
            outcome = model.outcome(mutated)
            assert outcome.examples or outcome.problem or outcome.notes, mutated


def test_the_manual_examples_tokenize(model):
    blocks = re.findall(r"```json\n(.*?)```", (ROOT / "docs/data.md").read_text("utf-8"), re.S)
    assert len(blocks) >= 2
    for block in blocks:
        assert model.targets(json.loads(block))
