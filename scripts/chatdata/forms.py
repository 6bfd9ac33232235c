"""Recognises a row's form by its columns, and reduces it to a chat, a text or ready-made ids.

Each form is a function that takes the columns it uses out of the row. Those left over are reported.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from chatdata.chatgpt import chatgpt_turns
from chatdata.conversation import Chat, Ids, Message, Text, whole_answers
from chatdata.errors import BadRow, brief
from chatdata.id_rows import ID_COLUMNS, read_id_pair, read_ids
from chatdata.loss_flags import LEARN_KEYS
from chatdata.messages import is_turn, parse_turn, parse_turns, reply_in, system_text
from chatdata.notes import Findings, Note
from chatdata.tools import as_json_schema, parse_calls, parse_tools
from chatdata.values import as_text, fields_of, fold, list_of, take, text_of, truth_of, unpacked, wrong_type

Fields = dict[str, Any]

QUESTIONS = ("instruction", "prompt", "question", "query", "problem", "input")
ANSWERS = ("output", "completion", "response", "solution", "answer")
CHOSEN = ("chosen", "chosen_response", "chosen_messages", "preferred_output")
REJECTED = ("rejected", "rejected_response", "rejected_messages", "non_preferred_output")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
CONTEXTS = ("context", "contexts", "passage")
TOOLS = ("tools", "functions", "toolconfig", "tool_config")
SETTINGS = ("enable_thinking", "reasoning_effort")
ROW_FLAGS = frozenset([*LEARN_KEYS, "sample_weight"])
REPLIES = ("choices", "candidates")
MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")
TURNS_IN_A_CELL = re.compile(r"""\[?\s*\{\s*["'](role|content|from|type)["']""")
CHAT_IN_A_CELL = re.compile(r"""\{\s*["']messages["']:\s*(array\()?\[\s*\{\s*["'](role|content|from)["']""")
SURELY_TURNS = re.compile(
    r"""\[\{["']role["']|\[.*["'](role|from)["']: ?["'](user|assistant|human|gpt)["']""", re.DOTALL
)
COLUMN_ADVICE = "Name the columns with --column, such as --column prompt=query"
EXPECTED_COLUMNS = (
    "expected the columns messages, conversations, instruction and output, prompt and completion, text, input_ids, "
    "or those of another form in docs/data.md"
)


# ----------------------------------------------------------------------------------------------------------------------
# Columns that any chat may have


def take_settings(fields: Fields) -> dict[str, Any]:
    settings = {name: value for name in SETTINGS if (value := fields.pop(name, "")) != ""}
    given = unpacked(take(fields, "chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(given, dict) or given.keys() & {"messages", "tools", "add_generation_prompt"}:
        raise wrong_type("chat_template_kwargs", "an object of the template's settings", given)
    settings |= {str(name): value for name, value in given.items() if value is not None}
    if "enable_thinking" in settings:
        if (thinking := truth_of(settings["enable_thinking"])) is None:
            raise wrong_type("enable_thinking", "true or false", settings["enable_thinking"])
        settings["enable_thinking"] = thinking
    return settings


def make_chat(messages: list[Message], fields: Fields, findings: Findings) -> Chat:
    if not messages:
        raise BadRow("no turns", "the chat is empty")
    for name in SYSTEMS:
        if name in fields and (system := system_text(fields.pop(name), name, findings)):
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": system})
            elif system.strip() not in messages[0]["content"]:
                detail = f"the column `{name}` differs from the chat's own. Keep one, or add --ignore-column {name}"
                raise BadRow("two system prompts", detail)
    if take(fields, *REJECTED) not in (None, "", []):
        findings.notes.add(Note.PREFERENCE)
    return Chat(messages, parse_tools(take(fields, *TOOLS)), take_settings(fields))


def add_context(messages: list[Message], contexts: list[Any]) -> bool:
    """Puts passages under the first question, unless the chat holds them already. Returns whether it added any."""
    passages = [as_text(one) for value in contexts for one in (value if isinstance(value, list) else [value])]
    prompt = "\n".join(message["content"] for message in messages if message["role"] != "assistant")
    if all(passage.strip() in prompt for passage in passages):
        return False
    question = next((message for message in messages if message["role"] == "user"), None)
    if question is None:
        raise BadRow("context without a question", "the row has a context column, and no user's turn to add it to")
    question["content"] = "\n".join(filter(None, [question["content"], *passages]))
    return True


def is_switched_off(fields: Fields) -> bool:
    """By a loss flag on the whole row. Any other weight is reported as not used."""
    flags = [name for name in ROW_FLAGS.intersection(fields) if truth_of(fields[name]) is not None]
    return False in [truth_of(fields.pop(name)) for name in flags]


def is_marked_bad(fields: Fields, findings: Findings) -> bool:
    """KTO's verdict on a chat. A `label` is one only if it is true or false: a number or a word may name a class."""
    if (tag := fields.pop("kto_tag", "")) != "":
        if truth_of(tag) is None:
            raise wrong_type("kto_tag", "true or false", tag)
        return not truth_of(tag)
    label = str(fields.get("label")).strip().lower()
    if label in ("true", "false", "desirable", "undesirable"):
        del fields["label"]
    elif label in ("0", "0.0"):
        findings.notes.add(Note.ZERO_LABEL)
    return label in ("false", "undesirable")


# ----------------------------------------------------------------------------------------------------------------------
# The forms


def listed_turns(value: Any, what: str) -> list[Any] | None:
    """The turns, if the value is a turn or a list of them, perhaps in a string."""
    if isinstance(value, str) and TURNS_IN_A_CELL.match(value):
        try:
            value = unpacked(value, what)
        except BadRow:
            if SURELY_TURNS.match(value):
                raise
    items = value if isinstance(value, list) else [value]
    return items if any(map(is_turn, items)) else None


def chat_object(value: Any, what: str) -> Fields | None:
    """The fields, if the value is an object with turns in `messages`, perhaps in a string."""
    if isinstance(value, str) and CHAT_IN_A_CELL.match(value):
        value = unpacked(value, what)
    return fields_of(value, what) if isinstance(value, dict) and listed_turns(value.get("messages"), what) else None


def turns_of(value: Any, role: str, what: str, findings: Findings) -> list[Message]:
    """One side of a pair, which is content or turns."""
    if turns := listed_turns(value, what):
        return parse_turns(turns, what, findings)
    return parse_turn({"role": role, "content": value}, what, findings)


def turns_before(chat: list[Message], prompt: list[Message], findings: Findings) -> list[Message]:
    """What a whole chat lacks of the prompt beside it. Most repeat all of that, some its last question, some none."""
    ours, theirs = ([(turn["role"], turn["content"].strip()) for turn in turns] for turns in (chat, prompt))
    if all(role == "assistant" or not text or (role, text) in ours for role, text in theirs):
        return []
    repeated_from = next(at for at in range(len(theirs) + 1) if theirs[at:] == ours[: len(theirs) - at])
    if chat[0]["role"] == "user" and prompt[repeated_from - 1]["role"] != "user":
        return prompt[:repeated_from]
    findings.notes.add(Note.PROMPT_LEFT_OUT)
    return []


def with_answer(messages: list[Message], fields: Fields, column: str, findings: Findings) -> list[Message]:
    answer = turns_of(reply_in(fields.pop(column)), "assistant", column, findings)
    if column in CHOSEN and answer and answer[0]["role"] in ("system", "user"):
        messages = turns_before(answer, messages, findings)
    meeting = [*messages[-1:], *answer[:1]]
    if [turn["role"] for turn in meeting] == ["assistant"] * 2 and len(whole_answers(meeting)) == 2:
        findings.notes.add(Note.PROMPT_ENDS_IN_ANSWER)
    if answer and (reasoning := text_of(take(fields, "reasoning", "reasoning_content", default=""), "reasoning")):
        answer[-1]["reasoning_content"] = reasoning
    return messages + answer


def with_listed_flags(turns: list[Any], fields: Fields) -> list[Any]:
    """A column such as `loss_mask` may hold one flag for each turn."""
    for name in sorted(ROW_FLAGS.intersection(fields, LEARN_KEYS)):
        if isinstance(flags := fields[name], list):
            if len(flags) != len(turns):
                raise BadRow("lengths differ", f"{len(turns)} turns, but {len(flags)} in {name}")
            turns = [{**fields_of(turn, "a turn"), name: flag} for turn, flag in zip(turns, flags, strict=True)]
            del fields[name]
    return turns


def read_messages(column: str, fields: Fields, findings: Findings) -> Chat:
    """OpenAI, ShareGPT, Anthropic, Bedrock and Gemini, which differ only inside their turns and tools."""
    messages = parse_turns(with_listed_flags(list_of(fields.pop(column), column), fields), column, findings)
    for name in REPLIES:
        if name in fields and is_turn(reply := reply_in({name: fields[name]})):
            messages += parse_turn(reply, name, findings)
            del fields[name]
    answer = next((name for name in (*CHOSEN, *ANSWERS) if fields.get(name, "") != ""), None)
    if answer in CHOSEN and fields.keys() & REJECTED and messages and messages[-1]["role"] == "assistant":
        messages.pop()  # the answer that was judged, which may be either one
    if answer and messages and messages[-1]["role"] != "assistant":
        messages = with_answer(messages, fields, answer, findings)
    if add_context(messages, [fields.pop(name) for name in CONTEXTS if name in fields]):
        findings.notes.add(Note.CONTEXT_ADDED)
    return make_chat(messages, fields, findings)


def take_history(fields: Fields, findings: Findings) -> list[Message]:
    messages = []
    for pair in list_of(take(fields, "history"), "history"):
        if isinstance(pair, dict):
            messages += parse_turn(pair, "history", findings)
        elif isinstance(pair, list) and len(pair) == 2:
            messages += turns_of(pair[0], "user", "history", findings)
            messages += turns_of(pair[1], "assistant", "history", findings)
        else:
            raise wrong_type("history", "[question, answer] pairs", pair)
    return messages


def with_instructions(chat: Chat, fields: Fields, findings: Findings) -> Chat:
    """The system prompt of OpenAI's Responses, which may stand beside a developer's turn."""
    if instructions := system_text(take(fields, "instructions", default=""), "instructions", findings):
        chat.messages.insert(0, {"role": "system", "content": instructions})
    return chat


def read_pair(ask: str, reply: str, fields: Fields, findings: Findings) -> Chat:
    question = fields.pop(ask)
    if reply in CHOSEN:
        question = chat_object(question, ask) or question
    if isinstance(question, dict) and "messages" in question:  # OpenAI's preference rows
        fields |= fields_of(question, ask)
        question = fields.pop("messages")
    if ask == "instruction" and (extra := as_text(take(fields, "input", default=""))):
        question = "\n".join(filter(None, [text_of(question, ask), extra]))
    prompt = [{**turn, "weight": 0} for turn in turns_of(question, "user", ask, findings)]
    add_context(prompt, [fields.pop(name) for name in ("input", *CONTEXTS) if name in fields])
    if ask == "instruction":
        add_context(prompt, [fields.pop(name) for name in ("question", "query") if name in fields])
    chat = make_chat(with_answer(take_history(fields, findings) + prompt, fields, reply, findings), fields, findings)
    return with_instructions(chat, fields, findings) if ask == "input" else chat


def read_responses(fields: Fields, findings: Findings) -> Chat:
    return with_instructions(read_messages("input", fields, findings), fields, findings)


def read_xlam(fields: Fields, findings: Findings) -> Chat:
    answer = {"role": "assistant", "content": "", "tool_calls": parse_calls(fields.pop("answers"), "answers")}
    messages = turns_of(fields.pop("query"), "user", "query", findings) + parse_turn(answer, "answers", findings)
    chat = make_chat(messages, fields, findings)
    for function in (tool["function"] for tool in chat.tools if "parameters" in tool["function"]):
        function["parameters"] = as_json_schema(function["parameters"])
    return chat


def read_chatgpt(fields: Fields, findings: Findings) -> Chat:
    turns = chatgpt_turns(unpacked(fields.pop("mapping"), "mapping"), fields.pop("current_node"), findings)
    return make_chat(parse_turns(turns, "mapping", findings), fields, findings)


def read_whole_preference(fields: Fields, findings: Findings) -> Chat:
    turns = listed_turns(fields["chosen"], "chosen")
    if not turns or len(turns) < 2:
        detail = "`chosen` is not a list of turns, and no column holds the question. Name it with --column prompt=NAME"
        raise BadRow("preference row without a chat", f"{detail}. Pairs of transcripts or of ids need --pairs")
    return read_messages("chosen", fields, findings)


def read_text(fields: Fields, findings: Findings) -> Text:
    return Text(text_of(fields.pop("text"), "text"))


Reader = Callable[[Fields, Findings], Chat | Text | Ids]


def pair_forms(pairs: Iterable[tuple[str, ...]]) -> dict[tuple[str, ...], Reader]:
    return {pair: functools.partial(read_pair, pair[0], pair[1]) for pair in pairs}


# By the columns that make them. The first form that fits a row is taken.
FORMS: dict[tuple[str, ...], Reader] = {
    ("input_ids",): read_ids,
    **{(name,): functools.partial(read_messages, name) for name in ("messages", "conversations", "conversation")},
    **pair_forms(itertools.product(QUESTIONS, CHOSEN, REJECTED)),
    **pair_forms([("instruction", "output"), ("instruction", "response")]),
    **pair_forms([("prompt", "completion"), ("prompt", "response"), ("question", "answer")]),
    ("text", "chosen", "rejected"): read_whole_preference,
    ("text",): read_text,
    ("query", "answers", "tools"): read_xlam,
    **pair_forms(itertools.product(QUESTIONS, (*ANSWERS, *CHOSEN))),
    **{(name,): functools.partial(read_messages, name) for name in ("contents", "chat_messages")},
    ("mapping", "current_node"): read_chatgpt,
    ("prompt_ids", "completion_ids"): read_id_pair,
    ("chosen", "rejected"): read_whole_preference,
}
OTHER_COLUMNS = ("system", "context", "tools", "functions", "history", "reasoning", "kto_tag", "chat_template_kwargs")
COLUMN_NAMES = sorted({*itertools.chain(*FORMS), *OTHER_COLUMNS, *ID_COLUMNS})


@functools.lru_cache(maxsize=256)
def forms_that_fit(names: frozenset[str]) -> list[tuple[str, ...]]:
    return list(filter(names.issuperset, FORMS))


@dataclass(frozen=True)
class Columns:
    renamed: dict[str, str] = field(default_factory=dict)  # the file's name for a column -> ours
    ignored: frozenset[str] = frozenset()

    def canonical(self, column: str) -> str:
        name = fold(column)
        if name in self.renamed:
            return self.renamed[name]
        if name in self.ignored:
            return f"{name} (ignored)"
        return f"{name} (replaced)" if name in self.renamed.values() else name

    def form_of(self, names: Iterable[str]) -> tuple[str, ...] | None:
        """A form that uses the columns named with --column goes before one that does not."""
        fitting = forms_that_fit(frozenset(names))
        if not self.renamed:
            return next(iter(fitting), None)
        return max(fitting, key=lambda form: len(set(form) & set(self.renamed.values())), default=None)


def reader_for(row: dict[Any, Any], fields: Fields, columns: Columns) -> Reader:
    form = columns.form_of(fields)
    if form is None and listed_turns(fields.get("input"), "input"):
        return read_responses
    # A pair that lacks one side must not pass as plain text because it also has a `text` column.
    if form is None or (form == ("text",) and columns.form_of(map(columns.canonical, row)) != form):
        found = ", ".join(str(key) if columns.canonical(str(key)) in fields else f"{key} (null)" for key in row)
        raise BadRow("unknown form", f"{EXPECTED_COLUMNS}; found {brief(found)}. {COLUMN_ADVICE}")
    return FORMS[form]


def parse_row(value: Any, columns: Columns, findings: Findings) -> tuple[Chat | Text | Ids | None, dict[str, bool]]:
    """The row's content, unless it is marked as bad, and for each of its columns whether it plays a part in that."""
    if isinstance(value, Text):
        return value, {}
    row = {"messages": value} if isinstance(value, list) else value
    fields = fields_of(row, "the row", columns.canonical)
    if fields.get("chosen") == "":  # in a table that has other rows too
        del fields["chosen"]
    reader, names = reader_for(row, fields, columns), list(fields)
    for name in MEDIA_COLUMNS:
        if fields.get(name) not in (None, "", "[]", []):
            raise BadRow("part that is not text", f"the row has `{name}`; only text can be trained")
    content = reader(fields, findings)
    is_bad = is_switched_off(fields) | (isinstance(content, Chat) and is_marked_bad(fields, findings))
    return None if is_bad else content, {name: name not in fields for name in names}
