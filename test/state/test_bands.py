"""The MLP takes a pack of over 32,768 rows in bands."""

import json
import re
from dataclasses import replace

import pytest
from helpers import assert_tensors_close
from make_tiny_model import PRESETS, model_config
from trainer import execute, random_rows

BAND = 32768
THIN = replace(PRESETS["llama"], hidden=64, ffn=64, heads=1, kv_heads=1, vocabulary=64)
# In one pack, the second band has 1,280 rows, and an example lies across its start.
ROWS = random_rows([50] * 680, THIN.vocabulary)
LONG, SHORT = {"tokens": 34048}, {"tokens": 17024}


@pytest.fixture(scope="module")
def gradients(tiny_model):
    def of(trainer, pack, *flags):
        line, found = trainer.first_step("--batch", 2, *flags, model=tiny_model(THIN), rows=ROWS, **pack)
        assert line["tokens"] == 34000
        return found

    return of


def test_the_gradient_is_that_of_two_shorter_packs(cpu, gradients):
    expected = gradients(cpu, SHORT)
    assert_tensors_close(gradients(cpu, LONG, "--recompute", "full"), expected, 1e-5)
    assert_tensors_close(gradients(cpu, LONG, "--recompute", "none"), expected, 1e-5)


def test_so_is_an_adapters(cpu, gradients, tiny_model):
    """After a step, so that B is not zero. Its scale is no power of two."""
    training = ("--lora-rank", 4, "--lora-alpha", 5, "--steps", 1, "--lr", 0.1, "--warmup", 0)
    adapter = ("--lora-from", cpu.train(*training, model=tiny_model(THIN), rows=ROWS[:2]).out / "adapter")
    assert_tensors_close(gradients(cpu, LONG, *adapter), gradients(cpu, SHORT, *adapter), 1e-5)


def test_in_int8_what_is_kept_changes_no_bit(cpu, gradients):
    kept, recomputed = (gradients(cpu, LONG, "--int8", "--recompute", level) for level in ("none", "full"))
    assert_tensors_close(kept, recomputed, 0)
    assert_tensors_close(kept, gradients(cpu, SHORT, "--int8"), 0.05)


def test_the_mlps_memory_stops_growing(cpu, tmp_path):
    def scratch(tokens, ffn):
        (tmp_path / "config.json").write_text(json.dumps(model_config(replace(THIN, ffn=ffn))))
        flags = ["--plan", "--model", tmp_path, "--gpu-gib", 79, "--recompute", "full", "--tokens", tokens]
        plan = execute([cpu.program, *flags], cwd=tmp_path).succeeded().stdout
        return int(re.search(r"scratch.* ([\d,]+) bytes", plan)[1].replace(",", ""))

    for tokens in BAND, 4 * BAND:
        assert scratch(tokens, 8192) - scratch(tokens, 4096) == 3 * 4096 * BAND * 2  # gate, up and hidden
