"""Starts train_qwen, alone or under mpirun, and reads what it leaves. The checks in dev/ and the tests share this."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from chatdata.shards import NO_LOSS, read_shards

ROOT = Path(__file__).resolve().parent.parent

SETTINGS = {
    # Open MPI 4 and 5 may run as root, and with more ranks than cores. Other MPIs ignore these.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}

CHAT_START_TOKENS = 384

Row = dict[str, list[int]]  # input_ids and labels, as transformers takes them
Pair = dict[str, Row]  # chosen and rejected


class CheckFailed(Exception):
    """A program failed, or its result is outside the limits."""


@dataclass
class Finished:
    command: list[str]
    status: int
    stdout: str
    stderr: str

    def __str__(self) -> str:
        return f"$ {shlex.join(self.command)}\n{self.stdout}{self.stderr}exit status {self.status}\n"

    def succeeded(self) -> "Finished":
        if self.status != 0:
            raise CheckFailed(str(self))
        return self

    @property
    def summary(self) -> Any:
        """The JSON line that --plan and --bench end with."""
        return json.loads(self.stdout.splitlines()[-1])


@dataclass
class Run(Finished):
    """A training run, and the folder that it wrote."""

    out: Path

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.out / "metrics.jsonl").read_text().splitlines()]

    def series(self, key: str) -> list[Any]:
        """That key's values, from the lines of metrics.jsonl that have it."""
        return [line[key] for line in self.metrics if key in line]


def under_mpirun(command: Sequence[object], ranks: int | None) -> list[object]:
    return list(command) if ranks is None else ["mpirun", "-np", ranks, *command]


@contextlib.contextmanager
def started(
    command: Sequence[object], cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> Iterator["subprocess.Popen[str]"]:
    """A running program with its output in pipes. Whatever is left of it at the end of the block is stopped."""
    # Open MPI's launches race for one session folder unless each has a TMPDIR of its own.
    with tempfile.TemporaryDirectory(prefix="mpi-", ignore_cleanup_errors=True) as session:
        process = subprocess.Popen(
            [str(word) for word in command],
            cwd=cwd,
            env={**os.environ, **SETTINGS, "TMPDIR": session, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
        )
        with process:
            try:
                yield process
            finally:
                stop(process)


def stop(process: "subprocess.Popen[str]") -> None:
    """SIGTERM comes first, since mpirun takes its ranks along only then."""
    for stop_signal in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            process.send_signal(stop_signal)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)


def execute(
    command: Sequence[object], timeout: float = 600, cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> Finished:
    words = [str(word) for word in command]
    with started(words, cwd, env) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired as expired:
            output = ((expired.stdout or b"") + (expired.stderr or b"")).decode(errors="replace")
            raise CheckFailed(f"$ {shlex.join(words)}\n{output}still running after {timeout:.0f} s\n") from None
    return Finished(words, process.returncode, stdout, stderr)


def train(
    launch: Sequence[object],
    model: Path,
    data: Path,
    out: Path,
    *flags: object,
    timeout: float = 600,
    env: Mapping[str, str] | None = None,
) -> Run:
    """`launch` is the program, after whatever starts it. Raises CheckFailed unless the run succeeds."""
    finished = execute([*launch, "--model", model, "--data", data, "--out", out, *flags], timeout, env=env)
    return Run(**vars(finished.succeeded()), out=out)


def random_rows(lengths: Sequence[int], vocabulary: int, seed: int = 0) -> list[Row]:
    """Examples of random tokens. As in a chat, stretches with and without loss alternate; the last token has loss."""
    generator = np.random.default_rng(seed)
    rows = []
    for length in lengths:
        ids = generator.integers(vocabulary, size=length)
        is_target = np.cumsum(generator.random(length) < 0.1)[::-1] % 3 != 1
        is_target[-1] = True
        rows.append({"input_ids": ids.tolist(), "labels": np.where(is_target, ids, NO_LOSS).tolist()})
    return rows


def random_pairs(lengths: Sequence[tuple[int, int, int]], vocabulary: int, seed: int = 0) -> list[Pair]:
    """Of random tokens, from the lengths of each prompt, chosen answer and rejected answer."""
    generator = np.random.default_rng(seed)
    pairs = []
    for three in lengths:
        prompt, *answers = (generator.integers(vocabulary, size=length).tolist() for length in three)
        rows = [{"input_ids": prompt + answer, "labels": [NO_LOSS] * len(prompt) + answer} for answer in answers]
        pairs.append({"chosen": rows[0], "rejected": rows[1]})
    return pairs


def count_tokens(rows: Sequence[Row]) -> int:
    return sum(len(row["input_ids"]) for row in rows)


def count_targets(rows: Sequence[Row]) -> int:
    return sum(label != NO_LOSS for row in rows for label in row["labels"][1:])


def pack_capacity(rows: Sequence[Row]) -> int:
    """The smallest round --tokens that takes all of `rows` in one pack."""
    return -(-count_tokens(rows) // 128) * 128


def tokenize(model: Path, out: Path, *arguments: object) -> Path:
    execute([ROOT / "scripts/tokenize.sh", "--model", model, "--out", out, *arguments]).succeeded()
    return out


def chat_pack(model: Path, chats: Path, tokens: int, work: Path) -> list[Row]:
    """The starts of the file's first chats, as many as make `tokens` tokens. The last is cut to fit."""
    limits = ("--max-tokens", min(tokens, CHAT_START_TOKENS), "--overflow", "cut", "--workers", 1)
    pack: list[Row] = []
    for row in read_shards(tokenize(model, work / "chats", *limits, chats)):
        if (room := tokens - count_tokens(pack)) == 0:
            break
        pack.append({key: values[:room] for key, values in row.items()})
    return pack
