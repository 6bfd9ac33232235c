"""What the user sees: examples with their targets marked, and the summary."""

import itertools
import os
import sys
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from tokenizers import Tokenizer
from tqdm import tqdm

from chatdata.encoder import Outcome
from chatdata.errors import printable
from chatdata.shards import MASK_BIT, Example, count_targets

HISTOGRAM_BINS = 8
HISTOGRAM_WIDTH = 40
MAX_UNUSED_COLUMNS = 20


def say(text: str) -> None:
    """Prints above the progress bar. A reader that leaves early, as `head` does, does not stop the run."""
    try:
        tqdm.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def show(where: str, example: Example, tokenizer: Tokenizer | None) -> str:
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    before, after = ("\x1b[30;42m", "\x1b[0m") if colour else ("[[", "]]")
    tokens = example.tolist()
    tokens[0] &= MASK_BIT - 1
    pieces = []
    for target, run in itertools.groupby(tokens, lambda token: token >= MASK_BIT):
        ids = [token & (MASK_BIT - 1) for token in run]
        text = tokenizer.decode(ids, skip_special_tokens=False) if tokenizer else " ".join(map(str, ids))
        text = printable(text)
        pieces.append(before + text + after if target else text)
    title = f"--- {where}: {len(example):,} tokens, {count_targets(example):,} with {before}loss{after}"
    return title + "\n" + ("" if tokenizer else " ").join(pieces)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@dataclass
class SplitSummary:
    lengths: Counter[int] = field(default_factory=Counter)
    targets: int = 0

    def add(self, example: Example) -> None:
        self.lengths[len(example)] += 1
        self.targets += count_targets(example)

    def lines(self, split: str) -> list[str]:
        lengths, counts = np.array(sorted(self.lengths.items())).T
        rows, tokens = int(counts.sum()), int(lengths @ counts)
        shares = np.cumsum(counts) * 100
        percentiles = ", ".join(f"p{p} {lengths[np.searchsorted(shares, p * rows)]:,}" for p in (50, 90, 99))
        supervised = f"{self.targets:,} supervised ({self.targets / tokens:.1%})"
        lines = [
            f"{split}: {counted(rows, 'row')}, {tokens:,} tokens, {supervised}",
            f"  length: min {lengths[0]:,}, {percentiles}, max {lengths[-1]:,}",
        ]
        width = (lengths[-1] - lengths[0]) // HISTOGRAM_BINS + 1
        bins = np.bincount((lengths - lengths[0]) // width, counts).astype(int)
        for index, count in enumerate(bins):
            low, bar = lengths[0] + index * width, "#" * -(-HISTOGRAM_WIDTH * count // bins.max())
            lines.append(f"  {low:>7,} - {low + width - 1:<7,} {count:>9,} {bar}".rstrip())
        return lines


@dataclass
class Summary:
    rows: int = 0
    splits: dict[str, SplitSummary] = field(default_factory=lambda: {"train": SplitSummary(), "val": SplitSummary()})
    notes: Counter[str] = field(default_factory=Counter)
    first_seen: dict[str, str] = field(default_factory=dict)
    used_columns: set[str] = field(default_factory=set)
    unused_columns: set[str] = field(default_factory=set)

    def count(self, outcome: Outcome) -> None:
        self.rows += 1
        notes = [f"skipped: {outcome.problem.reason}"] if outcome.problem else [note.value for note in outcome.notes]
        for note in notes:
            self.notes[note] += 1
            self.first_seen.setdefault(note, outcome.where)
        for name, used in outcome.columns.items():
            if used:
                self.used_columns.add(name)
            elif len(self.unused_columns) < MAX_UNUSED_COLUMNS:
                self.unused_columns.add(name)

    def text(self) -> str:
        lines = [f"read {counted(self.rows, 'row')}"]
        for note, count in sorted(self.notes.items()):
            lines.append(f"  {counted(count, 'row')} {note} (first: {self.first_seen[note]})")
        if self.unused_columns:
            lines.append(f"  columns not used: {', '.join(map(repr, sorted(self.unused_columns)))}")
        for name, split in self.splits.items():
            if split.lengths:
                lines += split.lines(name)
        return "\n".join(lines)
