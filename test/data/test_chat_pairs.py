"""--pairs: the forms of preference data, what gets loss, and what is left out."""

import json

import numpy as np
import pytest
import transformers
from chat_helpers import END, THINKING_MODELS, TOOLS, assistant, call, public_data, system, tool, user
from chatdata.notes import Note
from chatdata.shards import read_shard

PROMPT = [system("Be brief."), user("Hi."), assistant("Hello."), user("Which colour?")]
BETTER, WORSE = assistant("It is blue."), assistant("It is a fish.")
EXPLICIT = {"prompt": PROMPT, "chosen": [BETTER], "rejected": [WORSE]}
WHOLE = {"chosen": [*PROMPT, BETTER], "rejected": [*PROMPT, WORSE]}
TEXTS = {"chosen": "It is blue.", "rejected": "It is a fish."}
TRANSCRIPT = "\n\nHuman: Hi.\n\nAssistant: Hello.\n\nHuman: Which colour?\n\nAssistant:"
SPOKEN = [{"from": "human" if turn["role"] == "user" else "gpt", "value": turn["content"]} for turn in PROMPT[1:]]
FORMS = {
    "implicit prompt": WHOLE,
    "UltraFeedback": {**WHOLE, "prompt": "Which colour?", "messages": WHOLE["chosen"]},
    "a prompt that the members go on from": {name: turns[3:] for name, turns in WHOLE.items()} | {"prompt": PROMPT[:3]},
    "members that repeat the question": {name: turns[3:] for name, turns in WHOLE.items()} | {"prompt": PROMPT},
    "strings": {"prompt": PROMPT, **TEXTS},
    "ShareGPT": {"system": "Be brief.", "conversations": SPOKEN}
    | {name: {"from": "gpt", "value": text} for name, text in TEXTS.items()},
    "Alpaca": {"system": "Be brief.", "instruction": "Which colour?", "input": "", "history": [["Hi.", "Hello."]]}
    | TEXTS,
    "HH-RLHF": {"system": "Be brief."} | {name: f"{TRANSCRIPT} {text}" for name, text in TEXTS.items()},
    "a transcript as the prompt": {"system": "Be brief.", "prompt": TRANSCRIPT}
    | {name: f" {text}" for name, text in TEXTS.items()},
    "three transcripts": {"system": "Be brief.", "prompt": TRANSCRIPT}
    | {name: f"{TRANSCRIPT} {text}" for name, text in TEXTS.items()},
    "transcripts and their last question": {"system": "Be brief.", "prompt": "Which colour? "}
    | {name: f"{TRANSCRIPT} {text}" for name, text in TEXTS.items()},
    "transcripts from Windows, and a blank prompt": {"system": "Be brief.", "prompt": ""}
    | {name: f"{TRANSCRIPT} {text}".replace("\n", "\r\n") for name, text in TEXTS.items()},
    "OpenAI": {"input": {"messages": PROMPT}, "preferred_output": [BETTER], "non_preferred_output": [WORSE]},
    "OpenAI in cells": {"input": json.dumps({"messages": PROMPT}), "preferred_output": json.dumps([BETTER])}
    | {"non_preferred_output": json.dumps([WORSE])},
    "ms-swift": {"messages": WHOLE["chosen"], "rejected_response": "It is a fish."},
    "LLaMA-Factory's whole chats": {f"{name}_messages": turns for name, turns in WHOLE.items()},
    "objects of messages": {name: {"messages": turns} for name, turns in WHOLE.items()},
    "cells of JSON": {name.title(): json.dumps(value) for name, value in EXPLICIT.items()},
    "cells as numpy prints them": {"prompt": "Which colour?"}
    | {name: str(np.array([dict(sorted(turn.items())) for turn in turns])) for name, turns in WHOLE.items()},
}


def numbered(count):
    return [{"prompt": f"Question {n}?", "chosen": f"Yes, {n}.", "rejected": "No."} for n in range(count)]


def prompt_of(member):
    return member["input_ids"][: [label != -100 for label in member["labels"]].index(True)]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pair(model, form):
    assert model.examples(FORMS[form], pairs=True) == model.examples(EXPLICIT, pairs=True)
    outcome = model.outcome(FORMS[form], pairs=True)
    assert not outcome.notes
    assert [name for name, used in outcome.columns.items() if not used] == ["prompt"] * (form == "UltraFeedback")


