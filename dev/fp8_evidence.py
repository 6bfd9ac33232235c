"""Measures what an 8-bit precision costs against the same build without it: in gradients, and in held-out loss.

    scripts/python.sh dev/fp8_evidence.py gradients MODEL_DIR CHATS [--precisions NAME...] [-- TRAINER_FLAG...]
    scripts/python.sh dev/fp8_evidence.py run MODEL_DIR DATA RESULT.json [--precisions NAME...] [-- TRAINER_FLAG...]
    scripts/python.sh dev/fp8_evidence.py draw PICTURE RESULT.json...

A precision's NAME is the trainer's flags without their dashes, joined by +, such as fp8 or fp8+recompute=full.
"unrounded" is the build as it is, and always runs.

gradients   each matrix's relative L2 error against transformers in fp32, on one pack of chats.
run         trains in each precision from the same seeds. Every held-out loss is taken on an export, run unrounded.
            DATA is a folder of train_*.bin and val_*.bin, or a chat file. A file's chats are cut to 512 tokens, and
            its last sixth is held out; the rest get one pass, in packs of 2,048 at a rate of 1e-4.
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
from chatdata.cli import at_least
from chatdata.shards import read_shards, write_shards
from trainer import CheckFailed

TIMEOUT_SECONDS = 4 * 3600
UNROUNDED = "unrounded"
CHAT_LIMITS = ("--max-tokens", "512", "--overflow", "cut")
CHAT_PACK = ["--tokens", "2048"]
CHAT_TRAINING = [*CHAT_PACK, "--lr", "1e-4"]
HELD_OUT_PART = 6


def flags_of(arm: str) -> list[str]:
    return [] if arm == UNROUNDED else [f"--{flag}" for flag in arm.split("+")]


def list_arms(options: argparse.Namespace) -> list[str]:
    """A flag that the trainer lacks shows here, before anything has run."""
    for arm in options.precisions:
        if (tried := trainer.execute([options.trainer, *flags_of(arm), "--version"])).status != 0:
            raise CheckFailed(f"--precisions: {options.trainer} refuses {arm}.\n{tried.stderr}")
    return list(dict.fromkeys([UNROUNDED, *options.precisions]))


def measure_gradients(options: argparse.Namespace, flags: list[str], work: Path) -> None:
    arms = list_arms(options)
    rows = trainer.chat_pack(options.model, options.chats, options.tokens, work)

    import check_model  # here, so that training need not wait for torch
    import reference
    import torch

    def transformers_step(dtype: torch.dtype) -> check_model.Step:
        return check_model.transformers_step(options.model, rows, dtype, reference.default_device())

    def report(label: str, step: check_model.Step) -> None:
        errors = check_model.Errors.between(step, exact).gradients
        matrices = {name: error for name, error in errors.items() if exact.gradients[name].dim() == 2}
        worst = max(matrices, key=lambda name: matrices[name])
        figures = f"{step.loss:8.5f} {statistics.median(matrices.values()):8.4f} {matrices[worst]:8.4f}"
        print(f"{label:<22} {figures}  {worst}", flush=True)

    exact = transformers_step(torch.float32)
    print(f"{len(rows)} chats, {trainer.count_tokens(rows)} tokens, {trainer.count_targets(rows)} targets")
    print(f"{'':<22} {'loss':>8} {'median':>8} {'worst':>8}\n{'transformers in fp32':<22} {exact.loss:8.5f}")
    first_lines = []
    for arm in arms:
        step = check_model.trainer_step([options.trainer], options.model, rows, work / "step", *flags, *flags_of(arm))
        shutil.rmtree(work / "step")
        report(arm, step)
        first_lines.append(step.run.stdout.splitlines()[0])
    if step.is_bf16:
        report("transformers in bf16", transformers_step(torch.bfloat16))
    print(*first_lines, sep="\n")


def split_chats(model: Path, chats: Path, work: Path) -> Path:
    rows = read_shards(trainer.tokenize(model, work / "chats", *CHAT_LIMITS, chats))
    if (held_out := len(rows) // HELD_OUT_PART) == 0:
        raise CheckFailed(f"{chats}: expected {HELD_OUT_PART} chats or more, found {len(rows)}.")
    write_shards(work / "data", "train", rows[:-held_out])
    write_shards(work / "data", "val", rows[-held_out:])
    return work / "data"


def held_out_loss(options: argparse.Namespace, model: Path, out: Path) -> float:
    flags = ["--steps", 0, "--save-every", 0, *options.evaluation_flags]
    run = trainer.train([options.trainer], model, options.data, out, *flags, timeout=TIMEOUT_SECONDS)
    loss: float = run.series("val_loss")[-1]
    shutil.rmtree(out)
    return loss


def one_run(options: argparse.Namespace, flags: list[str], work: Path, arm: str, seed: int) -> dict[str, Any]:
    out = work / f"{arm}-{seed}"
    all_flags = [*flags, *flags_of(arm), "--seed", seed, "--save-every", 0]
    run = trainer.train([options.trainer], options.model, work / "train", out, *all_flags, timeout=TIMEOUT_SECONDS)
    result = {"arm": arm, "seed": seed, "first_line": run.stdout.splitlines()[0], "curve": run.series("loss")}
    result["held_out"] = held_out_loss(options, out / "model", work / f"{arm}-{seed}-evaluated")
    shutil.rmtree(out)
    print(f"{arm}, seed {seed}: held-out loss {result['held_out']:.5f}", flush=True)
    return result


def by_arm(result: dict[str, Any], key: str) -> dict[str, Any]:
    """For each arm, an array with a row for each seed."""
    arms = dict.fromkeys(run["arm"] for run in result["runs"])
    return {arm: np.array([run[key] for run in result["runs"] if run["arm"] == arm]) for arm in arms}


def summarize(result: dict[str, Any]) -> None:
    """A seed fixes the data's order, so each run is set against the unrounded one of its own seed."""
    before, losses = result["before"], by_arm(result, "held_out")
    unrounded = losses[UNROUNDED]
    print(f"before training: {before:.5f}")
    for arm, found in losses.items():
        line = f"{arm}: mean {found.mean():.5f}, spread between seeds {np.ptp(found):.5f}"
        if arm != UNROUNDED:
            offs = found / unrounded - 1
            line += f"; {found.mean() / unrounded.mean() - 1:+.2%} off ({min(offs):+.2%} to {max(offs):+.2%} by seed)"
        if arm != UNROUNDED and max(unrounded) >= before:
            line += ", and the unrounded loss does not fall on every seed"
        elif arm != UNROUNDED:
            kept = (before - found) / (before - unrounded)
            error = f", standard error {kept.std(ddof=1) / len(kept) ** 0.5:.1%}" if len(kept) > 1 else ""
            line += f", keeps {(before - found.mean()) / (before - unrounded.mean()):.1%} of the fall"
            line += f" ({min(kept):.1%} to {max(kept):.1%} by seed{error})"
        print(line)


