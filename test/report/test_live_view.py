"""GPU health, against a mock of NVML, and progress. The CPU build has no GPU, so idle_run.c stands in for it."""

import contextlib
import os
import pty
import re
import shlex

import pytest
from helpers import build
from trainer import ROOT, Run, execute, under_mpirun

HEALTHY = "1700 0x4 12"  # at its power cap, with errors that were corrected before the run


@pytest.fixture(scope="module")
def idle_run(build_folder):
    return build(build_folder, "fp32", f"{build_folder}/cpu-fp32/test/report/idle_run") / "test/report/idle_run"


@pytest.fixture(scope="module")
def run_on(idle_run, tmp_path_factory):
    """run_on(gpu, ...) has a rank for each GPU, described as mock_nvml.c wants it; NVML cannot find a None."""
    library = tmp_path_factory.mktemp("nvml")
    execute(
        ["cc", "-shared", "-fPIC", ROOT / "test/report/mock_nvml.c", "-o", library / "libnvidia-ml.so.1"]
    ).succeeded()

    def run(*gpus, steps):
        out = tmp_path_factory.mktemp("out")
        env = {f"GPU_{rank + 1}": gpu for rank, gpu in enumerate(gpus) if gpu}
        env["LD_LIBRARY_PATH"] = f"{library}:{os.environ.get('LD_LIBRARY_PATH', '')}"
        command = under_mpirun([idle_run, out / "metrics.jsonl", steps], len(gpus) if len(gpus) > 1 else None)
        return Run(**vars(execute(command, env=env).succeeded()), out=out)

    return run


def test_each_step_has_every_ranks_figures_and_healthy_gpus_get_no_warning(run_on):
    run = run_on(HEALTHY, None, "1500 0x4", "mute", steps=12)
    first = {"power_w": 601, "temperature_c": 71, "clock_mhz": 1700, "memory_gib": 60, "throttle": ["power_cap"]}
    first |= {"ecc_corrected": 12, "ecc_uncorrected": 0}
    third = first | {"power_w": 603, "temperature_c": 73, "clock_mhz": 1500, "ecc_corrected": 0}
    assert run.series("gpus") == [[first, None, third, dict.fromkeys(first) | {"throttle": []}]] * 12
    assert run.stderr == ""


def test_heat_lag_and_ecc_errors_are_each_told_once(run_on):
    run = run_on("1700 0 0 0 2", "1650 0x24", "1100 0x4", "1700 0 5 3", steps=14)
    warnings = re.findall(r"warning: step \d+: the GPU of rank (\d) \(0000:0(\d):00.0 on \S+\) (.*?)\. ", run.stderr)
    assert sorted((rank, bus, re.sub(r"\d+ new", "new", text)) for rank, bus, text in warnings) == [
        ("0", "1", "reports 2 uncorrected ECC errors since its driver was loaded"),
        ("1", "2", "throttles for heat, at 72 C and 1650 MHz"),
        ("2", "3", "lags the others, at 1100 MHz against 1700, and all wait for it"),
        ("3", "4", "reports new corrected ECC errors"),
    ]
    assert run.series("gpus")[-1][1]["throttle"] == ["power_cap", "sw_thermal"]


def test_a_step_does_not_wait_for_the_sensors(run_on):
    run = run_on(HEALTHY, steps=3)
    assert (len(run.series("gpus")), run.stderr) == (3, "")  # the mock complains of a call from the main thread


def test_nothing_is_said_without_a_gpu_to_read(run_on, cpu):
    for run in (run_on(None, steps=1), cpu.train("--steps", 1)):
        assert (len(run.series("loss")), run.series("gpus"), run.stderr) == (1, [], "")


def on_terminal(command):
    """What a terminal gets from a shell's command line."""
    reader, writer = pty.openpty()
    execute(["sh", "-c", f"exec >{os.ttyname(writer)}; {command}"], env={"TERM": "xterm"}).succeeded()
    os.close(writer)
    shown = b""
    with contextlib.suppress(OSError):  # how a terminal's output ends
        while block := os.read(reader, 4096):
            shown += block
    os.close(reader)
    return shown.decode()


def test_on_a_terminal_a_bar_is_redrawn_and_then_erased(idle_run):
    shown = on_terminal(f"{shlex.quote(str(idle_run))} - 8")
    assert re.fullmatch(r"(sleeping \[=+ +\] \d\d% \| 0:00:\d\d left\x1b\[K\r){3}\x1b\[Kawake\r+\n", shown), shown


def test_a_log_gets_plain_lines_although_mpirun_gives_the_ranks_a_terminal(idle_run, tmp_path):
    log = tmp_path / "log"
    assert on_terminal(f"mpirun -np 2 {shlex.quote(str(idle_run))} - 25 >{shlex.quote(str(log))}") == ""
    assert log.read_text() == "sleeping: 64% | 0:00:02 left\nawake\n"
