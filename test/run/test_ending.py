"""How a run starts and ends: it keeps its result, spares its inputs, and tells whether it has finished."""

import json
import os
import re
import shutil

import pytest
from helpers import ROWS, assert_one_message
from jobs import running
from kill_and_resume import contents, records, saved_steps
from trainer import Run, execute

ONE_STEP = ("--time-limit", 1e-9)
LORA = ("--lora-rank", 1, "--lora-modules", "up_proj")


def is_finished(run):
    assert not any("finished" in line for line in run.metrics[:-1])
    return "finished" in run.metrics[-1]


def bare_resume(trainer, out, *flags):
    return Run(**vars(execute([trainer.program, "--out", out, "--resume", *flags])), out=out)


def test_the_last_line_accounts_for_the_wall_time(cpu):
    run = cpu.train("--save-every", 3, val=ROWS[:2])
    last, phases = run.metrics[-1], ["start_up", "loading", "steps", "evaluating", "saving", "export"]
    assert sum(last[f"{phase}_seconds"] for phase in phases) == pytest.approx(last["wall_seconds"], abs=0.004)
    line = r"wall time \S+ s: start-up \S+ \| loading \S+ \| steps \S+ \| evaluating \S+ \| saving \S+ \| export \S+"
    for ended in (run, cpu.train(*ONE_STEP)):
        assert re.fullmatch(line, ended.stdout.splitlines()[-1])


def test_trained_weights_survive_an_export_that_fails(cpu, tmp_path):
    limited = execute(["sh", "-c", 'ulimit -f 200 && exec "$@"', "sh", *cpu.command(*LORA, out=tmp_path)])
    assert_one_message(limited, 1, "model.safetensors.*too large", "kept in .*step_00000007", "--resume")
    assert not list(tmp_path.glob("model*"))
    resumed, whole = cpu.train("--resume", out=tmp_path), cpu.train(*LORA)
    assert not re.search(r"(?m)^step", resumed.stdout)
    assert contents(tmp_path / "model") == contents(whole.out / "model")
    assert is_finished(resumed)
    assert not (whole.out / "checkpoints").exists()


def test_all_ranks_save_when_the_export_fails_on_one(cpu, disk, tmp_path):
    def command(fault):
        return [
            "-np",
            1,
            "env",
            *(f"{name}={value}" for name, value in fault.items()),
            *cpu.command(data=data, out=tmp_path),
        ]

    data = cpu.shards()
    failed = execute(["mpirun", *command({}), ":", *command(disk(FULL_DISK_AT="model.partial"))])
    assert_one_message(failed, 1, "No space left", "kept in")
    cpu.train("--resume", data=data, out=tmp_path, ranks=2)
    assert contents(tmp_path / "model") == contents(cpu.train(ranks=2).out / "model")


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(b"\x3f" * 100)


CHANGES = {
    "weights": ("model/model.safetensors", overwrite),
    "config": ("model/config.json", overwrite),
    "tokens": ("data/train_0000.bin", lambda path: path.write_bytes(b"\xff" * path.stat().st_size)),
    "a shard cut short": ("data/train_0000.bin", lambda path: path.write_bytes(b"")),
    "validation": ("data/val_0000.bin", overwrite),
}


@pytest.fixture
def change_mid_run(cpu, disk, model_copy, tmp_path):
    """The first checkpoint is held back, and with it the second, until `change` has been made."""
    inputs = {"model": model_copy(), "data": shutil.copytree(cpu.shards(val=ROWS[:2]), tmp_path / "data")}
    flags, out = (*LORA, "--save-every", 3), tmp_path / "out"
    whole = cpu.train(*flags, **inputs)

    def run(change):
        held = disk(HELD_AT="step_00000003", RELEASE=tmp_path / "release")
        with running(cpu.command(*flags, out=out, **inputs), out, held, steps=6) as job:
            change()
            (tmp_path / "release").touch()
            return job.finish(), whole

    return run


@pytest.mark.parametrize(("name", "change"), CHANGES.values(), ids=CHANGES)
def test_an_input_that_changes_ends_the_run_and_the_weights_are_kept(cpu, change_mid_run, tmp_path, name, change):
    original = (tmp_path / name).read_bytes()
    failed, whole = change_mid_run(lambda: change(tmp_path / name))
    assert_one_message(failed, 1, f"{name} has changed", "kept in")
    assert not (failed.out / "model").exists()
    assert saved_steps(failed.out)[-1] == len(failed.series("loss")) >= 6
    (tmp_path / name).write_bytes(original)
    resumed = bare_resume(cpu, failed.out).succeeded()
    assert contents(resumed.out / "model") == contents(whole.out / "model")
    assert records(resumed) == records(whole)


def test_shards_and_weights_that_are_only_removed_do_no_harm(change_mid_run, tmp_path):
    run, whole = change_mid_run(
        lambda: (shutil.rmtree(tmp_path / "data"), (tmp_path / "model/model.safetensors").unlink())
    )
    assert run.status == 0, str(run)
    assert contents(run.out / "model") == contents(whole.out / "model")


def test_no_flag_deletes_an_input(cpu, tmp_path):
    out = cpu.train(*LORA, "--steps", 1, "--save-every", 1).out
    for path in out.glob("model/*"):
        (tmp_path / path.name).symlink_to(path)
    shutil.copytree(out / "checkpoints/step_00000001", out / "model/saved")
    before = contents(out, "**/[!.]*")
    for flag in ("--overwrite", "--resume"):
        assert_one_message(cpu.run("--lora-from", out / "adapter", flag, out=out), 2, "write over the --lora-from")
    assert_one_message(cpu.run("--overwrite", model=tmp_path, out=out), 2, "write over the model")
    assert_one_message(cpu.run("--overwrite", "--export-from", out / "model/saved", out=out), 2, "the --export-from")
    assert contents(out, "**/[!.]*") == before


