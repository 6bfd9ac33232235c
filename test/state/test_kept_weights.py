"""With memory to spare, gathered weights stay until they are updated: the same bits, and less traffic."""

from dataclasses import replace

import pytest
from bit_helpers import bits, train
from helpers import FOR_INT8, SMALL
from trainer import execute, random_pairs

ROOMY = ("--gpu-gib", 5)
KEPT = "there is room to keep gathered weights"
LORA = ("--lora-rank", 4, "--shard-ranks", 2)
DEEP, DEEP_INT8 = replace(SMALL, layers=3), replace(FOR_INT8, layers=3, attention_interval=1)


@pytest.mark.parametrize(
    ("spec", "flags", "ranks"),
    [
        (DEEP, ["--batch", 4, "--eval-every", 1], 2),
        (replace(DEEP, tied=True), ["--shard-ranks", 2], 4),
        (DEEP, ["--fp8", *LORA], 2),
        (DEEP, ["--freeze", "*.layers.0.*,*.up_proj.*", "--offload", "weights,optimizer"], 2),
        (DEEP_INT8, ["--int8", "--batch", 6, "--freeze", "*.mlp.*"], 3),
    ],
    ids=["accumulated", "tied-replicas", "fp8-lora", "frozen-offloaded", "int8-frozen"],
)
def test_keeping_them_keeps_the_bits(cpu_bf16, tiny_model, spec, flags, ranks):
    plain, kept = (train(cpu_bf16, *flags, *more, model=tiny_model(spec), ranks=ranks) for more in ((), ROOMY))
    assert KEPT in kept.stdout and KEPT not in plain.stdout
    assert bits(kept) == bits(plain)


def test_a_references_frozen_weights_do_not_outlast_its_pass(cpu_bf16, tiny_model):
    pairs = random_pairs([(5, 9, 3), (12, 4, 20), (7, 7, 8)], SMALL.vocabulary)
    flags = (*LORA, "--steps", 2, "--save-every", 2, "--reference", tiny_model(DEEP, seed=1))
    inputs = {"model": tiny_model(DEEP), "rows": pairs, "val": pairs, "ranks": 2}
    plain, kept = (cpu_bf16.train(*flags, *more, **inputs) for more in ((), ROOMY))
    assert KEPT in kept.stdout
    assert bits(kept) == bits(plain)


@pytest.fixture
def one_rank_of_two(cpu_bf16, tiny_model):
    command = [cpu_bf16.program, "--model", tiny_model(DEEP), "--world", 2, "--tokens", 128, "--bench-length", 64]
    return lambda *flags: execute([*command, "--steps", 1, *flags]).succeeded()


@pytest.mark.parametrize("mode", ["--plan", "--bench"])
def test_a_step_gathers_what_trains_once_and_what_is_frozen_never(one_rank_of_two, mode):
    def traffic(*flags):
        return one_rank_of_two(mode, *ROOMY, *flags).summary["link_bytes_per_step"]

    # A pack's gradient has as many bytes as a gather: 1 + 1 of them with one pack a rank, and 1 + 3 with three.
    assert traffic("--batch", 6) == pytest.approx(2 * traffic(), rel=0.05)
    adapters = ("--lora-rank", 1, "--shard-ranks", 2)
    assert traffic(*adapters) < 0.2 * traffic(*adapters, "--recompute", "none")


def test_they_are_the_first_thing_that_a_smaller_gpu_gives_up(one_rank_of_two):
    roomy = one_rank_of_two("--plan", *ROOMY)
    smaller = one_rank_of_two("--plan", "--gpu-gib", 3 + roomy.summary["peak_gib"] - 1e-4)
    assert KEPT in roomy.stdout and KEPT not in smaller.stdout
    assert "recompute none in 3 layers\n" in smaller.stdout
