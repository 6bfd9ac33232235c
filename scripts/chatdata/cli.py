"""The command line of scripts/tokenize.sh."""

import argparse
import contextlib
import io
import os
import sys
from pathlib import Path

from chatdata.checkpoint import load_checkpoint
from chatdata.containers import ReadOptions
from chatdata.encoder import Encoder
from chatdata.errors import InputError, exit_status
from chatdata.flags import Parser as Parser
from chatdata.flags import at_least as at_least
from chatdata.folders import find_files
from chatdata.forms import COLUMN_NAMES, Columns
from chatdata.mix import Source
from chatdata.options import Options
from chatdata.pipeline import Job, run
from chatdata.values import fold

MAX_DEFAULT_WORKERS = 32  # past this, the process that reads and writes is the limit
MAX_WEIGHT = 10_000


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


def source_weight(text: str) -> tuple[str, float]:
    source, _, number = text.rpartition("=")
    with contextlib.suppress(ValueError):
        if source and 0 <= float(number) <= MAX_WEIGHT:
            return source, float(number)
    raise argparse.ArgumentTypeError(f"expected SOURCE=X with an X from 0 to {MAX_WEIGHT:,}, found {text}")


def make_parser() -> Parser:
    parser = Parser(
        prog="scripts/tokenize.sh",
        usage="%(prog)s --model DIR --out DIR [flags] FILE...",
        description="Turns chat files into token shards for train_qwen. docs/data.md shows the forms that it takes.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "files",
        nargs="*",
        metavar="FILE",
        help="JSONL, JSON, parquet, Arrow, CSV, TSV or text; .gz, .zst; a folder; a glob",
    )
    add("--model", type=Path, required=True, metavar="DIR", help="the checkpoint whose tokenizer and template to use")
    add(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="gets train_*.bin and val_*.bin, in place of earlier ones",
    )

    add = parser.add_argument_group("input").add_argument
    add("--pairs", action="store_true", help="the rows are preference pairs, for DPO and its relatives")
    add("--val", action="append", default=[], metavar="FILE", help="validation data; may be repeated")
    add(
        "--val-share",
        type=share,
        default=0.0,
        metavar="X",
        help="hold out this share of the training rows (default: 0)",
    )
    add(
        "--weight",
        type=source_weight,
        action="append",
        default=[],
        metavar="SOURCE=X",
        help="repeats or samples a FILE or the --dataset, such as a.jsonl=3 or b.jsonl=0.25 (default: 1)",
    )
    add(
        "--seed", type=int, default=42, metavar="N", help="chooses the rows held out and sampled (default: %(default)s)"
    )
    add("--dataset", metavar="NAME", help="a data set on the Hugging Face hub, or a local copy of one")
    add("--subset", metavar="NAME", help="its subset, if it has several")
    add("--split", metavar="NAME", help="its split to train on (default: train)")
    add("--val-split", metavar="NAME", help="its split to validate on")
    add("--revision", help="its commit, tag or branch (default: main)")
    add("--column", type=column, action="append", default=[], metavar="NAME=COLUMN", help="such as prompt=query")
    add("--ignore-column", type=fold, action="append", default=[], metavar="COLUMN", help="such as label or context")
    add("--quotes", choices=["auto", "on", "off"], default="auto", help="whether they enclose cells of CSV and TSV")
    add("--encoding", type=encoding, metavar="NAME", help="of text files that are not UTF-8, UTF-16 or UTF-32")
    add("--rendered-text", action="store_true", help="`text` rows hold rendered chats: their control tokens count")
    add("--keep-written-calls", action="store_true", help="tool calls that answers spell out as text stay that text")
    add("--skip-bad-rows", action="store_true", help="count bad rows by reason, instead of stopping at the first")

    add = parser.add_argument_group("template and loss").add_argument
    add("--template", type=Path, metavar="FILE", help="a Jinja chat template (default: the checkpoint's)")
    add("--thinking", choices=["auto", "on", "off"], default="auto", help="default: auto, on for chats with reasoning")
    add("--effort", metavar="LEVEL", help="the template's reasoning_effort (default: the template's)")
    add("--earlier-reasoning", choices=["keep", "drop"], help="before the last question (default: the template's)")
    add(
        "--earlier-answers",
        choices=["apart", "together"],
        default="apart",
        help="where the template rewrites them: in examples of their own (default), or as rewritten",
    )
    add("--loss", choices=["answers", "last", "all"], default="answers", help="which tokens (default: %(default)s)")
    add(
        "--max-tokens",
        type=at_least(2),
        default=8192,
        metavar="N",
        help="the longest example, or pair (default: %(default)s)",
    )
    add(
        "--overflow",
        choices=["turns", "cut", "drop"],
        default="turns",
        help="default: a longer chat loses its last turns, and a document is split",
    )

    add = parser.add_argument_group("output").add_argument
    add("--show", type=at_least(0), default=0, metavar="N", help="print N examples with their targets marked")
    add("--dump", type=Path, metavar="FILE", help="also write the training examples as JSONL input_ids and labels")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(cores, MAX_DEFAULT_WORKERS)
    add("--workers", type=at_least(1), default=workers, metavar="N", help="processes (default: %(default)s)")
    return parser


