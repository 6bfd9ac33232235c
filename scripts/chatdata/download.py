"""Downloads a model's safetensors weights, config and tokenizer from the Hugging Face hub into a folder."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

from chatdata.errors import InputError, RunError, exit_status, printable
from chatdata.flags import Parser
from chatdata.hub import offline, snapshot

TRAINER = Path(__file__).resolve().parents[2] / "train_qwen"
SUBFOLDERS = "*/*"  # such as onnx/ and original/: a checkpoint is its top level
NOT_NEEDED = [SUBFOLDERS, "*.bin", "*.bin.index.json", "*.gguf", "*.onnx", "*.pt", "*.pth", "*.h5", "*.msgpack", "*.ot"]


def copy_from_cache(cached: Path, folder: Path, ignored: list[str]) -> None:
    """The library fills a folder only when it can ask the hub."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in cached.iterdir():
        if path.is_file() and not any(map(path.match, set(ignored) - {SUBFOLDERS})):
            shutil.copyfile(path, folder / ".unfinished").replace(folder / path.name)


def fetch(name: str, folder: Path, revision: str | None, ignored: list[str]) -> None:
    if offline():
        copy_from_cache(snapshot(name, revision, ignore_patterns=ignored), folder, ignored)
    else:
        snapshot(name, revision, local_dir=folder, ignore_patterns=ignored)
    if not (folder / "config.json").exists():
        raise RunError(f"{name}: no config.json arrived in {folder}: the hub cannot be reached, or this is no model")


def require_trainable(name: str, folder: Path) -> None:
    """The trainer alone knows what it supports. It may be unbuilt, or built for other machines: status 2 is its no."""
    status = None
    with contextlib.suppress(OSError):
        command = [str(TRAINER), "--model", str(folder), "--check-model"]
        finished = subprocess.run(command, capture_output=True, text=True, errors="replace")
        status = finished.returncode
    if status == 2:
        raise InputError(f"{name}: its weights were not fetched. {finished.stderr.strip()}")
    if status != 0:
        print(printable(f"{name} is fetched unchecked: {TRAINER} does not run here. `make` builds it."), flush=True)


def download(name: str, folder: Path, revision: str | None, weights: bool) -> None:
    fetch(name, folder, revision, [*NOT_NEEDED, "*.safetensors"])
    if weights:
        require_trainable(name, folder)
        fetch(name, folder, revision, NOT_NEEDED)
        if not any(folder.glob("*.safetensors")):
            raise InputError(f"{name}: expected *.safetensors weights in {folder}, found none")
    (folder / ".cache").mkdir(exist_ok=True)
    (folder / ".cache/hub_name").write_text(f"{name}\n")  # for an export to name its base
    print(printable(f"{name} is in {folder}"))


def run(arguments: list[str]) -> None:
    parser = Parser(prog="scripts/download.sh", description=__doc__, allow_abbrev=False)
    parser.add_argument("name", metavar="NAME", help="such as Qwen/Qwen3.8-27B")
    parser.add_argument("folder", metavar="DIR", nargs="?", type=Path, help="default: models/ and NAME's last part")
    parser.add_argument("--revision", help="a commit, tag or branch (default: main)")
    parser.add_argument("--no-weights", action="store_true", help="enough to tokenize, --plan and --bench")
    flags = parser.parse_intermixed_args(arguments)
    folder = flags.folder or Path("models") / Path(flags.name).name
    download(flags.name, folder, flags.revision, not flags.no_weights)


if __name__ == "__main__":
    sys.exit(exit_status(lambda: run(sys.argv[1:])))
