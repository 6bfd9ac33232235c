"""Writes and reads the token shards of docs/formats.md."""

import os
import struct
import zlib
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chatdata.errors import InputError

MAGIC = b"QWENSHRD"
HEADER_FIELDS = struct.Struct("<8sIIIIQQIIIII")  # followed by their checksum
HEADER_BYTES = HEADER_FIELDS.size + 4
MASK_BIT = 1 << 31
NO_LOSS = -100
SHARD_TOKENS = 1 << 26  # 256 MiB

VERSION_OF_PAIRS = 3
MEMBERS = ("chosen", "rejected")

Example = NDArray[np.uint32]  # as in a shard: each token's id, with MASK_BIT set on targets
Item = tuple[Example, ...]  # what nothing may part: one example, or a pair's two members


def make_example(ids: Sequence[int], labels: Sequence[int]) -> Example:
    example = np.array(ids, dtype=np.uint32)
    example[np.array(labels) != NO_LOSS] |= MASK_BIT
    return example


def ids_and_labels(example: Example) -> dict[str, list[int]]:
    ids = (example & (MASK_BIT - 1)).astype(np.int64)
    return {"input_ids": ids.tolist(), "labels": np.where(example >= MASK_BIT, ids, NO_LOSS).tolist()}


def items_of(examples: list[Example], are_pairs: bool) -> list[Item]:
    return list(zip(examples[::2], examples[1::2], strict=True)) if are_pairs else [(one,) for one in examples]


def as_row(item: Item) -> dict[str, Any]:
    """As --dump writes it."""
    return ids_and_labels(item[0]) if len(item) == 1 else dict(zip(MEMBERS, map(ids_and_labels, item), strict=True))


def count_targets(example: Example) -> int:
    """Nothing predicts the first token, so it never counts."""
    return int(np.count_nonzero(example[1:] >= MASK_BIT))


@dataclass
class Header:
    set_id: int = 0
    position: int = 0
    set_size: int = 0
    examples: int = 0
    tokens: int = 0
    tokenizer_hash: int = 0
    template_hash: int = 0
    body_checksum: int = 0
    rendering_bytes: int = 0
    rendering_checksum: int = 0
    has_pairs: bool = False  # the version says so

    def pack(self) -> bytes:
        version = VERSION_OF_PAIRS if self.has_pairs else 2 if self.rendering_bytes else 1
        fields = HEADER_FIELDS.pack(MAGIC, version, *astuple(self)[:-1])
        return fields + struct.pack("<I", zlib.crc32(fields))


@dataclass
class ShardWriter:
    """Streams one split into `folder`. No shard has a valid header until `finish`."""

    folder: Path
    split: str
    shard_tokens: int = SHARD_TOKENS
    headers: list[Header] = field(default_factory=list)
    lengths: "array[int]" = field(default_factory=lambda: array("I"))  # of the examples in the last shard
    pending: bytearray = field(default_factory=bytearray)

    def add(self, *item: Example) -> None:
        if self.lengths and self.headers[-1].tokens + sum(map(len, item)) > self.shard_tokens:
            self._end_shard()
        if not self.lengths:
            self.headers.append(Header(position=len(self.headers), has_pairs=len(item) == 2))
            self._path(self.headers[-1]).write_bytes(bytes(HEADER_BYTES))
        for example in item:
            self.headers[-1].examples += 1
            self.headers[-1].tokens += len(example)
            self.lengths.append(len(example))
            self.pending += example.astype("<u4").tobytes()
        if len(self.pending) >= 1 << 20:
            self._flush()

    def finish(self, tokenizer_hash: int = 0, template_hash: int = 0, rendering: bytes = b"") -> list[Path]:
        if self.lengths:
            self._end_shard()
        set_id = zlib.crc32(b"".join(struct.pack("<I", header.body_checksum) for header in self.headers))
        for header in self.headers:
            header.set_id, header.set_size = set_id, len(self.headers)
            header.tokenizer_hash, header.template_hash = tokenizer_hash, template_hash
            header.rendering_bytes, header.rendering_checksum = len(rendering), zlib.crc32(rendering)
            with self._path(header).open("r+b") as file:
                file.write(header.pack())
                file.seek(0, os.SEEK_END)
                file.write(rendering)
        return [self._path(header) for header in self.headers]

    def _path(self, header: Header) -> Path:
        return self.folder / f"{self.split}_{header.position:04}.bin"

    def _flush(self) -> None:
        header = self.headers[-1]
        header.body_checksum = zlib.crc32(self.pending, header.body_checksum)
        with self._path(header).open("ab") as file:
            file.write(self.pending)
        self.pending.clear()

    def _end_shard(self) -> None:
        self.pending += np.array(self.lengths, dtype="<u4").tobytes()
        self._flush()
        del self.lengths[:]


def write_shards(
    folder: Path,
    split: str,
    rows: Iterable[Mapping[str, Any]],
    tokenizer_hash: int = 0,
    template_hash: int = 0,
    shard_tokens: int = SHARD_TOKENS,
    rendering: bytes = b"",
) -> list[Path]:
    """Writes rows like those of --dump as they are, unchecked, as the split `train` or `val`."""
    folder.mkdir(parents=True, exist_ok=True)
    writer = ShardWriter(folder, split, shard_tokens)
    for row in rows:
        members = [row[name] for name in MEMBERS] if "chosen" in row else [row]
        writer.add(*(make_example(member["input_ids"], member["labels"]) for member in members))
    return writer.finish(tokenizer_hash, template_hash, rendering)


def read_shard(path: Path) -> tuple[Header, list[Example]]:
    data = path.read_bytes()
    _, version, *fields = HEADER_FIELDS.unpack(data[: HEADER_FIELDS.size].ljust(HEADER_FIELDS.size))
    header = Header(*fields)
    header.has_pairs = version == VERSION_OF_PAIRS
    end = len(data) - header.rendering_bytes
    checksums = zlib.crc32(data[HEADER_BYTES:end]), zlib.crc32(data[end:])
    if data[:HEADER_BYTES] != header.pack() or checksums != (header.body_checksum, header.rendering_checksum):
        raise InputError(f"{path}: not a whole shard of version 1 to 3. Run scripts/tokenize.sh again.")
    body = np.frombuffer(data[:end], dtype="<u4", offset=HEADER_BYTES)
    return header, np.split(body[: header.tokens], np.cumsum(body[header.tokens : -1]))


def read_shards(folder: Path, split: str = "train") -> list[dict[str, Any]]:
    """The inverse of `write_shards`."""
    shards = map(read_shard, sorted(folder.glob(f"{split}_*.bin")))
    return [as_row(item) for header, examples in shards for item in items_of(examples, header.has_pairs)]
