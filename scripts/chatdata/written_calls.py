"""Finds tool use that a chat has written out as text, and makes turns and calls of it for the template to write.

Text that only speaks of calls stays text: a tag with no call in it, and whatever stands in code or in a think block.
"""

import re
from dataclasses import dataclass, replace

from chatdata.call_syntax import Schemas, read_calls
from chatdata.conversation import Chat, Message, is_learned
from chatdata.errors import BadRow
from chatdata.notes import Note
from chatdata.reasoning import CLOSE, OPEN
from chatdata.tools import Call, parse_tools

CALL_TAGS = ("tool_call", "tool_calls", "function_call", "function_calls", "TOOLCALL", "minimax:tool_call")
RESULT_TAGS = ("tool_response", "tool_result", "tool_output", "function_response", "function_results", "observation")
# What opens and what closes each, as regular expressions. A marker's call runs up to the next marker, or to the end.
MARKERS = r"<functioncall>|\[TOOL_CALLS\]|<\|python_tag\|>"
CALLS = [
    *((f"<{tag}>", f"</{tag}>") for tag in CALL_TAGS),
    ("<.tool▁calls▁begin.>", "<.tool▁calls▁end.>"),
    (r"<\|tool_calls_section_begin\|>", r"<\|tool_calls_section_end\|>"),
    (MARKERS, rf"</functioncall>|<\|(?:endoftext|eom_id|eot_id)\|>|</s>|(?={MARKERS}|\[TOOL_RESULTS\]|<tool_re)|\Z"),
    ("(?=<function=)", "(?<=</function>)"),
]
RESULTS = [*((f"<{tag}>", f"</{tag}>") for tag in RESULT_TAGS), (r"\[TOOL_RESULTS\]", r"\[/TOOL_RESULTS\]")]


def enclosed(kind: str, pairs: list[tuple[str, str]]) -> str:
    """No body holds its own opening, so a tag that is never closed costs no second pass over the text."""
    return "|".join(
        f"(?:{opening})(?P<{kind}{index}>.(?:(?!{opening}).)*?)(?:{closing})"
        for index, (opening, closing) in enumerate(pairs)
    )


OPENING = re.compile("|".join(opening for opening, _ in CALLS))
RESULT = re.compile(enclosed("result", RESULTS), re.S)
QUOTED = rf"{enclosed('quoted', [(OPEN, CLOSE), ('```', '```')])}|`[^`\n]+`"
BLOCK = re.compile(f"{QUOTED}|{enclosed('call', CALLS)}|{RESULT.pattern}", re.S)
# Quick to look for, and in every text that BLOCK finds a call or a result in.
HINTS = ("<tool", "<func", "TOOL", "<|", "tool▁", "<observation>", ":tool_call>")
# How Hermes and Qwen2.5 to 3 describe tools and their JSON syntax in a system prompt.
TOOLS_SECTION = re.compile(r"# Tools\n\nYou may call one or more functions|You are a function calling AI model")


def has_hint(text: str) -> bool:
    return ("<" in text or "[" in text) and any(hint in text for hint in HINTS)


def starts_line(match: re.Match[str]) -> bool:
    before = match.string[max(match.start() - 80, 0) : match.start()].rstrip(" \t")
    return not before or before.endswith(("\n", ">"))


