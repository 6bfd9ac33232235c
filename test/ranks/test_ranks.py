"""Several ranks under mpirun learn what one rank learns."""

import functools
import math
import re
from pathlib import Path

import pytest
import reference
from helpers import ROWS, SMALL, assert_tensors_close, read_tensors
from trainer import ROOT, SETTINGS, count_targets, execute, random_rows, under_mpirun

# A pack each. Most have no target, so in every step some rank has no supervised token, and the last step is short.
UNEVEN_ROWS = [
    row if i % 3 == 0 else row | {"labels": [-100] * len(row["labels"])}
    for i, row in enumerate(random_rows(range(33, 46), SMALL.vocabulary))
]


@pytest.fixture(scope="module")
def train_on(cpu_build, tiny_model, tmp_path_factory):
    def train(*flags, ranks=None, tied=False, precision="fp32"):
        dump = tmp_path_factory.mktemp("dump") / "gradients.safetensors"
        model = tiny_model(layers=3, tied=tied, dtype="F32", files=2)
        flags += ("--epochs", 2, "--batch", 8, "--lr", 1e-3, "--eps", 1e-5, "--dump-grads", dump)
        run = cpu_build(precision).train(*flags, model=model, rows=UNEVEN_ROWS, val=ROWS[:5], ranks=ranks)
        return run, read_tensors(dump)

    return train


@pytest.fixture(scope="module")
def one_rank(train_on):
    return functools.cache(train_on)


@pytest.mark.parametrize(
    ("ranks", "shard_ranks", "tied"),
    [(2, 2, True), (3, 3, False), (8, 8, False), (4, 2, False), (4, 2, True), (2, 1, True)],
)
def test_ranks_agree_with_one(train_on, one_rank, ranks, shard_ranks, tied):
    alone, gradients = one_rank(tied=tied)
    run, found = train_on("--shard-ranks", shard_ranks, ranks=ranks, tied=tied)
    assert len(alone.series("loss")) == 4
    for key in ("step", "tokens", "supervised_tokens", "lr"):
        assert run.series(key) == alone.series(key)
    for key in ("loss", "val_loss", "grad_norm"):
        assert run.series(key) == pytest.approx(alone.series(key), rel=1e-5)
    assert_tensors_close(found, gradients, 1e-5)
    assert_tensors_close(read_tensors(run.out / "model"), read_tensors(alone.out / "model"), 1e-5)


@pytest.mark.parametrize(("ranks", "shard_ranks"), [(3, 3), (4, 2)])
def test_bf16_ranks_differ_from_one_by_rounding_alone_and_repeat_their_bits(train_on, one_rank, ranks, shard_ranks):
    alone, gradients = one_rank(precision="bf16")
    (run, found), (again, _) = (train_on("--shard-ranks", shard_ranks, ranks=ranks, precision="bf16") for _ in "12")
    assert run.series("loss")[0] == pytest.approx(alone.series("loss")[0], abs=1e-6)  # the weights are still the same
    assert run.series("loss") == pytest.approx(alone.series("loss"), rel=2**-8)
    assert_tensors_close(found, gradients, 2**-6)  # up to 8 stochastic roundings of 2^-8 each, on either side
    assert again.series("grad_norm") == run.series("grad_norm")
    assert_tensors_close(read_tensors(again.out / "model"), read_tensors(run.out / "model"), 0)


def test_three_rows_on_eight_ranks_and_a_prime_number_of_validation_rows(cpu):
    rows, val = random_rows([40, 50, 60], SMALL.vocabulary), random_rows(range(33, 44), SMALL.vocabulary, seed=1)
    run = cpu.train("--lr", 0, rows=rows, val=val, ranks=8)
    model = reference.load_model(cpu.model)
    assert run.series("supervised_tokens") == [count_targets(rows)]
    assert run.series("loss") == pytest.approx([reference.mean_loss(model, rows)], abs=1e-5)
    assert run.series("val_loss")[-1] == pytest.approx(reference.mean_loss(model, val), abs=1e-5)


