"""Checks the CUDA build on this machine's GPU: the kernels, the model, determinism, resuming and NCCL.

With --checkpoint and --chats it also runs the main job on those weights and chats, and checks its gradients.
The parts run side by side, so the timings in their logs mean nothing: run kernel_check alone for those.
"""

import argparse
import contextlib
import importlib.util
import math
import os
import re
import shutil
import statistics
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import partial
from pathlib import Path

import trainer
from chatdata.shards import read_shards, write_shards
from make_tiny_model import DEMO_CHATS, PRESETS, ModelSpec, make_model
from trainer import CheckFailed, Run

# Stored in fp32, so that an export shows every bit of the master weights.
SMALL_QWEN = replace(PRESETS["qwen3_5"], dtype="F32", ffn=144)
# A_log and dt_bias have a number for each head. With 6 heads, two right roundings give errors that differ twofold.
FP8_QWEN = replace(PRESETS["qwen3_5"], hidden=512, ffn=1040, key_heads=8)
# For --int8: widths that are multiples of its rotation, and of no tile.
SMALL_INT8_QWEN = replace(SMALL_QWEN, hidden=192, ffn=320, vocabulary=576)
INT8_QWEN = replace(FP8_QWEN, ffn=1088, vocabulary=2112)
EMULATED_ERROR_RATIO = 1.25  # of the GPU's median gradient error to that of the CPU's emulation
EMULATED_WORST_RATIO = 2.5  # of any one tensor's, to its own in the emulation or to the median, whichever is larger
LIGHT8 = ("--recompute", "light8")
OFFLOAD_ALL = ("--offload", "weights,optimizer,inputs")
LONG_TOKENS = 131072
# In such a pack each mixer's first product has over 2^31 elements, and the MLP takes four bands.
BROAD_QWEN = replace(PRESETS["wide"], layers=3, attention_interval=2, hidden=256, heads=32, key_heads=18)
NARROW_QWEN = replace(PRESETS["qwen3_5"], layers=2, attention_interval=2, heads=1, kv_heads=1)
BALANCING = ("--balance-loss", 0.1)
TRAINING = ("--steps", 4, "--lr", 1e-3, "--schedule", "constant", "--warmup", 0)
# Another rank count rounds the bf16 gradients differently, and changes nothing else. On the CPU that moves the loss
# by up to 2e-3 and the gradient norm by 3e-3, while the loss falls by 3.
LOSS_LIMIT = 1e-2
GRADIENT_NORM_LIMIT = 1e-2  # relative
MIN_LOSS_FALL = 0.05
PAIRS_GRADIENT_LIMIT = 0.15  # relative, for each matrix
REAL_JOB = ("--max-tokens", 512, "--overflow", "cut", "--val-share", 0.15, "--tokens", 2048, "--lr", 5e-5, "--ranks", 1)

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


def sanitizer(tool: str) -> list[object]:
    beside_nvcc = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin/compute-sanitizer"
    return [shutil.which(beside_nvcc.name) or beside_nvcc, "--tool", tool, "--error-exitcode", 1, "--print-limit", 20]


def last_line(finished: trainer.Finished) -> str:
    return finished.stdout.strip().rpartition("\n")[2].strip("= ")


def check_kernels(part: Part, build: str, tool: str | None = None) -> str:
    program = part.options.build / build / "kernel_check"
    # The matmul cases run cuBLAS's kernels alone, and racecheck reports hazards inside some of those.
    cases = ["--quick", *(["--skip", "matmul"] if tool == "racecheck" else [])]
    return last_line(part.run(*sanitizer(tool), program, *cases) if tool else part.run(program))


def check_smaller_gpu(part: Part, shared_kib: int) -> str:
    """The kernels that choose their form by a block's shared memory, as the build for such a GPU has them."""
    program = part.options.build / "cuda-bf16-portable/kernel_check"
    return last_line(
        part.run(program, "--quick", "--shared-kib", shared_kib, "attention", "delta_rule", "cross_entropy")
    )


def check_training_memory(part: Part, *mode: object) -> str:
    flags = part.prepare_random(*mode, packs=2)
    return last_line(part.train("out", *flags, "--steps", 1, "--batch", 2, tool=sanitizer("memcheck")))


