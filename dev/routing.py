"""Mixtures whose choices a comparison can rely on. Where two logits nearly tie, rounding decides between two experts,
and two correct programs then differ by a whole expert's output."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from trainer import Row

ALWAYS_CHOSEN, NEVER_CHOSEN = 0, 1  # by steer()'s routers


def edit_tensors(model: Path, change: Callable[[str, torch.Tensor], object]) -> Path:
    """`change` alters each tensor in place."""
    for path in model.glob("*.safetensors"):
        tensors = {name: value.clone() for name, value in load_file(path).items()}
        for name, value in tensors.items():
            change(name, value)
        save_file(tensors, path, {"format": "pt"})
    return model


def count_experts(model: Path) -> int:
    config = json.loads((model / "config.json").read_text())
    return int(config.get("text_config", config)["num_experts"])


def steer(model: Path) -> Path:
    """Makes the token's id alone decide its experts, by a wide margin in any precision.

    The residual's channel e holds expert e's logit: the embedding writes it, no block adds to it, and the routers read
    nothing else. After ALWAYS_CHOSEN, a token prefers expert 2 + id % (E - 2), and then those that follow it.
    """
    experts = count_experts(model)

    def change(name: str, value: torch.Tensor) -> None:
        if name.endswith("embed_tokens.weight"):
            places = (torch.arange(experts - 2) - torch.arange(len(value))[:, None]) % (experts - 2) + 1
            size = 2 * value.float().std()
            value[:, 2:experts] = size * (1 - 2 * places / (experts - 1))
            value[:, ALWAYS_CHOSEN], value[:, NEVER_CHOSEN] = size, -size
        elif re.search(r"(out|\.o|down)_proj(.weight)?$", name):
            value[..., :experts, :] = 0
        elif name.endswith("post_attention_layernorm.weight"):
            value[:experts] = 0.5
        elif name.endswith("mlp.gate.weight"):
            value.copy_(torch.eye(*value.shape))

    return edit_tensors(model, change)


def keep_steering(adapter: Path, model: Path) -> Path:
    """Stops an adapter of a steered model from adding to the routers' channels."""
    adds = re.compile(r"((out|\.o|down)_proj|experts)\.lora_B")
    return edit_tensors(adapter, lambda name, value: adds.search(name) and value[: count_experts(model)].zero_())


def router_logits(model: Any, rows: Sequence[Row]) -> list[torch.Tensor]:
    """(tokens, E) for each layer with experts, from transformers."""
    outputs = [model.model(torch.tensor([row["input_ids"]]), output_router_logits=True).router_logits for row in rows]
    return [torch.cat(of_layer) for of_layer in zip(*outputs, strict=True)]


def narrowest_choice(model: Any, rows: Sequence[Row]) -> float:
    """The least by which a chosen expert's logit beats that of one that is not."""
    chosen = model.config.num_experts_per_tok
    with torch.no_grad():
        largest = torch.cat(router_logits(model, rows)).topk(chosen + 1).values
    return float((largest[:, -2] - largest[:, -1]).min())
