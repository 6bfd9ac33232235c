"""A small byte-level tokenizer with a chat template, for demos and tests that have no checkpoint.

scripts/python.sh -m chatdata.tiny_tokenizer DIR [TEXT_FILE]...
"""

import json
import sys
from collections.abc import Iterable
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKUP_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
TEMPLATE = Path(__file__).with_name("tiny_template.jinja")


def write_tiny_tokenizer(folder: Path, texts: Iterable[str] = (), vocab_size: int = 512) -> int:
    """Writes tokenizer.json, tokenizer_config.json and chat_template.jinja, and returns the number of ids.

    The ids are the 256 bytes, the merges learned from `texts`, then the 9 added tokens: at most `vocab_size`.
    """
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - len(CONTROL_TOKENS) - len(MARKUP_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in MARKUP_TOKENS])

    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
    (folder / "chat_template.jinja").write_bytes(TEMPLATE.read_bytes())
    return int(tokenizer.get_vocab_size())


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    print(write_tiny_tokenizer(Path(sys.argv[1]), (Path(name).read_text("utf-8") for name in sys.argv[2:])))
