"""--freeze: gradients against transformers, what is left as it was, and what the plan saves."""

import functools
import json
import re
import shutil
from fnmatch import fnmatchcase

import check_model
import pytest
import reference
import torch
from helpers import ROWS, SMALL, assert_tensors_close, read_tensors
from make_tiny_model import PRESETS
from trainer import execute, under_mpirun

MIXED = "*.embed_tokens.*,*.layers.0.*,*.mlp.down_proj.*,*.up_proj.*,*.in_proj_z.*,*.k_proj.*,*.A_log"
BY_PRODUCTS = "*.embed_tokens.*,*.layers.0.*,*.layers.2.mlp.*,*.o_proj.*"


def is_frozen(name, patterns):
    return any(fnmatchcase(name, pattern) for pattern in patterns.split(","))


@pytest.fixture(scope="module")
def exact():
    return functools.cache(lambda model: check_model.transformers_step(model, ROWS[:6], torch.float32, "cpu"))


@pytest.mark.parametrize(
    ("patterns", "tied", "ranks", "flags"),
    [
        ("*.mlp.*", False, None, ()),
        (MIXED, False, None, ("--recompute", "full")),
        (MIXED, True, 3, ()),
        (MIXED, False, 2, ("--shard-ranks", 1)),
        ("*.layers.[01].*,*.dt_bias,*.q_norm.*,*.in_proj_b.*", True, None, ()),  # the embedding trains, below them all
        ("*_proj*,*.embed_tokens.*,lm_head.*", False, 2, ()),  # vectors alone
        ("model.*", False, None, ()),  # the head alone
    ],
)
def test_what_trains_has_transformers_gradients(cpu, tiny_model, exact, tmp_path, patterns, tied, ranks, flags):
    model = tiny_model(layers=4, tied=tied)
    launch, flags = under_mpirun([cpu.program], ranks), ("--freeze", patterns, "--tokens", 64, *flags)
    ours = check_model.trainer_step(launch, model, ROWS[:6], tmp_path, *flags, "--lr", 0.1, "--weight-decay", 0.5)
    source, export = read_tensors(model), read_tensors(tmp_path / "out/model")
    trained = {name for name in source if reference.text_name(name) in exact(model).gradients}
    trained -= {name for name in source if is_frozen(name, patterns)}
    expected = {name: exact(model).gradients[name] for name in map(reference.text_name, trained)}
    assert_tensors_close(ours.gradients, expected, 1e-4)
    norm = torch.linalg.vector_norm(torch.cat([gradient.flatten() for gradient in expected.values()]))
    assert ours.run.series("grad_norm") == [pytest.approx(norm.item(), rel=1e-4)]
    assert {name for name in source if not torch.equal(source[name], export[name])} == trained


def test_in_fp8_frozen_weights_give_the_same_forward_and_backward_pass(cpu_bf16, tiny_model):
    model, flags = tiny_model(layers=4), ("--fp8", "--batch", 2)
    (whole, all_gradients), (part, gradients) = (
        cpu_bf16.first_step(*flags, *freeze, model=model, ranks=2) for freeze in ([], ["--freeze", BY_PRODUCTS])
    )
    assert part["loss"] == whole["loss"]
    expected = {name: gradient for name, gradient in all_gradients.items() if not is_frozen(name, BY_PRODUCTS)}
    assert_tensors_close(gradients, expected, 2**-7)  # the sum over the ranks rounds with other noise

    # Updates renew the scales of what trains, and must leave the others.
    still = [*flags, "--steps", 3, "--lr", 0]
    losses = [cpu_bf16.train(*still, *freeze, model=model).series("loss") for freeze in ([], ["--freeze", BY_PRODUCTS])]
    assert losses[0] == losses[1]