def run_all(options: argparse.Namespace, flags: list[str], work: Path) -> None:
    arms, options.evaluation_flags = list_arms(options), []
    if options.data.is_file():
        options.data = split_chats(options.model, options.data, work)
        flags, options.evaluation_flags = [*CHAT_TRAINING, *flags], CHAT_PACK
    if not any(options.data.glob("val_*.bin")):
        raise CheckFailed(f"{options.data}: expected a chat file, or a folder with train_*.bin and val_*.bin.")
    options.result.parent.mkdir(parents=True, exist_ok=True)
    (work / "train").mkdir()  # without the validation set, which only the exports meet
    for shard in options.data.glob("train_*.bin"):
        (work / "train" / shard.name).symlink_to(shard.resolve())
    pool = ThreadPoolExecutor(options.jobs)
    try:
        before = pool.submit(held_out_loss, options, options.model, work / "before")
        seeds = range(1, options.seeds + 1)
        runs = [pool.submit(one_run, options, flags, work, arm, seed) for seed in seeds for arm in arms]
        result = {"title": options.title, "flags": flags, "before": before.result(), "runs": [r.result() for r in runs]}
    finally:
        pool.shutdown(cancel_futures=True)
    options.result.write_text(json.dumps(result) + "\n")
    summarize(result)


def draw(picture: Path, results: list[dict[str, Any]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5 * len(results), 5.5), layout="constrained")
    columns = figure.subplots(2, len(results), sharex="col", squeeze=False, height_ratios=[2, 1]).T
    for (top, bottom), result in zip(columns, results, strict=True):
        curves = by_arm(result, "curve")
        steps = np.arange(1, curves[UNROUNDED].shape[1] + 1)
        for arm, found in curves.items():
            (line,) = top.plot(steps, found.mean(0), "-" if arm == UNROUNDED else "--", linewidth=1, label=arm)
            if arm != UNROUNDED:
                bottom.plot(steps, (found - curves[UNROUNDED]).T, linewidth=0.6, color=line.get_color())
        top.set(title=result["title"], ylabel="training loss, mean of the seeds")
        top.legend()
        bottom.axhline(0, color="black", linewidth=0.6)
        bottom.set(xlabel="step", ylabel="less the unrounded loss, each seed")
    figure.savefig(picture, dpi=90)


def parse_options(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    measuring, running, drawing = map(commands.add_parser, ["gradients", "run", "draw"])
    for command, names in ((measuring, ["model", "chats"]), (running, ["model", "data", "result"])):
        for name in names:
            command.add_argument(name, type=Path)
        command.add_argument("--trainer", type=Path, default=trainer.ROOT / "train_qwen")
        command.add_argument("--precisions", nargs="+", default=["fp8"], metavar="NAME", help="default: fp8")
    measuring.add_argument("--tokens", type=at_least(2), default=1024, help="default: 1024")
    running.add_argument("--seeds", type=at_least(1), default=3)
    running.add_argument("--jobs", type=at_least(1), default=1, help="runs at a time")
    running.add_argument("--title", default="", help="of its curves in the picture")
    drawing.add_argument("picture", type=Path)
    drawing.add_argument("results", type=Path, nargs="+")
    return parser.parse_args(arguments)


def main() -> int:
    own = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options, flags = parse_options(sys.argv[1:own]), sys.argv[own + 1 :]
    try:
        if options.command == "draw":
            draw(options.picture, [json.loads(path.read_text()) for path in options.results])
        else:
            with tempfile.TemporaryDirectory() as folder:
                (run_all if options.command == "run" else measure_gradients)(options, flags, Path(folder))
    except (CheckFailed, OSError) as failure:
        print(f"error: {failure}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
