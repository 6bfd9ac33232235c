"""--lora-rank and its flags, against PEFT."""

import json
import re
from dataclasses import replace

import check_model
import lora_reference
import pytest
import reference
import torch
from adapter_helpers import assert_adapter_gives_the_merged_logits
from helpers import ROWS, SMALL, assert_tensors_close, edit_json, read_tensors
from kill_and_resume import forget_finish
from make_tiny_model import PRESETS
from trainer import ROOT, execute

TRAINING = ("--lora-rank", 4, "--steps", 3, "--batch", 3, "--lr", 1e-2)
MODULES = {
    "linear_attn": ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"],
    "self_attn": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "mlp": ["gate_proj", "up_proj", "down_proj"],
}


@pytest.mark.parametrize(
    ("spec", "rank", "modules", "precision"),
    [
        (SMALL, 8, "all-linear", "fp32"),
        (replace(SMALL, tied=True), 3, ["q_proj", "v_proj", "in_proj_z", "in_proj_a", "layers.1.mlp.up_proj"], "fp32"),
        (PRESETS["qwen3"], 5, "all-linear", "fp32"),
        (PRESETS["llama"], 1, "all-linear", "fp32"),
        (PRESETS["qwen3_5"], 16, "all-linear", "bf16"),
    ],
    ids=["qwen3_5", "some-modules", "qwen3", "llama", "bf16"],
)
def test_gradients_match_peft(cpu_build, tiny_model, tmp_path, spec, rank, modules, precision):
    model, rows = tiny_model(spec), ROWS[:8]
    adapter = lora_reference.write_adapter(model, tmp_path / "adapter", rank, modules)
    launch = [cpu_build(precision).program]
    ours = check_model.trainer_step(launch, model, rows, tmp_path, "--lora-from", adapter, "--tokens", 128)
    assert lora_reference.compare(ours, model, adapter, rows, "cpu").failures() == []


@pytest.mark.parametrize("multimodal", [True, False], ids=["model.language_model.", "model."])
@pytest.mark.parametrize(("block", "name"), [(block, name) for block, names in MODULES.items() for name in names])
def test_under_peft_the_adapter_gives_the_merged_models_logits(cpu, tiny_model, multimodal, block, name):
    model = tiny_model(dtype="F32", multimodal=multimodal, prefix="model.language_model." if multimodal else "model.")
    run = cpu.train(*TRAINING, "--lora-modules", name, model=model)
    assert re.search(rf"matched: {name} {2 if block == 'mlp' else 1}$", run.stdout, re.MULTILINE)
    source, merged = read_tensors(model), read_tensors(run.out / "model")
    changed = {key for key in source if not torch.equal(source[key], merged[key])}
    assert changed == {
        key
        for key in source
        if key.startswith("model.") and key.endswith(f"{block}.{name}.weight") and "visual" not in key
    }

    assert_adapter_gives_the_merged_logits(model, run.out, multimodal)


