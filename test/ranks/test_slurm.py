"""scripts/finetune.sbatch under a real Slurm, on two hosts with two mock GPUs each."""

import contextlib
import os
import re
import shutil
import stat
import sys

import pytest
from kill_and_resume import wait_until
from trainer import ROOT, Run, execute, started

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))), reason="Slurm is not installed"
)

SETTINGS = """
ClusterName=test
SlurmctldHost=host1(10.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmctldLogFile={folder}/controller.log
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
TmpFS={folder}/tmp
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
GresTypes=gpu
NodeName=host[1-2] NodeAddr=10.0.0.[1-2] CPUs=16 RealMemory=1000 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def slurm(hosts, tmp_path_factory):
    """slurm(command...) runs on the first host. The daemons listen only inside the two namespaces."""
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # v2 would need systemd
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1] Flags=nvidia_gpu_env\n")
    for gpu in (0, 1):
        (folder / f"gpu{gpu}").symlink_to(("/dev/null", "/dev/zero")[gpu])
    (folder / "munge.key").write_bytes(os.urandom(64))
    (folder / "munge.key").chmod(stat.S_IRUSR)
    env = {"SLURM_CONF": str(folder / "slurm.conf"), "PYTHON": sys.executable, "MOCK": "gpus_of_slurm"}
    env |= {"FINETUNE": str(ROOT / "scripts/finetune.sh"), "TMPDIR": str(folder / "tmp")}
    (folder / "tmp").mkdir()

    def run(*command):
        return execute(hosts.on(0, *command), timeout=300, cwd=folder, env=env).succeeded().stdout.strip()

    munge = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    own_tmp = 'mount -t tmpfs none "$TMPDIR" && mount -t tmpfs none /dev/shm && exec "$0" -D'  # in its own namespace
    with contextlib.ExitStack() as daemons:
        daemons.enter_context(started(["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *munge]))
        wait_until((folder / "munge.socket").exists, "munge")
        for host, daemon in ((0, "slurmctld"), (0, "slurmd"), (1, "slurmd")):
            daemons.enter_context(started(hosts.on(host, "sh", "-c", own_tmp, daemon), env=env))
        run("sh", "-c", "until sinfo --noheader --format='%D %T' | grep -qx '2 idle'; do sleep 0.5; done")
        yield run


def test_a_job_stops_at_its_signal_and_goes_on_with_one_gpu_a_task(slurm, gpus, cpu_bf16, tmp_path):
    out, log = tmp_path / "out", tmp_path / "job.log"
    sbatch = ["sbatch", "--parsable", "--ntasks-per-node=2", "--gpus-per-node=2", f"--output={log}"]
    flags = ["--tokens", 64, "--batch", 4, "--lr", 1e-3, "--schedule", "constant", "--warmup", 0]
    job = [ROOT / "scripts/finetune.sbatch", gpus.model, gpus.shards(), "--trainer", gpus.program, "--out", out, *flags]

    number = slurm(*sbatch, *job, "--steps", 20000)
    wait_until(lambda: log.exists() and re.search("step +1/|rror|rank \\d", log.read_text()), "the first step")
    slurm("scancel", "--signal=USR1", number)  # as the script's --signal does, near the time limit
    slurm("sh", "-c", "while squeue --noheader | grep -q .; do sleep 0.5; done")
    stopped = re.search(r"stopped after step (\d+) by a signal", first := log.read_text())
    assert stopped and "state split over 2 of 4 ranks" in first and "warning" not in first, first

    steps = int(stopped[1]) + 2
    slurm(*sbatch, "--wait", "--gpus-per-task=1", *job, "--steps", steps)
    assert re.search("(?s)a GPU of its own.*resumed from", second := log.read_text()[len(first) :]), second
    undisturbed = cpu_bf16.train(*flags[2:], "--steps", steps, "--shard-ranks", 2, ranks=4)
    assert Run([], 0, "", "", out).series("loss") == undisturbed.series("loss")
