"""Writes one fuzz target's first inputs: seeds.py TARGET FOLDER.

Sizes and checksums that a harness repairs are left as zeros.
"""

import json
import struct
import sys
from pathlib import Path

FILE_SEPARATOR = b"<FILE>"


def text(value: object) -> bytes:
    return json.dumps(value).encode()


def json_seeds() -> list[list[bytes]]:
    config = {"text_config": {"hidden_size": 5120, "eps": 1e-6, "tied": False, "types": ["a", None, [], {}]}}
    return [[text(config)], [text(['\u00e9\U0001f600\n"\0', -(2**63), float("-inf")])], ['"\u20ac"'.encode()]]


def safetensors_file(prefix: str) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for dtype, shape, size in [("BF16", [2, 3], 12), ("F16", [0], 0), ("F16", [2], 4), ("F32", [], 4), ("I8", [1], 1)]:
        header[f"{prefix}{size}{dtype}"] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    return bytes(8) + text(header) + bytes(range(end))


def safetensors_seeds() -> list[list[bytes]]:
    index = text({"weight_map": {"x4F32": "a", "y4F32": "b", "x12BF16": "a"}})
    return [[safetensors_file("x")], [b"", index, safetensors_file("x"), safetensors_file("y")]]


def shard(index: int, set_size: int, lengths: list[int]) -> bytes:
    tokens = [i | (i % 2) << 31 for i in range(sum(lengths))]
    header = struct.pack("<8s4I2Q2I16x", b"QWENSHRD", 1, 0, index, set_size, len(lengths), len(tokens), 1, 1)
    return header + struct.pack(f"<{len(tokens) + len(lengths)}I", *tokens, *lengths)


def shards_seeds() -> list[list[bytes]]:
    templates = text({"chat_template": [{"name": "default", "template": "a"}]})
    return [
        [b"", shard(0, 1, [2])],
        [templates, shard(0, 1, [3, 1, 10, 4, 5, 6])],
        [text({"chat_template": "a"}), shard(0, 3, [2, 7]), shard(1, 3, [4]), shard(2, 3, [1, 1])],
    ]


def tokenizer_seeds() -> list[list[bytes]]:
    model = {"type": "BPE", "vocab": {"a": 0, "\u0120b": 1, "\u00c3": 2, "\u00a9": 3, "\u0143": 4, " ": 5}}
    added = [{"id": 7, "content": "<|im_end|>"}]
    config = text({"added_tokens_decoder": {"7": {"content": "a"}, "9": {"content": "<think>"}}})
    byte_level = {"type": "ByteLevel"}
    return [
        [text({"model": model, "added_tokens": added, "decoder": byte_level}), config],
        [text({"model": model, "decoder": {"type": "Sequence", "decoders": [byte_level]}})],
    ]


SEEDS = {"json": json_seeds, "safetensors": safetensors_seeds, "shards": shards_seeds, "tokenizer": tokenizer_seeds}

if __name__ == "__main__":
    target, folder = sys.argv[1:]
    for number, files in enumerate(SEEDS[target]()):
        Path(folder, f"seed-{number}").write_bytes(FILE_SEPARATOR.join(files))
