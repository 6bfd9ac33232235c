"""scripts/report.sh."""

import json
import sys

import pytest
import report
from helpers import PAIRS, ROWS
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from trainer import ROOT, started


def step_line(step, loss=1.0, clocks=()):
    gpu = {"power_w": 600, "temperature_c": 80, "memory_gib": None}
    gpus = [clock and gpu | {"clock_mhz": clock, "throttle": ["hw_thermal"] * (clock < 1000)} for clock in clocks]
    return (
        json.dumps({"step": step, "loss": loss, "grad_norm": 1, "lr": 0, "tokens_per_second": 9, "gpus": gpus}) + "\n"
    )


def events(folder, tag):
    return [(event.step, event.value) for event in EventAccumulator(str(folder / "tensorboard")).Reload().Scalars(tag)]


def panels(*folders):
    runs = [report.Run(folder) for folder in folders]
    for run in runs:
        run.update(events=False)
    return {axes.get_title("left"): axes for axes in report.draw(runs).axes}


def test_real_runs_are_drawn_together_and_tensorboard_reads_their_events(cpu):
    runs = [cpu.train("--steps", steps, "--eval-every", 2, "--lr", 1e-3, val=ROWS[:3]) for steps in (3, 5)]
    for _ in range(2):  # the second time must not double the events
        assert report.main([str(run.out) for run in runs]) == 0
    assert (runs[0].out / "report.png").read_bytes().startswith(b"\x89PNG")
    drawn = panels(*(run.out for run in runs))
    assert list(drawn) == list(report.STEP_PANELS.values())
    for key, title in report.STEP_PANELS.items():
        for run, line in zip(runs, drawn[title].lines, strict=True):
            expected = [(record["step"], record[key]) for record in run.metrics if key in record]
            assert list(map(tuple, line.get_xydata())) == expected
            assert events(run.out, key) == [(step, pytest.approx(value)) for step, value in expected]


def test_a_run_on_pairs_gets_panels_and_events_for_its_rewards(cpu):
    run = cpu.train("--steps", 2, "--lr", 1e-3, rows=PAIRS, val=PAIRS[:2])
    assert report.main([str(run.out)]) == 0
    drawn = panels(run.out)
    for key, title in report.PAIR_PANELS.items():
        tags = [key] if key == "pairs" else [key, f"val_{key}"]
        assert [list(line.get_ydata()) for line in drawn[title].lines] == [run.series(tag) for tag in tags]
        assert [value for _, value in events(run.out, f"val_{key}")] == pytest.approx(run.series(f"val_{key}"))


def test_gpus_get_a_line_each_and_the_odd_one_is_named(tmp_path):
    lines = [step_line(step, None if step == 7 else 1 / step, [1700, None, 900, 1690]) for step in range(1, 401)]
    (tmp_path / "metrics.jsonl").write_text("".join(lines))
    assert report.main([str(tmp_path), "--picture", str(tmp_path / "new/picture.svg")]) == 0
    assert events(tmp_path, "clock_mhz/rank_2")[-1] == (400, 900)
    drawn = panels(tmp_path)
    clocks, heat = (drawn[report.GPU_PANELS[key]] for key in ("clock_mhz", "temperature_c"))
    assert [line.get_ydata()[0] for line in clocks.lines] == [1700, 900, 1690]
    assert [text.get_text() for text in clocks.texts] == ["rank 2"]
    assert [line.get_marker() for line in heat.lines].count("x") == 1


def test_watching_follows_a_run_that_grows_and_is_resumed(tmp_path):
    def write(text):
        (tmp_path / "next").write_text(text)
        (tmp_path / "next").replace(tmp_path / "metrics.jsonl")

    def wait_for(text):
        while text not in (line := watcher.stdout.readline()):
            assert line, watcher.stderr.read()

    command = ["timeout", 120, ROOT / "scripts/report.sh", tmp_path, "--watch", 0.1]
    with started(command, env={"PYTHON": sys.executable}) as watcher:
        wait_for("no step so far")
        write(step_line(1) + step_line(2) + step_line(3)[:20])
        wait_for("at step 2")
        assert events(tmp_path, "loss") == [(1, 1), (2, 1)]
        write(step_line(1) + '{"resumed_from": 1}\n' + step_line(2, 0.5) + step_line(3, 0.25))
        wait_for("loss 0.2500 at step 3")
        assert events(tmp_path, "loss") == [(1, 1), (2, 0.5), (3, 0.25)]


def test_bad_input_is_named(tmp_path, capsys):
    assert report.main([str(tmp_path)]) == 2
    assert "expected the --out of a run" in capsys.readouterr().err
    (tmp_path / "metrics.jsonl").write_text(step_line(1) + "[1]\n")
    assert report.main([str(tmp_path)]) == 2
    assert "metrics.jsonl, line 2" in capsys.readouterr().err


def test_escape_codes_in_a_name_are_spelled_out(tmp_path, capsys):
    (folder := tmp_path / "a\x1b[2Jb").mkdir()
    (folder / "metrics.jsonl").write_text(step_line(1))
    assert report.main([str(folder)]) == 0
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert printed.count(r"a\x1b[2Jb") == 3
