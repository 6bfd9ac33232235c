"""Qwen2's biases with the other features, RoPE scaling, and the published configs."""

from dataclasses import replace

import check_model
import pytest
import reference
import torch
from helpers import FOR_INT8, ROWS, SMALL, edit_json, read_tensors, shared_file
from make_tiny_model import PRESETS
from trainer import execute

LLAMA = replace(PRESETS["llama"], layers=1, hidden=128, heads=2, kv_heads=1, ffn=16)
QWEN2 = replace(FOR_INT8, model_type="qwen2", attention_interval=1, heads=3, multimodal=False, prefix="model.")
BIAS = "model.layers.0.self_attn.{}_proj.bias"

# Original lengths so short that the ramp is felt within the 60 tokens of an example.
ORIGINAL = "original_max_position_embeddings"
SCALINGS = {
    "linear": (LLAMA, {"type": "linear", "factor": 2.5}),
    "llama3": (
        LLAMA,
        {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1.5, "high_freq_factor": 4, ORIGINAL: 64},
    ),
    "yarn": (QWEN2, {"type": "yarn", "factor": 4.0, ORIGINAL: 512}),
    "yarn in full": (
        LLAMA,
        {
            "rope_type": "yarn",
            "factor": 3,
            "beta_fast": 900,
            "beta_slow": 200,
            "truncate": False,
            "attention_factor": 0.8,
        },
    ),
    "yarn on a quarter of each head": (SMALL, {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 128}),
}


@pytest.mark.parametrize(("spec", "scaling"), SCALINGS.values(), ids=SCALINGS)
def test_rope_scaling_matches_transformers(cpu, tiny_model, model_copy, tmp_path, spec, scaling):
    def add_scaling(config):
        if "text_config" in config:
            config["text_config"]["rope_parameters"] |= scaling
        else:
            config["rope_scaling"] = scaling

    model = model_copy(spec)
    edit_json(model / "config.json", add_scaling)
    step = check_model.trainer_step([cpu.program], model, ROWS[:2], tmp_path)
    assert check_model.compare(step, model, ROWS[:2], "cpu").failures() == []
    assert check_model.compare(step, tiny_model(spec), ROWS[:2], "cpu").failures(), "the scaling must matter"


def test_scaling_outside_text_config_does_nothing_and_the_run_says_so(cpu, model_copy):
    edit_json((model := model_copy()) / "config.json", lambda c: c.update(rope_scaling={"type": "yarn", "factor": 4}))
    edited, plain = cpu.train("--steps", 1, model=model), cpu.train("--steps", 1)
    assert edited.series("loss") == plain.series("loss")
    assert edited.stderr.count("does nothing outside text_config") == 1
    assert "RoPE" not in plain.stderr


def test_a_bias_is_added_once_whatever_is_recomputed(cpu, tiny_model):
    kept, *others = (
        cpu.first_step("--recompute", level, model=tiny_model(QWEN2))[1] for level in ("none", "light", "full")
    )
    assert all(torch.equal(kept[name], other[name]) for other in others for name in kept)


@pytest.mark.parametrize(("flag", "limit"), [("--int8", 0.1), ("--fp8", 0.25)])
def test_biases_train_beside_products_in_8_bits(cpu, tiny_model, flag, limit):
    plain, cast = (cpu.first_step(*flags, model=tiny_model(QWEN2))[1] for flags in ((), (flag,)))
    for name in map(BIAS.format, "qkv"):
        assert 0 < reference.relative_error(cast[name], plain[name]) < limit


def test_one_bias_freezes_alone(cpu, tiny_model):
    model = tiny_model(QWEN2)
    _, whole = cpu.first_step("--batch", 3, model=model, ranks=3)
    _, rest = cpu.first_step("--batch", 3, "--freeze", "*.k_proj.bias,*.weight", model=model, ranks=3)
    assert rest.keys() == {name for name in whole if name.endswith(("q_proj.bias", "v_proj.bias"))}
    assert all(torch.equal(rest[name], whole[name]) for name in rest)


def test_lora_leaves_the_biases_and_peft_gives_the_reported_loss(cpu, tiny_model):
    from peft import PeftModel

    model, rows = tiny_model(QWEN2, dtype="F32"), ROWS[:3]
    run = cpu.train("--lora-rank", 2, "--steps", 2, "--lr", 0.01, model=model, rows=rows, val=rows)
    before, after = run.series("val_loss")
    assert after < before - 0.05
    adapted = PeftModel.from_pretrained(reference.load_model(model), run.out / "adapter")
    for trained in (adapted, reference.load_model(run.out / "model")):
        assert reference.mean_loss(trained, rows) == pytest.approx(after, abs=1e-5)
    source, merged = read_tensors(model), read_tensors(run.out / "model")
    assert all(torch.equal(source[name], merged[name]) for name in map(BIAS.format, "qkv"))


@pytest.mark.parametrize("name", ["Qwen2.5-7B-Instruct", "Llama-3.1-8B-Instruct", "Qwen3-32B-FP8"])
def test_a_published_config_has_as_many_parameters_as_in_transformers(cpu, name):
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = shared_file(f"models/{name}")
    with torch.device("meta"):
        expected = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).num_parameters()
    plan = execute([cpu.program, "--model", folder, "--plan", "--world", 8, "--gpu-gib", 79, "--int8"]).succeeded()
    assert f"{expected:,} parameters" in plan.stdout
