"""--fp8, which the CPU back end rounds as a GPU does."""

import math
import re
import statistics

import check_model
import pytest
import reference
from check_model import Errors, Step
from fp8_reference import use_fp8
from helpers import SMALL, assert_tensors_close, read_tensors
from make_tiny_model import PRESETS
from safetensors.torch import save_file
from trainer import execute, random_rows

TRAINING = ("--fp8", "--steps", 3, "--batch", 3, "--lr", 1e-3)


@pytest.mark.parametrize("spec", [SMALL, PRESETS["qwen3"]], ids=["qwen3_5", "qwen3"])
def test_the_recipe_is_the_one_that_pytorch_emulates(cpu, tiny_model, tmp_path, spec):
    """fp32's last bit flips a few roundings, and those spread, so the two agree far better than FP8 is exact."""
    model, rows = tiny_model(spec, ffn=144, layers=2), random_rows([128], spec.vocabulary)
    ours = check_model.trainer_step([cpu.program], model, rows, tmp_path, "--fp8")
    emulated = Step(*reference.loss_and_gradients(use_fp8(reference.load_model(model)), rows))
    exact = Step(*reference.loss_and_gradients(reference.load_model(model), rows))
    to_emulated, to_exact = (Errors.between(ours, other).gradients for other in (emulated, exact))
    assert 0.01 < statistics.median(to_exact.values()) < 0.3
    assert statistics.median(to_emulated.values()) < 0.2 * statistics.median(to_exact.values())
    assert max(to_emulated.values()) < 0.5 * max(to_exact.values())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_bits_do_not_depend_on_what_is_recomputed(cpu_build, precision):
    runs = [cpu_build(precision).train(*TRAINING, "--recompute", level) for level in ("none", "light", "mlp", "full")]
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
    assert run.series("val_loss") == pytest.approx(afresh.series("val_loss"), rel=1e-7)


def test_layers_travel_as_one_byte_a_weight(cpu_bf16, tiny_model):
    """Seen on an emulated link so slow that it sets the time. Gradients still travel in bf16."""

    def link_seconds(*flags):
        model = tiny_model(layers=6, ffn=2048, vocabulary=16)
        bench = ["--bench", "--world", 2, "--link-gbs", 0.005, "--steps", 1, "--tokens", 32, "--profile"]
        table = execute([cpu_bf16.program, "--model", model, *bench, *flags]).succeeded().stdout
        return float(re.search(r"emulated_collective +([\d.]+)", table)[1])

    assert (
        0.55 < link_seconds("--fp8") / link_seconds() < 0.85
    )  # 2/3 but for the last layer, the small tensors and noise


def test_zero_rows_zero_matrices_and_an_outlier_stay_finite(cpu_bf16, model_copy):
    model = model_copy()
    tensors = read_tensors(model)
    for name, tensor in tensors.items():
        if name.endswith(("layers.0.mlp.down_proj.weight", "layers.1.self_attn.o_proj.weight")):
            tensor.zero_()  # so the gradients below them are all zero too
        elif name.endswith("embed_tokens.weight"):
            tensor[: SMALL.vocabulary // 2] = 0
        elif name.endswith("layers.1.mlp.up_proj.weight"):
            tensor[0, 0] = 1e4
    save_file(tensors, model / "model.safetensors")
    run = cpu_bf16.train("--fp8", "--steps", 2, "--batch", 3, model=model, ranks=2)  # one rank has an empty pack
    assert all(value is not None and 0 < value < math.inf for value in run.series("loss") + run.series("grad_norm"))


@pytest.mark.parametrize(("before", "after"), [(["--fp8"], []), ([], ["--fp8"]), (["--fp8"], ["--fp8"])])
def test_a_run_resumes_with_or_without_the_flag(cpu_bf16, before, after):
    flags = ("--steps", 3, "--batch", 3, "--lr", 1e-3, "--save-every", 2)
    whole = cpu_bf16.train(*flags, *before)
    losses, weights = whole.series("loss"), read_tensors(whole.out / "model")
    resumed = cpu_bf16.train(*flags, *after, "--resume", out=whole.out)
    assert resumed.series("resumed_from") == [2]
    assert resumed.series("loss") == pytest.approx(losses, rel=0.02)
    assert (resumed.series("loss") == losses) == (before == after)
    if before == after:
        assert_tensors_close(read_tensors(resumed.out / "model"), weights, 0)


def test_an_odd_width_is_refused(cpu, tiny_model):
    cpu.refuses(["--fp8", "multiples of 16", "intermediate_size is 40"], "--fp8", model=tiny_model(ffn=40))
