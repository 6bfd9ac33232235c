"""The whole job: files -> rows -> examples -> shards."""

import itertools
import json
import math
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from chatdata.containers import read_rows
from chatdata.encoder import Encoder, Outcome
from chatdata.errors import InputError
from chatdata.output import staged_dump, staged_shards
from chatdata.report import Summary, counted, say, show
from chatdata.shards import ShardWriter, ids_and_labels
from chatdata.workers import encode_rows

tqdm.monitor_interval = 0  # no thread, since the workers are forked


@dataclass
class Job:
    encoder: Encoder
    files: dict[str, list[Path]]  # for "train" and "val"
    out: Path
    dump: Path | None
    show: int
    encoding: str | None
    skip_bad_rows: bool
    val_share: float
    seed: int
    workers: int


def held_out(share: float, seed: int) -> Iterator[bool]:
    """For each row, whether it is held out: one drawn from every 1 / share rows, so the count needs no second pass."""
    if not share:
        yield from itertools.repeat(False)
    generator = random.Random(seed)
    for block in itertools.count():
        size = math.floor((block + 1) / share) - math.floor(block / share)
        chosen = generator.randrange(size)
        yield from (row == chosen for row in range(size))


def outcomes_of(job: Job, split: str) -> Iterator[Outcome]:
    files = job.files[split]
    size = sum(path.stat().st_size for path in files if path.exists())
    with tqdm(desc=split, total=size or None, unit="B", unit_scale=True, delay=1, leave=False, disable=None) as bar:
        columns = job.encoder.options.columns
        rows = (row for path in files for row in read_rows(path, columns, job.encoding, bar.update))
        with closing(encode_rows(job.encoder, rows, job.workers)) as outcomes:
            for outcome in outcomes:
                if outcome.problem and not job.skip_bad_rows:
                    problem = f"{outcome.problem.reason}: {outcome.problem.detail.rstrip('.')}"
                    raise InputError(f"{outcome.where}: {problem}. (--skip-bad-rows skips such rows.)")
                yield outcome


def check_result(job: Job, summary: Summary) -> None:
    for theirs, ours in job.encoder.options.columns.renamed.items():
        if ours not in summary.used_columns:
            raise InputError(f"--column {ours}={theirs}: no row uses such a column.\n{summary.text()}")
    for split, files in job.files.items():
        if files and not summary.splits[split].lengths:
            raise InputError(
                f"no {'training' if split == 'train' else 'validation'} row has anything to learn from, so nothing "
                f"was written. If the rows are too long, raise --max-tokens or see --overflow.\n{summary.text()}"
            )
    if job.val_share and not summary.splits["val"].lengths:
        print(f"warning: --val-share {job.val_share} of so few rows is none: no validation shard", file=sys.stderr)


def run(job: Job) -> None:
    summary, template_hash, shown = Summary(), 0, 0
    checkpoint = job.encoder.checkpoint
    hold_out = held_out(job.val_share, job.seed)
    with ExitStack() as stack:
        staging = stack.enter_context(staged_shards(job.out))
        dump = stack.enter_context(staged_dump(job.dump)) if job.dump else None
        writers = {split: ShardWriter(staging, split) for split in job.files}
        for source in job.files:
            for outcome in outcomes_of(job, source):
                summary.count(outcome)
                if outcome.example is None:
                    continue
                split = "val" if source == "val" or next(hold_out) else "train"
                writers[split].add(outcome.example)
                summary.splits[split].add(outcome.example)
                template_hash = template_hash or outcome.template_hash
                if split == "train" and dump:
                    dump.write(json.dumps(ids_and_labels(outcome.example)) + "\n")
                if split == "train" and shown < job.show:
                    say(show(outcome.where, outcome.example, checkpoint.tokenizer))
                    shown += 1
        check_result(job, summary)
        shards = sum(len(writer.finish(checkpoint.tokenizer_hash, template_hash)) for writer in writers.values())
    say(f"{summary.text()}\nwrote {counted(shards, 'shard')} to {job.out}")