@pytest.mark.parametrize("model", ["tiny", "Qwen3.8-27B", "SmolLM2"], indirect=True)
def test_each_member_has_the_ids_of_its_whole_chat_and_loss_on_its_answer_alone(model):
    """The answers begin with the same words, and the prompt holds an answer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.folder)
    expected = [tokenizer.apply_chat_template(turns, enable_thinking=False)["input_ids"] for turns in WHOLE.values()]
    assert [member["input_ids"] for member in model.examples(WHOLE, pairs=True)] == expected
    assert model.targets(WHOLE, pairs=True) == [text + END for text in TEXTS.values()]


@pytest.mark.parametrize("model", THINKING_MODELS, indirect=True)
def test_a_member_that_thinks_and_one_that_does_not_have_one_prompt(model):
    row = {**EXPLICIT, "rejected": "<think>\nIt swims.\n</think>\n\nIt is a fish."}
    chosen, rejected = model.examples(row, pairs=True)
    assert prompt_of(chosen) == prompt_of(rejected)
    plain, reasoned = model.targets(row, pairs=True)
    assert plain.endswith("</think>\n\nIt is blue." + END) and "It swims." in reasoned
    assert [settings["enable_thinking"] for settings in model.outcome(row, pairs=True).settings] == [True, True]


def test_members_of_several_turns_get_loss_on_each_answer_from_where_they_part(model):
    calls = assistant("", tool_calls=[call(city="Oslo")])
    row = {"prompt": PROMPT, "chosen": [calls, tool("Blue."), BETTER], "rejected": [WORSE]}
    assert ["Oslo" in text for text in model.targets(row, pairs=True)] == [True, False, False]
    row["rejected"] = [calls, tool("Blue."), WORSE]
    assert model.targets(row, pairs=True) == [text + END for text in TEXTS.values()]
    row["rejected"] = [calls, tool("Wet."), WORSE]
    assert ["Oslo" in text for text in model.targets(row, pairs=True)] == [True, False, True, False]


@pytest.mark.parametrize(
    ("chosen", "note"),
    [(PROMPT, Note.MEMBER_WITHOUT_TARGET), (PROMPT[:-1], Note.PROMPTS_DIFFER)],
    ids=["after", "before"],
)
def test_an_answer_of_the_prompt_never_stands_in_for_a_member_that_ends_at_the_question(model, chosen, note):
    outcome = model.outcome({**WHOLE, "chosen": chosen}, pairs=True)
    assert (outcome.examples, outcome.notes) == ([], {note})


@pytest.mark.parametrize("model", ["Qwen3.6-27B"], indirect=True)
def test_no_member_teaches_an_answer_whose_think_block_the_template_has_dropped(model):
    row = {**EXPLICIT, "chosen": [BETTER, user("Sure?"), assistant("Yes.")]}
    outcome = model.outcome(row, pairs=True)
    assert (outcome.examples, outcome.notes) == ([], {Note.MEMBER_REWRITTEN})
    assert model.targets(row, pairs=True, earlier_reasoning="keep") == [
        text + END for text in ("It is blue.", "Yes.", "It is a fish.")
    ]
    assert len(model.examples(row, pairs=True, earlier_answers="together")) == 2
    assert model.targets(EXPLICIT, pairs=True) == [text + END for text in TEXTS.values()]


def test_a_prompt_that_the_whole_chats_do_not_hold_is_counted(model):
    row = {**WHOLE, "prompt": "Which shape?"}
    assert model.examples(row, pairs=True) == model.examples(WHOLE, pairs=True)
    assert model.outcome(row, pairs=True).notes == {Note.PROMPT_LEFT_OUT}


def test_a_cell_of_turns_is_read_exactly_or_refused_and_never_taught_as_text(model):
    answer = """It's {a} {b}, "{c} {d}"."""
    cell = str(np.array([{"content": "Hi.", "role": "user"}, {"content": answer, "role": "assistant"}]))
    assert model.targets({"prompt": "Hi.", "chosen": cell, "rejected": "No."}, pairs=True)[0] == answer + END
    cut_short = model.outcome({"prompt": "Hi.", "chosen": cell[:-30], "rejected": "No."}, pairs=True)
    assert cut_short.problem.reason == "invalid JSON"


