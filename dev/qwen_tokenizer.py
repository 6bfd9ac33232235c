"""Rebuilds the Qwen3.5 family's tokenizer.json from its merges.txt and tokenizer_config.json.

scripts/python.sh dev/qwen_tokenizer.py MERGES_TXT TOKENIZER_CONFIG_JSON DIR
"""

import json
import sys
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors


def write_qwen_tokenizer(merges_file: Path, settings_file: Path, folder: Path) -> None:
    """The ids are the 256 bytes, one for each merge, then the added tokens. Good for tests, not for real weights."""
    settings = json.loads(settings_file.read_text("utf-8"))
    merges = [(left, right) for left, right in map(str.split, merges_file.read_text("utf-8").splitlines())]
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(merge) for merge in merges]
    added = {int(number): token for number, token in settings["added_tokens_decoder"].items()}
    # The real vocabulary has 201 more entries than the merges explain. Fillers keep the added tokens at their ids.
    tokens += [f"<filler{number}>" for number in range(len(tokens), min(added))]

    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(settings["pretokenize_regex"]), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(**added[number]) for number in sorted(added)])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenizer_config.json").write_bytes(settings_file.read_bytes())


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    write_qwen_tokenizer(*map(Path, sys.argv[1:]))
