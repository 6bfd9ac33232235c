"""Builds the trainer, fetches the model, tokenizes the data, and trains with one rank a GPU."""

import argparse
import contextlib
import ctypes
import fcntl
import hashlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import children
import step_size
from chatdata import cli
from chatdata.download import NOT_NEEDED
from chatdata.errors import InputError, RunError, exit_status, printable
from chatdata.folders import SUFFIXES, suffix_of
from chatdata.hub import snapshot
from run_log import Record
from trackers import TRACKERS

SCRIPTS = Path(__file__).resolve().parent
ROOT = SCRIPTS.parent
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")

# The files of a model's folder that decide its tokens.
TOKENIZER_FILES = ["config.json", "tokenizer*.json", "special_tokens_map.json", "chat_template.*"]
# Flags of tokenize.sh that name files, whose contents count instead, or that leave the shards as they are.
NOT_IN_KEY = {"files", "val", "dataset", "model", "template", "out", "show", "dump", "workers"}
NEED_NO_WEIGHTS = {"plan", "bench", "show-pack", "check-model"}
NEED_ONE_PROCESS = {"world", "export-from"}
TAKE_NO_STEPS_OF_DATA = {"bench", "export-from", "self-check", "eval-only"}

# Open MPI 4 and 5 may run as root, as in a container, and neither count nor pin cores. The user's own values win.
MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def heading(text: str) -> None:
    print(printable(f"== {text}"), flush=True)


def flag_name(word: str) -> str:
    return word.partition("=")[0]


# ----------------------------------------------------------------------------------------------------------------------
# Flags


def make_parser() -> cli.Parser:
    parser = cli.Parser(
        prog="scripts/finetune.sh",
        usage="%(prog)s MODEL DATA... [flags]",
        description=__doc__,
        epilog="Flags of tokenize.sh, such as --val FILE and --pairs, go to it. All others go to train_qwen, such "
        "as --out DIR, --lr, --epochs, --sample-every, --lora-rank and --resume. Each has its own --help.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a checkpoint's folder, or its name on the Hugging Face hub")
    add("data", metavar="DATA", nargs="+", help="chat files, folders or globs; a data set on the hub; or shards")
    add("--model-revision", metavar="REVISION", help="a commit, tag or branch on the hub (default: main)")
    add("--shards", type=Path, default=Path("data"), metavar="DIR", help="keeps the tokenized data (default: data)")
    add("--trainer", metavar="PROGRAM", help="a train_qwen that is built already")
    add("--track", choices=list(TRACKERS), help="send the run to MLflow or Weights & Biases as it trains")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--ranks", type=cli.at_least(1), metavar="N", help="for mpirun (default: the GPUs; 1 on the CPU)")
    add("--launcher", type=shlex.split, metavar="COMMAND", help="instead of mpirun, such as 'srun --mpi=pmix'")
    return parser


def split_flags(words: list[str]) -> tuple[list[str], list[str]]:
    """Into those of tokenize.sh and those of the trainer. --out and --seed, which both have, are the trainer's."""
    actions = cli.make_parser()._option_string_actions
    for_tokenizer: list[str] = []
    for_trainer: list[str] = []
    current = for_trainer
    for word in words:
        name = flag_name(word)
        if name in ("--model", "--data", "--dataset"):
            raise InputError(f"{name}: the model and the data come first, without a flag. See --help.")
        if word.startswith("--"):
            current = for_tokenizer if name in actions and name not in ("--out", "--seed") else for_trainer
        current.append(word)
    return for_tokenizer, for_trainer


# ----------------------------------------------------------------------------------------------------------------------
# The trainer


def build() -> Path:
    """With the variables that `make` was last given. An installed copy has no Makefile, and needs none."""
    program = ROOT / "train_qwen"
    if (ROOT / "Makefile").exists():
        heading("Building")
        record = program.resolve().with_name("variables")
        variables = record.read_text().strip() if record.exists() else ""
        settings = {"MAKEFLAGS": f"-- {variables}", "MAKELEVEL": "0"}
        if children.run(["make"], cwd=ROOT, env=os.environ | settings) != 0:
            raise RunError(f"the build failed. {SCRIPTS}/setup.sh installs what is lacking, except CUDA and NCCL.")
    return program.resolve()


