"""Checks that a change leaves the arithmetic alone: five steps must give the same bits before and after it.

    scripts/python.sh dev/same_bits.py COMMIT [--cuda] [--only REGEX]
    scripts/python.sh dev/same_bits.py OLD_PROGRAM NEW_PROGRAM [--only REGEX]

The first form builds the commit in build/same-bits/, and the working tree in build/. It compares their CPU builds in
fp32 and bf16, or with --cuda their CUDA builds. The second form needs neither git nor a compiler.

Compared are each step's loss and gradient norm, the held-out loss, the export, and the last checkpoint, which holds the
master weights' low bits and AdamW's moments.
"""

import argparse
import math
import os
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors
import trainer
from chatdata.shards import write_shards
from make_tiny_model import PRESETS, ModelSpec, make_model
from trainer import ROOT, CheckFailed

STEPS = 5
TRAINING = ("--steps", STEPS, "--save-every", STEPS, "--tokens", 160, "--lr", 1e-3, "--weight-decay", 0.1)
LENGTHS = [1, 2, 3, 63, 64, 65, 129, 40, 97]  # on both sides of the convolution's width and of the kernels' tiles
METRICS = ("loss", "grad_norm", "val_loss")
MODES = {"plain": [], "fp8": ["--fp8"], "lora": ["--lora-rank", "8"], "lora-fp8": ["--lora-rank", "8", "--fp8"]}
LEVELS = ("none", "light", "mlp", "full")
NCCL_RUNS_AT_ONCE = 2  # a rank spins through its share of the GPU's time while it waits

QWEN = replace(PRESETS["qwen3_5"], layers=3, attention_interval=2, hidden=64, ffn=144, heads=2, kv_heads=1, key_heads=1)
MODELS = {
    "qwen3_5": QWEN,
    "tied": replace(QWEN, tied=True),
    "qwen3": replace(PRESETS["qwen3"], layers=2, hidden=64, ffn=144, heads=2, kv_heads=1),
    "llama": replace(PRESETS["llama"], hidden=128, ffn=144, heads=2, kv_heads=1, tied=True),
}


@dataclass(frozen=True)
class Case:
    model: str
    mode: str
    level: str
    ranks: int = 1
    batch: int = 1  # more than the ranks accumulates
    shard_ranks: int = 1

    def __str__(self) -> str:
        return f"{self.model} {self.mode} {self.level} ranks={self.ranks} batch={self.batch} split={self.shard_ranks}"

    def flags(self) -> list[object]:
        return [*MODES[self.mode], "--recompute", self.level, "--batch", self.batch, "--shard-ranks", self.shard_ranks]


def list_cases(on_gpu: bool) -> list[Case]:
    """Every mode meets every level, and every other model. Ranks that share a GPU are slow, so they get few cases."""
    grid = [(mode, level, (i + j) % 2) for i, mode in enumerate(MODES) for j, level in enumerate(LEVELS)]
    cases = [Case("qwen3_5", mode, level, batch=1 + accumulates) for mode, level, accumulates in grid]
    cases += [Case("tied", mode, level, batch=2) for mode, level in zip(MODES, LEVELS, strict=True)]
    cases += [Case("qwen3", "plain", "light"), Case("qwen3", "lora-fp8", "none")]
    cases += [Case("llama", "fp8", "full", batch=2), Case("llama", "lora", "mlp")]
    # With 4 packs, two of the 3 ranks have none in the second round.
    cases += [Case("tied", "plain", "mlp", 3, 4, 3), Case("qwen3_5", "fp8", "light", 3, 3, 3)]
    cases += [Case("qwen3_5", "lora-fp8", "full", 3, 3, 1)]
    if not on_gpu:
        cases += [Case("qwen3_5", mode, level, 3, 3 + accumulates, 3) for mode, level, accumulates in grid]
        cases += [Case("tied", "fp8", "none", 3, 4, 3), Case("qwen3_5", "plain", "none", 3, 4, 1)]
    return list(dict.fromkeys(cases))


def write_inputs(work: Path) -> None:
    for name, spec in MODELS.items():
        make_model(work / name, spec)
    write_shards(work / "data", "train", trainer.random_rows(LENGTHS * 8, ModelSpec.vocabulary))
    write_shards(work / "data", "val", trainer.random_rows(LENGTHS[:5], ModelSpec.vocabulary, seed=1))


def tensor_bytes(folder: Path) -> dict[str, bytes]:
    tensors = {}
    for file in folder.glob("*.safetensors"):
        for name, entry in safetensors.deserialize(file.read_bytes()):  # type: ignore[no-untyped-call]
            tensors[name] = bytes(entry["data"])
    return tensors


def results_of(run: trainer.Run) -> dict[str, object]:
    """A checkpoint's pieces, TENSOR/ARRAY/FIRST, are joined, so it does not matter where the ranks' shares end."""
    results: dict[str, object] = {
        key: [line[key] for line in run.metrics if key in line and line["step"] > 0]  # older commits have no step 0
        for key in METRICS
    }
    pieces = tensor_bytes(run.out / f"checkpoints/step_{STEPS:08}")
    arrays: dict[str, bytes] = {}
    for name in sorted(pieces, key=lambda name: int(name.rpartition("/")[2])):
        array = name.rpartition("/")[0]
        arrays[array] = arrays.get(array, b"") + pieces[name]
    exported = tensor_bytes(run.out / "model")
    losses = run.series("loss")
    if not arrays or not exported or len(losses) != STEPS or None in losses:
        raise CheckFailed(f"{run}expected {STEPS} finite losses, a checkpoint and an export")
    return results | dict(sorted(arrays.items())) | {f"exported {name}": data for name, data in exported.items()}


