"""Turns a pair of chats into two examples. Each is tokenized whole, and they agree up to their first target."""

from dataclasses import replace

import numpy as np

from chatdata.chat_encoder import ChatEncoder, Encoded, Rendered
from chatdata.conversation import Chat, Message
from chatdata.notes import Note
from chatdata.shards import MASK_BIT, Example, count_targets

ASKING_ROLES = ("user", "system")


def prompt_turns(chosen: list[Message], rejected: list[Message]) -> int | None:
    """How many turns the two share before both begin an answer. None if they part at a question."""

    def said(turn: Message) -> Message:
        return {key: value for key, value in turn.items() if key not in ("weight", "unlearned")}

    shared = 0
    while shared < min(len(chosen), len(rejected)) and said(chosen[shared]) == said(rejected[shared]):
        shared += 1
    both = chosen, rejected
    if any(turn["role"] in ASKING_ROLES for turns in both for turn in turns[shared : shared + 1]):
        return None
    # Where one ends first, or they part at a tool's result, the answer before that belongs to both. One before the
    # last question is part of the prompt.
    asked = max((turn for turn in range(shared) if chosen[turn]["role"] in ASKING_ROLES), default=0)
    starts = reversed(range(asked, min(shared + 1, *map(len, both))))
    return next((turn for turn in starts if all(turns[turn]["role"] == "assistant" for turns in both)), shared)


def with_prompt_unlearned(chat: Chat, turns: int) -> Chat:
    prompt = [{**turn, "weight": 0} for turn in chat.messages[:turns]]
    return replace(chat, messages=prompt + chat.messages[turns:])


def start_together(members: list[Example], rendered: list[Rendered], turn: int) -> bool:
    """Gives loss to all that follows the tokens which the two prompts share. Returns false if they are not one prompt.

    Where one member thinks and the other does not, the second's empty think block is part of its answer.
    """
    starts = [next((a.start for a in one.answers if a.turn >= turn), 0) for one in rendered]
    prompts = [one.text[:start] for one, start in zip(rendered, starts, strict=True)]
    if not max(prompts, key=len).startswith(min(prompts, key=len)):
        return False
    ends = [one.tokens_up_to(start) for one, start in zip(rendered, starts, strict=True)]
    chosen, rejected = (member[: min(ends)] for member in members)
    first = int(np.append(np.flatnonzero(chosen != rejected), min(ends))[0])
    for member, end in zip(members, ends, strict=True):
        member[first:end] |= MASK_BIT
    return True


def fault_of(members: list[Example], max_tokens: int) -> Note | None:
    """A pair is never cut: that could leave two equal members, or an answer with no end."""
    if sum(map(len, members)) > max_tokens:
        return Note.PAIR_TOO_LONG
    if len(members) < 2 or not all(map(count_targets, members)):
        return Note.MEMBER_WITHOUT_TARGET
    chosen, rejected = (member & (MASK_BIT - 1) for member in members)
    return Note.EQUAL_MEMBERS if np.array_equal(chosen, rejected) else None


def encode_chats(encoder: ChatEncoder, chats: tuple[Chat, Chat], notes: set[Note]) -> Encoded:
    row, settings = encoder.start_row(chats[0].settings, notes)
    chosen, rejected = (row.prepare(replace(chat, settings=settings)) for chat in chats)
    turns = prompt_turns(chosen.messages, rejected.messages)
    if turns is None or chosen.tools != rejected.tools or chats[0].settings != chats[1].settings:
        notes.add(Note.PROMPTS_DIFFER)
        return Encoded()
    if row.thinking is None:
        row.thinking = any(turn.get("reasoning_content") for turn in chosen.messages + rejected.messages)
    rendered = [row.render(with_prompt_unlearned(chat, turns)) for chat in (chosen, rejected)]
    if sum(len(one.encoding) for one in rendered) > row.options.max_tokens:
        notes.add(Note.PAIR_TOO_LONG)
        return Encoded()
    # A chat gives such an answer an example of its own, but a member is one example.
    if any(row.last_rewritten(one, row.turns_to_teach(one)) >= 0 for one in rendered):
        notes.add(Note.MEMBER_REWRITTEN)
        return Encoded()
    encoded = Encoded()
    for one in rendered:
        row.add_example(encoded, one, row.turns_to_teach(one))
    if fault := fault_of(encoded.examples, row.options.max_tokens):
        notes.add(fault)
        return Encoded()
    is_taught = all(row.turns_to_teach(one)[0] == turns for one in rendered)
    if is_taught and not start_together(encoded.examples, rendered, turns):
        notes.add(Note.PROMPTS_DIFFER)
        return Encoded()
    if not any(turn["content"].strip() for turn in chosen.messages[:turns] if turn["role"] == "user"):
        notes.add(Note.EMPTY_QUESTION)
    return encoded
