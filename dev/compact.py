"""Rounds a small pretrained model until it fits a given size, and expands it again into an ordinary bf16 checkpoint.

    scripts/python.sh dev/compact.py pack MODEL_DIR CHATS FILE.zip MEGABYTES
    scripts/python.sh dev/compact.py expand FILE.zip DIR

The result is a slightly worse model with the original's outliers: for checks on a machine that only small files reach.
Each matrix is rounded to even steps, which a Huffman code then shortens. The rounding goes column by column, and the
columns still to come make up for each error as far as the inputs on CHATS allow (GPTQ; Frantar and others, 2022).
"""

import argparse
import sys
import tempfile
import zipfile
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import trainer
from chatdata.shards import read_shards
from trainer import CheckFailed, Row

Tensors = dict[str, torch.Tensor]

CHAT_TOKENS = 256
CHATS_FOR_INPUTS, CHATS_FOR_LOSS = 24, 8
DAMPING = 0.5  # of the inputs' median square. A few thousand tokens leave some directions unseen.
BAND = 64  # columns whose errors reach the later ones in one product
STEP_RANGE = (0.02, 2.0)  # in deviations of a row
SIZE_TOLERANCE = 0.01
STEPS_FOLDER = "steps/"


@dataclass
class Plan:
    spread: torch.Tensor  # (columns, columns), see error_spread()
    coarseness: torch.Tensor  # (rows) each one's step, as a multiple of the usual


def moments_of(model: Any, rows: list[Row]) -> tuple[Tensors, Tensors]:
    """For each matrix, the sum of x^T x over its inputs x, and of the squares of each output's gradient."""
    inputs: Tensors = {}
    outputs: Tensors = {}
    names = {weight: name for name, weight in model.named_parameters()}  # a tied head has the embedding's

    def add_gradient(name: str, gradient: torch.Tensor) -> None:
        outputs[name] = gradient[0].square().sum(0) + outputs.get(name, 0)

    def add_input(name: str, _module: Any, arguments: tuple[torch.Tensor], output: torch.Tensor) -> None:
        x = arguments[0][0].detach()
        inputs[name] = x.T @ x + inputs.get(name, 0)
        output.register_hook(partial(add_gradient, name))  # type: ignore[no-untyped-call]

    linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    hooks = [module.register_forward_hook(partial(add_input, names[module.weight])) for module in linears]
    model.requires_grad_(False).enable_input_require_grads()
    for row in rows:
        ids = torch.tensor([row["input_ids"]])
        with torch.enable_grad():
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    for hook in hooks:
        hook.remove()
    return inputs, outputs


def error_spread(moments: torch.Tensor) -> torch.Tensor:
    """The upper triangular U whose U^T U is the moments' inverse. Row i says how to make up for column i's error."""
    damped = moments.double() / moments.diag().median().clamp_min(1e-30) + DAMPING * torch.eye(len(moments))
    upper: torch.Tensor = torch.linalg.cholesky(torch.linalg.inv(damped), upper=True)
    return upper.float()


def plan_rounding(weights: Tensors, inputs: Tensors, outputs: Tensors) -> dict[str, Plan]:
    """An error costs loss by its square, its input's and its output's gradient's. Costly rows get finer steps."""
    spreads, log_costs = {name: error_spread(inputs[name]) for name in weights}, {}
    for name, weight in weights.items():
        input_square = inputs[name].diag().median() / spreads[name].diag().median() ** 2
        gradient_squares = outputs[name] + outputs[name].median()  # a row that these chats leave idle still counts
        log_costs[name] = (weight.float().var(1) * input_square * gradient_squares).clamp_min(1e-30).log()
    usual = torch.cat(list(log_costs.values())).median()
    return {name: Plan(spreads[name], (0.4 * (usual - log_costs[name])).exp().clamp(0.2, 1.4)) for name in weights}


def round_matrix(weight: torch.Tensor, plan: Plan, step: float) -> tuple[torch.Tensor, Tensors]:
    """Whole numbers, and the factors by row and by column that make them the weight again."""
    spread = plan.spread
    # An error that later columns cannot make up for costs most, so such a column gets finer steps.
    columns = (spread.diag() / spread.diag().median()).clamp(0.1, 3) ** 0.7
    scaled = weight.float() / columns
    rows = (scaled.std(1) * step * plan.coarseness).maximum(scaled.abs().amax(1) / 120).clamp_min(1e-12)
    left = (weight.float() / rows[:, None]).T.contiguous()  # (columns, rows); a column turns into its error
    steps, shares = torch.empty_like(left), spread / spread.diag()[:, None]
    for first in range(0, len(left), BAND):
        end = min(first + BAND, len(left))
        for i in range(first, end):
            left[i] -= shares[first:i, i] @ left[first:i]
            steps[i] = (left[i] / columns[i]).round().clamp(-127, 127)
            left[i] -= steps[i] * columns[i]
        left[end:] -= shares[first:end, end:].T @ left[first:end]
    return steps.T.to(torch.int8).contiguous(), {"rows": rows, "columns": columns}


