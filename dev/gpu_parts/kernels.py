"""The kernels against their CPU twins, and under compute-sanitizer."""

import os
import shutil
from pathlib import Path

from gpu_parts.part import Part, last_line


def sanitizer(tool: str) -> list[object]:
    beside_nvcc = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin/compute-sanitizer"
    return [shutil.which(beside_nvcc.name) or beside_nvcc, "--tool", tool, "--error-exitcode", 1, "--print-limit", 20]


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
