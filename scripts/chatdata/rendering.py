"""The shards' record of how they were rendered, which the export follows. docs/formats.md describes it."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from chatdata.conversation import Chat
from chatdata.encoder import Encoder, Outcome
from chatdata.errors import BadRow
from chatdata.template import ANSWER, QUESTION, REASONED, SYSTEM, TOOLS, ChatTemplate

SAMPLES = [Chat([QUESTION]), Chat([QUESTION, REASONED, QUESTION, ANSWER, QUESTION]), Chat([SYSTEM, QUESTION], TOOLS)]


def prompts(template: ChatTemplate, variables: dict[str, Any]) -> list[str | None]:
    def prompt(chat: Chat) -> str | None:
        try:
            return template.render_with(variables, chat, add_generation_prompt=True)
        except BadRow:
            return None

    return list(map(prompt, SAMPLES))


@dataclass
class Rendering:
    """Gathered from the training examples."""

    encoder: Encoder
    settings: dict[str, Any] | None = None  # those that all chats share; None until there is a chat
    thinking_modes: set[bool] = field(default_factory=set)
    answer_ends: Counter[int] = field(default_factory=Counter)
    text_ends: Counter[int] = field(default_factory=Counter)

    @property
    def has_template(self) -> bool:
        """--template counts even for rows that were rendered or tokenized elsewhere."""
        checkpoint = self.encoder.checkpoint
        return self.settings is not None or (checkpoint.template_is_given and checkpoint.tokenizer is not None)

    def add(self, outcome: Outcome) -> None:
        (self.answer_ends if outcome.settings else self.text_ends).update(outcome.end_tokens)
        for settings in outcome.settings:
            shared = settings if self.settings is None else self.settings
            self.settings = {name: value for name, value in shared.items() if settings.get(name) == value}
            if "enable_thinking" in settings:
                self.thinking_modes.add(settings["enable_thinking"])

    def defaults(self) -> dict[str, Any]:
        """The shared settings without which the template would write another prompt."""
        template, named = self.encoder.chats.template, self.encoder.checkpoint.named_tokens
        shared = {name: value for name, value in (self.settings or {}).items() if isinstance(value, str | int)}
        trained = prompts(template, named | shared)
        return {
            name: value
            for name, value in shared.items()
            if prompts(template, named | {other: shared[other] for other in shared if other != name}) != trained
        }

    def record(self) -> bytes:
        """Empty if nothing is known, as for rows of ids."""
        record: dict[str, Any] = {}
        ends = [token for token, _ in self.answer_ends.most_common() + self.text_ends.most_common()]
        if self.has_template:
            record["template"] = self.encoder.checkpoint.template
            record["thinking"] = self.thinking()
            record["defaults"] = self.defaults()
            if not self.answer_ends:
                ends.insert(0, self.encoder.vocabulary.id_of(self.encoder.chats.template.end_token))
        if ends:
            spell = self.encoder.vocabulary.tokenizer.id_to_token
            record["end_tokens"] = [{"id": token, "text": spell(token)} for token in dict.fromkeys(ends)]
        return json.dumps(record, indent=1).encode() if record else b""

    def lines(self) -> list[str]:
        """For the summary."""
        if self.thinking() == "mixed":
            return ["thinking: on in some chats and off in others, so the export keeps the template's default"]
        return (
            [f"thinking: {self.thinking()} in every chat, and so by default in the export"] if self.thinking() else []
        )

    def thinking(self) -> str | None:
        names = ["on" if mode else "off" for mode in self.thinking_modes]
        return "mixed" if len(names) > 1 else next(iter(names), None)
