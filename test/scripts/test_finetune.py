"""scripts/finetune.sh and the Slurm example."""

import json
import os
import re
import shutil
import sys

import pytest
from trainer import ROOT, Run, execute

CHATS = ROOT / "scripts/demo_chats/val.jsonl"
AWKWARD = """it's "my" $file"""


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def finetune(cpu, tmp_path):
    """In an empty folder and without the hub. Programs in that folder come first on PATH."""

    def run(*words, start=(ROOT / "scripts/finetune.sh",), trainer=cpu.program, **env):
        env |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub"), "PYTHON": sys.executable}
        env |= {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        return execute([*start, *words, "--trainer", trainer], cwd=tmp_path, env=env)

    return run


def test_spaces_and_quotes_reach_the_tokenizer_and_every_rank(finetune, cpu, tmp_path):
    model, chats, out = (f"{AWKWARD} {name}" for name in ("model", "chats.jsonl", "out"))
    shutil.copytree(cpu.model, tmp_path / model)
    shutil.copy(CHATS, tmp_path / chats)
    finished = finetune(model, chats, "--val", chats, "--ranks=2", "--out", out, "--tokens", 200, "--steps=2")
    run = Run(**vars(finished.succeeded()), out=tmp_path / out)
    assert "2 ranks" in run.stdout
    assert (len(run.series("loss")), len(run.series("val_loss"))) == (2, 1)
    assert (run.out / "model/model.safetensors").exists()


def test_shards_are_reused_only_while_they_are_valid(finetune, model_copy, tmp_path):
    model, chats = model_copy(), shutil.copy(CHATS, tmp_path / "chats.jsonl")

    def reuses(*flags):
        return "Reusing" in finetune(model, chats, "--plan", *flags).succeeded().stdout

    assert not reuses()
    chats.touch()
    assert reuses("--lr", 1, "--seed", 1)
    (shard,) = tmp_path.glob("data/*/train_*.bin")
    shard.write_bytes(shard.read_bytes()[::-1])
    assert not reuses()
    assert not reuses("--tokens", 4096)
    chats.write_text(chats.read_text().replace("Ahoy", "Yoha"))
    assert not reuses()
    (model / "chat_template.jinja").write_text("{# changed #}" + (model / "chat_template.jinja").read_text())
    assert not reuses()
    assert "Tokenizing" not in finetune(model, shard.parent, "--plan").succeeded().stdout


def test_names_on_the_hub_are_found_in_its_cache(finetune, cpu, tmp_path):
    for repository, fill in [
        ("models--me--tiny", lambda folder: shutil.copytree(cpu.model, folder, dirs_exist_ok=True)),
        ("datasets--me--chats", lambda folder: shutil.copy(CHATS, folder / "train.jsonl")),
    ]:
        for folder in ("refs", f"snapshots/{'a' * 40}"):
            (tmp_path / "hub" / repository / folder).mkdir(parents=True)
        (tmp_path / "hub" / repository / "refs/main").write_text("a" * 40)
        fill(tmp_path / "hub" / repository / "snapshots" / ("a" * 40))
    assert "data: 8 examples" in finetune("me/tiny", "me/chats", "--steps", 0).succeeded().stdout
    assert (tmp_path / "out/model/model.safetensors").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["me/tiny", CHATS, "--epohcs", 2], "Did you mean --epochs"),  # before any download
        (["./absent", CHATS], "MODEL: expected a folder, or a name on the hub"),
        ([None, "some/absent.jsonl"], "absent.jsonl: no such file"),
        ([None, CHATS, "--data", "x"], "--data: the model and the data come first"),
        ([None, CHATS, "--launcher", "absent -n 2"], "found no absent"),
        ([None, ROOT / "Makefile"], "Makefile"),
    ],
)
def test_bad_input_gets_one_message(finetune, cpu, tmp_path, words, message):
    finished = finetune(words[0] or cpu.model, *words[1:])
    assert finished.status == 2, str(finished)
    assert re.fullmatch(f"error: .*{message}.*\n", finished.stderr)
    assert not (tmp_path / "out").exists()


def test_the_cuda_build_gets_one_rank_a_gpu(finetune, cpu, tmp_path):
    """With stand-ins for the trainer, the driver and mpirun."""
    (tmp_path / "cuda.c").write_text(
        "int cuInit(int f) { return f; } int cuDeviceGetCount(int *n) { return !(*n = 5); }"
    )
    execute(["cc", "-shared", "-fPIC", "cuda.c", "-o", "libcuda.so.1"], cwd=tmp_path).succeeded()
    script(tmp_path / "mpirun", 'echo "launched $1 $2"; exit 7')
    trainer = script(tmp_path / "trainer", "echo cuBLASLt 13")
    finished = finetune(cpu.model, cpu.shards(), trainer=trainer, LD_LIBRARY_PATH=str(tmp_path))
    assert (finished.status, finished.stdout.splitlines()[-1]) == (7, "launched -np 5")


def test_the_slurm_example_launches_through_srun_and_resumes(finetune, cpu, tmp_path):
    """With a stand-in for srun, which starts two ranks."""
    script(tmp_path / "srun", 'while [ "${1#--}" != "$1" ]; do shift; done; exec mpirun -np 2 "$@"')
    (tmp_path / "scripts").symlink_to(ROOT / "scripts")
    spooled = shutil.copy(ROOT / "scripts/finetune.sbatch", tmp_path / "slurm_script")  # as sbatch does
    words = (cpu.model, cpu.shards(), "--tokens", 64, "--steps", 2, "--out", AWKWARD)
    assert "2 ranks" in finetune(*words, "--time-limit", 1e-9, start=[spooled]).succeeded().stdout
    finetune(*words, start=[spooled]).succeeded()
    records = map(json.loads, (tmp_path / AWKWARD / "metrics.jsonl").read_text().splitlines())
    assert [record.get("step", "resumed") for record in records] == [1, "resumed", 2]
