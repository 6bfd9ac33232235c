"""scripts/track.sh and finetune.sh --track, against MLflow's own server on loopback and in W&B's offline mode."""

import json
import os
import re
import shutil
import signal
import socket
import struct
import sys
import threading
import time
from unittest import mock

import pytest
import track
from helpers import ROWS
from trackers import CLIENT_SETTINGS, MLflow
from trainer import ROOT, execute, started

FLAGS = ("--steps", 4, "--eval-every", 2, "--save-every", 2, "--sample-every", 2, "--sample-tokens", 2, "--lr", 1e-3)


@pytest.fixture(autouse=True)
def settings(tmp_path):
    """Whatever the user's own settings are, nothing leaves this machine."""
    own = {name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW_", "WANDB_"))}
    folders = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    quiet = {"WANDB_MODE": "offline", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "no_proxy": "127.0.0.1"}
    with mock.patch.dict(os.environ, own | CLIENT_SETTINGS | folders | quiet | {"PYTHON": sys.executable}, clear=True):
        yield


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The address of MLflow's server, with a database and artifacts of its own."""
    folder = tmp_path_factory.mktemp("mlflow")
    env = CLIENT_SETTINGS | {
        "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{folder}/runs.db",
        "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
        "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(folder),
        "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
    }
    command = [sys.executable, "-m", "flask", "--app", "mlflow.server:app", "run", "--host", "127.0.0.1", "--port", 0]
    with started(command, cwd=folder, env=env) as process:
        address = next(found[0] for line in process.stderr if (found := re.search(r"http://127.0.0.1:\d+", line)))
        threading.Thread(target=process.stderr.read, daemon=True).start()  # it logs every request
        yield address


@pytest.fixture
def mlflow_run(server, request):
    """mlflow_run() is the client, and the only run of this test's experiment."""
    os.environ.update(MLFLOW_TRACKING_URI=server, MLFLOW_EXPERIMENT_NAME=request.node.name)
    import mlflow

    client = mlflow.MlflowClient(server)

    def find(count=1):
        runs = client.search_runs([client.get_experiment_by_name(request.node.name).experiment_id])
        assert len(runs) == count
        return client, runs[0]

    return find


def records_of(out, name="metrics.jsonl"):
    return [json.loads(line) for line in (out / name).read_text().splitlines()]


def series(records, key):
    return [(record["step"], record[key]) for record in records if key in record]


def history(client, run, key):
    return sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, key))


def send_around_a_resume(cpu, send):
    """The tracker gets steps 1 to 4. The run then goes back to step 2, and on to step 6."""
    data = cpu.shards(val=ROWS[:3])
    out = cpu.train(*FLAGS, "--schedule", "constant", data=data).out
    send(out)
    shutil.rmtree(out / "checkpoints/step_00000004")
    cpu.train(*FLAGS, "--resume", "--steps", 6, data=data, out=out)
    assert {"resumed_from": 2} in records_of(out)
    send(out)
    return out


def send_to_mlflow(out):
    assert track.main(["mlflow", str(out)]) == 0


def test_mlflow_gets_each_step_once_across_a_resume(cpu, mlflow_run, tmp_path):
    out = send_around_a_resume(cpu, send_to_mlflow)
    send_to_mlflow(out)
    client, run = mlflow_run()
    for key in ("loss", "val_loss", "grad_norm", "lr"):
        assert history(client, run, key) == series(records_of(out), key)
    assert (run.data.params["lr"], run.data.params["steps"], run.data.tags["resumed.steps"]) == ("0.001", "4", "6")
    client.download_artifacts(run.info.run_id, "samples", str(tmp_path))
    assert [path.stem[-1] for path in sorted(tmp_path.glob("samples/*"))] == list("0246")
    last = records_of(out, "samples.jsonl")[-1]
    assert last["answer"].encode() in (tmp_path / "samples/step_00000006.txt").read_bytes()

    cpu.train("--overwrite", "--steps", 1, "--lr", 1e-4, out=out)
    send_to_mlflow(out)
    assert history(*mlflow_run(count=2), "loss") == series(records_of(out), "loss")


def test_an_evaluation_alone_is_a_finished_run(cpu, mlflow_run):
    out = cpu.train("--eval-only").out
    send_to_mlflow(out)
    client, run = mlflow_run()
    assert history(client, run, "val_accuracy") == series(records_of(out), "val_accuracy") != []
    assert run.info.status == "FINISHED"


