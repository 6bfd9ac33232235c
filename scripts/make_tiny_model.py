"""Makes a Hugging Face checkpoint with random weights from a seed, for the demo and the tests. It needs no torch.

    scripts/python.sh scripts/make_tiny_model.py DIR [--preset NAME] [FLAG]...

The head sizes are the real ones, and the rest is small. Every weight is random, norms included, and some delta-rule
heads hardly decay, so that a wrong index or a leak between examples shows.
"""

import argparse
import json
import math
import re
import struct
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from chatdata.tiny_tokenizer import write_tiny_tokenizer
from numpy.typing import NDArray

DEMO_CHATS = Path(__file__).with_name("demo_chats") / "train.jsonl"
DTYPE_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
DELTA_HEAD_SIZE = 128
VISION_WIDTH = 16
# A larger tensor repeats this many values. It is a prime, so no two rows are equal.
MAX_DRAWS = 4_194_301

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class ModelSpec:
    model_type: str = "qwen3_5"
    layers: int = 4
    attention_interval: int = 4  # every this many layers, one is attention; the others are Gated DeltaNet
    hidden: int = 96
    ffn: int = 136
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 256
    key_heads: int = 2  # of the delta rule; each has three value heads
    experts: int = 0  # in a layer. With any, the config's model_type ends in _moe
    chosen_experts: int = 2
    expert_ffn: int = 40
    shared_ffn: int = 56  # of qwen3_5's shared expert
    split_experts: bool = False  # a tensor for each expert's matrix, with the same values as when they are fused
    norm_topk_prob: bool = True  # these three are qwen3's
    decoder_sparse_step: int = 1
    mlp_only_layers: tuple[int, ...] = ()
    vocabulary: int = 520
    tied: bool = False
    store_tied_head: bool = False  # write lm_head.weight although it is tied
    multimodal: bool = True  # text_config and vision_config, with model.visual.* and mtp.* tensors
    prefix: str = "model.language_model."
    dtype: str = "BF16"
    files: int = 1
    seed: int = 0

    @property
    def value_heads(self) -> int:
        return 3 * self.key_heads

    def is_attention(self, layer: int) -> bool:
        return (layer + 1) % self.attention_interval == 0

    def has_experts(self, layer: int) -> bool:
        return self.experts > 0 and (layer + 1) % self.decoder_sparse_step == 0 and layer not in self.mlp_only_layers


TEXT_ONLY = ModelSpec(multimodal=False, prefix="model.")
QWEN3 = replace(TEXT_ONLY, model_type="qwen3", layers=3, attention_interval=1, head_size=128)
LLAMA = replace(TEXT_ONLY, model_type="llama", layers=2, attention_interval=1, hidden=384, heads=6, head_size=64)
PRESETS = {
    "qwen3_5": ModelSpec(),
    "qwen3_5_text": TEXT_ONLY,
    "qwen3_5_moe": ModelSpec(experts=6),
    "qwen3": QWEN3,
    "qwen3_moe": replace(QWEN3, experts=6, split_experts=True, mlp_only_layers=(1,)),
    "qwen2": replace(LLAMA, model_type="qwen2", hidden=448, heads=7, kv_heads=1),
    "llama": LLAMA,
    # Wide enough to learn text, and for FP8's sums to average out as in a real model.
    "medium": replace(TEXT_ONLY, layers=8, hidden=512, ffn=1536),
    # Four layers at the width of Qwen3.8-27B: 1.5 B parameters.
    "wide": replace(TEXT_ONLY, hidden=5120, ffn=17408, heads=24, kv_heads=4, key_heads=16, vocabulary=2048),
}


