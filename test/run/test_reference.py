"""A preference run's flags, and its stored reference: reused, made again, or refused."""

import json
import math
import shutil

import pytest
from checkpoint_files import checkpoint, flip_byte
from helpers import FOR_INT8, PAIRS, ROWS, assert_one_message, edit_json
from kill_and_resume import contents, records
from trainer import execute

TRAINING = ("--steps", 5, "--lr", 1e-3, "--save-every", 2)  # an epoch is 3 steps
EVALUATED = "evaluated the reference"
STORED = "reference_log_p"


@pytest.fixture(scope="module")
def data(cpu):
    return cpu.shards(PAIRS, val=PAIRS[:2])


@pytest.fixture(scope="module")
def whole(cpu, data):
    return cpu.train(*TRAINING, data=data)


def after_step_2(run, out):
    shutil.copytree(run.out, out, ignore=shutil.ignore_patterns("model", "adapter", checkpoint(out, 4).name))
    return out


def assert_same_run(resumed, whole):
    assert contents(resumed.out / "model") == contents(whole.out / "model") != {}
    assert records(resumed) == records(whole)


@pytest.mark.parametrize("fate", ["kept", "lost", "damaged", "cut short", "of other data"])
def test_a_resume_keeps_the_bits_whatever_became_of_the_stored_values(cpu, data, whole, tmp_path, fate):
    out = after_step_2(whole, tmp_path / "out")
    file = out / STORED / "train.bin"
    {
        "kept": lambda: None,
        "lost": lambda: shutil.rmtree(file.parent),
        "damaged": lambda: flip_byte(file, 60),
        "cut short": lambda: file.write_bytes(file.read_bytes()[:-8]),
        "of other data": lambda: shutil.copy(file.with_name("val.bin"), file),
    }[fate]()
    resumed = cpu.train("--resume", data=data, out=out)
    assert_same_run(resumed, whole)
    assert (EVALUATED in resumed.stdout) == (fate != "kept")
    assert ("is not used" in resumed.stderr) == (fate not in ("kept", "lost"))
    assert contents(out / STORED) == contents(whole.out / STORED)


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        (["--fp8"], 2),
        (["--int8", "--lora-rank", 2, "--offload", "weights"], 2),
        (["--int8", "--offload", "optimizer"], None),
    ],
    ids=str,
)
def test_other_weights_leave_no_trace_in_8_bits_or_in_the_low_bits(cpu_bf16, tiny_model, tmp_path, flags, ranks):
    """One run loads the reference, in F32, over its own weights. The other finds the values stored."""
    inputs = {"model": tiny_model(FOR_INT8), "data": cpu_bf16.shards(PAIRS), "ranks": ranks}
    flags = [*flags, "--steps", 3, "--lr", 1e-3, "--save-every", 2, "--batch", 1]
    flags += ["--reference", tiny_model(FOR_INT8, seed=1, dtype="F32")]
    loads = cpu_bf16.train(*flags, **inputs)
    for lacks in ("step_*", STORED):
        out = shutil.copytree(loads.out, tmp_path / lacks[:4], ignore=shutil.ignore_patterns("model", "adapter", lacks))
        again = cpu_bf16.train(*flags, "--resume", out=out, **inputs)
        assert (EVALUATED in again.stdout) == (lacks == STORED)
        assert_same_run(again, loads)


def test_a_stopped_reference_pass_goes_on(cpu, data, whole, tmp_path):
    stopped = cpu.train(*TRAINING, "--time-limit", 1e-9, data=data, out=tmp_path)
    assert "stopped in the reference pass" in stopped.stdout and not stopped.metrics
    resumed = cpu.train("--resume", data=data, out=tmp_path)
    assert f"{EVALUATED} on 3 packs" in resumed.stdout and f"{EVALUATED} on 4 packs" in whole.stdout
    assert_same_run(resumed, whole)


def test_a_reference_that_is_spelled_otherwise_is_the_same(cpu, data, tmp_path):
    cpu.train("--steps", 2, "--reference", cpu.model, "--time-limit", 1e-9, data=data, out=tmp_path)
    again = ("--resume", "--reference", f"{cpu.model}/")
    resumed = cpu.train(*again, data=data, out=tmp_path)
    assert f"{EVALUATED} on 2 packs" in resumed.stdout and "--reference" not in resumed.stderr
    assert "finished already" in cpu.train(*again[:2], cpu.model, data=data, out=tmp_path).stdout


def test_a_short_run_evaluates_only_its_packs_and_a_longer_resume_the_rest(cpu, data, whole):
    short = cpu.train("--steps", 1, "--lr", 1e-3, "--save-every", 1, data=data)
    assert f"{EVALUATED} on 2 packs" in short.stdout
    assert f"{EVALUATED} on 2 packs" in cpu.train("--resume", "--steps", 3, data=data, out=short.out).stdout
    assert contents(short.out / STORED) == contents(whole.out / STORED)


def test_another_precision_or_other_validation_data_is_evaluated_anew(cpu, cpu_bf16, data, whole, tmp_path):
    in_bf16 = cpu_bf16.train("--resume", data=data, out=after_step_2(whole, tmp_path / "bf16"))
    assert "another precision" in in_bf16.stderr and f"{EVALUATED} on 4 packs" in in_bf16.stdout
    other = cpu.train("--resume", rows=PAIRS, val=PAIRS[2:3], out=after_step_2(whole, tmp_path / "val"))
    assert "val.bin belongs to other data" in other.stderr and f"{EVALUATED} on 1 pack " in other.stdout


