"""A run that cannot go on ends soon, says why once, and leaves nothing broken that looks whole."""

import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from checkpoint_files import assert_same_state, checkpoint, fill_elements, flip_byte, read_state, seal
from helpers import ROWS, SMALL, assert_one_message
from jobs import ENDLESS, running
from kill_and_resume import contents, rank_processes, records, saved_steps, wait_until
from trainer import execute

SAVING = ("--steps", 6, "--save-every", 2)
ONE_STEP = ("--time-limit", 1e-9)


def bytes_needed(refusal):
    assert_one_message(refusal, 2, "--out", "bytes free", "--keep-checkpoints")
    return int(re.search(r"needs ([\d,]+)", refusal.stderr)[1].replace(",", ""))


def test_a_bad_file_on_one_rank_ends_all_with_its_message(cpu):
    data = cpu.shards(shard_tokens=150)
    flip_byte(data / "train_0002.bin", 72)
    assert_one_message(cpu.run(data=data, ranks=3), 2, "^rank 2: .*train_0002.bin.*checksum")


def test_a_full_disk_on_one_rank_ends_all_with_its_message(cpu, disk, tmp_path):
    full = disk(FULL_DISK_AT="step_00000004.partial/rank_0001")
    failed = cpu.run(*SAVING, "--keep-checkpoints", 1, out=tmp_path, ranks=3, env=full)
    assert_one_message(failed, 1, "^rank 1: .*rank_0001.safetensors.*No space left")
    assert saved_steps(tmp_path) == [2]
    resumed, whole = cpu.train(*SAVING, "--resume", out=tmp_path, ranks=3), cpu.train(*SAVING, ranks=3)
    assert contents(resumed.out / "model") == contents(whole.out / "model")


def test_a_fault_that_every_rank_finds_is_printed_once(cpu):
    assert_one_message(cpu.run("--no-such-flag", ranks=4), 2, "no-such-flag")


@pytest.mark.parametrize(
    ("full_at", "saved"),
    [
        ("metrics.jsonl", [4]),
        ("step_00000004.partial/checkpoint.json", [2]),
        ("model.partial/tokenizer.json", [6, 8]),
        ("model.partial/model.safetensors", [6, 8]),
    ],
)
def test_a_disk_that_fills_at_any_file_loses_only_the_latest_steps(cpu, disk, tmp_path, full_at, saved):
    flags = ("--steps", 8, "--save-every", 2)
    failed = cpu.run(*flags, out=tmp_path, env=disk(FULL_DISK_AT=full_at))
    assert_one_message(failed, 1, full_at, "No space left")
    under_way = [2, 6] if full_at == "metrics.jsonl" else []  # step 7's record fails while step 6 is being saved
    assert [step for step in saved_steps(tmp_path) if step not in under_way] == saved
    assert not (tmp_path / "model").exists()
    resumed, whole = cpu.train(*flags, "--resume", out=tmp_path), cpu.train(*flags)
    assert contents(tmp_path / "model") == contents(whole.out / "model")
    assert records(resumed) == records(whole)
    assert list(tmp_path.glob("**/*.partial")) == []


def test_a_file_size_limit_is_a_message_and_not_a_signal(cpu, tmp_path):
    limited = execute(["sh", "-c", 'ulimit -f 200 && exec "$@"', "sh", *cpu.command(*SAVING, out=tmp_path)])
    assert_one_message(limited, 1, "rank_0000.safetensors.*too large")


def test_a_folder_that_cannot_be_made_fails_as_the_run(cpu, tmp_path):
    with running(cpu.command(*ENDLESS, out=tmp_path), tmp_path) as job:
        (tmp_path / "checkpoints").touch()
        job.process.send_signal(signal.SIGUSR1)
        assert_one_message(job.finish(), 1, "checkpoints: cannot make")


