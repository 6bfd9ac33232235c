"""dev/same_bits.py, on two programs."""

import sys

import pytest
from trainer import ROOT, execute


def same_bits(*arguments):
    return execute([sys.executable, ROOT / "dev/same_bits.py", *arguments], env={"PYTHONPATH": str(ROOT / "scripts")})


def test_a_program_has_its_own_bits(cpu_bf16):
    finished = same_bits(cpu_bf16.program, cpu_bf16.program, "--only", "tied plain mlp ranks=3").succeeded()
    assert "1 passed, 0 failed" in finished.stdout


def test_a_change_in_the_last_bits_of_one_setting_shows(cpu_bf16, tmp_path):
    changed = tmp_path / "train_qwen"
    changed.write_text(f'#!/bin/sh\nexec "{cpu_bf16.program}" "$@" --beta2 0.950001\n')
    changed.chmod(0o755)
    finished = same_bits(cpu_bf16.program, changed, "--only", "llama lora")
    assert finished.status == 1, str(finished)
    assert "tensors differ" in finished.stdout


@pytest.mark.parametrize(("arguments", "complaint"), [(["--only", "nothing"], "no case"), (["--only", "("], "regular")])
def test_choosing_no_case_is_an_error(cpu_bf16, arguments, complaint):
    finished = same_bits(cpu_bf16.program, cpu_bf16.program, *arguments)
    assert finished.status == 2
    assert complaint in finished.stderr
