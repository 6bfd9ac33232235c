"""Mixtures of experts: against transformers, and what routing could get wrong."""

import functools
import math
import re
import shutil
from dataclasses import replace

import check_model
import pytest
import reference
import routing
import torch
from helpers import (
    FOR_INT8,
    ROWS,
    SMALL,
    assert_one_message,
    assert_tensors_close,
    edit_json,
    read_tensors,
    shared_file,
)
from kill_and_resume import forget_finish
from make_tiny_model import PRESETS
from trainer import count_tokens, execute, random_rows, under_mpirun
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

MIXTURE = replace(SMALL, experts=6, dtype="F32")
# Split experts, a dense layer between two sparse ones, no shared expert, and weights that do not add up to 1.
QWEN3 = replace(PRESETS["qwen3_moe"], hidden=32, heads=2, kv_heads=1, chosen_experts=3, norm_topk_prob=False)
IN_INT8 = replace(FOR_INT8, experts=6, expert_ffn=64, shared_ffn=64)
BOTH = pytest.mark.parametrize("spec", [MIXTURE, QWEN3], ids=["qwen3_5_moe", "qwen3_moe"])
FEW_ROWS = ROWS[:6]  # 158 tokens
LOAD_KEYS = ("expert_load_max", "expert_load_top_tenth", "experts_idle")


@pytest.fixture(scope="module")
def without_ties(tiny_model):
    """The first seed's model that is sure of all its choices for FEW_ROWS."""

    def is_sure(folder):
        return routing.narrowest_choice(reference.load_model(folder), FEW_ROWS) > 1e-4

    return functools.cache(lambda spec: next(filter(is_sure, (tiny_model(spec, seed=seed) for seed in range(20)))))


@pytest.fixture(scope="module")
def steered(tiny_model, tmp_path_factory):
    return functools.cache(
        lambda spec: routing.steer(shutil.copytree(tiny_model(spec), tmp_path_factory.mktemp("steered") / "model"))
    )


def of_experts(tensors):
    found = {name: value for name, value in reference.as_in_transformers(tensors).items() if ".experts." in name}
    return {name: value for name, value in found.items() if not name.startswith("mtp.")}


def experts_with_gradient(gradients):
    """For each of the experts' parameters."""
    return {tuple(value.flatten(1).any(1).nonzero()[:, 0].tolist()) for value in of_experts(gradients).values()}


@BOTH
@pytest.mark.parametrize("ranks", [None, 3])
def test_loss_and_every_gradient_match(cpu, without_ties, tmp_path, spec, ranks):
    launch = under_mpirun([cpu.program], ranks)
    assert check_model.check_model(launch, without_ties(spec), FEW_ROWS, tmp_path, "--tokens", 64).failures() == []


@pytest.mark.parametrize(
    ("spec", "precision", "ranks"),
    [(MIXTURE, "fp32", 3), (QWEN3, "fp32", None), (replace(MIXTURE, hidden=96, key_heads=8), "bf16", None)],
)
def test_with_an_expert_that_gets_no_token_and_one_that_gets_all(cpu_build, steered, tmp_path, spec, precision, ranks):
    launch = under_mpirun([cpu_build(precision).program], ranks)
    step = check_model.trainer_step(launch, steered(spec), FEW_ROWS, tmp_path, "--tokens", 128)
    assert check_model.compare(step, steered(spec), FEW_ROWS, "cpu").failures() == []
    assert experts_with_gradient(step.gradients) == {(0, 2, 3, 4, 5)}
    load = [step.run.series(key)[0] for key in LOAD_KEYS]
    assert load == pytest.approx([6 / spec.chosen_experts, 1 / spec.chosen_experts, 1 / 6], rel=1e-5)
    assert step.run.series("balance_loss") == []


