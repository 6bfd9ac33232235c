"""What data says about the loss besides its turns: flags, masks, boundaries, verdicts and further columns."""

import pytest
from chat_helpers import END, TOOLS, assistant, call, chat, pair, system, tool, user
from chatdata.loss_flags import LEARN_KEYS, SKIP_KEYS
from chatdata.notes import Note


def test_every_spelling_of_a_turns_loss_flag(model):
    for key in [*LEARN_KEYS, *SKIP_KEYS, "Loss Weight"]:
        for yes, no in [(True, False), (1, 0), (1.0, 0.0), ("TRUE", "False"), ("1", "0")]:
            learn, skip = (no, yes) if key in SKIP_KEYS else (yes, no)
            row = chat(user("1?"), assistant("A", **{key: skip}), user("2?"), assistant("B", **{key: learn}))
            assert model.targets(row) == ["B" + END], row


def test_loss_flags_beside_the_turns(model):
    turns = [user("1?"), assistant("A"), user("2?"), assistant("B")]
    assert model.targets(chat(*turns, loss_mask=[0, 0, 0, 1])) == ["B" + END]
    assert model.targets(chat(turns[0], assistant("A", label=False), *turns[2:], weight=1)) == ["B" + END]
    for row in (chat(*turns, weight=0), {"text": "T", "train": "false"}):
        assert (model.outcome(row).examples, model.outcome(row).notes) == ([], {Note.BAD_ANSWER})


def test_flags_on_parts_of_an_answer(model):
    def text(words, **flag):
        return {"type": "text", "text": words, **flag}

    assert model.targets(pair("Q", [text("Wrong.", train=False), text(" Right.")])) == [" Right." + END]
    thought = {"type": "thinking", "thinking": "Hm", "loss": False}
    assert model.targets(pair("Q", [thought, text("A")])) == ["\n</think>\n\nA" + END]
    turns = [user("Q"), assistant("Wait."), assistant("", tool_calls=[call()], loss=False), tool("R"), assistant("A")]
    assert model.targets(chat(*turns, tools=TOOLS)) == ["Wait.", "A" + END]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (chat(user("Q"), assistant("A", loss_scale=2)), "weight is not 0 or 1"),
        (chat(user("Q"), assistant("A", loss=True, weight=0)), "loss flags differ"),
        (chat(user("Q"), assistant("A", mask=True)), "ambiguous loss flag"),
        (chat(user("Q"), assistant("A", train_detail=[{"begin_offset": 0, "end_offset": 9}])), "wrong type"),
        (chat(user("Q"), assistant("A"), loss_mask=[1]), "lengths differ"),
        ({"input_ids": [1, 2], "prompt_length": 3}, "lengths differ"),
        ({"text": "Q", "chosen": "A", "rejected": "B"}, "preference row without a chat"),
        ({"input_ids": [1, 2], "loss_mask": [0, 2]}, "weight is not 0 or 1"),
        ({"input_ids": [1, 2], "completion_mask": [1]}, "lengths differ"),
        ({"input_ids": [1, 2, 3], "seq_lengths": [2, 2]}, "lengths differ"),
        ({"chosen": "Human: Q Assistant: A", "rejected": "Human: Q Assistant: B"}, "preference row without a chat"),
        ({**pair("Q", "A"), "kto_tag": "maybe"}, "wrong type"),
    ],
)
def test_a_mark_that_cannot_be_obeyed_is_refused(model, row, reason):
    assert model.outcome(row).problem.reason == reason


def test_what_is_not_used_is_named(tokenize, write):
    rows = [chat(user("Q", train=True), assistant("A", rating=5), source="web"), {**pair("Q", "B"), "label": 0}]
    report = tokenize(write(rows)).stdout
    assert "columns not used: 'label', 'source'" in report
    assert "keys of turns not used: 'rating'" in report
    assert Note.FLAG_ON_PROMPT.value in report
    assert Note.ZERO_LABEL.value in report


