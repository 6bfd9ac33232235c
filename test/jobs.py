"""Runs that a test acts on while they last."""

import contextlib
import subprocess
from dataclasses import dataclass
from pathlib import Path

from kill_and_resume import wait_until
from trainer import Run, started

ENDLESS = ("--steps", 20000)


@dataclass
class Job:
    process: subprocess.Popen
    out: Path

    def finish(self, timeout=60):
        stdout, stderr = self.process.communicate(timeout=timeout)
        return Run(self.process.args, self.process.returncode, stdout, stderr, self.out)


@contextlib.contextmanager
def running(command, out, env=None, steps=1):
    """A Job that has begun to train, and has done that many steps."""
    metrics = out / "metrics.jsonl"
    with started(command, env=env) as process:
        job = Job(process, out)

        def is_under_way():
            assert process.poll() is None, str(job.finish())
            return metrics.exists() and metrics.read_text().count('"loss"') >= steps

        wait_until(is_under_way, "the run to start")
        yield job