@pytest.mark.parametrize(
    ("spec", "packs", "flags", "ranks"),
    [
        (MIXTURE, [FEW_ROWS], ("--tokens", 384, "--batching", "padded"), None),
        (QWEN3, [FEW_ROWS[1:2], FEW_ROWS[5:]], ("--tokens", 64), 3),
    ],
    ids=["padding between the examples", "unequal packs, and a rank without one"],
)
def test_the_balancing_loss_is_transformers_and_leaves_padding_out(
    cpu, without_ties, tmp_path, spec, packs, flags, ranks
):
    folder, rows = without_ties(spec), [row for pack in packs for row in pack]
    launch = under_mpirun([cpu.program], ranks)
    step = check_model.trainer_step(launch, folder, rows, tmp_path, "--balance-loss", 3, *flags)
    model, balance = reference.load_model(folder), 0
    for pack in packs:
        of_pack = load_balancing_loss_func(tuple(routing.router_logits(model, pack)), 6, spec.chosen_experts)
        balance += of_pack * count_tokens(pack) / count_tokens(rows)
    loss = sum(reference.row_losses(model, rows))
    (loss + 3 * balance).backward()
    assert (step.loss, *step.run.series("balance_loss")) == pytest.approx((loss.item(), balance.item()), abs=1e-5)
    assert_tensors_close(step.gradients, {name: weight.grad for name, weight in model.named_parameters()}, 1e-3)

    choices = [logits.topk(spec.chosen_experts).indices.flatten() for logits in routing.router_logits(model, rows)]
    busiest = max(int(torch.bincount(of_layer).max()) for of_layer in choices) * 6 / len(choices[0])
    assert step.run.series("expert_load_max") == pytest.approx([busiest], rel=1e-5)


@pytest.mark.parametrize("ranks", [None, 2])
def test_an_expert_that_loses_its_tokens_only_decays(cpu, steered, ranks):
    """Each step has one example, which goes to expert 2 or to expert 3. Without momentum, no gradient is no move."""
    model, rows = steered(MIXTURE), [{key: list(range(i, 200, 4)) for key in ("input_ids", "labels")} for i in (0, 1)]
    flags = ("--batch", 1, "--lr", 1e-4, "--weight-decay", 1000, "--beta1", 0, "--schedule", "constant")
    runs = [cpu.train("--steps", steps, *flags, model=model, rows=rows, ranks=ranks) for steps in (1, 2)]
    weights = [of_experts(read_tensors(folder)) for folder in (model, *(run.out / "model" for run in runs))]
    for name in weights[0]:
        beyond_decay = [(weights[step + 1][name] - 0.9 * weights[step][name]).abs().amax((1, 2)) for step in (0, 1)]
        assert sorted((move > 1e-6).nonzero()[:, 0].tolist() for move in beyond_decay) == [[0, 2], [0, 3]]


@pytest.mark.parametrize(
    ("spec", "precision", "flags"),
    [(MIXTURE, "bf16", ("--balance-loss", 0.1)), (QWEN3, "fp32", ("--lora-rank", 3)), (IN_INT8, "bf16", ("--int8",))],
    ids=["bf16", "lora", "int8"],
)
def test_the_bits_do_not_depend_on_what_is_recomputed(cpu_build, tiny_model, spec, precision, flags):
    flags += ("--steps", 2, "--lr", 0.01, "--recompute")
    first, *others = (
        cpu_build(precision).train(*flags, level, model=tiny_model(spec)) for level in ("none", "light", "mlp", "full")
    )
    for run in others:
        assert_tensors_close(read_tensors(run.out / "model"), read_tensors(first.out / "model"), 0)
        assert run.series("expert_load_max") == first.series("expert_load_max")


def test_gate_and_up_kept_in_8_bits_change_the_gradients_little(cpu, tiny_model):
    exact, rounded = (cpu.first_step("--recompute", level, model=tiny_model(MIXTURE)) for level in ("light", "light8"))
    assert rounded[0]["loss"] == exact[0]["loss"]
    assert not any(torch.equal(value, exact[1][name]) for name, value in rounded[1].items() if ".experts." in name)
    assert_tensors_close(rounded[1], exact[1], 0.03)


def test_a_router_of_zeros_picks_the_first_experts(cpu, model_copy):
    model = routing.edit_tensors(model_copy(QWEN3), lambda name, value: "mlp.gate." in name and value.zero_())
    assert experts_with_gradient(cpu.first_step(model=model)[1]) == {(0, 1, 2)}