def test_a_bare_resume_remembers_every_flag_and_a_named_one_wins(cpu, tmp_path):
    flags = (*LORA, "--fp8", "--no-merge", "--save-every", 1, "--keep-checkpoints", 5, "--eval-every", 2, "--lr", 0.01)
    data = cpu.shards(val=ROWS[:2])
    whole, out = cpu.train(*flags, data=data), cpu.train(*flags, *ONE_STEP, data=data).out
    other, without_description = (shutil.copytree(out, tmp_path / name) for name in "ab")
    (without_description / "run.json").unlink()
    for folder in (out, without_description):
        resumed = bare_resume(cpu, folder).succeeded()
        assert records(resumed) == records(whole)
        assert contents(folder).keys() == contents(whole.out).keys()
        assert contents(folder / "adapter") == contents(whole.out / "adapter")

    changed = bare_resume(cpu, other, "--fp8=false", "--no-merge=false", "--keep-checkpoints", 1).succeeded()
    assert changed.series("loss")[1] != whole.series("loss")[1]
    assert (saved_steps(other), (other / "model").exists()) == ([7], True)


def test_a_run_that_died_before_its_first_checkpoint_starts_again_with_its_own_flags(cpu, tmp_path):
    adapter = cpu.train(*LORA, "--steps", 1, "--no-merge").out / "adapter"
    whole = cpu.train("--lora-from", adapter, "--steps", 3, "--batch", 2, "--lr", 0.01)
    shutil.copy(whole.out / "run.json", tmp_path)
    assert records(bare_resume(cpu, tmp_path).succeeded()) == records(whole)


@pytest.mark.parametrize("flags", [("--steps", 0), ("--steps", 3, "--save-every", 2), (*LORA, "--no-merge")])
def test_resuming_a_finished_run_does_nothing(cpu, flags):
    run = cpu.train(*flags)
    assert is_finished(run)
    before = contents(run.out, "**/[!.]*")
    for again in (cpu.train(*flags, "--resume", out=run.out), bare_resume(cpu, run.out).succeeded()):
        assert "finished already" in again.stdout
        assert contents(run.out, "**/[!.]*") == before


@pytest.mark.parametrize("flag", ["--fp8", "--int8"])
def test_a_run_in_another_precision_is_not_the_one_that_finished(cpu, tiny_model, flag):
    model = tiny_model(hidden=64, ffn=64)
    first = cpu.train("--steps", 1, model=model)
    loss = first.series("loss")
    assert bare_resume(cpu, first.out, flag).succeeded().series("loss") != loss


def test_a_stopped_run_and_a_sequel_that_failed_are_not_finished(cpu, disk):
    run = cpu.train("--steps", 2, "--save-every", 2, *ONE_STEP)
    assert not is_finished(run)
    assert is_finished(cpu.train("--resume", out=run.out))
    sequel = cpu.run("--resume", "--steps", 3, out=run.out, env=disk(FULL_DISK_AT="model.partial"))
    assert (sequel.status, is_finished(sequel)) == (1, False)
    assert cpu.train("--resume", out=run.out).metrics[-1]["steps"] == 3


@pytest.mark.parametrize(("lr", "val"), [(1e30, ROWS[:2]), (1e30, None), (1e39, None)])
def test_a_run_that_diverges_in_its_last_step_fails(cpu, lr, val):
    run = cpu.run("--steps", 1, "--lr", lr, val=val)
    assert_one_message(run, 1, "not finite", "nothing was exported")
    assert not is_finished(run)
    assert not (run.out / "model").exists()


def test_earlier_runs_in_the_models_folder_stay_out_of_the_export(cpu, model_copy):
    model = model_copy()
    source = contents(model)
    for name in ("first", "runs/second", "runs/third"):
        assert contents(cpu.train("--steps", 0, model=model, out=model / name).out / "model") == source


def test_a_dump_of_gradients_replaces_only_another(cpu, model_copy, tmp_path):
    model, data, notes, out = model_copy(), cpu.shards(), tmp_path / "notes", tmp_path / "out"
    notes.write_text("mine")

    def dump(path, *flags, out=None):
        return cpu.run("--steps", 1, "--dump-grads", path, *flags, model=model, data=data, out=out)

    before = contents(model), contents(data)
    for path in (model / "model.safetensors", model / "config.json", data / "train_0000.bin", out / "metrics.jsonl"):
        assert_one_message(dump(path, "--overwrite", out=out), 2, "--dump-grads: this run reads or writes")
    assert_one_message(dump(notes), 2, "not a dump", "--overwrite")
    assert (contents(model), contents(data), notes.read_text()) == (*before, "mine")
    dump(notes, "--overwrite").succeeded()
    dump(notes).succeeded()


@pytest.mark.parametrize("flag", ["--steps", "--epochs"])
def test_a_run_without_end_is_refused(cpu, flag):
    cpu.refuses([f"^{flag}: .*at most 100,000,000 examples"], flag, 10**9)


def test_escape_codes_in_names_and_values_are_spelled_out(cpu, model_copy, tmp_path):
    name = "\x1b[2J\x9b\r\udc9bé"
    model = model_copy().rename(tmp_path / name)
    (model / f"{name}.bin").touch()
    trained = cpu.train("--steps", 1, model=model, out=tmp_path / f"out{name}")
    (model / "config.json").write_text(json.dumps({"model_type": name.replace("\udc9b", "")}))
    for text in (trained.stdout, cpu.run(model=model).stderr):
        assert r"\x1b[2J\xc2\x9b\x0d\x9bé" in text
        assert not re.search("[\x1b\x9b\ufffd]", text)
