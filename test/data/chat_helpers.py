"""Chats to test with (model-written), and ways to look at what became of them."""

import functools
import itertools
import json
from pathlib import Path

import pytest
from chatdata.checkpoint import load_checkpoint
from chatdata.encoder import Encoder, Options
from chatdata.rows import make_row
from chatdata.shards import ids_and_labels

ROOT = Path(__file__).resolve().parents[2]
PUBLIC_DATA = ROOT.parent / "shared/data"
QWEN_RELEASES = ["Qwen3.5-0.8B", "Qwen3.5-9B", "Qwen3.6-27B", "Qwen3.8-27B"]
THINKING_MODELS = ["tiny", "strict", *QWEN_RELEASES]
ALL_MODELS = [*THINKING_MODELS, "SmolLM2"]
END = "<|im_end|>"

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

    def encode(self, row, **options):
        outcome = self.outcome(row, **options)
        assert outcome.example is not None, (outcome.problem, outcome.notes)
        return ids_and_labels(outcome.example)

    def decode(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def text(self, row, **options):
        return self.decode(self.encode(row, **options)["input_ids"])

    def targets(self, row, **options):
        """The text of each run of supervised tokens."""
        runs = itertools.groupby(self.encode(row, **options)["labels"], lambda label: label != -100)
        return [self.decode(list(run)) for supervised, run in runs if supervised]
