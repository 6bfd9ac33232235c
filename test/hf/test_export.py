"""The export is its source with other weights: the same files, names, shapes and dtypes."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
from checkpoint_files import checkpoint, fill_elements, flat_tensors, flip_byte, read_state, seal, split_safetensors
from helpers import assert_one_message
from kill_and_resume import contents
from make_tiny_model import PRESETS
from trainer import execute

PRECISIONS = ["fp32", "bf16"]
FORMS = {
    "vision, mtp and two files": {"files": 2},
    "text only": {"multimodal": False, "prefix": "model."},
    "F32": {"dtype": "F32"},
    "F16 with a stored tied head": {"dtype": "F16", "tied": True, "store_tied_head": True},
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("changes", FORMS.values(), ids=FORMS)
def test_zero_steps_give_back_every_tensor_and_side_file_byte_for_byte(cpu_build, tiny_model, precision, changes):
    model = tiny_model(**changes)
    assert contents(cpu_build(precision).train("--steps", 0, model=model).out / "model") == contents(model)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_f32_tensors_among_bf16_ones_come_back_with_all_their_bits_from_several_ranks(cpu_build, precision):
    trainer = cpu_build(precision)
    header, _ = split_safetensors((trainer.model / "model.safetensors").read_bytes())
    in_f32 = [name for name, entry in header.items() if entry.get("dtype") == "F32"]
    values = flat_tensors(trainer.model / "model.safetensors")
    assert len(in_f32) == 2
    assert all((values[name].view("<u4") & 0xFF).any() for name in in_f32)
    assert contents(trainer.train("--steps", 0, ranks=3).out / "model") == contents(trainer.model)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_training_changes_the_text_tensors_and_nothing_else(cpu_build, precision):
    trainer = cpu_build(precision)
    out = trainer.train("--steps", 2, "--lr", 0.01, "--save-every", 2).out
    found, source = contents(out / "model"), contents(trainer.model)
    assert split_safetensors(found.pop("model.safetensors"))[0] == split_safetensors(source.pop("model.safetensors"))[0]
    assert found.pop("README.md")
    assert found == source
    before, state = flat_tensors(trainer.model / "model.safetensors"), read_state(checkpoint(out, 2))
    for name, values in flat_tensors(out / "model/model.safetensors").items():
        if name.startswith(("model.visual.", "mtp.")):
            assert values.tobytes() == before[name].tobytes(), name
        else:
            assert (values != before[name]).any(), name
            trained = state[name.removeprefix("model.language_model.") + "/weight"]
            np.testing.assert_allclose(values, trained, rtol=2**-8, err_msg=name)


def test_a_tied_head_that_is_stored_gets_the_trained_embedding(cpu, tiny_model):
    model = tiny_model(PRESETS["llama"], hidden=64, heads=2, tied=True, store_tied_head=True)
    trained = flat_tensors(cpu.train("--steps", 1, "--lr", 0.01, model=model).out / "model/model.safetensors")
    assert trained["lm_head.weight"].tobytes() == trained["model.embed_tokens.weight"].tobytes()
    assert (trained["lm_head.weight"] != flat_tensors(model / "model.safetensors")["lm_head.weight"]).any()


def test_links_become_files_and_other_copies_of_the_weights_stay_behind(cpu, model_copy, tmp_path):
    blobs, snapshot = model_copy(), tmp_path / "snapshot"
    (blobs / "assets/empty").parent.mkdir()
    (blobs / "assets/empty").touch()
    (blobs / "logo.png").write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
    snapshot.mkdir()
    for path in blobs.iterdir():
        (snapshot / path.name).symlink_to(path)
    left_out = ["pytorch_model.bin", "model-q4.gguf", "onnx/config.json", "consolidated.safetensors"]
    for name in [*left_out, ".git/HEAD"]:
        (snapshot / name).parent.mkdir(exist_ok=True)
        (snapshot / name).write_text("untrained")
    run = cpu.train("--steps", 0, model=snapshot, out=snapshot / "run")
    assert contents(run.out / "model") == contents(blobs)
    assert not any(path.is_symlink() for path in run.out.glob("model/**/*"))
    assert run.stdout.count("leaving out") == len(left_out)


def test_a_side_file_that_cannot_be_copied_is_found_before_training(cpu, model_copy):
    model = model_copy()
    (model / "README.md").symlink_to("nowhere")
    cpu.refuses(["README.md"], model=model)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_any_checkpoint_exports_what_the_run_would_have_at_that_step(cpu_build, tiny_model, tmp_path, precision):
    trainer, model = cpu_build(precision), tiny_model(files=2)
    flags = ("--lr", 0.01, "--schedule", "constant", "--warmup", 0)
    short = trainer.train("--steps", 2, *flags, model=model, ranks=2)
    longer = trainer.train("--steps", 4, "--save-every", 2, *flags, model=model, ranks=2)
    export = [trainer.program, "--model", model, "--export-from", checkpoint(longer.out, 2), "--out", tmp_path]
    execute(export).succeeded()  # it needs no data
    exported, of_short, of_longer = (contents(out / "model") for out in (tmp_path, short.out, longer.out))
    assert exported.pop("README.md") == of_short.pop("README.md").replace(b"--steps 2", b"--steps 4")
    assert exported == of_short != {name: of_longer[name] for name in of_short}


def test_export_from_refuses_what_would_give_a_wrong_model_or_lose_one(cpu, tiny_model, tmp_path):
    out = cpu.train("--steps", 2, "--lr", 0.01, "--save-every", 1).out
    first, final = checkpoint(out, 1), contents(out / "model")
    cpu.refuses(["^--model"], "--export-from", first, model=tiny_model(seed=1))
    cpu.refuses(["^--export-from", "step_"], "--export-from", out)
    assert_one_message(cpu.run("--export-from", first, out=out), 2, "--overwrite")
    damaged = shutil.copytree(first, tmp_path / "damaged")
    flip_byte(damaged / "rank_0000.safetensors", -1)
    assert_one_message(cpu.run("--export-from", damaged, "--overwrite", out=out), 2, "checksum")
    assert contents(out / "model") == final

    others = contents(out / "checkpoints"), (out / "metrics.jsonl").read_bytes()
    cpu.train("--export-from", first, "--overwrite", out=out)
    assert contents(out / "model") != final
    assert (contents(out / "checkpoints"), (out / "metrics.jsonl").read_bytes()) == others


@pytest.mark.parametrize(("dtype", "value"), [("BF16", np.nan), ("BF16", 3.4e38), ("F16", 70000)])
def test_a_weight_that_is_not_finite_in_its_dtype_is_not_exported(cpu, tiny_model, dtype, value):
    model = tiny_model(dtype=dtype)
    saved = checkpoint(cpu.train("--steps", 1, "--save-every", 1, model=model).out, 1)
    fill_elements(saved / "rank_0000.safetensors", "embed_tokens.weight/weight/0", 5, [value])
    seal(saved)
    run = cpu.run("--export-from", saved, model=model)
    assert_one_message(run, 1, "embed_tokens.weight", "not finite")
    assert not (run.out / "model").exists()


def peak_mib(command):
    """Through a small Python of its own, since a child starts out with its parent's peak."""
    script = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    script += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"
    one_core = ["taskset", "-c", min(os.sched_getaffinity(0))]  # each further core adds a thread and its buffers
    return json.loads(execute([*one_core, sys.executable, "-c", script, *command]).succeeded().stdout.splitlines()[-1])


