"""Kills a 3-rank run with SIGKILL at seeded random moments, resumes it each time, and compares it with one left alone.

    scripts/python.sh dev/kill_and_resume.py [--trainer PROGRAM] [--kills N] [--seed N]

A kill is aimed at a phase, comes a random time after that phase has begun, and strikes one rank or all of them with
mpirun. The phase that it really hit is read from what the run left on the disk. Linux only.
"""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from chatdata.shards import write_shards
from make_tiny_model import PRESETS, make_model
from trainer import ROOT, CheckFailed, Run, execute, random_rows, started, under_mpirun

RANKS = 3
SAVE_EVERY = 2
MODEL = replace(PRESETS["qwen3_5"], layers=2, attention_interval=2, hidden=16, ffn=16, heads=1, kv_heads=1, key_heads=1)
# The longest delay after the start of each phase, about as long as the phase lasts: in seconds, and in steps.
DELAYS = {"start-up": (0.5, 0), "step": (0, 1), "save": (0, 2), "export": (0.008, 0)}
SHARE_LET_ON = 0.25  # of the launches may first make a checkpoint, or the run would never get anywhere
AIMS = ["start-up", "step", "save", "step", "save", "export"]


def rank_processes(launcher: "subprocess.Popen[str]") -> dict[int, int]:
    """The process id of each rank that this mpirun has started so far."""
    found = {}
    for children in Path(f"/proc/{launcher.pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for process in children.read_text().split():
                for setting in Path(f"/proc/{process}/environ").read_bytes().split(b"\0"):
                    if setting.startswith(b"OMPI_COMM_WORLD_RANK="):
                        found[int(setting.split(b"=")[1])] = int(process)
    return found


def has_ended(process: int) -> bool:
    try:
        return "State:\tZ" in Path(f"/proc/{process}/status").read_text()
    except OSError:
        return True


def wait_until(condition: Callable[[], object], what: str, seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise CheckFailed(f"waited {seconds} s for {what}")
        time.sleep(0.002)


def contents(folder: Path, pattern: str = "**/*") -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob(pattern) if path.is_file()}


def saved_steps(out: Path) -> list[int]:
    return sorted(int(path.name[5:]) for path in out.glob("checkpoints/step_" + "[0-9]" * 8))


def records(run: Run) -> list[dict[str, object]]:
    """metrics.jsonl without what depends on the clock or on interruptions."""
    timed = ("tokens_per_second", "gpus")
    return [{key: line[key] for key in line if key not in timed} for line in run.metrics if "step" in line]


def change_time(path: Path) -> int:
    try:
        return path.stat().st_ctime_ns
    except FileNotFoundError:
        return 0


@dataclass
class Launch:
    """One start of the run, seen from the disk."""

    out: Path
    description_before: int

    def phase(self) -> str:
        if change_time(self.out / "run.json") == self.description_before:  # written after leftovers are removed
            return "start-up"
        if any(self.out.glob("model.*")):
            return "export"
        if any(self.out.glob("checkpoints/*.partial")):
            return "save"
        return "shut-down" if change_time(self.out / "model") > change_time(self.out / "run.json") else "step"


def kill(launcher: "subprocess.Popen[str]", victim: int) -> None:
    """A victim that is no running rank stands for all of them and mpirun."""
    ranks = rank_processes(launcher)
    if victim not in ranks:
        launcher.send_signal(signal.SIGSTOP)  # so that it starts no more
        ranks = rank_processes(launcher)
    for process in [ranks[victim]] if victim in ranks else ranks.values():
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, signal.SIGKILL)
    if victim not in ranks:
        launcher.kill()
    wait_until(lambda: all(map(has_ended, ranks.values())), "the ranks to end")


def forget_finish(out: Path) -> None:
    """As if the run had died just before its last record, so that it exports again, over the export that it has."""
    metrics = out / "metrics.jsonl"
    if metrics.exists():
        metrics.write_bytes(metrics.read_bytes().partition(b'{"finished"')[0])


def start_and_kill(
    command: list[object], out: Path, aim: str, generator: random.Random, step_seconds: float
) -> str | None:
    """The phase in which the run died, or None if it finished first."""
    launch = Launch(out, change_time(out / "run.json"))
    seconds, steps = DELAYS[aim]
    delay, victim = generator.uniform(0, seconds + steps * step_seconds), generator.randrange(2 * RANKS)
    newest = max(saved_steps(out), default=0)
    awaited = newest + 1 if aim in ("step", "save") and generator.random() < SHARE_LET_ON else 0
    # mpirun neither waits before it ends the other ranks, nor leaves their shared memory in /dev/shm.
    settings = {"OMPI_MCA_odls_base_sigkill_timeout": "0", "OMPI_MCA_btl_vader_backing_directory": str(out.parent)}
    with started(command, env=settings) as launcher:
        assert launcher.stdout
        os.set_blocking(launcher.stdout.fileno(), False)

        def has_reached_aim() -> bool:
            assert launcher.stdout
            with contextlib.suppress(BlockingIOError):
                os.read(launcher.stdout.fileno(), 1 << 16)  # or a full pipe would stall the run
            return launcher.poll() is not None or (
                max(saved_steps(out), default=0) >= awaited and launch.phase() == aim
            )

        wait_until(has_reached_aim, f"the {aim}", 600)
        time.sleep(delay)
        if launcher.poll() is None:
            kill(launcher, victim)
        elif launcher.returncode != 0:
            raise CheckFailed(f"the run failed by itself:\n{launcher.communicate()[1]}")
        with contextlib.suppress(subprocess.TimeoutExpired):  # mpirun can hang when a rank dies as it connects
            launcher.wait(5)
        return launch.phase() if launcher.returncode != 0 else None


