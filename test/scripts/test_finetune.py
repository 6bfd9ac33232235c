"""scripts/finetune.sh and the Slurm example."""

import json
import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import step_size
from finetune import count_ranks
from helpers import SMALL
from trainer import ROOT, Run, execute, random_rows, started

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
    assert (len(run.series("loss")), len(run.series("val_loss"))) == (2, 2)
    assert (run.out / "model/model.safetensors").exists()


def test_pairs_get_packs_that_hold_both_members(finetune, cpu, tmp_path):
    pair = {"prompt": "Q? " * 150, "chosen": "Yes.", "rejected": "No."}
    (tmp_path / "prefs.jsonl").write_text(json.dumps(pair))
    run = Run(**vars(finetune(cpu.model, "--pairs", "prefs.jsonl").succeeded()), out=tmp_path / "out")
    assert run.series("pairs") == [1] and run.series("tokens")[0] > step_size.SMALLEST_PACK
    assert "Add --pairs" in finetune(cpu.model, "prefs.jsonl", "--objective", "orpo").stderr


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
        ([None, CHATS, "--track", "paper"], "--track: invalid choice"),
        ([None, CHATS, "--track", "wandb", "--eval-only"], "writes none unless"),
        ([None, CHATS, "--keep-best"], "--keep-best needs validation data"),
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
    trainer = script(tmp_path / "trainer", "echo cuBLASLt 13; echo {}")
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
    assert [record.get("step", "resumed") for record in records if "finished" not in record] == [1, "resumed", 2]
    assert "== env " in finetune(*words, "--launcher", "env", start=[spooled]).succeeded().stdout


def test_small_data_gets_many_steps_and_a_resumed_run_keeps_its_own(finetune, cpu, tmp_path):
    data = cpu.shards(random_rows([100] * 600, SMALL.vocabulary))

    def chosen(*flags):
        stdout = finetune(cpu.model, data, *flags).succeeded().stdout
        return "".join(re.findall(r"== The data is small.*: (.*)", stdout)), re.search(r"(\d+ steps.*?) \|", stdout)[1]

    of_8 = ("--plan", "--world", 8)
    assert chosen(*of_8) == ("--tokens 512 --batch 2 (of 8 ranks, 6 will have no pack)", "60 steps at --batch 2")
    assert chosen(*of_8, "--batch", 8) == ("--tokens 512", "15 steps at --batch 8")
    assert chosen(*of_8, "--tokens=128") == ("", "75 steps at --batch 8")
    assert chosen(*of_8, "--tokens", 8192, "--batch", 8) == ("", "1 steps at --batch 8")

    (tmp_path / "flags.json").write_text('{"tokens": 256, "world": 8, "plan": true}')
    assert chosen("--config", "flags.json") == ("--batch 4 (of 8 ranks, 4 will have no pack)", "75 steps at --batch 4")

    one_step = ("--resume", "--time-limit", 1e-9)
    assert chosen(*one_step) == ("--tokens 1152 --batch 1", "55 steps at --batch 1")
    assert chosen(*one_step, "--ranks", 2) == ("", "55 steps at --batch 1")
    shutil.rmtree(tmp_path / "out/checkpoints")  # as if it had been killed before the first
    assert chosen(*one_step, "--ranks", 2) == ("", "55 steps at --batch 1")


@pytest.mark.parametrize(
    ("data_tokens", "longest", "expected"),
    [
        (2_000, 90, (512, 1)),
        (800_000, 1_500, (1920, 8)),
        (800_000, 5_000, (5248, 3)),  # one long example
        (3_300_000, 8_192, (8192, 8)),  # the defaults, from 50 steps on
    ],
)
def test_a_pack_shrinks_down_to_the_longest_example_and_then_the_batch_does(data_tokens, longest, expected):
    assert step_size.choose(data_tokens, longest, ranks=8, tokens=None, batch=None) == expected


def test_a_pack_holds_the_longest_validation_example_too(cpu):
    data = cpu.shards(val=random_rows([700], SMALL.vocabulary))
    assert step_size.for_shards(data, ranks=1, tokens=None, batch=None) == (768, 1)


def test_a_launchers_ranks_are_counted(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "32")
    launchers = ["", "mpirun -np 16 --hostfile h", "srun -n4", "srun --ntasks=6", "srun --ntasks-per-node 8"]
    assert [count_ranks(launcher.split()) for launcher in launchers] == [1, 16, 4, 6, 32]


def descendants(process):
    children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
    return children + [below for child in children for below in descendants(child)]


def is_alive(process):
    try:
        return "zombie" not in Path(f"/proc/{process}/status").read_text()
    except OSError:
        return False


def test_sigterm_leaves_no_tokenizer_running(cpu, tmp_path):
    (tmp_path / "chats.jsonl").write_text(CHATS.read_text() * 20_000)
    command = [ROOT / "scripts/finetune.sh", cpu.model, "chats.jsonl", "--workers", 2, "--trainer", cpu.program]
    with started(command, cwd=tmp_path, env={"PYTHON": sys.executable}) as process:
        assert "Tokenizing" in process.stdout.readline()
        while len(family := descendants(process.pid)) < 3:
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
        process.communicate()  # until the last of them has closed its output
    assert not list(tmp_path.glob("data/*/train_*.bin"))  # so they did not just come to their end
    while any(map(is_alive, family)):
        time.sleep(0.05)


def test_escape_codes_in_a_name_are_spelled_out(finetune, cpu, tmp_path):
    name = "a\x1b[2Jb"
    trained, refused = finetune(cpu.model, CHATS, "--shards", name, "--plan"), finetune(name, CHATS)
    headings = "".join(line for line in trained.succeeded().stdout.splitlines() if line.startswith("=="))
    for text in (headings, refused.stderr):
        assert "\x1b" not in text
        assert r"a\x1b[2Jb" in text
