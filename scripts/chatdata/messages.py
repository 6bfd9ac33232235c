"""Brings turns, tool calls and tools, however they are spelled, into the shape that chat templates take."""

import ast
import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from chatdata.errors import BadRow, brief
from chatdata.rows import checked_size, parse_json

# `role` and `content` (a string); an answer may add `reasoning_content`, `tool_calls` and a `weight` of 0.
Message = dict[str, Any]

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "function_call"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "tool_response"], "tool"),
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
TEXT_PARTS = ("text", "input_text", "output_text")


def fold(name: str) -> str:
    return name.strip().lower().replace(" ", "_").replace("-", "_")


def wrong_type(what: str, expected: str, found: Any) -> BadRow:
    return BadRow("wrong type", f"{what}: expected {expected}, found {brief(found)}")


def fields_of(value: Any, what: str, canonical: Callable[[str], str] = fold) -> dict[str, Any]:
    """An object's fields under their canonical names. Null means absent."""
    if not isinstance(value, dict):
        raise wrong_type(what, "an object", value)
    fields = {}
    for key, item in value.items():
        if item is not None:
            name = canonical(str(key))
            if name in fields:
                raise BadRow("key given twice", f"{what}: two keys mean {name!r}, among {brief(list(value))}")
            fields[name] = item
    return fields


def first_of(fields: Mapping[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def unpacked(value: Any, what: str) -> Any:
    """A list or object that may be stored in a string: as JSON, or as pandas writes one into a CSV cell."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        return parse_json(value, what)
    except BadRow as problem:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                value = ast.literal_eval(value.strip())
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            raise problem from None
    checked_size(value)
    return value


def list_of(value: Any, what: str) -> list[Any]:
    value = unpacked(value, what)
    if isinstance(value, dict):
        return [value]
    if value is not None and not isinstance(value, list):
        raise wrong_type(what, "a list", value)
    return value or []


def text_of(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and value == value:  # a missing cell comes out of pandas as NaN
        return json.dumps(value)
    raise wrong_type(what, "text", value)


def function_of(value: Any, what: str) -> dict[str, Any]:
    """The function in a tool or a call, which may or may not be wrapped in `{"function": ...}`."""
    fields = fields_of(value, what)
    function = value if "function" not in fields else unpacked(fields["function"], what)
    name = fields_of(function, what).get("name")
    if not isinstance(name, str) or not name.strip():
        raise BadRow("function without a name", f"{what}: expected a `name`, found {brief(value)}")
    return dict(function)


def parse_tools(value: Any) -> list[Any]:
    """Tools in the wrapped form, in which servers hand them to the template."""
    tools = [unpacked(tool, "a tool") for tool in list_of(value, "tools")]
    return [{"type": "function", "function": function_of(tool, "a tool")} for tool in tools]


def parse_calls(value: Any, what: str) -> list[dict[str, Any]]:
    calls = []
    for item in list_of(value, what):
        item = unpacked(item, what)
        function = fields_of(function_of(item, what), what)
        arguments = unpacked(first_of(function, "arguments", "parameters", "args", "input"), f"{what}: arguments")
        if arguments is not None and not isinstance(arguments, dict):
            raise wrong_type(f"{what}: arguments", "an object", arguments)
        call = {"type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}
        if "id" in item:
            call["id"] = item["id"]
        calls.append(call)
    return calls


def parse_parts(parts: list[Any], what: str) -> tuple[str, str, list[dict[str, Any]]]:
    """Typed parts, as the turn's text, reasoning and tool calls."""
    text, reasoning, calls = "", "", []
    for part in parts:
        fields = {"text": part} if isinstance(part, str) else fields_of(part, f"{what}: a part")
        kind = fold(str(fields.get("type", "text" if "text" in fields else next(iter(fields), ""))))
        body = first_of(fields, "text", "value", "content", kind)
        if kind in TEXT_PARTS:
            text += text_of(body, f"{what}: a text part")
        elif kind in REASONING_KEYS:
            reasoning += text_of(body, f"{what}: a reasoning part")
        elif kind in ("tool_call", "tool_use"):
            calls += parse_calls(part if body is None else body, f"{what}: a tool call")
        else:
            raise BadRow("part that is not text", f"{what}: found a part of type {kind!r}; only text can be trained")
    return text, reasoning, calls


def is_parts(content: Any) -> bool:
    """A tool's result may be any JSON, so there a list counts as parts only if it is typed as parts."""
    kinds = (*TEXT_PARTS, "image", "image_url", "input_image", "audio", "video")
    return isinstance(content, list) and any(isinstance(part, dict) and part.get("type") in kinds for part in content)


def parse_message(value: Any, what: str) -> Message:
    fields = fields_of(value, what)
    spelled = first_of(fields, "role", "from")
    role = ROLES.get(fold(str(spelled)))
    if role is None:
        found = brief(spelled) if spelled is not None else f"no role among the keys {brief(list(value))}"
        raise BadRow("unknown role", f"{what}: expected system, user, assistant or tool, found {found}")

    content = first_of(fields, "content", "value", "text")
    reasoning, calls = "", []
    if role == "function_call":
        role, text, calls = "assistant", "", parse_calls(content, f"{what}: a tool call")
    elif role == "tool" and isinstance(content, dict | list) and not is_parts(content):
        text = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, dict | list):
        text, reasoning, calls = parse_parts(list_of(content, what), what)
    else:
        text = "" if content is None else text_of(content, f"{what}: content")
    reasoning = reasoning or text_of(first_of(fields, *REASONING_KEYS) or "", f"{what}: reasoning")
    calls += parse_calls(first_of(fields, "tool_calls", "function_call"), f"{what}: a tool call")

    if content is None and not calls and not reasoning:
        raise BadRow("turn without content", f"{what}: expected `content`, found {brief(value)}")
    if role != "assistant" and (calls or reasoning):
        raise BadRow("misplaced field", f"{what}: only an assistant's turn has tool calls or reasoning, not a {role}'s")
    weight = fields.get("weight", 1)
    if weight not in (0, 1, "0", "1"):
        raise BadRow("weight is not 0 or 1", f"{what}: found {brief(weight)}")

    message: Message = {"role": role, "content": text}
    message.update({key: fields[key] for key in ("name", "tool_call_id") if key in fields})
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    if weight in (0, "0"):
        message["weight"] = 0
    return message


def parse_messages(value: Any, what: str) -> list[Message]:
    return [parse_message(turn, f"turn {number}") for number, turn in enumerate(list_of(value, what), 1)]