def write_archive(file: Path, folder: Path, tensors: Tensors, plans: dict[str, Plan], step: float) -> None:
    kept = {name: value for name, value in tensors.items() if name not in plans}
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, plan in plans.items():
            steps, factors = round_matrix(tensors[name], plan, step)
            coder = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)  # looking for repeats in noise only costs bits
            coded = coder.compress(steps.numpy().tobytes()) + coder.flush()
            archive.writestr(STEPS_FOLDER + name, coded, zipfile.ZIP_STORED)
            kept |= {f"{name}:{side}": factor for side, factor in factors.items()}
        archive.writestr("kept", safetensors.torch.save(kept))
        for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
            if not path.name.endswith(".index.json"):
                archive.write(path, path.name)


def write_to_fit(file: Path, folder: Path, tensors: Tensors, plans: dict[str, Plan], size: float) -> float:
    """Returns the step. Doubling it saves about one bit a weight, and 4.13 deviations would leave none."""
    weights = sum(tensors[name].numel() for name in plans)
    aim = size * (1 - SIZE_TOLERANCE / 2)
    step: float = 4.13 / 2 ** min(8 * aim / weights, 8)
    for _ in range(8):
        step = min(max(step, STEP_RANGE[0]), STEP_RANGE[1])
        write_archive(file, folder, tensors, plans, step)
        found = file.stat().st_size
        if found <= size and (found >= size * (1 - SIZE_TOLERANCE) or step == STEP_RANGE[0]):
            return step
        if found > size and step == STEP_RANGE[1]:
            break
        step *= 2 ** min(8 * (found - aim) / weights, 8)
    raise CheckFailed(f"{folder} does not come to {size / 1e6:g} MB: the last try was {found / 1e6:.3g}. Ask for more.")


def pack(folder: Path, chats: Path, file: Path, megabytes: float) -> None:
    import reference  # here, so that expanding need not wait for transformers

    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        work = Path(temporary)
        limits = ("--max-tokens", CHAT_TOKENS, "--overflow", "cut", "--loss", "all")
        rows = read_shards(trainer.tokenize(folder, work / "chats", *limits, chats))
        if len(rows) <= CHATS_FOR_LOSS:
            raise CheckFailed(f"{chats}: expected more than {CHATS_FOR_LOSS} chats, found {len(rows)}.")
        rows, held_out = rows[:-CHATS_FOR_LOSS][:CHATS_FOR_INPUTS], rows[-CHATS_FOR_LOSS:]
        model = reference.load_model(folder)
        files = map(safetensors.torch.load_file, folder.glob("*.safetensors"))
        tensors = {name: value for loaded in files for name, value in loaded.items()}
        inputs, outputs = moments_of(model, rows)
        stored_as = {key: name for name in tensors if (key := reference.text_name(name)) in inputs}
        by_key = plan_rounding({key: tensors[name] for key, name in stored_as.items()}, inputs, outputs)
        plans = {stored_as[key]: plan for key, plan in by_key.items()}
        step = write_to_fit(work / "model.zip", folder, tensors, plans, megabytes * 1e6)
        file.write_bytes((work / "model.zip").read_bytes())
        expand(file, work / "model")
        before, after = (reference.mean_loss(each, held_out) for each in (model, reference.load_model(work / "model")))
    print(f"{file}: {file.stat().st_size / 1e6:.2f} MB, in steps of {step:.2f} deviations")
    print(f"The loss on the last {CHATS_FOR_LOSS} chats goes from {before:.3f} to {after:.3f}.")


def expand(file: Path, folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise CheckFailed(f"{folder}: expected a new or empty folder. Remove it, or name another.")
    with zipfile.ZipFile(file) as archive:
        if "kept" not in archive.namelist():
            raise CheckFailed(f"{file}: expected an archive that `compact.py pack` wrote.")
        tensors = safetensors.torch.load(archive.read("kept"))
        for entry in archive.namelist():
            if entry.startswith(STEPS_FOLDER):
                name = entry.removeprefix(STEPS_FOLDER)
                rows, columns = tensors.pop(f"{name}:rows"), tensors.pop(f"{name}:columns")
                steps = torch.frombuffer(bytearray(zlib.decompress(archive.read(entry))), dtype=torch.int8)
                tensors[name] = (steps.view(len(rows), -1) * rows[:, None] * columns).bfloat16()
            elif entry != "kept":
                archive.extract(entry, folder)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    packing, expanding = commands.add_parser("pack"), commands.add_parser("expand")
    for name in ("folder", "chats", "file"):
        packing.add_argument(name, type=Path)
    packing.add_argument("megabytes", type=float)
    for name in ("file", "folder"):
        expanding.add_argument(name, type=Path)
    options = parser.parse_args()
    if options.command == "pack" and not options.megabytes > 0:
        parser.error(f"MEGABYTES: expected more than 0, found {options.megabytes:g}.")
    try:
        if options.command == "pack":
            pack(options.folder, options.chats, options.file, options.megabytes)
        else:
            expand(options.file, options.folder)
    except (CheckFailed, OSError, zipfile.BadZipFile) as failure:
        print(f"error: {failure}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
