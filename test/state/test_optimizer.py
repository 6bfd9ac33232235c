"""Schedules, clipping, weight decay, and small updates in bf16."""

import math

import pytest
import torch
from helpers import ROWS, assert_tensors_close, read_tensors

DECAYS = {"constant": lambda p: 1, "linear": lambda p: 1 - p, "cosine": lambda p: (1 + math.cos(math.pi * p)) / 2}


@pytest.fixture(scope="module")
def model(tiny_model):
    """In fp32, so that the export shows small moves; and text only, so that every tensor trains."""
    return tiny_model(dtype="F32", multimodal=False)


def moves(run, model):
    start = read_tensors(model)
    return {name: weight - start[name] for name, weight in read_tensors(run.out / "model").items()}


@pytest.mark.parametrize(
    ("flags", "schedule", "steps", "warmup"),
    [
        ([], "cosine", 40, 2),
        (["--schedule", "cosine", "--warmup", 0], "cosine", 5, 0),
        (["--schedule", "linear", "--warmup", 3], "linear", 8, 3),
        (["--schedule", "constant", "--warmup", 2], "constant", 5, 2),
        (["--warmup", 10], "cosine", 3, 10),
        ([], "cosine", 1, 1),
    ],
)
def test_schedules(cpu, flags, schedule, steps, warmup):
    rates = cpu.train("--lr", 2e-3, "--steps", steps, *flags, rows=ROWS[:1]).series("lr")
    shares = [
        step / warmup if step <= warmup else DECAYS[schedule]((step - 1 - warmup) / (steps - warmup))
        for step in range(1, steps + 1)
    ]
    assert rates == pytest.approx([2e-3 * share for share in shares], rel=1e-6)


@pytest.mark.parametrize("clip", [0, 0.25, 1000])
def test_clipping_scales_the_whole_gradient_and_the_norm_is_reported_before_it(cpu, model, tmp_path, clip):
    """AdamW's first step is -lr g / (|g| + eps), so a large eps lets the gradient's scale show."""
    dump = tmp_path / "gradients.safetensors"
    run = cpu.train("--steps", 1, "--lr", 100, "--eps", 1, "--clip", clip, "--dump-grads", dump, model=model)
    gradients = read_tensors(dump)
    norm = math.sqrt(sum(value.double().square().sum() for value in gradients.values()))
    assert 0.5 < norm < 1000
    assert run.series("grad_norm") == pytest.approx([norm], rel=1e-5)
    clipped = {name: value * (min(1, clip / norm) if clip else 1) for name, value in gradients.items()}
    assert_tensors_close(moves(run, model), {name: -100 * g / (g.abs() + 1) for name, g in clipped.items()}, 1e-4)


def test_only_matrices_decay(cpu, model):
    plain, decayed = (
        moves(cpu.train("--steps", 1, "--lr", 0.01, "--weight-decay", decay, model=model), model) for decay in (0, 3)
    )
    expected = {name: -0.03 * weight * (weight.dim() == 2) for name, weight in read_tensors(model).items()}
    assert_tensors_close({name: decayed[name] - plain[name] for name in plain}, expected, 1e-4)


def test_bf16_keeps_updates_far_below_its_spacing(cpu, cpu_bf16, model):
    """100 steps of 1e-6 on one example, where a weight's neighbours in bf16 are up to 1e-3 away."""
    flags = ["--steps", 100, "--lr", 1e-6, "--schedule", "constant", "--warmup", 0]
    exact, rounded = (moves(build.train(*flags, model=model, rows=ROWS[2:3]), model) for build in (cpu, cpu_bf16))
    for name, move in exact.items():
        if move.dim() == 2:
            assert move.abs().max() == pytest.approx(1e-4, rel=0.1), name
            assert torch.sum(rounded[name] * move) / torch.sum(move * move) == pytest.approx(1, abs=0.1), name
