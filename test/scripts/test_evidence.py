"""The scripts in dev/ that gather evidence on a GPU, here on the CPU build and a tiny model."""

import json
import re
import sys

import compact
import fp8_evidence
import gpu_check
import peer_step
import pytest
from gpu_parts.gradients import require_emulated_errors
from helpers import assert_tensors_close, read_tensors
from make_tiny_model import DEMO_CHATS, PRESETS
from trainer import CheckFailed


@pytest.fixture
def call(monkeypatch, capsys):
    """Runs a script's main(), which saves importing torch again, and returns its exit status and its output."""

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script.__file__, *map(str, arguments)])
        try:
            status = script.main()
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def llama(tiny_model):
    return tiny_model(PRESETS["llama"], hidden=128, ffn=144, heads=2, kv_heads=1, tied=True)


@pytest.fixture
def chats(tmp_path):
    (tmp_path / "chats.jsonl").write_text("".join(DEMO_CHATS.read_text().splitlines(keepends=True)[:24]))
    return tmp_path / "chats.jsonl"


def test_a_compacted_model_fits_its_size_and_stays_near_the_original(call, llama, chats, tmp_path):
    archive = tmp_path / "small.zip"
    assert call(compact, "pack", llama, chats, archive, 0.2)[0] == 0
    assert 0.19e6 < archive.stat().st_size <= 0.2e6
    assert call(compact, "expand", archive, tmp_path / "model")[0] == 0
    assert_tensors_close(read_tensors(tmp_path / "model"), read_tensors(llama), 0.15)
    assert (tmp_path / "model/tokenizer.json").read_bytes() == (llama / "tokenizer.json").read_bytes()

    status, text = call(compact, "expand", archive, tmp_path / "model")
    assert status == 2 and "new or empty" in text
    status, text = call(compact, "pack", llama, chats, tmp_path / "too_small.zip", 0.01)
    assert status == 2 and "Ask for more" in text
    assert not (tmp_path / "too_small.zip").exists()


def test_the_real_parts_pass_a_right_trainer_and_fail_one_that_does_not_learn(call, cpu_bf16, llama, chats, tmp_path):
    def check(extra_flags, *parts):
        program = tmp_path / "train_qwen"
        program.write_text(f'#!/bin/sh\nexec "{cpu_bf16.program}" "$@" {extra_flags}\n')
        program.chmod(0o755)
        inputs = ("--checkpoint", llama, "--chats", chats, "--tokens", 256)
        return call(gpu_check, *parts, *inputs, "--trainer", program, "--logs", tmp_path / "logs")

    status, text = check("--epochs 4", "real")
    assert status == 0 and "3 passed, 0 failed" in text, text
    status, text = check("--steps 1 --eps 1e9", "real-job")
    assert status == 1 and "hardly falls" in text and "0 passed, 1 failed" in text, text


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [(["real"], "need --checkpoint"), (["nothing"], "no part's name"), (["--checkpoint", "."], "no config.json")],
)
def test_a_check_that_cannot_run_is_refused(call, arguments, complaint):
    status, text = call(gpu_check, *arguments)
    assert status == 2 and complaint in text


def test_one_wrong_tensor_fails_the_fp8_check():
    emulated = {f"tensor {i}": 0.2 for i in range(9)}
    require_emulated_errors(emulated | {"tensor 4": 0.25}, emulated)
    with pytest.raises(CheckFailed, match="in tensor 4"):
        require_emulated_errors(emulated | {"tensor 4": 1.0}, emulated)


def test_each_precision_gets_its_own_gradient_error(call, cpu, llama, chats):
    precisions = ("--precisions", "recompute=full", "fp8+recompute=full")
    status, text = call(fp8_evidence, "gradients", llama, chats, "--trainer", cpu.program, "--tokens", 256, *precisions)
    assert status == 0 and "256 tokens" in text, text
    medians = {name: float(median) for name, median in re.findall(r"(?m)^(\S+) +[\d.]+ +([\d.]+) ", text)}
    assert medians["unrounded"] == medians["recompute=full"] == 0
    assert 0.03 < medians["fp8+recompute=full"] < 0.3

    status, text = call(fp8_evidence, "gradients", llama, chats, "--trainer", cpu.program, "--precisions", "fp9")
    assert status == 2 and "refuses fp9" in text


def test_runs_are_paired_by_seed(call, cpu, llama, chats, tmp_path):
    result, precisions = tmp_path / "result.json", ("--precisions", "fp8", "recompute=full")
    own = ("--trainer", cpu.program, "--seeds", 2, "--jobs", 2, *precisions)
    status, text = call(fp8_evidence, "run", llama, chats, result, *own, "--", "--tokens", 512, "--lr", 1e-3)
    assert status == 0, text
    losses = fp8_evidence.by_arm(json.loads(result.read_text()), "held_out")
    assert losses["unrounded"][0] != losses["unrounded"][1]
    assert all(losses["recompute=full"] == losses["unrounded"]) and all(losses["fp8"] != losses["unrounded"])
    assert call(fp8_evidence, "draw", tmp_path / "curves.png", result)[0] == 0
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_share_of_the_fall_has_its_spread(capsys):
    losses = [("unrounded", 2.0), ("fp8", 2.1), ("unrounded", 1.0), ("fp8", 1.0)]
    fp8_evidence.summarize({"before": 3.0, "runs": [{"arm": arm, "held_out": loss} for arm, loss in losses]})
    assert "keeps 96.7% of the fall (90.0% to 100.0% by seed, standard error 5.0%)" in capsys.readouterr().out


def test_the_yardstick_counts_real_tokens_only(call, monkeypatch):
    assert sum(next(peer_step.batches("packed", 8192))) == 8192
    monkeypatch.setitem(peer_step.SHAPES, "0.8b", (32, 48, 4, 2, 1, 16, True))
    monkeypatch.setattr(peer_step, "VOCAB", 64)
    monkeypatch.setattr(peer_step, "example_lengths", lambda: iter([10, 30] * 9))
    for hidden_module in ("fla", "causal_conv1d"):  # the script hides them; this puts them back afterwards
        monkeypatch.setitem(sys.modules, hidden_module, None)
    _, text = call(peer_step, "stock", "--model", "0.8b", "--world", 1, "--tokens", 64, "--steps", 1)
    assert json.loads(text.splitlines()[0])["fill"] == 40 / 64