def test_a_checkpoint_holds_what_trains_and_a_resume_remembers_the_patterns(cpu_bf16, tiny_model, tmp_path):
    model, flags = tiny_model(layers=4), ("--steps", 4, "--lr", 1e-2, "--batch", 2)
    repeated = [word for pattern in MIXED.split(",") for word in ("--freeze", pattern)]
    whole = cpu_bf16.train(*flags, *repeated, model=model, ranks=2)
    out = cpu_bf16.train(*flags, *repeated, "--time-limit", 1e-9, model=model, ranks=2).out
    stored = {name.split("/")[0] for name in read_tensors(out / "checkpoints/step_00000001")}
    assert "layers.1.mlp.gate_proj.weight" in stored
    assert not any(is_frozen(f"model.{name}", MIXED) for name in stored)

    run = cpu_bf16.run("--resume", "--freeze", "*.mlp.*", model=model, out=out)
    assert (run.status, "cannot change within a run" in run.stderr) == (2, True)
    assert cpu_bf16.train("--resume", model=model, out=out, ranks=2).series("loss") == whole.series("loss")
    assert (out / "model/model.safetensors").read_bytes() == (whole.out / "model/model.safetensors").read_bytes()

    first = cpu_bf16.train(*flags, *repeated, "--steps", 1, "--warmup", 1, model=model, ranks=2).out
    export = ["--export-from", out / "checkpoints/step_00000001", "--out", tmp_path]
    execute([cpu_bf16.program, "--model", model, *export]).succeeded()
    assert (tmp_path / "model/model.safetensors").read_bytes() == (first / "model/model.safetensors").read_bytes()


def test_what_is_frozen_gets_no_adapter(cpu):
    run = cpu.train("--lora-rank", 2, "--freeze", "*.layers.0.*,*.mlp.*", "--steps", 1)
    assert "the backward pass ends at layer 1" in run.stdout
    config = json.loads((run.out / "adapter/adapter_config.json").read_text())
    assert config["target_modules"] == ["q_proj", "k_proj", "v_proj", "o_proj"]


@pytest.mark.parametrize("ranks", [1, 4])
def test_the_plan_shows_the_saving_on_every_rank_and_needs_no_weights(cpu, tmp_path, ranks):
    shutil.copy(cpu.model / "config.json", tmp_path)

    def parts(*flags):
        plan = [cpu.program, "--model", tmp_path, "--plan", "--gpu-gib", 79, "--world", ranks, "--tokens", 128, *flags]
        found = re.findall(r"(?m)^  (\w.*?) +\S+ GiB +([\d,]+) bytes", execute(plan).succeeded().stdout)
        return {name: int(size.replace(",", "")) for name, size in found}

    whole, without_gates = parts(), parts("--freeze", "model.language_model.*.gate_proj.weight")
    elements = SMALL.layers * SMALL.ffn * SMALL.hidden // ranks
    assert whole["gradients"] - without_gates["gradients"] == 2 * elements
    assert whole["optimizer state"] - without_gates["optimizer state"] == pytest.approx(5 * elements, abs=512)
    assert 0 < parts("--freeze", "!(*.layers.1.*)")["kept activations"] < whole["kept activations"]
    assert parts("--freeze", "!(lm_head.*)")["kept activations"] == 0


@pytest.mark.parametrize("preset", ["qwen3_moe", "qwen3_5_moe"])
def test_a_plan_without_weights_freezes_the_experts_that_the_run_will(cpu, tiny_model, tmp_path, preset):
    model = tiny_model(PRESETS[preset], layers=2)
    shutil.copy(model / "config.json", tmp_path)
    plan = [cpu.program, "--plan", "--freeze", "*.down_proj.weight", "--model"]
    frozen = [re.search(r"freezes \S+", execute([*plan, folder]).succeeded().stdout)[0] for folder in (model, tmp_path)]
    assert frozen[0] == frozen[1]


def test_the_backward_pass_stops_below_the_lowest_layer_that_trains(cpu):
    def launches(patterns):
        flags = ["--bench", "--steps", 1, "--tokens", 64, "--profile", "--freeze", patterns]
        return execute([cpu.program, "--model", cpu.model, *flags]).succeeded().stdout

    assert "delta_rule_backward" in launches("*.layers.0.*")
    assert "delta_rule_backward" not in launches("*.layers.0.*,*.embed_tokens.*")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--freeze", "*.mlp.*,mlp"], r"mlp matches no tensor.*model\.language_model\.layers\.0\.mlp"),
        (["--freeze", "model.layers.*"], "matches no tensor"),
        (["--freeze", ","], "expected a pattern"),
        (["--freeze", "*"], "nothing to train"),
        (["--freeze", "*.layers.*", "--lora-rank", 2], "no module for LoRA"),
        (["--freeze", "*.k_proj.*", "--fp8"], "q_proj.weight is cast together"),
        (["--freeze", "*.mlp.*", "--lora-from", "adapter"], "decides what trains"),
    ],
)
def test_bad_patterns_are_refused(cpu, flags, message):
    cpu.refuses([message], *flags)
