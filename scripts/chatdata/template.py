"""Renders a chat with any template, and finds the text in it that the model would generate.

Each answer's reasoning, text and tool names get a mark, and the template is rendered once, so the marks show where
the answers went. An answer starts after the generation prompt before its first mark, and ends with the first
end-of-turn token after its last. Both are learned from the template, by rendering small chats. Tools' results get a
mark at each end, and no answer may reach into one.
"""

import bisect
import contextlib
import functools
import json
import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.sandbox

from chatdata.conversation import Chat, Message
from chatdata.errors import BadRow
from chatdata.reasoning import CLOSE, OPEN
from chatdata.tools import make_call
from chatdata.vocabulary import BREAK, RESERVED, Vocabulary, check_characters

MARK = re.compile(RESERVED + r"(\d+)(reasoning|text|call|result)\ufdd2")
DICT_ATTRIBUTES = frozenset(dir(dict))

# The turns of the small chats.
SYSTEM: Message = {"role": "system", "content": "SYSTEM"}
QUESTION: Message = {"role": "user", "content": "QUESTION"}
ANSWER: Message = {"role": "assistant", "content": "ANSWER"}
REASONED: Message = {**ANSWER, "reasoning_content": "REASONING"}
REASONED_INLINE: Message = {**ANSWER, "content": f"{OPEN}\nREASONING\n{CLOSE}\nANSWER"}
CALL: Message = {**ANSWER, "content": "", "tool_calls": [{**make_call("CALLED", {"key": "value"}), "id": "123456789"}]}
RESULT: Message = {"role": "tool", "content": "RESULT", "name": "CALLED", "tool_call_id": "123456789"}
TOOL = {"name": "TOOL", "description": "A tool.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": TOOL}]


@dataclass
class Answer:
    """Where the generated part of an assistant's turn lies in the text."""

    turn: int
    start: int
    end: int
    parts: dict[str, int] = field(default_factory=dict)  # where the template put its reasoning, text and first call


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


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """`turn.role` is most of what a template does, and Jinja gets to the key only by way of an exception."""
        if type(obj) is dict and attribute in obj and attribute not in DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)


def make_environment() -> jinja2.Environment:
    """The dialect that chat templates are written for."""
    environment = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols])
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=refuse, strftime_now=datetime.now().strftime)
    return environment


@functools.lru_cache(maxsize=4)
def compiled(text: str) -> tuple[jinja2.Template, set[str]]:
    """The template, and the variables that it reads."""
    environment = make_environment()
    tree = environment.parse(text.removeprefix("\ufeff"))
    reads = jinja2.meta.find_undeclared_variables(tree)
    template = environment.from_string(tree)
    template.globals = dict(template.globals)  # each rendering copies them, and a ChainMap is slow to copy
    return template, reads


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


def mark_turn(message: Message, turn: int) -> Message:
    if message["role"] == "assistant":
        return mark_answer(message, turn)
    if message["role"] != "tool" or not (body := message["content"].rstrip()):
        return message
    closing = with_mark("", turn, "result") + message["content"][len(body) :]
    return {**message, "content": with_mark(body, turn, "result") + closing}


def cannot_locate(detail: str) -> BadRow:
    return BadRow("answers cannot be located", detail)


