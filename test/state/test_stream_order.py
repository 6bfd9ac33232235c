"""Every wait between the streams is needed, and the CPU back end notices when one is missing."""

import re

import pytest
from helpers import FOR_INT8, Trainer, copy_project, make
from trainer import ROOT

SOURCE = (ROOT / "lib/state/fsdp.c").read_text().splitlines(keepends=True)
WAITS = [i for i, line in enumerate(SOURCE) if re.match(r"\s+(stream_wait|compute_waits_as)\(.*\);", line)]


@pytest.fixture(scope="module")
def train_with(cpu, tiny_model, tmp_path_factory):
    """Builds a copy of the tree with another lib/state/fsdp.c, and trains more layers than there are slots with it."""
    tree = copy_project(tmp_path_factory.mktemp("tree"), cpu.program.parent)

    def train(lines):
        (tree / "lib/state/fsdp.c").write_text("".join(lines))
        make("BACKEND=cpu", "PRECISION=fp32", "BUILD=build", "program", cwd=tree).succeeded()
        changed = Trainer(tree / "build/train_qwen", tiny_model(layers=4), tmp_path_factory)
        # Frozen parts have slots of their own, and the lowest layer trains its norms alone.
        frozen = ["--freeze", "*.embed_tokens.*,*.layers.0.*_proj*,*.mlp.*"]
        offloaded = ["--offload", "optimizer,inputs", "--fp8"]
        alone = (offloaded, None, None), ([], None, None)
        for flags, model, ranks in *alone, ([], None, 2), (frozen, None, 2), (["--int8"], tiny_model(FOR_INT8), 2):
            if (run := changed.run("--steps", 2, "--batch", 4, *flags, model=model, ranks=ranks)).status:
                break
        return run

    return train


def test_the_waits_as_they_stand_are_enough(train_with):
    assert len(train_with(SOURCE).succeeded().series("loss")) == 2


def test_no_wait_escapes_this_test():
    files = [*ROOT.glob("lib/**/*.[ch]"), ROOT / "train_qwen.cu"]
    assert [file.name for file in files if "stream_wait(" in file.read_text()] == ["fsdp.c"]
    assert [
        i for i, line in enumerate(SOURCE) if re.search(r"\s\s(.*\W)?(stream_wait|compute_waits_as)\(", line)
    ] == WAITS


@pytest.mark.parametrize("wait", WAITS, ids=lambda i: SOURCE[i].strip())
def test_a_missing_wait_ends_the_run(train_with, wait):
    # The event stays, so that no variable becomes unused.
    without = re.sub(r"\w+\([^,]+, ", "(void)(", SOURCE[wait], count=1)
    run = train_with([*SOURCE[:wait], without, *SOURCE[wait + 1 :]])
    assert run.status == 1, str(run)
    assert "missing wait" in run.stderr, str(run)
