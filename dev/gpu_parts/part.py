"""What every part of dev/gpu_check.py works with: a folder, small models, and ways to compare two runs."""

import argparse
import contextlib
import shutil
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import trainer
from chatdata.shards import read_shards, write_shards
from make_tiny_model import PRESETS, ModelSpec, make_model
from trainer import CheckFailed, Run

# Stored in fp32, so that an export shows every bit of the master weights.
SMALL_QWEN = replace(PRESETS["qwen3_5"], dtype="F32", ffn=144)
# For --int8: widths that are multiples of its rotation, and of no tile.
SMALL_INT8_QWEN = replace(SMALL_QWEN, hidden=192, ffn=320, vocabulary=576)
OFFLOAD_ALL = ("--offload", "weights,optimizer,inputs")
TRAINING = ("--steps", 4, "--lr", 1e-3, "--schedule", "constant", "--warmup", 0)
# Another rank count rounds the bf16 gradients differently, and changes nothing else. On the CPU that moves the loss
# by up to 2e-3 and the gradient norm by 3e-3, while the loss falls by 3.
LOSS_LIMIT = 1e-2
GRADIENT_NORM_LIMIT = 1e-2  # relative
MIN_LOSS_FALL = 0.05

TRANSFORMERS_LOCK = threading.Lock()  # it loads modules and models through global state
MPI_LAUNCHES = threading.Semaphore(2)  # a NCCL rank spins through its share of the GPU's time while it waits


class Part:
    """One check's folder, log and deadline."""

    def __init__(self, options: argparse.Namespace, work: Path, log: Path) -> None:
        self.options, self.work, self.log_path = options, work, log
        self.deadline = time.monotonic() + options.timeout
        self.has_experts = False
        self.env: dict[str, str] = {}
        log.write_text("")

    def log(self, text: object) -> None:
        with self.log_path.open("a") as file:
            print(text, file=file)

    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 1)

    def run(self, *command: object, ranks: int | None = None) -> trainer.Finished:
        with MPI_LAUNCHES if ranks else contextlib.nullcontext():
            command = (*trainer.under_mpirun(command, ranks), *(["--share-gpu"] if ranks else []))
            env = {"TRAIN_QWEN_LINK_SECONDS": str(self.options.timeout), **self.env}  # the parts slow one another
            finished = trainer.execute(command, self.seconds_left(), cwd=self.work, env=env).succeeded()
        self.log(finished)
        return finished

    def train(self, name: str, *flags: object, ranks: int | None = None, tool: Sequence[object] = ()) -> Run:
        """Trains on the part's model/ and data/ folders, into the folder `name`."""
        folders = ("--model", "model", "--data", "data", "--out", name)
        finished = self.run(*tool, self.options.trainer, *folders, *flags, ranks=ranks)
        return Run(**vars(finished), out=self.work / name)

    def make_model(self, spec: ModelSpec, steered: bool = False) -> Path:
        """A mixture must be `steered` if another precision is to choose the same experts."""
        if not self.has_experts:
            return make_model(self.work / "model", spec)
        model = make_model(
            self.work / "model", replace(spec, experts=10, chosen_experts=3, expert_ffn=320, shared_ffn=64)
        )
        if steered:
            with TRANSFORMERS_LOCK:
                import routing

            routing.steer(model)
        return model

    def prepare_random(self, *mode: object, packs: int) -> tuple[object, ...]:
        """Makes a small model that suits the flags `mode`, and random examples. Returns all flags that go with them."""
        self.make_model(SMALL_INT8_QWEN if "--int8" in mode else SMALL_QWEN)
        rows = trainer.random_rows([1, 2, 3, 63, 64, 65, 129, 40] * packs, SMALL_QWEN.vocabulary)
        write_shards(self.work / "data", "train", rows)
        return ("--tokens", 384, *mode)

    def prepare_chats(self) -> tuple[object, ...]:
        """The same with the chat file. Packs are as short as its longest conversation allows."""
        model = make_model(self.work / "model", SMALL_QWEN)
        limits = ("--max-tokens", 2048, "--overflow", "cut", "--workers", 1)
        rows = read_shards(trainer.tokenize(model, self.work / "data", *limits, self.options.chats))
        return ("--tokens", max(trainer.pack_capacity([row]) for row in rows))

    def resume(self, whole: Run, step: int, *flags: object, ranks: int | None = None) -> Run:
        """Carries on from a copy of the checkpoint that `whole` saved after `step`."""
        checkpoint = Path("checkpoints") / f"step_{step:08}"
        shutil.copytree(whole.out / checkpoint, self.work / "resumed" / checkpoint)
        resumed = self.train("resumed", *flags, "--resume", ranks=ranks)
        require(resumed.series("resumed_from") == [step], f"did not resume from step {step}")
        return resumed


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise CheckFailed(complaint)


def require_same_bits(run: Run, expected: Run, first_step: int = 1) -> None:
    for key in ("loss", "grad_norm"):
        found, wanted = run.series(key), expected.series(key)[first_step - 1 :]
        require(found == wanted, f"{run.out.name}: {key} is {found}, and {wanted} in {expected.out.name}")
    weights = [(each.out / "model/model.safetensors").read_bytes() for each in (run, expected)]
    require(weights[0] == weights[1], f"{run.out.name} and {expected.out.name} exported different weights")


def require_following(run: Run, expected: Run, first_step: int = 1) -> str:
    def pairs(key: str) -> list[tuple[float, float]]:
        return list(zip(run.series(key), expected.series(key)[first_step - 1 :], strict=True))

    losses = expected.series("loss")
    loss_errors = [abs(found - wanted) for found, wanted in pairs("loss")]
    norm_errors = [abs(found / wanted - 1) for found, wanted in pairs("grad_norm")]
    summary = f"loss {losses[0]:.3f} to {losses[-1]:.3f}, followed within {max(loss_errors):.1e}"
    summary += f", the gradient norm within {max(norm_errors):.1e}"
    require(all(found == wanted for found, wanted in pairs("tokens")), "the steps hold different tokens")
    require(losses[-1] < losses[0] - MIN_LOSS_FALL, f"the loss hardly falls: {summary}")
    require(all(error <= LOSS_LIMIT for error in loss_errors), f"the losses differ: {summary}")
    require(all(error <= GRADIENT_NORM_LIMIT for error in norm_errors), f"the gradient norms differ: {summary}")
    return summary


def last_line(finished: trainer.Finished) -> str:
    return finished.stdout.strip().rpartition("\n")[2].strip("= ")
