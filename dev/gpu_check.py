"""Checks the CUDA build on this machine's GPU: the kernels, the model, determinism, resuming and NCCL.

With --checkpoint and --chats it also runs the main job on those weights and chats, and checks its gradients.
The parts run side by side, so the timings in their logs mean nothing: run kernel_check alone for those.
"""

import argparse
import importlib.util
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import partial
from pathlib import Path

import trainer
from gpu_parts.bits import (
    check_freezing,
    check_keeping_weights,
    check_offloading,
    check_pairs,
    check_resuming,
    check_same_bits,
)
from gpu_parts.gradients import (
    check_8_bit_error,
    check_adapters,
    check_against_transformers,
    check_long_example,
    check_long_pack,
    check_real_gradients,
    check_real_job,
)
from gpu_parts.kernels import check_kernels, check_smaller_gpu, check_training_memory
from gpu_parts.part import Part
from gpu_parts.ranks import (
    check_8_bit_ranks,
    check_fallback,
    check_ranks,
    check_resuming_on_other_ranks,
    check_self_check,
)
from make_tiny_model import DEMO_CHATS, PRESETS
from trainer import CheckFailed

# A_log and dt_bias have a number for each head. With 6 heads, two right roundings give errors that differ twofold.
FP8_QWEN = replace(PRESETS["qwen3_5"], hidden=512, ffn=1040, key_heads=8)
INT8_QWEN = replace(FP8_QWEN, ffn=1088, vocabulary=2112)  # multiples of the rotation, and of no tile
THIN_QWEN = replace(PRESETS["qwen3_5"], layers=2, attention_interval=1, hidden=128, ffn=192, heads=1, kv_heads=1)
LIGHT8 = ("--recompute", "light8")
THROUGH_SLOTS = ("--recompute", "light")  # as in a large model; auto would keep a small one's gathered weights
BALANCING = ("--balance-loss", 0.1)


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
    "nccl-8": lambda part: check_ranks(part, *THROUGH_SLOTS, ranks=8, shard_ranks=8),
    "nccl-resume": check_resuming_on_other_ranks,
    "nccl-2x2": partial(check_ranks, ranks=4, shard_ranks=2),
    "nccl-self-check": check_self_check,
    "nccl-fallback": partial(check_fallback, reason="NCCL has no symmetric memory"),
    "nccl-measured": partial(check_fallback, reason="a test gather waited for a free SM", shim=True),
    "nccl-int8-resume": lambda part: check_resuming(part, "--int8", ranks=2),
    "nccl-pairs": partial(check_pairs, ranks=2),
    "nccl-int8": lambda part: check_8_bit_ranks(part, "--int8", *THROUGH_SLOTS, ranks=3),
    "nccl-kept-weights": lambda part: check_keeping_weights(part, "--int8", ranks=2),
    "nccl-int8-lora": lambda part: check_8_bit_ranks(part, "--int8", "--lora-rank", 8, *THROUGH_SLOTS),
    "nccl-offload": lambda part: check_offloading(part, "--lora-rank", 8, "--shard-ranks", 2, ranks=2),
    "nccl-fp8": lambda part: check_8_bit_ranks(part, "--fp8", *THROUGH_SLOTS),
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
    "model-long-pack": lambda part: check_long_pack(part, "--int8"),
    "model-bands-fp8": lambda part: check_long_pack(part, "--fp8", spec=THIN_QWEN, example_tokens=64),
    "model-bands-experts": with_experts(check_long_pack, "--int8", spec=THIN_QWEN, example_tokens=64),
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
