"""A signal saves at the next step and ends the run with status 0."""

import contextlib
import os
import signal

import pytest
from helpers import ROWS
from jobs import ENDLESS, running
from kill_and_resume import has_ended, rank_processes, saved_steps, wait_until


def assert_saved_its_last_step(run):
    assert run.status == 0, str(run)
    steps = run.series("step")
    assert steps == list(range(1, len(steps) + 1))
    assert saved_steps(run.out) == [steps[-1]]
    assert not (run.out / "model").exists()


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGTERM", "SIGINT", "SIGHUP"])
def test_one_process_saves_and_exits(cpu, tmp_path, name):
    with running(["env", "--default-signal", *cpu.command(*ENDLESS, out=tmp_path)], tmp_path) as job:
        job.process.send_signal(signal.Signals[name])
        run = job.finish()
    assert_saved_its_last_step(run)
    step = saved_steps(tmp_path)[0]
    assert f"stopped after step {step} by a signal" in run.stdout
    assert cpu.train("--resume", "--time-limit", 1e-9, out=tmp_path).series("resumed_from") == [step]


@pytest.mark.parametrize(("name", "rank"), [("SIGUSR1", None), ("SIGUSR1", 2), ("SIGTERM", 1)])
def test_a_signal_to_mpirun_or_to_any_one_rank_stops_all(cpu, tmp_path, name, rank):
    with running(cpu.command(*ENDLESS, out=tmp_path, ranks=3), tmp_path) as job:
        os.kill(job.process.pid if rank is None else rank_processes(job.process)[rank], signal.Signals[name])
        assert_saved_its_last_step(job.finish())


def test_sigterm_to_mpirun_saves_if_it_leaves_the_time(cpu, tmp_path):
    """mpirun waits that long before it passes SIGTERM on, and as long again before SIGKILL. Meanwhile it reads no
    output, so the steps here are long enough that their lines do not fill the terminal's buffer."""
    settings = {"OMPI_MCA_odls_base_sigkill_timeout": "3"}
    command = cpu.command("--steps", 2000, "--batch", 16, rows=ROWS * 16, out=tmp_path, ranks=2)
    with running(command, tmp_path, settings) as job:
        job.process.terminate()
        run = job.finish()
    assert saved_steps(tmp_path) == run.series("step")[-1:]


def test_ranks_do_not_outlive_a_killed_mpirun(cpu, tmp_path):
    settings = {"OMPI_MCA_btl_vader_backing_directory": str(tmp_path)}
    with running(cpu.command(*ENDLESS, out=tmp_path / "out", ranks=2), tmp_path / "out", settings) as job:
        ranks = rank_processes(job.process).values()
        assert len(ranks) == 2
        job.process.kill()
        try:
            wait_until(lambda: all(map(has_ended, ranks)), "the ranks to end")
        finally:
            for process in ranks:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)


def test_ctrl_c_saves_although_it_has_ended_the_reader_of_the_output(cpu, tmp_path):
    with running(cpu.command(*ENDLESS, out=tmp_path), tmp_path) as job:
        job.process.stdout.close()
        job.process.send_signal(signal.SIGINT)
        assert job.process.wait(60) == 0
    assert len(saved_steps(tmp_path)) == 1


def test_a_second_ctrl_c_stops_at_once(cpu, tmp_path):
    long_steps = cpu.command("--steps", 2, "--batch", 1000, rows=ROWS * 200, out=tmp_path)
    with running(long_steps, tmp_path, steps=0) as job:
        job.process.send_signal(signal.SIGINT)
        assert "second Ctrl-C" in job.process.stderr.readline() + job.process.stderr.readline()
        job.process.send_signal(signal.SIGINT)
        assert job.process.wait(60) == -signal.SIGINT


def test_under_nohup_a_hang_up_changes_nothing(cpu, tmp_path):
    with running(["nohup", *cpu.command("--steps", 20, out=tmp_path)], tmp_path) as job:
        job.process.send_signal(signal.SIGHUP)
        assert job.finish().series("step")[-1] == 20
    assert (tmp_path / "model").exists()
