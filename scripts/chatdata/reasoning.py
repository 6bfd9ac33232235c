"""Moves reasoning that is written into an answer's text to where templates expect it."""

from chatdata.conversation import Message
from chatdata.errors import BadRow

OPEN, CLOSE = "<think>", "</think>"


def split_reasoning(text: str) -> tuple[str, str] | None:
    """The reasoning and the rest, if the text starts with a think block or has only a block's closing tag."""
    opened = text.lstrip().startswith(OPEN)
    reasoning, closed, rest = (text.lstrip().removeprefix(OPEN) if opened else text).partition(CLOSE)
    if opened and not closed:
        raise BadRow("think block is not closed", f"an answer starts with {OPEN} and has no {CLOSE}")
    if not closed or (not opened and OPEN in reasoning):  # a pair of tags in mid-text is only mentioned
        return None
    return reasoning.strip(), rest.lstrip("\n")


def with_reasoning_field(message: Message) -> Message:
    """The answer with its reasoning in `reasoning_content`, even if empty, so that no template splits it again."""
    content = message["content"]
    reasoning = message.get("reasoning_content", "").strip().removeprefix(OPEN).removesuffix(CLOSE).strip()
    if (not reasoning or content.lstrip().startswith(OPEN)) and (split := split_reasoning(content)):
        inline, content = split
        if reasoning and inline and inline != reasoning:
            raise BadRow("reasoning given twice", "an answer has a think block and other `reasoning_content`. Keep one")
        reasoning = reasoning or inline
    return {**message, "content": content, "reasoning_content": reasoning}


def has_stray_tag(message: Message) -> bool:
    return any(tag in message[key] for tag in (OPEN, CLOSE) for key in ("content", "reasoning_content"))


def with_reasoning_inline(settled: Message, original: str) -> str:
    """The text of an answer from `with_reasoning_field`, for a template that expects its think block there."""
    if not settled["reasoning_content"]:
        return str(settled["content"])
    if original.lstrip().startswith(OPEN) and settled["reasoning_content"] in original:
        return original.lstrip()
    return f"{OPEN}\n{settled['reasoning_content']}\n{CLOSE}\n{settled['content']}"
