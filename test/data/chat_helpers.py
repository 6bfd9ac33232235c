"""Chats to test with (model-written), and ways to look at what became of them."""

import functools
import itertools
import json
from pathlib import Path

import pytest
from chatdata.checkpoint import load_checkpoint
from chatdata.encoder import Encoder
from chatdata.options import Options
from chatdata.rows import make_row
from chatdata.shards import ids_and_labels

ROOT = Path(__file__).resolve().parents[2]
CASES = Path(__file__).with_name("cases")
PUBLIC_DATA = ROOT.parent / "shared/data"
QWEN_RELEASES = ["Qwen3.5-0.8B", "Qwen3.5-9B", "Qwen3.6-27B", "Qwen3.8-27B"]
THINKING_MODELS = ["tiny", "strict", *QWEN_RELEASES]
ALL_MODELS = [*THINKING_MODELS, "SmolLM2"]
END = "<|im_end|>"
TOGETHER = {"earlier_answers": "together"}  # so that a chat is one example under any template

WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": WEATHER}]


def public_data():
    if not PUBLIC_DATA.is_dir():
        pytest.skip("the published chats and merges are not in ../shared/data")
    return PUBLIC_DATA


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


system, user, assistant, tool = (functools.partial(turn, role) for role in ("system", "user", "assistant", "tool"))


def call(name="weather", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def chat(*messages, **fields):
    return {"messages": list(messages), **fields}


def pair(question, answer):
    return chat(user(question), assistant(answer))


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def answers_in(rows):
    """Each run of supervised tokens, with all that precedes it."""
    found = []
    for row in rows:
        end = 0
        for is_target, run in itertools.groupby(row["labels"], lambda label: label != -100):
            start, end = end, end + len(list(run))
            if is_target:
                found.append((row["input_ids"][:start], row["input_ids"][start:end]))
    return sorted(found)


class Model:
    """A checkpoint, loaded once, that encodes single rows."""

    def __init__(self, folder):
        self.folder = folder
        self.checkpoint = load_checkpoint(folder)
        self.tokenizer = self.checkpoint.tokenizer
        self.encoders = {}

    def outcome(self, row, **options):
        key = repr(options)
        if key not in self.encoders:
            self.encoders[key] = Encoder(self.checkpoint, Options(**options))
        return self.encoders[key].encode(make_row("row", row))

    def examples(self, row, **options):
        outcome = self.outcome(row, **options)
        assert outcome.examples, (outcome.problem, outcome.notes)
        return list(map(ids_and_labels, outcome.examples))

    def encode(self, row, **options):
        """The last example, which holds the whole chat."""
        return self.examples(row, **options)[-1]

    def decode(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def text(self, row, **options):
        return self.decode(self.encode(row, **options)["input_ids"])

    def targets(self, row, **options):
        """The text of each run of supervised tokens."""
        labels = [label for example in self.examples(row, **options) for label in [*example["labels"], -100]]
        runs = itertools.groupby(labels, lambda label: label != -100)
        return [self.decode(list(run)) for supervised, run in runs if supervised]