def test_a_step_without_a_supervised_token_does_no_harm(cpu):
    run = cpu.train("--lr", 1e-3, rows=UNEVEN_ROWS[:3], val=ROWS[:2])
    assert run.series("supervised_tokens").count(0) == 2
    assert all(math.isfinite(value) for line in run.metrics for value in line.values())
    assert all(weight.isfinite().all() for weight in read_tensors(run.out / "model").values())


def test_the_default_batch_is_the_rank_count_and_only_one_rank_prints(cpu):
    run, alone = cpu.train(ranks=2), cpu.train("--batch", 2)
    assert run.series("tokens") == alone.series("tokens")
    lines = [line for line in run.stdout.splitlines() if line.strip()]
    assert len(set(lines)) == len(lines)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="this kernel does not count a process's reads")
def test_a_rank_reads_only_its_share(cpu, tiny_model, tmp_path):
    """The kernel adds the bytes that a child has read to the count of the shell that waited for it."""
    model = tiny_model(multimodal=False, hidden=256, ffn=4096, vocabulary=8192, dtype="F32", files=3)
    counting_shell = ["sh", "-c", '"$@" && cat /proc/$$/io >"$0.$$"', tmp_path / "io"]
    command = cpu.command("--steps", 0, model=model, out=tmp_path / "out")
    execute(under_mpirun([*counting_shell, *command], 4)).succeeded()
    model_bytes = sum(file.stat().st_size for file in model.glob("*.safetensors"))
    shares = [int(re.search(r"rchar: (\d+)", file.read_text())[1]) / model_bytes for file in tmp_path.glob("io.*")]
    assert len(shares) == 4
    assert all(0.24 < share < 0.30 for share in shares), shares


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_self_check_passes_with_no_model(cpu, tmp_path, ranks):
    finished = execute(under_mpirun([cpu.program, "--self-check"], ranks), cwd=tmp_path).succeeded()
    for subject in ("all-gather", "all-to-all", "gradient", "GB/s", "wait"):
        assert subject in finished.stdout
    assert list(tmp_path.iterdir()) == []
    block = finished.stdout.partition("paste from here")[2]
    for subject in ("train_qwen 0.", "Open MPI", f"rank {ranks - 1}: ", "collectives: MPI", "GB/s", "gradients"):
        assert subject in block
    assert block.endswith("self-check passed\n")


@pytest.mark.parametrize("mode", ["--plan", "--bench"])
def test_a_network_rate_for_one_node_gets_a_warning(cpu, mode):
    """12 ranks are taken for one node, since 8 does not divide them."""
    flags = (mode, "--steps", 1, "--world", 12, "--network-gbs", 45)
    assert "--network-gbs has no effect" in cpu.train(*flags).stderr
    assert "--network-gbs" not in cpu.train(*flags, "--node-ranks", 4).stderr


def test_the_readmes_flags_start_the_ranks_in_a_slurm_job_of_one_task(cpu):
    mpirun = re.search(r"`(mpirun --.*?)`", (ROOT / "README.md").read_text())[1].split()
    job = ["SLURM_JOBID=1", "SLURM_NODELIST=localhost", "SLURM_TASKS_PER_NODE=1", "SLURM_JOB_CPUS_PER_NODE=1"]
    bare = ["env", *(f"--unset={name}" for name in SETTINGS), *job]
    assert "| 8 ranks" in execute([*bare, *mpirun, cpu.program, "--plan", "--model", cpu.model]).succeeded().stdout


def test_a_rank_that_starts_late_is_reported_and_waited_for(cpu, tmp_path):
    """Rank 1 starts only once rank 0 has spoken."""
    late = (
        'if [ $OMPI_COMM_WORLD_RANK = 0 ]; then exec 2>"$0"; else until [ -s "$0" ]; do sleep 0.1; done; fi; exec "$@"'
    )
    command = ["mpirun", "-np", 2, "sh", "-c", late, tmp_path / "log", cpu.program, "--version"]
    execute(command, timeout=60, env={"TRAIN_QWEN_LINK_SECONDS": "2"}).succeeded()
    assert re.fullmatch(r"warning: \S+: MPI has waited 2 s .*oob_tcp_if_include.*\n", (tmp_path / "log").read_text())