def ask(program: str, *flags: str) -> str:
    finished = subprocess.run([program, *flags], capture_output=True, text=True, errors="replace")
    if finished.returncode != 0:
        raise (InputError if finished.returncode == 2 else RunError)(finished.stderr.strip())
    return finished.stdout


def read_trainer_flags(program: str, words: list[str]) -> Record:
    """Those that are given and not off, here or in --config's file. So a mistake shows before a long download."""
    given = json.loads(ask(program, *words, "--print-config").splitlines()[-1])
    return {name: value for name, value in given.items() if value is not False}


def count_gpus() -> int:
    """Asks the driver, which heeds CUDA_VISIBLE_DEVICES."""
    count = ctypes.c_int(0)
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        if driver.cuInit(0) == 0:
            driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def choose_launcher(flags: argparse.Namespace, version: str, trainer_flags: set[str]) -> list[str]:
    if flags.launcher is not None:
        launcher: list[str] = flags.launcher
    else:
        on_gpus = "cuBLAS" in version and not trainer_flags & NEED_ONE_PROCESS
        ranks = flags.ranks or (count_gpus() if on_gpus else 1)
        launcher = ["mpirun", "-np", str(ranks)] if ranks > 1 else []
    if launcher and not shutil.which(launcher[0]):
        raise InputError(f"found no {launcher[0]}, for `{shlex.join(launcher)}`. Install it, or pass --ranks 1.")
    return launcher


def count_ranks(launcher: list[str]) -> int:
    """A launcher that names no number starts Slurm's tasks, or presumably one rank a GPU."""
    if named := re.search(r" (?:-n|--?np|--ntasks)[ =]?(\d+)", " ".join(launcher)):
        return max(int(named[1]), 1)
    return int(os.environ.get("SLURM_NTASKS") or count_gpus() or 1) if launcher else 1


def goes_on_with_a_run(out: Path, given: Record) -> bool:
    has_checkpoint = any(out.glob("checkpoints/*/checkpoint.json"))
    return "resume" in given and (has_checkpoint or ((out / "run.json").exists() and "overwrite" not in given))


def step_flags(shards: Path, ranks: int, given: Record) -> list[str]:
    """--tokens and --batch, where the user has not named them and the trainer's defaults will not do."""
    size = step_size.for_shards(shards, ranks, given.get("tokens"), given.get("batch"))
    if not size:
        return []
    flags = [word for name, value in size._asdict().items() if name not in given for word in (f"--{name}", str(value))]
    idle = f" (of {ranks} ranks, {ranks - size.batch} will have no pack)" if size.batch < ranks else ""
    heading(f"The data is small. For up to about {step_size.WANTED_STEPS} steps an epoch: {' '.join(flags)}{idle}")
    return flags


# ----------------------------------------------------------------------------------------------------------------------
# The model and the data


def fetch_model(name: str, revision: str | None, weights: bool) -> Path:
    """From the hub it comes into Hugging Face's own cache, where transformers may have left it already."""
    if Path(name).is_dir():
        if revision:
            raise InputError(f"--model-revision is for a model on the hub, and {name} is a folder")
        return Path(name)
    if not HUB_NAME.fullmatch(name):
        raise InputError(f"MODEL: expected a folder, or a name on the hub such as Qwen/Qwen3.8-27B, found {name}")
    heading(f"Fetching the {'weights' if weights else 'tokenizer'} of {name}")
    return snapshot(name, revision, ignore_patterns=NOT_NEEDED + ([] if weights else ["*.safetensors"]))


def file_digest(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"{path}: expected a regular file, since it is read twice")
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def shards_key(flags: argparse.Namespace) -> str:
    """Changes with all that the shards depend on: the data, the tokenizer, the template, the flags and this code."""
    groups = cli.input_files(flags) | {
        "model": sorted(path for pattern in TOKENIZER_FILES for path in flags.model.glob(pattern)),
        "template": [flags.template] if flags.template else [],
        "code": sorted(SCRIPTS.glob("chatdata/*.py")),
    }
    files = {group: [(path.name, file_digest(path)) for path in paths] for group, paths in groups.items()}
    settings = {name: value for name, value in vars(flags).items() if name not in NOT_IN_KEY}
    return hashlib.sha256(json.dumps([files, settings], sort_keys=True).encode()).hexdigest()[:12]


