"""`make demo`, scripts/setup.sh and scripts/make_tiny_model.py, as a user starts them."""

import re
import sys

import pytest
from helpers import copy_project, make
from trainer import ROOT, execute


@pytest.fixture
def demo(cpu, tmp_path):
    """In a copy of the project, and with no hub."""
    tree = copy_project(tmp_path, cpu.program.parent)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache"), "PYTHON": sys.executable}
    return lambda *words: make("demo", "BACKEND=cpu", "PRECISION=fp32", "BUILD=build", *words, cwd=tree, env=offline)


def validation_losses(finished):
    return [float(loss) for loss in re.findall(r"(?m)^validation loss (\S+)", finished.stdout)]


def test_without_the_hub_it_says_so_and_trains_a_tiny_qwen(demo, tmp_path):
    finished = demo().succeeded()
    assert "could not be downloaded" in finished.stdout
    assert re.search(r"2 ranks\n(.*\n)*model: qwen3_5", finished.stdout)
    losses = validation_losses(finished)
    assert losses[-1] < losses[0] - 0.5
    assert (tmp_path / "out/demo/run/model/model.safetensors").exists()
    before, after = re.search(r"\nbefore: (.*)\nafter:  (.*)\n$", finished.stdout).groups()
    assert before != after


def test_it_takes_a_folder_and_can_be_run_again(demo, tiny_model):
    first, second = (demo(f"MODEL={tiny_model()}").succeeded() for _ in range(2))
    assert "download" not in first.stdout
    assert validation_losses(first) == validation_losses(second) != []


@pytest.fixture
def setup_with(tmp_path):
    """Runs setup.sh as root would, with an apt-get that only records its arguments."""
    (tmp_path / "id").write_text("#!/bin/sh\necho 0\n")
    (tmp_path / "apt-get").write_text(f'#!/bin/sh\necho "$@" >>{tmp_path}/calls\n')
    for name in ("id", "apt-get"):
        (tmp_path / name).chmod(0o755)

    def run(**env):
        script = f'PATH={tmp_path}:$PATH exec "$0"'
        execute(["sh", "-c", script, ROOT / "scripts/setup.sh"], env={"PYTHON": sys.executable, **env}).succeeded()
        return (tmp_path / "calls").read_text() if (tmp_path / "calls").exists() else None

    return run


def test_setup_installs_only_what_is_lacking(setup_with):
    assert setup_with() is None
    assert setup_with(MPICC="false").endswith("--no-install-recommends libopenmpi-dev openmpi-bin\n")
    assert setup_with(BLAS_FLAGS="-lm").endswith("--no-install-recommends libopenblas-dev pkg-config\n")


def test_a_tiny_model_depends_on_its_seed_and_replaces_nothing(tmp_path):
    def make_into(name, seed):
        return execute(
            [ROOT / "scripts/python.sh", ROOT / "scripts/make_tiny_model.py", tmp_path / name, "--seed", seed]
        )

    for name, seed in [("first", 1), ("same", 1), ("other", 2)]:
        make_into(name, seed).succeeded()
    assert make_into("first", 2).status == 2
    first, same, other = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("first", "same", "other"))
    assert first == same != other
