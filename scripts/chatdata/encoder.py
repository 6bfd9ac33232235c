"""Turns one row into its examples, and says what had to be done to it."""

from dataclasses import dataclass, field
from functools import cached_property

from chatdata.chat_encoder import ChatEncoder, Encoded
from chatdata.checkpoint import Checkpoint
from chatdata.conversation import Chat, Ids, Text
from chatdata.errors import BadRow, InputError
from chatdata.forms import parse_row
from chatdata.notes import Findings, Note
from chatdata.options import Options
from chatdata.pair_encoder import encode_chats, fault_of
from chatdata.pair_forms import Pair, parse_pair
from chatdata.rows import Row
from chatdata.shards import MASK_BIT, Example, count_targets, make_example
from chatdata.vocabulary import Vocabulary, check_characters


@dataclass
class Outcome(Encoded, Findings):
    """It has no examples if the row is bad or dropped. Those of a pair are its chosen and its rejected member."""

    where: str = ""
    problem: BadRow | None = None
    columns: dict[str, bool] = field(default_factory=dict)  # and whether each was used


class Encoder:
    """The tokenizer and the template are set up on first use, since rows of ids need neither."""

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        self.checkpoint, self.options = checkpoint, options

    @cached_property
    def vocabulary(self) -> Vocabulary:
        if self.checkpoint.tokenizer is None:
            raise InputError(f"{self.checkpoint.folder}/tokenizer.json: no such file, and text and templates need it")
        return Vocabulary(self.checkpoint.tokenizer, self.checkpoint.named_tokens.get("eos_token"))

    @cached_property
    def chats(self) -> ChatEncoder:
        return ChatEncoder(self.checkpoint, self.vocabulary, self.options)

    def encode(self, row: Row) -> Outcome:
        if isinstance(row.value, BadRow):
            return Outcome(where=row.where, problem=row.value)
        findings = Findings({row.note} if row.note else set())
        try:
            parse = parse_pair if self.options.pairs else parse_row
            content, columns = parse(row.value, self.options.columns, findings)
            encoded = self._encode(content, findings.notes)
            self._check_ids(*(int((example & (MASK_BIT - 1)).max()) for example in encoded.examples))
        except BadRow as problem:
            return Outcome(where=row.where, problem=problem)
        positions = self.checkpoint.max_positions
        if positions and any(len(example) > positions for example in encoded.examples):
            findings.notes.add(Note.PAST_POSITIONS)
        return Outcome(**vars(findings), **vars(encoded), where=row.where, columns=columns)

    def _encode(self, content: Chat | Text | Ids | Pair | None, notes: set[Note]) -> Encoded:
        if content is None:
            notes.add(Note.BAD_ANSWER)
            return Encoded()
        if isinstance(content, tuple):
            return self._encode_pair(content, notes)
        if isinstance(content, Chat):
            return self.chats.encode(content, notes)
        encoded = self._encode_text(content, notes) if isinstance(content, Text) else self._encode_ids(content, notes)
        fitted = [
            piece for example in encoded.examples or [make_example([], [])] for piece in self._fit(example, notes)
        ]
        return Encoded(fitted, [], encoded.end_tokens)

    def _encode_pair(self, pair: Pair, notes: set[Note]) -> Encoded:
        if isinstance(pair[0], Chat) and isinstance(pair[1], Chat):
            return encode_chats(self.chats, (pair[0], pair[1]), notes)
        members = [one for ids in pair if isinstance(ids, Ids) for one in self._encode_ids(ids, notes).examples]
        if fault := fault_of(members, self.options.max_tokens):
            notes.add(fault)
        elif any(count_targets(member) == len(member) - 1 > 1 for member in members):
            notes.add(Note.PROMPT_TAUGHT)
        return Encoded([] if fault else members)

    def _fit(self, example: Example, notes: set[Note]) -> list[Example]:
        """For what has no turns."""
        limit = self.options.max_tokens
        if not count_targets(example):
            notes.add(Note.NO_TARGET)
        elif len(example) <= limit:
            return [example]
        elif self.options.overflow == "cut":
            notes.add(Note.CUT if count_targets(example[:limit]) else Note.NO_ANSWER_FITS)
            return [example[:limit]] if count_targets(example[:limit]) else []
        elif self.options.overflow == "drop" or count_targets(example) < len(example) - 1:
            notes.add(Note.TOO_LONG)  # ids with a mask are a chat, whose answers need their context
        else:
            # Nothing predicts an example's first token, so each piece starts with the last token of the one before.
            pieces = [example[first : first + limit].copy() for first in range(0, len(example) - 1, limit - 1)]
            for piece in pieces[1:]:
                piece[0] &= MASK_BIT - 1
            notes.add(Note.SPLIT)
            return pieces
        return []

    def _check_ids(self, *ids: int) -> None:
        for token in ids:
            if not 0 <= token < self.checkpoint.vocab_size:
                detail = f"expected 0 to {self.checkpoint.vocab_size - 1} for this model, found {token}"
                raise BadRow("token id out of range", detail)

    def _encode_ids(self, content: Ids, notes: set[Note]) -> Encoded:
        for ids in content.ids:
            self._check_ids(min(ids, default=0), max(ids, default=0))
        if len(content.ids) > 1:
            notes.add(Note.UNPACKED)
        labels = content.ids if self.options.loss == "all" else content.labels
        return Encoded(list(map(make_example, content.ids, labels)))

    def _encode_text(self, content: Text, notes: set[Note]) -> Encoded:
        text, vocabulary = content.text, self.vocabulary
        check_characters(text)
        if not text.strip():
            return Encoded()
        if self.options.rendered_text:
            ids = vocabulary.encode(text).ids
            end = text.rstrip()
            last = [token for token in set(vocabulary.control_token.findall(text)) if end.endswith(token)]
            return Encoded([make_example(ids, ids)], [], list(map(vocabulary.id_of, last)))
        if vocabulary.eos_id is None:
            raise InputError(
                f"{self.checkpoint.folder}/tokenizer_config.json: expected an eos_token, to end texts with"
            )
        if vocabulary.control_token.search(text):
            notes.add(Note.CONTROL_TOKEN)
        ending = [vocabulary.eos_id] if content.ends else []
        ids = vocabulary.encode(vocabulary.escape(text), add_special_tokens=True).ids + ending
        return Encoded([make_example(ids, ids)], [], ending)
