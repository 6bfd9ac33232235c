"""The preference objectives in PyTorch, one member at a time. dev/against_trl.py checks them against TRL."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import reference
import torch
from torch.nn.functional import logsigmoid
from trainer import Pair, count_targets

OBJECTIVES = ("dpo", "ipo", "simpo", "orpo")


@dataclass(frozen=True)
class Objective:
    name: str
    beta: float = 0.1
    margin: float = 0.5
    sft_weight: float = 0.0

    @property
    def has_reference(self) -> bool:
        return self.name in ("dpo", "ipo")

    def flags(self) -> list[object]:
        margin = ["--preference-margin", self.margin] if self.name == "simpo" else []
        return ["--objective", self.name, "--preference-beta", self.beta, "--sft-weight", self.sft_weight, *margin]

    def judge(self, log_p: torch.Tensor, of_reference: torch.Tensor, counts: torch.Tensor) -> dict[str, torch.Tensor]:
        """The metrics, from three tensors (pairs, 2) with the chosen member first."""

        def gap(x: torch.Tensor) -> torch.Tensor:
            return x[:, 0] - x[:, 1]

        means = log_p / counts
        scores = log_p - of_reference if self.has_reference else means
        margins = self.beta * gap(scores)
        if self.name == "dpo":
            losses = -logsigmoid(margins)
        elif self.name == "ipo":
            losses = (gap(scores / counts) - 1 / (2 * self.beta)) ** 2
        elif self.name == "simpo":
            losses = -logsigmoid(margins - self.margin)
        else:
            losses = -self.beta * logsigmoid(gap(torch.logit(means.exp()))) - means[:, 0]
        return {
            "loss": (losses - self.sft_weight * means[:, 0]).mean(),
            "pairs": torch.tensor(len(log_p)),
            "reward_accuracy": (margins > 0).double().mean(),
            "reward_margin": margins.mean(),
            "chosen_logp": log_p[:, 0].mean(),
            "rejected_logp": log_p[:, 1].mean(),
        }


def target_counts(pairs: Sequence[Pair]) -> torch.Tensor:
    return torch.tensor([[count_targets([pair["chosen"]]), count_targets([pair["rejected"]])] for pair in pairs])


def log_probabilities(model: Any, pairs: Sequence[Pair]) -> torch.Tensor:
    """(pairs, 2), each the sum over a member's targets."""
    rows = [pair[member] for pair in pairs for member in ("chosen", "rejected")]
    return -count_targets(rows) * torch.stack(list(reference.row_losses(model, rows))).view(-1, 2).cpu()


def metrics_and_gradients(
    objective: Objective, model: Any, reference_model: Any, pairs: Sequence[Pair]
) -> tuple[dict[str, float], reference.Tensors]:
    with torch.no_grad():
        of_reference = log_probabilities(reference_model, pairs)
    metrics = objective.judge(log_probabilities(model, pairs), of_reference, target_counts(pairs))
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    gradients = torch.autograd.grad(metrics["loss"], list(trained.values()))
    return {key: value.item() for key, value in metrics.items()}, dict(zip(trained, gradients, strict=True))
