"""Gate and up kept in 8 bits: --recompute light8, and the levels that only auto chooses."""

import re
import statistics

import lora_reference
import pytest
from helpers import FOR_INT8, SMALL, assert_tensors_close, read_tensors
from reference import relative_error

ROUNDS = "keep gate and up in 8 bits"


def a_byte_short(plan):
    """The flag for a GPU on which that plan just fails to fit."""
    sizes = re.findall(r"(?m)^  \w.* GiB +([\d,]+) bytes", plan.stdout)
    return ["--gpu-gib", 3 + (sum(int(size.replace(",", "")) for size in sizes) - 1) / 2**30]


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_light8_adds_less_error_than_bf16_has_and_leaves_the_loss(cpu, cpu_bf16, tiny_model, tmp_path, lora):
    model = tiny_model(ffn=136)  # the last block of 32 is short
    flags = ["--lora-from", lora_reference.write_adapter(model, tmp_path, 4)] if lora else []
    (step, exact), (rounded_step, rounded), (_, bf16), (_, both) = (
        build.first_step(*flags, "--recompute", level, model=model)
        for build in (cpu, cpu_bf16)
        for level in ("light", "light8")
    )

    def median_error(gradients):
        return statistics.median(relative_error(gradients[name], value) for name, value in exact.items())

    assert rounded_step["loss"] == step["loss"]
    assert 0 < median_error(rounded) < median_error(bf16)
    assert median_error(both) < 1.25 * median_error(bf16)


@pytest.mark.parametrize(
    ("spec", "flags"), [(SMALL, []), (FOR_INT8, ["--int8"]), (SMALL, ["--fp8"])], ids=["bf16", "int8", "fp8"]
)
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_mixer8_has_the_bits_of_light8(cpu_bf16, tiny_model, tmp_path, spec, flags, lora):
    model = tiny_model(spec, ffn=448)
    flags = [*flags, *(["--lora-from", lora_reference.write_adapter(model, tmp_path, 4)] if lora else [])]
    small_gpu, wanted = [], "recompute mixer8 in 2 layers\n"
    while wanted not in (plan := cpu_bf16.train("--plan", *flags, *small_gpu, model=model)).stdout:
        assert plan.summary["fits"], "auto never chose mixer8 for both layers"
        small_gpu = a_byte_short(plan)
    found, expected = (
        cpu_bf16.train("--steps", 1, "--lr", 1e-2, *flags, *memory, model=model)
        for memory in (small_gpu, ["--recompute", "light8"])
    )
    assert wanted in found.stdout
    assert found.series("grad_norm") == expected.series("grad_norm")
    assert_tensors_close(read_tensors(found.out / "model"), read_tensors(expected.out / "model"), 0)


def test_auto_rounds_in_bf16_alone_and_says_so(cpu, cpu_bf16, tiny_model):
    model = tiny_model(layers=6, ffn=448)

    def output(build, *flags):
        small_gpu = a_byte_short(build.train("--plan", *flags, "--recompute", "light", model=model))
        return build.train("--steps", 1, *flags, *small_gpu, model=model).stdout

    text = output(cpu_bf16)
    rounding = re.search(r"recompute light8 in (\d) layers, light in", text)
    assert rounding, text
    assert re.search(f"memory: {rounding[1]} layers {ROUNDS}.*--recompute mlp", text)
    text = output(cpu)
    assert re.search(r"recompute mlp in \d layers, light in \d\n", text) and ROUNDS not in text
    assert ROUNDS not in output(cpu_bf16, "--fp8")  # which always rounds them
    for asked in [], ["--recompute", "light8"]:
        assert ROUNDS not in cpu_bf16.train("--steps", 1, *asked, model=model).stdout
