"""Turns one row into one example: its tokens, its mask, and what had to be done to it."""

import bisect
import zlib
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np

from chatdata.checkpoint import Checkpoint
from chatdata.errors import BadRow, InputError
from chatdata.forms import Chat, Columns, Ids, Text, parse_row
from chatdata.reasoning import has_stray_tag, with_reasoning_field
from chatdata.rows import Row
from chatdata.shards import MASK_BIT, Example, count_targets, make_example
from chatdata.template import Answer, ChatTemplate
from chatdata.vocabulary import Vocabulary, check_characters


class Note(Enum):
    """What the summary counts, by row."""

    TRIMMED = "above --max-tokens: lost whole turns from the end"
    CUT = "above --max-tokens: cut"
    TOO_LONG = "dropped: above --max-tokens"
    NO_ANSWER_FITS = "dropped: no answer fits in --max-tokens"
    NO_TARGET = "dropped: nothing to learn from"
    CONTROL_TOKEN = "with a control token in the text, encoded as plain text"
    STRAY_TAG = "with a stray think tag inside an answer, left as it is"
    EMPTY_ANSWER = "with an empty answer, which teaches the model to stop at once"
    NULL_ARGUMENT = "with a tool argument that is null, which the model will learn to write"
    REASONING_OFF = "with reasoning that --thinking off removed"
    REASONING_LOST = "with reasoning that the template leaves out"
    TOOLS_LOST = "with tools or tool calls that the template leaves out"
    TEXT_LOST = "with an answer's text that the template leaves out"


@dataclass(frozen=True)
class Options:
    max_tokens: int = 8192
    overflow: str = "turns"
    loss: str = "answers"
    thinking: str = "auto"
    effort: str | None = None
    earlier_reasoning: str | None = None
    rendered_text: bool = False
    columns: Columns = field(default_factory=Columns)


@dataclass
class Outcome:
    where: str
    example: Example | None = None  # None if the row is bad or dropped
    problem: BadRow | None = None
    notes: set[Note] = field(default_factory=set)
    columns: dict[str, bool] = field(default_factory=dict)  # and whether each was used
    template_hash: int = 0


@dataclass
class Encoded:
    example: Example
    notes: set[Note] = field(default_factory=set)
    answer_ends: list[tuple[int, int]] = field(default_factory=list)  # (turns, tokens) up to each answer's end


def losses_in_rendering(chat: Chat, answers: list[Answer]) -> set[Note]:
    rendered = {answer.turn: answer.parts for answer in answers}
    parts = (
        ("reasoning_content", "reasoning", Note.REASONING_LOST),
        ("tool_calls", "call", Note.TOOLS_LOST),
        ("content", "text", Note.TEXT_LOST),
    )
    return {
        note
        for turn, message in enumerate(chat.messages)
        for key, part, note in parts
        if message["role"] == "assistant" and str(message.get(key, "")).strip() and part not in rendered.get(turn, ())
    }


