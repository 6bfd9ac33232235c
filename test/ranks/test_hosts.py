"""Runs over two hosts, and over a cable that fails."""

import re

from helpers import assert_tensors_close, read_tensors
from kill_and_resume import wait_until
from trainer import Run, execute, started

TRAINING = ("--steps", 3, "--lr", 1e-3)


def test_two_hosts_learn_what_one_does(cpu, hosts, tmp_path):
    out = tmp_path / "out"
    run = Run(**vars(execute(hosts.mpirun(cpu.command(*TRAINING, out=out), 2)).succeeded()), out=out)
    assert "state split over 2 of 4 ranks" in run.stdout  # a host's ranks, unasked
    on_one = cpu.train(*TRAINING, "--shard-ranks", 2, ranks=4)
    assert len(run.series("loss")) == 3
    assert run.series("loss") == on_one.series("loss")
    assert_tensors_close(read_tensors(out / "model"), read_tensors(on_one.out / "model"), 0)


def test_a_cut_cable_ends_every_rank_with_a_message(cpu, hosts, tmp_path):
    """mpirun cannot hear the far host any more, so each rank's words and status go into a file."""
    logged = [
        "sh",
        "-c",
        'trap : TERM; exec 2>"$0$OMPI_COMM_WORLD_RANK"; "$@"; echo "status $?" >&2',
        tmp_path / "rank",
    ]
    command = cpu.command("--steps", 100000, "--collective-timeout", 8, out=tmp_path / "out")
    logs, metrics = [tmp_path / f"rank{rank}" for rank in range(4)], tmp_path / "out/metrics.jsonl"
    patient = {"OMPI_MCA_odls_base_sigkill_timeout": "3"}  # or the first rank to end takes its neighbour along
    with started(hosts.mpirun(["-x", "TRAIN_QWEN_LINK_SECONDS=6", *logged, *command], 2), env=patient):
        wait_until(lambda: metrics.exists() and "loss" in metrics.read_text(), "the first step")
        hosts.ip(1, "link", "set", "cable", "down")
        wait_until(lambda: all("status" in log.read_text() for log in logs), "every rank to end")
    for rank, log in enumerate(logs):
        warning = rf"warning: rank {rank}: .*no progress.*NCCL_SOCKET_IFNAME"
        assert re.search(rf"(?s){warning}.*\nrank {rank}: .*no progress.*--resume.*\nstatus 1\n", log.read_text())


def test_an_interface_that_leads_nowhere_is_named_at_the_start(cpu, hosts, tmp_path):
    """Both hosts have one in the same subnet, as with Docker's bridge, and what is sent there is lost."""
    for host in (0, 1):
        hosts.ip(host, "link", "add", "bridge0", "type", "veth", "peer", "name", "nowhere")
        hosts.ip(host, "address", "add", f"172.17.0.{host + 1}/24", "dev", "bridge0")
        hosts.ip(host, "link", "set", "nowhere", "up")
        hosts.ip(host, "link", "set", "bridge0", "up", "arp", "off")
    command = ["-x", "TRAIN_QWEN_LINK_SECONDS=2", *cpu.command(out=tmp_path / "out")]
    failed = execute(hosts.mpirun(command, 1, "bridge0"), timeout=120)
    assert failed.status == 1
    assert re.search("MPI's first exchange has not ended.*OMPI_MCA_btl_tcp_if_include", failed.stderr), str(failed)