@pytest.mark.parametrize(("flags", "ranks"), [((), 3), (("--lora-rank", 3), None)], ids=["full", "lora"])
def test_int8_stays_close_to_fp32(cpu, steered, flags, ranks):
    flags += ("--batch", 3)
    exact, cast = (
        cpu.first_step(*flags, model=steered(IN_INT8)),
        cpu.first_step(*flags, "--int8", model=steered(IN_INT8), ranks=ranks),
    )
    assert cast[0]["loss"] == pytest.approx(exact[0]["loss"], abs=0.02)
    assert cast[0]["loss"] != exact[0]["loss"]
    of_mlps = [{name: value for name, value in step[1].items() if ".mlp." in name} for step in (cast, exact)]
    assert_tensors_close(*of_mlps, 0.15)


def test_int8_leaves_the_router_exact(cpu, model_copy):
    """With a mixer that adds nothing, the only layer's router has the same input in both precisions."""
    model = routing.edit_tensors(
        model_copy(IN_INT8, layers=1), lambda name, value: "out_proj" in name and value.zero_()
    )
    exact, cast = (cpu.train("--steps", 1, "--balance-loss", 1, *flags, model=model) for flags in ((), ("--int8",)))
    assert cast.series("loss") != exact.series("loss")
    for key in ("balance_loss", *LOAD_KEYS):
        assert cast.series(key) == exact.series(key)


def test_in_int8_an_example_is_blind_to_its_neighbours(cpu, tiny_model):
    """They have no targets. Their tokens move the example's rows among the experts' rows, and may change no scale."""
    losses = set()
    for seed in (1, 2):
        neighbours = [{**row, "labels": [-100] * len(row["labels"])} for row in random_rows([70, 90], 500, seed)]
        run = cpu.train("--steps", 1, "--int8", model=tiny_model(IN_INT8), rows=[ROWS[1], *neighbours], tokens=256)
        assert run.series("tokens") == [220]
        losses.add(*run.series("loss"))
    assert len(losses) == 1


@pytest.mark.parametrize("pattern", ["*.experts.*", "*.mlp.gate.*,*.shared_expert.up_proj.*", "*embed*,*.layers.0.*"])
def test_freezing_leaves_the_other_gradients_as_they_were(cpu, tiny_model, pattern):
    flags, model = ("--balance-loss", 1, "--batch", 2), tiny_model(MIXTURE)
    everything, (_, trained) = (
        cpu.first_step(*flags, model=model)[1],
        cpu.first_step(*flags, "--freeze", pattern, model=model, ranks=2),
    )
    frozen = re.compile(pattern.replace(".", r"\.").replace("*", ".*").replace(",", "|"))
    assert_tensors_close(trained, {name: value for name, value in everything.items() if not frozen.match(name)}, 1e-5)


def test_a_run_resumes_on_another_rank_count_with_its_balancing_loss(cpu, steered):
    model = steered(MIXTURE)
    whole = cpu.train("--steps", 3, "--batch", 2, "--save-every", 2, "--balance-loss", 0.5, model=model, ranks=2)
    expected, weights = whole.series("balance_loss"), read_tensors(whole.out / "model")
    forget_finish(whole.out)
    resumed = cpu.train("--resume", model=model, out=whole.out, ranks=3)
    assert resumed.series("resumed_from") == [2]
    assert resumed.series("balance_loss") == pytest.approx(expected, rel=1e-5)
    assert_tensors_close(read_tensors(resumed.out / "model"), weights, 1e-5)


def test_the_export_has_the_validation_loss_that_was_reported(cpu, steered):
    flags = ("--steps", 2, "--batch", 3, "--lr", 1e-3)
    run = cpu.train(*flags, model=steered(replace(QWEN3, dtype="F32")), rows=ROWS[:3], val=ROWS[:3])
    before, after = run.series("val_loss")
    assert after < before - 0.1
    assert reference.mean_loss(reference.load_model(run.out / "model"), ROWS[:3]) == pytest.approx(after, abs=1e-5)


