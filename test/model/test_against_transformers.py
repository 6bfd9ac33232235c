"""The CPU builds against transformers: gradients, ten steps of AdamW, and the export."""

import math
from dataclasses import replace

import check_model
import pytest
import reference
import torch
from helpers import ROWS, SMALL, assert_tensors_close, edit_json, read_tensors
from make_tiny_model import PRESETS
from trainer import random_rows

MODEL_TYPES = ["qwen3_5", "qwen3", "qwen2", "llama"]


def check(build, model, work):
    return check_model.check_model([build.program], model, check_model.edge_rows(model, 400), work)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_loss_and_every_gradient_match(cpu, tiny_model, tmp_path, model_type, tied):
    result = check(cpu, tiny_model(PRESETS[model_type], tied=tied), tmp_path)
    assert result.theirs is None  # so the limits are those of fp32
    assert ("lm_head.weight" in result.ours.gradients) != tied
    assert result.failures() == []


@pytest.mark.parametrize(
    "changes",
    [
        {"multimodal": False, "prefix": "model.", "dtype": "F16"},
        {"multimodal": False, "dtype": "F32", "files": 2},
        {"prefix": "model.", "files": 5},
        {"tied": True, "store_tied_head": True},
        {"vocabulary": 523, "attention_interval": 1},
        {"layers": 1},
    ],
    ids=[
        "text-f16",
        "text-long-prefix-f32",
        "short-prefix-many-files",
        "tied-head-stored",
        "odd-vocabulary",
        "no-attention",
    ],
)
def test_every_form_of_checkpoint_matches(cpu, tiny_model, tmp_path, changes):
    model = tiny_model(**changes)
    assert check_model.check_model([cpu.program], model, ROWS[:4], tmp_path).failures() == []
    assert read_tensors(tmp_path / "gradients.safetensors").keys() <= read_tensors(model).keys()


@pytest.mark.parametrize(
    ("model_type", "tied"), [("qwen3_5", False), ("qwen3", False), ("llama", False), ("llama", True)]
)
def test_a_pad_token_in_the_text_is_treated_as_in_transformers(cpu, model_copy, tmp_path, model_type, tied):
    """There, looking it up gives its embedding no gradient. SmolLM2 ends each turn with it."""
    model, pad = model_copy(PRESETS[model_type], tied=tied), ROWS[1]["input_ids"][3]
    edit_json(model / "config.json", lambda config: config.get("text_config", config).update(pad_token_id=pad))
    assert check_model.check_model([cpu.program], model, ROWS[:2], tmp_path).failures() == []


def test_a_tied_head_adds_up_both_gradients_over_several_packs(cpu, tiny_model, tmp_path):
    result = check_model.check_model([cpu.program], tiny_model(tied=True), ROWS[:8], tmp_path, "--tokens", 64)
    assert result.failures() == []


def test_a_head_that_is_computed_in_several_chunks_matches(cpu, tiny_model, tmp_path):
    model = tiny_model(PRESETS["llama"], layers=1, hidden=128, heads=2, kv_heads=1)
    rows = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in random_rows([300] * 30, 520)]
    assert check_model.check_model([cpu.program], model, rows, tmp_path).failures() == []


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_bf16_is_as_exact_as_transformers_in_bf16(cpu_bf16, tiny_model, tmp_path, model_type):
    result = check(cpu_bf16, tiny_model(PRESETS[model_type]), tmp_path)
    assert result.theirs is not None
    assert result.failures() == []


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_check_names_one_wrong_gradient(cpu_build, tiny_model, tmp_path, precision):
    step = check_model.trainer_step([cpu_build(precision).program], tiny_model(), ROWS[:2], tmp_path)
    name = "model.layers.0.linear_attn.in_proj_z.weight"
    step.gradients[name] *= {"fp32": 1.002, "bf16": 1.1}[precision]
    step.gradients["model.norm.weight"][3] = math.nan
    failures = check_model.compare(step, tiny_model(), ROWS[:2], "cpu").failures()
    assert [failure.split(":")[0] for failure in failures] == [name, "model.norm.weight"]


@pytest.mark.parametrize(
    "spec",
    [
        SMALL,
        replace(PRESETS["qwen3"], layers=1, tied=True),
        *(replace(PRESETS[name], layers=1) for name in ("qwen2", "llama")),
    ],
    ids=MODEL_TYPES,
)
def test_ten_steps_follow_pytorch(cpu, tiny_model, spec):
    """Each step is a whole epoch, so the order of the examples does not matter."""
    folder, rows = tiny_model(spec, dtype="F32"), ROWS[:4]
    flags = ["--lr", 2e-4, "--weight-decay", 0.1, "--beta1", 0.8, "--beta2", 0.99, "--eps", 1e-7, "--warmup", 2]
    run = cpu.train("--epochs", 10, "--batch", 4, *flags, model=folder, rows=rows)

    model = reference.load_model(folder)
    start = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    optimizer = reference.adamw(model, weight_decay=0.1, betas=(0.8, 0.99), eps=1e-7)
    losses, norms = [], []
    for share in [0.5, 1, *[(1 + math.cos(math.pi * i / 8)) / 2 for i in range(8)]]:
        loss = sum(reference.row_losses(model, rows))
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item())
        for group in optimizer.param_groups:
            group["lr"] = 2e-4 * share
        optimizer.step()

    assert max(norms) > 1  # so clipping took part
    assert run.series("loss") == pytest.approx(losses, abs=1e-5)
    assert run.series("grad_norm") == pytest.approx(norms, rel=1e-4)
    exported = {reference.text_name(name): weight for name, weight in read_tensors(run.out / "model").items()}
    moves = {name: weight.detach() - start[name] for name, weight in model.named_parameters()}
    assert_tensors_close({name: exported[name] - start[name] for name in moves}, moves, 1e-3)


@pytest.mark.parametrize(
    ("model_type", "changes", "limit"),
    [
        ("qwen3_5", {"dtype": "F32"}, 1e-5),
        ("qwen3_5", {"dtype": "BF16", "files": 3, "tied": True}, 2**-8),
        ("qwen3", {"dtype": "F16", "tied": True, "store_tied_head": True}, 2**-11),
        ("llama", {"dtype": "BF16"}, 2**-8),
    ],
)
def test_the_export_has_the_validation_loss_that_was_reported(cpu, tiny_model, model_type, changes, limit):
    """The limit of a 16-bit export is its dtype's relative rounding."""
    model, val = tiny_model(PRESETS[model_type], **changes), ROWS[:3]
    run = cpu.train("--steps", 3, "--batch", 3, "--lr", 1e-3, model=model, rows=val, val=val)
    reported = run.series("val_loss")[-1]
    assert reported < run.series("loss")[0] - 0.5  # the untrained weights would not pass
    assert reference.mean_loss(reference.load_model(run.out / "model"), val) == pytest.approx(reported, abs=limit)