def dense_config(spec: ModelSpec) -> dict[str, Any]:
    config: dict[str, Any] = {
        "model_type": spec.model_type,
        "attention_bias": False,
        "attention_dropout": 0.0,
        "dtype": DTYPE_NAMES[spec.dtype],
        "hidden_act": "silu",
        "hidden_size": spec.hidden,
        "intermediate_size": spec.ffn,
        "max_position_embeddings": 32768,
        "num_attention_heads": spec.heads,
        "num_hidden_layers": spec.layers,
        "num_key_value_heads": spec.kv_heads,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": spec.tied,
        "vocab_size": spec.vocabulary,
    }
    if spec.head_size * spec.heads != spec.hidden or spec.model_type not in ("llama", "qwen2"):
        config["head_dim"] = spec.head_size
    if spec.model_type == "llama":
        older = {"rope_theta": 100000, "rope_scaling": None, "rms_norm_eps": 1e-5}
        return config | older | {"architectures": ["LlamaForCausalLM"], "mlp_bias": False}
    if spec.model_type == "qwen2":
        del config["attention_bias"]
        unused_window = {"sliding_window": 16, "use_sliding_window": False, "max_window_layers": 1}
        return config | unused_window | {"architectures": ["Qwen2ForCausalLM"], "rope_theta": 1000000.0}
    if spec.model_type == "qwen3":
        return config | {
            "architectures": ["Qwen3ForCausalLM"],
            "rope_parameters": {"rope_theta": 1000000, "rope_type": "default"},
            "sliding_window": None,
            "use_sliding_window": False,
        }
    return config | {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "attn_output_gate": True,
        "full_attention_interval": spec.attention_interval,
        "layer_types": ["full_attention" if spec.is_attention(i) else "linear_attention" for i in range(spec.layers)],
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": DELTA_HEAD_SIZE,
        "linear_num_key_heads": spec.key_heads,
        "linear_num_value_heads": spec.value_heads,
        "linear_value_head_dim": DELTA_HEAD_SIZE,
        "rope_parameters": {
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
            "partial_rotary_factor": 0.25,
            "rope_theta": 10000000,
            "rope_type": "default",
        },
    }


def text_config(spec: ModelSpec) -> dict[str, Any]:
    config = dense_config(spec)
    if not spec.experts:
        return config
    config |= {
        "moe_intermediate_size": spec.expert_ffn,
        "num_experts": spec.experts,
        "num_experts_per_tok": spec.chosen_experts,
        "router_aux_loss_coef": 0.001,
    }
    if spec.model_type == "qwen3":
        return config | {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "decoder_sparse_step": spec.decoder_sparse_step,
            "mlp_only_layers": list(spec.mlp_only_layers),
            "norm_topk_prob": spec.norm_topk_prob,
        }
    del config["intermediate_size"]
    return config | {
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": spec.shared_ffn,
    }