class ChatTemplate:
    """A template with the values of its variables, but for `enable_thinking`."""

    def __init__(self, text: str, vocabulary: Vocabulary, variables: dict[str, Any]) -> None:
        self.vocabulary, self.variables = vocabulary, variables
        self.template, self.reads = compiled(text)
        self.wants_null = False  # as the content of an answer that is calls alone
        self._study_answers()
        self._study_reasoning()
        self._study_tools()
        self.takes_two_system_turns = self._sample([SYSTEM, SYSTEM, QUESTION]).count("SYSTEM") == 2

    def render_with(self, variables: dict[str, Any], chat: Chat, add_generation_prompt: bool = False) -> str:
        messages = chat.messages
        if self.wants_null:
            messages = [{**m, "content": m["content"] or None} if m.get("tool_calls") else m for m in messages]
        try:
            return self.template.render(
                {"documents": None, **variables},
                messages=messages,
                tools=chat.tools or None,
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow("refused by the template", str(error)) from None

    def render(self, chat: Chat, thinking: bool, add_generation_prompt: bool = False) -> str:
        return self.render_with({**self.variables, "enable_thinking": thinking}, chat, add_generation_prompt)

    # ------------------------------------------------------------------------------------------------------------------
    # What small chats show of the template

    def _sample(self, messages: list[Message], thinking: bool = True, add_generation_prompt: bool = False) -> str:
        """Empty if the template refuses such a chat."""
        with contextlib.suppress(BadRow):
            return self.render(Chat(messages), thinking, add_generation_prompt)
        return ""

    def _study_answers(self) -> None:
        """Learns what a server writes before an answer, and the tokens that end one."""
        prompts, openings, endings = [], [], set()
        for thinking in (False, True):
            asked, prompted = (self.render(Chat([QUESTION]), thinking, add) for add in (False, True))
            prompts.append(prompted[len(common_start(asked, prompted)) :])
            pieces = re.split("QUESTION|ANSWER", self.render(Chat([QUESTION, ANSWER] * 2), thinking))
            if len(pieces) != 5:
                raise BadRow("refused by the template", "expected it to write the content of each turn once")
            openings += pieces[1::2]
            for after in pieces[2::2]:
                if not (ending := self.vocabulary.control_token.search(after)):
                    detail = f"expected a special token after an answer, to stop at, found {after!r}"
                    raise BadRow("refused by the template", detail)
                endings.add(ending[0])
                self.end_token, self.tail = ending[0], after[ending.end() :]  # of a chat's last answer
        self.prompts = sorted(prompts, key=len, reverse=True)
        self.header = common_start(*prompts)  # as much of the prompt as stands before every answer
        while not all(self.header in opening for opening in openings):
            self.header = self.header[:-1]
        self.empty_think_block = prompts[0][len(self.header) :] if CLOSE in prompts[0] else ""
        self.ending = re.compile("|".join(map(re.escape, sorted(endings))))

    def _study_reasoning(self) -> None:
        in_field = "REASONING" in self.render(Chat([QUESTION, REASONED]), thinking=True)
        keeps_inline = "REASONING" in self._sample([QUESTION, REASONED_INLINE])
        self.thinks = in_field or not keeps_inline or "enable_thinking" in self.reads or OPEN in self.prompts[0]
        self.thinks_inline = self.thinks and keeps_inline and not in_field  # it leaves the block to the answer's text
        reasoned = REASONED_INLINE if self.thinks_inline else REASONED
        self.answers_follow_prompt = {
            thinking: self._sample([QUESTION, answer], thinking).startswith(self._sample([QUESTION], thinking, True))
            for thinking, answer in ((False, ANSWER), (True, reasoned))
        }

    def _study_tools(self) -> None:
        if "CALLED" not in self._sample([QUESTION, CALL]):
            self.wants_null = True
        self.renders_calls = "CALLED" in self._sample([QUESTION, CALL])
        self.wants_null &= self.renders_calls
        prompted = (self._sample([QUESTION, CALL, RESULT], thinking, True) for thinking in (False, True))
        self.prompts_after_result = [text.rpartition("RESULT")[2] for text in prompted if "RESULT" in text]

    @functools.cached_property
    def rewrites_history(self) -> bool:
        """Whether an answer, or what precedes it, can change once more turns follow."""
        traces = [
            [QUESTION, answer, QUESTION, answer, answer, QUESTION] for answer in (ANSWER, REASONED, REASONED_INLINE)
        ]
        traces += [[*turns[:4], QUESTION] for turns in traces]  # for templates whose turns must alternate
        traces += [[QUESTION, call, RESULT, ANSWER, QUESTION] for call in (CALL, {**REASONED, **CALL})]
        chats = [Chat([*start, *turns], tools) for turns in traces for start, tools in (([], []), ([SYSTEM], TOOLS))]
        for chat in chats:
            answers = [turn for turn, message in enumerate(chat.messages) if message["role"] == "assistant"]
            for thinking in (False, True):
                with contextlib.suppress(BadRow):
                    text = self.render(chat, thinking)
                    if not all(self.is_as_generated(chat, turn, thinking, text) for turn in answers):
                        return True
        return False

    def is_as_generated(self, chat: Chat, turn: int, thinking: bool, text: str) -> bool:
        """Whether `text`, the whole chat's, has this answer and its context as they are when it is the latest turn."""
        if turn + 1 == len(chat.messages):
            return True
        try:
            return text.startswith(self.render(chat.first(turn + 1), thinking).removesuffix(self.tail))
        except BadRow:  # such as a greeting before the first question, which no server would ask for
            return True

    # ------------------------------------------------------------------------------------------------------------------
    # Finding the answers

    def render_with_answers(self, chat: Chat, thinking: bool) -> tuple[str, list[Answer]]:
        """The text, in which users' control tokens are broken, and its answers in order."""
        plain = self.render(chat, thinking)
        check_characters(plain)
        escape = self.vocabulary.escape
        marked = Chat(
            [mark_turn(message, turn) for turn, message in enumerate(escape(chat.messages))], escape(chat.tools)
        )
        variables = {**self.variables, **escape(chat.settings), "enable_thinking": thinking}
        pieces = MARK.split(self.render_with(variables, marked))
        text = "".join(pieces[::3])
        if text.replace(BREAK, "") != plain:
            raise cannot_locate("the template rewrites an answer or a tool's result, so the mask would be a guess")

        answers: dict[int, Answer] = {}
        position, result_marks = 0, []
        for before, turn, part in zip(pieces[::3], map(int, pieces[1::3]), pieces[2::3], strict=False):
            position += len(before)
            if part == "result":
                result_marks.append(position)
                continue
            answer = answers.setdefault(turn, Answer(turn, position, position))
            answer.end = position
            answer.parts.setdefault(part, position)
        found = list(answers.values())
        limits = [0, *result_marks, len(text)]
        for index, answer in enumerate(found):
            after = bisect.bisect(result_marks, answer.start) + 1
            earliest = max(found[index - 1].end if index else 0, limits[after - 1])
            latest = min(found[index + 1].start if index + 1 < len(found) else len(text), limits[after])
            follows_result = answer.turn > 0 and chat.messages[answer.turn - 1]["role"] == "tool"
            answer.start = self._start(text, earliest, answer, follows_result)
            answer.end = self._end(text, answer, latest)
        return text, found

    def _start(self, text: str, earliest: int, answer: Answer, follows_result: bool) -> int:
        # Only the template's own text stands between a header and the first mark, so the nearest header is the one.
        header = text.rfind(self.header, earliest, answer.start)
        if header >= 0 and (self.header or list(answer.parts) != ["call"]):
            # The longer prompt is the one with an empty think block, which gets no loss in either mode.
            last = None if self.thinks_inline else answer.start
            supplied = next((prompt for prompt in self.prompts if text.startswith(prompt, header, last)), None)
            return header + len(supplied or self.header)
        for prompt in self.prompts_after_result if follows_result else ():  # some templates go on with no header
            if (found := text.find(prompt, earliest, answer.start)) >= 0:
                return found + len(prompt)
        raise cannot_locate(f"the template writes no generation prompt before turn {answer.turn + 1}")

    def _end(self, text: str, answer: Answer, latest: int) -> int:
        ending = self.ending.search(text, answer.end, latest)
        if "call" in answer.parts and not ending:  # some templates end a call with a token of its own
            ending = self.vocabulary.control_token.search(text, answer.end, latest)
        if not ending:
            raise cannot_locate(f"the template does not end turn {answer.turn + 1}")
        return ending.end()
