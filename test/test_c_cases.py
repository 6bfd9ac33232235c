"""The C tests in the folders here, in both precisions and under ASan and UBSan. Each RUN() counts as one test."""

import functools
import re

import pytest
from helpers import BUILDS, build
from trainer import ROOT, execute

CASES = [
    (str(source.relative_to(ROOT).with_suffix("")), name)
    for source in sorted(ROOT.glob("test/*/test_*.c"))
    for name in re.findall(r"\bRUN\((\w+)\);", source.read_text())
]


@pytest.fixture(scope="module", params=BUILDS)
def run_program(request, build_folder):
    folder = build(build_folder, request.param, "unit-tests")
    return functools.cache(lambda program: execute([folder / program], cwd=ROOT))


@pytest.mark.parametrize(("program", "name"), CASES)
def test_case(run_program, program, name):
    finished = run_program(program)
    assert f"ok {name}" in finished.stdout.splitlines(), str(finished)
    assert finished.status == 0 or "FAIL " in finished.stdout, str(finished)  # a leak shows only at the end