def plan_parts(cpu, model, *flags):
    """The bytes of each part of one rank of 8."""
    plan = execute([cpu.program, "--plan", "--gpu-gib", 79, "--world", 8, "--model", model, *flags]).succeeded()
    parts = {name: int(size.replace(",", "")) for name, size in re.findall(r"  (\w+).* ([\d,]+) bytes", plan.stdout)}
    return plan, parts


def test_the_35b_fits_with_its_experts_in_bf16_and_split_over_the_ranks(cpu):
    plan, parts = plan_parts(cpu, shared_file("models/Qwen3.5-35B-A3B"), "--tokens", 16384)
    assert "34,660,610,688 parameters" in plan.stdout
    assert plan.summary["fits"]
    assert parts["weights"] == pytest.approx(34_660_610_688 * 2 / 8, rel=1e-3)


def test_the_plan_counts_sorted_rows_past_32_bits(cpu, model_copy):
    """2^32 elements are 8 choices of a pack of 262,144 tokens in 2,048 columns, or 16 of a band of 32,768 in 8,192."""
    model = model_copy(MIXTURE)

    def planned(tokens, channels, choices):
        sizes = {"hidden_size": channels, "num_experts": 64, "moe_intermediate_size": 1024}
        edit_json(model / "config.json", lambda c: c["text_config"].update(sizes, num_experts_per_tok=choices))
        return plan_parts(cpu, model, "--tokens", tokens, "--recompute", "light")[1]

    assert planned(262144, 2048, 8)["kept"] > MIXTURE.layers * 2**33
    assert planned(32768, 8192, 16)["scratch"] > 2**33 > planned(32768, 8192, 1)["scratch"]


def bench(cpu, model, *flags):
    return execute([cpu.program, "--bench", "--steps", 1, "--model", model, "--bench-length", 128, *flags]).succeeded()


def test_mfu_counts_the_chosen_experts_only(cpu, tiny_model):
    def flops(**changes):
        return bench(cpu, tiny_model(MIXTURE, **changes), "--tokens", 128).summary["flops_per_step"]

    per_weight = 6 * 128 * MIXTURE.layers
    assert flops(chosen_experts=3) - flops() == per_weight * 3 * MIXTURE.expert_ffn * MIXTURE.hidden
    assert flops(experts=7) - flops() == per_weight * MIXTURE.hidden  # a row of the router


def test_a_skewed_benchmark_gives_a_tenth_of_the_experts_half_of_the_tokens(cpu, tiny_model):
    model = tiny_model(MIXTURE, experts=80, chosen_experts=4, expert_ffn=8, hidden=128)
    even, skewed = (
        bench(cpu, model, "--tokens", 512, "--profile", *flags).stdout for flags in ((), ("--bench-skewed",))
    )
    shares = [float(re.search(r"busiest tenth got ([\d.]+)%", text)[1]) for text in (even, skewed)]
    assert shares[0] < 30
    assert math.isclose(shares[1], 50, abs_tol=8)
    assert re.search(r"(?m)^ *route ", even)


def test_what_a_model_cannot_do_is_refused(cpu, tiny_model):
    cpu.refuses(["--fp8", "--int8"], "--fp8", model=tiny_model(IN_INT8))
    cpu.refuses(["--int8", "moe_intermediate_size"], "--int8", model=tiny_model(IN_INT8, expert_ffn=40))
    cpu.refuses(["--balance-loss", "dense"], "--balance-loss", 0.01)
    cpu.refuses(["--bench-skewed goes with --bench"], "--bench-skewed", model=tiny_model(MIXTURE))
    skewed = execute([cpu.program, "--bench", "--bench-skewed", "--model", tiny_model(MIXTURE), "--tokens", 64])
    assert_one_message(skewed, 2, "2 experts", "1 of 6")
    cpu.refuses(["num_experts_per_tok is 33"], model=tiny_model(MIXTURE, experts=40, chosen_experts=33, expert_ffn=8))