def test_gpu_health_arrives_whole_although_an_answer_is_lost(mlflow_run, tmp_path, monkeypatch):
    gpus = [{"power_w": 600 + rank, "memory_gib": None, "throttle": ["hw_thermal"] * rank} for rank in range(8)]
    lines = [json.dumps({"step": step, "loss": 1 / step, "gpus": gpus}) + "\n" for step in range(1, 81)]
    (tmp_path / "metrics.jsonl").write_text("".join(lines) + '{"step": 81, "lo')
    (tmp_path / "run.json").write_text('{"options": {}}')
    log, requests, training = MLflow.log, [], iter([True, False])

    def lose_the_second_answer(tracker, *arguments):
        sent = tracker.sent
        requests.append(log(tracker, *arguments))
        if len(requests) == 2:
            tracker.sent = sent
            raise ConnectionError

    monkeypatch.setattr(MLflow, "log", lose_the_second_answer)
    monkeypatch.setattr(track, "is_training", lambda out: next(training))
    monkeypatch.setattr(track, "POLL_SECONDS", 0.01)
    send_to_mlflow(tmp_path)
    client, run = mlflow_run()
    assert len(requests) == 4
    assert history(client, run, "power_w/rank_7") == [(step, 607) for step in range(1, 81)]
    assert [run.data.metrics[f"throttled_for_heat/rank_{rank}"] for rank in (0, 1)] == [0, 1]


def finetune_command(cpu, out, *flags):
    words = [cpu.model, cpu.shards(), "--trainer", cpu.program, "--tokens", 64, "--out", out, "--track", "mlflow"]
    return [ROOT / "scripts/finetune.sh", *words, *flags]


def test_finetune_sends_as_it_trains_and_passes_signals_on(cpu, mlflow_run, tmp_path):
    out = cpu.train("--steps", 1).out  # is replaced, and must not be sent
    slowly = tmp_path / "slowly"  # SIGSTOP holds the trainer in its first steps for as long as the test needs
    slowly.write_text(f'#!/bin/sh\necho $$ >{tmp_path}/pid\nexec "$@"\n')
    slowly.chmod(0o755)
    with started(finetune_command(cpu, out, "--overwrite", "--steps", 20_000, "--launcher", slowly)) as process:
        next(line for line in process.stdout if line.startswith("step"))
        trainer = int((tmp_path / "pid").read_text())
        os.kill(trainer, signal.SIGSTOP)
        try:
            next(line for line in process.stdout if "goes to MLflow" in line)
            while not history(*mlflow_run(), "loss"):
                time.sleep(0.2)
            assert mlflow_run()[1].info.status == "RUNNING"
            assert track.main(["mlflow", str(out)]) == 2  # a second copy
            process.send_signal(signal.SIGUSR1)
        finally:
            os.kill(trainer, signal.SIGCONT)
        assert "by a signal" in process.stdout.read()
        assert process.wait() == 0
    client, run = mlflow_run()
    assert history(client, run, "loss") == series(records_of(out), "loss")
    assert run.info.status == "KILLED"


def test_a_tracker_that_is_down_does_not_stop_training(cpu, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        os.environ["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        finished = execute(finetune_command(cpu, tmp_path / "out", "--steps", 2)).succeeded()
    assert (tmp_path / "out/model/model.safetensors").exists()
    assert f"To send the rest, run: scripts/track.sh mlflow {tmp_path}/out" in finished.stderr


def offline_records(path):
    """A .wandb file is a log as in LevelDB: blocks of 32 KiB, and pieces with a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, pieces = path.read_bytes(), 7, b""
    while offset + 7 <= len(data):
        if 0 < -offset % 32768 < 7:
            offset += -offset % 32768
        length, kind = struct.unpack_from("<4xHB", data, offset)
        pieces += data[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(pieces)
            pieces = b""


def as_dict(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_wandb_gets_each_step_once_across_a_resume(cpu):
    out = send_around_a_resume(cpu, lambda out: execute([ROOT / "scripts/track.sh", "wandb", out]).succeeded())
    parts = sorted(out.glob("wandb/offline-run-*/*.wandb"))
    assert len(parts) == 2
    assert parts[0].name == parts[1].name  # the run's id
    records = [record for part in parts for record in offline_records(part)]
    rows = [as_dict(record.history.item) for record in records if record.HasField("history")]
    assert [row["_step"] for row in rows] == list(range(len(rows)))
    for key in ("loss", "val_loss"):
        assert series(rows, key) == series(records_of(out), key)
    assert [flags["steps"] for record in records if "steps" in (flags := as_dict(record.config.update))] == [4, 6]
    (table,) = parts[1].parent.glob("files/media/table/samples*")
    samples = [[r["step"], r["sample"], r["prompt"], r["answer"]] for r in records_of(out, "samples.jsonl")]
    assert json.loads(table.read_text())["data"] == samples


def test_bad_input_is_named(tmp_path, capsys):
    assert track.main(["mlflow", str(tmp_path)]) == 2
    assert "expected the --out of a run" in capsys.readouterr().err
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 1}\n{"loss": 1}\n')
    assert track.main(["wandb", str(tmp_path)]) == 2
    assert "metrics.jsonl, line 2" in capsys.readouterr().err
