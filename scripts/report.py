"""Draws the metrics of one or several runs, finished or not, and writes them as TensorBoard events."""

import argparse
import json
import math
import os
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from chatdata.errors import InputError, exit_status, printable
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from run_log import scalars_of
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

Series = dict[int, float]  # by step

STEP_PANELS = {
    "loss": "loss",
    "val_loss": "validation loss",
    "val_accuracy": "validation token accuracy",
    "grad_norm": "gradient norm, before clipping",
    "lr": "learning rate",
    "tokens_per_second": "tokens a second, all ranks",
}
# Each draws training as a line, and validation as squares.
PAIR_PANELS = {
    "reward_accuracy": "reward accuracy; squares: validation",
    "reward_margin": "reward margin",
    "pairs": "pairs in a step",
    "chosen_logp": "log-probability of the chosen answer",
    "rejected_logp": "log-probability of the rejected answer",
}
GPU_PANELS = {
    "power_w": "GPU power (W)",
    "temperature_c": "GPU temperature (°C); x: throttled for heat",
    "clock_mhz": "GPU clock (MHz)",
    "memory_gib": "GPU memory (GiB)",
}
SMOOTHED_POINTS = 100  # a much longer series is drawn as its means over this many stretches
EVENTS_SUFFIX = ".train_qwen"


@dataclass
class Run:
    folder: Path
    lines: list[bytes] = field(default_factory=list)
    series: dict[str, Series] = field(default_factory=lambda: defaultdict(dict))
    writer: Any = None

    def update(self, events: bool) -> bool:
        """Takes in the lines that are new. Returns whether there were any."""
        path = self.folder / "metrics.jsonl"
        try:
            lines = path.read_bytes().split(b"\n")[:-1]  # the last may be half written
        except FileNotFoundError:
            lines = []
        if lines == self.lines:
            return False
        if lines[: len(self.lines)] != self.lines:  # the run was resumed from an earlier step, or replaced
            self.close()
            self.lines = []
            self.series.clear()
        for index in range(len(self.lines), len(lines)):
            try:
                record = json.loads(lines[index])
                step, scalars = int(record.get("step", 0)), scalars_of(record)
            except (ValueError, TypeError, KeyError, AttributeError) as error:
                raise InputError(f"{path}, line {index + 1}: not a record of train_qwen ({error})") from None
            for tag, value in scalars.items():
                self.series[tag][step] = value
            if events and scalars:
                self.write_event(step, scalars)
        if self.writer:
            self.writer.flush()
        self.lines = lines
        return True

    def write_event(self, step: int, scalars: dict[str, float]) -> None:
        if not self.writer:
            for earlier in self.folder.glob(f"tensorboard/events.*{EVENTS_SUFFIX}"):
                earlier.unlink()
            self.writer = EventFileWriter(str(self.folder / "tensorboard"), filename_suffix=EVENTS_SUFFIX)
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self.writer.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))

    def close(self) -> None:
        if self.writer:
            self.writer.close()
        self.writer = None


def draw_series(axes: Axes, series: Series, colour: str, width: float, with_raw: bool) -> tuple[float, float]:
    """Returns the line's last point."""
    points = np.array(list(series.items()))
    if len(points) >= 3 * SMOOTHED_POINTS:
        if with_raw:
            axes.plot(*points.T, color=colour, linewidth=0.5, alpha=0.25)
        stretches = np.array_split(points[np.isfinite(points[:, 1])], SMOOTHED_POINTS)
        points = np.array([stretch.mean(axis=0) for stretch in stretches if len(stretch)]).reshape(-1, 2)
    axes.plot(*points.T, color=colour, linewidth=width, marker="o" if len(points) <= 30 else "", markersize=3)
    return (points[-1, 0], points[-1, 1]) if len(points) else (math.nan, math.nan)


def draw_ranks(axes: Axes, run: Run, key: str, colour: str) -> None:
    """A line a rank. One that is far from all the others is named."""
    ranks = {tag.partition("/")[2]: series for tag, series in run.series.items() if tag.startswith(f"{key}/")}
    means, ends = {}, {}
    for rank, series in ranks.items():
        ends[rank] = draw_series(axes, series, colour, 0.7, with_raw=False)
        if finite := [value for value in series.values() if math.isfinite(value)]:
            means[rank] = float(np.mean(finite))
        hot = [step for step, is_hot in run.series[f"throttled_for_heat/{rank}"].items() if is_hot]
        if key == "temperature_c" and hot:
            marked = hot[:: math.ceil(len(hot) / 30)]
            axes.plot(marked, [series[step] for step in marked], "x", color="red", markersize=4)
    if len(means) > 2:
        usual = float(np.median(list(means.values())))
        *_, (second, _), (furthest, odd) = sorted((abs(mean - usual), rank) for rank, mean in means.items())
        if furthest > max(0.03 * usual, 2 * second):
            name = odd.replace("_", " ")
            axes.annotate(name, ends[odd], (4, 0), textcoords="offset points", va="center", color=colour)