def test_a_member_that_is_an_object_keeps_its_tools_and_its_system_prompt(model):
    beside = {"system": "Be brief.", "tools": TOOLS}
    row = {name: {"messages": turns[1:], **beside, "score": 1} for name, turns in WHOLE.items()}
    assert model.examples(row, pairs=True) == model.examples({**WHOLE, "tools": TOOLS}, pairs=True)
    assert model.outcome(row, pairs=True).unused_keys == {"score"}
    for change in ({"tools": []}, {"enable_thinking": True}):
        assert model.outcome(row | {"rejected": row["rejected"] | change}, pairs=True).notes == {Note.PROMPTS_DIFFER}


def test_an_answer_in_json_stays_whole_though_it_has_a_key_called_messages(model):
    answers = {"chosen": '{"messages": ["Hi."], "unread": 1}', "rejected": '{"messages": 1} is all.'}
    assert model.targets({"prompt": "My inbox?", **answers}, pairs=True) == [text + END for text in answers.values()]


@pytest.mark.parametrize("prompt", [f"{TRANSCRIPT} It is", TRANSCRIPT.replace("\n\n", "\n")], ids=["cut", "dense"])
def test_a_transcript_that_is_not_read_as_one_is_counted(model, prompt):
    assert model.outcome({"prompt": prompt, **TEXTS}, pairs=True).notes == {Note.UNREAD_TRANSCRIPT}


def test_whole_chats_need_nothing_of_a_conversation_that_holds_no_turns(model):
    row = {**WHOLE, "conversation": [{"input": "Hi.", "output": "Hello."}]}
    assert model.examples(row, pairs=True) == model.examples(WHOLE, pairs=True)
    assert not model.outcome(row, pairs=True).columns["conversation"]


@pytest.mark.parametrize(
    ("row", "notes"),
    [
        ({"prompt": " ", **TEXTS}, {Note.EMPTY_QUESTION}),
        ({"prompt": [user("Which colour?"), assistant("Well,")], **TEXTS}, {Note.PROMPT_ENDS_IN_ANSWER}),
        ({name: {"input_ids": [1, 2, last]} for last, name in enumerate(TEXTS)}, {Note.PROMPT_TAUGHT}),
        ({name: {"input_ids": [1, 2, last], "prompt_length": 2} for last, name in enumerate(TEXTS)}, set()),
    ],
    ids=["blank", "a begun answer", "ids", "masked ids"],
)
def test_a_pair_with_an_odd_prompt_is_kept_and_counted(model, row, notes):
    outcome = model.outcome(row, pairs=True)
    assert (len(outcome.examples), outcome.notes) == (2, notes)


def test_a_dialogue_that_was_asked_for_stays_an_answer_and_an_empty_answer_is_one(model):
    dialogues = {"chosen": "Human: Hi.\n\nAssistant: Hello.", "rejected": "Human: Hi.\n\nAssistant: No."}
    row = {"prompt": "Write a dialogue.", **dialogues}
    assert model.targets(row, pairs=True) == [text + END for text in dialogues.values()]
    with_empty = {**EXPLICIT, "rejected": ""}  # the newlines before it become one token, and before the other two
    assert [text.strip() for text in model.targets(with_empty, pairs=True)] == ["It is blue." + END, END]
    assert len({tuple(prompt_of(member)) for member in model.examples(with_empty, pairs=True)}) == 1


def test_a_table_with_other_names_gives_the_same_pairs(tokenize, write):
    expected = tokenize("--pairs", write([{"system": "Be brief.", "question": "Which colour?", **TEXTS}])).train
    table = write("Ratings\n\nSystem;Ask;Good;Bad\nBe brief.;Which colour?;It is blue.;It is a fish.\n", "pairs.csv")
    columns = ["--column", "prompt=ask", "--column", "chosen=good", "--column", "rejected=bad"]
    assert tokenize("--pairs", table, *columns).train == expected
    swapped = tokenize("--pairs", write([EXPLICIT]), "--column", "chosen=rejected", "--column", "rejected=chosen").train
    assert swapped[0]["chosen"] == tokenize("--pairs", write([EXPLICIT])).train[0]["rejected"]


