"""Times scripts/tokenize.sh against transformers' apply_chat_template with per-turn prefix masks, on the same cores.

The corpus is generated, with ultrachat's lengths. Our time is the whole command's, from start-up to written shards.
transformers' time leaves out its import, loading the tokenizer and writing anything.
"""

import argparse
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

TOKENIZE = Path(__file__).resolve().parents[1] / "scripts" / "tokenize.sh"
MEAN_TOKENS, GAMMA_SHAPE = 1258, 5
ANSWERS = (2, 3, 3, 3, 4, 4)  # in a conversation
ANSWER_SHARE = 0.8  # of its tokens
TEMPLATE_TOKENS = 14  # around a question and its answer

reference: Any  # transformers' tokenizer, which the forked workers inherit


@dataclass
class Timing:
    rows: int
    seconds: float
    cpu_seconds: float
    peak_mib: float | None = None

    def line(self, name: str) -> str:
        memory = f"{self.peak_mib:6.0f} MiB in the largest process" if self.peak_mib else ""
        return (
            f"{name:<13} {self.rows:>7,} rows {self.seconds:7.1f} s {self.rows / self.seconds:7.0f} rows/s "
            f"{1000 * self.cpu_seconds / self.rows:6.2f} ms of CPU a row {memory}"
        )


def write_corpus(path: Path, model: Path, rows: int) -> None:
    """Sentences of the vocabulary's own English words, one token each, drawn by Zipf's law."""
    vocabulary = Tokenizer.from_file(str(model / "tokenizer.json")).get_vocab()
    words = [token[1:] for token in sorted(vocabulary, key=vocabulary.__getitem__) if re.fullmatch("Ġ[a-z]+", token)]
    generator = np.random.default_rng(0)
    weights = 1 / np.arange(1, len(words) + 1)
    drawn = generator.choice(len(words), 1 << 20, p=weights / weights.sum())
    stream = [" " + words[word] if position % 12 else "." for position, word in enumerate(drawn)]
    with path.open("w") as file:
        for _ in range(rows):
            answers = generator.choice(ANSWERS)
            exchange = generator.gamma(GAMMA_SHAPE, MEAN_TOKENS / GAMMA_SHAPE) / answers - TEMPLATE_TOKENS
            messages = []
            for role, share in [("user", 1 - ANSWER_SHARE), ("assistant", ANSWER_SHARE)] * answers:
                start = generator.integers(len(stream) - 10_000)
                text = "".join(stream[start : start + max(round(exchange * share), 2)])
                messages.append({"role": role, "content": text.strip()})
            file.write(json.dumps({"messages": messages}) + "\n")


def time_ours(model: Path, corpus: Path, rows: int, workers: int) -> Timing:
    command = [str(TOKENIZE), f"--model={model}", f"--out={corpus.parent / 'out'}", f"--workers={workers}", str(corpus)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        summary = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(f"{TOKENIZE} failed")
    print(next(line for line in summary.splitlines() if line.startswith("train:")))
    return Timing(rows, seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def label_with_prefixes(line: str) -> float:
    """The usual recipe: an answer is what lies between two renderings. Returns the CPU time that it took."""
    start = time.process_time()
    messages = json.loads(line)["messages"]
    options = {"enable_thinking": False, "return_dict": False}
    labels: list[int] = []
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            prompt = reference.apply_chat_template(messages[:turn], add_generation_prompt=True, **options)
            ids = reference.apply_chat_template(messages[: turn + 1], **options)
            labels += [-100] * (len(prompt) - len(labels)) + ids[len(prompt) :]
    return time.process_time() - start


def time_transformers(model: Path, corpus: Path, workers: int) -> Timing:
    from transformers import PreTrainedTokenizerFast

    global reference
    reference = PreTrainedTokenizerFast.from_pretrained(model)
    lines = corpus.read_text().splitlines()
    label_with_prefixes(lines[0])  # compiles the template
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        start = time.perf_counter()
        cpu_seconds = sum(pool.imap(label_with_prefixes, lines, chunksize=16))
        return Timing(len(lines), time.perf_counter() - start, cpu_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="a folder with a tokenizer and a chat template")
    parser.add_argument("--rows", type=int, default=2000, help="also run: ten times as many (default: %(default)s)")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)), help="default: %(default)s")
    flags = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    with tempfile.TemporaryDirectory() as folder:
        corpora = {rows: Path(folder) / f"{rows}.jsonl" for rows in (flags.rows, 10 * flags.rows)}
        # In another process, since a command's peak memory starts at that of the process that runs it.
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.starmap(write_corpus, [(path, flags.model, rows) for rows, path in corpora.items()])
        small, large = (time_ours(flags.model, path, rows, flags.workers) for rows, path in corpora.items())
        theirs = time_transformers(flags.model, corpora[flags.rows], flags.workers)

    print(theirs.line("transformers"), small.line("tokenize.sh"), large.line("tokenize.sh"), sep="\n")
    for ours in (small, large):
        scale = ours.rows / theirs.rows
        print(
            f"on {ours.rows:,} rows and {flags.workers} workers: {scale * theirs.seconds / ours.seconds:.2f} times "
            f"the rows a second, {scale * theirs.cpu_seconds / ours.cpu_seconds:.2f} times by CPU time"
        )


if __name__ == "__main__":
    main()
