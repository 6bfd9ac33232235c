"""LoRA on a mixture of experts, against PEFT. The rank is never the count of experts, so that neither can stand in
for the other."""

import json
import re
from dataclasses import replace

import check_model
import lora_reference
import pytest
import routing
import torch
from adapter_helpers import assert_adapter_gives_the_merged_logits
from helpers import ROWS, SMALL, read_tensors
from make_tiny_model import PRESETS
from trainer import under_mpirun

MIXTURE = replace(SMALL, experts=6, dtype="F32")
QWEN3 = replace(PRESETS["qwen3_moe"], hidden=32, heads=2, kv_heads=1, dtype="F32")  # split, with one dense layer
TRAINING = ("--lora-rank", 4, "--steps", 2, "--batch", 2, "--lr", 3e-3)


@pytest.mark.parametrize(
    ("spec", "ranks", "modules", "parameters"),
    [
        (MIXTURE, 3, "all-linear", lora_reference.EXPERTS),
        (QWEN3, None, "all-linear", lora_reference.EXPERTS),
        (MIXTURE, None, ["q_proj"], ["layers.1.mlp.experts.gate_up_proj"]),
    ],
    ids=["qwen3_5_moe", "qwen3_moe", "one parameter"],
)
def test_gradients_match_peft(cpu, model_copy, tmp_path, spec, ranks, modules, parameters):
    model, rows = routing.steer(model_copy(spec)), ROWS[:4]
    adapter = lora_reference.write_adapter(model, tmp_path / "adapter", 5, modules, target_parameters=parameters)
    flags = ("--lora-from", routing.keep_steering(adapter, model), "--tokens", 64, "--shard-ranks", ranks or 1)
    ours = check_model.trainer_step(under_mpirun([cpu.program], ranks), model, rows, tmp_path, *flags)
    assert any(".experts." in name for name in ours.gradients)
    assert lora_reference.compare(ours, model, adapter, rows, "cpu").failures() == []


@pytest.mark.parametrize(
    ("spec", "modules", "changes"),
    [
        (MIXTURE, None, r".*_proj"),
        (QWEN3, None, r".*_proj"),
        (MIXTURE, "gate_up_proj", r".*\.gate_up_proj"),
        (QWEN3, "experts.down_proj", r".*\.experts\.\d\.down_proj"),
        (MIXTURE, "gate_proj", r".*\.shared_expert\.gate_proj"),
        (QWEN3, "gate_proj", r".*\.mlp\.gate_proj"),
    ],
)
def test_under_peft_the_adapter_gives_the_merged_models_logits(cpu, model_copy, spec, modules, changes):
    """The router and the shared expert's gate are never among the tensors that change."""
    model = routing.steer(model_copy(spec))
    run = cpu.train(*TRAINING, *(("--lora-modules", modules) if modules else ()), model=model, val=ROWS[:2])
    source, merged = read_tensors(model), read_tensors(run.out / "model")
    changed = {name for name in source if not torch.equal(source[name], merged[name])}
    trained = {name for name in source if re.match(r"model\.(language_model\.)?layers", name)}
    idle = f".experts.{routing.NEVER_CHOSEN}."
    assert changed == {name for name in trained if re.match(changes, name) and idle not in name}

    assert_adapter_gives_the_merged_logits(model, run.out, spec.multimodal)

    again = cpu.train("--lora-from", run.out / "adapter", "--steps", 0, "--no-merge", model=model, val=ROWS[:2])
    assert again.series("val_loss") == run.series("val_loss")[-1:]


def test_the_adapter_names_the_experts_as_parameters(cpu, tiny_model):
    run = cpu.train(*TRAINING, "--no-merge", "--lora-modules", "down_proj,gate_up_proj", model=tiny_model(MIXTURE))
    config = json.loads((run.out / "adapter/adapter_config.json").read_text())
    assert config["target_parameters"] == lora_reference.EXPERTS
    assert config["target_modules"] == ["mlp.shared_expert.down_proj"]


def test_the_router_is_not_adapted(cpu, tiny_model, tmp_path):
    model = tiny_model(MIXTURE)
    cpu.refuses(
        ["gate matches no module", "mlp.experts.gate_up_proj"], *TRAINING, "--lora-modules", "gate", model=model
    )
    adapter = lora_reference.write_adapter(model, tmp_path, 2, ["q_proj"], target_parameters=["mlp.gate.weight"])
    cpu.refuses([r"mlp\.gate\.lora_A", "would be lost"], "--lora-from", adapter, model=model)


@pytest.mark.parametrize(
    ("spec", "modules", "limits"),
    [
        (MIXTURE, "experts.gate_up_proj,experts.down_proj", ["SGLang .* routed"]),
        (QWEN3, "experts.gate_up_proj,experts.down_proj", ["SGLang .* routed", "vLLM .*--enable-mixed-moe"]),
        (QWEN3, "experts.down_proj", ["SGLang .* routed", "vLLM .* just one"]),
        (MIXTURE, "q_proj,k_proj,v_proj,o_proj,shared_expert.down_proj", []),
    ],
)
def test_the_run_names_the_servers_that_cannot_load_the_experts_adapter(cpu, tiny_model, spec, modules, limits):
    run = cpu.train("--plan", "--lora-rank", 4, "--lora-modules", modules, model=tiny_model(spec))
    found = re.findall(r"(?m)^serving: (?!use)(.*)", run.stdout)
    assert all(re.match(limit, line) for limit, line in zip(limits, found, strict=True))
