"""Trains with and without --fp8 from the same seeds, and compares the exported models' held-out losses.

    scripts/python.sh dev/fp8_evidence.py run MODEL_DIR DATA_DIR RESULT.json [--seeds N] [--jobs N] [-- TRAINER_FLAG...]
    scripts/python.sh dev/fp8_evidence.py draw PICTURE RESULT.json...

DATA_DIR holds train_*.bin and val_*.bin. Every held-out loss is taken on an export, run without FP8.
With --scalings PROGRAM, which `make fp8-scalings` builds, the finer scalings that --fp8 does not use are trained too.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import trainer

TIMEOUT_SECONDS = 4 * 3600
ARMS = {"unrounded": [], "fp8": ["--fp8"]}
FINER_SCALINGS = ["row", "block"]


def held_out_loss(options: argparse.Namespace, model: Path, out: Path) -> float:
    flags = ["--steps", 0, "--save-every", 0]
    run = trainer.train([options.trainer], model, options.data, out, *flags, timeout=TIMEOUT_SECONDS)
    loss: float = run.series("val_loss")[-1]
    shutil.rmtree(out)
    return loss


def one_run(options: argparse.Namespace, flags: list[str], work: Path, arm: str, seed: int) -> dict[str, Any]:
    out = work / f"{arm}-{seed}"
    all_flags = [*flags, *ARMS.get(arm, []), "--seed", seed, "--save-every", 0]
    launch = [options.trainer] if arm in ARMS else ["env", f"FP8_SCALING={arm}", options.scalings]
    run = trainer.train(launch, options.model, work / "train", out, *all_flags, timeout=TIMEOUT_SECONDS)
    result = {"arm": arm, "seed": seed, "first_line": run.stdout.splitlines()[0], "curve": run.series("loss")}
    result["held_out"] = held_out_loss(options, out / "model", work / f"{arm}-{seed}-evaluated")
    shutil.rmtree(out)
    print(f"{arm}, seed {seed}: held-out loss {result['held_out']:.5f}", flush=True)
    return result


def summarize(result: dict[str, Any]) -> None:
    print(f"before training: {result['before']:.5f}")
    losses: dict[str, list[float]] = {}
    for run in result["runs"]:
        losses.setdefault(run["arm"], []).append(run["held_out"])
    unrounded = statistics.mean(losses["unrounded"])
    for arm, found in losses.items():
        mean = statistics.mean(found)
        line = f"{arm}: mean {mean:.5f}, spread between seeds {max(found) - min(found):.5f}"
        if arm != "unrounded":
            offs = [loss / paired - 1 for loss, paired in zip(found, losses["unrounded"], strict=True)]
            kept = (result["before"] - mean) / (result["before"] - unrounded)
            line += f"; {mean / unrounded - 1:+.2%} off ({min(offs):+.2%} to {max(offs):+.2%} by seed)"
            line += f", keeps {kept:.1%} of the fall"
        print(line)


def run_all(options: argparse.Namespace, flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as pool:
        work = Path(folder)
        (work / "train").mkdir()  # without the validation set, which only the exports meet
        for shard in options.data.glob("train_*.bin"):
            (work / "train" / shard.name).symlink_to(shard.resolve())
        before = pool.submit(held_out_loss, options, options.model, work / "before")
        seeds = range(1, options.seeds + 1)
        arms = [*ARMS, *(FINER_SCALINGS if options.scalings else [])]
        runs = [pool.submit(one_run, options, flags, work, arm, seed) for seed in seeds for arm in arms]
        result = {"title": options.title, "flags": flags, "before": before.result(), "runs": [r.result() for r in runs]}
    options.result.write_text(json.dumps(result) + "\n")
    summarize(result)


def draw(picture: Path, results: list[dict[str, Any]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5 * len(results), 5.5), layout="constrained")
    columns = figure.subplots(2, len(results), sharex="col", squeeze=False, height_ratios=[2, 1]).T
    for (top, bottom), result in zip(columns, results, strict=True):
        curves = {arm: np.array([run["curve"] for run in result["runs"] if run["arm"] == arm]) for arm in ARMS}
        steps = np.arange(1, curves["fp8"].shape[1] + 1)
        for arm, style in zip(ARMS, ["-", "--"], strict=True):
            top.plot(steps, curves[arm].mean(0), style, linewidth=1, label=arm)
        top.set(title=result["title"], ylabel="training loss, mean of the seeds")
        top.legend()
        bottom.plot(steps, (curves["fp8"] - curves["unrounded"]).T, linewidth=0.6)
        bottom.axhline(0, color="black", linewidth=0.6)
        bottom.set(xlabel="step", ylabel="fp8 - unrounded, each seed")
    figure.savefig(picture, dpi=90)


def main() -> None:
    own = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    running = commands.add_parser("run")
    for name in ["model", "data", "result"]:
        running.add_argument(name, type=Path)
    running.add_argument("--trainer", type=Path, default=trainer.ROOT / "train_qwen")
    running.add_argument("--scalings", type=Path, metavar="PROGRAM")
    running.add_argument("--seeds", type=int, default=3)
    running.add_argument("--jobs", type=int, default=1, help="runs at a time")
    running.add_argument("--title", default="", help="of its curves in the picture")
    drawing = commands.add_parser("draw")
    drawing.add_argument("picture", type=Path)
    drawing.add_argument("results", type=Path, nargs="+")
    options = parser.parse_args(sys.argv[1:own])
    if options.command == "run":
        run_all(options, sys.argv[own + 1 :])
    else:
        draw(options.picture, [json.loads(path.read_text()) for path in options.results])


if __name__ == "__main__":
    main()
