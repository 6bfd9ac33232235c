"""Puts a run's files in place whole, or not at all."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from chatdata.errors import InputError
from chatdata.shards import MAGIC

STAGING = ".unfinished"


def old_shards(out: Path) -> list[Path]:
    """Every file that the trainer would read, training shards first."""
    paths = [*out.glob("train_*.bin"), *out.glob("val_*.bin")]
    for path in paths:
        if not re.fullmatch(r"(train|val)_\d+\.bin", path.name):
            with path.open("rb") as file:
                if file.read(len(MAGIC)) != MAGIC:
                    raise InputError(f"{path}: not a shard, but the trainer would read it. Move it, or change --out.")
    return paths


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(out: Path) -> Iterator[None]:
    try:
        out.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(out, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"--out {out}: expected a folder that can be written: {error.strerror}") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"--out {out}: another run is writing to it") from None
        except OSError:
            pass  # a cluster's file system may have no locks
        yield
    finally:
        os.close(descriptor)


@contextmanager
def staged_shards(out: Path) -> Iterator[Path]:
    """A folder to write shards into. They replace all those in `out` if the block ends without an error."""
    existed, staging = out.exists(), out / STAGING
    with locked(out):
        old_shards(out)
        shutil.rmtree(staging, ignore_errors=True)  # left by a run that was killed
        staging.mkdir()
        try:
            yield staging
            # Training shards go first and come last: at no moment between would the trainer accept a mixed folder.
            new = sorted(staging.iterdir(), reverse=True)
            for path in new:
                sync(path)
            for path in old_shards(out):
                path.unlink()
            for path in new:
                path.rename(out / path.name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            if not existed:
                with suppress(OSError):
                    out.rmdir()  # only if it is empty


@contextmanager
def staged_dump(path: Path) -> Iterator[TextIO]:
    in_place = path.exists() and not path.is_file()  # a pipe or a device
    target = path.resolve()
    staging = path if in_place else target.with_name(f".{target.name}{STAGING}")
    try:
        staging.parent.mkdir(parents=True, exist_ok=True)
        file = staging.open("w")
    except OSError as error:
        raise InputError(f"--dump {path}: cannot be written: {error.strerror}") from None
    try:
        with file:
            yield file
        if not in_place:
            staging.replace(target)
    finally:
        if not in_place:
            staging.unlink(missing_ok=True)
