"""Turns a chat into examples, in which each answer has the context that the model will generate it in."""

import bisect
import json
from dataclasses import dataclass, field, replace
from typing import Any

import jinja2
import numpy as np
from tokenizers import Encoding

from chatdata.checkpoint import Checkpoint
from chatdata.conversation import Chat, Message, in_template_order, is_learned
from chatdata.errors import BadRow, InputError
from chatdata.notes import Note
from chatdata.options import Options
from chatdata.reasoning import CLOSE, has_stray_tag, with_reasoning_field, with_reasoning_inline
from chatdata.shards import MASK_BIT, Example, count_targets
from chatdata.template import Answer, ChatTemplate, cannot_locate
from chatdata.vocabulary import BREAK, Vocabulary
from chatdata.written_calls import with_written_calls_read

MAX_TEMPLATES = 64  # kept for rows that have settings of their own


@dataclass
class Encoded:
    examples: list[Example] = field(default_factory=list)
    settings: list[dict[str, Any]] = field(default_factory=list)  # of the template, for each example of a chat
    end_tokens: list[int] = field(default_factory=list)  # of the answers or texts that are taught


@dataclass
class Rendered:
    chat: Chat
    thinking: bool
    text: str
    answers: list[Answer]
    encoding: Encoding

    def tokens_up_to(self, position: int) -> int:
        """How many tokens end at or before this character."""

        def end_of(token: int) -> int:
            span = self.encoding.token_to_chars(token)
            assert span
            return span[1]

        return bisect.bisect(range(len(self.encoding)), position, key=end_of)


def learned_turns(chat: Chat) -> list[int]:
    return [turn for turn, one in enumerate(chat.messages) if one["role"] == "assistant" and is_learned(one)]


def losses_in_rendering(rendered: Rendered, taught: list[int], thinks_inline: bool) -> set[Note]:
    messages, parts = rendered.chat.messages, {answer.turn: answer.parts for answer in rendered.answers}
    checks = (
        ("reasoning_content", "text" if thinks_inline else "reasoning", taught, Note.REASONING_LOST),
        ("tool_calls", "call", range(len(messages)), Note.TOOLS_LOST),
        ("content", "text", taught, Note.TEXT_LOST),
    )
    return {
        note
        for key, part, turns, note in checks
        for turn in turns
        if messages[turn].get(key) and part not in parts.get(turn, ())
    }


def unlearned_spans(message: Message, answer: Answer, text: str) -> list[tuple[int, int]]:
    """Where the parts of an answer that get no loss lie in the rendered text."""
    unlearned, spans, words_end = message["unlearned"], [], answer.start
    for part, key in (("reasoning", "reasoning_content"), ("text", "content")):
        words, at = message.get(key, "").strip(), answer.parts.get(part)
        if not words or at is None:
            continue
        offset = unlearned.text.rfind(words) if part == "text" else unlearned.text.rpartition(CLOSE)[0].find(words)
        if not text.startswith(words, at) or (part == "text" and offset < 0):
            raise cannot_locate(
                f"turn {answer.turn + 1} has loss flags on parts, such as train_detail, and is rewritten"
            )
        words_end = at + len(words)
        if part == "reasoning" and unlearned.reasoning:
            spans.append((at, words_end))
        if offset >= 0:
            spans += [(max(at + a - offset, at), min(at + b - offset, words_end)) for a, b in unlearned.spans]
    return [*spans, (words_end, answer.end)] if unlearned.calls else spans


