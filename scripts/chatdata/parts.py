"""Reads content that is a list of parts: OpenAI's, Anthropic's blocks, Bedrock's and Gemini's.

The first two name a part's kind in `type`. The others have one key, which is the kind.
"""

from typing import Any

from chatdata.conversation import Message, joined
from chatdata.errors import BadRow
from chatdata.loss_flags import FLAG_KEYS, take_loss_flag
from chatdata.notes import Findings
from chatdata.tools import ID_KEYS, parse_calls
from chatdata.values import as_text, fields_of, fold, take, text_of

TEXTS = ("text", "input_text", "output_text", "refusal")
REASONINGS = ("reasoning_content", "reasoning", "thinking", "reasoningcontent", "reasoning_text", "summary_text")
CALLS = ("tool_call", "tool_use", "server_tool_use", "mcp_tool_use", "tooluse", "function_call", "functioncall")
RESULTS = ("tool_result", "mcp_tool_result", "toolresult", "function_response", "functionresponse")
EMPTY = ("cachepoint", "redacted_thinking")  # nothing in them can be read
MEDIA = (
    *("image", "image_url", "input_image", "audio", "input_audio", "video", "video_url", "file", "input_file"),
    *("document", "inline_data", "inlinedata", "file_data", "filedata"),
    *("executable_code", "executablecode", "code_execution_result", "codeexecutionresult"),
)
KINDS = frozenset([*TEXTS, *REASONINGS, *CALLS, *RESULTS, *EMPTY, *MEDIA])
BOOKKEEPING = frozenset(["type", "cache_control", "signature", "thoughtsignature", "thought_signature", "annotations"])
BESIDE_A_KIND = BOOKKEEPING | FLAG_KEYS | {"thought"}


def is_part(value: Any, role: str) -> bool:
    """Answers and results may be any JSON, such as {"text": "Late", "mood": "cross"}, so a part must look like one."""
    if not isinstance(value, dict):
        return False
    fields = {fold(str(key)): item for key, item in value.items() if item is not None}
    if "type" in fields:
        kind = fold(str(fields["type"]))
        has_text = fields.keys() & {"text", "value", "content", kind}
        return (kind in KINDS and (kind not in TEXTS or bool(has_text))) or role in ("user", "system")
    keys = fields.keys() - BESIDE_A_KIND
    if len(keys) != 1 or not keys <= KINDS:
        return False
    (kind,) = keys
    return kind == "text" or isinstance(fields[kind], dict) or role in ("user", "system")


def is_parts(content: Any, role: str) -> bool:
    if isinstance(content, dict):
        is_plain = len({fold(str(key)) for key in content} - BESIDE_A_KIND) <= 1
        return (
            role != "tool" and is_part(content, role) and (is_plain or content.get("type") in CALLS or role == "user")
        )
    if role in ("user", "system") and all(isinstance(item, str) for item in content):
        return True
    if role == "tool":  # rows that a search returns may well have the one key `text`
        return any(is_part(item, role) and "type" in item for item in content)
    return any(is_part(item, role) for item in content) and all(map(could_be_part, content))


def could_be_part(value: Any) -> bool:
    """Even of a kind that is refused."""
    if not isinstance(value, dict):
        return isinstance(value, str)
    keys = {fold(str(key)) for key, item in value.items() if item is not None}
    return "type" in keys or len(keys - BESIDE_A_KIND) <= 1


def result_text(content: Any, what: str, findings: Findings) -> str:
    if isinstance(content, list) and is_parts(content, "tool"):
        return "".join(turn["content"] for turn in parse_parts(content, "tool", what, findings))
    return as_text(content)


def parse_result(fields: dict[str, Any], kind: str, what: str, findings: Findings) -> Message:
    content = take(fields, "content", "response", "output", "value", default="")
    if kind == "toolresult" and isinstance(content, list):  # Bedrock's blocks, each `text` or `json`
        blocks = [take(fields_of(block, what), "text", "json") for block in content]
        if None in blocks:
            raise BadRow("part that is not text", f"{what}: a tool's result holds more than text and JSON")
        content = "\n".join(map(as_text, blocks))
    result = {"role": "tool", "content": result_text(content, what, findings)}
    links = {"tool_call_id": take(fields, *ID_KEYS), "name": take(fields, "name")}
    return result | {key: value for key, value in links.items() if value is not None}


def parse_part(part: Any, role: str, what: str, findings: Findings) -> Message:
    """As a turn that holds this part alone."""
    fields = {"text": part} if isinstance(part, str) else fields_of(part, f"{what}: a part")
    piece: Message = {"role": role, "content": ""}
    if take_loss_flag(fields, what) is False:
        piece["weight"] = 0
    kind = fold(str(fields.get("type", next((key for key in fields if key not in BESIDE_A_KIND), "cachepoint"))))
    if kind in TEXTS or kind in REASONINGS:
        body = take(fields, "text", "value", "content", kind, default="" if kind in REASONINGS else None)
        if kind == "reasoningcontent":
            body = fields_of(fields_of(body, what).get("reasoningtext", {}), what).get("text", "")
        key = "reasoning_content" if take(fields, "thought") or kind in REASONINGS else "content"
        piece[key] = text_of(body, f"{what}: a {kind} part")
    elif kind in CALLS:
        body = take(fields, "text", "value", "content", kind)
        piece["tool_calls"] = parse_calls(fields if body is None else body, f"{what}: a tool call")
        return piece
    elif kind in RESULTS:
        fields = fields_of(fields[kind], what) if kind in fields else fields
        piece = parse_result(fields, kind, what, findings)
    elif kind in EMPTY:
        fields = {kind: None}
    else:
        raise BadRow("part that is not text", f"{what}: found a part of type {kind!r}; only text can be trained")
    findings.unused_keys |= fields.keys() - BOOKKEEPING
    return piece


def parse_parts(parts: list[Any], role: str, what: str, findings: Findings) -> list[Message]:
    """One turn, unless there are tools' results among the parts: each of those is a turn of its own."""
    turns: list[Message] = []
    pieces: list[Message] = []
    for part in parts:
        piece = parse_part(part, role, what, findings)
        if piece["role"] != "tool":
            pieces.append(piece)
            continue
        if pieces and role == "assistant":  # a user's words wait until all results are in
            turns.append(joined(pieces, ""))
            pieces = []
        turns.append(piece)
    rest = joined(pieces or [{"role": role, "content": ""}], "")
    is_empty = not any(map(rest.get, ("content", "reasoning_content", "tool_calls")))
    return turns if turns and is_empty else [*turns, rest]
