"""Brings turns, however they are spelled, into the shape that chat templates take."""

from typing import Any

from chatdata.conversation import Message, joined
from chatdata.errors import BadRow, brief
from chatdata.loss_flags import SPAN_KEYS, parse_spans, take_loss_flag
from chatdata.notes import Findings, Note
from chatdata.parts import is_parts, parse_parts, result_text
from chatdata.reasoning import OPEN, split_reasoning
from chatdata.tools import ID_KEYS, parse_calls
from chatdata.values import as_text, fields_of, fold, list_of, take, text_of, unpacked
from chatdata.written_calls import OPENING

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "function_call"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "tool_response"], "tool"),
    **dict.fromkeys(["tool_result", "ipython", "environment"], "tool"),
}
ROLE_KEYS = ("role", "from", "sender")
CONTENT_KEYS = ("content", "value", "parts", "text", "refusal")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
CALL_KEYS = ("tool_calls", "function_call", "function_calls")
ITEM_TYPES = ("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output", "reasoning")


def is_turn(value: Any) -> bool:
    """As opposed to a part, a row, or an answer that is an object."""
    if not isinstance(value, dict):
        return False
    fields = {fold(str(key)): item for key, item in value.items() if item is not None}
    if fields.get("type") in ITEM_TYPES and fields.keys() & {"call_id", "summary"}:
        return True
    has_role = fold(str(take(fields, *ROLE_KEYS))) in ROLES
    return has_role and (not fields or not fields.keys().isdisjoint([*CONTENT_KEYS, *CALL_KEYS, *REASONING_KEYS]))


def reply_in(value: Any) -> Any:
    """The turn, or the items, in a whole response of OpenAI's, Gemini's or Bedrock's. Anything else stays as it is."""
    match value:
        case (
            {"choices": [{"message": turn}, *_]}
            | {"candidates": [{"content": turn}, *_]}
            | {"output": {"message": turn}}
        ) if is_turn(turn):
            return turn
        case {"object": "response", "output": items}:
            return items
    return value


def item_as_turn(item: dict[str, Any], what: str) -> dict[str, Any]:
    """OpenAI's Responses keep calls, results and reasoning in items that have no role."""
    kind = item.pop("type")
    if kind == "reasoning":
        parts = list_of(take(item, "content") or take(item, "summary"), what)
        texts = [text_of(fields_of(part, what).get("text"), f"{what}: reasoning") for part in parts]
        return {**item, "role": "assistant", "content": "", "reasoning": "\n\n".join(texts)}
    if kind.endswith("_output"):
        return {"content": take(item, "output"), **item, "role": "tool"}
    arguments = {"input": take(item, "input")} if kind == "custom_tool_call" else take(item, "arguments")
    call = {"id": take(item, *ID_KEYS), "name": take(item, "name"), "arguments": arguments}
    return {**item, "role": "assistant", "tool_calls": [call]}


def parse_call_turn(content: Any, what: str) -> Message:
    """A turn whose content is calls as JSON, perhaps behind their reasoning or in tags."""
    message: Message = {"role": "assistant", "content": ""}
    if isinstance(content, str) and content.lstrip().startswith(OPEN) and (split := split_reasoning(content)):
        message["reasoning_content"], content = split
    if isinstance(content, str) and OPENING.match(content.lstrip()):
        return {**message, "content": content.lstrip()}
    return {**message, "tool_calls": parse_calls(content, f"{what}: a tool call")}


def parse_content(content: Any, role: str, what: str, findings: Findings) -> list[Message]:
    if role == "function_call":
        return [parse_call_turn(content, what)]
    if not isinstance(content, dict | list):
        text = "" if content is None else text_of(content, f"{what}: content")
    elif role == "tool":
        text = result_text(content, what, findings)
    elif is_parts(content, role):
        return parse_parts(list_of(content, what), role, what, findings)
    else:
        text = as_text(content)
    return [{"role": role, "content": text}]


def parse_turn(value: Any, what: str, findings: Findings) -> list[Message]:
    """One turn, or several if it holds tools' results. An item of encrypted reasoning gives none."""
    fields = fields_of(unpacked(value, what) if isinstance(value, str) and value.startswith("{") else value, what)
    if fields.get("type") in ITEM_TYPES and not fields.keys() & ROLE_KEYS:
        fields = item_as_turn(fields, what)
        if fields.get("reasoning") == "":
            findings.unused_keys |= fields.keys() & {"encrypted_content"}
            return []
    spelled = take(fields, *ROLE_KEYS, default="user" if "parts" in fields else None)
    role = ROLES.get(fold(str(spelled)))
    if role is None:
        found = brief(spelled) if spelled is not None else f"no role in {brief(value)}"
        raise BadRow("unknown role", f"{what}: expected system, user, assistant or tool, found {found}")

    content_role = "user" if role == "tool" and "parts" in fields else role  # Gemini's results are parts
    content = take(fields, *CONTENT_KEYS)
    reasoning = text_of(take(fields, *REASONING_KEYS) or "", f"{what}: reasoning")
    calls = parse_calls(take(fields, *CALL_KEYS), f"{what}: a tool call")
    if content is None and not calls and not reasoning:
        raise BadRow("turn without content", f"{what}: expected `content`, found {brief(value)}")
    turns = parse_content(None if content == [] and calls else content, content_role, what, findings)
    message = turns[-1]
    if reasoning:
        message.setdefault("reasoning_content", reasoning)
    if calls:
        message["tool_calls"] = message.get("tool_calls", []) + calls
    if message["role"] != "assistant" and (message.get("tool_calls") or message.get("reasoning_content")):
        raise BadRow("misplaced field", f"{what}: only an assistant's turn has tool calls or reasoning, not a {role}'s")
    if "name" in fields:
        message["name"] = fields.pop("name")
    if role == "tool" and (identifier := take(fields, *ID_KEYS)) is not None:
        message.setdefault("tool_call_id", identifier)

    flag, spans = take_loss_flag(fields, what), take(fields, *SPAN_KEYS)
    if message["role"] != "assistant":
        if flag or spans:
            findings.notes.add(Note.FLAG_ON_PROMPT)
    elif spans:
        message["unlearned"] = parse_spans(spans, message["content"], what)
        flag = flag is not False and message["unlearned"].spans != [(0, len(message["content"]))]
    if flag is False:
        turns = [{**turn, "weight": 0} for turn in turns]
    findings.unused_keys |= fields.keys() - {"type", "id"}
    return turns


def parse_turns(value: Any, what: str, findings: Findings) -> list[Message]:
    numbered = enumerate(list_of(value, what), 1)
    return [message for number, turn in numbered for message in parse_turn(turn, f"turn {number}", findings)]


def system_text(value: Any, what: str, findings: Findings) -> str:
    """A system prompt that stands beside the turns: a text, a list of blocks, or Gemini's object with `parts`."""
    if isinstance(value, dict):
        value = take(fields_of(value, what), "parts", "content", default=value)
    if not isinstance(value, dict | list):
        return text_of(value, what)
    blocks = [turn for block in list_of(value, what) for turn in parse_parts([block], "system", what, findings)]
    return str(joined(blocks, "\n\n")["content"]) if blocks else ""
