"""Writes one fuzz target's first inputs: seeds.py TARGET FOLDER.

Sizes and checksums that a harness repairs are left as zeros.
"""

import json
import math
import struct
import sys
from pathlib import Path

FILE_SEPARATOR = b"<FILE>"


def text(value: object) -> bytes:
    return json.dumps(value).encode()


def json_seeds() -> list[list[bytes]]:
    config = {"text_config": {"hidden_size": 5120, "eps": 1e-6, "tied": False, "types": ["a", None, [], {}]}}
    return [[text(config)], [text(['\u00e9\U0001f600\n"\0', -(2**63), float("-inf")])], ['"\u20ac"'.encode()]]


def config_seeds() -> list[list[bytes]]:
    sizes = {"vocab_size": 9, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 2}
    attention = {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-6}
    delta = {f"linear_{key}": 4 for key in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")}
    hybrid = {
        "layer_types": ["linear_attention", "full_attention"],
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e20, "partial_rotary_factor": 0.25},
    }
    scaling = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "mlp_only_layers": [1]}
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return [
        [text({"model_type": "llama", "rope_theta": 1e4, **sizes, **attention})],
        [text({"model_type": "llama", "rope_scaling": {"type": "llama3", **scaling}, **sizes, **attention})],
        [text({"model_type": "qwen2", "rope_parameters": {"type": "yarn", **scaling}, **sizes, **attention})],
        [text({"model_type": "qwen3_moe", "quantization_config": fp8, **sizes, **attention, **experts})],
        [text({"model_type": "qwen3_5", "text_config": {"head_dim": 16, **sizes, **attention, **delta, **hybrid}})],
    ]


def safetensors_file(tensors: list[tuple[str, str, list[int]]]) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, dtype, shape in tensors:
        size = math.prod(shape) * {"F32": 4, "BF16": 2, "F16": 2, "I8": 1}[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    return bytes(8) + text(header) + bytes(range(end))


def safetensors_seeds() -> list[list[bytes]]:
    a = safetensors_file([("v", "BF16", [2, 3]), ("w", "F16", [0]), ("x", "F16", [2])])
    b = safetensors_file([("y", "F32", []), ("z", "I8", [1])])
    return [[a], [b], [b"", text({"weight_map": {"v": "a", "y": "b", "x": "a"}}), a, b]]


def checkpoint_seeds() -> list[list[bytes]]:
    def manifest(n_files: int) -> bytes:
        files = b",".join([b'{"bytes": @, "checksum": @}'] * n_files)
        return b'@"version": 1, "step": 3, "updates": 2, "bad_steps": 1, "run": {}, "files": [%b]}' % files

    def rank_file(dtype: str, first: int, count: int) -> bytes:
        arrays = {"weight": dtype, "first_moment": dtype, "second_moment": dtype}
        if dtype == "BF16":
            arrays["low_bits"] = "I8"
        return safetensors_file([(f"w/{array}/{first}", stored, [count]) for array, stored in arrays.items()])

    return [[manifest(1), rank_file("F32", 0, 8)], [manifest(2), rank_file("BF16", 0, 5), rank_file("BF16", 5, 3)]]


def shard(index: int, set_size: int, lengths: list[int], rendering: bytes = b"", of_pairs: bool = False) -> bytes:
    tokens = [i | (i % 2) << 31 for i in range(sum(lengths))]
    version = 3 if of_pairs else 2 if rendering else 1
    fields = version, 0, index, set_size, len(lengths), len(tokens), 1, 1, 0, len(rendering)
    header = struct.pack("<8s4I2Q4I8x", b"QWENSHRD", *fields)
    return header + struct.pack(f"<{len(tokens) + len(lengths)}I", *tokens, *lengths) + rendering


def shards_seeds() -> list[list[bytes]]:
    templates = text({"chat_template": [{"name": "default", "template": "a"}]})
    rendering = {"template": "b", "defaults": {"enable_thinking": False}, "end_tokens": [{"id": 1, "text": "<e>"}]}
    other = rendering | {"defaults": {"reasoning_effort": "low"}}
    return [
        [templates, shard(0, 1, [2], text(rendering))],
        [text({"eos_token": {"content": "<d>"}}), shard(0, 2, [2], text(rendering)), shard(1, 2, [3], text(other))],
        [b"", shard(0, 1, [2])],
        [b"", shard(0, 1, [4, 6, 2, 2], of_pairs=True)],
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


SEEDS = {
    "checkpoint": checkpoint_seeds,
    "config": config_seeds,
    "json": json_seeds,
    "safetensors": safetensors_seeds,
    "shards": shards_seeds,
    "tokenizer": tokenizer_seeds,
}

if __name__ == "__main__":
    target, folder = sys.argv[1:]
    for number, files in enumerate(SEEDS[target]()):
        Path(folder, f"seed-{number}").write_bytes(FILE_SEPARATOR.join(files))