def test_too_little_disk_is_found_before_the_first_step(cpu, disk, tmp_path):
    def needs(*flags):
        return bytes_needed(cpu.run("--steps", 8, *flags, out=tmp_path, env=disk(FREE_DISK_BYTES=1000)))

    export_alone = needs("--save-every", 0)
    assert [path.name for path in tmp_path.iterdir()] == [".lock"]
    one = needs("--save-every", 8) - export_alone
    assert needs("--save-every", 4) == export_alone + 2 * one
    assert needs("--save-every", 1, "--keep-checkpoints", 3) > needs() == needs("--save-every", 1) > 3 * one

    cpu.train("--steps", 8, *ONE_STEP, out=tmp_path)
    assert sum(map(len, contents(checkpoint(tmp_path, 1)).values())) == pytest.approx(one, rel=0.02)
    shutil.copytree(checkpoint(tmp_path, 1), checkpoint(tmp_path, 2).with_suffix(".damaged"))
    assert needs("--resume", "--save-every", 0) == pytest.approx(export_alone, rel=0.01)  # checkpoints make no room
    assert needs("--resume", "--save-every", 1) - export_alone > one


def test_the_disk_that_a_run_asks_for_is_enough(cpu, tmp_path):
    def run_on_tmpfs(size):
        script = f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"'
        return execute(["unshare", "-rm", "sh", "-c", script, tmp_path, *cpu.command(*SAVING, out=tmp_path)])

    if not shutil.which("unshare") or execute(["unshare", "-rm", "mount", "-t", "tmpfs", "x", tmp_path]).status != 0:
        pytest.skip("a tmpfs cannot be mounted here")
    run_on_tmpfs(bytes_needed(run_on_tmpfs(1 << 20)) + os.sysconf("SC_PAGESIZE")).succeeded()  # a page is the lock's


def test_a_killed_rank_ends_all(cpu, tmp_path):
    with running(cpu.command(*ENDLESS, out=tmp_path, ranks=2), tmp_path) as job:
        os.kill(rank_processes(job.process)[1], signal.SIGKILL)
        run = job.finish()
    assert run.status != 0
    assert "rank 1" in run.stderr


def wait_until_stalled(rank):
    """A rank spins while it waits for another. A third of a second of its own CPU time is many steps' worth."""

    def ticks():
        return sum(map(int, Path(f"/proc/{rank}/stat").read_text().rpartition(")")[2].split()[11:13]))

    enough = ticks() + os.sysconf("SC_CLK_TCK") / 3
    wait_until(lambda: ticks() > enough, "the rank to stall")


@pytest.mark.parametrize("terminated", [False, True], ids=["after its timeout", "sooner after SIGTERM"])
def test_the_watchdog_names_a_collective_that_makes_no_progress(cpu, tmp_path, terminated):
    """srun answers a rank's death with SIGTERM to the others, and waits 30 seconds for them."""
    command = cpu.command(*ENDLESS, "--collective-timeout", 900 if terminated else 2, out=tmp_path, ranks=2)
    with running(command, tmp_path, {"OMPI_MCA_odls_base_sigkill_timeout": "0"}) as job:
        ranks = rank_processes(job.process)
        os.kill(ranks[1], signal.SIGSTOP)
        if terminated:
            wait_until_stalled(ranks[0])  # or it could vote to save, in a collective that rank 1 has entered already
            os.kill(ranks[0], signal.SIGTERM)
        run = job.finish()
    assert_one_message(run, 1, r"^rank 0: .*all-(gather|to-all).* no progress for \d+ s, during step \d+", "--resume")


