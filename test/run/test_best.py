"""Evaluations, --keep-best, --patience and --eval-only."""

import json
import shutil

import pytest
import reference
import torch
from helpers import ROWS, SMALL, assert_one_message
from trainer import execute, random_rows


def skewed(rows):
    """Few tokens occur. A model learns that first, which helps on other rows too, and then its own rows by heart."""
    return [{key: [token % 24 if token >= 0 else token for token in row[key]] for key in row} for row in rows]


TRAIN, VAL = skewed(ROWS[:4]), skewed(random_rows([40, 50, 30], SMALL.vocabulary, seed=1))
OVERFIT = ("--lr", 1e-2, "--schedule", "constant", "--warmup", 0, "--steps", 40, "--eval-every", 2)


@pytest.fixture(scope="module")
def data(cpu):
    return cpu.shards(TRAIN, VAL)


def validations(run):
    return {line["step"]: line["val_loss"] for line in run.metrics if "val_loss" in line}


def best_step(run):
    return min(validations(run), key=validations(run).get)


def weights(out, name="model/model.safetensors"):
    return (out / name).read_bytes()


def checkpoints(out):
    return sorted(int(path.name[5:]) for path in out.glob("checkpoints/*"))


@pytest.fixture(scope="module")
def patient(cpu, data):
    run = cpu.train(*OVERFIT, "--keep-best", "--patience", 3, data=data)
    assert 2 < best_step(run) < 30  # or the tests below would show nothing
    return run


def test_a_run_evaluates_first_and_its_accuracy_is_that_of_transformers(cpu, tiny_model, data):
    run = cpu.train(*OVERFIT, "--steps", 5, data=data, model=tiny_model(dtype="F32"), ranks=2)
    assert list(validations(run)) == [0, 2, 4, 5]
    assert run.metrics[0]["step"] == 0
    for folder, index in (tiny_model(dtype="F32"), 0), (run.out / "model", -1):
        model, hits = reference.load_model(folder), []
        for row in VAL:
            choices = model(input_ids=torch.tensor([row["input_ids"]])).logits[0].argmax(-1).tolist()
            hits += [choice == label for choice, label in zip(choices, row["labels"][1:], strict=False) if label >= 0]
        assert run.series("val_accuracy")[index] == pytest.approx(sum(hits) / len(hits))
        assert run.series("val_loss")[index] == pytest.approx(reference.mean_loss(model, VAL), rel=1e-5)
    assert any(hits)


@pytest.mark.parametrize(("flags", "ranks"), [([], 2), (["--lora-rank", 8, "--lr", 3e-2], None)], ids=["full", "lora"])
def test_the_best_checkpoint_outlives_newer_ones_and_is_exported(cpu_bf16, data, flags, ranks):
    flags = [*OVERFIT, *flags]
    run = cpu_bf16.train(*flags, "--keep-best", "--save-every", 5, "--keep-checkpoints", 1, data=data, ranks=ranks)
    assert 0 < best_step(run) < 35
    assert checkpoints(run.out) == [best_step(run), 40]
    until_then = cpu_bf16.train(*flags, "--steps", best_step(run), data=data, ranks=ranks)
    assert weights(run.out) == weights(until_then.out)
    assert f"the weights after step {best_step(run)}," in (run.out / "model/README.md").read_text()


def test_patience_stops_the_run(cpu, data, patient):
    assert max(validations(patient)) == len(patient.series("loss")) == best_step(patient) + 3 * 2
    assert "finished" in patient.metrics[-1]
    alone = cpu.train(*OVERFIT, "--patience", 3, data=data)
    assert validations(alone) == validations(patient)
    assert weights(alone.out) != weights(patient.out)
    assert f"lowest after step {best_step(patient)}" in alone.stdout


def test_both_survive_a_resume_at_every_step(cpu, data, patient):
    stop = ("--resume", "--time-limit", 1e-9)
    run = cpu.train(*OVERFIT, "--keep-best", "--patience", 3, "--keep-checkpoints", 1, *stop, data=data)
    while not (run.out / "model").exists():
        run = cpu.train(*stop, data=data, out=run.out)
        assert run.stderr == ""
    assert validations(run) == validations(patient)
    for name in ("model/model.safetensors", "model/README.md"):
        assert weights(run.out, name) == weights(patient.out, name)


def test_an_evaluation_that_a_resume_repeats_counts_once(cpu, data, patient, tmp_path):
    """The best checkpoint is saved after its evaluation, and here it is the newest."""
    out = shutil.copytree(patient.out, tmp_path / "out", ignore=shutil.ignore_patterns("model"))
    assert checkpoints(out)[-1] == best_step(patient)
    assert validations(cpu.train("--resume", data=data, out=out)) == validations(patient)
    assert weights(out) == weights(patient.out)


def test_a_best_that_cannot_be_had_or_compared_is_dropped_with_a_warning(cpu, data, patient, tmp_path):
    steps = best_step(patient) + 2
    out = cpu.train(*OVERFIT, "--steps", steps + 1, "--save-every", steps + 1, data=data).out
    other = shutil.copytree(out, tmp_path / "other")
    run = cpu.train("--resume", "--keep-best", "--steps", steps + 2, data=data, out=out)
    assert "has no checkpoint" in run.stderr
    assert f"best weights are those after step {steps + 2}" in run.stdout
    run = cpu.train("--resume", "--patience", 1, "--steps", steps + 4, rows=TRAIN, val=ROWS[:2], out=other)
    assert "validation data has changed" in run.stderr
    assert len(run.series("loss")) == steps + 4


