"""What the scripts make of a run's run.json and metrics.jsonl. docs/running.md lists the keys."""

import json
import math
from pathlib import Path
from typing import Any

from chatdata.errors import InputError

Record = dict[str, Any]

HEAT = {"sw_thermal", "hw_thermal"}


def read_flags(out: Path) -> Record:
    try:
        return {**json.loads((out / "run.json").read_bytes())["options"]}
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{out / 'run.json'}: not written by train_qwen ({error})") from None


def number(value: Any) -> float:
    return math.nan if value is None else float(value)


def scalars_of(record: Record) -> dict[str, float]:
    """The figures of a step or a validation, by names such as "loss" and "power_w/rank_3". Other records have none."""
    if "loss" not in record and "val_loss" not in record:
        return {}
    scalars = {key: number(value) for key, value in record.items() if key not in ("step", "gpus")}
    for rank, gpu in enumerate(record.get("gpus", [])):
        if gpu:
            scalars |= {f"{key}/rank_{rank}": number(value) for key, value in gpu.items() if key != "throttle"}
            scalars[f"throttled_for_heat/rank_{rank}"] = float(not HEAT.isdisjoint(gpu["throttle"]))
    return scalars