def draw(runs: list[Run]) -> Figure:
    has_gpus = any("/" in tag for run in runs for tag in run.series)
    has_pairs = any(tag.endswith("pairs") for run in runs for tag in run.series)
    panels = STEP_PANELS | (PAIR_PANELS if has_pairs else {}) | (GPU_PANELS if has_gpus else {})
    rows = math.ceil(len(panels) / 3)
    figure = Figure(figsize=(14, 3.2 * rows + 0.5), layout="constrained")
    first = None
    for index, (key, title) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, 3, index + 1, sharex=first, xlabel="step")
        first = first or axes
        axes.set_title(title, loc="left", fontsize=11)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        for colour, run in enumerate(runs):
            if key in GPU_PANELS:
                draw_ranks(axes, run, key, f"C{colour}")
            elif key in run.series:
                draw_series(axes, run.series[key], f"C{colour}", 1.5, with_raw=True)
            if key in PAIR_PANELS and key != "pairs" and (validation := run.series.get(f"val_{key}")):
                axes.plot(
                    list(validation), list(validation.values()), "s--", color=f"C{colour}", markerfacecolor="white"
                )
        if not axes.lines:
            axes.set_yticks([])
            axes.text(0.5, 0.5, "none so far", transform=axes.transAxes, ha="center", color="grey")
        elif key == "grad_norm" and axes.dataLim.y0 > 0 and axes.dataLim.y1 > 20 * axes.dataLim.y0:
            axes.set_yscale("log")
        elif key in ("lr", "tokens_per_second", "memory_gib"):
            axes.set_ylim(0, 1.08 * max(axes.dataLim.y1, 1e-30))
    handles = [Line2D([], [], color=f"C{colour}") for colour in range(len(runs))]
    labels = [printable(str(run.folder)).replace("$", r"\$") for run in runs]
    figure.legend(handles, labels, loc="outside upper left", ncols=min(len(runs), 4), frameon=False)
    return figure


def save(figure: Figure, path: Path) -> None:
    """In one move, so that a viewer never sees half a picture."""
    partial = path.with_name(f".{os.getpid()}.{path.name}")
    figure.savefig(partial, dpi=110)
    partial.replace(path)


def summary(run: Run) -> str:
    parts = []
    for key in ("loss", "val_loss"):
        if key in run.series:
            step, value = list(run.series[key].items())[-1]
            parts.append(f"{STEP_PANELS[key]} {value:.4f} at step {step}")
    if accuracies := run.series.get("val_reward_accuracy"):
        parts.append(f"validation reward accuracy {list(accuracies.values())[-1]:.1%}")
    return f"{run.folder}: {', '.join(parts) or 'no step so far'}"


def report(flags: argparse.Namespace) -> None:
    picture = flags.picture or flags.folders[0] / "report.png"
    if picture.suffix not in (".png", ".svg", ".pdf"):
        raise InputError(f"--picture: expected a name that ends in .png, .svg or .pdf, found {picture}")
    if flags.watch is not None and not 0 < flags.watch < math.inf:
        raise InputError(f"--watch: expected seconds above 0, found {flags.watch}")
    for folder in flags.folders:
        if not (folder.is_dir() if flags.watch else (folder / "metrics.jsonl").is_file()):
            raise InputError(f"{folder}: expected the --out of a run, with a metrics.jsonl")
    runs = [Run(folder) for folder in dict.fromkeys(flags.folders)]
    picture.parent.mkdir(parents=True, exist_ok=True)
    drawn = False
    try:
        while not drawn or flags.watch:
            changed = [run.update(events=not flags.no_events) for run in runs]
            if any(changed) or not drawn:
                save(draw(runs), picture)
                print(*map(printable, [*map(summary, runs), f"drew {picture}"]), sep="\n", flush=True)
            if not drawn and not flags.no_events:
                folders = ", ".join(f"{run.folder}/tensorboard" for run in runs)
                print(printable(f"TensorBoard's events are in {folders}"))
            drawn = True
            time.sleep(flags.watch or 0)
    finally:
        for run in runs:
            run.close()


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="scripts/report.sh", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="OUT", help="a run's --out")
    add("--picture", type=Path, metavar="FILE", help="PNG, SVG or PDF (default: report.png in the first OUT)")
    add("--watch", type=float, metavar="SECONDS", help="look for new steps this often, until Ctrl-C")
    add("--no-events", action="store_true", help="write no OUT/tensorboard/, as for a run that is not yours")
    flags = parser.parse_intermixed_args(arguments)
    return exit_status(lambda: report(flags))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