class Encoder:
    """The tokenizer and the template are set up on first use, since rows of ids need neither."""

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        self.checkpoint, self.options = checkpoint, options

    @cached_property
    def vocabulary(self) -> Vocabulary:
        if self.checkpoint.tokenizer is None:
            raise InputError(f"{self.checkpoint.folder}/tokenizer.json: no such file, and rows of text need it")
        return Vocabulary(self.checkpoint.tokenizer, self.checkpoint.named_tokens.get("eos_token"))

    @cached_property
    def template(self) -> ChatTemplate:
        checkpoint, options, vocabulary = self.checkpoint, self.options, self.vocabulary
        if checkpoint.template is None:
            raise InputError(
                f"{checkpoint.folder}: the checkpoint has no chat template. Give one with --template FILE."
            )
        variables: dict[str, Any] = dict(checkpoint.named_tokens)
        if options.effort is not None:
            variables["reasoning_effort"] = options.effort
        if options.earlier_reasoning:
            variables["preserve_thinking"] = options.earlier_reasoning == "keep"
        template = ChatTemplate(checkpoint.template, str(checkpoint.template_source), vocabulary, variables)
        for flag, given, variable in (
            ("--thinking on", options.thinking == "on", "enable_thinking"),
            ("--effort", options.effort is not None, "reasoning_effort"),
            ("--earlier-reasoning", options.earlier_reasoning, "preserve_thinking"),
        ):
            if given and variable not in template.reads:
                raise InputError(f"{flag}: {checkpoint.template_source} never reads `{variable}`. Leave the flag out.")
        return template

    def encode(self, row: Row) -> Outcome:
        if isinstance(row.value, BadRow):
            return Outcome(row.where, problem=row.value)
        try:
            content, columns = parse_row(row.value, self.options.columns)
            example, notes = self._fit(content)
            if example is not None:
                self._check_ids(int((example & (MASK_BIT - 1)).max()))
        except BadRow as problem:
            return Outcome(row.where, problem=problem)
        template = self.checkpoint.template if isinstance(content, Chat) else None
        return Outcome(row.where, example, None, notes, columns, zlib.crc32(template.encode()) if template else 0)

    def _fit(self, content: Chat | Text | Ids) -> tuple[Example | None, set[Note]]:
        limit = self.options.max_tokens
        whole = self._encode(content)
        if not count_targets(whole.example):
            return None, whole.notes | {Note.NO_TARGET}
        if len(whole.example) <= limit:
            return whole.example, whole.notes
        if self.options.overflow == "cut":
            if count_targets(whole.example[:limit]):
                return whole.example[:limit], whole.notes | {Note.CUT}
            return None, {Note.NO_ANSWER_FITS}
        if self.options.overflow == "drop" or not isinstance(content, Chat):
            return None, {Note.TOO_LONG}
        # A shorter chat may render differently, so the ends only say where to start trying.
        ends = [(turns, tokens) for turns, tokens in whole.answer_ends if turns < len(content.messages)]
        fitting = sum(tokens <= limit for _, tokens in ends)
        for turns, _ in reversed(ends[: fitting + 1]):
            try:
                shorter = self._encode(Chat(content.messages[:turns], content.tools))
            except BadRow:  # what is left is no chat, such as a greeting before the first question
                break
            if not count_targets(shorter.example):
                break
            if len(shorter.example) <= limit:
                return shorter.example, shorter.notes | {Note.TRIMMED}
        return None, {Note.NO_ANSWER_FITS}

    def _encode(self, content: Chat | Text | Ids) -> Encoded:
        if isinstance(content, Chat):
            encoded = self._encode_chat(content)
        elif isinstance(content, Text):
            encoded = self._encode_text(content.text)
        else:
            self._check_ids(min(content.ids, default=0), max(content.ids, default=0))
            encoded = Encoded(make_example(content.ids, content.labels))
        if self.options.loss == "all":
            encoded.example |= MASK_BIT
        return encoded

    def _check_ids(self, *ids: int) -> None:
        for token in ids:
            if not 0 <= token < self.checkpoint.vocab_size:
                detail = f"expected 0 to {self.checkpoint.vocab_size - 1} for this model, found {token}"
                raise BadRow("token id out of range", detail)

    def _encode_text(self, text: str) -> Encoded:
        check_characters(text)
        vocabulary, notes = self.vocabulary, set()
        if not text.strip():
            ids = []
        elif self.options.rendered_text:
            ids = vocabulary.encode(text).ids
        elif vocabulary.eos_id is None:
            raise InputError(
                f"{self.checkpoint.folder}/tokenizer_config.json: expected an eos_token, to end texts with"
            )
        else:
            ids = [*vocabulary.encode(vocabulary.escape(text), add_special_tokens=True).ids, vocabulary.eos_id]
            if vocabulary.control_token.search(text):
                notes.add(Note.CONTROL_TOKEN)
        return Encoded(make_example(ids, ids), notes)

    def _prepare(self, chat: Chat) -> tuple[Chat, set[Note]]:
        """Settles each answer's reasoning. A template that knows no reasoning gets think tags as ordinary text."""
        messages, notes = [], set()
        for message in chat.messages:
            if message["role"] == "assistant":
                if self.template.renders_reasoning:
                    message = with_reasoning_field(message)
                    if self.options.thinking == "off" and message["reasoning_content"]:
                        message["reasoning_content"] = ""
                        notes.add(Note.REASONING_OFF)
                    if has_stray_tag(message):
                        notes.add(Note.STRAY_TAG)
                if not message["content"].strip() and not message.get("tool_calls"):
                    message = {**message, "content": ""}
                    if message.get("weight", 1):
                        notes.add(Note.EMPTY_ANSWER)
                if any(None in call["function"]["arguments"].values() for call in message.get("tool_calls", [])):
                    notes.add(Note.NULL_ARGUMENT)
            messages.append(message)
        if chat.tools and "tools" not in self.template.reads:
            notes.add(Note.TOOLS_LOST)
        return Chat(messages, chat.tools), notes

    def _encode_chat(self, chat: Chat) -> Encoded:
        chat, notes = self._prepare(chat)
        thinking = self.options.thinking == "on" or any(turn.get("reasoning_content") for turn in chat.messages)
        text, answers = self.template.render_with_answers(chat, thinking and self.options.thinking != "off")
        notes |= losses_in_rendering(chat, answers)
        if self.vocabulary.had_control_token(text):
            notes.add(Note.CONTROL_TOKEN)

        encoding = self.vocabulary.encode(text)
        example = np.array(encoding.ids, dtype=np.uint32)

        def end_of(token: int) -> int:
            span = encoding.token_to_chars(token)
            assert span
            return span[1]

        def tokens_up_to(position: int) -> int:
            """How many tokens end at or before this character."""
            return bisect.bisect(range(len(example)), position, key=end_of)

        trained = [answer for answer in answers if chat.messages[answer.turn].get("weight", 1)]
        for answer in trained[-1:] if self.options.loss == "last" else trained:
            example[tokens_up_to(answer.start) : tokens_up_to(answer.end - 1) + 1] |= MASK_BIT
        return Encoded(example, notes, [(answer.turn + 1, tokens_up_to(answer.end)) for answer in answers])