def test_a_step_that_is_not_finite_changes_nothing_and_the_run_goes_on(cpu, tmp_path):
    """One token's embedding is made infinite in a checkpoint, and one example has that token."""
    token = SMALL.vocabulary - 1
    rows = [{"input_ids": [i + 1] * 64, "labels": [i + 1] * 64} for i in range(5)]
    rows.append({"input_ids": [token] * 63, "labels": [token] * 63})
    flags = ("--steps", 14, "--resume", "--keep-checkpoints", 100)
    healthy = cpu.train(*flags, "--save-every", 1, rows=rows)
    with_token = [step for step, tokens in enumerate(healthy.series("tokens"), 1) if tokens == 63 and step > 1]
    bad, out = with_token[0], tmp_path / "out"
    before = shutil.copytree(checkpoint(healthy.out, bad - 1), checkpoint(out, bad - 1))
    fill_elements(before / "rank_0000.safetensors", "embed_tokens.weight/weight/0", token * SMALL.hidden, [np.inf])
    seal(before)
    copy = shutil.copytree(out, tmp_path / "copy")

    run = cpu.train(*flags, *ONE_STEP, rows=rows, out=out)
    assert f"step {bad}: the loss or the gradient is not finite" in run.stderr
    assert (run.metrics[-1]["skipped"], run.metrics[-1]["loss"]) == (True, None)
    assert_same_state(read_state(checkpoint(out, bad)), read_state(before))

    run = cpu.run(*flags, "--save-every", bad, rows=rows, out=copy)
    assert [line["step"] for line in run.metrics if line.get("skipped")] == with_token
    assert run.series("step")[-1] == 14
    assert saved_steps(copy)[:2] == [bad - 1, min(set(range(bad, 15)) - set(with_token))]  # put off to a good step


def test_three_such_steps_in_a_row_end_the_run_and_push_no_checkpoint_out(cpu):
    run = cpu.run("--lr", 1e38, "--warmup", 0, "--save-every", 1, ranks=2)
    assert run.status == 1, str(run)
    assert run.stderr.count("not finite in 3 steps in a row") == 1
    skipped = [line["step"] for line in run.metrics if line.get("skipped")]
    assert skipped == run.series("step")[-3:]
    assert saved_steps(run.out)[-1] == skipped[0] - 1
    assert not (run.out / "model").exists()


def test_an_out_that_is_in_use_is_refused_even_with_overwrite(cpu, tmp_path):
    with running(cpu.command(*ENDLESS, out=tmp_path), tmp_path) as job:
        job.process.send_signal(signal.SIGSTOP)
        second = cpu.run("--overwrite", out=tmp_path)
        job.process.send_signal(signal.SIGCONT)
        assert_one_message(second, 2, "in use", f"process {job.process.pid} ")
        job.process.terminate()
        assert job.finish().series("step")[0] == 1


@pytest.mark.parametrize(
    "entry", ["checkpoints/x", "model/x", "adapter/x", "metrics.jsonl", "samples.jsonl", "run.json"]
)
def test_what_a_run_would_write_over_goes_only_when_asked(cpu, tmp_path, entry):
    for name in (entry, "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    for flags in ([], ["--resume"]):
        assert_one_message(cpu.run(*flags, out=tmp_path), 2, "--overwrite")
    assert_one_message(cpu.run("--overwrite", tokens=2, out=tmp_path), 2, "--tokens")  # a refused run clears nothing
    assert (tmp_path / entry).read_text() == "mine"
    cpu.train("--steps", 0, "--overwrite", out=tmp_path)
    assert [name for name, data in contents(tmp_path).items() if data == b"mine"] == ["notes.txt"]


def test_the_folders_of_the_model_and_the_data_are_never_written_over(cpu, model_copy, tmp_path):
    model = model_copy()
    (tmp_path / "link").symlink_to(model)
    data = shutil.copytree(cpu.shards(ROWS), tmp_path / "other/checkpoints/data")
    before = contents(tmp_path)
    for out in (model, tmp_path / "link", model / ".." / "model", tmp_path):
        assert_one_message(cpu.run("--overwrite", model=tmp_path / "link", out=out), 2, "--out", "model's own folder")
    assert_one_message(cpu.run("--overwrite", data=data, out=tmp_path / "other"), 2, "--out", "data's own folder")
    assert contents(tmp_path) == before


def test_ranks_that_do_not_share_the_out_folder_are_told_so(cpu, tmp_path):
    """A relative --out from two working folders stands for two nodes' own disks. The second has held a run before."""
    for node in "ab":
        (tmp_path / node / "out").mkdir(parents=True)
    (tmp_path / "b/out/.lock").write_text("process 1 on b")
    command = cpu.command(out="out")
    first, second = (["-np", 1, "-wdir", tmp_path / node, *command] for node in "ab")
    assert_one_message(execute(["mpirun", *first, ":", *second]), 2, "^rank 1: --out", "must share")