def find_sources(flags: argparse.Namespace, passed_over: list[Path]) -> list[Source]:
    """Those to train on, then those to validate on."""
    sources = []
    for split, names, theirs in (("train", flags.files, flags.split or "train"), ("val", flags.val, flags.val_split)):
        sources += [Source(name, split, find_files(name, passed_over)) for name in names]
        if flags.dataset and theirs:
            from chatdata.hub import dataset_files  # slow to import

            files = dataset_files(flags.dataset, flags.subset, theirs, flags.revision, passed_over)
            sources.append(Source(flags.dataset, split, files))
    if not flags.dataset and (flags.subset or flags.split or flags.val_split or flags.revision):
        raise InputError("--subset, --split, --val-split and --revision need --dataset")
    if not flags.files and not flags.dataset:
        raise InputError("expected a FILE to tokenize, or --dataset NAME. See --help.")
    if flags.dump and flags.dump.resolve() in {path.resolve() for source in sources for path in source.files}:
        raise InputError(f"--dump {flags.dump}: this is also an input file, and would be overwritten")
    set_weights([source for source in sources if source.split == "train"], flags.weight)
    return sources


def set_weights(sources: list[Source], weights: list[tuple[str, float]]) -> None:
    paths = [os.path.realpath(name) for name, _ in weights]
    for (name, weight), path in zip(weights, paths, strict=True):
        named = [source for source in sources if os.path.realpath(source.name) == path]
        if not named:
            raise InputError(f"--weight {name}: expected one of the sources: {', '.join(s.name for s in sources)}")
        if paths.count(path) > 1:
            raise InputError(f"--weight {name}: given twice")
        for source in named:
            source.weight = weight


def input_files(flags: argparse.Namespace) -> dict[str, list[Path]]:
    files: dict[str, list[Path]] = {"train": [], "val": []}
    for source in find_sources(flags, []):
        files[source.split] += source.files
    return files


def tokenize(arguments: list[str]) -> None:
    parser = make_parser()
    parser.check_flags(arguments)
    flags = parser.parse_intermixed_args(arguments)
    if flags.pairs and flags.overflow == "cut":
        raise InputError("--overflow cut: a pair that is too long is left out whole, since a cut could make it equal")
    if flags.pairs and flags.loss == "all":
        raise InputError("--loss all: in a pair, only what follows the prompt gets loss. Leave the flag out.")
    if flags.pairs and flags.rendered_text:
        raise InputError(
            "--rendered-text: pairs are always rendered by the template. Give them as turns or plain texts."
        )
    options = Options(
        pairs=flags.pairs,
        max_tokens=flags.max_tokens,
        overflow=flags.overflow,
        loss=flags.loss,
        thinking=flags.thinking,
        effort=flags.effort,
        earlier_reasoning=flags.earlier_reasoning,
        earlier_answers=flags.earlier_answers,
        rendered_text=flags.rendered_text,
        keep_written_calls=flags.keep_written_calls,
        columns=Columns(dict(flags.column), frozenset(flags.ignore_column)),
    )
    passed_over: list[Path] = []
    job = Job(
        encoder=Encoder(load_checkpoint(flags.model, flags.template), options),
        sources=find_sources(flags, passed_over),
        passed_over=passed_over,
        out=flags.out,
        dump=flags.dump,
        show=flags.show,
        reading=ReadOptions(options.columns, flags.encoding, flags.quotes),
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
