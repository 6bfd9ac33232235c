"""Reads tool calls from the text in which other models write them."""

import ast
import json
import re
import warnings
from collections.abc import Callable
from typing import Any

from chatdata.errors import BadRow
from chatdata.tools import Call, make_call, parse_calls
from chatdata.values import as_text, unpacked

Schemas = dict[str, Any]  # each declared tool's `parameters`, by its name

NAME = r"(?P<name>[\w.-]{1,200}?)"
BODY = r"(?P<body>.*?)"
# One call: a name, and a body that is a JSON object or one of ARGUMENTS for each argument.
NAMED_CALLS = [
    re.compile(rf"\s*{pattern}\s*", re.S)
    for pattern in (
        rf"<function={NAME}>{BODY}</function>",  # Qwen3.5, Llama 3.1
        rf'<invoke name="{NAME}">{BODY}</invoke>',  # MiniMax
        rf"{NAME}\s*(?P<body><arg_key>.*)",  # GLM
        rf"{NAME}\[ARGS\](?P<body>.*)",  # Mistral
        rf"""\{{"name": "{NAME}", "arguments": '(?P<body>.*)'\}}""",  # Glaive
        rf"Action: {NAME}\s+Action Input:(?P<body>.*)",  # ReAct
        # Kimi, then DeepSeek
        rf"<\|tool_call_begin\|>(functions\.)?{NAME}(:\d+)?<\|tool_call_argument_begin\|>{BODY}<\|tool_call_end\|>",
        rf"<.tool▁call▁begin.>(function<.tool▁sep.>)?{NAME}(<.tool▁sep.>|\n```json){BODY}(```)?<.tool▁call▁end.>",
    )
]
ARGUMENTS = [
    re.compile(rf"\s*{pattern}\s*", re.S)
    for pattern in (
        rf"<parameter={NAME}>\n?{BODY}\n?</parameter>",
        rf'<parameter name="{NAME}">{BODY}</parameter>',
        rf"<arg_key>{NAME}</arg_key>\s*<arg_value>{BODY}</arg_value>",
    )
]


def covering(patterns: list[re.Pattern[str]], text: str) -> list[tuple[str, str]]:
    """The names and bodies, if matches of one pattern make up the whole text; else none."""
    for pattern in patterns:
        found, position = [], 0
        while match := pattern.match(text, position):
            found.append((match["name"], match["body"]))
            position = match.end()
        if position == len(text):
            return found
    return []


def typed(text: str, schema: Any, name: str) -> Any:
    """An argument between tags has lost its type. The tool's schema says whether it was a string."""
    try:
        kind = schema["properties"][name]["type"]
    except (KeyError, TypeError):
        kind = None
    if kind == "string" or (isinstance(kind, list) and "string" in kind):
        return text
    try:
        value = unpacked(text, name)
        return value if not isinstance(value, str) and (kind or as_text(value) == text) else text
    except BadRow:
        return text


def named_calls(text: str, schemas: Schemas) -> list[Call]:
    calls = []
    for name, body in covering(NAMED_CALLS, text):
        if arguments := covering(ARGUMENTS, body):
            calls.append(make_call(name, {key: typed(value, schemas.get(name), key) for key, value in arguments}))
        else:
            calls += parse_calls({"name": name, "arguments": body}, "a tool call")
    return calls


def json_calls(text: str, schemas: Schemas) -> list[Call]:
    """An object or a list, perhaps as Python prints them."""
    return parse_calls(text, "a tool call") if text.startswith(("{", "[")) else []


def json_calls_in_a_row(text: str, schemas: Schemas) -> list[Call]:
    values, position, decoder, gap = [], 0, json.JSONDecoder(), re.compile(r"[\s;,]*")
    while position < len(text):
        value, end = decoder.raw_decode(text, position)
        values.append(value)
        position = match.end() if (match := gap.match(text, end)) else end
    return parse_calls(values, "a tool call")


def python_calls(text: str, schemas: Schemas) -> list[Call]:
    """`[weather(city="Oslo"), clock()]`, as Llama 3.2 writes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(text, mode="eval").body
    calls = []
    for node in tree.elts if isinstance(tree, ast.List) else [tree]:
        if not isinstance(node, ast.Call) or node.args or not all(word.arg for word in node.keywords):
            return []
        arguments = {str(word.arg): ast.literal_eval(word.value) for word in node.keywords}
        calls.append(make_call(ast.unparse(node.func), arguments))
    return calls


READERS: list[Callable[[str, Schemas], list[Call]]] = [named_calls, json_calls, json_calls_in_a_row, python_calls]


def read_calls(text: str, schemas: Schemas) -> list[Call]:
    """The calls that make up the text; none if it is anything else."""
    for reader in READERS:
        try:
            if calls := reader(text.strip(), schemas):
                return calls
        except (BadRow, ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            continue
    return []
