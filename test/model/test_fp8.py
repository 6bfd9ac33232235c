"""--fp8, which the CPU back end rounds as a GPU does."""

import shutil
import statistics
from dataclasses import replace

import check_model
import numpy as np
import pytest
import reference
import torch
from check_model import Errors, Step
from fp8_reference import Product, use_fp8
from helpers import SMALL, assert_tensors_close, build, read_tensors
from make_tiny_model import PRESETS
from trainer import execute, random_rows

TRAINING = ("--fp8", "--steps", 3, "--batch", 3, "--lr", 1e-3)


def test_single_products_equal_pytorchs_on_every_seed(build_folder, tmp_path):
    """On equal inputs every rounding is the same, and only the order of fp32's sums differs."""
    program = build_folder / "cpu-fp32/test/model/fp8_products"
    build(build_folder, "fp32", program)
    rows, width_in, width_out = 128, 48, 144
    for seed in range(16):
        torch.manual_seed(seed)
        inputs = {
            "x": torch.randn(rows, width_in) ** 3,  # with outliers
            "weight": (0.02 * torch.randn(width_out, width_in)).bfloat16().float(),  # with ties
            "d_y": torch.randn(rows, width_out) * 10 ** -(3 + 6 * torch.rand(rows, 1)),  # some rows underflow
        }
        for name, values in inputs.items():
            values.numpy().tofile(tmp_path / name)
        execute([program, rows, width_in, width_out], cwd=tmp_path).succeeded()
        x, weight, d_y = inputs.values()
        y = Product.apply(x.requires_grad_(), weight.requires_grad_())
        y.backward(d_y)
        expected = {"y": y.detach().flatten(), "d_x": x.grad.flatten(), "d_weight": weight.grad.flatten()}
        found = {name: torch.from_numpy(np.fromfile(tmp_path / name, np.float32)) for name in expected}
        assert_tensors_close(found, expected, 1e-6)


@pytest.mark.parametrize("spec", [SMALL, replace(PRESETS["qwen3"], layers=1)], ids=["qwen3_5", "qwen3"])
def test_the_recipe_is_the_one_that_pytorch_emulates(cpu, tiny_model, tmp_path, spec):
    """Where fp32's last bit flips one rounding, that flips others, so about a third of all inputs agree only roughly.
    With another recipe, even for one tensor, none would agree closely."""
    model = tiny_model(spec, hidden=32, ffn=144, heads=2, kv_heads=1)
    references = use_fp8(reference.load_model(model)), reference.load_model(model)
    worst = []
    for seed in range(16):
        rows = random_rows([128], SMALL.vocabulary, seed)  # no padding, whose rows would count towards the scales
        ours = check_model.trainer_step([cpu.program, "--fp8"], model, rows, tmp_path / str(seed))
        steps = (Step(*reference.loss_and_gradients(each, rows)) for each in references)
        to_emulated, to_exact = (Errors.between(ours, step).gradients.values() for step in steps)
        assert 0.03 < statistics.median(to_exact) < 0.3, seed
        assert statistics.median(to_emulated) < 0.75 * statistics.median(to_exact), seed
        worst.append(max(to_emulated))
    assert sum(error < 1e-2 for error in worst) >= len(worst) / 4, worst


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_bits_do_not_depend_on_what_is_recomputed(cpu_build, tiny_model, precision):
    """Two layers of each kind, so that a maximum kept from the forward pass can be the wrong layer's."""
    trainer, model = cpu_build(precision), tiny_model(layers=4)
    runs = [trainer.train(*TRAINING, "--recompute", level, model=model) for level in ("none", "light", "mlp", "full")]
    assert "FP8" in runs[0].stdout.splitlines()[0]
    for run in runs[1:]:
        assert run.series("grad_norm") == runs[0].series("grad_norm")
        assert_tensors_close(read_tensors(run.out / "model"), read_tensors(runs[0].out / "model"), 0)


@pytest.mark.parametrize(("ranks", "shard_ranks", "tied"), [(2, 2, True), (3, 3, False), (4, 2, False)])
def test_ranks_agree_with_one(cpu, tiny_model, ranks, shard_ranks, tied):
    model = tiny_model(layers=3, tied=tied)
    alone, expected = cpu.first_step("--fp8", "--batch", 3, model=model)
    step, found = cpu.first_step("--fp8", "--batch", 3, "--shard-ranks", shard_ranks, model=model, ranks=ranks)
    assert step["loss"] == pytest.approx(alone["loss"], rel=1e-7)
    assert_tensors_close(found, expected, 1e-5)


def test_the_scales_follow_the_weights_on_every_rank(cpu, tiny_model):
    """At this rate the weights' maxima grow severalfold, so stale scales would clip them."""
    model, val = tiny_model(dtype="F32"), random_rows([40, 20], SMALL.vocabulary)
    run = cpu.train("--fp8", "--steps", 3, "--lr", 0.5, "--schedule", "constant", model=model, val=val, ranks=2)
    afresh = cpu.train("--fp8", "--steps", 0, model=run.out / "model", val=val)
    assert run.series("val_loss")[-1:] == pytest.approx(afresh.series("val_loss"), rel=1e-7)


def test_layers_travel_as_one_byte_a_weight(cpu_bf16, tiny_model):
    """A layer is gathered twice, the last one once, and its gradient travels in bf16 either way."""
    model = tiny_model(layers=4, ffn=2048, vocabulary=16)
    bench = [cpu_bf16.program, "--model", model, "--bench", "--world", 2, "--steps", 1, "--tokens", 32]
    plain, fp8 = (execute([*bench, *flags]).succeeded().summary["link_bytes_per_step"] for flags in ([], ["--fp8"]))
    assert fp8 / plain == pytest.approx((7 * 1 + 4 * 2) / (7 * 2 + 4 * 2), abs=0.01)


@pytest.mark.parametrize(("before", "after"), [("true", "false"), ("false", "true"), ("true", "true")])
def test_a_run_resumes_with_or_without_the_flag(cpu_bf16, tmp_path, before, after):
    flags = ("--steps", 3, "--batch", 3, "--lr", 1e-3, "--save-every", 2)
    whole = cpu_bf16.train(*flags, f"--fp8={before}")
    losses, weights = whole.series("loss"), read_tensors(whole.out / "model")
    shutil.copytree(whole.out / "checkpoints/step_00000002", tmp_path / "checkpoints/step_00000002")
    resumed = cpu_bf16.train(*flags, f"--fp8={after}", "--resume", out=tmp_path)
    assert resumed.series("resumed_from") == [2]
    assert resumed.series("loss") == pytest.approx(losses[2:], rel=0.02)
    assert (resumed.series("loss") == losses[2:]) == (before == after)
    if before == after:
        assert_tensors_close(read_tensors(resumed.out / "model"), weights, 0)


def test_an_odd_width_is_refused(cpu, tiny_model):
    cpu.refuses(["--fp8", "multiples of 16", "intermediate_size is 40"], "--fp8", model=tiny_model(ffn=40))
