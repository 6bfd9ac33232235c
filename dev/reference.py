"""The model as transformers computes it, one conversation at a time: its fallback kernels ignore packing boundaries."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from chatdata.shards import NO_LOSS
from trainer import CheckFailed, Row, count_targets

Tensors = dict[str, torch.Tensor]

transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
torch.backends.cuda.matmul.allow_tf32 = False
torch.backends.cudnn.allow_tf32 = False
torch.backends.cuda.enable_cudnn_sdp(False)  # it compiles a plan for each new length


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def text_name(checkpoint_name: str) -> str:
    """A tensor's name in transformers' text-only model."""
    return checkpoint_name.replace("model.language_model.", "model.")


def as_in_transformers(tensors: Tensors) -> Tensors:
    """A checkpoint's tensors under the text-only model's names, with experts that are stored one by one joined."""
    result = {text_name(name): value for name, value in tensors.items()}
    for experts in [name.removesuffix(".0.up_proj.weight") for name in result if name.endswith(".0.up_proj.weight")]:
        count = len(result[experts.removesuffix("experts") + "gate.weight"])
        for kinds in ("gate_up", "down"):
            parts = [
                [result.pop(f"{experts}.{e}.{kind}_proj.weight") for kind in kinds.split("_")] for e in range(count)
            ]
            result[f"{experts}.{kinds}_proj"] = torch.stack([torch.cat(of_expert) for of_expert in parts])
    return result


def load_model(folder: Path, dtype: torch.dtype = torch.float32, device: str = "cpu") -> Any:
    """Raises CheckFailed if transformers would have to make up a weight."""
    loader: Any = transformers.AutoModelForCausalLM
    model, report = loader.from_pretrained(folder, dtype=dtype, device_map=device, output_loading_info=True)
    if any(report.values()):
        raise CheckFailed(f"{folder} does not load cleanly in transformers: {report}")
    return model


def row_losses(model: Any, rows: Sequence[Row], softmax: torch.dtype = torch.float64) -> Iterator[torch.Tensor]:
    """Each conversation's part of the mean loss over all supervised tokens.

    In fp32, PyTorch's softmax drops the smallest terms of a real vocabulary, and its loss is over 1e-5 too low.
    """
    n_targets = count_targets(rows)
    for row in rows:
        ids, labels = (torch.tensor(row[key], device=model.device) for key in ("input_ids", "labels"))
        (supervised,) = torch.nonzero(labels[1:] != NO_LOSS, as_tuple=True)
        if len(supervised) > 0:
            logits = model(input_ids=ids[None], use_cache=False, logits_to_keep=supervised).logits[0]
            losses = torch.nn.functional.cross_entropy(logits.to(softmax), labels[1:][supervised], reduction="none")
            yield losses.double().sum() / n_targets


def mean_loss(model: Any, rows: Sequence[Row]) -> float:
    with torch.no_grad():
        return sum(loss.item() for loss in row_losses(model, rows))


def loss_and_gradients(model: Any, rows: Sequence[Row]) -> tuple[float, Tensors]:
    """Gradients add up in fp32 whatever the model's dtype, so going row by row costs a bf16 model no accuracy."""
    gradients = {name: torch.zeros_like(weight, dtype=torch.float32) for name, weight in model.named_parameters()}
    sums = {weight: gradients[name] for name, weight in model.named_parameters()}

    def move_to_sum(weight: torch.Tensor) -> None:
        assert weight.grad is not None
        sums[weight] += weight.grad
        weight.grad = None

    hooks = [weight.register_post_accumulate_grad_hook(move_to_sum) for weight in sums]
    total = 0.0
    for loss in row_losses(model, rows):
        torch.autograd.backward(loss)
        total += loss.item()
    for hook in hooks:
        hook.remove()
    return total, gradients


def adamw(model: Any, weight_decay: float = 0.0, **settings: Any) -> torch.optim.AdamW:
    """PyTorch's AdamW as the trainer applies it: only matrices decay."""
    decays = {weight: weight.dim() == 2 or ".experts." in name for name, weight in model.named_parameters()}
    matrices, others = ([weight for weight in decays if decays[weight] == kind] for kind in (True, False))
    groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": others, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, **{"betas": (0.9, 0.95), **settings})


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """In the L2 norm. It is infinite for a NaN, so that it sorts last and passes no limit."""
    if found.shape != expected.shape:
        raise CheckFailed(f"expected the shape {tuple(expected.shape)}, found {tuple(found.shape)}")
    difference = torch.linalg.vector_norm(found.to(expected.device) - expected, dtype=torch.float64)
    error = difference / torch.linalg.vector_norm(expected, dtype=torch.float64)
    return 0.0 if difference == 0 else float(error) if torch.isfinite(error) else float("inf")
