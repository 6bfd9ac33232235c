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
DAMPING = 0.1  # of the inputs' median square. A few thousand tokens leave some directions unseen.
BAND = 64  # columns whose errors reach the later ones in one product
STEP_RANGE = (0.02, 2.0)  # in deviations of a row
SIZE_TOLERANCE = 0.01
STEPS_FOLDER = "steps/"


def input_moments(model: Any, rows: list[Row]) -> Tensors:
    """The sum of x^T x over the inputs x of each matrix."""
    moments: Tensors = {}
    names = {weight: name for name, weight in model.named_parameters()}  # a tied head has the embedding's

    def add(name: str, _module: Any, inputs: tuple[torch.Tensor]) -> None:
        x = inputs[0].flatten(0, -2)
        moments[name] = x.T @ x + moments.get(name, 0)

    linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    hooks = [module.register_forward_pre_hook(partial(add, names[module.weight])) for module in linears]
    for row in rows:
        model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return moments


def error_spread(moments: torch.Tensor) -> torch.Tensor:
    """The upper triangular U whose U^T U is the moments' inverse. Row i says how to make up for column i's error."""
    damped = moments.double() / moments.diag().median().clamp_min(1e-30) + DAMPING * torch.eye(len(moments))
    upper: torch.Tensor = torch.linalg.cholesky(torch.linalg.inv(damped), upper=True)
    return upper.float()


def round_matrix(weight: torch.Tensor, spread: torch.Tensor, step: float) -> tuple[torch.Tensor, Tensors]:
    """Whole numbers, and the factors by row and by column that make them the weight again."""
    # An error that later columns cannot make up for costs most, so such a column gets finer steps.
    columns = (spread.diag() / spread.diag().median()).clamp(0.1, 3) ** 0.7
    scaled = weight.float() / columns
    rows = (scaled.std(1) * step).maximum(scaled.abs().amax(1) / 120).clamp_min(1e-12)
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


def write_archive(file: Path, folder: Path, tensors: Tensors, spreads: Tensors, step: float) -> None:
    kept = {name: value for name, value in tensors.items() if name not in spreads}
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, spread in spreads.items():
            steps, factors = round_matrix(tensors[name], spread, step)
            coder = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)  # looking for repeats in noise only costs bits
            coded = coder.compress(steps.numpy().tobytes()) + coder.flush()
            archive.writestr(STEPS_FOLDER + name, coded, zipfile.ZIP_STORED)
            kept |= {f"{name}:{side}": factor for side, factor in factors.items()}
        archive.writestr("kept", safetensors.torch.save(kept))
        for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
            if not path.name.endswith(".index.json"):
                archive.write(path, path.name)


def write_to_fit(file: Path, folder: Path, tensors: Tensors, spreads: Tensors, size: float) -> float:
    """Returns the step. Doubling it saves about one bit a weight, and 4.13 deviations would leave none."""
    weights = sum(tensors[name].numel() for name in spreads)
    aim = size * (1 - SIZE_TOLERANCE / 2)
    step: float = 4.13 / 2 ** min(8 * aim / weights, 8)
    for _ in range(8):
        step = min(max(step, STEP_RANGE[0]), STEP_RANGE[1])
        write_archive(file, folder, tensors, spreads, step)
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
        moments = input_moments(model, rows)
        files = map(safetensors.torch.load_file, folder.glob("*.safetensors"))
        tensors = {name: value for loaded in files for name, value in loaded.items()}
        matrices = {name: moments[key] for name in tensors if (key := reference.text_name(name)) in moments}
        spreads = {name: error_spread(value) for name, value in matrices.items()}
        step = write_to_fit(work / "model.zip", folder, tensors, spreads, megabytes * 1e6)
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
