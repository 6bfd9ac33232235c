"""dev/fuzz/run.sh lists the readers' sources itself, so a new file can break it unnoticed."""

import shutil
from pathlib import Path

import pytest
from trainer import ROOT, execute


def has_libfuzzer():
    runtime = shutil.which("clang") and execute(["clang", "--print-runtime-dir"]).stdout.strip()
    return bool(runtime) and any(Path(runtime).glob("libclang_rt.fuzzer*"))


@pytest.mark.skipif(not has_libfuzzer(), reason="clang with libFuzzer is not installed")
def test_every_fuzzer_builds_and_takes_its_seeds(tmp_path):
    finished = execute([ROOT / "dev/fuzz/run.sh", "--replay"], env={"BUILD": str(tmp_path)}).succeeded()
    targets = sorted(file.stem.removeprefix("fuzz_") for file in ROOT.glob("dev/fuzz/fuzz_*.c"))
    assert [line.partition(": Done")[0] for line in finished.stdout.splitlines()] == [f"ok {name}" for name in targets]