class ChatEncoder:
    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary, options: Options) -> None:
        if checkpoint.template is None:
            raise InputError(
                f"{checkpoint.folder}: the checkpoint has no chat template. Give one with --template FILE."
            )
        self.text, self.named_tokens = checkpoint.template, checkpoint.named_tokens
        self.vocabulary, self.options = vocabulary, options
        self.templates: dict[str, ChatTemplate] = {}
        self.settings: dict[str, Any] = {}  # those that flags give
        if options.effort is not None:
            self.settings["reasoning_effort"] = options.effort
        if options.earlier_reasoning:
            self.settings["preserve_thinking"] = options.earlier_reasoning == "keep"
        source = checkpoint.template_source
        try:
            self.template = ChatTemplate(self.text, vocabulary, self.named_tokens | self.settings)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"{source}: line {error.lineno} of the chat template: {error.message}") from None
        except BadRow as problem:
            raise InputError(f"{source}: the chat template cannot be used: {problem.detail}") from None
        for flag, given, variable in (
            ("--thinking on", options.thinking == "on", "enable_thinking"),
            ("--effort", options.effort is not None, "reasoning_effort"),
            ("--earlier-reasoning", options.earlier_reasoning, "preserve_thinking"),
        ):
            if given and variable not in self.template.reads:
                raise InputError(f"{flag}: {source} never reads `{variable}`. Leave the flag out.")

    def template_with(self, settings: dict[str, Any]) -> ChatTemplate:
        if not settings:
            return self.template
        key = json.dumps(settings, default=str, skipkeys=True)
        if key not in self.templates:
            if len(self.templates) == MAX_TEMPLATES:
                self.templates.clear()
            self.templates[key] = ChatTemplate(self.text, self.vocabulary, self.template.variables | settings)
        return self.templates[key]

    def start_row(self, given: dict[str, Any], notes: set[Note]) -> tuple["ChatRow", dict[str, Any]]:
        """For a row with these settings of its own. Also returns those that the template gets."""
        if given.keys() - self.template.reads:
            notes.add(Note.SETTING_LOST)
        settings = {name: value for name, value in given.items() if name in self.template.reads}
        thinking = {"on": True, "off": False}.get(self.options.thinking, settings.pop("enable_thinking", None))
        return ChatRow(self.template_with(settings), self.options, thinking, self.settings | settings, notes), settings

    def encode(self, chat: Chat, notes: set[Note]) -> Encoded:
        row, settings = self.start_row(chat.settings, notes)
        return row.encode(replace(chat, settings=settings))


