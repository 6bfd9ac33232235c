"""Sends a run's flags, metrics, GPU health and samples to MLflow or to Weights & Biases, and follows the run for as
long as it trains. What the tracker has already is not sent again."""

import argparse
import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from chatdata.errors import InputError, RunError, exit_status, printable
from run_log import Record, read_flags, scalars_of
from trackers import TRACKERS, Point, Sample, Tracker

POLL_SECONDS = 2
LONGEST_PAUSE_SECONDS = 60  # between tries while the tracker is down


class Journal:
    """A file of one JSON object a line. The trainer appends to it, and replaces it when it resumes or starts anew."""

    def __init__(self, path: Path, check: Callable[[Record], object]) -> None:
        self.path, self.check = path, check
        self.file: BinaryIO | None = None  # held open, so that no later file gets its inode
        self.records: list[Record] = []

    def update(self) -> None:
        try:
            if not self.file or not os.path.samestat(os.fstat(self.file.fileno()), self.path.stat()):
                self.close()
                self.file = self.path.open("rb")
        except FileNotFoundError:
            self.close()
            return
        while (line := self.file.readline()).endswith(b"\n"):
            try:
                record = {**json.loads(line)}
                self.check(record)
            except (ValueError, TypeError, KeyError, AttributeError) as error:
                where = f"{self.path}, line {len(self.records) + 1}"
                raise InputError(f"{where}: not a record of train_qwen ({error})") from None
            self.records.append(record)
        self.file.seek(-len(line), os.SEEK_CUR)  # the last line may be half written

    def close(self) -> None:
        if self.file:
            self.file.close()
        self.file, self.records = None, []


def point_of(record: Record) -> Point | None:
    scalars = scalars_of(record)
    return Point((int(record["step"]), int("val_loss" in record)), scalars) if scalars else None


def sample_of(record: Record) -> Sample:
    return Sample((int(record["step"]), int(record["sample"])), record["prompt"], record["answer"])


def is_training(out: Path) -> bool | None:
    """The trainer holds this lock for as long as it runs. None on a file system that has no locks."""
    try:
        with (out / ".lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError as error:
        return True if isinstance(error, BlockingIOError) else None
    return False


@contextlib.contextmanager
def alone_with(out: Path, tracker: str) -> Iterator[None]:
    """Two copies of this script would each send every step."""
    with contextlib.ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context((out / f".{tracker}.lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{out} is being sent to {tracker} already, by another process") from None
        except OSError:  # the run is someone else's, or the file system has no locks
            pass
        yield


def run_id(out: Path, records: list[Record], is_over: bool) -> str | None:
    """A resume keeps the first step's record. A run that starts anew writes another, if only by its speed."""
    first = next((record for record in records if "loss" in record), None)
    if not first and not (is_over and records):
        return None
    marks = [out.resolve().name, first or [records, read_flags(out)]]
    return hashlib.sha256(json.dumps(marks).encode()).hexdigest()[:16]


class Follower:
    def __init__(self, out: Path, kind: type[Tracker]) -> None:
        self.out, self.kind = out, kind
        self.metrics = Journal(out / "metrics.jsonl", point_of)
        self.samples = Journal(out / "samples.jsonl", sample_of)
        self.tracker: Tracker | None = None

    def has_finished(self) -> bool:
        """--eval-only exports nothing, and so has no last record."""
        last = self.metrics.records[-1:]
        return any("finished" in record or read_flags(self.out).get("eval-only") for record in last)

    def unsent_points(self, tracker: Tracker) -> list[Point]:
        """A resumed run makes the steps after its checkpoint again. The tracker keeps those that it got first."""
        newest_first = filter(None, map(point_of, reversed(self.metrics.records)))
        return list(itertools.takewhile(lambda point: point.place > tracker.sent["metrics"], newest_first))[::-1]

    def send(self, is_over: bool) -> None:
        identity = run_id(self.out, self.metrics.records, is_over)
        if self.tracker and self.tracker.identity != identity:
            self.close()
        if not identity:
            return
        if not self.tracker:
            self.tracker = self.kind(self.out, identity, read_flags(self.out))
            print(printable(f"{self.out} goes to {self.tracker.address}"), flush=True)
        self.tracker.send_points(self.unsent_points(self.tracker))
        samples = list(map(sample_of, self.samples.records))
        if samples and samples[-1].place > self.tracker.sent["samples"]:
            self.tracker.send_samples(samples)
        if is_over:
            self.close(self.has_finished())

    def close(self, finished: bool = False) -> None:
        tracker, self.tracker = self.tracker, None
        if tracker:
            tracker.close(finished)


def follow(follower: Follower, name: str) -> None:
    out, failures, next_try = follower.out, 0, 0.0
    while True:
        training = is_training(out)  # asked first, so that the last reading is whole
        follower.metrics.update()
        follower.samples.update()
        is_over = follower.has_finished() if training is None else not training
        if is_over or time.monotonic() >= next_try:
            try:
                follower.send(is_over)
                failures = 0
            except InputError:
                raise
            except Exception as error:  # the clients' errors are of many types, which differ by version
                reason = f"{name} failed ({' '.join(str(error).split())[:300]})"
                if is_over:
                    raise RunError(f"{reason}. To send the rest, run: scripts/track.sh {name} {out}") from None
                if failures == 0:
                    print(printable(f"warning: {reason}. Training goes on, and so do the tries."), file=sys.stderr)
                failures += 1
                next_try = time.monotonic() + min(POLL_SECONDS * failures, LONGEST_PAUSE_SECONDS)
        if is_over:
            return
        time.sleep(POLL_SECONDS)


def track(flags: argparse.Namespace) -> None:
    if not (flags.out / "metrics.jsonl").is_file() and not is_training(flags.out):
        raise InputError(f"{flags.out}: expected the --out of a run, with a metrics.jsonl")
    follower = Follower(flags.out, TRACKERS[flags.tracker])
    with (
        alone_with(flags.out, flags.tracker),
        contextlib.closing(follower.metrics),
        contextlib.closing(follower.samples),
    ):
        follow(follower, flags.tracker)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="scripts/track.sh",
        description=__doc__,
        epilog="The clients' own variables say where: MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME; WANDB_API_KEY, "
        "WANDB_PROJECT, WANDB_ENTITY and WANDB_MODE.",
        allow_abbrev=False,
    )
    parser.add_argument("tracker", choices=list(TRACKERS))
    parser.add_argument("out", type=Path, metavar="OUT", help="a run's --out")
    flags = parser.parse_args(arguments)
    return exit_status(lambda: track(flags))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
