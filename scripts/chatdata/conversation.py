"""What every form of row is reduced to, and the order in which templates expect a chat's turns."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

from chatdata.errors import BadRow
from chatdata.notes import Note

# As templates take it: `role` and `content` (a string). An answer may add `reasoning_content` and `tool_calls`, and for
# the mask a `weight` of 0 or `unlearned`. A result may add `tool_call_id` and `name`.
Message = dict[str, Any]


@dataclass
class Chat:
    messages: list[Message]
    tools: list[Any] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)  # the row's own variables for the template

    def first(self, turns: int) -> "Chat":
        return replace(self, messages=self.messages[:turns])


@dataclass
class Text:
    text: str
    ends: bool = True  # false for all but the last block of a large text file


@dataclass
class Ids:
    """One example, or several that were packed."""

    ids: list[list[int]]
    labels: list[list[int]]


@dataclass
class Unlearned:
    """The parts of an answer that get no loss, where others do."""

    text: str  # the answer's content, before any reasoning is split off it
    spans: list[tuple[int, int]]  # of its characters
    reasoning: bool = False
    calls: bool = False


def is_learned(message: Message) -> bool:
    return bool(message.get("weight", 1))


def joined(pieces: list[Message], separator: str) -> Message:
    """One turn from its pieces, each of which keeps its own loss flag."""
    texts: list[str] = []
    spans, length, after_call = [], 0, False
    reasoning_flags, call_flags = set(), set()
    for piece in pieces:
        own = piece.get("unlearned") or Unlearned("", [])
        if piece["content"]:
            gap = ("\n\n" if after_call else separator) if texts else ""
            texts += [gap, piece["content"]]
            start, length, after_call = length + len(gap), length + len(gap) + len(piece["content"]), False
            spans += [(start + a, start + b) for a, b in own.spans] if is_learned(piece) else [(start, length)]
        if piece.get("reasoning_content"):
            reasoning_flags.add(own.reasoning or not is_learned(piece))
        if piece.get("tool_calls"):
            call_flags.add(own.calls or not is_learned(piece))
            after_call = True
    if len(reasoning_flags) > 1 or len(call_flags) > 1:
        raise BadRow(
            "loss flags differ", "the tool calls of one answer must all get loss or none, as must its reasoning"
        )

    message = {key: value for key, value in pieces[0].items() if key not in ("weight", "unlearned")}
    message["content"] = "".join(texts)
    if reasoning := separator.join(filter(None, (piece.get("reasoning_content") for piece in pieces))):
        message["reasoning_content"] = reasoning
    if calls := [call for piece in pieces for call in piece.get("tool_calls", [])]:
        message["tool_calls"] = calls
    if not any(map(is_learned, pieces)):
        message["weight"] = 0
    elif spans or any(reasoning_flags | call_flags):
        message["unlearned"] = Unlearned(message["content"], spans, any(reasoning_flags), any(call_flags))
    return message


def whole_answers(run: list[Message]) -> list[Message]:
    """Answers in a row are one turn if there are calls among them: the model must not stop before it has made those.

    So are reasoning alone and the answer that follows it.
    """
    if len(run) > 1 and any(message.get("tool_calls") for message in run):
        return [joined(run, "\n\n")]
    groups: list[list[Message]] = []
    for message in run:
        if groups and groups[-1][-1].get("reasoning_content") and not groups[-1][-1]["content"].strip():
            groups[-1].append(message)
        else:
            groups.append([message])
    return [joined(group, "\n\n") if len(group) > 1 else group[0] for group in groups]


def in_order_of_calls(results: list[Message], calls: list[Any], notes: set[Note]) -> list[Message]:
    """Most templates write no ids, so only the order ties a result to its call."""
    ids = [call.get("id") for call in calls], [result.get("tool_call_id") for result in results]
    names = [call["function"]["name"] for call in calls], [result.get("name") for result in results]
    for asked, answered in (ids, names):
        places = {str(key): place for place, key in enumerate(asked) if key is not None}
        if len(places) < len(calls) or None in answered:
            continue
        if sorted(map(str, answered)) != sorted(places):
            notes.add(Note.UNMATCHED_RESULT)
        ranks = [places.get(str(key), len(calls)) for key in answered]
        return [results[index] for index in sorted(range(len(results)), key=ranks.__getitem__)]
    return results


def in_template_order(messages: list[Message], one_system_turn: bool, notes: set[Note]) -> list[Message]:
    ordered: list[Message] = []
    for role, turns in itertools.groupby(messages, lambda message: message["role"]):
        run = list(turns)
        if role == "assistant":
            run = whole_answers(run)
        elif role == "tool" and ordered and ordered[-1].get("tool_calls"):
            run = in_order_of_calls(run, ordered[-1]["tool_calls"], notes)
        elif role == "system" and one_system_turn and not ordered:
            run = [joined(run, "\n\n")]
        ordered += run
    return ordered
