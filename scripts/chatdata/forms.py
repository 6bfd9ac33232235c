"""Recognises a row's form by its columns, and reduces it to a chat, a text or ready-made ids."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from chatdata.errors import BadRow, brief
from chatdata.messages import (
    Message,
    fields_of,
    first_of,
    fold,
    list_of,
    parse_message,
    parse_messages,
    parse_tools,
    text_of,
    wrong_type,
)
from chatdata.shards import NO_LOSS

CHAT_EXTRAS = ("system", "tools", "functions")
PAIR_EXTRAS = (*CHAT_EXTRAS, "history", "reasoning")
# The columns that make a form, and those that it may have as well. The first form that fits a row is taken.
FORMS: dict[tuple[str, ...], tuple[str, ...]] = {
    ("input_ids",): ("labels", "attention_mask"),
    ("messages",): CHAT_EXTRAS,
    ("conversations",): CHAT_EXTRAS,
    ("conversation",): CHAT_EXTRAS,
    ("instruction", "output"): ("input", *PAIR_EXTRAS),
    ("instruction", "response"): ("input", "context", *PAIR_EXTRAS),
    ("prompt", "completion"): PAIR_EXTRAS,
    ("prompt", "response"): PAIR_EXTRAS,
    ("question", "answer"): PAIR_EXTRAS,
    ("text",): (),
}
COLUMN_NAMES = sorted({name for required, optional in FORMS.items() for name in required + optional})
MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")
COLUMN_ADVICE = "Name the columns with --column, such as --column prompt=query"
EXPECTED_COLUMNS = (
    "expected the columns messages, conversations, instruction and output, prompt and completion, text, or input_ids"
)


@dataclass
class Chat:
    messages: list[Message]
    tools: list[Any] = field(default_factory=list)


@dataclass
class Text:
    text: str


@dataclass
class Ids:
    ids: list[int]
    labels: list[int]


@dataclass(frozen=True)
class Columns:
    renamed: dict[str, str] = field(default_factory=dict)  # the file's name for a column -> ours

    def canonical(self, column: str) -> str:
        name = fold(column)
        if name in self.renamed:
            return self.renamed[name]
        return f"{name} (replaced)" if name in self.renamed.values() else name

    def form_of(self, names: Iterable[str]) -> tuple[str, ...] | None:
        """A form that uses the columns named with --column goes before one that does not."""
        present = set(names)
        fitting = [form for form in FORMS if present.issuperset(form)]
        return max(fitting, key=lambda form: len(set(form) & set(self.renamed.values())), default=None)


def integers_of(value: Any, what: str) -> list[int]:
    items = list_of(value, what)
    for item in items:
        if type(item) is not int and not (isinstance(item, float) and item.is_integer()):
            raise wrong_type(what, "whole numbers", item)
    return list(map(int, items))


def parse_ids(fields: dict[str, Any]) -> Ids:
    ids = integers_of(fields["input_ids"], "input_ids")
    labels = integers_of(fields.get("labels", ids), "labels")
    real = integers_of(fields.get("attention_mask", [1] * len(ids)), "attention_mask")
    for name, values in (("labels", labels), ("attention_mask", real)):
        if len(values) != len(ids):
            raise BadRow("lengths differ", f"{len(ids)} input_ids, but {len(values)} in {name}")
    for position, (token, label, keep) in enumerate(zip(ids, labels, real, strict=True)):
        if keep and label not in (token, NO_LOSS):
            detail = f"position {position}: expected {token} or {NO_LOSS}, found {label}. Labels are not shifted"
            raise BadRow("label differs from its token", detail)
    kept = [position for position, keep in enumerate(real) if keep]
    return Ids([ids[position] for position in kept], [labels[position] for position in kept])


def turns_of(value: Any, role: str, what: str) -> list[Message]:
    """One side of a pair, which is a text or a list of turns."""
    if isinstance(value, str) and value.startswith(('[{"role"', "[{'role'", '[{"content"', "[{'content'")):
        value = list_of(value, what)
    if isinstance(value, list) and value and all(isinstance(turn, dict) and "type" not in turn for turn in value):
        return parse_messages(value, what)
    return [parse_message({"role": role, "content": value}, what)]


def parse_pair(fields: dict[str, Any], ask: str, reply: str) -> list[Message]:
    messages = []
    for pair in list_of(fields.get("history"), "history"):
        if isinstance(pair, dict):
            messages.append(parse_message(pair, "history"))
        elif isinstance(pair, list) and len(pair) == 2:
            messages += turns_of(pair[0], "user", "history") + turns_of(pair[1], "assistant", "history")
        else:
            raise wrong_type("history", "[question, answer] pairs", pair)
    question = fields[ask]
    if extra := text_of(fields.get("input", fields.get("context", "")), "input"):
        question = "\n".join(filter(None, [text_of(question, ask), extra]))
    messages += [{**turn, "weight": 0} for turn in turns_of(question, "user", ask)]
    messages += turns_of(fields[reply], "assistant", reply)
    if reasoning := text_of(fields.get("reasoning", ""), "reasoning"):
        messages[-1]["reasoning_content"] = reasoning
    return messages


def parse_chat(fields: dict[str, Any], form: tuple[str, ...]) -> Chat:
    messages = parse_pair(fields, *form) if len(form) == 2 else parse_messages(fields[form[0]], form[0])
    if not messages:
        raise BadRow("no turns", f"{form[0]} is empty")
    if system := text_of(fields.get("system", ""), "system"):
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif messages[0]["content"] != system:
            raise BadRow("two system prompts", "the `system` column and the first turn differ. Keep one")
    return Chat(messages, parse_tools(first_of(fields, "tools", "functions")))


def parse_row(value: Any, columns: Columns) -> tuple[Chat | Text | Ids, dict[str, bool]]:
    """The row's content, and for each of its columns whether it plays a part in that."""
    fields = fields_of(value, "the row", columns.canonical)
    form = columns.form_of(fields)
    # A pair that lacks one side must not pass as plain text because it also has a `text` column.
    if form is None or (form == ("text",) and columns.form_of(map(columns.canonical, value)) != form):
        found = ", ".join(f"{key} (null)" if item is None else str(key) for key, item in value.items())
        raise BadRow("unknown form", f"{EXPECTED_COLUMNS}; found {brief(found)}. {COLUMN_ADVICE}")
    for name in MEDIA_COLUMNS:
        if fields.get(name) not in (None, "", "[]", []):
            raise BadRow("part that is not text", f"the row has `{name}`; only text can be trained")
    used = {name: item for name, item in fields.items() if name in form or name in FORMS[form]}
    usage = {name: name in used for name in fields}
    if form == ("input_ids",):
        return parse_ids(used), usage
    if form == ("text",):
        return Text(text_of(used["text"], "text")), usage
    return parse_chat(used, form), usage
