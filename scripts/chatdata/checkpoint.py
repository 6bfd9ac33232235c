"""What data preparation reads from a model's folder: the tokenizer, the template and the vocabulary's size."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from chatdata.errors import InputError


@dataclass
class Checkpoint:
    folder: Path
    vocab_size: int
    max_positions: int | None
    tokenizer: Tokenizer | None
    tokenizer_hash: int
    named_tokens: dict[str, str]  # `eos_token`, `bos_token` and the like, which templates may use
    template: str | None
    template_source: Path
    template_is_given: bool  # with --template


def read_text(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8")
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def read_settings(path: Path) -> dict[str, Any]:
    """A JSON object, which is empty if the file is absent."""
    if not path.exists():
        return {}
    try:
        settings = json.loads(read_text(path).removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: invalid JSON: {error}. Download the model again.") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path}: expected a JSON object. Download the model again.")
    return settings


def load_tokenizer(path: Path, settings: dict[str, Any]) -> tuple[Tokenizer, int]:
    text = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library has no narrower type
        raise InputError(f"{path}: not a tokenizer: {error}. Download the model again.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # Some releases list their last added tokens only in tokenizer_config.json.
    listed = {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
    for number, token in sorted(listed.items()):
        if tokenizer.token_to_id(token["content"]) is None:
            keys = ("single_word", "lstrip", "rstrip", "normalized", "special")
            tokenizer.add_tokens([AddedToken(token["content"], **{key: token[key] for key in keys if key in token})])
        if (found := tokenizer.token_to_id(token["content"])) != number:
            raise InputError(
                f"{path}: expected id {number} for {token['content']}, as in tokenizer_config.json, found {found}. "
                "The two files must come from one model."
            )
    return tokenizer, zlib.crc32(text.encode())


def find_template(folder: Path) -> tuple[str | None, Path]:
    path = folder / "chat_template.jinja"
    if path.exists():
        return read_text(path), path
    for path in (folder / "tokenizer_config.json", folder / "chat_template.json"):
        template = read_settings(path).get("chat_template")
        if isinstance(template, list):
            template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
        if isinstance(template, str):
            return template, path
    return None, folder


def read_checkpoint(folder: Path, template_file: Path | None) -> Checkpoint:
    config = read_settings(folder / "config.json")
    settings = read_settings(folder / "tokenizer_config.json")
    tokenizer, tokenizer_hash = None, 0
    if (folder / "tokenizer.json").exists():
        tokenizer, tokenizer_hash = load_tokenizer(folder / "tokenizer.json", settings)
    vocab_size = config.get("text_config", config).get("vocab_size") or (tokenizer and tokenizer.get_vocab_size())
    if not isinstance(vocab_size, int) or not 0 < vocab_size <= 1 << 31:
        raise InputError(f"--model {folder}: expected a tokenizer.json, or a config.json with a vocab_size")
    named = read_settings(folder / "special_tokens_map.json") | {key: value for key, value in settings.items() if value}
    named_tokens = {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in named.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    template = (read_text(template_file), template_file) if template_file else find_template(folder)
    positions = config.get("text_config", config).get("max_position_embeddings")
    positions = positions if isinstance(positions, int) else None
    return Checkpoint(
        folder, vocab_size, positions, tokenizer, tokenizer_hash, named_tokens, *template, bool(template_file)
    )


def load_checkpoint(folder: Path, template_file: Path | None = None) -> Checkpoint:
    if not folder.is_dir():
        raise InputError(f"--model {folder}: no such folder. Fetch a model with scripts/download.sh NAME DIR.")
    try:
        return read_checkpoint(folder, template_file)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"--model {folder}: config.json or the tokenizer's settings are malformed ({error!r}). "
            "Download the model again."
        ) from None