def test_the_defaults(cpu):
    run = cpu.train("--lora-rank", 4, "--steps", 2)
    assert max(run.series("lr")) == pytest.approx(2e-4)
    assert run.series("loss")[0] == cpu.train("--steps", 1).series("loss")[0]  # B starts at zero
    config = json.loads((run.out / "adapter/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (4, 8)
    assert set(config["target_modules"]) == {name for names in MODULES.values() for name in names}


def test_no_merge_and_starting_from_the_adapter(cpu):
    first = cpu.train(*TRAINING, "--no-merge", "--lora-modules", "layers.0.mlp.up_proj,v_proj", val=ROWS[:3])
    assert not (first.out / "model").exists()
    again = cpu.train("--lora-from", first.out / "adapter", "--steps", 0, val=ROWS[:3])
    assert again.series("val_loss") == first.series("val_loss")[-1:]
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        assert (again.out / "adapter" / name).read_bytes() == (first.out / "adapter" / name).read_bytes()


@pytest.mark.parametrize("fp8", [[], ["--fp8"]], ids=["plain", "fp8"])
@pytest.mark.parametrize(("ranks", "shard_ranks"), [(2, 1), (3, 3), (4, 2)])
def test_ranks_agree_with_one(cpu, tiny_model, tmp_path, ranks, shard_ranks, fp8):
    model = tiny_model(layers=3, dtype="F32")
    flags = ("--lora-from", lora_reference.write_adapter(model, tmp_path, 3), "--batch", 3, *fp8)
    alone, expected = cpu.first_step(*flags, model=model)
    step, found = cpu.first_step(*flags, "--shard-ranks", shard_ranks, model=model, ranks=ranks)
    assert (step["loss"], step["grad_norm"]) == pytest.approx((alone["loss"], alone["grad_norm"]), rel=1e-5)
    assert_tensors_close(found, expected, 1e-5)


def test_the_bits_do_not_depend_on_what_is_recomputed(cpu_bf16):
    runs = [cpu_bf16.train(*TRAINING, "--fp8", "--recompute", level) for level in ("none", "light", "mlp", "full")]
    for run in runs[1:]:
        assert_tensors_close(read_tensors(run.out / "adapter"), read_tensors(runs[0].out / "adapter"), 0)


def test_resuming_and_exporting_from_a_checkpoint(cpu_bf16, tmp_path):
    whole = cpu_bf16.train(*TRAINING, "--lora-modules", "up_proj,q_proj", "--save-every", 2, ranks=2)
    losses, expected = whole.series("loss"), {name: read_tensors(whole.out / name) for name in ("adapter", "model")}
    forget_finish(whole.out)
    resumed = cpu_bf16.train("--resume", "--save-every", 3, out=whole.out, ranks=2)  # the checkpoint has the flags
    assert (resumed.series("resumed_from"), resumed.series("loss")) == ([2], losses)
    checkpoint = whole.out / "checkpoints/step_00000003"
    execute([cpu_bf16.program, "--model", cpu_bf16.model, "--export-from", checkpoint, "--out", tmp_path]).succeeded()
    for name, tensors in expected.items():
        assert_tensors_close(read_tensors(resumed.out / name), tensors, 0)
        assert_tensors_close(read_tensors(tmp_path / name), tensors, 0)

    refused = cpu_bf16.run("--resume", "--lora-rank", 8, out=whole.out)
    assert refused.status == 2
    assert "--lora-rank: the checkpoint was made with 4" in refused.stderr
    on_three = cpu_bf16.train("--resume", "--steps", 4, "--shard-ranks", 3, out=whole.out, ranks=3)
    assert on_three.series("step") == [1, 2, 3, 4]


def test_with_fp8_the_merge_starts_from_the_source(cpu_bf16):
    run = cpu_bf16.train("--lora-rank", 4, "--fp8", "--steps", 0)
    assert (run.out / "model/model.safetensors").read_bytes() == (cpu_bf16.model / "model.safetensors").read_bytes()


def test_with_fp8_the_gradients_are_close(cpu, tmp_path):
    adapter = lora_reference.write_adapter(cpu.model, tmp_path, 4)
    (_, exact), (_, rounded) = (cpu.first_step("--lora-from", adapter, *fp8) for fp8 in ([], ["--fp8"]))
    errors = sorted(reference.relative_error(rounded[name], exact[name]) for name in exact)
    assert 0.01 < errors[len(errors) // 2] < 0.3


@pytest.fixture
def plan(cpu, model_copy):
    """Of a model of the 27B's size."""
    model = model_copy()
    sizes = {"hidden_size": 5120, "intermediate_size": 24576, "num_hidden_layers": 64, "layer_types": None}
    edit_json(model / "config.json", lambda config: config["text_config"].update(sizes))
    return lambda *flags: (
        execute([cpu.program, "--model", model, "--plan", "--lora-rank", 16, *flags]).succeeded().stdout
    )


def part_bytes(table, name):
    return int(re.search(rf"^  {name} .* ([\d,]+) bytes", table, re.MULTILINE)[1].replace(",", ""))


def test_frozen_weights_have_no_gradient_and_no_optimizer_state(plan):
    table = plan("--gpu-gib", 79)
    trained = int(re.search(r"([\d,]+) trained parameters", table)[1].replace(",", ""))
    assert part_bytes(table, "gradients") == pytest.approx(2 * trained, rel=1e-3)
    assert part_bytes(table, "optimizer state") == pytest.approx(5 * trained, rel=1e-3)
    assert part_bytes(plan("--gpu-gib", 79, "--fp8"), "weights") == pytest.approx(
        part_bytes(table, "weights") / 2, rel=0.01
    )


def test_frozen_weights_are_sharded_only_when_they_do_not_fit(plan):
    assert "split over 1 of 8 ranks" in plan("--world", 8, "--gpu-gib", 79)
    assert "split over 8 of 8 ranks" in plan("--world", 8, "--gpu-gib", 40)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lora-rank", 4, "--lora-modules", "q_proj,qproj"], "qproj matches no module.*q_proj"),
        (["--lora-rank", 4, "--lora-modules", "proj"], "proj matches no module"),
        (["--lora-rank", 4, "--lora-modules", "lm_head"], "lm_head matches no module"),
        (["--lora-rank", 4, "--lora-modules", ","], "expected names"),
        (["--lora-alpha", 4], "goes with --lora-rank"),
        (["--no-merge"], "goes with --lora-rank"),
        (["--lora-from", "nowhere"], "nowhere/adapter_config.json"),
    ],
)
def test_bad_flags_are_refused(cpu, flags, message):
    cpu.refuses([message], *flags)


@pytest.mark.parametrize(
    ("settings", "flags", "message"),
    [
        ({"use_rslora": True}, [], "use_rslora"),
        ({"use_dora": True}, [], "use_dora"),
        ({"rank_pattern": {"q_proj": 2}}, [], "rank_pattern"),
        ({"modules": ["q_proj", "lm_head"]}, [], "lm_head.*would be lost"),
        ({}, ["--lora-rank", 8], "--lora-rank: the adapter of --lora-from has 4"),
    ],
)
def test_adapters_that_would_change_meaning_are_refused(cpu, tmp_path, settings, flags, message):
    cpu.refuses([message], "--lora-from", lora_reference.write_adapter(cpu.model, tmp_path, 4, **settings), *flags)


def test_an_adapter_of_another_model_is_refused(cpu, tiny_model, tmp_path):
    adapter = lora_reference.write_adapter(tiny_model(ffn=64), tmp_path, 4)
    cpu.refuses(["gate_proj", "another model"], "--lora-from", adapter)


def test_the_run_names_the_servers_that_cannot_load_its_adapter(cpu, model_copy):
    def notes(*flags, **inputs):
        run = cpu.train("--lora-rank", 2, "--steps", 0, "--no-merge", *flags, **inputs)
        return " ".join(re.findall(r"(?m)^serving: (.*)", run.stdout)), run

    default, _ = notes()
    assert "SGLang" in default and "llama.cpp" in default
    assert "SGLang" not in notes("--lora-modules", "out_proj")[0]
    assert "without both q_proj and v_proj" in notes("--plan", "--lora-modules", "q_proj,k_proj")[0]
    edit_json(
        (even := model_copy()) / "config.json", lambda config: config["text_config"].update(linear_num_value_heads=1)
    )
    assert "llama.cpp" not in notes("--plan", model=even)[0]

    advised = re.search(r"--lora-modules (\S+)", default)[1]
    assert f"--lora-modules {advised}" in (ROOT / "docs/lora.md").read_text()
    nothing, run = notes("--lora-modules", advised)
    assert nothing == ""
    assert {name.split(".")[-4] for name in read_tensors(run.out / "adapter")} == {"self_attn", "mlp"}
