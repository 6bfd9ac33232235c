"""Renders a chat with any template, and finds the text in it that the model would generate.

Each answer's reasoning, text and tool names get a mark, and the template is rendered once, so the marks show where
the answers went. An answer starts after the generation prompt before its first mark, and ends with the first
end-of-turn token after its last. Both are learned from the template, by rendering small chats.
"""

import json
import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.sandbox

from chatdata.errors import BadRow, InputError
from chatdata.forms import Chat
from chatdata.messages import Message
from chatdata.vocabulary import BREAK, RESERVED, Vocabulary, check_characters

MARK = re.compile(RESERVED + r"(\d+)(reasoning|text|call)\ufdd2")


@dataclass
class Answer:
    """Where the generated part of an assistant's turn lies in the text."""

    turn: int
    start: int
    end: int
    parts: set[str] = field(default_factory=set)  # which of reasoning, text and call the template rendered


class GenerationTag(jinja2.ext.Extension):
    """Accepts the `{% generation %}` blocks that some templates carry for transformers, and renders their bodies."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def make_environment() -> jinja2.Environment:
    """The dialect that chat templates are written for."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=refuse, strftime_now=datetime.now().strftime)
    return environment


def common_start(first: str, second: str) -> str:
    while not second.startswith(first):
        first = first[:-1]
    return first


def with_mark(text: str, turn: int, part: str) -> str:
    """The mark goes behind any leading white space, so that a template trims the text as it would have."""
    body = text.lstrip()
    return f"{text[: len(text) - len(body)]}{RESERVED}{turn}{part}\ufdd2{body}"


def mark_answer(message: Message, turn: int) -> Message:
    marked = dict(message)
    if message.get("reasoning_content"):
        marked["reasoning_content"] = with_mark(message["reasoning_content"], turn, "reasoning")
    if message.get("tool_calls"):
        marked["tool_calls"] = [
            {**call, "function": {**call["function"], "name": with_mark(call["function"]["name"], turn, "call")}}
            for call in message["tool_calls"]
        ]
    if message["content"].strip():
        marked["content"] = with_mark(message["content"], turn, "text")
    elif not message.get("tool_calls"):
        marked["content"] = with_mark("", turn, "text")
    return marked


class ChatTemplate:
    def __init__(self, text: str, source: str, vocabulary: Vocabulary, variables: dict[str, Any]) -> None:
        self.vocabulary, self.variables = vocabulary, variables
        environment = make_environment()
        try:
            tree = environment.parse(text.removeprefix("\ufeff"))
            self.reads = jinja2.meta.find_undeclared_variables(tree)
            self.template = environment.from_string(tree)
            self._study()
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"{source}: line {error.lineno} of the chat template: {error.message}") from None
        except BadRow as problem:
            raise InputError(f"{source}: the chat template cannot be used: {problem.detail}") from None

    def render(self, chat: Chat, thinking: bool, add_generation_prompt: bool = False) -> str:
        try:
            return self.template.render(
                self.variables,
                messages=chat.messages,
                tools=chat.tools or None,
                documents=None,
                enable_thinking=thinking,
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow("refused by the template", str(error)) from None

    def _study(self) -> None:
        """Learns what a server writes before an answer, and the tokens that end one."""
        question = {"role": "user", "content": "QUESTION"}
        answer = {"role": "assistant", "content": "ANSWER"}
        prompts, openings, endings = [], [], set()
        for thinking in (False, True):
            asked, prompted = (self.render(Chat([question]), thinking, add) for add in (False, True))
            prompts.append(prompted[len(common_start(asked, prompted)) :])
            pieces = re.split("QUESTION|ANSWER", self.render(Chat([question, answer] * 2), thinking))
            if len(pieces) != 5:
                raise BadRow("", "expected it to write the content of each turn once")
            openings += pieces[1::2]
            for after in pieces[2::2]:
                if not (ending := self.vocabulary.control_token.search(after)):
                    raise BadRow("", f"expected a special token after an answer, to stop at, found {after!r}")
                endings.add(ending[0])
        self.prompts = sorted(prompts, key=len, reverse=True)
        self.header = common_start(*prompts)  # as much of the prompt as stands before every answer
        while not all(self.header in opening for opening in openings):
            self.header = self.header[:-1]
        self.ending = re.compile("|".join(map(re.escape, sorted(endings))))
        reasoned = Chat([question, {**answer, "reasoning_content": "REASONING"}])
        self.renders_reasoning = "REASONING" in self.render(reasoned, thinking=True)

    def render_with_answers(self, chat: Chat, thinking: bool) -> tuple[str, list[Answer]]:
        """The text, in which users' control tokens are broken, and its answers in order."""
        plain = self.render(chat, thinking)
        check_characters(plain)
        messages = [
            mark_answer(message, turn) if message["role"] == "assistant" else message
            for turn, message in enumerate(self.vocabulary.escape(chat.messages))
        ]
        pieces = MARK.split(self.render(Chat(messages, self.vocabulary.escape(chat.tools)), thinking))
        text = "".join(pieces[::3])
        if text.replace(BREAK, "") != plain:
            raise BadRow("answers cannot be located", "the template rewrites an answer, so its mask would be a guess")

        answers: dict[int, Answer] = {}
        position = 0
        for before, turn, part in zip(pieces[::3], map(int, pieces[1::3]), pieces[2::3], strict=False):
            position += len(before)
            answer = answers.setdefault(turn, Answer(turn, position, position))
            answer.end = position
            answer.parts.add(part)
        found = list(answers.values())
        for index, answer in enumerate(found):
            answer.start = self._start(text, found[index - 1].end if index else 0, answer)
            answer.end = self._end(text, answer, found[index + 1].start if index + 1 < len(found) else len(text))
        return text, found

    def _start(self, text: str, earliest: int, answer: Answer) -> int:
        # Only the template's own text stands between a header and the first mark, so the nearest header is the one.
        header = text.rfind(self.header, earliest, answer.start)
        if header < 0 or (not self.header and answer.parts == {"call"}):
            raise BadRow("answers cannot be located", f"turn {answer.turn + 1} does not follow a generation prompt")
        # The longer prompt is the one with an empty think block, which gets no loss in either mode.
        supplied = next((prompt for prompt in self.prompts if text.startswith(prompt, header, answer.start)), None)
        return header + len(supplied or self.header)

    def _end(self, text: str, answer: Answer, latest: int) -> int:
        ending = self.ending.search(text, answer.end, latest)
        if "call" in answer.parts and not ending:  # some templates end a call with a token of its own
            ending = self.vocabulary.control_token.search(text, answer.end, latest)
        if not ending:
            raise BadRow("answers cannot be located", f"the template does not end turn {answer.turn + 1}")
        return ending.end()
