"""Chooses --tokens and --batch for a small data set. The trainer's defaults would put all of it into a few steps."""

import math
from pathlib import Path
from typing import NamedTuple

from chatdata.shards import items_of, read_shard

WANTED_STEPS = 50  # in an epoch: 600 chats then come 12 to a step
LARGEST_PACK = 8192  # the trainer's default
SMALLEST_PACK = 512  # a smaller step is mostly noise
PACK_MULTIPLE = 128  # the trainer rounds a pack's rows up to this anyway


class StepSize(NamedTuple):
    tokens: int
    batch: int


def choose(data_tokens: int, longest: int, ranks: int, tokens: int | None, batch: int | None) -> StepSize:
    """Keeps `tokens` and `batch` where they are given. Packs shrink first, so that each rank has work for as long as
    possible. But a pack must hold the longest example, and from there on the batch shrinks."""
    step_tokens = data_tokens // WANTED_STEPS
    smallest = max(SMALLEST_PACK, math.ceil(longest / PACK_MULTIPLE) * PACK_MULTIPLE)
    batch = batch or max(1, min(step_tokens // (tokens or smallest), ranks))
    share = step_tokens // batch // PACK_MULTIPLE * PACK_MULTIPLE
    return StepSize(tokens or min(max(share, smallest), LARGEST_PACK), batch)


def lengths_in(folder: Path, split: str) -> list[int]:
    """A pair's members share a pack, so they count as one."""
    shards = map(read_shard, folder.glob(f"{split}_*.bin"))
    return [sum(map(len, item)) for header, examples in shards for item in items_of(examples, header.has_pairs)]


def for_shards(folder: Path, ranks: int, tokens: int | None, batch: int | None) -> StepSize | None:
    """None if the defaults give enough steps. Only then may the shards be large, and they are not read."""
    default = StepSize(tokens or LARGEST_PACK, batch or ranks)
    # A token takes 4 bytes, and so does each example's length.
    if sum(path.stat().st_size for path in folder.glob("train_*.bin")) > 8 * WANTED_STEPS * math.prod(default):
        return None
    train, val = lengths_in(folder, "train"), lengths_in(folder, "val")
    chosen = choose(sum(train), max(train + val), ranks, tokens, batch)
    return None if chosen == default else chosen
