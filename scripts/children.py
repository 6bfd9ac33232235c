"""The programs that finetune.sh starts. None outlives it."""

import ctypes
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from chatdata.errors import printable

PR_SET_PDEATHSIG = 1  # of <linux/prctl.h>
PASSED_ON = {signal.SIGUSR1, signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
TRACKER_PATIENCE_SECONDS = 120


def start(command: list[str], **options: Any) -> "subprocess.Popen[bytes]":
    """The child gets SIGTERM when this process ends, however that comes about."""
    prctl = ctypes.CDLL(None).prctl

    def prepare() -> None:
        prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

    return subprocess.Popen(command, preexec_fn=prepare, **options)


def run(command: list[str], **options: Any) -> int:
    with start(command, **options) as child:
        return child.wait()


def stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def run_tracked(training: list[str], env: Mapping[str, str], tracking: list[str], metrics: Path) -> int:
    """Returns the training's exit status, whatever becomes of the tracking. It waits for both, since a job or a
    container that ended with the training would take the last steps along."""
    earlier = stamp(metrics)  # may be another run's, until the trainer has made --out its own
    signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
    trainer, tracker = start(training, env=env), None
    while trainer.returncode is None:
        received = signal.sigtimedwait(PASSED_ON, 0.2)
        if received and received.si_pid:  # a terminal's signal has no sender, and has reached the trainer already
            trainer.send_signal(received.si_signo)
        trainer.poll()
        if not tracker and stamp(metrics) not in (earlier, None):
            tracker = start(tracking, stdin=subprocess.DEVNULL, start_new_session=True)  # out of Ctrl-C's reach
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)
    try:
        if tracker:
            tracker.wait(TRACKER_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        print(
            printable(f"warning: the tracker is behind. To send the rest, run: {' '.join(tracking)}"), file=sys.stderr
        )
    return trainer.returncode if trainer.returncode >= 0 else 128 - trainer.returncode