def check_against_transformers(part: Part, *mode: object, spec: ModelSpec) -> str:
    model = part.make_model(spec, steered=True)
    with TRANSFORMERS_LOCK:
        import check_model  # here, so that the other parts need not wait for torch

    return require_transformers_gradients(part, model, check_model.edge_rows(model, part.options.tokens), *mode)


def check_real_gradients(part: Part, *mode: object) -> str:
    model = part.options.checkpoint
    rows = trainer.chat_pack(model, part.options.chats, part.options.tokens, part.work)
    return require_transformers_gradients(part, model, rows, *mode)


def check_real_job(part: Part) -> str:
    """The user's one command. transformers then reads the export, and measures what it has learned."""
    model, script = part.options.checkpoint, trainer.ROOT / "scripts/finetune.sh"
    finished = part.run(script, model, part.options.chats, "--trainer", part.options.trainer, *REAL_JOB)
    run = Run(**vars(finished), out=part.work / "out")
    (shards,) = (part.work / "data").iterdir()
    held_out = read_shards(shards, "val")
    with TRANSFORMERS_LOCK:
        import reference

        before, after = (
            reference.mean_loss(reference.load_model(folder, device=reference.default_device()), held_out)
            for folder in (model, run.out / "model")
        )
    reported = run.series("val_loss")[-1]
    summary = f"{len(run.series('loss'))} steps; the loss on {len(held_out)} held-out chats goes from {before:.4f} to "
    summary += f"{after:.4f} in transformers, and the trainer reports {reported:.4f}"
    require(abs(reported - after) <= LOSS_LIMIT, f"the export is not the model that was trained: {summary}")
    require(after < before - LOSS_LIMIT, f"the loss hardly falls: {summary}")
    return summary


def require_transformers_gradients(part: Part, model: Path, rows: Sequence[trainer.Row], *mode: object) -> str:
    with TRANSFORMERS_LOCK:
        import check_model
        import reference

    step = check_model.trainer_step([part.options.trainer], model, rows, part.work, *mode, timeout=part.seconds_left())
    part.log(step.run)
    require(step.is_bf16, "the trainer is not a bf16 build")
    with TRANSFORMERS_LOCK:
        comparison = check_model.compare(step, model, rows, reference.default_device())
    part.log(comparison.table())
    failures = comparison.failures(pools_norms=model == part.options.checkpoint)
    require(not failures, "\n".join([*failures, comparison.summary()]))
    return comparison.summary()


def check_adapters(part: Part, *mode: object) -> str:
    model = part.make_model(PRESETS["qwen3_5"], steered=True)
    with TRANSFORMERS_LOCK:
        import check_model
        import lora_reference
        import reference
        import routing

        adapter = lora_reference.write_adapter(model, part.work / "adapter", 16)
    if part.has_experts:
        routing.keep_steering(adapter, model)
    rows = check_model.edge_rows(model, part.options.tokens)
    step = check_model.trainer_step([part.options.trainer], model, rows, part.work, "--lora-from", adapter, *mode)
    with TRANSFORMERS_LOCK:
        comparison = lora_reference.compare(step, model, adapter, rows, reference.default_device())
    part.log(comparison.table())
    require(not comparison.failures(), "\n".join([*comparison.failures(), comparison.summary()]))
    return comparison.summary()


def check_8_bit_error(part: Part, precision: str, spec: ModelSpec, with_adapters: bool = False) -> str:
    """Both errors are against the fp32 CPU build without the flag `precision`."""
    model = part.make_model(spec, steered=True)
    with TRANSFORMERS_LOCK:
        import check_model
        import lora_reference

        lora = ["--lora-from", lora_reference.write_adapter(model, part.work / "adapter", 16)] if with_adapters else []
    rows = check_model.edge_rows(model, part.options.tokens)
    cpu = ["env", "OMP_NUM_THREADS=4", part.options.build / "cpu-fp32/train_qwen"]
    exact = check_model.trainer_step(cpu, model, rows, part.work / "exact", *lora)

    def errors(launch: Sequence[object], name: str) -> dict[str, float]:
        step = check_model.trainer_step(launch, model, rows, part.work / name, precision, *lora)
        return check_model.Errors.between(step, exact).gradients

    return require_emulated_errors(errors([part.options.trainer], "gpu"), errors(cpu, "emulated"))