def test_pairs_that_cannot_teach_are_left_out_whole_and_counted(model, tokenize, write):
    length = sum(len(member["input_ids"]) for member in model.examples(EXPLICIT, pairs=True))
    faulty = {
        Note.PAIR_TOO_LONG: {**EXPLICIT, "rejected": "It is a fish.." * 2},
        Note.EQUAL_MEMBERS: {"prompt": "Why?", "chosen": "So.", "rejected": [assistant("So.")]},
        Note.PROMPTS_DIFFER: {"chosen": [user("A?"), BETTER], "rejected": [user("B?"), WORSE]},
        Note.MEMBER_WITHOUT_TARGET: {"prompt": "Why?", "chosen": "So.", "rejected": [assistant("No.", weight=0)]},
    }
    result = tokenize("--pairs", write([EXPLICIT, *faulty.values()]), "--max-tokens", length)
    assert len(result.train) == 1 and f"train: 1 pair, {length} tokens" in result.stdout
    assert all(f"1 row {note.value}" in result.stdout for note in faulty)


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"messages": WHOLE["chosen"]}, [], "expects the columns chosen and rejected; found 'messages'"),
        ({"prompt": "Why?", "chosen": "So.", "rejected": None}, [], "not a pair"),
        (WHOLE["chosen"], [], "found a chat or a text"),
        (TEXTS, [], "no column holds the question, and `chosen` is not a whole chat"),
        ({**WHOLE, "rejected": "No."}, [], "`rejected` is not a whole chat"),
        ({**EXPLICIT, "rejected": []}, [], "`rejected` is a list that holds no turns"),
        ({**FORMS["cells of JSON"], "Rejected": "[]"}, [], "a list that holds no turns, '[]'"),
        ({"messages": WHOLE["chosen"], "rejected_response": ["No.", "Never."]}, [], "a list that holds no turns"),
        (EXPLICIT, ["--rendered-text"], "always rendered by the template"),
        ({"chosen": {"input_ids": [1, 2]}, "rejected": {"ids": [1, 3]}}, [], "`rejected` has none"),
        ({"chosen": {"input_ids": [1, 2]}, "rejected": {"input_ids": [1, 10**6]}}, [], "token id out of range"),
        (EXPLICIT, ["--overflow", "cut"], "left out whole"),
        (EXPLICIT, ["--loss", "all"], "only what follows the prompt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_pair_is_refused(tokenize, write, row, flags, message):
    assert message in tokenize("--pairs", write([row]), *flags, status=2).stderr


def test_a_dump_is_valid_input_and_show_marks_both_members(tokenize, write, tmp_path):
    dump = tmp_path / "dump.jsonl"
    first = tokenize("--pairs", write(numbered(3)), "--dump", dump, "--show", 1)
    assert list(map(json.loads, dump.read_text().splitlines())) == first.train
    assert [first.stdout.count(text) for text in (":1, chosen:", ":1, rejected:", f"[[No.{END}]]")] == [1, 1, 1]
    assert read_shard(tmp_path / "out/train_0000.bin")[0].has_pairs
    assert tokenize("--pairs", dump).train == first.train
    assert "need --pairs" in tokenize(dump, status=2).stderr


def test_holding_out_and_weights_keep_each_pair_whole(tokenize, write):
    """Every pair has the same rejected answer, and stands twice."""
    path = write([{**row, "prompt": "Well?"} for row in numbered(20)] * 2)
    pairs = tokenize("--pairs", path).train
    split = tokenize("--pairs", path, "--val-share", 0.25, "--weight", f"{path}=2")
    assert (len(split.train), len(split.val)) == (60, 10)
    assert all((pair in split.train) != (pair in split.val) for pair in pairs)


@pytest.mark.parametrize("model", ["Qwen3.8-27B"], indirect=True)
def test_published_pairs(tokenize):
    result = tokenize("--pairs", public_data() / "chats/dpo_en_demo.json")
    assert len(result.train) == 40
    assert all(prompt_of(pair["chosen"]) == prompt_of(pair["rejected"]) for pair in result.train)