def list_shards(folder: Path) -> str:
    return "".join(f"{path.name} {file_digest(path)}\n" for path in sorted(folder.glob("*.bin")))


def prepare_shards(model: Path, data: list[str], tokenizer_flags: list[str], parent: Path) -> Path:
    first = Path(data[0])
    on_hub = len(data) == 1 and HUB_NAME.fullmatch(data[0]) and not first.exists() and suffix_of(first) not in SUFFIXES
    arguments = [f"--model={model}", *tokenizer_flags, *(["--dataset"] if on_hub else []), *data]
    flags = cli.make_parser().parse_intermixed_args([*arguments, f"--out={parent}"])
    label = re.sub(r"[^\w-]+", "_", first.name.partition(".")[0])[:40]
    folder = parent / f"{label}-{shards_key(flags)}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "shards.txt").open("a+") as record:
        with contextlib.suppress(OSError):  # a cluster's file system may have no locks
            fcntl.flock(record, fcntl.LOCK_EX)  # the jobs of a sweep wait for the first
        record.seek(0)
        listed = record.read()
        if listed and listed == list_shards(folder) and not flags.show and not flags.dump:
            heading(f"Reusing the shards in {folder}")
            return folder
        heading(f"Tokenizing into {folder}")
        tokenize = [sys.executable, "-m", "chatdata", *arguments, f"--out={folder}"]
        if status := children.run(tokenize):
            sys.exit(status if status > 0 else 1)
        record.truncate(0)
        record.write(list_shards(folder))
    return folder


def finetune(arguments: list[str]) -> None:
    flags, others = make_parser().parse_known_args(arguments)
    for_tokenizer, for_trainer = split_flags(others)
    program = flags.trainer or str(build())
    given = read_trainer_flags(program, for_trainer)
    names, out = set(given), Path(given.get("out", "out"))
    launcher = choose_launcher(flags, ask(program, "--version"), names)
    if flags.track and "eval-only" in names and "out" not in names:
        raise InputError("--track follows the files in --out, and --eval-only writes none unless that is given")
    tracking = [str(SCRIPTS / "track.sh"), flags.track, str(out.absolute())] if flags.track else []
    # This installs the tracker's client, if need be.
    if tracking and (status := children.run([*tracking[:2], "--help"], stdout=subprocess.DEVNULL)):
        sys.exit(status if status > 0 else 1)

    # The weights come last, so that a fault in the config or the data shows before 50 GB have been fetched.
    model = fetch_model(flags.model, flags.model_revision, weights=False)
    if not names & NEED_NO_WEIGHTS:
        ask(program, *for_trainer, "--model", str(model), "--check-model")
    shards = Path(flags.data[0])
    if not any(shards.glob("train_*.bin")):
        if given.get("objective", "sft") != "sft" and "--pairs" not in for_tokenizer and "bench" not in names:
            raise InputError(f"--objective {given['objective']} trains on pairs. Add --pairs.")
        must_fit = ["--max-tokens", str(given["tokens"])] if "tokens" in given else []
        shards = prepare_shards(model, flags.data, must_fit + for_tokenizer, flags.shards)
    elif for_tokenizer or len(flags.data) > 1:
        raise InputError(f"{shards} is tokenized already, and takes no {(for_tokenizer or flags.data[1:])[0]}")
    if (needs_validation := names & {"keep-best", "patience"}) and not any(shards.glob("val_*.bin")):
        raise InputError(f"--{min(needs_validation)} needs validation data. Pass --val FILE or --val-share 0.05.")
    if not names & TAKE_NO_STEPS_OF_DATA and not goes_on_with_a_run(out, given):  # which keeps its own
        for_trainer += step_flags(shards, given.get("world") or count_ranks(launcher), given)
    if not names & NEED_NO_WEIGHTS:
        model = fetch_model(flags.model, flags.model_revision, weights=True)

    command = [*launcher, program, "--model", str(model), "--data", str(shards), *for_trainer]
    heading(shlex.join(command))
    env = MPI_SETTINGS | dict(os.environ)
    if tracking:
        sys.exit(children.run_tracked(command, env, tracking, out / "metrics.jsonl"))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the launcher would inherit that
    os.execvpe(command[0], command, env)  # so signals reach the launcher itself


if __name__ == "__main__":
    sys.exit(exit_status(lambda: finetune(sys.argv[1:])))
