"""What the end-to-end tests share. conftest.py hands out `Trainer`s and models; dev/trainer.py starts programs."""

import json
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from chatdata.shards import write_shards
from make_tiny_model import PRESETS
from trainer import ROOT, Run, execute, random_pairs, random_rows, under_mpirun

SHARED_DATA = ROOT.parent / "shared/data"

# One layer of each kind, and as little else as will do: for tests of everything around the model.
SMALL = replace(PRESETS["qwen3_5"], layers=2, attention_interval=2, hidden=32, ffn=48, heads=2, kv_heads=1, key_heads=1)
# The same at widths that --int8 takes. A row is three rotations long, so ranks' shares end in mid-row.
FOR_INT8 = replace(SMALL, hidden=192, ffn=128, head_size=64, vocabulary=576)
# 390 tokens. At the tests' usual --tokens 64, an epoch is 7 packs.
ROWS = random_rows([5, 60, 17, 33, 2, 41, 9, 26, 50, 13, 22, 7, 30, 45, 19, 11], SMALL.vocabulary)
PACK_TOKENS = 64
# 176 tokens, in 3 packs.
PAIRS = random_pairs([(3, 5, 9), (10, 20, 4), (1, 1, 2), (7, 7, 7), (12, 3, 30), (2, 9, 9)], SMALL.vocabulary)

BUILDS = {"fp32": ["PRECISION=fp32"], "bf16": ["PRECISION=bf16"], "bf16-sanitize": ["PRECISION=bf16", "SANITIZE=1"]}


def make(*arguments, cwd=ROOT, env=None):
    """Runs make as a user would, and not as the child of a `make test` above."""
    return execute(["make", *arguments], cwd=cwd, env={"MAKEFLAGS": "", "MAKELEVEL": "0", **(env or {})})


def build(root, name, *targets):
    """Makes targets of one of BUILDS, and returns its folder."""
    make("BACKEND=cpu", *BUILDS[name], f"BUILD={root}/cpu-{name}", *targets).succeeded()
    return root / f"cpu-{name}"


def copy_project(tree, built):
    """The sources, with the build folder `built` as tree/build. Times are kept, so make compiles only what changes."""
    for pattern in ("Makefile", "*.cu", "*.h", "lib", "kernels", "scripts"):
        for path in ROOT.glob(pattern):
            (shutil.copytree if path.is_dir() else shutil.copy2)(path, tree / path.name)
    shutil.copytree(built, tree / "build", ignore=shutil.ignore_patterns("test", "*.d"))
    return tree


def shared_file(name):
    if not (SHARED_DATA / name).exists():
        pytest.skip(f"../shared/data/{name} is absent")
    return SHARED_DATA / name


def edit_json(path, change):
    """`change` alters the parsed file in place."""
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def read_tensors(path):
    """As torch tensors: all of a safetensors file, or of a folder of them."""
    from safetensors.torch import load_file  # torch takes seconds to import, and most tests do without

    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def assert_tensors_close(found, expected, limit):
    """Each tensor on its own, in relative L2."""
    from reference import relative_error

    assert expected
    assert found.keys() == expected.keys()
    errors = {name: relative_error(found[name].float(), expected[name].float()) for name in expected}
    assert {name: error for name, error in errors.items() if error > limit} == {}


def assert_one_message(finished, status, *patterns):
    """The run ended with `status` and one line of its own on stderr, in which each regular expression is found."""
    own_text = re.sub(r"(?ms)^-{70,}\n.*?^-{70,}\n|^\[\S+:\d+\][^\n]*\n", "", finished.stderr)  # less mpirun's
    own_text = re.sub(r"warning: this run has only \d+ steps.*\n", "", own_text)  # an epoch of ROWS is that short
    assert finished.status == status, str(finished)
    assert len(own_text.splitlines()) == 1, str(finished)
    for pattern in patterns:
        assert re.search(pattern, own_text), str(finished)


@dataclass
class Trainer:
    """One build of train_qwen. Unless told otherwise, it trains SMALL on ROWS, in packs of 64, into a new folder."""

    program: Path
    model: Path
    folders: pytest.TempPathFactory

    def shards(self, rows=ROWS, val=None, **header):
        data = self.folders.mktemp("data")
        write_shards(data, "train", rows, **header)
        if val:
            write_shards(data, "val", val, **header)
        return data

    def command(self, *flags, out, model=None, rows=ROWS, val=None, data=None, tokens=PACK_TOKENS, ranks=None):
        """For trainer.started(), when a test has to act on a run while it lasts."""
        folders = ["--model", model or self.model, "--data", data or self.shards(rows, val), "--out", out]
        return under_mpirun([self.program, *folders, "--tokens", tokens, *flags], ranks)

    def run(self, *flags, out=None, env=None, timeout=300, **inputs):
        """Whatever the exit status. `inputs` are those of command()."""
        out = out or self.folders.mktemp("run") / "out"
        return Run(**vars(execute(self.command(*flags, out=out, **inputs), timeout, env=env)), out=out)

    def train(self, *flags, **inputs):
        run = self.run(*flags, **inputs)
        assert run.status == 0, str(run)
        return run

    def first_step(self, *flags, **inputs):
        """The first line of the metrics, and that step's gradients."""
        dump = self.folders.mktemp("dump") / "gradients.safetensors"
        run = self.train("--steps", 1, "--dump-grads", dump, *flags, **inputs)
        return next(line for line in run.metrics if "loss" in line), read_tensors(dump)

    def refuses(self, patterns, *flags, **inputs):
        """Checks for one message and exit status 2, before any training."""
        run = self.run(*flags, **inputs)
        assert_one_message(run, 2, *patterns)
        assert not (run.out / "metrics.jsonl").exists() or not run.series("loss"), str(run)
        assert not (run.out / "model").exists(), str(run)
