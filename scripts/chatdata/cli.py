"""The command line of scripts/tokenize.sh."""

import argparse
import difflib
import io
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from chatdata.checkpoint import load_checkpoint
from chatdata.containers import find_files
from chatdata.encoder import Encoder, Options
from chatdata.errors import InputError, exit_status
from chatdata.forms import COLUMN_NAMES, Columns
from chatdata.messages import fold
from chatdata.pipeline import Job, run

MAX_DEFAULT_WORKERS = 32  # past this, the process that reads and writes is the limit


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")

    def check_flags(self, arguments: list[str]) -> None:
        known = list(self._option_string_actions)
        for argument in arguments[: arguments.index("--")] if "--" in arguments else arguments:
            flag = argument.partition("=")[0]
            if flag.startswith("--") and flag not in known:
                nearest = difflib.get_close_matches(flag, known, n=1, cutoff=0)[0]
                raise InputError(f"unknown flag {flag}. Did you mean {nearest}?")


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"expected at least {least}, found {text}")
        return int(text)

    return whole_number


def share(text: str) -> float:
    if not (float(text) == 0 or 1e-9 <= float(text) < 1):
        raise argparse.ArgumentTypeError(f"expected a share from 0 to below 1, such as 0.02, found {text}")
    return float(text)


def encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"expected a text encoding such as cp1252, found {name}") from None
    return name


def column(text: str) -> tuple[str, str]:
    ours, _, theirs = text.partition("=")
    if fold(ours) not in COLUMN_NAMES or not theirs.strip():
        raise argparse.ArgumentTypeError(f"expected NAME=COLUMN with a NAME of {', '.join(COLUMN_NAMES)}; found {text}")
    return fold(theirs), fold(ours)


def make_parser() -> Parser:
    parser = Parser(
        prog="scripts/tokenize.sh",
        usage="%(prog)s --model DIR --out DIR [flags] FILE...",
        description="Turns chat files into token shards for train_qwen. docs/data.md shows the forms that it takes.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("files", nargs="*", metavar="FILE", help="JSONL, JSON, parquet, CSV or TSV, perhaps gzipped; a folder; a glob")
    add("--model", type=Path, required=True, metavar="DIR", help="the checkpoint whose tokenizer and template to use")
    add(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="gets train_*.bin and val_*.bin, in place of earlier ones",
    )

    add = parser.add_argument_group("input").add_argument
    add("--val", action="append", default=[], metavar="FILE", help="validation data; may be repeated")
    add(
        "--val-share",
        type=share,
        default=0.0,
        metavar="X",
        help="hold out this share of the training rows (default: 0)",
    )
    add("--seed", type=int, default=42, metavar="N", help="chooses the rows held out (default: %(default)s)")
    add("--dataset", metavar="NAME", help="a data set on the Hugging Face hub, or a local copy of one")
    add("--subset", metavar="NAME", help="its subset, if it has several")
    add("--split", metavar="NAME", help="its split to train on (default: train)")
    add("--val-split", metavar="NAME", help="its split to validate on")
    add("--revision", help="its commit, tag or branch (default: main)")
    add("--column", type=column, action="append", default=[], metavar="NAME=COLUMN", help="such as prompt=query")
    add("--encoding", type=encoding, metavar="NAME", help="of text files that are not UTF-8, UTF-16 or UTF-32")
    add("--rendered-text", action="store_true", help="`text` rows hold rendered chats: their control tokens count")
    add("--skip-bad-rows", action="store_true", help="count bad rows by reason, instead of stopping at the first")

    add = parser.add_argument_group("template and loss").add_argument
    add("--template", type=Path, metavar="FILE", help="a Jinja chat template (default: the checkpoint's)")
    add("--thinking", choices=["auto", "on", "off"], default="auto", help="default: auto, on for chats with reasoning")
    add("--effort", metavar="LEVEL", help="the template's reasoning_effort (default: the template's)")
    add("--earlier-reasoning", choices=["keep", "drop"], help="before the last question (default: the template's)")
    add("--loss", choices=["answers", "last", "all"], default="answers", help="which tokens (default: %(default)s)")
    add("--max-tokens", type=at_least(2), default=8192, metavar="N", help="the longest example (default: %(default)s)")
    add("--overflow", choices=["turns", "cut", "drop"], default="turns", help="default: a longer row loses last turns")

    add = parser.add_argument_group("output").add_argument
    add("--show", type=at_least(0), default=0, metavar="N", help="print N examples with their targets marked")
    add("--dump", type=Path, metavar="FILE", help="also write the training examples as JSONL input_ids and labels")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(cores, MAX_DEFAULT_WORKERS)
    add("--workers", type=at_least(1), default=workers, metavar="N", help="processes (default: %(default)s)")
    return parser


def input_files(flags: argparse.Namespace) -> dict[str, list[Path]]:
    files = {"train": find_files(flags.files), "val": find_files(flags.val)}
    if flags.dataset:
        from chatdata.hub import dataset_files  # slow to import

        for ours, theirs in (("train", flags.split or "train"), ("val", flags.val_split)):
            if theirs:
                files[ours] += dataset_files(flags.dataset, flags.subset, theirs, flags.revision)
    elif flags.subset or flags.split or flags.val_split or flags.revision:
        raise InputError("--subset, --split, --val-split and --revision need --dataset")
    if not files["train"]:
        raise InputError("expected a FILE to tokenize, or --dataset NAME. See --help.")
    if flags.dump and flags.dump.resolve() in {path.resolve() for paths in files.values() for path in paths}:
        raise InputError(f"--dump {flags.dump}: this is also an input file, and would be overwritten")
    return files


def tokenize(arguments: list[str]) -> None:
    parser = make_parser()
    parser.check_flags(arguments)
    flags = parser.parse_intermixed_args(arguments)
    options = Options(
        max_tokens=flags.max_tokens,
        overflow=flags.overflow,
        loss=flags.loss,
        thinking=flags.thinking,
        effort=flags.effort,
        earlier_reasoning=flags.earlier_reasoning,
        rendered_text=flags.rendered_text,
        columns=Columns(dict(flags.column)),
    )
    job = Job(
        encoder=Encoder(load_checkpoint(flags.model, flags.template), options),
        files=input_files(flags),
        out=flags.out,
        dump=flags.dump,
        show=flags.show,
        encoding=flags.encoding,
        skip_bad_rows=flags.skip_bad_rows,
        val_share=flags.val_share,
        seed=flags.seed,
        workers=flags.workers,
    )
    run(job)


def main(arguments: list[str]) -> int:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the worker processes are the parallelism
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return exit_status(lambda: tokenize(arguments))