def model_config(spec: ModelSpec) -> dict[str, Any]:
    text = text_config(spec)
    if not spec.multimodal:
        return text
    model_type = text["model_type"].removesuffix("_text")
    return {
        "architectures": [text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")],
        "model_type": model_type,
        # It comes first, so that a reader which takes the first key of a name gets the wrong one.
        "vision_config": {
            "depth": 1,
            "hidden_act": "gelu_pytorch_tanh",
            "hidden_size": VISION_WIDTH,
            "in_channels": 3,
            "intermediate_size": 2 * VISION_WIDTH,
            "model_type": model_type,
            "num_heads": 2,
            "num_position_embeddings": 16,
            "out_hidden_size": spec.hidden,
            "patch_size": 4,
            "spatial_merge_size": 2,
            "temporal_patch_size": 2,
        },
        "text_config": text | {"mtp_num_hidden_layers": 1},
        "tie_word_embeddings": spec.tied,
    }


def prefixed(prefix: str, shapes: Shapes) -> Shapes:
    return {prefix + name: shape for name, shape in shapes.items()}


def attention_shapes(spec: ModelSpec) -> Shapes:
    width, kv_width = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    shapes: Shapes = {
        "q_proj.weight": (2 * width if spec.model_type == "qwen3_5" else width, spec.hidden),
        "k_proj.weight": (kv_width, spec.hidden),
        "v_proj.weight": (kv_width, spec.hidden),
        "o_proj.weight": (spec.hidden, width),
    }
    if spec.model_type == "qwen2":
        shapes |= {"q_proj.bias": (width,), "k_proj.bias": (kv_width,), "v_proj.bias": (kv_width,)}
    elif spec.model_type != "llama":
        shapes |= {"q_norm.weight": (spec.head_size,), "k_norm.weight": (spec.head_size,)}
    return prefixed("self_attn.", shapes)


def delta_shapes(spec: ModelSpec) -> Shapes:
    value_width = spec.value_heads * DELTA_HEAD_SIZE
    qkv_width = 2 * spec.key_heads * DELTA_HEAD_SIZE + value_width
    shapes: Shapes = {
        "A_log": (spec.value_heads,),
        "conv1d.weight": (qkv_width, 1, 4),
        "dt_bias": (spec.value_heads,),
        "in_proj_a.weight": (spec.value_heads, spec.hidden),
        "in_proj_b.weight": (spec.value_heads, spec.hidden),
        "in_proj_qkv.weight": (qkv_width, spec.hidden),
        "in_proj_z.weight": (value_width, spec.hidden),
        "norm.weight": (DELTA_HEAD_SIZE,),
        "out_proj.weight": (spec.hidden, value_width),
    }
    return prefixed("linear_attn.", shapes)


def mlp_shapes(hidden: int, ffn: int) -> Shapes:
    return {"gate_proj.weight": (ffn, hidden), "up_proj.weight": (ffn, hidden), "down_proj.weight": (hidden, ffn)}


def mixture_shapes(spec: ModelSpec) -> Shapes:
    shapes: Shapes = {"gate.weight": (spec.experts, spec.hidden)}
    if spec.split_experts:
        for expert in range(spec.experts):
            shapes |= prefixed(f"experts.{expert}.", mlp_shapes(spec.hidden, spec.expert_ffn))
    else:
        shapes["experts.gate_up_proj"] = (spec.experts, 2 * spec.expert_ffn, spec.hidden)
        shapes["experts.down_proj"] = (spec.experts, spec.hidden, spec.expert_ffn)
    if spec.model_type == "qwen3_5":
        shapes |= prefixed("shared_expert.", mlp_shapes(spec.hidden, spec.shared_ffn))
        shapes["shared_expert_gate.weight"] = (1, spec.hidden)
    return shapes


def layer_shapes(spec: ModelSpec, is_attention: bool, has_experts: bool) -> Shapes:
    mixer = attention_shapes(spec) if is_attention else delta_shapes(spec)
    norms: Shapes = {"input_layernorm.weight": (spec.hidden,), "post_attention_layernorm.weight": (spec.hidden,)}
    return mixer | norms | prefixed("mlp.", mixture_shapes(spec) if has_experts else mlp_shapes(spec.hidden, spec.ffn))


def untrained_shapes(spec: ModelSpec) -> Shapes:
    """The vision tower and the multi-token prediction block, which an export has to carry over."""
    width = VISION_WIDTH
    modules: Shapes = {
        "patch_embed.proj": (width, 3, 2, 4, 4),
        "blocks.0.norm1": (width,),
        "blocks.0.attn.qkv": (3 * width, width),
        "blocks.0.attn.proj": (width, width),
        "blocks.0.norm2": (width,),
        "blocks.0.mlp.linear_fc1": (2 * width, width),
        "blocks.0.mlp.linear_fc2": (width, 2 * width),
        "merger.norm": (width,),
        "merger.linear_fc1": (4 * width, 4 * width),
        "merger.linear_fc2": (spec.hidden, 4 * width),
    }
    shapes: Shapes = {"model.visual.pos_embed.weight": (16, width), "mtp.fc.weight": (spec.hidden, 2 * spec.hidden)}
    for name, shape in modules.items():
        shapes |= {f"model.visual.{name}.weight": shape, f"model.visual.{name}.bias": shape[:1]}
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        shapes[f"mtp.{name}.weight"] = (spec.hidden,)
    block = layer_shapes(replace(spec, split_experts=True), is_attention=True, has_experts=spec.experts > 0)
    return shapes | prefixed("mtp.layers.0.", block)


def tensor_shapes(spec: ModelSpec) -> Shapes:
    shapes: Shapes = {f"{spec.prefix}embed_tokens.weight": (spec.vocabulary, spec.hidden)}
    for layer in range(spec.layers):
        of_layer = layer_shapes(spec, spec.is_attention(layer), spec.has_experts(layer))
        shapes |= prefixed(f"{spec.prefix}layers.{layer}.", of_layer)
    shapes[f"{spec.prefix}norm.weight"] = (spec.hidden,)
    if not spec.tied or spec.store_tied_head:
        shapes["lm_head.weight"] = (spec.vocabulary, spec.hidden)
    return shapes | (untrained_shapes(spec) if spec.multimodal else {})


def stored_dtype(spec: ModelSpec, name: str) -> str:
    return "F32" if name.endswith(("A_log", "linear_attn.norm.weight")) else spec.dtype


def draw_values(spec: ModelSpec, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Up to MAX_DRAWS values, which depend on the seed and the name without its prefix."""
    if spec.tied and name == "lm_head.weight":
        name = "embed_tokens.weight"
    if fused := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name):
        kinds = fused[2].split("_")
        names = [f"{fused[1]}.{expert}.{kind}_proj.weight" for expert in range(shape[0]) for kind in kinds]
        return np.concatenate([draw_values(spec, part, (shape[1] // len(kinds), shape[2])) for part in names])
    generator = np.random.default_rng([spec.seed, zlib.crc32(name.removeprefix(spec.prefix).encode())])
    values = generator.standard_normal(min(math.prod(shape), MAX_DRAWS), dtype=np.float32)
    if name.endswith("A_log"):  # from heads that remember 1,000 tokens to heads that forget at once
        values = 0.1 * values + generator.permutation(np.linspace(math.log(1e-3), math.log(4), len(values)))
    elif name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
        # A branch adds about as much as the embedding holds. Larger ones amplify rounding until it hides small faults.
        values /= math.sqrt(math.prod(shape))
    elif len(shape) > 1:
        values /= math.sqrt(math.prod(shape[1:]))
    elif name.endswith("linear_attn.norm.weight") or (spec.model_type != "qwen3_5" and not name.endswith("bias")):
        values = 1 + 0.25 * values
    else:
        values *= 0.25
    return values.astype(np.float32, copy=False)


def encode(values: NDArray[np.float32], dtype: str) -> bytes:
    if dtype == "BF16":
        return (values.view(np.uint32) >> 16).astype("<u2").tobytes()
    return values.astype("<f2" if dtype == "F16" else "<f4").tobytes()


def write_weights(path: Path, spec: ModelSpec, shapes: Shapes) -> int:
    """Writes one safetensors file, and returns the bytes of its tensors."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    names = sorted(shapes, key=lambda name: (stored_dtype(spec, name) != "F32", name))  # keeps each tensor aligned
    end = 0
    for name in names:
        dtype = stored_dtype(spec, name)
        start, end = end, end + math.prod(shapes[name]) * (4 if dtype == "F32" else 2)
        header[name] = {"dtype": dtype, "shape": shapes[name], "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in names:
            data = encode(draw_values(spec, name, shapes[name]), header[name]["dtype"])
            start, stop = header[name]["data_offsets"]
            for offset in range(start, stop, len(data)):
                file.write(data[: stop - offset])
    return end


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def make_model(folder: Path, spec: ModelSpec) -> Path:
    """Writes the checkpoint, with a tokenizer learned from the demo's chats, and returns `folder`."""
    chats = [json.loads(line)["messages"] for line in DEMO_CHATS.read_text("utf-8").splitlines()]
    write_tiny_tokenizer(folder, [turn["content"] for chat in chats for turn in chat], min(spec.vocabulary, 512))
    write_json(folder / "config.json", model_config(spec))
    write_json(folder / "generation_config.json", {"do_sample": False})
    if spec.multimodal:
        write_json(folder / "preprocessor_config.json", {"patch_size": 4, "temporal_patch_size": 2, "merge_size": 2})

    shapes = tensor_shapes(spec)
    if spec.files == 1:
        write_weights(folder / "model.safetensors", spec, shapes)
        return folder
    weight_map: dict[str, str] = {}
    total_size = 0
    for i in range(spec.files):  # dealt in turn, so that every layer lies in several files
        stem = "model.safetensors" if spec.multimodal else "model"
        file_name = f"{stem}-{i + 1:05}-of-{spec.files:05}.safetensors"
        share = dict(list(shapes.items())[i :: spec.files])
        total_size += write_weights(folder / file_name, spec, share)
        weight_map |= dict.fromkeys(share, file_name)
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    write_json(folder / "model.safetensors.index.json", index)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--preset", choices=PRESETS, default="qwen3_5", help="wide: four layers at the 27B's width")
    parser.add_argument("--tied", action="store_true", help="tie the head to the embedding")
    parser.add_argument("--dtype", choices=DTYPE_NAMES, default="BF16")
    parser.add_argument("--files", type=int, choices=range(1, 10), default=1, metavar="N", help="safetensors files")
    parser.add_argument("--seed", type=int, default=0)
    options = vars(parser.parse_args())
    folder, preset = options.pop("folder"), options.pop("preset")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        parser.error(f"{folder}: expected a new or empty folder. Remove it, or name another.")
    if options["seed"] < 0:
        parser.error(f"--seed: expected 0 or more, found {options['seed']}.")
    make_model(folder, replace(PRESETS[preset], **options))


if __name__ == "__main__":
    main()
