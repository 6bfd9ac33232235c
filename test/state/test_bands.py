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
SPARSE = replace(THIN, experts=6, expert_ffn=64, shared_ffn=64, head_size=64)
MIXTURES = {
    "shared expert": replace(SPARSE, model_type="qwen3_5"),
    "kept probabilities": replace(SPARSE, model_type="qwen3", norm_topk_prob=False),
}
# In one pack, the second band has 1,280 rows, and an example lies across its start.
ROWS = random_rows([50] * 680, THIN.vocabulary)
FP8_LIMIT = 0.1  # other scales round every value otherwise
LONG, SHORT = {"tokens": 34048}, {"tokens": 17024}


@pytest.fixture(scope="module")
def first_step(cpu, tiny_model):
    def of(pack, *flags, spec=THIN, rows=ROWS):
        line, found = cpu.first_step("--batch", 2, *flags, model=tiny_model(spec), rows=rows, **pack)
        assert line["tokens"] == sum(len(row["input_ids"]) for row in rows)
        return line, found

    return of


@pytest.fixture(scope="module")
def gradients(first_step):
    return lambda *flags, **inputs: first_step(*flags, **inputs)[1]


@pytest.mark.parametrize("spec", [THIN, *MIXTURES.values()], ids=["dense", *MIXTURES])
def test_the_gradient_and_the_experts_load_are_those_of_two_shorter_packs(first_step, spec):
    expected_line, expected = first_step(SHORT, spec=spec)
    for level in "full", "none":
        line, found = first_step(LONG, "--recompute", level, spec=spec)
        assert_tensors_close(found, expected, 1e-5)
        assert not spec.experts or line["expert_load_max"] == expected_line["expert_load_max"]


@pytest.mark.parametrize("spec", [THIN, MIXTURES["shared expert"]], ids=["dense", "mixture"])
def test_so_is_an_adapters(cpu, gradients, tiny_model, spec):
    """After a step, so that B is not zero. Its scale is no power of two."""
    training = ("--lora-rank", 4, "--lora-alpha", 5, "--steps", 1, "--lr", 0.1, "--warmup", 0)
    adapter = ("--lora-from", cpu.train(*training, model=tiny_model(spec), rows=ROWS[:2]).out / "adapter")
    assert_tensors_close(gradients(LONG, *adapter, spec=spec), gradients(SHORT, *adapter, spec=spec), 1e-5)


@pytest.mark.parametrize(
    ("precision", "spec", "limit"),
    [("--int8", THIN, 0.05), ("--int8", MIXTURES["shared expert"], 0.05), ("--fp8", THIN, FP8_LIMIT)],
    ids=["int8", "int8 mixture", "fp8"],
)
def test_in_8_bits_what_is_kept_changes_no_bit(gradients, precision, spec, limit):
    kept, recomputed = (gradients(LONG, precision, "--recompute", level, spec=spec) for level in ("none", "full"))
    assert_tensors_close(kept, recomputed, 0)
    assert_tensors_close(kept, gradients(SHORT, precision, spec=spec), limit)


def test_in_fp8_the_last_bands_scale_is_not_the_whole_packs(gradients):
    """That band holds only the end of an example, after its last target. So its gradient is zero."""
    rows = random_rows([330] * 100, THIN.vocabulary)
    rows = [{**row, "labels": [-100, *row["input_ids"][1:90], *[-100] * 240]} for row in rows]
    assert_tensors_close(gradients(LONG, "--fp8", rows=rows), gradients(SHORT, "--fp8", rows=rows), FP8_LIMIT)


@pytest.mark.parametrize(
    ("spec", "width", "flags"),
    [(THIN, "ffn", []), (THIN, "ffn", ["--fp8"]), (MIXTURES["shared expert"], "expert_ffn", [])],
    ids=["dense", "fp8", "mixture"],
)
def test_the_mlps_memory_stops_growing(cpu, tmp_path, spec, width, flags):
    def scratch(tokens, columns):
        (tmp_path / "config.json").write_text(json.dumps(model_config(replace(spec, **{width: columns}))))
        plan = ["--plan", "--model", tmp_path, "--gpu-gib", 79, "--recompute", "full", "--tokens", tokens, *flags]
        printed = execute([cpu.program, *plan], cwd=tmp_path).succeeded().stdout
        return int(re.search(r"scratch.* ([\d,]+) bytes", printed)[1].replace(",", ""))

    one_band, four_bands = (scratch(tokens, 8192) - scratch(tokens, 4096) for tokens in (BAND, 4 * BAND))
    assert four_bands == one_band >= 3 * 4096 * BAND * 2  # gate, up and hidden
