"""Times a job's start, a checkpoint and the export on a model of 10 GB, beside the disk's own times.

    scripts/python.sh dev/bench_disk.py [--trainer PROGRAM] [--work DIR]

It needs a GPU of 80 GB, 64 GiB of host memory and 58 GB of disk. First a tiny model shows that a checkpoint from the
background and a merge on the device have the right bits. --layers 0 times that tiny model instead, on any machine.
"""

import argparse
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from chatdata.shards import write_shards
from kill_and_resume import contents
from make_tiny_model import PRESETS, ModelSpec, make_model
from trainer import ROOT, CheckFailed, random_rows, started, train

TINY = replace(PRESETS["qwen3_5_text"], hidden=256, ffn=512, vocabulary=1024)
TOKENS = 4096


@dataclass
class Timed:
    """Seconds count from the launch."""

    step_ends: list[float]
    exit: float
    peak_gib: float
    lines: list[str]  # all but the steps'

    def show(self) -> None:
        for line in self.lines:
            if re.match("wall time|saved|training will pause|warning", line):
                print(f"    {line}", end="", flush=True)


@dataclass
class Job:
    trainer: Path
    work: Path
    tokens: int

    def prepare(self, spec: ModelSpec) -> "Job":
        make_model(self.work / "model", spec)
        write_shards(self.work / "data", "train", random_rows([self.tokens // 4] * 32, spec.vocabulary))
        os.sync()
        return self

    def train(self, name: str, *flags: object) -> Path:
        folders = self.work / "model", self.work / "data", self.work / name
        return train([self.trainer], *folders, "--tokens", self.tokens, *flags).out

    def time(self, steps: int, *flags: object, to_the_end: bool = True) -> Timed:
        out = self.work / "out"
        command = [self.trainer, "--model", self.work / "model", "--data", self.work / "data", "--out", out]
        step_ends, lines, start = [], [], time.monotonic()
        with started([*command, "--tokens", self.tokens, "--steps", steps, *flags]) as process:
            assert process.stdout and process.stderr
            for line in process.stdout:
                if not line.startswith("step "):
                    lines.append(line)
                    continue
                step_ends.append(time.monotonic() - start)
                if len(step_ends) == steps and not to_the_end:
                    process.kill()
            _, status, usage = os.wait4(process.pid, 0)
            timed = Timed(step_ends, time.monotonic() - start, usage.ru_maxrss / 2**20, lines)
            if len(step_ends) < steps or (to_the_end and status != 0):
                raise CheckFailed("".join(lines) + process.stderr.read())
        shutil.rmtree(out)
        os.sync()
        return timed


def require_same(what: str, found: Path, expected: Path) -> None:
    if not contents(found, "*.safetensors") == contents(expected, "*.safetensors") != {}:
        raise CheckFailed(f"not so: {what}")
    print(f"ok: {what}", flush=True)


def check_bits(job: Job) -> None:
    """--export-from merges on the host."""
    flags = ("--steps", 3, "--lr", 1e-2, "--lora-rank", 5, "--save-every", 1, "--keep-checkpoints", 3)
    whole = job.train("whole", *flags)
    on_host = job.train("on-host", "--export-from", whole / "checkpoints/step_00000003")
    require_same("the device merges as the host does", whole / "model", on_host / "model")
    shutil.copytree(whole / "checkpoints/step_00000001", job.work / "resumed/checkpoints/step_00000001")
    resumed = job.train("resumed", "--resume")
    require_same("a run resumes from a background checkpoint to the same bits", resumed / "model", whole / "model")
    require_same("zero steps give the model back", job.train("none", "--steps", 0) / "model", job.work / "model")


def seconds_of(script: str, *arguments: Path) -> float:
    start = time.monotonic()
    subprocess.run(["sh", "-c", script, "sh", *arguments], check=True)
    return time.monotonic() - start


def measure(job: Job, steps_around: int) -> None:
    model, copy = job.work / "model", job.work / "copy"
    size = sum(file.stat().st_size for file in model.iterdir()) / 1e9
    reading = seconds_of('cat "$1"/*.safetensors >/dev/null', model)
    copying = seconds_of('cp -r --reflink=never "$1" "$2" && sync', model, copy)
    shutil.rmtree(copy)
    os.sync()
    print(f"a model of {size:.1f} GB: reading {reading:.1f} s (from the system's cache), cp and sync {copying:.1f} s")

    for name, flags in [("every weight", []), ("LoRA", ["--lora-rank", "16"])]:
        run = job.time(3, "--save-every", 0, *flags)
        first, ending = run.step_ends[0], run.exit - run.step_ends[-1]
        print(
            f"{name}: launch to the first step's end {first:.1f} s (reading + {first - reading:.1f}) | last step to "
            f"exit {ending:.1f} s ({ending / copying:.2f} x cp and sync) | host memory {run.peak_gib:.2f} GiB"
        )
        run.show()

    # The snapshot's memory is prepared during the first steps, so all but the very first count.
    run = job.time(2 * steps_around - 1, "--save-every", steps_around, to_the_end=False)
    seconds = [after - before for before, after in zip(run.step_ends, run.step_ends[1:], strict=False)]
    before, after = seconds[1 : steps_around - 1], seconds[steps_around - 1 :]
    usual = statistics.median(before[len(before) // 2 :])
    state = "whole" if any(line.startswith("saved") for line in run.lines) else "still being written"
    print(
        f"a checkpoint: training lost {sum(after) - usual * len(after):.2f} s in the {sum(after):.0f} s after it began "
        f"(then {state}), {after[0] - usual:.2f} s of that in the next step; and, once a run, "
        f"{sum(before) - usual * len(before):.2f} s while its memory was prepared | a step takes {usual:.3f} s"
    )
    run.show()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trainer", type=Path, default=ROOT / "train_qwen", metavar="PROGRAM")
    parser.add_argument("--work", type=Path, metavar="DIR", help="a folder on the disk to measure")
    parser.add_argument("--layers", type=int, default=13, metavar="N", help="of the 27B's width (default: 13)")
    parser.add_argument(
        "--steps-around", type=int, default=60, metavar="N", help="steps before the checkpoint, and after (default: 60)"
    )
    options = parser.parse_args()
    if options.steps_around < 4:
        parser.error("--steps-around: expected 4 or more.")
    large = replace(PRESETS["wide"], layers=options.layers, vocabulary=20480, files=4)
    with tempfile.TemporaryDirectory(prefix="bench-disk-", dir=options.work) as work:
        try:
            job = Job(options.trainer.resolve(), Path(work, "tiny"), 128).prepare(TINY)
            check_bits(job)
            if options.layers:
                job = Job(job.trainer, Path(work, "large"), TOKENS).prepare(large)
            measure(job, options.steps_around)
        except CheckFailed as failure:
            sys.exit(f"FAIL: {failure}")


if __name__ == "__main__":
    main()