def test_a_resume_refuses_another_reference_and_needs_none_that_it_has_stored(cpu, data, model_copy, tmp_path):
    folder = model_copy(seed=1)
    first = cpu.train(*TRAINING, "--reference", folder, data=data)
    out = after_step_2(first, tmp_path / "out")
    refused = cpu.run("--resume", "--reference", cpu.model, data=data, out=out)
    assert refused.status == 2 and "is not the reference that" in refused.stderr
    assert_one_message(cpu.run("--resume", "--reference", tmp_path / "typo", data=data, out=out), 2, "not a folder")
    assert_one_message(cpu.run("--resume", "--objective", "ipo", data=data, out=out), 2, "cannot change")
    shutil.rmtree(folder)
    assert_same_run(cpu.train("--resume", data=data, out=out), first)
    shutil.rmtree(after_step_2(first, tmp_path / "lost") / STORED)
    assert_one_message(cpu.run("--resume", data=data, out=tmp_path / "lost"), 2, "--reference: .* is not a folder")


def test_losses_under_other_settings_of_the_objective_are_not_compared(cpu, data):
    """With --sft-weight every loss is above all earlier ones, though the model goes on improving."""
    first = cpu.train("--steps", 1, "--batch", 3, "--lr", 1e-5, "--keep-best", "--patience", 1, data=data)
    same = cpu.train("--resume", "--steps", 2, data=data, out=first.out)
    assert "starts anew" not in same.stderr
    other = cpu.train("--resume", "--steps", 4, "--sft-weight", 1, data=data, out=first.out)
    assert "starts anew" in other.stderr and "the best weights are those after step 4" in other.stdout


def test_lost_values_of_a_run_from_an_adapter_need_that_adapter(cpu, data, tmp_path):
    adapter = cpu.train("--lora-rank", 2, "--steps", 1, "--lr", 0.01).out / "adapter"
    first = cpu.train(*TRAINING, "--lora-from", adapter, data=data)
    out = after_step_2(first, tmp_path / "out")
    shutil.rmtree(out / STORED)
    assert_one_message(cpu.run("--resume", data=data, out=out), 2, "Name that adapter again")
    later = first.out / "adapter"
    assert_one_message(cpu.run("--resume", "--lora-from", later, data=data, out=out), 2, "is not the reference")
    assert_same_run(cpu.train("--resume", "--lora-from", adapter, data=data, out=out), first)


def test_a_reference_must_fit_the_model_and_outlive_the_run(cpu, data, model_copy, tiny_model, tmp_path):
    folder = model_copy(seed=1)
    for mode in ([], ["--plan"]):
        cpu.refuses(["another model"], *mode, "--reference", tiny_model(hidden=64), data=data)
        cpu.refuses(["not a folder"], *mode, "--reference", tmp_path / "typo", data=data)
    cpu.run("--plan", "--reference", folder, data=data).succeeded()
    cpu.run("--plan", "--resume", "--reference", tmp_path / "gone", data=data).succeeded()  # it may have the values
    assert_one_message(cpu.run("--reference", folder, "--overwrite", data=data, out=tmp_path), 2, "would write over")
    edit_json(folder / "config.json", lambda config: config["text_config"]["rope_parameters"].update(rope_theta=5))
    cpu.refuses(["another model"], "--reference", folder, data=data)
    edit_json(folder / "tokenizer.json", lambda tokenizer: tokenizer["model"]["merges"].pop())
    cpu.refuses(["one tokenizer"], "--reference", folder, data=data)


@pytest.mark.parametrize(
    ("flags", "rows", "val", "pattern"),
    [
        (["--objective", "sft"], PAIRS, None, r"holds pairs.*tokenize.sh --model \S+ --out DIR FILE"),
        (["--objective", "orpo"], ROWS, None, r"needs pairs.*tokenize.sh --model \S+ --out DIR --pairs FILE"),
        (["--preference-beta", 0.1], ROWS, None, "is for pairs"),
        (["--preference-margin", 1], PAIRS, None, "is for --objective simpo"),
        (["--objective", "simpo", "--reference", "."], PAIRS, None, "is for --objective dpo and ipo"),
        (["--tokens", 40], PAIRS, None, "pairs are longer than --tokens 40"),
        ([], PAIRS, ROWS, "holds pairs, and .* holds examples"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_flags_and_data_that_do_not_fit_are_refused(cpu, flags, rows, val, pattern):
    cpu.refuses([pattern], *flags, rows=rows, val=val)


def test_defaults_follow_the_data_and_a_run_can_be_repeated_from_its_description(cpu, data):
    run = cpu.train("--steps", 1, "--lora-rank", 2, data=data)
    options = json.loads((run.out / "run.json").read_text())["options"]
    assert (options["objective"], options["preference-beta"], options["lr"]) == ("dpo", 0.1, 1e-5)
    assert "- dpo\n" in (run.out / "model/README.md").read_text()
    assert_same_run(cpu.train("--config", run.out / "run.json", data=data), run)
    assert cpu.train("--steps", 1, "--objective", "simpo", data=data).series("lr") == [1e-6]


def test_eval_only_measures_a_model_against_a_named_reference(cpu, data, whole):
    command = [cpu.program, "--eval-only", "--model", whole.out / "model", "--data", data, "--tokens", 64]
    alone = execute(command).succeeded()
    assert alone.summary["val_loss"] == pytest.approx(math.log(2)) and "its own reference" in alone.stderr
    found = execute([*command, "--reference", cpu.model]).succeeded().summary["val_reward_margin"]
    assert found == pytest.approx(whole.series("val_reward_margin")[-1], rel=0.05)  # the export is rounded to BF16
