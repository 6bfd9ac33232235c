"""Reads a row as a preference pair. Each member is read by forms.py, as the chat that has it for its chosen answer."""

import re
from typing import Any

from chatdata.conversation import Chat, Ids, Text
from chatdata.errors import BadRow, brief
from chatdata.forms import CHOSEN, QUESTIONS, REJECTED, Columns, Fields, chat_object, listed_turns, parse_row
from chatdata.id_rows import read_ids
from chatdata.messages import parse_turn
from chatdata.notes import Findings, Note
from chatdata.values import fields_of, unpacked

Pair = tuple[Chat, Chat] | tuple[Ids, Ids]

SPEAKER = re.compile(r"(?:^\s*|\n\r?\n)(Human|Assistant):")
IDS_IN_A_CELL = re.compile(r"""\{\s*["']input_ids["']""")
WHOLE_CHATS = {"messages", "conversations", "conversation"}


def transcript_turns(value: Any) -> list[dict[str, str]]:
    """Of HH-RLHF's "Human: ... Assistant: ...". None if the value is anything else."""
    before, *pieces = SPEAKER.split(value) if isinstance(value, str) else [""]
    turns = [{"role": role, "content": text.strip()} for role, text in zip(pieces[::2], pieces[1::2], strict=True)]
    return turns if not before and len(turns) > 1 and turns[0]["role"] == "Human" else []


def as_member(value: Any, what: str) -> tuple[Any, Fields]:
    """In a shape that forms.py takes for an answer, or an object of ids; and its own columns, such as `tools`."""
    if own := chat_object(value, what):
        return own.pop("messages"), own
    if isinstance(value, str) and IDS_IN_A_CELL.match(value):
        value = unpacked(value, what)
    return {"role": "assistant", "content": ""} if value == "" else value, {}


def with_transcripts_read(fields: Fields, sides: list[str]) -> Fields:
    """Either both members are transcripts, or the prompt is one that ends where the answer is due."""
    question = next((name for name in QUESTIONS if name in fields), None)
    asked = transcript_turns(fields.get(question or ""))
    members = {side: transcript_turns(fields[side]) for side in sides}
    # Beside an ordinary question, they may be dialogues that the model was asked to write.
    words = str(fields[question]).strip() if question else ""
    repeat_it = not words or asked or all({"role": "Human", "content": words} in turns for turns in members.values())
    awaits_answer = asked[-1:] == [{"role": "Assistant", "content": ""}]
    prompt = {question: asked[:-1] if awaits_answer else asked} if question and asked else {}
    if all(members.values()) and repeat_it:
        return fields | members | prompt
    if awaits_answer:
        return fields | {side: fields[side].strip() for side in sides if isinstance(fields[side], str)} | prompt
    return fields


def read_member_ids(value: Any, what: str, findings: Findings) -> Ids:
    fields = fields_of(value, what)
    if "input_ids" not in fields:
        raise BadRow("not a pair", f"one member has input_ids, and `{what}` has none")
    member = read_ids(fields, findings)
    if len(member.ids) != 1:
        raise BadRow("not a pair", f"`{what}` holds {len(member.ids)} examples, and a member is one")
    findings.unused_keys |= fields.keys()
    return member


def find_sides(fields: Fields) -> tuple[str | None, str]:
    """The two columns. Without the first, the row's own chat ends in the chosen answer."""
    chosen, rejected = (next((name for name in names if name in fields), None) for names in (CHOSEN, REJECTED))
    is_blank = all(fields[name] == "" for name in (chosen, rejected) if name)
    if not rejected or is_blank or not (chosen or fields.keys() & WHOLE_CHATS):
        found = brief(", ".join(name for name, value in fields.items() if value != ""))
        advice = "Name them with --column, such as --column chosen=better"
        raise BadRow("not a pair", f"--pairs expects the columns chosen and rejected; found {found}. {advice}")
    return chosen, rejected


def is_whole_chat(member: Any, what: str) -> bool:
    turns = listed_turns(member, what) or []
    return len(turns) > 1 and parse_turn(turns[0], what, Findings())[0]["role"] in ("system", "user")


def check_members(fields: Fields, sides: list[str]) -> None:
    """What forms.py would teach as JSON, or refuse in the words of a single chat."""
    others = [side for side in sides if not listed_turns(fields[side], side)]
    lists = [side for side in others if isinstance(fields[side], list) or (others == [side] and fields[side] == "[]")]
    if len(lists) == 1:  # two may be answers in JSON
        detail = f"`{lists[0]}` is a list that holds no turns, {brief(fields[lists[0]])}, and the other member is not"
        raise BadRow("not a pair", f"{detail}. Give one answer, as a text or as turns")
    if fields.keys() & {*QUESTIONS, *WHOLE_CHATS, "contents", "chat_messages"}:
        return
    for side in sides:
        if len(listed_turns(fields[side], side) or []) < 2:
            raise BadRow(
                "pair without a question",
                f"no column holds the question, and `{side}` is not a whole chat: {brief(fields[side])}. "
                "Put the question into a column of its own, called prompt or named with --column prompt=NAME",
            )


def parse_pair(value: Any, columns: Columns, findings: Findings) -> tuple[Pair | None, dict[str, bool]]:
    """As parse_row()."""
    if not isinstance(value, dict):
        raise BadRow("not a pair", "--pairs expects rows with the columns chosen and rejected; found a chat or a text")
    fields = fields_of(value, "the row", columns.canonical)
    chosen, rejected = find_sides(fields)
    sides = [name for name in (chosen, rejected) if name]
    fields = with_transcripts_read(fields, sides)
    own: dict[str, Fields] = {}
    for side in sides:
        fields[side], own[side] = as_member(fields[side], side)
    if chosen and any(isinstance(fields[side], dict) and "input_ids" in fields[side] for side in sides):
        first, second = (read_member_ids(fields[side], side, findings) for side in sides)
        return (first, second), {name: name in sides for name in fields}

    check_members(fields, sides)
    unused = fields.keys() & {"reasoning", "reasoning_content"}  # nothing says whose such a column is
    if chosen and all(is_whole_chat(fields[side], side) for side in sides):
        unused |= {name for name in fields.keys() & WHOLE_CHATS if not listed_turns(fields[name], name)}
    shared = {name: item for name, item in fields.items() if name not in (*sides, *unused)} | {"rejected": "-"}
    named = Columns({name: name for name in columns.renamed.values()})  # they have their new names already

    def read(side: str | None) -> tuple[Chat | Text | Ids | None, dict[str, bool]]:
        if not side:
            return parse_row(shared, named, findings)
        row = own[side] | shared | {"chosen": fields[side]}
        member, used = parse_row(row, named, findings)
        findings.unused_keys |= {key for key, item in own[side].items() if not used.get(key) or row[key] != item}
        return member, used

    (better, used), (worse, _) = read(chosen), read(rejected)
    findings.notes.discard(Note.PREFERENCE)
    used = {name: used.get(name, False) or name in sides for name in fields}
    if better is None or worse is None:
        return None, used
    if not isinstance(better, Chat) or not isinstance(worse, Chat):
        raise BadRow(
            "not a pair", "the row has input_ids of its own. In a pair, `chosen` and `rejected` each hold theirs"
        )
    if any(isinstance(item, str) and item.lstrip().startswith("Human:") for name, item in fields.items() if used[name]):
        findings.notes.add(Note.UNREAD_TRANSCRIPT)
    return (better, worse), used
