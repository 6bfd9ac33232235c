"""One run in MLflow or in Weights & Biases, through their own clients. Each is imported only if it is used."""

import itertools
import json
import os
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

from run_log import Record

PROJECT = "train_qwen"
Place = tuple[int, int]  # a step, and the order within it

# The user's own values win.
CLIENT_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # track.py tries again by itself
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_PROJECT": PROJECT,
    "WANDB_SILENT": "true",
}


class Point(NamedTuple):
    place: Place  # a step's own figures are 0, and its validation 1
    scalars: dict[str, float]


class Sample(NamedTuple):
    place: Place
    prompt: str
    answer: str


class Tracker(ABC):
    """Opens the tracker's run for `identity`, or makes it. After an error, any call may be repeated."""

    address: str

    def __init__(self, out: Path, identity: str, flags: Record) -> None:
        os.environ.update(CLIENT_SETTINGS | dict(os.environ))
        self.identity = identity
        self.sent: dict[str, Place] = {"metrics": (-1, 0), "samples": (-1, 0)}  # the last of each that it has

    def recall(self, text: str) -> None:
        self.sent |= {name: tuple(place) for name, place in json.loads(text).items()}

    @abstractmethod
    def send_points(self, points: list[Point]) -> None: ...

    @abstractmethod
    def send_samples(self, samples: list[Sample]) -> None:
        """Takes all of the run's, sent or not."""

    @abstractmethod
    def close(self, finished: bool) -> None: ...


class MLflow(Tracker):
    """Two tags of the run say which it is and what it has, so nothing is kept on this side."""

    ID_TAG, SENT_TAG = "train_qwen.id", "train_qwen.sent"
    MOST_VALUES = 900  # of the 1,000 that a request may have

    def __init__(self, out: Path, identity: str, flags: Record) -> None:
        super().__init__(out, identity, flags)
        import mlflow

        self.client, self.entities = mlflow.MlflowClient(), mlflow.entities
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
        found = self.client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else self.client.create_experiment(name)
        runs = self.client.search_runs([experiment], f"tags.`{self.ID_TAG}` = '{identity}'")
        run = runs[0] if runs else self.client.create_run(experiment, tags={self.ID_TAG: identity}, run_name=str(out))
        self.run_id = run.info.run_id
        self.address = f"MLflow's run {self.run_id}, in the experiment {name}"
        self.recall(run.data.tags.get(self.SENT_TAG, "{}"))
        self.times: dict[Place, int] = {}

        # A parameter cannot change, so one that a resume has changed becomes a tag.
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in flags.items()}
        for key, text in texts.items():
            if run.data.params.get(key, text) != text or f"resumed.{key}" in run.data.tags:
                self.client.set_tag(self.run_id, f"resumed.{key}", text)
        new = [self.entities.Param(key, text) for key, text in texts.items() if key not in run.data.params]
        self.client.log_batch(self.run_id, params=new, synchronous=True)
        self.client.update_run(self.run_id, status="RUNNING")

    def log(self, kind: str, last: Place, metrics: list[Any]) -> None:
        sent = self.sent | {kind: last}
        tags = [self.entities.RunTag(self.SENT_TAG, json.dumps(sent))]
        self.client.log_batch(self.run_id, metrics, tags=tags, synchronous=True)
        self.sent = sent

    def send_points(self, points: list[Point]) -> None:
        # A request may arrive and its answer be lost. The server drops a repeat if its time is the same too.
        now = int(time.time() * 1000)
        self.times = {point.place: self.times.get(point.place, now) for point in points}
        metrics: list[Any] = []
        for point in points:
            step, when = point.place[0], self.times[point.place]
            metrics += [self.entities.Metric(key, value, when, step) for key, value in point.scalars.items()]
            if point is points[-1] or len(metrics) + len(point.scalars) > self.MOST_VALUES:
                self.log("metrics", point.place, metrics)
                metrics = []

    def send_samples(self, samples: list[Sample]) -> None:
        for step, of_step in itertools.groupby(samples, lambda sample: sample.place[0]):
            if step >= self.sent["samples"][0]:
                text = "\n\n".join(f"[prompt]\n{sample.prompt}\n[answer]\n{sample.answer}" for sample in of_step)
                self.client.log_text(self.run_id, text + "\n", f"samples/step_{step:08}.txt")
        self.log("samples", samples[-1].place, [])

    def close(self, finished: bool) -> None:
        self.client.set_terminated(self.run_id, "FINISHED" if finished else "KILLED")


class WeightsAndBiases(Tracker):
    """Offline there is no one to ask what was sent, so a file in OUT/wandb says. The client queues and retries."""

    def __init__(self, out: Path, identity: str, flags: Record) -> None:
        super().__init__(out, identity, flags)
        import wandb

        self.make_table = wandb.Table
        # The client's own figures would be those of this script and its machine.
        settings = wandb.Settings(console="off", disable_git=True, x_disable_stats=True, x_disable_meta=True)
        name, folder = os.environ.get("WANDB_NAME", str(out)), os.environ.get("WANDB_DIR", out)
        self.run = wandb.init(id=identity, name=name, dir=folder, resume="allow", settings=settings)
        self.run.config.update(flags, allow_val_change=True)  # type: ignore[no-untyped-call, unused-ignore]
        self.run.define_metric("*", step_metric="step")
        files = Path(self.run.dir).parent
        self.address = f"{files}, for `wandb sync`" if self.run.offline else str(self.run.url)
        self.record = files.with_name(f"sent-{self.run.project.replace('/', '-')}-{identity}.json")
        self.sent["rows"] = (0, 0)
        if self.record.exists():
            self.recall(self.record.read_text())

    def log(self, kind: str, place: Place, values: Record) -> None:
        """The client's own step counts rows, since it takes no second row for a step."""
        row = max(self.sent["rows"][0], self.run.step if self.run.resumed else 0)
        self.run.log(values | {"step": place[0]}, step=row, commit=True)
        self.sent |= {kind: place, "rows": (row + 1, 0)}

    def remember(self) -> None:
        partial = self.record.with_suffix(".partial")
        partial.write_text(json.dumps(self.sent))
        partial.replace(self.record)

    def send_points(self, points: list[Point]) -> None:
        for point in points:
            self.log("metrics", point.place, point.scalars)
            self.remember()

    def send_samples(self, samples: list[Sample]) -> None:
        rows = [[*sample.place, sample.prompt, sample.answer] for sample in samples]
        self.log(
            "samples", samples[-1].place, {"samples": self.make_table(["step", "sample", "prompt", "answer"], rows)}
        )
        self.remember()

    def close(self, finished: bool) -> None:
        self.run.finish(0 if finished else 1)


TRACKERS: dict[str, type[Tracker]] = {"mlflow": MLflow, "wandb": WeightsAndBiases}
