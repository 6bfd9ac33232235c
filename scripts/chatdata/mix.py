"""Decides where each example goes, and how often: the sources' weights, and the rows held out for validation."""

import hashlib
import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from chatdata.shards import MASK_BIT, Item

Placed = tuple[str, Item, int]  # its split, the example or the pair, and how many copies


@dataclass
class Source:
    name: str  # as it was typed: a file, a folder, a glob or a data set
    split: str
    files: list[Path]
    weight: float = 1


def drawn(share: float, seed: int | str) -> Iterator[bool]:
    """For each row, whether it is drawn: one from every 1 / share rows, so the count needs no second pass."""
    if share < 1e-9:
        yield from itertools.repeat(False)
    generator = random.Random(seed)
    for block in itertools.count():
        size = math.floor((block + 1) / share) - math.floor(block / share)
        chosen = generator.randrange(size)
        yield from (row == chosen for row in range(size))


def copies_by_weight(weight: float, seed: str) -> Iterator[int]:
    return (int(weight) + extra for extra in drawn(round(weight % 1, 12), seed))


def identity(item: Item) -> int:
    """Of the tokens alone: a copy with another mask leaks as much, as does a pair with its members swapped."""
    digests = (hashlib.blake2b((example & (MASK_BIT - 1)).tobytes(), digest_size=8).digest() for example in item)
    return sum(int.from_bytes(digest, "little") for digest in digests)


class Mixer:
    def __init__(self, val_share: float, seed: int, has_val_files: bool) -> None:
        self.hold_out = drawn(val_share, seed)
        self.remembers = bool(val_share) or has_val_files
        self.splits: dict[int, str] = {}  # where each distinct example of the training sources went

    def place(self, examples: list[Item], copies: int) -> list[Placed]:
        """The examples of one chat, which repeat each other's turns, go to one side, unless they have been seen before.

        A weight above 1 repeats training examples only.
        """
        if not self.remembers:
            return [("train", example, copies) for example in examples]
        keys = list(map(identity, examples))
        own = self.splits.get(keys[-1]) or ("val" if next(self.hold_out) else "train")
        splits = [self.splits.setdefault(key, own) for key in keys]
        return [(split, one, copies if split == "train" else 1) for split, one in zip(splits, examples, strict=True)]

    def is_trained(self, item: Item) -> bool:
        return self.splits.get(identity(item)) == "train"
