"""Files that earlier releases wrote must go on opening. Never make test/fixtures/version_1 again: add a folder.

It holds ROWS as two shards, and step 2 of 2 ranks of the bf16 CPU build on toy_model() and those shards, with
`--tokens 16 --steps 8 --lr 0.01 --time-limit 1e-9 --resume` run twice.
"""

import hashlib
import json
import math
import shutil
import struct
import zlib

import numpy as np
import pytest
from chatdata.shards import read_shards
from checkpoint_files import checkpoint, flat_tensors, join_safetensors, read_state, seal
from trainer import ROOT

FIXTURES = ROOT / "test/fixtures/version_1"
ROWS = [
    {"input_ids": ids, "labels": [-100] * (len(ids) // 2) + ids[len(ids) // 2 :]}
    for ids in ([(5 * row + 3 * i) % 16 for i in range(row + 3)] for row in range(12))
]
CONFIG = """{"model_type": "llama", "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1,
"num_hidden_layers": 1, "vocab_size": 16, "tie_word_embeddings": true}"""
SHAPES = {
    "embed_tokens": [16, 8],
    "norm": [8],
    **{f"layers.0.{name}_layernorm": [8] for name in ("input", "post_attention")},
    **{f"layers.0.self_attn.{name}_proj": [8, 8] for name in "qkvo"},
    **{f"layers.0.mlp.{name}_proj": [8, 8] for name in ("gate", "up", "down")},
}


def toy_model(folder):
    """600 numbers from SHAKE-128, each exact in fp32, so that no library's random generator can change them."""
    header, body = {}, b""
    for name, shape in SHAPES.items():
        values = [(byte - 128) / 256 for byte in hashlib.shake_128(name.encode()).digest(math.prod(shape))]
        data = struct.pack(f"<{len(values)}f", *values)
        offsets = [len(body), len(body) + len(data)]
        header[f"model.{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        body += data
    folder.mkdir()
    (folder / "config.json").write_text(CONFIG)
    (folder / "model.safetensors").write_bytes(join_safetensors(header, body))
    return folder


@pytest.fixture
def inputs(tmp_path):
    out = tmp_path / "out"
    shutil.copytree(FIXTURES / "step_00000002", checkpoint(out, 2))
    return {"model": toy_model(tmp_path / "toy"), "data": FIXTURES, "out": out, "tokens": 16}


def test_the_fixtures_are_as_they_were_written():
    files = sorted(path for path in FIXTURES.glob("**/*") if path.is_file())
    assert zlib.crc32(b"".join(path.read_bytes() for path in files)) == 0xD18099EA


def test_pairs_and_their_stored_reference_go_on_opening(cpu, tmp_path):
    """The fp32 build wrote the reference, of toy_model() with `--tokens 32`. The file is read in place of a pass."""
    folder, model = ROOT / "test/fixtures/shards_version_3", toy_model(tmp_path / "toy")
    assert read_shards(folder) == [{"chosen": ROWS[i], "rejected": ROWS[i + 1]} for i in range(0, 12, 2)]
    inputs = {"model": model, "data": folder, "out": tmp_path / "out", "tokens": 32}
    cpu.train("--time-limit", 1e-9, **inputs)
    shutil.copy(folder / "reference_log_p/train.bin", inputs["out"] / "reference_log_p")
    run = cpu.train("--resume", **inputs)
    assert "evaluated the reference" not in run.stdout
    assert sum(run.series("pairs")) == 6 and run.series("loss")[0] == pytest.approx(math.log(2))


def test_python_reads_the_shards():
    assert read_shards(FIXTURES, "train") == ROWS


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_checkpoint_exports_its_master_weights(cpu_build, inputs, precision):
    saved = FIXTURES / "step_00000002"
    run = cpu_build(precision).train("--export-from", saved, **inputs)
    state, exported = read_state(saved), flat_tensors(run.out / "model/model.safetensors")
    assert (state["embed_tokens.weight/weight"].view("<u4") & 0xFF00).any()  # the low bits count
    for name in SHAPES:
        assert exported[f"model.{name}.weight"].tobytes() == state[f"{name}.weight/weight"].tobytes(), name


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_checkpoint_resumes_with_its_schedule_and_its_order_of_examples(cpu_build, inputs, precision):
    run = cpu_build(precision).train("--resume", **inputs)
    assert run.series("resumed_from") == [2]
    assert run.series("tokens") == [30, 8, 32, 28, 28, 14]
    assert run.series("supervised_tokens") == [15, 4, 17, 15, 15, 7]
    assert run.series("lr") == pytest.approx([0.005 * (1 + math.cos(math.pi * i / 7)) for i in range(1, 7)])


def test_the_checkpoint_gives_its_moments_back(cpu, inputs):
    """With a rate of 0 and betas next to 1, a step saves what it loaded."""
    frozen = ("--lr", 0, "--beta1", 0.9999999, "--beta2", 0.9999999, "--time-limit", 1e-9)
    out = cpu.train("--resume", *frozen, **inputs).out
    found, expected = read_state(checkpoint(out, 3)), read_state(checkpoint(out, 2))
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert np.linalg.norm(found[name] - values) < 1e-3 * np.linalg.norm(values), name


def test_options_that_a_checkpoint_lacks_or_has_beyond_ours_are_no_obstacle(cpu, inputs):
    def change(manifest):
        options = manifest["run"]["options"]
        manifest["run"]["options"] = {name: options[name] for name in options if "lora" not in name} | {"new": 1}

    seal(checkpoint(inputs["out"], 2), change)
    assert cpu.train("--resume", **inputs).series("step")[-1] == 8


def test_a_new_checkpoint_has_the_documented_checksums(cpu):
    folder = checkpoint(cpu.train("--time-limit", 1e-9).out, 1)
    text, data = (folder / "checkpoint.json").read_bytes(), (folder / "rank_0000.safetensors").read_bytes()
    assert text[:25] == b'{"checksum": "%08x",\n' % zlib.crc32(text[25:])
    assert json.loads(text)["files"] == [{"bytes": len(data), "checksum": zlib.crc32(data)}]