@dataclass
class Rewriter:
    schemas: Schemas
    converts: bool  # or else calls stay text, and only results are taken out of answers
    notes: set[Note]

    def answer(self, message: Message, result_follows: bool) -> list[Message]:
        """An answer that holds a whole trace becomes several turns."""
        text, turns, start = message["content"], [], 0
        blocks: list[re.Match[str]] = []
        after_result = False
        for match in BLOCK.finditer(text) if has_hint(text) else ():
            kind = match.lastgroup or "quoted"
            if kind.startswith("call"):
                blocks.append(match)
            elif kind.startswith("result") and (blocks or after_result or (kind == "result0" and starts_line(match))):
                turns += self.piece(text, start, match.start(), blocks, result_follows=True)
                turns.append({"role": "tool", "content": match[kind].strip() if self.converts else match[0]})
                start, blocks, after_result = match.end(), [], True
                self.notes.add(Note.RESULT_IN_ANSWER)
        turns += self.piece(text, start, len(text), blocks, result_follows)
        if not after_result and not any(turn.get("tool_calls") for turn in turns):
            return [message]
        if "unlearned" in message:
            raise BadRow("loss flags differ", "train_detail marks parts of an answer that has tool use written as text")
        if turns[0]["role"] != "assistant" and message.get("reasoning_content"):
            turns.insert(0, {"role": "assistant", "content": ""})
        if message.get("reasoning_content"):
            turns[0]["reasoning_content"] = message["reasoning_content"]
        # Data may hold each call twice, as the model's raw text and as parsed.
        written = [call["function"] for turn in turns for call in turn.get("tool_calls", [])]
        given = message.get("tool_calls", [])
        if given and not after_result and written == [call["function"] for call in given]:
            turns[0]["tool_calls"] = given
        elif given:
            turns.append({"role": "assistant", "content": "", "tool_calls": given})
        return turns if is_learned(message) else [{**turn, "weight": 0} for turn in turns]

    def piece(
        self, text: str, start: int, end: int, blocks: list[re.Match[str]], result_follows: bool
    ) -> list[Message]:
        """The turn that text[start:end] makes, if any."""
        words: list[str] = []
        calls: list[Call] = []
        ends_with_call = bool(blocks) and not text[blocks[-1].end() : end].strip()
        for block in blocks if self.converts else ():
            found = read_calls(block[str(block.lastgroup)], self.schemas)
            if found and (result_follows or self.are_declared(found) or (ends_with_call and starts_line(block))):
                words.append(text[start : block.start()])
                start, calls = block.end(), calls + found
            elif not found and (result_follows or self.schemas):
                self.notes.add(Note.UNREADABLE_CALL)
        words.append(text[start:end])
        if self.converts and not blocks and (result_follows or self.schemas):
            words, calls = self.without_tags(words[0], result_follows)
        content = "\n\n".join(filter(None, map(str.strip, words)))
        if not calls:
            return [{"role": "assistant", "content": content}] if content else []
        self.notes.add(Note.WRITTEN_CALLS)
        return [{"role": "assistant", "content": content, "tool_calls": calls}]

    def without_tags(self, text: str, result_follows: bool) -> tuple[list[str], list[Call]]:
        """An answer that is nothing but calls, after any reasoning."""
        reasoning, closed, body = text.rpartition(CLOSE)
        words, action, rest = body.partition("\nAction: ")  # ReAct's follows a thought
        body = (action + rest if action else body).strip()
        if result_follows and body.startswith("```"):
            body = body.partition("\n")[2].removesuffix("```").strip()
        calls = read_calls(body, self.schemas) if body.endswith(("}", "]", ")")) else []
        if calls and (result_follows or self.are_declared(calls)):
            return [reasoning + closed + (words if action else "")], calls
        if result_follows and text.strip():
            self.notes.add(Note.UNMATCHED_RESULT)
        return [text], []

    def are_declared(self, calls: list[Call]) -> bool:
        return all(call["function"]["name"] in self.schemas for call in calls)


def unwrapped(message: Message) -> list[Message]:
    """The results in a turn that consists of them, without the tags that the template will write again."""
    text = message["content"].strip()
    if not text.startswith(("<", "[TOOL")) or RESULT.sub("", text).strip():
        return [message]
    bodies = [match[str(match.lastgroup)].strip() for match in RESULT.finditer(text)]
    links = message if len(bodies) == 1 else {}
    return [{**links, "role": "tool", "content": body} for body in bodies]


def with_tools_declared(chat: Chat, notes: set[Note]) -> Chat:
    """Takes another template's section on tools out of the system prompt: it asks for a syntax that is not taught."""
    text = chat.messages[0]["content"]
    if chat.messages[0]["role"] != "system" or not (section := TOOLS_SECTION.search(text)):
        return chat
    described, closed, after = text[section.start() :].rpartition("</tool_call>")
    listing = described.rpartition("</tools>")[0].rpartition("<tools>")[2].strip()
    try:
        tools = chat.tools or parse_tools(listing if listing.startswith("[") else listing.splitlines())
    except BadRow:
        return chat
    if not (closed and listing and tools):
        return chat
    notes.add(Note.WRITTEN_TOOLS)
    rest = "\n\n".join(filter(None, [text[: section.start()].strip(), after.strip()]))
    system = [{**chat.messages[0], "content": rest}] if rest else []
    return replace(chat, messages=system + chat.messages[1:], tools=tools)


def with_written_calls_read(chat: Chat, converts: bool, notes: set[Note]) -> Chat:
    if converts:
        chat = with_tools_declared(chat, notes)
    schemas = {tool["function"].get("name"): tool["function"].get("parameters") for tool in chat.tools}
    rewriter = Rewriter(schemas, converts, notes)
    messages: list[Message] = []
    for message, following in zip(chat.messages, [*chat.messages[1:], None], strict=False):
        if message["role"] == "assistant":
            is_result = following and (
                following["role"] == "tool" or following["content"].startswith("<tool_response>")
            )
            messages += rewriter.answer(message, bool(is_result) and not message.get("tool_calls"))
        elif converts and (message["role"] == "tool" or (messages and messages[-1].get("tool_calls"))):
            messages += unwrapped(message)
        else:
            messages.append(message)
    if Note.WRITTEN_CALLS in notes and messages[0]["role"] == "system" and OPENING.search(messages[0]["content"]):
        notes.add(Note.OTHER_SYNTAX)
    return replace(chat, messages=messages)