def require_emulated_errors(found: dict[str, float], emulated: dict[str, float]) -> str:
    """Each has an error for every gradient. One tensor's may be small by chance, so no limit is below the median's."""
    median, expected = statistics.median(found.values()), statistics.median(emulated.values())
    ratios = {name: error / max(emulated[name], expected) for name, error in found.items()}
    worst = max(ratios, key=lambda name: ratios[name])
    summary = f"median gradient error {median:.4f}, emulated {expected:.4f}: {median / expected:.3f}x; "
    summary += f"worst {ratios[worst]:.2f}x, in {worst}"
    require(expected / EMULATED_ERROR_RATIO <= median <= expected * EMULATED_ERROR_RATIO, summary)
    require(ratios[worst] <= EMULATED_WORST_RATIO, summary)
    return summary


def check_8_bit_ranks(part: Part, *mode: object, ranks: int = 2) -> str:
    """One step: 8 bits amplify any rounding of the weights, so later ones drift apart faster than in bf16."""
    flags = (*part.prepare_random(*mode, packs=4), "--steps", 1, "--batch", 3)
    alone, shared = part.train("alone", *flags), part.train("shared", *flags, "--shard-ranks", ranks, ranks=ranks)
    errors = {key: abs(shared.series(key)[0] / alone.series(key)[0] - 1) for key in ("loss", "grad_norm")}
    summary = (
        f"{ranks} ranks against 1: the loss within {errors['loss']:.1e}, the norm within {errors['grad_norm']:.1e}"
    )
    require(errors["loss"] <= 1e-7 and errors["grad_norm"] <= 2**-9, summary)
    return summary


def check_freezing(part: Part) -> str:
    """What trains gets the gradient that it gets when all does, and an evaluation alone gives a run's first."""
    from safetensors.numpy import load_file  # it comes with transformers, which most parts do without

    flags = part.prepare_random(packs=2)
    write_shards(part.work / "data", "val", trainer.random_rows([100, 200], SMALL_QWEN.vocabulary, seed=1))
    frozen = "*.embed_tokens.*,*.layers.0.input_layernorm.*,*.down_proj.*,*.up_proj.*,*.k_proj.*,*.in_proj_z.*,*.A_log"
    whole = part.train("whole", *flags, "--steps", 1, "--dump-grads", "whole.safetensors")
    part.train("some", *flags, "--steps", 1, "--dump-grads", "some.safetensors", "--freeze", frozen)
    part.train(
        "top", *flags, "--steps", 1, "--dump-grads", "top.safetensors", "--freeze", "*.embed_tokens.*,*.layers.0.*"
    )
    expected = load_file(part.work / "whole.safetensors")
    found = [item for name in ("some", "top") for item in load_file(part.work / f"{name}.safetensors").items()]
    different = [name for name, gradient in found if gradient.tobytes() != expected[name].tobytes()]
    require(not different, f"other gradients than without --freeze: {', '.join(different)}")
    alone = part.train("alone", *flags, "--eval-only")
    require(alone.metrics == whole.metrics[:1], f"--eval-only gave {alone.metrics}, and a run {whole.metrics[0]}")
    return f"{len(found)} gradients have the same bits"


def check_same_bits(part: Part, *mode: object) -> str:
    flags = (*part.prepare_random(*mode, packs=4), "--steps", 2, "--batch", 2, "--lr", 1e-3)
    first = part.train("first", *flags, "--recompute", "none", "--dump-grads", "first.safetensors")
    levels = ["none", "light", "mlp", "full", "auto"]
    levels += ["light8"] if "--int8" in mode or "--fp8" in mode else []  # where every level rounds gate and up
    for level in levels:
        require_same_bits(
            part.train(level, *flags, "--recompute", level, "--dump-grads", f"{level}.safetensors"), first
        )
        gradients = [(part.work / f"{name}.safetensors").read_bytes() for name in (level, "first")]
        require(gradients[0] == gradients[1], f"--recompute {level} gives other gradients than the first run")
    return f"a second run has the same gradients and weights under --recompute {', '.join(levels)}"