def train(program: Path, case: Case, inputs: Path, timeout: float) -> dict[str, object]:
    launch = trainer.under_mpirun([program, "--share-gpu"], case.ranks) if case.ranks > 1 else [program]
    with tempfile.TemporaryDirectory(dir=inputs) as folder:
        folders = (inputs / case.model, inputs / "data", Path(folder) / "out")
        one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        return results_of(trainer.train(launch, *folders, *TRAINING, *case.flags(), timeout=timeout, env=one_thread))


def agree(name: str, old: object, new: object) -> bool:
    """A loss is a report, and a mean of fp32 values: it may move by fp32's last place. All else keeps its bits."""
    if name.endswith("loss") and isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return all(math.isclose(was, now, rel_tol=2**-23) for was, now in zip(old, new, strict=True))
    return old == new


def describe_difference(old: dict[str, object], new: dict[str, object]) -> str:
    """Empty if there is none."""
    names = [name for name in old | new if not agree(name, old.get(name), new.get(name))]
    lines = [f"{name}: was {old[name]}, is {new[name]}" for name in names if name in METRICS]
    if tensors := [name for name in names if name not in METRICS]:
        lines.append(f"{len(tensors)} of {len(old | new) - len(METRICS)} tensors differ: {', '.join(tensors[:3])} ...")
    return "\n".join(lines)


def compare(label: str, programs: Sequence[Path], inputs: Path, options: argparse.Namespace) -> list[bool]:
    """Prints a line for each case that --only selects, and returns whether each had the same bits."""
    on_gpu = "cuBLAS" in trainer.execute([programs[1], "--version"]).succeeded().stdout
    cases = [case for case in list_cases(on_gpu) if options.only.search(f"{label} {case}")]
    passed = []
    for several_ranks in (False, True):
        jobs = min(options.jobs, NCCL_RUNS_AT_ONCE) if on_gpu and several_ranks else options.jobs
        with ThreadPoolExecutor(jobs) as pool:
            runs = {
                case: [pool.submit(train, program, case, inputs, options.timeout) for program in programs]
                for case in cases
                if (case.ranks > 1) == several_ranks
            }
            for case in list(runs):
                try:
                    problem = describe_difference(*(run.result() for run in runs.pop(case)))
                except CheckFailed as failure:
                    problem = str(failure)
                print(f"{'FAIL' if problem else 'ok':<4} {label} {case}", *problem.splitlines(), sep="\n     ")
                sys.stdout.flush()
                passed.append(not problem)
    return passed


def check_out(commit: str) -> Path:
    """That commit's sources, in a folder that keeps their build for the next time."""
    found = trainer.execute(["git", "rev-parse", "--verify", "--short=12", f"{commit}^{{commit}}"], cwd=ROOT)
    if found.status != 0:
        raise CheckFailed(f"expected a commit of this repository, or two programs; found {commit}")
    tree = ROOT / "build/same-bits" / found.stdout.strip()
    if not tree.exists():
        tree.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=tree.parent) as folder:
            archive = Path(folder) / "sources.tar"
            trainer.execute(["git", "archive", "--prefix=tree/", "-o", archive, tree.name], cwd=ROOT).succeeded()
            trainer.execute(["tar", "-xf", archive], cwd=archive.parent).succeeded()
            (archive.parent / "tree").rename(tree)
    return tree


def build(tree: Path, name: str) -> Path:
    backend, precision = name.split("-")
    trainer.execute(["make", f"BACKEND={backend}", f"PRECISION={precision}", "program"], 3600, cwd=tree).succeeded()
    return tree / "build" / name / "train_qwen"


def programs_to_compare(options: argparse.Namespace) -> dict[str, list[Path]]:
    if options.new:
        return {"given": [Path(options.old).resolve(), options.new.resolve()]}
    trees = [check_out(options.old), ROOT]
    names = ["cuda-bf16"] if options.cuda else ["cpu-fp32", "cpu-bf16"]
    wanted = [name for name in names if any(options.only.search(f"{name} {case}") for case in list_cases(options.cuda))]
    return {name: [build(tree, name) for tree in trees] for name in wanted}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("old", metavar="COMMIT | OLD_PROGRAM")
    add("new", metavar="NEW_PROGRAM", type=Path, nargs="?")
    add("--cuda", action="store_true", help="build the commit and the working tree for the GPU")
    add("--only", default="", metavar="REGEX", help="the cases whose lines match, such as 'bf16.* fp8 .*ranks=1'")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="runs at once (default: the cores)")
    add("--timeout", type=float, default=120, help="seconds for each run (default: 120)")
    options = parser.parse_args()
    try:
        options.only = re.compile(options.only)
    except re.error as error:
        parser.error(f"--only: expected a regular expression, found {options.only}: {error}.")
    if options.jobs < 1:
        parser.error(f"--jobs: expected 1 or more, found {options.jobs}.")
    for program in [Path(options.old), options.new] if options.new else []:
        if not (program.is_file() and os.access(program, os.X_OK)):
            parser.error(f"{program}: expected a build of train_qwen that may be executed.")
    return options


def main() -> int:
    options = parse_options()
    try:
        pairs = programs_to_compare(options)
        start = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="same-bits-") as folder:
            write_inputs(Path(folder))
            passed = [same for label, pair in pairs.items() for same in compare(label, pair, Path(folder), options)]
        if not passed:
            raise CheckFailed(f"--only: no case matches {options.only.pattern}. One is: {list_cases(False)[0]}")
    except CheckFailed as failure:
        print(f"error: {failure}", file=sys.stderr)
        return 2
    print(f"{passed.count(True)} passed, {passed.count(False)} failed in {time.monotonic() - start:.0f} s")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
