"""The ids, against transformers' rendering."""

import functools
import json

import pytest
from chat_helpers import (
    ALL_MODELS,
    END,
    QWEN_RELEASES,
    THINKING_MODELS,
    TOGETHER,
    TOOLS,
    assistant,
    call,
    chat,
    pair,
    public_data,
    system,
    tool,
    user,
)
from chatdata.notes import Note

PLAIN = [system("Be brief."), user(" Größe?\n"), assistant("\n Big. "), user("e\u0301 नमस्ते 👩‍🔬"), assistant("42")]
REASONED = [
    user("One?"),
    assistant("Yes.", reasoning_content="First."),
    user("Two?"),
    assistant("No.", reasoning_content="Next."),
]
CALLING = [
    user("Oslo?"),
    assistant("", tool_calls=[call(city="Oslo", days=[1, 2], metric=True)], reasoning_content="Look it up."),
    tool('{"degrees": -3}'),
    assistant("Cold."),
]


@pytest.fixture(scope="module")
def expected_ids(models):
    from transformers import PreTrainedTokenizerFast

    renderer = PreTrainedTokenizerFast(tokenizer_file=str(models("tiny").folder / "tokenizer.json"))

    @functools.cache
    def encode(name, text):
        return models(name).tokenizer.encode(text, add_special_tokens=False).ids

    def expected_ids(model, messages, tools=None, **variables):
        variables.setdefault("enable_thinking", any(message.get("reasoning_content") for message in messages))
        template = model.checkpoint.template
        text = renderer.apply_chat_template(messages, tools, chat_template=template, tokenize=False, **variables)
        return encode(QWEN_RELEASES[0] if model.folder.name in QWEN_RELEASES else model.folder.name, text)

    return expected_ids


def test_the_rebuilt_qwen_tokenizer_has_the_published_ids(models):
    public_data()
    tokenizer = models("Qwen3.8-27B").tokenizer
    ids = tokenizer.encode("<|endoftext|><|im_start|><|im_end|><think></think>").ids
    assert ids == [248044, 248045, 248046, 248068, 248069]
    assert tokenizer.get_vocab_size() == 248077


@pytest.mark.parametrize("model", ALL_MODELS, indirect=True)
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["no tools", "tools"])
def test_ids_equal_transformers_under_each_release_own_template(model, tools, expected_ids):
    for messages in (PLAIN, REASONED, CALLING, PLAIN[:-1]):
        ids = model.encode(chat(*messages, tools=tools), **TOGETHER)["input_ids"]
        assert ids == expected_ids(model, messages, tools)


@pytest.mark.parametrize("model", ["tiny", "Qwen3.8-27B"], indirect=True)
def test_options_reach_the_template(model, expected_ids):
    for messages, options, variables in [
        (REASONED, {"effort": "low"}, {"reasoning_effort": "low"}),
        (REASONED, {"earlier_reasoning": "drop"}, {"preserve_thinking": False}),
        (PLAIN, {"thinking": "on", "effort": "low"}, {"enable_thinking": True, "reasoning_effort": "low"}),
    ]:
        ids = model.encode(chat(*messages), **options)["input_ids"]
        assert ids == expected_ids(model, messages, **variables) != expected_ids(model, messages)


@pytest.mark.parametrize("model", ["strict", "Qwen3.6-27B"], indirect=True)
def test_earlier_reasoning_is_counted_when_lost_and_can_be_kept(model):
    assert model.outcome(chat(*REASONED), **TOGETHER).notes == {Note.REASONING_LOST}
    assert model.targets(chat(*REASONED), **TOGETHER)[0] == "Yes." + END
    for options, examples in (({}, 2), ({"earlier_reasoning": "keep"}, 1)):
        assert model.targets(chat(*REASONED), **options)[0] == "First.\n</think>\n\nYes." + END
        assert len(model.examples(chat(*REASONED), **options)) == examples


@pytest.mark.parametrize("model", THINKING_MODELS, indirect=True)
def test_thinking_off_removes_reasoning_and_says_so(model):
    bare = chat(user("One?"), assistant("Yes."), user("Two?"), assistant("No."))
    assert model.encode(chat(*REASONED), thinking="off") == model.encode(bare)
    assert model.outcome(chat(*REASONED), thinking="off").notes - {Note.ANSWERS_APART} == {Note.REASONING_OFF}


