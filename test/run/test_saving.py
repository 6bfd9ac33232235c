"""Checkpoints are written in the background, and count only once they are whole."""

import os
import re
import resource

import pytest
from checkpoint_files import checkpoint
from helpers import assert_one_message
from jobs import running
from kill_and_resume import contents, saved_steps
from make_tiny_model import PRESETS

TRAINING = ("--steps", 7, "--lr", 1e-3, "--save-every", 4)
PLENTY = "MemAvailable: 100000000 kB\n"


def saved_files(run, step):
    files = contents(checkpoint(run.out, step), "rank_*")
    assert files
    return files


def test_training_goes_on_while_one_rank_syncs_and_the_checkpoint_is_of_its_own_step(cpu_bf16, disk, tmp_path):
    out, release = tmp_path / "out", tmp_path / "release"
    slow = disk(HELD_AT="rank_0001.safetensors", RELEASE=release)
    with running(cpu_bf16.command(*TRAINING, out=out, ranks=2), out, slow, steps=7) as job:
        assert [path.name for path in out.glob("checkpoints/*")] == ["step_00000004.partial"]
        release.touch()
        run = job.finish()
    assert run.status == 0, str(run)
    assert re.search("saved .*step_00000004: .* in the background", run.stdout)

    # A run that stops writes straight from the device.
    for _ in range(4):
        stopped = cpu_bf16.train(*TRAINING, "--resume", "--time-limit", 1e-9, out=tmp_path / "stopped", ranks=2)
    assert "background" not in stopped.stdout
    assert saved_files(run, 4) == saved_files(stopped, 4)


def test_files_of_many_blocks_and_chunks_come_back_whole(cpu_bf16, tiny_model, tmp_path):
    model = tiny_model(hidden=128, vocabulary=80001, tied=True)  # its checkpoint has 80 MB
    flags = ("--steps", 2, "--lr", 1e-3, "--save-every", 1)
    run = cpu_bf16.train(*flags, model=model)
    assert (checkpoint(run.out, 1) / "rank_0000.safetensors").stat().st_size > 64 << 20
    (tmp_path / "checkpoints").mkdir()
    checkpoint(run.out, 1).rename(checkpoint(tmp_path, 1))
    resumed = cpu_bf16.train(*flags, "--resume", model=model, out=tmp_path)
    assert (resumed.series("resumed_from"), resumed.stderr) == ([1], "")
    assert saved_files(resumed, 2) == saved_files(run, 2)


SMALL_HOSTS = {
    "the host": {"proc/meminfo": "MemAvailable: 100 kB\n"},
    "a parent's control group": {
        "proc/meminfo": PLENTY,
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "1000100000\n",
        "sys/fs/cgroup/job/memory.stat": "anon 1000000000\nanon_thp 0\n",
    },
    "a control group of version 1": {
        "proc/meminfo": PLENTY,
        "proc/self/cgroup": "5:cpu:/\n4:memory:/job\n",
        "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "100000\n",
    },
}


@pytest.mark.parametrize("files", SMALL_HOSTS.values(), ids=SMALL_HOSTS)
def test_without_memory_for_a_snapshot_the_run_says_so_and_pauses(cpu, disk, tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    run = cpu.train(*TRAINING, env=disk(SYSTEM_ROOT=tmp_path))
    assert run.stdout.count("training will pause for each save") == 1
    assert re.search(r"(?m)^step 4/.*\nsaved .*step_00000004: .*GB/s$", run.stdout)
    assert saved_files(run, 4) == saved_files(cpu.train(*TRAINING), 4)


@pytest.mark.parametrize("name", ["rank_0000.safetensors", "checkpoint.json"])
def test_a_sync_that_fails_ends_the_run_and_keeps_the_checkpoint_before(cpu, disk, name):
    run = cpu.run("--save-every", 2, "--keep-checkpoints", 1, env=disk(LOST_AT=f"step_00000004.partial/{name}"))
    assert_one_message(run, 1, name, "Input/output error")
    assert saved_steps(run.out) == [2]
    assert run.series("finished") == []


def test_keeping_every_checkpoint_costs_no_more_than_keeping_two(cpu, tiny_model):
    model = tiny_model(PRESETS["llama"], layers=1, hidden=64, heads=1, kv_heads=1)

    def cpu_seconds(keep):
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
        flags = ("--lora-rank", 1, "--lora-modules", "v_proj", "--steps", 500, "--save-every", 1)
        run = cpu.train(*flags, "--keep-checkpoints", keep, model=model, env={"OMP_NUM_THREADS": "1"})
        assert len(saved_steps(run.out)) == keep
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before

    assert cpu_seconds(500) < 2 * cpu_seconds(2)


def test_a_link_to_another_disk_is_used_and_outlives_overwrite(cpu, tmp_path):
    out, elsewhere = tmp_path / "out", tmp_path / "elsewhere"
    out.mkdir(), elsewhere.mkdir()
    (out / "checkpoints").symlink_to(elsewhere)
    cpu.train("--save-every", 3, out=out)
    (elsewhere / "notes.txt").touch()
    cpu.train("--steps", 2, "--save-every", 2, "--overwrite", out=out)
    assert (out / "checkpoints").is_symlink()
    assert sorted(os.listdir(elsewhere)) == ["notes.txt", "step_00000002"]
    elsewhere.rename(tmp_path / "unmounted")
    assert_one_message(cpu.run("--overwrite", out=out), 2, "checkpoints leads to no folder")


def test_the_plan_says_how_much_disk_a_run_asks_for(cpu, disk):
    planned = cpu.train("--plan", *TRAINING)
    assert re.search(r"(?m)^disk: .* up to 1 checkpoints", planned.stdout)
    needed = planned.summary["disk_bytes"]
    assert_one_message(cpu.run(*TRAINING, env=disk(FREE_DISK_BYTES=needed - 1)), 2, f"needs {needed:,}")
    out = cpu.train(*TRAINING, env=disk(FREE_DISK_BYTES=needed)).out
    assert 0 < needed - sum(map(len, contents(out).values())) < 1.1 * (1 << 20)
