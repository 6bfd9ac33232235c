"""The demo's job from a clone of a git URL, and from an installed source archive whose checkout is gone."""

import re
import shutil
import sys

import pytest
from helpers import make
from trainer import ROOT, Run, execute

SOURCES = ["Makefile", ".gitattributes", ".gitignore", "*.cu", "*.h", "*.md", "docs", "kernels", "lib", "scripts"]
QUICK_BUILD = ["BACKEND=cpu", "CFLAGS=-O0 -pipe"]
OFFLINE = {"PYTHON": sys.executable, "HF_HUB_OFFLINE": "1"}


def git(folder, *words):
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return execute(["git", *settings, *words], cwd=folder).succeeded().stdout.strip()


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """A repository of the sources as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("origin")
    for path in (path for pattern in SOURCES for path in ROOT.glob(pattern)):
        (shutil.copytree if path.is_dir() else shutil.copy)(path, folder / path.name)
    (folder / "lib/base/version_commit.txt").write_text("$Format:%H$\n")  # ROOT may itself be an archive
    for words in (["init"], ["add", "."], ["commit", "-m", "all"]):
        git(folder, *words)
    return folder


def run_demo_job(finetune, model, work):
    chats = ROOT / "scripts/demo_chats"
    flags = ["--val", chats / "val.jsonl", "--tokens", 256, "--steps", 2, "--eval-every", 1, "--lr", 2e-3, "--ranks", 2]
    finished = execute([finetune, model, chats / "train.jsonl", *flags], cwd=work, env=OFFLINE).succeeded()
    run = Run(**vars(finished), out=work / "out")
    _, first, second = run.series("val_loss")
    assert second < first
    assert (run.out / "model/model.safetensors").exists()
    return run


def test_a_clone_trains_and_keeps_the_variables_of_its_last_make(origin, tiny_model, tmp_path):
    git(tmp_path, "clone", origin.as_uri(), "my clone")
    clone = tmp_path / "my clone"
    make(*QUICK_BUILD, cwd=clone).succeeded()
    (clone / "build/cpu-fp32/train_qwen").unlink()
    run = run_demo_job(clone / "scripts/finetune.sh", tiny_model(), tmp_path)
    assert re.findall(r"(?m)^  (compile|link) ", run.stdout) == ["link"]
    assert f"(commit {git(origin, 'rev-parse', 'HEAD')[:12]})" in run.stdout
    assert git(clone, "status", "--porcelain") == ""


def test_an_archive_installs_and_works_with_its_sources_gone(origin, tiny_model, tmp_path):
    archive = origin / make("dist", cwd=origin).succeeded().stdout.strip()
    git(tmp_path, "init")  # a repository around it is not the archive's
    execute(["tar", "xzf", archive], cwd=tmp_path).succeeded()
    (sources,) = tmp_path.glob("train_qwen-*")
    assert "not a clone" in make("dist", cwd=sources).stderr
    make("install", *QUICK_BUILD, f"DESTDIR={tmp_path}", "PREFIX=/it's here", cwd=sources).succeeded()
    shutil.copytree(tmp_path / "it's here", tmp_path / "moved", symlinks=True)
    make("uninstall", f"PREFIX={tmp_path}/it's here", cwd=sources).succeeded()
    assert [path for path in (tmp_path / "it's here").rglob("*") if not path.is_dir()] == []
    shutil.rmtree(sources)

    programs = tmp_path / "moved/bin"
    name, blas, mpi = execute([programs / "train_qwen", "--version"]).succeeded().stdout.splitlines()
    assert name.startswith(f"{sources.name.replace('-', ' ')} (commit {git(origin, 'rev-parse', 'HEAD')[:12]})")
    assert "OpenBLAS" in blas
    assert "MPI" in mpi
    run_demo_job(programs / "train_qwen-finetune", tiny_model(), tmp_path)
    tokenize = [programs / "train_qwen-tokenize", "--model", tiny_model(), ROOT / "scripts/demo_chats/val.jsonl"]
    report, track = [programs / "train_qwen-report", "out"], [programs / "train_qwen-track", "mlflow", "--help"]
    for command in ([*tokenize, "--out", "shards"], report, track):
        execute(command, cwd=tmp_path, env=OFFLINE).succeeded()
    assert list(tmp_path.glob("shards/train_*.bin"))
    assert (tmp_path / "out/report.png").exists()
