"""Checks a build of train_qwen against transformers on any checkpoint: the loss and every gradient of one step.

    scripts/python.sh dev/check_model.py MODEL_DIR [--trainer PROGRAM] [--chats FILE] [--tokens N] [-- TRAINER_FLAG...]

The reference is transformers in fp32. An fp32 build has to match it. A bf16 build has to come as close to it as
transformers does in bf16.
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import reference
import torch
import trainer
from chatdata.shards import read_shards, write_shards
from reference import Tensors, relative_error
from safetensors.torch import load_file
from trainer import CheckFailed, Row

FP32_LOSS_LIMIT = 1e-5
FP32_GRADIENT_LIMIT = 1e-3
# For bf16, as multiples of transformers' own error. Below the floor, an error passes whatever its ratio.
BF16_MEDIAN_RATIO = 1.25
BF16_WORST_RATIO = 3.0
BF16_FLOOR = 1e-2

# On both sides of the convolution's width and of the kernels' tiles.
EDGE_LENGTHS = (1, 2, 3, 63, 64, 65, 129)


@dataclass
class Step:
    loss: float
    gradients: Tensors


@dataclass
class TrainerStep(Step):
    run: trainer.Run

    @property
    def is_bf16(self) -> bool:
        return "bf16" in self.run.stdout.splitlines()[0]


@dataclass
class Errors:
    """Against transformers in fp32: absolute for the loss, relative L2 for each gradient."""

    loss: float
    gradients: dict[str, float]

    @staticmethod
    def between(found: Step, expected: Step) -> "Errors":
        if odd_names := found.gradients.keys() ^ expected.gradients.keys():
            raise CheckFailed(f"only one side has gradients for {sorted(odd_names)}")
        errors = {name: relative_error(found.gradients[name], value) for name, value in expected.gradients.items()}
        return Errors(abs(found.loss - expected.loss), errors)


@dataclass
class Comparison:
    loss: float  # of the reference
    ours: Errors
    theirs: Errors | None  # of transformers in bf16, for a bf16 build

    def ratios(self) -> dict[str, float]:
        assert self.theirs
        return {name: error / max(self.theirs.gradients[name], 1e-30) for name, error in self.ours.gradients.items()}

    def pooled_error(self, name: str) -> float:
        """transformers' error, but for a norm at least its median for that norm in all layers. In a pretrained model a
        few channels carry a norm's whole gradient, so one layer's error is a draw of noise, and may be tiny by luck."""
        assert self.theirs
        errors, kind = self.theirs.gradients, re.sub(r"\d+", "", name)
        alike = [error for other, error in errors.items() if re.sub(r"\d+", "", other) == kind]
        return max(errors[name], statistics.median(alike)) if name.endswith("norm.weight") else errors[name]

    def failures(self, pools_norms: bool = False) -> list[str]:
        if self.theirs is None:
            loss_limit = FP32_LOSS_LIMIT
            limits = dict.fromkeys(self.ours.gradients, FP32_GRADIENT_LIMIT)
        else:
            loss_limit = max(BF16_WORST_RATIO * self.theirs.loss, BF16_FLOOR)
            theirs = self.theirs.gradients
            errors = {name: self.pooled_error(name) for name in theirs} if pools_norms else theirs
            limits = {name: max(BF16_WORST_RATIO * error, BF16_FLOOR) for name, error in errors.items()}
        checks = [("loss", self.ours.loss, loss_limit)]
        checks += [(name, error, limits[name]) for name, error in self.ours.gradients.items()]
        if self.theirs:
            checks.append(("median ratio", statistics.median(self.ratios().values()), BF16_MEDIAN_RATIO))
        return [f"{name}: {value:.3g} is above {limit:.3g}" for name, value, limit in checks if not value <= limit]

    def table(self) -> str:
        lines = [f"{'gradient':<58} {'error':>9}" + (f" {'theirs':>9} {'ratio':>6}" if self.theirs else "")]
        for name, error in self.ours.gradients.items():
            lines.append(f"{name:<58} {error:9.2e}")
            if self.theirs:
                lines[-1] += f" {self.theirs.gradients[name]:9.2e} {self.ratios()[name]:6.2f}"
        return "\n".join(lines)

    def summary(self) -> str:
        errors = self.ours.gradients.values()
        text = f"loss {self.loss:.6f}, off by {self.ours.loss:.1e}; error of {len(errors)} gradients: "
        text += f"median {statistics.median(errors):.1e}, worst {max(errors):.1e}"
        if self.theirs:
            ratios = self.ratios().values()
            text += f"; transformers in bf16: median {statistics.median(self.theirs.gradients.values()):.1e}"
            text += f"; ours to theirs: median {statistics.median(ratios):.2f}x, worst {max(ratios):.2f}x"
        return text


def read_gradients(path: Path) -> Tensors:
    return reference.as_in_transformers(load_file(path))


def trainer_step(
    launch: Sequence[object], model: Path, rows: Sequence[Row], work: Path, *flags: object, timeout: float = 3600
) -> TrainerStep:
    """One step over all of `rows`, in one pack unless `flags` set --tokens."""
    write_shards(work / "data", "train", rows)
    dump = work / "gradients.safetensors"
    flags += () if "--tokens" in flags else ("--tokens", trainer.pack_capacity(rows))
    flags += ("--steps", 1, "--batch", len(rows), "--dump-grads", dump)
    run = trainer.train(launch, model, work / "data", work / "out", *flags, timeout=timeout)
    counts = [*run.series("tokens"), *run.series("supervised_tokens")]
    if counts != (expected := [trainer.count_tokens(rows), trainer.count_targets(rows)]):
        raise CheckFailed(f"{run}expected {expected} tokens and supervised tokens, found {counts}")
    return TrainerStep(run.series("loss")[0], read_gradients(dump), run)


def transformers_step(model: Path, rows: Sequence[Row], dtype: torch.dtype, device: str) -> Step:
    return Step(*reference.loss_and_gradients(reference.load_model(model, dtype, device), rows))


def compare(ours: TrainerStep, model: Path, rows: Sequence[Row], device: str) -> Comparison:
    exact = transformers_step(model, rows, torch.float32, device)
    theirs = Errors.between(transformers_step(model, rows, torch.bfloat16, device), exact) if ours.is_bf16 else None
    return Comparison(exact.loss, Errors.between(ours, exact), theirs)


def check_model(
    launch: Sequence[object], model: Path, rows: Sequence[Row], work: Path, *flags: object, device: str = "cpu"
) -> Comparison:
    """`work` is a folder for the trainer's files, and `device` is where transformers runs."""
    return compare(trainer_step(launch, model, rows, work, *flags), model, rows, device)