@pytest.mark.parametrize(
    "boundaries",
    [
        {"seq_lengths": [3, 2]},
        {"cu_seqlens": [0, 3, 5]},
        {"position_ids": [0, 1, 2, 0, 1, 0]},
        {"segment_ids": [1, 1, 1, 2, 2, 0]},
        {"attention_mask": [1, 1, 1, 2, 2, 0]},
    ],
)
def test_packed_ids_are_taken_apart_with_their_masks(model, boundaries):
    row = {"input_ids": [5, 6, 7, 8, 9, 0], "attention_mask": [1] * 5 + [0], "loss_mask": [0, 0, 1, 1, 1, 0]}
    assert model.examples(row | boundaries) == [
        {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]},
        {"input_ids": [8, 9], "labels": [-100, 9]},
    ]


def test_a_token_gets_loss_only_if_every_mask_gives_it(model):
    row = {"input_ids": [5, 6, 7, 8], "labels": [5, 6, 7, -100], "completion_mask": [False, False, True, True]}
    assert model.encode(row)["labels"] == [-100, -100, 7, -100]
    for row in [
        {"prompt_ids": [5, 6], "completion_ids": [7]},
        {"input_ids": [5, 6, 7], "prompt_length": 2},
        {"input_ids": [5, 6, 7], "shift_labels": [-100, 7, -100]},
    ]:
        assert model.encode(row) == {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}


def test_context_and_system_columns_reach_the_chat(model):
    expected = model.encode(chat(system("S"), user("Q\nOne.\nTwo."), assistant("A")))
    for row in [
        {"question": "Q", "contexts": ["One.", "Two."], "answer": "A", "System Prompt": "S"},
        {"instruction": "Q", "input": "One.", "context": "Two.", "response": "A", "system_message": "S"},
        {"instruction": "Q", "context": "One.", "question": "Two.", "output": "A", "system": "S"},
        {"prompt": "Q\nOne.\nTwo.", "context": "Two.", "completion": "A", "system": "S"},
        {**pair("Q", "A"), "context": "One.\nTwo.", "system_prompt": "S"},
    ]:
        assert model.encode(row) == expected, row


def test_a_verdict_on_the_row_is_obeyed_in_a_table_too(model, tokenize, write):
    path = write("prompt,completion,label\nQ,good,TRUE\nQ,bad,FALSE\n", "a.csv")
    assert tokenize(path).train == [model.encode(pair("Q", "good"))]
    assert len(tokenize(path, "--ignore-column=label").train) == 2
    path = write("prompt,completion,label\nQ,good,1\nQ,bad,0\n", "a.csv")
    assert tokenize(path, "--column=kto_tag=label").train == [model.encode(pair("Q", "good"))]


def test_preference_rows_teach_the_chosen_answer_and_say_so(model):
    good, bad = assistant("good"), assistant("bad")
    for row in [
        {"prompt": "Q", "chosen": "good", "rejected": "bad"},
        {"prompt": [user("Q")], "chosen": [good], "rejected": [bad]},
        {"chosen": [user("Q"), good], "rejected": [user("Q"), bad]},
        {"prompt": "Q", "chosen": [user("Q"), good], "rejected": [user("Q"), bad], "messages": [user("Q"), bad]},
        {"input": {"messages": [user("Q")]}, "preferred_output": [good], "non_preferred_output": [bad]},
    ]:
        assert model.examples(row) == model.examples(pair("Q", "good")), row
        assert model.outcome(row).notes == {Note.PREFERENCE}


def test_chosen_without_rejected_displaces_no_answer(model):
    for row in ({"prompt": "Q", "completion": "A", "chosen": True}, {**pair("Q", "A"), "chosen": "b"}):
        assert model.encode(row) == model.encode(pair("Q", "A"))
        assert model.outcome(row).columns["chosen"] is False
    assert model.targets({"prompt": "Q", "completion": "A", "chosen": "", "rejected": ""}) == ["A" + END]


def test_a_rows_own_settings_reach_the_template(model):
    row = chat(user("Q"), assistant("A", reasoning_content="Hm."))
    assert model.encode(row | {"chat_template_kwargs": {"reasoning_effort": "low"}}) == model.encode(row, effort="low")
    assert model.encode(row | {"enable_thinking": "false"}) == model.encode(pair("Q", "A"))
    assert model.outcome(row | {"chat_template_kwargs": {"mood": "calm"}}).notes == {Note.SETTING_LOST}