def check_offloading(part: Part, *mode: object, ranks: int | None = None) -> str:
    flags = (*part.prepare_random(*mode, packs=5), *TRAINING, "--batch", 4)
    offloaded = part.train("offloaded", *flags, *OFFLOAD_ALL, "--save-every", 2, ranks=ranks)
    require("pinned in" in offloaded.stdout, "nothing was offloaded")
    require_same_bits(offloaded, part.train("plain", *flags, ranks=ranks))
    if not ranks:
        require_same_bits(part.resume(offloaded, 2, *flags, "--offload", "none"), offloaded, first_step=3)
    return "the same bits with everything on the host"


def check_long_pack(part: Part) -> str:
    """The same examples in one pack and in many. Each row counts in a gradient: if a tenth of them were misplaced,
    that would be an error of 0.4."""
    with TRANSFORMERS_LOCK:
        import check_model

    model, launch = part.make_model(BROAD_QWEN), [part.options.trainer]
    rows = trainer.random_rows([LONG_TOKENS // 32] * 32, BROAD_QWEN.vocabulary)
    summaries = []
    for mode, limit in ((), 0.03), (("--int8",), 0.1):
        short, long = (
            check_model.trainer_step(
                launch,
                model,
                rows,
                part.work / f"{len(mode)}-{tokens}",
                *mode,
                "--tokens",
                tokens,
                "--recompute",
                "full",
                "--offload",
                "inputs",
            )
            for tokens in (LONG_TOKENS // 8, LONG_TOKENS)
        )
        errors = check_model.Errors.between(long, short)
        worst = max(errors.gradients, key=lambda name: errors.gradients[name])
        precision, error = "INT8" if mode else "bf16", errors.gradients[worst]
        summaries.append(f"{precision}: the loss within {errors.loss:.1e}, the worst gradient {error:.1e}: {worst}")
        require(errors.loss <= 1e-3 and error <= limit, summaries[-1])
    return "\n".join(summaries)


def check_long_example(part: Part) -> str:
    rows = trainer.random_rows([LONG_TOKENS], NARROW_QWEN.vocabulary)
    return require_transformers_gradients(part, part.make_model(NARROW_QWEN), rows, *OFFLOAD_ALL)


def check_resuming(part: Part, *mode: object, ranks: int | None = None) -> str:
    flags = (*part.prepare_random(*mode, packs=5), *TRAINING, "--batch", 2)
    whole = part.train("whole", *flags, "--save-every", 2, ranks=ranks)
    require_same_bits(part.resume(whole, 2, *flags, ranks=ranks), whole, first_step=3)
    return "the same bits as the undisturbed run"


def check_resuming_on_other_ranks(part: Part) -> str:
    flags = (*part.prepare_chats(), *TRAINING, "--batch", 4)
    whole = part.train("whole", *flags, "--save-every", 2, ranks=2)
    return require_following(part.resume(whole, 2, *flags, ranks=3), whole, first_step=3)


def check_ranks(part: Part, ranks: int, shard_ranks: int) -> str:
    flags = (*part.prepare_chats(), *TRAINING, "--batch", 8)
    shared = part.train("shared", *flags, "--shard-ranks", shard_ranks, ranks=ranks)
    return require_following(shared, part.train("alone", *flags))


def check_pairs(part: Part, *mode: object, ranks: int | None = None) -> str:
    """The resumed run has no stored reference, so it loads the starting model and evaluates that again."""
    from safetensors.numpy import load_file

    part.make_model(SMALL_INT8_QWEN)
    lengths = [(1, 1, 2), (20, 43, 45), (9, 120, 30), (30, 3, 70)] * 2
    write_shards(part.work / "data", "train", trainer.random_pairs(lengths, SMALL_QWEN.vocabulary))
    flags = ("--tokens", 384, *TRAINING, "--batch", 2)
    whole = part.train("whole", *flags, *mode, "--save-every", 2, "--dump-grads", "whole.dump", ranks=ranks)
    losses = whole.series("loss")
    require(abs(losses[0] - math.log(2)) < 1e-8, f"the first loss is {losses[0]}, and not ln 2")
    require(losses[-1] < losses[0] - MIN_LOSS_FALL, f"the loss hardly falls: {losses}")
    require_same_bits(part.resume(whole, 2, *flags, *mode, ranks=ranks), whole, first_step=3)
    part.train("plain", *flags, "--steps", 1, "--dump-grads", "plain.dump")
    found, plain = (load_file(part.work / f"{name}.dump") for name in ("whole", "plain"))
    matrices = [name for name in plain if name.endswith(("proj.weight", "lm_head.weight"))]
    worst = max(float(((found[name] - plain[name]) ** 2).sum() / (plain[name] ** 2).sum()) ** 0.5 for name in matrices)
    require(worst < PAIRS_GRADIENT_LIMIT, f"a gradient is {worst:.3f} from that of one rank in bf16")
    return (
        f"loss ln 2 to {losses[-1]:.3f}, gradients within {worst:.3f} of one rank's in bf16, resumed with the same bits"
    )


def check_fallback(part: Part, reason: str, shim: bool = False) -> str:
    """Ranks that share a GPU cannot use the copy engines. A run that tries them must find that out, and say why."""
    part.env = {"TRAIN_QWEN_COPY_ENGINES": "1", "NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": f"{part.work}/nccl.%p.log"}
    if shim:
        part.run("cc", "-shared", "-fPIC", trainer.ROOT / "dev/nccl_shim.c", "-o", "shim.so")
    tool = ["env", f"LD_PRELOAD={part.work}/shim.so"] if shim else []
    run = part.train("out", *part.prepare_random(packs=2), "--steps", 1, ranks=2, tool=tool)
    (path,) = re.findall(r"(?m)^collectives: (.*)", run.stdout)
    require(reason in path or "need a build with NCCL 2.28" in path, f"expected that {reason}: {path}")
    logs = "".join(file.read_text() for file in part.work.glob("nccl.*.log"))
    channels = max(int(count) for count in re.findall(r"(\d+) (?:coll|p2p) channels,", logs))
    (set_aside,) = re.findall(r"(\d+) SMs set aside", path)
    require(channels <= int(set_aside), f"NCCL has {channels} channels: {path}")
    return f"{channels} channels | {path}"


def check_self_check(part: Part) -> str:
    return last_line(part.run(part.options.trainer, "--self-check", ranks=2))


def with_experts(check: Callable[..., str], *mode: object, **settings: object) -> Callable[[Part], str]:
    """The same check on a mixture of experts."""

    def check_mixture(part: Part) -> str:
        part.has_experts = True
        return check(part, *mode, **settings)

    return check_mixture


# Those that take longest come first.
PARTS: dict[str, Callable[[Part], str]] = {
    "model-wide": partial(check_against_transformers, spec=PRESETS["wide"]),
    "model-wide-light8": lambda part: check_against_transformers(part, *LIGHT8, spec=PRESETS["wide"]),
    "nccl-8": partial(check_ranks, ranks=8, shard_ranks=8),
    "nccl-resume": check_resuming_on_other_ranks,
    "nccl-2x2": partial(check_ranks, ranks=4, shard_ranks=2),
    "nccl-self-check": check_self_check,
    "nccl-fallback": partial(check_fallback, reason="NCCL has no symmetric memory"),
    "nccl-measured": partial(check_fallback, reason="a test gather waited for a free SM", shim=True),
    "nccl-int8-resume": lambda part: check_resuming(part, "--int8", ranks=2),
    "nccl-pairs": partial(check_pairs, ranks=2),
    "nccl-int8": lambda part: check_8_bit_ranks(part, "--int8", ranks=3),
    "nccl-int8-lora": lambda part: check_8_bit_ranks(part, "--int8", "--lora-rank", 8),
    "nccl-offload": lambda part: check_offloading(part, "--lora-rank", 8, "--shard-ranks", 2, ranks=2),
    "nccl-fp8": lambda part: check_8_bit_ranks(part, "--fp8"),
    "nccl-fp8-lora": lambda part: check_8_bit_ranks(part, "--fp8", "--lora-rank", 8),
    "nccl-experts": with_experts(check_8_bit_ranks, "--int8", *BALANCING, ranks=3),
    "kernels-native": partial(check_kernels, build="cuda-bf16"),
    "kernels-portable": partial(check_kernels, build="cuda-bf16-portable"),
    "kernels-99-kib": partial(check_smaller_gpu, shared_kib=99),
    "kernels-163-kib": partial(check_smaller_gpu, shared_kib=163),
    "racecheck-native": partial(check_kernels, build="cuda-bf16", tool="racecheck"),
    "racecheck-portable": partial(check_kernels, build="cuda-bf16-portable", tool="racecheck"),
    "memcheck-native": partial(check_kernels, build="cuda-bf16", tool="memcheck"),
    "memcheck-portable": partial(check_kernels, build="cuda-bf16-portable", tool="memcheck"),
    "memcheck-training": check_training_memory,
    "memcheck-fp8-lora": lambda part: check_training_memory(part, "--fp8", "--lora-rank", 3),
    "memcheck-int8": lambda part: check_training_memory(part, "--int8"),
    "memcheck-int8-lora": lambda part: check_training_memory(part, "--int8", "--lora-rank", 8),
    "memcheck-light8": lambda part: check_training_memory(part, *LIGHT8),
    "memcheck-experts": with_experts(check_training_memory, *BALANCING),
    "memcheck-experts-int8-lora": with_experts(check_training_memory, "--int8", "--lora-rank", 3),
    "bits-experts": with_experts(check_same_bits, *BALANCING),
    "bits-experts-int8": with_experts(check_same_bits, "--int8"),
    "bits-repeat": check_same_bits,
    "bits-fp8": lambda part: check_same_bits(part, "--fp8"),
    "bits-int8": lambda part: check_same_bits(part, "--int8"),
    "bits-int8-lora": lambda part: check_same_bits(part, "--int8", "--lora-rank", 8),
    "bits-offload": check_offloading,
    "bits-offload-fp8": lambda part: check_offloading(part, "--fp8"),
    "bits-offload-int8-lora": lambda part: check_offloading(part, "--int8", "--lora-rank", 8),
    "bits-freeze": check_freezing,
    "bits-resume": check_resuming,
    "pairs-int8": lambda part: check_pairs(part, "--int8"),
    "model-qwen3_5": partial(check_against_transformers, spec=PRESETS["qwen3_5"]),
    "model-lora": check_adapters,
    "model-light8": lambda part: check_against_transformers(part, *LIGHT8, spec=PRESETS["qwen3_5"]),
    "model-light8-lora": lambda part: check_adapters(part, *LIGHT8),
    "model-fp8": partial(check_8_bit_error, precision="--fp8", spec=FP8_QWEN),
    "model-fp8-lora": partial(check_8_bit_error, precision="--fp8", spec=FP8_QWEN, with_adapters=True),
    "model-int8": partial(check_8_bit_error, precision="--int8", spec=INT8_QWEN),
    "model-int8-tied": partial(check_8_bit_error, precision="--int8", spec=replace(INT8_QWEN, tied=True)),
    "model-int8-lora": partial(check_8_bit_error, precision="--int8", spec=INT8_QWEN, with_adapters=True),
    "model-experts": with_experts(check_against_transformers, spec=replace(PRESETS["qwen3_5"], key_heads=8)),
    "model-experts-qwen3": with_experts(
        check_against_transformers, spec=replace(PRESETS["qwen3_moe"], norm_topk_prob=False)
    ),
    "model-experts-lora": with_experts(check_adapters),
    "model-experts-int8": with_experts(check_8_bit_error, "--int8", INT8_QWEN),
    "model-qwen3": partial(check_against_transformers, spec=PRESETS["qwen3"]),
    "model-qwen2": partial(check_against_transformers, spec=PRESETS["qwen2"]),
    "model-long-example": check_long_example,
    "model-long-pack": check_long_pack,
    "model-llama": partial(check_against_transformers, spec=replace(PRESETS["llama"], tied=True)),
}
CHECKPOINT_PARTS: dict[str, Callable[[Part], str]] = {
    "real-job": check_real_job,
    "real-gradients": check_real_gradients,
    "real-light8": lambda part: check_real_gradients(part, *LIGHT8),
}
ALL_PARTS = CHECKPOINT_PARTS | PARTS
RUN_LAST = ("model-long-example", "model-long-pack")  # one would slow all others, and one takes half an 80 GB card


def run_part(name: str, options: argparse.Namespace) -> tuple[bool, str]:
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix=f"{name}-") as work:
        part = Part(options, Path(work), options.logs / f"{name}.log")
        try:
            passed, text = True, ALL_PARTS[name](part)
        except CheckFailed as failure:
            passed, text = False, str(failure)
        except Exception:  # one part's crash must not cost the others their results
            passed, text = False, traceback.format_exc()
    part.log(text)
    lines = text.strip().splitlines()
    shown = [*[line for line in lines[:-6] if "FAIL" in line][:6], *lines[-6:]]
    heading = f"{'ok' if passed else 'FAIL':<4} {name:<18} {time.monotonic() - start:3.0f} s  "
    return passed, heading + "\n     ".join(line[:200] for line in shown)


def parse_options() -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).resolve()

    epilog = f"parts: {' '.join(ALL_PARTS)}"
    parser = argparse.ArgumentParser(prog="dev/gpu_check.sh", description=__doc__, epilog=epilog)
    add = parser.add_argument
    add("words", nargs="*", metavar="WORD", help="run only the part of this name, or else those that contain it")
    add("--build", type=path, default=trainer.ROOT / "build", help="holds cuda-bf16/, cuda-bf16-portable/, cpu-fp32/")
    add("--trainer", type=path, help="default: BUILD/cuda-bf16/train_qwen")
    add("--logs", type=path, help="gets one file a part (default: BUILD/gpu-check)")
    add("--checkpoint", type=path, metavar="DIR", help="pretrained weights for the real-* parts; needs --chats")
    add("--chats", type=path, help="what the real-* parts and the NCCL ranks train on (default: the demo's chats)")
    add("--tokens", type=int, default=1000, help="in the step that transformers checks (default: 1000)")
    add("--timeout", type=float, default=400, help="seconds for each part (default: 400)")
    add("--jobs", type=int, default=len(ALL_PARTS), help="parts at once (default: all)")
    options = parser.parse_intermixed_args()
    options.trainer = options.trainer or options.build / "cuda-bf16/train_qwen"
    options.logs = options.logs or options.build / "gpu-check"
    available = ALL_PARTS if options.checkpoint else PARTS
    chosen = set() if options.words else set(available)
    for word in options.words:
        if not (names := [word] if word in available else [name for name in available if word in name]):
            advice = "The real-* parts need --checkpoint." if "real" in word else "--help lists them."
            parser.error(f"no part's name contains {word}. {advice}")
        chosen.update(names)
    options.parts = [name for name in available if name in chosen]
    if options.checkpoint and not (options.checkpoint / "config.json").is_file():
        parser.error(f"--checkpoint: expected a model's folder, and {options.checkpoint} has no config.json.")
    if options.checkpoint and not options.chats:
        parser.error("--checkpoint needs --chats FILE (for make, CHATS=FILE), with a few hundred chats.")
    options.chats = options.chats or DEMO_CHATS
    if not options.chats.exists():
        parser.error(f"--chats: {options.chats} does not exist.")
    if options.jobs < 1 or options.tokens < 2:
        parser.error("expected --jobs of 1 or more and --tokens of 2 or more.")
    if any(name.startswith(("model", "real")) for name in chosen) and not importlib.util.find_spec("transformers"):
        parser.error("the model-* and real-* parts need torch and transformers. Run scripts/setup.sh --dev.")
    return options


def main() -> int:
    options = parse_options()
    options.logs.mkdir(parents=True, exist_ok=True)
    results = []
    for is_last in False, True:
        names = [name for name in options.parts if (name in RUN_LAST) == is_last]
        with ThreadPoolExecutor(options.jobs) as pool:
            for future in as_completed([pool.submit(run_part, name, options) for name in names]):
                passed, report = future.result()
                results.append(passed)
                print(report, flush=True)
    print(f"Logs are in {options.logs}\n{results.count(True)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
