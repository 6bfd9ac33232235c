"""--resume: the bits of a run that never stopped, whatever happened in between."""

import shutil

import numpy as np
import pytest
from checkpoint_files import assert_same_state, checkpoint, flip_byte, read_state
from helpers import ROWS, assert_one_message, edit_json
from kill_and_resume import contents, forget_finish, kill_and_resume, records, saved_steps

EPOCH = 7  # steps
TRAINING = ("--steps", 16, "--lr", 1e-3, "--weight-decay", 0.1, "--eval-every", 7)
SAVE_ALL = ("--save-every", 1, "--keep-checkpoints", 100)
ONE_STEP = ("--time-limit", 1e-9)


@pytest.fixture(scope="module")
def data(cpu):
    return cpu.shards(val=ROWS[:3])


@pytest.fixture(scope="module")
def whole(cpu, data):
    return cpu.train(*TRAINING, *SAVE_ALL, data=data)


def cut_back(run, out, *steps):
    """A copy of the run with only these checkpoints and no export. Its metrics run ahead, as after a crash."""
    shutil.copytree(run.out, out, ignore=shutil.ignore_patterns("model", "step_*"))
    for step in steps:
        shutil.copytree(checkpoint(run.out, step), checkpoint(out, step))
    return out


def assert_same_run(resumed, whole):
    assert contents(resumed.out / "model") == contents(whole.out / "model") != {}
    assert records(resumed) == records(whole)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_stops_just_before_at_and_after_the_end_of_an_epoch_keep_the_final_bits(cpu_build, data, tmp_path, precision):
    trainer = cpu_build(precision)
    whole = trainer.train(*TRAINING, *SAVE_ALL, data=data)
    assert whole.series("epoch")[EPOCH - 1 : EPOCH + 1] == [1, 2]
    assert whole.series("tokens")[:EPOCH] != whole.series("tokens")[EPOCH : 2 * EPOCH]
    for step in (EPOCH - 1, EPOCH, EPOCH + 1, 16):
        out = cut_back(whole, tmp_path / str(step), step)
        resumed = trainer.train(*TRAINING, *SAVE_ALL, "--resume", data=data, out=out)
        assert resumed.series("resumed_from") == [step]
        assert_same_run(resumed, whole)
        assert_same_state(read_state(checkpoint(out, 16)), read_state(checkpoint(whole.out, 16)))


def test_a_time_limit_saves_and_exits_and_a_chain_of_such_jobs_is_one_run(cpu, data, whole, tmp_path):
    for step in range(1, 17):
        run = cpu.train(*TRAINING, *ONE_STEP, "--resume", data=data, out=tmp_path)
        assert f"stopped after step {step} by --time-limit" in run.stdout
        assert not (tmp_path / "model").exists()
    assert_same_run(cpu.train(*TRAINING, *ONE_STEP, "--resume", data=data, out=tmp_path), whole)


def test_flags_that_are_left_out_come_from_the_checkpoint(cpu, data, whole, tmp_path):
    resumed = cpu.train("--resume", "--eval-every", 7, data=data, out=cut_back(whole, tmp_path / "out", 3))
    assert_same_run(resumed, whole)


def test_a_finished_run_can_be_made_longer(cpu, data, whole, tmp_path):
    out = shutil.copytree(whole.out, tmp_path / "out")
    longer = cpu.train("--resume", "--steps", 18, data=data, out=out)
    assert "--steps is 18 now" in longer.stderr
    assert [line["step"] for line in longer.metrics if "loss" in line] == list(range(1, 19))
    assert contents(out / "model") != contents(whole.out / "model")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_checkpoint_passes_through_other_ranks_and_shard_groups_unchanged(cpu_build, tmp_path, precision):
    """At a rate of 0 the weights must come back bit for bit; the moments are checked by the test below."""
    trainer = cpu_build(precision)
    trainer.train("--steps", 9, "--batch", 2, "--lr", 1e-3, *ONE_STEP, out=tmp_path, ranks=2)
    weights = {name: values for name, values in read_state(checkpoint(tmp_path, 1)).items() if name.endswith("/weight")}
    trainer.train("--resume", "--lr", 0, "--shard-ranks", 2, *ONE_STEP, out=tmp_path, ranks=4)
    trainer.train("--resume", *ONE_STEP, out=tmp_path)
    for step, files in [(2, 4), (3, 1)]:
        assert len(list(checkpoint(tmp_path, step).glob("rank_*"))) == files
        state = read_state(checkpoint(tmp_path, step))
        assert_same_state({name: state[name] for name in weights}, weights)