def as_openai(row):
    """The published files' rows as messages and tools, written apart from the product's own reading of them."""
    if "instruction" in row:
        assert not row["input"]
        return pair(row["instruction"], row["output"])["messages"], None
    messages = []
    roles = {"system": system, "human": user, "gpt": assistant, "observation": tool}
    for turn in [*row.get("conversations", []), *([row["chosen"]] if "chosen" in row else [])]:
        if turn["from"] == "function_call":
            messages.append(assistant("", tool_calls=[{"type": "function", "function": json.loads(turn["value"])}]))
        else:
            messages.append(roles[turn["from"]](turn["value"]))
    for turn in row.get("messages", []):
        if isinstance(turn["content"], list):
            text, reasoning, calls = (
                [part["value"] for part in turn["content"] if part["type"] == kind]
                for kind in ("text", "reasoning", "tool_call")
            )
            calls = [{"type": "function", "function": json.loads(value)} for value in calls]
            turn = {**turn, "content": "".join(text), "reasoning_content": "".join(reasoning), "tool_calls": calls}
        messages.append(turn)
    tools = json.loads(row.get("tools", "[]"))
    return messages, [one if "function" in one else {"type": "function", "function": one} for one in tools] or None


@pytest.mark.parametrize("model", [*QWEN_RELEASES, "SmolLM2"], indirect=True)
def test_published_chats_tokenize_as_transformers_renders_them(model, tokenize, expected_ids):
    folder = public_data() / "chats"
    expected = []
    for path in sorted(folder.iterdir()):
        text = path.read_text("utf-8")
        for row in json.loads(text) if path.suffix == ".json" else map(json.loads, text.splitlines()):
            if row.get("label") is False:
                continue
            messages, tools = as_openai(row)
            # SmolLM2's template has no tool calls, so a chat whose answers are all calls has nothing to learn from.
            if model.folder.name != "SmolLM2" or any(m["role"] == "assistant" and m["content"] for m in messages):
                expected.append(expected_ids(model, messages, tools))
    assert len(expected) == (1135 if model.folder.name == "SmolLM2" else 1146)
    result = tokenize(folder, "--workers=2", "--earlier-answers=together")
    assert [row["input_ids"] for row in result.train] == [ids for ids in expected if len(ids) <= 8192]


OTHER_STYLES = {
    "headers in plain text": (
        "{% for m in messages %}### {{ m.role }}: {{ m.content }}{{ eos_token }}\n\n{% endfor %}"
        "{% if add_generation_prompt %}### assistant: {% endif %}"
    ),
    "no generation prompt": (
        "{% for m in messages %}{% if m.role == 'user' %}[Q]{{ m.content }}[/Q]{% else %}{{ m.content | trim }}"
        "{{ eos_token }}{% endif %}{% endfor %}"
    ),
    "built in a macro": (
        "{% macro all() %}{% for m in messages %}<|im_start|>{{ m.role | upper }}|{{ m.content }}<|im_end|>"
        "{% endfor %}{% endmacro %}{{ all() | trim }}{{ '<|im_start|>ASSISTANT|' if add_generation_prompt else '' }}"
    ),
    "generation blocks": (
        "{% for m in messages %}{{ m.role }}={% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
        "{% endfor %}{% if add_generation_prompt %}assistant={% endif %}"
    ),
}


@pytest.mark.parametrize("style", OTHER_STYLES)
def test_the_mask_needs_no_known_template(style, tokenize, write):
    imitation = "7 ### assistant: [/Q] assistant= 8"
    row = chat(user(imitation), assistant("1"), user("1"), assistant(imitation))
    shown = tokenize(write([row]), "--template", write(OTHER_STYLES[style], "t.jinja"), "--show=1").stdout
    assert [piece.partition("]]")[0] for piece in shown.split("[[")[2:]] == ["1" + END, imitation + END]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("\n{% for m in %}", "t.jinja: line 2 of the chat template"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "expected a special token after an answer"),
        ("Hello", "write the content of each turn"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        (
            "{% for m in messages %}{{ m.content[:8] }}<|im_end|>{% endfor %}",
            "chats.jsonl:1: answers cannot be located",
        ),
    ],
)
def test_an_unusable_template_is_refused(template, message, tokenize, write):
    rows = write([pair("Hi", "A longer answer")])
    assert message in tokenize(rows, "--template", write(template, "t.jinja"), status=2).stderr


def test_a_template_that_knows_no_tools_or_reasoning(tokenize, write):
    template = write(OTHER_STYLES["headers in plain text"], "t.jinja")
    rows = write([chat(*CALLING, tools=TOOLS), pair("Hi", "<think>Hm.</think>Yes")])
    shown = tokenize(rows, "--template", template, "--show=2").stdout
    assert f"### assistant: {END}" in shown, "an answer of which nothing is left must not teach silence"
    assert f"[[<think>Hm.</think>Yes{END}]]" in shown
    assert f"1 row {Note.TOOLS_LOST.value}" in shown
    assert f"1 row {Note.REASONING_LOST.value}" in shown
    for flag in ("--effort=low", "--thinking=on", "--earlier-reasoning=keep"):
        assert "never reads" in tokenize(rows, "--template", template, flag, status=2).stderr
