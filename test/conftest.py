"""Fixtures of the end-to-end tests. The programs are built on first use."""

import functools
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

pytest.register_assert_rewrite("helpers", "adapter_helpers")

from helpers import SMALL, Trainer, build  # noqa: E402
from make_tiny_model import make_model  # noqa: E402
from trainer import ROOT, execute  # noqa: E402

# With several ranks on few cores, or on a busy machine, threads that spin while they wait cost minutes.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_addoption(parser):
    parser.addoption("--build", type=Path, default=ROOT / "build", help="the folder for cpu-fp32/ and the like")


def pytest_unconfigure(config):
    """The last line has the same form whatever happened."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter and reporter.stats:
        counts = {kind: len(reporter.stats.get(kind, [])) for kind in ("passed", "failed", "error", "skipped")}
        print(f"{counts['passed']} passed, {counts['failed'] + counts['error']} failed, {counts['skipped']} skipped")


@pytest.fixture(scope="session")
def build_folder(request):
    return request.config.getoption("--build").resolve()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """tiny_model(spec, **changes) is the folder of that checkpoint. Tests share it, so they leave it as it is."""
    made = functools.cache(lambda spec: make_model(tmp_path_factory.mktemp("model"), spec))
    return lambda spec=SMALL, **changes: made(replace(spec, **changes))


@pytest.fixture
def model_copy(tiny_model, tmp_path):
    """The same, as a copy that the test may damage."""
    return lambda spec=SMALL, **changes: shutil.copytree(tiny_model(spec, **changes), tmp_path / "model")


@pytest.fixture(scope="session")
def cpu_build(build_folder, tiny_model, tmp_path_factory):
    """cpu_build(name) is the Trainer of one of helpers.BUILDS."""
    return functools.cache(
        lambda name: Trainer(build(build_folder, name, "program") / "train_qwen", tiny_model(), tmp_path_factory)
    )


@pytest.fixture(scope="session")
def cpu(cpu_build):
    return cpu_build("fp32")


@pytest.fixture(scope="session")
def cpu_bf16(cpu_build):
    return cpu_build("bf16")


@pytest.fixture(scope="session")
def disk(tmp_path_factory):
    """disk(SETTING=value) is an environment with test/run/faults.c in it."""
    library = tmp_path_factory.mktemp("shim") / "faults.so"
    execute(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", ROOT / "test/run/faults.c", "-ldl", "-o", library]).succeeded()
    return lambda **settings: {"LD_PRELOAD": str(library), **{name: str(value) for name, value in settings.items()}}