@pytest.mark.parametrize(
    ("before", "after", "ranks", "flags", "limit"),
    [
        ("fp32", "fp32", 3, [], 1e-4),
        ("fp32", "fp32", 4, ["--shard-ranks", 2], 1e-4),
        ("fp32", "bf16", None, [], 0.05),
        ("bf16", "fp32", None, [], 0.05),
    ],
)
def test_other_ranks_or_another_precision_follow_the_run(cpu_build, tmp_path, before, after, ranks, flags, limit):
    """Lost or misplaced moments would be off by their own size, and rounding is far below that."""
    whole = cpu_build(before).train("--steps", 6, "--lr", 1e-4, *SAVE_ALL, ranks=2)
    out = cut_back(whole, tmp_path / "out", 4)
    resumed = cpu_build(after).train("--resume", *SAVE_ALL, *flags, out=out, ranks=ranks)
    for key in ("step", "tokens", "supervised_tokens", "lr"):
        assert resumed.series(key) == whole.series(key)
    assert resumed.series("loss") == pytest.approx(whole.series("loss"), rel=limit / 10)
    found, expected = read_state(checkpoint(out, 5)), read_state(checkpoint(whole.out, 5))
    errors = {name: np.linalg.norm(found[name] - value) / np.linalg.norm(value) for name, value in expected.items()}
    assert {name: error for name, error in errors.items() if not error <= limit} == {}


def test_what_would_change_the_run_is_refused_by_name(cpu, data, whole, tiny_model, model_copy, tmp_path):
    out = cut_back(whole, tmp_path / "out", 3)
    before = contents(out, "**/[!.]*")
    other_config = model_copy()
    edit_json(other_config / "config.json", lambda config: config["text_config"].update(rms_norm_eps=1e-5))
    other_mask = [{**ROWS[0], "labels": [*ROWS[0]["labels"][:-1], -100]}, *ROWS[1:]]
    for flag, flags, inputs in [
        ("--data", [], {"data": cpu.shards(ROWS[::-1])}),
        ("--data", [], {"data": cpu.shards(other_mask)}),
        ("--model", [], {"model": tiny_model(seed=1)}),
        ("--model", [], {"model": other_config}),
        ("--tokens.* 64.* 65", [], {"tokens": 65}),
        ("--seed", ["--seed", 1], {}),
        ("--batching", ["--batching", "sorted"], {}),
    ]:
        assert_one_message(cpu.run("--resume", *flags, out=out, **{"data": data, **inputs}), 2, f"^{flag}")
    shorter = cpu.run("--resume", "--steps", 2, data=data, out=out)
    assert shorter.status == 2
    assert "--export-from" in shorter.stderr
    assert contents(out, "**/[!.]*") == before


def test_the_model_the_data_and_the_run_may_move(cpu, data, whole, model_copy, tmp_path):
    moved = shutil.copytree(data, tmp_path / 'd\udce9j\udce0 "vu"')  # not UTF-8, and it goes into JSON
    out, model = cut_back(whole, tmp_path / "out", 14), model_copy().rename(tmp_path / cpu.model.name)
    cpu.train(*TRAINING, *ONE_STEP, "--resume", model=model, data=moved, out=out)
    assert_same_run(cpu.train(*TRAINING, "--resume", model=model, data=moved, out=out), whole)


