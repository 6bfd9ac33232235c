"""scripts/python.sh takes only libraries that the scripts can use."""

import sys

import pytest
from trainer import ROOT, execute


@pytest.mark.parametrize(("version", "status"), [("0.3.0", 2), ("0.21", 0), ("0.100.1rc1", 0), ("1.0.0", 2)])
def test_a_library_outside_its_bounds_is_not_taken(tmp_path, version, status):
    (tmp_path / f"tokenizers-{version}.dist-info").mkdir()
    (tmp_path / f"tokenizers-{version}.dist-info/METADATA").write_text(f"Name: tokenizers\nVersion: {version}\n")
    settings = {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}
    finished = execute([ROOT / "scripts/python.sh", "-c", "pass"], env=settings)
    assert finished.status == status, str(finished)