def require_nothing_broken_looks_whole(out: Path, reference: Path) -> None:
    metrics = out / "metrics.jsonl"
    if metrics.exists() and b'"finished"' in metrics.read_bytes() and not (out / "model").exists():
        raise CheckFailed("metrics.jsonl says that the run has finished, and there is no model/")
    for step in saved_steps(out):
        name = f"checkpoints/step_{step:08}"
        if contents(out / name, "rank_*") != contents(reference / name, "rank_*"):
            raise CheckFailed(f"{name} differs from the undisturbed run's")
        if not (out / name / "checkpoint.json").exists():
            raise CheckFailed(f"{name} has no checkpoint.json")
    if (out / "model").exists() and contents(out / "model") != contents(reference / "model"):
        raise CheckFailed("model/ differs from the undisturbed run's")


def kill_and_resume(trainer: Path, work: Path, kills: int, seed: int) -> Counter[str]:
    """Returns the kills in each phase. Raises CheckFailed if a file or the result is not the undisturbed run's."""
    generator = random.Random(seed)
    model = make_model(work / "source", MODEL)
    rows = random_rows([generator.randint(2, 60) for _ in range(30)], MODEL.vocabulary, seed)
    write_shards(work / "data", "train", rows)
    write_shards(work / "data", "val", rows[:3])
    flags = ["--model", model, "--data", work / "data", "--tokens", 64, "--batch", 4, "--lr", 1e-3, "--resume"]
    flags += ["--steps", kills + 5, "--save-every", SAVE_EVERY, "--eval-every", 3 * SAVE_EVERY]
    command = under_mpirun([trainer, *flags], RANKS)

    def run_to_the_end(out: Path, *more_flags: object) -> Run:
        return Run(**vars(execute([*command, "--out", out, *more_flags], 600 + kills).succeeded()), out=out)

    reference = run_to_the_end(work / "undisturbed", "--keep-checkpoints", 1 << 20)
    if "in the background" not in reference.stdout:
        raise CheckFailed(f"the run did not save in the background:\n{reference.stdout[:2000]}")
    step_seconds = reference.metrics[-1]["steps_seconds"] / reference.metrics[-1]["steps"]
    out = work / "killed"
    aims = [AIMS[i % len(AIMS)] for i in range(kills)]
    generator.shuffle(aims)
    aims.sort(key=lambda aim: aim == "export")
    phases: Counter[str] = Counter()
    for aim in aims:
        before, phase = saved_steps(out), None
        for _ in range(20):
            forget_finish(out)
            phase = start_and_kill([*command, "--out", out], out, aim, generator, step_seconds)
            require_nothing_broken_looks_whole(out, reference.out)
            if phase:
                break
            aim = "export"  # the run has reached its end, and has no more saves to make
        if not phase:
            raise CheckFailed("the run finished before the kill, 20 times in a row")
        if max(saved_steps(out), default=0) < max(before, default=0):
            raise CheckFailed(f"a kill during the {phase} lost the checkpoint of step {max(before)}")
        phases[phase] += 1
        if phases.total() % 100 == 0:
            print(f"{phases.total()} kills so far, at step {max(saved_steps(out), default=0)}", flush=True)

    resumed = run_to_the_end(out)
    require_nothing_broken_looks_whole(out, reference.out)
    if not (out / "model").exists() or records(resumed) != records(reference):
        raise CheckFailed("model/ is missing, or metrics.jsonl differs from the undisturbed run's")
    leftovers = [path.name for kind in ("partial", "replaced", "damaged") for path in out.glob(f"**/*.{kind}")]
    if leftovers:
        raise CheckFailed(f"the finished run left {', '.join(leftovers)}")
    return phases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trainer", type=Path, default=ROOT / "train_qwen", metavar="PROGRAM", help="a CPU build")
    parser.add_argument("--kills", type=int, default=100, metavar="N")
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory(prefix="kill-and-resume-") as work:
        try:
            phases = kill_and_resume(options.trainer.resolve(), Path(work), options.kills, options.seed)
        except CheckFailed as failure:
            sys.exit(f"FAIL: {failure}")
    counts = ", ".join(f"{count} in {phase}" for phase, count in phases.most_common())
    print(f"ok: {options.kills} kills ({counts}). The export, checkpoints and metrics are the undisturbed run's.")


if __name__ == "__main__":
    main()
