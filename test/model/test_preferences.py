"""The preference objectives: losses, metrics and gradients against PyTorch's."""

import json
import math

import lora_reference
import peft
import pytest
import reference
from helpers import FOR_INT8, PAIRS, SMALL, assert_tensors_close
from preference_reference import Objective, metrics_and_gradients
from trainer import count_tokens, execute, random_pairs

# Packs of 64 hold the five short pairs together and each long one alone. On 3 ranks, the second round has one pack.
UNEVEN = random_pairs([(2, 3, 4), (1, 1, 9), (3, 2, 2), (4, 5, 1), (2, 6, 3), *[(10, 25, 18)] * 3], SMALL.vocabulary)
OBJECTIVES = [
    Objective("dpo", beta=0.3),
    Objective("ipo", beta=0.7, sft_weight=0.5),
    Objective("simpo", beta=2, margin=1.2),
    Objective("orpo", beta=0.4, sft_weight=0.25),
]


def assert_matches(found, expected, prefix=""):
    assert {key: found[prefix + key] for key in expected} == pytest.approx(expected, rel=2e-5, abs=2e-5)


def assert_step_matches(step, expected):
    assert_matches(step[0], expected[0])
    assert_tensors_close(reference.as_in_transformers(step[1]), expected[1], 1e-3)


@pytest.mark.parametrize("objective", OBJECTIVES, ids=lambda objective: objective.name)
def test_uneven_packs_on_1_and_3_ranks_give_the_mean_over_all_pairs(cpu, tiny_model, tmp_path, objective):
    other = tiny_model(seed=1)
    expected = metrics_and_gradients(objective, *map(reference.load_model, (cpu.model, other)), UNEVEN)
    assert 0 < expected[0]["reward_accuracy"] < 1
    flags = [*objective.flags(), *(["--reference", other] if objective.has_reference else []), "--batch", 4]
    for ranks in (None, 3):
        out = tmp_path / str(ranks)
        assert_step_matches(cpu.first_step(*flags, rows=UNEVEN, val=UNEVEN, ranks=ranks, out=out), expected)
        assert_matches(json.loads((out / "metrics.jsonl").read_text().splitlines()[0]), expected[0], "val_")
        assert (out / "reference_log_p").exists() == objective.has_reference


@pytest.mark.parametrize(
    ("changes", "flags"),
    [({"experts": 6}, []), ({"tied": True}, ["--batching", "padded", "--recompute", "full"])],
    ids=["experts", "tied and padded"],
)
def test_other_models_and_layouts(cpu, tiny_model, changes, flags):
    model, other = tiny_model(**changes), tiny_model(**changes, seed=1)
    expected = metrics_and_gradients(Objective("dpo"), *map(reference.load_model, (model, other)), PAIRS)
    step = cpu.first_step("--reference", other, "--batch", 9, *flags, model=model, rows=PAIRS, tokens=128)
    assert_step_matches(step, expected)


@pytest.mark.parametrize("names_the_base", [False, True])
def test_the_reference_of_lora_from_has_that_adapter_and_a_named_one_has_none(cpu, tmp_path, names_the_base):
    adapter = lora_reference.write_adapter(cpu.model, tmp_path / "adapter", 4)
    adapted = peft.PeftModel.from_pretrained(reference.load_model(cpu.model), adapter, is_trainable=True)
    other = reference.load_model(cpu.model) if names_the_base else adapted
    metrics, gradients = metrics_and_gradients(Objective("dpo"), adapted, other, PAIRS)
    assert (metrics["reward_margin"] != 0) == names_the_base
    flags = ["--lora-from", adapter, "--batch", 9, *(["--reference", cpu.model] if names_the_base else [])]
    step, found = cpu.first_step(*flags, rows=PAIRS)
    assert_matches(step, metrics)
    assert_tensors_close(
        reference.as_in_transformers(found),
        {name.replace(".default", ""): value for name, value in gradients.items()},
        1e-3,
    )


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ([], 3),
        (["--int8"], None),
        (["--int8", "--lora-rank", 4], 3),
        (["--fp8", "--recompute", "full"], 3),
        (["--recompute", "light8"], None),
    ],
    ids=str,
)
def test_the_first_loss_is_ln_2_in_any_precision(cpu_bf16, tiny_model, flags, ranks):
    model = tiny_model(FOR_INT8)
    run = cpu_bf16.train("--steps", 1, "--batch", 3, *flags, model=model, rows=PAIRS, val=PAIRS[:3], ranks=ranks)
    assert [run.series("loss")[0], run.series("val_loss")[0]] == pytest.approx([math.log(2)] * 2, abs=1e-9)
    assert run.series("reward_margin") == [0]
    assert run.series("grad_norm")[0] > 0


def test_int8_keeps_the_signs_and_sizes_of_the_members_weights(cpu, tiny_model):
    exact, rounded = (
        cpu.first_step("--batch", 3, *flags, model=tiny_model(FOR_INT8), rows=PAIRS)[1] for flags in ([], ["--int8"])
    )
    matrices = [name for name in exact if name.endswith(("proj.weight", "lm_head.weight"))]
    assert_tensors_close(*({name: each[name] for name in matrices} for each in (rounded, exact)), 0.1)


def test_long_members_that_differ_in_one_token_and_span_two_chunks_of_the_head(cpu, tiny_model):
    """Each sum is about -25,000, where fp32 has steps of 0.002."""
    thin = {"attention_interval": 3, "layers": 1}
    model, other = tiny_model(**thin), tiny_model(**thin, seed=1)
    (pair,) = random_pairs([(1, 4000, 0)], SMALL.vocabulary)
    pair["rejected"] = {key: [*values[:-1], 7] for key, values in pair["chosen"].items()}
    tokens = count_tokens(list(pair.values()))
    step, gradients = cpu.first_step(
        "--reference", other, "--preference-beta", 1, model=model, rows=[pair], tokens=tokens
    )
    expected = metrics_and_gradients(Objective("dpo", beta=1), *map(reference.load_model, (model, other)), [pair])
    assert step["supervised_tokens"] == 8000
    assert step["reward_margin"] == pytest.approx(expected[0]["reward_margin"], abs=1e-4)
    assert_tensors_close(reference.as_in_transformers(gradients), expected[1], 1e-3)


def test_a_benchmark_reports_the_reference_pass_if_there_is_one(cpu):
    command = [cpu.program, "--model", cpu.model, "--bench", "--world", 8, "--steps", 1, "--tokens", 128]
    plain, dpo, orpo = (
        execute([*command, "--bench-length", 32, "--objective", name]).succeeded().summary
        for name in ("sft", "dpo", "orpo")
    )
    assert dpo["reference_tokens_per_second"] > 0
    assert "reference_tokens_per_second" not in plain | orpo
    assert (dpo["peak_gib"], dpo["flops_per_step"]) == (plain["peak_gib"], plain["flops_per_step"])
