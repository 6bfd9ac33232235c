"""LoRA as PEFT computes it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import check_model
import peft
import reference
import torch
from check_model import Comparison, Errors, Step
from trainer import Row

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def dense_modules(mixture: Any) -> list[str]:
    """Those that the trainer adapts. PEFT's all-linear would add the router or the shared expert's gate."""
    linear = [name for name, module in mixture.named_modules() if isinstance(module, torch.nn.Linear)]
    return [name for name in linear if not name.endswith(("lm_head", "shared_expert_gate"))]


def write_adapter(model: Path, folder: Path, rank: int, modules: Any = "all-linear", **settings: Any) -> Path:
    """PEFT writes an adapter whose B is random too: with B at zero, A would have no gradient."""
    torch.manual_seed(0)
    alpha = (3 * rank + 1) // 2
    base = reference.load_model(model)
    if modules == "all-linear" and any(".experts." in name for name, _ in base.named_parameters()):
        modules, settings = dense_modules(base), {"target_parameters": EXPERTS, **settings}
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=modules, task_type="CAUSAL_LM", **settings)
    adapted = peft.get_peft_model(base, config)
    with torch.no_grad():
        for name, weight in adapted.named_parameters():
            if "lora_" in name:  # values that bf16 holds exactly, so that every precision starts from the same ones
                weight.copy_((weight.normal_(0, 0.05) if "lora_B" in name else weight).bfloat16())
    adapted.save_pretrained(str(folder))
    return folder


def peft_step(model: Path, adapter: Path, rows: Sequence[Row], dtype: torch.dtype, device: str) -> Step:
    base = reference.load_model(model, dtype, device)
    adapted = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True, autocast_adapter_dtype=False)
    factors = {name.replace(".default", ""): w for name, w in adapted.named_parameters() if w.requires_grad}
    step = Step(0.0, {name: torch.zeros_like(weight, dtype=torch.float32) for name, weight in factors.items()})
    for loss in reference.row_losses(adapted, rows):
        step.loss += loss.item()
        for name, gradient in zip(factors, torch.autograd.grad(loss, list(factors.values())), strict=True):
            step.gradients[name] += gradient
    return step


def compare(ours: check_model.TrainerStep, model: Path, adapter: Path, rows: Sequence[Row], device: str) -> Comparison:
    exact = peft_step(model, adapter, rows, torch.float32, device)
    theirs = Errors.between(peft_step(model, adapter, rows, torch.bfloat16, device), exact) if ours.is_bf16 else None
    return Comparison(exact.loss, Errors.between(ours, exact), theirs)