@dataclass
class ChatRow:
    """The work on one row."""

    template: ChatTemplate
    options: Options
    thinking: bool | None  # None: on where there is reasoning
    settings: dict[str, Any]
    notes: set[Note]

    def encode(self, chat: Chat) -> Encoded:
        """The last example holds the whole chat. Each one before it ends with an answer that the next has rewritten."""
        chat, encoded = self.prepare(chat), Encoded()
        rendered = self.fit(chat, self.notes)
        too_long = False
        while rendered:
            too_long |= len(rendered.encoding) > self.options.max_tokens
            taught = self.turns_to_teach(rendered)
            rewritten = self.last_rewritten(rendered, taught)
            self.add_example(encoded, rendered, [turn for turn in taught if turn > rewritten])
            if rewritten < 0:
                break
            overflow: set[Note] = set()
            rendered = self.fit(chat.first(rewritten + 1), overflow)
            if overflow:
                self.notes.add(Note.EARLIER_TOO_LONG)
        encoded.examples.reverse()
        if len(encoded.examples) > 1:
            self.notes.add(Note.ANSWERS_APART)
        if encoded.examples and too_long:
            self.notes.add(Note.CUT)
        elif not encoded.examples and not self.notes & {Note.TOO_LONG, Note.NO_ANSWER_FITS}:
            too_long |= bool(self.notes & {Note.TRIMMED, Note.EARLIER_TOO_LONG})
            self.notes -= {Note.TRIMMED, Note.EARLIER_TOO_LONG}
            self.notes.add(Note.NO_ANSWER_FITS if too_long else Note.NO_TARGET)
        return encoded

    def prepare(self, chat: Chat) -> Chat:
        template, notes = self.template, self.notes
        chat = with_written_calls_read(chat, template.renders_calls and not self.options.keep_written_calls, notes)
        messages = in_template_order(chat.messages, not template.takes_two_system_turns, notes)
        if chat.tools and "tools" not in template.reads:
            notes.add(Note.TOOLS_LOST)
        return replace(chat, messages=[self.settle(one) if one["role"] == "assistant" else one for one in messages])

    def settle(self, answer: Message) -> Message:
        """Puts its reasoning where the template looks. One that knows no reasoning gets think tags as ordinary text."""
        original = answer["content"]
        if self.template.thinks:
            answer = with_reasoning_field(answer)
            if self.thinking is False and answer["reasoning_content"]:
                answer["reasoning_content"] = ""
                self.notes.add(Note.REASONING_OFF)
            if has_stray_tag(answer):
                self.notes.add(Note.STRAY_TAG)
        if not answer["content"].strip():
            answer = {**answer, "content": ""}
            if is_learned(answer) and not answer.get("tool_calls"):
                self.notes.add(Note.EMPTY_ANSWER)
        if any(None in call["function"]["arguments"].values() for call in answer.get("tool_calls", [])):
            self.notes.add(Note.NULL_ARGUMENT)
        return {**answer, "content": with_reasoning_inline(answer, original)} if self.template.thinks_inline else answer

    def render(self, chat: Chat) -> Rendered:
        thinking = self.thinking
        if thinking is None:
            thinking = any(turn.get("reasoning_content") for turn in chat.messages)
        if thinking and self.template.thinks_inline:  # no answer may teach the model to skip its think block
            block = self.template.empty_think_block
            messages = [
                {**turn, "content": block + turn["content"]} if turn.get("reasoning_content") == "" else turn
                for turn in chat.messages
            ]
            chat = replace(chat, messages=messages)
        text, answers = self.template.render_with_answers(chat, thinking)
        return Rendered(chat, thinking, text, answers, self.template.vocabulary.encode(text))

    def fit(self, chat: Chat, notes: set[Note]) -> Rendered | None:
        """As much of the chat as --overflow keeps. What is to be cut is still whole."""
        limit, whole = self.options.max_tokens, self.render(chat)
        if len(whole.encoding) <= limit or self.options.overflow == "cut":
            return whole
        if not learned_turns(chat) and self.options.loss != "all":
            return None
        if self.options.overflow == "drop":
            notes.add(Note.TOO_LONG)
            return None
        # A shorter chat may render differently, so the answers' ends only say where to start trying.
        fitting = [answer.turn for answer in whole.answers if whole.tokens_up_to(answer.end) <= limit]
        beyond = next((a.turn for a in whole.answers[len(fitting) :]), len(chat.messages))
        for turn in reversed(range(min(beyond + 1, len(chat.messages) - 1))):
            if chat.messages[turn]["role"] != "assistant":
                continue
            try:
                shorter = self.render(chat.first(turn + 1))
            except BadRow:  # what is left is no chat, such as a greeting before the first question
                break
            if len(shorter.encoding) <= limit:
                notes.add(Note.TRIMMED)
                return shorter
        notes.add(Note.NO_ANSWER_FITS)
        return None

    def turns_to_teach(self, rendered: Rendered) -> list[int]:
        turns = learned_turns(rendered.chat)[-1 if self.options.loss == "last" else 0 :]
        if len(rendered.encoding) <= self.options.max_tokens:
            return turns
        cut = (a.turn for a in rendered.answers if rendered.tokens_up_to(a.start) >= self.options.max_tokens)
        first_cut = next(cut, len(rendered.chat.messages))
        return [turn for turn in turns if turn < first_cut]

    def last_rewritten(self, rendered: Rendered, turns: list[int]) -> int:
        """The last of these answers that later turns have changed, or whose context they have; else -1."""
        if self.options.earlier_answers == "together" or self.options.loss == "all":
            return -1
        if not self.template.rewrites_history:
            return -1
        text = rendered.text.replace(BREAK, "")
        for turn in reversed(turns):
            if not self.template.is_as_generated(rendered.chat, turn, rendered.thinking, text):
                return turn
        return -1

    def add_example(self, encoded: Encoded, rendered: Rendered, taught: list[int]) -> None:
        example, end_tokens = np.array(rendered.encoding.ids, dtype=np.uint32), []
        answers = {answer.turn: answer for answer in rendered.answers}
        for answer in filter(None, map(answers.get, taught)):
            last, message = rendered.tokens_up_to(answer.end - 1), rendered.chat.messages[answer.turn]
            end_tokens.append(int(example[last]))
            example[rendered.tokens_up_to(answer.start) : last + 1] |= MASK_BIT
            for start, end in unlearned_spans(message, answer, rendered.text) if "unlearned" in message else ():
                example[rendered.tokens_up_to(start) : rendered.tokens_up_to(end)] &= MASK_BIT - 1
        if self.options.loss == "all":
            example |= MASK_BIT
        example = example[: self.options.max_tokens]
        self.notes |= losses_in_rendering(rendered, taught, self.template.thinks_inline)
        if not count_targets(example):
            return
        if self.template.vocabulary.had_control_token(rendered.text):
            self.notes.add(Note.CONTROL_TOKEN)
        if not self.template.answers_follow_prompt[rendered.thinking]:
            self.notes.add(Note.PROMPT_DIFFERS)
        mode = {"enable_thinking": rendered.thinking} if "enable_thinking" in self.template.reads else {}
        encoded.examples.append(example)
        encoded.settings.append(self.settings | mode)
        encoded.end_tokens += end_tokens
