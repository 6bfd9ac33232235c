"""Text to ids, such that a control token counts only where the template wrote it.

The tokenizer finds control tokens in the raw text, and normalises what lies between them afterwards. So a control
token in users' text is broken with BREAK, which an added normaliser removes: its spelling is then encoded as text.
"""

import json
import re
from typing import Any

from tokenizers import Encoding, Tokenizer, normalizers

from chatdata.errors import BadRow

RESERVED = "\ufdd0\ufdef"  # two noncharacters, which Unicode keeps for a program's own use
BREAK = RESERVED + "\ufdd1"


def check_characters(text: str) -> None:
    if RESERVED in text:
        raise BadRow("reserved characters", "the text holds the noncharacters U+FDD0 U+FDEF. Remove them")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = ascii(text[max(error.start - 20, 0) : error.end + 20])
        detail = f"near {near}. If the file is not UTF-8, name its encoding, such as --encoding cp1252"
        raise BadRow("invalid Unicode", detail) from None


def matching_before_normalising(tokenizer: Tokenizer, spellings: set[str]) -> Tokenizer:
    """A copy that looks for these tokens in the raw text. Looking after BREAK is removed would find them again."""
    saved = json.loads(tokenizer.to_str())
    for token in saved["added_tokens"]:
        token["normalized"] &= token["content"] not in spellings
    return Tokenizer.from_str(json.dumps(saved))


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, eos_token: str | None) -> None:
        self.eos_id = tokenizer.token_to_id(eos_token) if eos_token else None
        added = tokenizer.get_added_tokens_decoder().values()
        control = [token for token in added if token.special or token.content == eos_token]
        if any(token.normalized for token in control):
            tokenizer = matching_before_normalising(tokenizer, {token.content for token in control})
        self.tokenizer = tokenizer
        spellings = sorted((token.content for token in control), key=len, reverse=True)
        self.control_token = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self.beginnings = tuple({spelling[:end] for spelling in spellings for end in range(1, len(spelling))})
        self.normalizer = tokenizer.normalizer or normalizers.Sequence([])
        self.mending_normalizer = normalizers.Sequence([normalizers.Replace(BREAK, ""), self.normalizer])

    def id_of(self, control_token: str) -> int:
        token = self.tokenizer.token_to_id(control_token)
        assert token is not None
        return token

    def escape(self, value: Any) -> Any:
        """A copy of a JSON value in which no string spells a control token, or can once the template adds to it."""
        if isinstance(value, str):
            text = self.control_token.sub(lambda match: match[0][0] + BREAK + match[0][1:], value)
            return text + BREAK if text.endswith(self.beginnings) else text
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def had_control_token(self, escaped: str) -> bool:
        """Whether `escape` broke a control token in this text."""
        return BREAK in escaped and len(self.control_token.findall(escaped)) < len(
            self.control_token.findall(escaped.replace(BREAK, ""))
        )

    def encode(self, text: str, add_special_tokens: bool = False) -> Encoding:
        if BREAK not in text:  # the usual case does not pay for the added normaliser
            return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        self.tokenizer.normalizer = self.mending_normalizer
        try:
            return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        finally:
            self.tokenizer.normalizer = self.normalizer