def test_if_no_step_helps_the_untrained_model_is_exported(cpu, data):
    run = cpu.train("--keep-best", "--lr", 10, "--steps", 20, data=data, ranks=2)
    assert list(validations(run)) == list(range(0, 21, 2))  # without --eval-every
    assert "the export is untrained" in run.stderr
    assert weights(run.out) == weights(cpu.model, "model.safetensors")
    assert checkpoints(run.out) == []


def test_a_resume_asks_for_the_adapter_that_is_still_the_best(cpu, data):
    adapter = cpu.train(*OVERFIT, "--lora-rank", 2, "--steps", 2, data=data).out / "adapter"
    out = cpu.train(
        "--lora-from", adapter, "--keep-best", "--lr", 10, "--steps", 2, "--time-limit", 1e-9, data=data
    ).out
    assert_one_message(cpu.run("--resume", data=data, out=out), 2, "Name it again")
    cpu.train("--resume", "--lora-from", adapter, data=data, out=out)
    assert weights(out, "adapter/adapter_model.safetensors") == weights(adapter, "adapter_model.safetensors")


def test_a_damaged_best_checkpoint_is_not_exported(cpu, data, patient):
    flags = (*OVERFIT, "--keep-best", "--steps", best_step(patient) + 2, "--save-every", best_step(patient) + 2)
    out = cpu.train(*flags, data=data).out
    shutil.rmtree(out / "model")
    best = out / f"checkpoints/step_{best_step(patient):08}/rank_0000.safetensors"
    best.write_bytes(best.read_bytes()[:-4] + b"oops")
    assert_one_message(cpu.run("--resume", data=data, out=out), 1, "damaged")
    assert not (out / "model").exists()


# ----------------------------------------------------------------------------------------------------------------------
# --eval-only


def evaluate(cpu, data, *flags, cwd=None):
    return execute([cpu.program, "--model", cpu.model, "--data", data, "--eval-only", *flags], cwd=cwd)


@pytest.mark.parametrize("flags", [[], ["--fp8"]], ids=["bf16", "fp8"])
def test_eval_only_gives_a_runs_first_and_last_figures_and_writes_nothing(cpu_bf16, data, tmp_path, flags):
    run = cpu_bf16.train(*OVERFIT, "--lora-rank", 4, "--steps", 3, *flags, data=data)
    for adapter, index in ([], 0), (["--lora-from", run.out / "adapter"], -1):
        summary = evaluate(cpu_bf16, data, "--tokens", 64, *flags, *adapter, cwd=tmp_path).succeeded().summary
        assert summary == {"examples": 3} | {key: run.series(key)[index] for key in ("val_loss", "val_accuracy")}
    assert list(tmp_path.iterdir()) == []


def test_eval_only_takes_either_split_alone_and_sharded_ranks(cpu, data, patient):
    only_val = cpu.shards(TRAIN, VAL)
    (only_val / "train_0000.bin").unlink()
    expected = pytest.approx(validations(patient)[0], rel=1e-6)
    assert evaluate(cpu, only_val).succeeded().summary["val_loss"] == expected
    run = cpu.train("--eval-only", "--shard-ranks", 2, "--sample-every", 1, "--sample-tokens", 1, rows=VAL, ranks=2)
    assert run.series("val_loss") == [expected]
    assert {path.name for path in run.out.iterdir()} == {".lock", "run.json", "metrics.jsonl", "samples.jsonl"}


def test_eval_only_plans_for_weights_and_a_forward_pass(cpu):
    def plan(*flags):
        stdout = execute([cpu.program, "--model", cpu.model, "--plan", "--gpu-gib", 79, *flags]).succeeded().stdout
        return {
            line[:29].strip(): int(line.split()[-2].replace(",", "")) for line in stdout.splitlines() if line[0] == " "
        }

    training, evaluating = plan("--recompute", "full"), plan("--eval-only")
    assert evaluating["weights"] == training["weights"]
    assert [evaluating[part] for part in ("gradients", "optimizer state", "kept activations")] == [0, 0, 0]
    assert evaluating["scratch and logits"] < training["scratch and logits"]


def test_eval_only_measures_a_merged_model_with_its_runs_description(cpu, tiny_model, data):
    flags = {"data": data, "model": tiny_model(dtype="F32")}
    adapter = cpu.train(*OVERFIT, "--lora-rank", 2, "--steps", 2, **flags).out / "adapter"
    run = cpu.train(*OVERFIT, "--lora-from", adapter, "--steps", 2, **flags)
    measured = execute([cpu.program, "--config", run.out / "run.json", "--model", run.out / "model", "--eval-only"])
    assert measured.succeeded().summary["val_loss"] == pytest.approx(run.series("val_loss")[-1], rel=1e-5)


def test_eval_only_never_replaces_trained_weights(cpu, data, patient):
    before = (patient.out / "metrics.jsonl").read_text()
    assert_one_message(evaluate(cpu, data, "--out", patient.out, "--overwrite"), 2, "never replaces")
    summary = execute([cpu.program, "--config", patient.out / "run.json", "--eval-only"]).succeeded().summary
    assert summary["val_loss"] == json.loads(before.splitlines()[0])["val_loss"]
    assert (patient.out / "metrics.jsonl").read_text() == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--keep-best"], "--keep-best needs validation data"),
        (["--patience", 2], "--patience needs validation data"),
        (["--patience", 0], "--patience: expected a whole number of at least 1"),
        (["--patience", 1.5], "--patience: expected"),
        (["--keep-best=yes"], "--keep-best takes no value"),
        (["--eval-only=1"], "--eval-only takes no value"),
        (["--eval-only", "--resume"], "takes no --resume"),
        (["--eval-only", "--lora-rank", 4], "--lora-from DIR"),
    ],
)
def test_bad_flags_are_refused(cpu, flags, message):
    cpu.refuses([message], *flags)