DAMAGE = {
    "manifest": ("checkpoint.json", lambda path: flip_byte(path, 50)),
    "manifest's checksum": ("checkpoint.json", lambda path: flip_byte(path, 16)),
    "no manifest": ("checkpoint.json", lambda path: path.unlink()),
    "empty manifest": ("checkpoint.json", lambda path: path.write_bytes(b"")),
    "header's length": ("rank_0000.safetensors", lambda path: flip_byte(path, 1)),
    "header": ("rank_0000.safetensors", lambda path: flip_byte(path, 60)),
    "value": ("rank_0000.safetensors", lambda path: flip_byte(path, -1000)),
    "cut": ("rank_0000.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-1])),
    "no file": ("rank_0000.safetensors", lambda path: path.unlink()),
}


@pytest.mark.parametrize(("name", "damage"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_newest_checkpoint_is_reported_and_the_one_before_is_used(cpu, data, whole, tmp_path, name, damage):
    out = cut_back(whole, tmp_path / "out", 14, 15)
    damage(checkpoint(out, 15) / name)
    resumed = cpu.train(*TRAINING, *SAVE_ALL, "--resume", data=data, out=out)
    assert_one_message(resumed, 0, f"step_00000015/{name}", "the checkpoint before")
    assert resumed.series("resumed_from") == [14]
    assert_same_run(resumed, whole)
    assert checkpoint(out, 15).with_suffix(".damaged").is_dir()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"UNREADABLE_AT": "step_00000015/checkpoint.json"}, "Input/output error"),
        ({"UNREADABLE_AT": "step_00000015/rank_0000"}, "Input/output error"),
        ({"FORBIDDEN_AT": "/checkpoints"}, "Permission denied"),
    ],
)
def test_a_checkpoint_that_cannot_be_read_for_now_stops_the_run(cpu, data, whole, disk, tmp_path, fault, message):
    out = cut_back(whole, tmp_path / "out", 14, 15)
    before = contents(out, "**/[!.]*")
    assert_one_message(cpu.run(*TRAINING, "--resume", data=data, out=out, env=disk(**fault)), 2, message)
    assert contents(out, "**/[!.]*") == before


def test_damage_that_one_rank_finds_sends_all_back(cpu, tmp_path):
    whole = cpu.train("--steps", 3, *SAVE_ALL, ranks=3)
    out = cut_back(whole, tmp_path / "out", 1, 2)
    flip_byte(checkpoint(out, 2) / "rank_0002.safetensors", -1)
    resumed = cpu.train("--resume", out=out, ranks=3)
    assert_one_message(resumed, 0, "rank_0002.safetensors is damaged")
    assert resumed.series("resumed_from") == [1]
    assert_same_run(resumed, whole)


def test_with_no_whole_checkpoint_nothing_is_lost(cpu, data, whole, tmp_path):
    out = cut_back(whole, tmp_path / "out", 15)
    flip_byte(checkpoint(out, 15) / "rank_0000.safetensors", -1)
    before = contents(out, "**/[!.]*")
    assert_one_message(cpu.run("--resume", data=data, out=out), 2, "damaged", "No checkpoint", "--overwrite")
    assert contents(out, "**/[!.]*") == before


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", ".lock"])
def test_a_flipped_byte_in_a_file_that_only_informs_does_no_harm(cpu, data, whole, tmp_path, name):
    out = cut_back(whole, tmp_path / "out", 15)
    flip_byte(out / name, 0)
    cpu.train("--resume", data=data, out=out)
    assert contents(out / "model") == contents(whole.out / "model")


def test_without_a_checkpoint_only_the_same_run_starts_again(cpu, tmp_path):
    first = cpu.train("--steps", 3, "--resume", out=tmp_path)
    export, metrics = contents(tmp_path / "model"), records(first)
    for other in (["--lr", 1], ["--batch", 2]):
        assert_one_message(cpu.run("--steps", 3, "--resume", *other, out=tmp_path), 2, "another run", "--overwrite")
    forget_finish(tmp_path)
    again = cpu.train("--steps", 3, "--resume", *ONE_STEP, out=tmp_path)
    assert "no checkpoint" in again.stdout
    assert contents(tmp_path / "model") == export  # it stays until its replacement is whole
    assert records(cpu.train("--steps", 3, "--resume", out=tmp_path)) == metrics


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ([], []),
        (["--save-every", 2], [4, 6]),
        (["--save-every", 2, "--keep-checkpoints", 1], [6]),
        (["--save-every", 1, "--keep-checkpoints", 3], [5, 6, 7]),
        (["--save-minutes", 1e-9], [6, 7]),
        (["--save-minutes", 1, "--save-every", 5], [5]),
        (["--save-every", 0], []),
    ],
)
def test_when_checkpoints_are_made_and_how_many_stay(cpu, flags, kept):
    out = cpu.train(*flags).out
    assert saved_steps(out) == kept
    assert len(list(out.glob("checkpoints/*"))) == len(kept)


def test_a_run_saves_every_thirty_minutes_unless_told_otherwise(cpu):
    assert '"save-minutes": 30,' in (cpu.train("--steps", 0).out / "run.json").read_text()


def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(cpu_bf16, tmp_path):
    assert kill_and_resume(cpu_bf16.program, tmp_path, kills=6, seed=1).total() == 6
