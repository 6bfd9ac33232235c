"""Times the fp32 CPU build and PyTorch on the same model, chats and cores. Run it on a quiet machine.

    scripts/python.sh dev/bench_cpu.py MODEL_DIR CHAT_FILE [--tokens N] [--steps N]

Every step of either side trains on the same conversations, with clipping and AdamW. PyTorch takes them one at a time,
so it pays for no padding, and like the trainer it computes logits only for the targets. The first step is not counted.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import reference
import torch
import trainer
from chatdata.shards import read_shards, write_shards
from check_model import first_pack
from trainer import CheckFailed, Row

LEARNING_RATE = 1e-5

Steps = list[tuple[float, float]]  # each step's tokens/s and loss


def trainer_steps(options: argparse.Namespace, rows: Sequence[Row], work: Path) -> Steps:
    write_shards(work / "data", "train", rows)
    flags = ["--tokens", options.tokens, "--steps", options.steps, "--lr", LEARNING_RATE, "--schedule", "constant"]
    threads = {"OMP_NUM_THREADS": str(options.threads)}
    launch = [options.trainer.resolve()]
    run = trainer.train(
        launch, options.model, work / "data", work / "out", *flags, "--warmup", 0, timeout=3600, env=threads
    )
    print(run.stdout.splitlines()[0])
    return list(zip(run.series("tokens_per_second"), run.series("loss"), strict=True))


def pytorch_steps(options: argparse.Namespace, rows: Sequence[Row]) -> Steps:
    torch.set_num_threads(options.threads)
    model = reference.load_model(options.model).train()
    optimizer = reference.adamw(model, lr=LEARNING_RATE, fused=True)
    steps = []
    for _ in range(options.steps):
        start, total = time.perf_counter(), 0.0
        optimizer.zero_grad()
        for loss in reference.row_losses(model, rows, softmax=torch.float32):
            torch.autograd.backward(loss)
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        steps.append((trainer.count_tokens(rows) / (time.perf_counter() - start), total))
    return steps


def report(name: str, steps: Steps) -> float:
    speeds = [speed for speed, _ in steps[1:]]
    losses = " ".join(f"{loss:.4f}" for _, loss in steps)
    print(
        f"{name:<10} {statistics.median(speeds):.1f} tokens/s ({min(speeds):.1f} to {max(speeds):.1f}); loss {losses}"
    )
    return statistics.median(speeds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, metavar="MODEL_DIR")
    parser.add_argument("chats", type=Path, metavar="CHAT_FILE")
    parser.add_argument("--trainer", type=Path, default=trainer.ROOT / "build/cpu-fp32/train_qwen", metavar="PROGRAM")
    parser.add_argument("--tokens", type=int, default=2048, metavar="N", help="in a step (default: 2048)")
    parser.add_argument("--steps", type=int, default=4, metavar="N", help="default: 4")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), metavar="N", help="default: all")
    options = parser.parse_args()
    if not options.trainer.is_file():
        parser.error(f"{options.trainer}: no such file. Run make BACKEND=cpu.")
    if options.steps < 2 or options.threads < 1:
        parser.error("expected --steps of 2 or more and --threads of 1 or more.")

    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        try:
            rows = first_pack(
                read_shards(trainer.tokenize(options.model, work / "chats", options.chats)), options.tokens
            )
            print(f"{len(rows)} chats, {trainer.count_tokens(rows)} tokens, {trainer.count_targets(rows)} targets")
            ours = report("train_qwen", trainer_steps(options, rows, work))
            theirs = report("PyTorch", pytorch_steps(options, rows))
        except CheckFailed as failure:
            print(failure, file=sys.stderr)
            return 1
    print(f"train_qwen runs at {ours / theirs:.2f} times the speed of PyTorch {torch.__version__}")
    return 0 if ours >= theirs else 1


if __name__ == "__main__":
    sys.exit(main())
