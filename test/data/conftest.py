import functools
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path

import pytest
from chat_helpers import PUBLIC_DATA, Model, jsonl
from chatdata import checkpoint
from chatdata.cli import main
from chatdata.shards import read_shards
from chatdata.tiny_tokenizer import write_tiny_tokenizer
from qwen_tokenizer import write_qwen_tokenizer

# Runs of new lines become single tokens, as in real vocabularies, so that a prompt is not always a token prefix.
TINY_TEXT = "system user assistant the weather in Oslo is cold\n\n\n Hello there\n\n\n What is one and two\n\n"


PARSED = {}


def load_tokenizer_once(path, settings, load=checkpoint.load_tokenizer):
    key = zlib.crc32(path.read_bytes()), repr(settings)
    if key not in PARSED:
        PARSED[key] = load(path, settings)
    return PARSED[key]


def download_tokenizer(repository, folder):
    """Returns whether the hub gave it."""
    from huggingface_hub import snapshot_download

    try:
        source = snapshot_download(repository, allow_patterns=["config.json", "tokenizer*.json", "chat_template.jinja"])
    except Exception:  # offline, refused, or not there
        return False
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    return True


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Gives a Model by its name. "tiny" and "strict" are made here; the others need ../shared or the hub."""
    root = tmp_path_factory.mktemp("models")

    @functools.cache
    def load(name):
        folder = root / name
        if name in ("tiny", "strict"):
            write_tiny_tokenizer(folder, [TINY_TEXT])
            if name == "strict":
                shutil.copyfile(Path(__file__).with_name("strict_template.jinja"), folder / "chat_template.jinja")
        elif name == "SmolLM2" or not PUBLIC_DATA.is_dir():
            repository = "HuggingFaceTB/SmolLM2-135M-Instruct" if name == "SmolLM2" else f"Qwen/{name}"
            if not download_tokenizer(repository, folder):
                return None
        else:
            published, family = PUBLIC_DATA / "models", root / "family"
            if not family.exists():
                write_qwen_tokenizer(published / "merges.txt", published / "Qwen3.8-27B/tokenizer_config.json", family)
            shutil.copytree(family, folder)
            for file in ("config.json", "chat_template.jinja"):
                shutil.copyfile(published / name / file, folder / file)
        return Model(folder)

    return lambda name: load(name) or pytest.skip(f"{name} could not be downloaded")


@pytest.fixture(scope="module", autouse=True)
def tokenizers_are_parsed_once():
    """Qwen's takes seconds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint, "load_tokenizer", load_tokenizer_once)
        yield


@pytest.fixture
def model(models, request):
    """The tiny model, or the one that a test names with indirect parameters."""
    return models(getattr(request, "param", "tiny"))


@pytest.fixture
def model_copy(model, tmp_path):
    return shutil.copytree(model.folder, tmp_path / "model")


@pytest.fixture
def write(tmp_path):
    """Writes bytes, text or rows into a file of the test's folder."""

    def write(content, name="chats.jsonl"):
        content = jsonl(content) if isinstance(content, list) else content
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str
    train: list
    val: list


@pytest.fixture
def tokenize(model, tmp_path, capsys):
    """Runs the command in this process, and checks its exit status. A later --model overrides the tiny one."""

    def tokenize(*arguments, status=0):
        out = tmp_path / "out"
        capsys.readouterr()
        found = main(["--model", str(model.folder), "--out", str(out), "--workers=1", *map(str, arguments)])
        stdout, stderr = capsys.readouterr()
        assert found == status, stderr
        return Result(found, stdout, stderr, read_shards(out, "train"), read_shards(out, "val"))

    return tokenize