def edge_rows(model: Path, tokens: int) -> list[Row]:
    """`tokens` random tokens: examples of EDGE_LENGTHS as far as they fit, and one long one."""
    config = json.loads((model / "config.json").read_text())
    lengths = [length for i, length in enumerate(EDGE_LENGTHS) if sum(EDGE_LENGTHS[: i + 1]) < tokens]
    return trainer.random_rows([*lengths, tokens - sum(lengths)], config.get("text_config", config)["vocab_size"])


def first_pack(rows: Sequence[Row], tokens: int) -> list[Row]:
    """In order, every row that still fits in `tokens`."""
    pack: list[Row] = []
    for row in rows:
        if trainer.count_tokens([*pack, row]) <= tokens:
            pack.append(row)
    if not pack:
        raise CheckFailed(f"no conversation fits in {tokens} tokens. Raise --tokens.")
    return pack


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, metavar="MODEL_DIR")
    parser.add_argument("flags", nargs="*", metavar="TRAINER_FLAG")
    parser.add_argument("--trainer", type=Path, default=trainer.ROOT / "train_qwen", metavar="PROGRAM")
    parser.add_argument("--chats", type=Path, metavar="FILE", help="conversations to use (default: random tokens)")
    parser.add_argument("--tokens", type=int, default=1000, metavar="N", help="in the step (default: 1000)")
    parser.add_argument("--ranks", type=int, metavar="N", help="run the trainer under mpirun")
    parser.add_argument("--device", default=reference.default_device(), help="for transformers (default: %(default)s)")
    options = parser.parse_intermixed_args()
    for path in (options.trainer, options.model / "config.json"):
        if not path.is_file():
            parser.error(f"{path}: no such file.")
    if options.tokens < 2:
        parser.error(f"--tokens: expected 2 or more, found {options.tokens}.")

    launch = trainer.under_mpirun([options.trainer.resolve()], options.ranks)
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        try:
            if options.chats:
                chats = read_shards(trainer.tokenize(options.model, work / "chats", options.chats))
                rows = first_pack(chats, options.tokens)
            else:
                rows = edge_rows(options.model, options.tokens)
            result = check_model(launch, options.model, rows, work, *options.flags, device=options.device)
        except CheckFailed as failure:
            print(f"{failure}\nFAILED")
            return 1
    print(result.table(), f"{len(rows)} examples, {trainer.count_tokens(rows)} tokens", result.summary(), sep="\n")
    print(*result.failures(), "FAILED" if result.failures() else "passed", sep="\n")
    return 1 if result.failures() else 0


if __name__ == "__main__":
    sys.exit(main())
