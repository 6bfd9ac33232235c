"""A short run, and all of it that a change of the memory plan must leave as it is."""

from checkpoint_files import checkpoint
from helpers import ROWS


def train(trainer, *flags, steps=2, **inputs):
    return trainer.train("--steps", steps, "--save-every", steps, "--lr", 1e-2, *flags, val=ROWS[:2], **inputs)


def bits(run):
    """The metrics, the export, and the last checkpoint with its moments and low bits."""
    last = checkpoint(run.out, run.series("step")[-1])
    files = [*last.glob("*.safetensors"), *run.out.glob("*/*.safetensors")]
    assert len(files) >= 2
    metrics = [run.series(key)[-1] for key in ("loss", "grad_norm", "val_loss")]
    return metrics, {file.relative_to(run.out): file.read_bytes() for file in files}
