"""The whole job: files -> rows -> examples -> shards."""

import json
import sys
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from chatdata.containers import ReadOptions, read_rows
from chatdata.encoder import Encoder, Outcome
from chatdata.errors import InputError, printable
from chatdata.mix import Mixer, Placed, Source, copies_by_weight
from chatdata.notes import Note
from chatdata.output import staged_dump, staged_shards
from chatdata.rendering import Rendering
from chatdata.report import Summary, counted, say, show
from chatdata.rows import Row
from chatdata.shards import ShardWriter, as_row, items_of
from chatdata.workers import encode_rows

tqdm.monitor_interval = 0  # no thread, since the workers are forked


@dataclass
class Job:
    encoder: Encoder
    sources: list[Source]  # those to train on come first
    passed_over: list[Path]
    out: Path
    dump: Path | None
    show: int
    reading: ReadOptions
    skip_bad_rows: bool
    val_share: float
    seed: int
    workers: int


def outcomes_of(job: Job) -> Iterator[tuple[int, Outcome]]:
    """Each with the number of its source."""
    size = sum(path.stat().st_size for source in job.sources for path in source.files if path.exists())
    in_flight: deque[int] = deque()

    def rows(on_read: Callable[[int], object]) -> Iterator[Row]:
        for number, source in enumerate(job.sources):
            for path in source.files:
                for row in read_rows(path, job.reading, on_read):
                    in_flight.append(number)
                    yield row

    with (
        tqdm(total=size or None, unit="B", unit_scale=True, delay=1, leave=False, disable=None) as bar,
        closing(encode_rows(job.encoder, rows(bar.update), job.workers)) as outcomes,
    ):
        for outcome in outcomes:
            if outcome.problem and not job.skip_bad_rows:
                problem = f"{outcome.problem.reason}: {outcome.problem.detail.rstrip('.')}"
                raise InputError(f"{outcome.where}: {problem}. (--skip-bad-rows skips such rows.)")
            yield in_flight.popleft(), outcome


def placed_examples(job: Job, summary: Summary) -> Generator[tuple[Outcome, Placed], None, None]:
    mixer = Mixer(job.val_share, job.seed, job.sources[-1].split == "val")
    copies = [copies_by_weight(source.weight, f"{job.seed} {number}") for number, source in enumerate(job.sources)]
    for number, outcome in outcomes_of(job):
        summary.count(outcome)
        source = job.sources[number]
        items = items_of(outcome.examples, job.encoder.options.pairs)
        placed: list[Placed] = []
        if source.split == "val":
            placed = [("val", item, 1) for item in items]
            if any(map(mixer.is_trained, items)):
                summary.note(Note.ALSO_TRAINED.value, outcome.where)
        else:
            # A chat's examples belong together. A document's pieces, and examples that were packed, do not.
            for group in [items] if outcome.settings else [[item] for item in items]:
                if count := next(copies[number]):
                    placed += mixer.place(group, count)
        for one in placed:
            summary.add(source, *one)
            yield outcome, one


def check_result(job: Job, summary: Summary) -> None:
    columns = job.reading.columns
    for theirs, ours in columns.renamed.items():
        if ours not in summary.used_columns:
            raise InputError(f"--column {ours}={theirs}: no row uses such a column.\n{summary.text()}")
    for name in sorted(columns.ignored):
        if columns.canonical(name) not in summary.unused_columns:
            print(printable(f"warning: --ignore-column {name}: no row has such a column"), file=sys.stderr)
    for split in dict.fromkeys(source.split for source in job.sources):
        if not summary.splits[split].lengths:
            other_way = "" if job.encoder.options.pairs else " or see --overflow"
            advice = f"If the rows are too long, raise --max-tokens{other_way}."
            if split == "train" and (job.val_share or any(source.weight < 1 for source in job.sources)):
                advice += " --weight or --val-share may have left none."
            raise InputError(
                f"no {'training' if split == 'train' else 'validation'} row has anything to learn from, so nothing "
                f"was written. {advice}\n{summary.text()}"
            )
    if job.val_share and not summary.splits["val"].lengths:
        print(f"warning: --val-share {job.val_share} of so few rows is none: no validation shard", file=sys.stderr)


def run(job: Job) -> None:
    summary = Summary(job.sources, job.passed_over, "pair" if job.encoder.options.pairs else "row")
    rendering, shown = Rendering(job.encoder), 0
    checkpoint = job.encoder.checkpoint
    with ExitStack() as stack:
        staging = stack.enter_context(staged_shards(job.out))
        dump = stack.enter_context(staged_dump(job.dump)) if job.dump else None
        writers = {split: ShardWriter(staging, split) for split in ("train", "val")}
        recorded = None
        for outcome, (split, item, copies) in stack.enter_context(closing(placed_examples(job, summary))):
            for _ in range(copies):
                writers[split].add(*item)
            if split == "val":
                continue
            if outcome is not recorded:
                rendering.add(recorded := outcome)
            if dump:
                dump.writelines([json.dumps(as_row(item)) + "\n"] * copies)
            if shown < job.show:
                say(show(outcome.where, item, checkpoint.tokenizer))
                shown += 1
        check_result(job, summary)
        template = checkpoint.template if rendering.has_template else None
        header = checkpoint.tokenizer_hash, zlib.crc32(template.encode()) if template else 0, rendering.record()
        shards = sum(len(writer.finish(*header)) for writer in writers.values())
    lines = [summary.text(), *rendering.lines(), f"wrote {counted(shards, 'shard')} to {job.out}"]
    say(printable("\n".join(lines)))
