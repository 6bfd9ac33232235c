"""What the user sees: examples with their targets marked, and the summary."""

import itertools
import os
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from tqdm import tqdm

from chatdata.encoder import Outcome
from chatdata.errors import printable
from chatdata.mix import Source
from chatdata.shards import MASK_BIT, MEMBERS, Example, Item, count_targets

HISTOGRAM_BINS = 8
HISTOGRAM_WIDTH = 40
FILES_OF_A_KIND = 10
MAX_NAMES = 100  # of columns and of keys


def say(text: str) -> None:
    """Prints above the progress bar. A reader that leaves early, as `head` does, does not stop the run."""
    try:
        tqdm.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def show_example(where: str, example: Example, tokenizer: Tokenizer | None) -> str:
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
    title = f"--- {printable(where)}: {len(example):,} tokens, {count_targets(example):,} with {before}loss{after}"
    return title + "\n" + ("" if tokenizer else " ").join(pieces)


def show(where: str, item: Item, tokenizer: Tokenizer | None) -> str:
    titles = [where] if len(item) == 1 else [f"{where}, {member}" for member in MEMBERS]
    return "\n".join(show_example(title, example, tokenizer) for title, example in zip(titles, item, strict=True))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@dataclass
class SplitSummary:
    lengths: Counter[int] = field(default_factory=Counter)
    targets: int = 0

    def add(self, length: int, targets: int, copies: int) -> None:
        self.lengths[length] += copies
        self.targets += copies * targets

    def lines(self, split: str, noun: str) -> list[str]:
        lengths, counts = np.array(sorted(self.lengths.items())).T
        rows, tokens = int(counts.sum()), int(lengths @ counts)
        shares = np.cumsum(counts) * 100
        percentiles = ", ".join(f"p{p} {lengths[np.searchsorted(shares, p * rows)]:,}" for p in (50, 90, 99))
        supervised = f"{self.targets:,} supervised ({self.targets / tokens:.1%})"
        lines = [
            f"{split}: {counted(rows, noun)}, {tokens:,} tokens, {supervised}",
            f"  length: min {lengths[0]:,}, {percentiles}, max {lengths[-1]:,}",
        ]
        width = (lengths[-1] - lengths[0]) // HISTOGRAM_BINS + 1
        bins = np.bincount((lengths - lengths[0]) // width, counts).astype(int)
        for index, count in enumerate(bins):
            low, bar = lengths[0] + index * width, "#" * -(-HISTOGRAM_WIDTH * count // bins.max())
            lines.append(f"  {low:>7,} - {low + width - 1:<7,} {count:>9,} {bar}".rstrip())
        return lines


def files_line(paths: list[Path]) -> str:
    """Names some of every kind."""
    kinds: dict[str, list[str]] = {}
    for path in paths:
        kinds.setdefault(path.suffix.lower(), []).append(str(path))
    listed = [
        ", ".join(names[:FILES_OF_A_KIND]) + (f" and {more:,} more *{kind}" if more > 0 else "")
        for kind, names in kinds.items()
        for more in [len(names) - FILES_OF_A_KIND]
    ]
    return f"  files passed over (name one to read it): {', '.join(listed)}"


@dataclass
class Summary:
    sources: list[Source]
    passed_over: list[Path]
    noun: str = "row"  # for what is written
    rows: int = 0
    splits: dict[str, SplitSummary] = field(default_factory=lambda: {"train": SplitSummary(), "val": SplitSummary()})
    shares: dict[str, SplitSummary] = field(default_factory=lambda: defaultdict(SplitSummary))  # by training source
    notes: Counter[str] = field(default_factory=Counter)
    first_seen: dict[str, str] = field(default_factory=dict)
    used_columns: set[str] = field(default_factory=set)
    unused_columns: set[str] = field(default_factory=set)
    unused_keys: set[str] = field(default_factory=set)

    def note(self, text: str, where: str) -> None:
        self.notes[text] += 1
        self.first_seen.setdefault(text, where)

    def count(self, outcome: Outcome) -> None:
        self.rows += 1
        for note in [f"skipped: {outcome.problem.reason}"] if outcome.problem else [n.value for n in outcome.notes]:
            self.note(note, outcome.where)
        for name, used in outcome.columns.items():
            if used:
                self.used_columns.add(name)
            elif len(self.unused_columns) < MAX_NAMES:
                self.unused_columns.add(name)
        self.unused_keys.update(sorted(outcome.unused_keys)[: MAX_NAMES - len(self.unused_keys)])

    def add(self, source: Source, split: str, item: Item, copies: int) -> None:
        counts = sum(map(len, item)), sum(map(count_targets, item)), copies
        self.splits[split].add(*counts)
        if split == "train":
            self.shares[source.name].add(*counts)

    def mix_lines(self) -> list[str]:
        weights = {source.name: source.weight for source in self.sources if source.split == "train"}
        if list(weights.values()) == [1]:
            return []
        lines = ["  share of the supervised tokens:"]
        for name, weight in weights.items():
            own = self.shares[name]
            share, rows = own.targets / self.splits["train"].targets, counted(own.lengths.total(), self.noun)
            lines.append(f"  {share:>7.1%} {name} (weight {weight:g}): {rows}, {own.targets:,} supervised")
        return lines

    def text(self) -> str:
        lines = [f"read {counted(self.rows, 'row')}"]
        for note, count in sorted(self.notes.items()):
            lines.append(f"  {counted(count, 'row')} {note} (first: {self.first_seen[note]})")
        for what, names in (("columns", self.unused_columns), ("keys of turns", self.unused_keys)):
            if names:
                lines.append(f"  {what} not used: {', '.join(map(repr, sorted(names)))}")
        read = {path for source in self.sources for path in source.files}
        if passed_over := [path for path in dict.fromkeys(self.passed_over) if path not in read]:
            lines.append(files_line(passed_over))
        for name, split in self.splits.items():
            if split.lengths:
                lines += split.lines(name, self.noun) + (self.mix_lines() if name == "train" else [])
        return "\n".join(lines)
