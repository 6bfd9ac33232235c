"""Tool use from any source comes out in the template's own syntax."""

import json

import pytest
from chat_helpers import CASES, END, TOOLS, WEATHER, assistant, call, chat, pair, system, tool, user
from chatdata.notes import Note

ARGUMENTS = '{"city": "12", "days": 2}'  # the city is a string by the tool's schema
AS_JSON = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
CALL = call(city="12", days=2)
SYNTAXES = {
    "Hermes": f"<tool_call>\n{AS_JSON}\n</tool_call>",
    "Hermes, as Python prints": f"<tool_call>\n{json.loads(AS_JSON)}\n</tool_call>",
    "Qwen3.5": "<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    "Glaive": f"""<functioncall> {{"name": "weather", "arguments": '{ARGUMENTS}'}} <|endoftext|>""",
    "Llama 3.1": f'<|python_tag|>{{"name": "weather", "parameters": {ARGUMENTS}}}',
    "Llama 3.1, in tags": f"<function=weather>{ARGUMENTS}</function>",
    "Llama 3.2": '[weather(city="12", days=2)]',
    "Mistral": f"[TOOL_CALLS] [{AS_JSON}]",
    "Mistral, later": f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}",
    "GLM": "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>12</arg_value>\n<arg_key>days</arg_key>\n"
    "<arg_value>2</arg_value>\n</tool_call>",
    "MiniMax": '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">12</parameter>\n'
    '<parameter name="days">2</parameter>\n</invoke>\n</minimax:tool_call>',
    "Kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>"
    f"{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
    "DeepSeek": f"<|tool▁calls▁begin|><|tool▁call▁begin|>function<|tool▁sep|>weather\n```json\n{ARGUMENTS}\n```"
    "<|tool▁call▁end|><|tool▁calls▁end|>".replace("|", "\uff5c"),
    "Nemotron": f"<TOOLCALL>[{AS_JSON}]</TOOLCALL>",
    "ReAct": f"Action: weather\nAction Input: {ARGUMENTS}",
    "bare JSON": AS_JSON,
    "fenced JSON": f"```json\n{AS_JSON}\n```",
}


def trace(*middle, **fields):
    return chat(user("Q"), *middle, assistant("A"), **{"tools": TOOLS, **fields})


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_a_call_written_in_another_syntax(model, syntax):
    row = trace(assistant(f"<think>Hm.</think>\n{SYNTAXES[syntax]}"), tool("R"))
    assert model.encode(row) == model.encode(
        trace(assistant("", reasoning_content="Hm.", tool_calls=[CALL]), tool("R"))
    )
    assert Note.WRITTEN_CALLS in model.outcome(row).notes


def test_written_calls_can_be_kept_and_broken_ones_are_counted(model):
    row = trace(assistant(SYNTAXES["Hermes"]), tool("R"))
    assert model.targets(row, keep_written_calls=True)[0] == SYNTAXES["Hermes"] + END
    assert model.outcome(trace(assistant("<tool_call>{oops</tool_call>"), tool("R"))).notes == {Note.UNREADABLE_CALL}
    assert model.outcome(trace(assistant("CALL weather"), tool("R"))).notes == {Note.UNMATCHED_RESULT}


def test_a_call_in_code_or_in_reasoning_stays_text(model):
    for text in (f"Like this:\n```\n{SYNTAXES['Hermes']}\n```", f"Write `<tool_call>{AS_JSON}</tool_call>`."):
        assert model.targets(chat(user("How?"), assistant(text), tools=TOOLS)) == [text + END]


def test_another_templates_words_on_tools_leave_the_system_prompt(model):
    section = (
        "# Tools\n\nYou may call one or more functions.\n<tools>\n" + json.dumps(WEATHER) + "\n</tools>\n"
        'Answer with:\n<tool_call>\n{"name": ...}\n</tool_call>'
    )
    row = chat(system(f"Be brief.\n\n{section}"), user("Q"), assistant(SYNTAXES["Hermes"]))
    expected = chat(system("Be brief."), user("Q"), assistant("", tool_calls=[CALL]), tools=TOOLS)
    assert model.encode(row) == model.encode(expected)


def test_results_take_the_order_of_their_calls(model):
    asking = assistant("", tool_calls=[call("weather"), call("clock")])
    expected = model.encode(trace(asking, tool("cold"), tool("noon")))
    assert model.encode(trace(asking, tool("noon", name="clock"), tool("cold", name="weather"))) == expected
    uses = [{"type": "tool_use", "id": name[0], "name": name, "input": {}} for name in ("weather", "clock")]
    results = [{"type": "tool_result", "tool_use_id": i, "content": text} for i, text in [("c", "noon"), ("w", "cold")]]
    assert model.encode(trace(assistant(uses), user(results))) == expected
    assert model.outcome(trace(assistant(uses), user(results[:1]))).notes == {Note.UNMATCHED_RESULT}


NO_END_AFTER_CALLS = (
    "{% for m in messages %}{{ '' if m.role == 'tool' else '<|im_start|>' ~ m.role }}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}{{ '' if m.tool_calls else '<|im_end|>' }}"
    "{% endfor %}{{ '<|im_start|>assistant' if add_generation_prompt else '' }}"
)


def test_no_template_puts_loss_on_a_result(model, tokenize, write):
    rows = write(
        [
            trace(assistant("", tool_calls=[CALL]), tool("RESULT")),
            trace(assistant(SYNTAXES["Hermes"]), user("<tool_response>RESULT</tool_response>")),
            chat(user("Q"), assistant(f"{SYNTAXES['Hermes']}\n<tool_response>RESULT</tool_response>\nA")),
        ]
    )
    for template in (model.folder / "chat_template.jinja", CASES / "templates/no_header_after_result.jinja"):
        for flags in ([], ["--keep-written-calls"]):
            for row in tokenize(rows, "--template", template, *flags).train:
                taught = model.decode([label for label in row["labels"] if label != -100])
                assert "RESULT" in model.decode(row["input_ids"])
                assert "RESULT" not in taught
                assert "weather" in taught
    error = tokenize(rows, "--template", write(NO_END_AFTER_CALLS, "t.jinja"), status=2).stderr
    assert "chats.jsonl:1: answers cannot be located: the template does not end turn 2" in error


def test_an_answer_that_is_structured_is_taught_whole_as_json(model):
    for answer in ({"type": "bird", "text": "é"}, [{"name": "gull"}, {"name": "tern"}], {"role": "cook", "age": 3}):
        assert model.targets(pair("Q", answer)) == [json.dumps(answer, ensure_ascii=False) + END]