def test_the_export_streams(cpu_bf16, tiny_model, tmp_path):
    """The embedding alone is 64 MiB as stored, and 128 MiB in fp32."""
    peaks = []
    for name, model in [("small", tiny_model()), ("large", tiny_model(hidden=128, vocabulary=1 << 18, tied=True))]:
        out = tmp_path / name
        cpu_bf16.train("--time-limit", 1e-9, model=model, out=out)
        peaks.append(peak_mib(cpu_bf16.command("--export-from", checkpoint(out, 1), model=model, out=out)))
        shutil.rmtree(out)
    assert peaks[1] - peaks[0] < 40


@pytest.mark.parametrize("dtype", ["BF16", "F16"])
def test_ranks_merge_a_matrix_of_several_blocks(cpu, tiny_model, dtype):
    """A block is 2^21 elements, which is no whole number of rows of 96."""
    model = tiny_model(PRESETS["qwen3"], layers=1, ffn=25000, dtype=dtype)
    flags = ("--lora-rank", 3, "--lora-modules", "up_proj", "--steps", 1, "--lr", 0.1)
    out, name = cpu.train(*flags, model=model, ranks=2).out, "model.layers.0.mlp.up_proj"
    factors = flat_tensors(out / "adapter/adapter_model.safetensors")
    a, b = (factors[f"base_model.model.{name}.lora_{letter}.weight"] for letter in "AB")
    change = 2 * (b.reshape(-1, 3) @ a.reshape(3, -1)).ravel()
    source, merged = (flat_tensors(folder / "model.safetensors")[f"{name}.weight"] for folder in (model, out / "model"))
    assert np.median(abs(change)) > 2**-6 * np.median(abs(source))
    np.testing.assert_allclose(merged, source + change, rtol=2**-8, atol=1e-7)
