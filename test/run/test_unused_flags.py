"""What runs instead of training names the flags that it has no use for, and does what it does without them."""

import re

from checkpoint_files import checkpoint
from helpers import ROWS, read_tensors
from trainer import execute

SAVING = {"save-every": 1, "save-minutes": 1, "keep-checkpoints": 1, "time-limit": 1e-9, "eval-every": 1}
SAMPLING = {"sample-every": 1, "sample-prompts": 1, "sample-tokens": 1}
TRAINING = {"epochs": 2, "schedule": "linear", "warmup": 1, "keep-source-files": "true"}
ADAMW = {"lr": 1, "beta1": 0.5, "beta2": 0.5, "eps": 1, "weight-decay": 1, "clip": 2}
MEMORY = {"recompute": "full", "shard-ranks": 1, "gpu-gib": 3, "offload": "weights", "host-gib": 1}
RUN = {"data": "none", "out": "none", "overwrite": "true", "keep-best": "true", "patience": 1}


def with_flags(command, unused):
    finished = execute([*command, *(f"--{name}={value}" for name, value in unused.items())]).succeeded()
    named = [
        name for line in re.findall("has no use for (.*)", finished.stderr) for name in re.findall(r"--([\w-]+)", line)
    ]
    assert sorted(named) == sorted(unused)
    return finished


def test_eval_only(cpu):
    command = [cpu.program, "--eval-only", "--model", cpu.model, "--data", cpu.shards(ROWS), "--tokens", 64]
    unused = SAVING | TRAINING | ADAMW | {"steps": 3, "batch": 2, "profile": "true"}
    assert with_flags(command, unused).summary == with_flags(command, {}).summary


def test_bench(cpu):
    command = [cpu.program, "--bench", "--model", cpu.model, "--tokens", 32, "--steps", 1]
    found, plain = (with_flags(command, unused).summary for unused in (RUN | SAVING | SAMPLING | TRAINING, {}))
    assert (found["flops_per_step"], found["peak_gib"]) == (plain["flops_per_step"], plain["peak_gib"])


def test_bench_with_resume_uses_the_runs_folder(cpu):
    run = cpu.train("--steps", 1, "--save-every", 1)
    with_flags([cpu.program, "--bench", "--steps", 1, "--resume", "--out", run.out], {"eval-every": 1})


def test_self_check(cpu):
    unused = RUN | SAVING | SAMPLING | TRAINING | ADAMW | {"model": "none", "steps": 3, "profile": "true"}
    with_flags([cpu.program, "--self-check", "--tokens", 32], unused)


def test_export_from(cpu, tmp_path):
    run = cpu.train("--steps", 1, "--save-every", 1)
    command = [cpu.program, "--export-from", checkpoint(run.out, 1), "--model", cpu.model, "--out", tmp_path]
    with_flags(command, SAVING | SAMPLING | MEMORY | {"profile": "true"})
    found, expected = read_tensors(tmp_path / "model"), read_tensors(run.out / "model")
    assert found.keys() == expected.keys() and all(found[name].equal(expected[name]) for name in found)
