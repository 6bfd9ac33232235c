"""The shell scripts and the hub, which a loopback server and a made-up cache stand in for."""

import hashlib
import http.server
import io
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from urllib.parse import unquote, urlsplit

import pyarrow
import pyarrow.parquet
import pytest
from chat_helpers import ROOT, pair
from chatdata.shards import read_shards

MODEL = ("models", "Qwen/Qwen3.8-27B", "1d4bf0f2ff6012fd82039f2fa52739d0dd7c60c0")
ULTRACHAT = ("datasets", "HuggingFaceH4/ultrachat_200k", "8049631c405ae6576f93f445c6b8166f76f5505a")
SPLITS = {"train_sft": 3, "test_sft": 1, "train_gen": 1}  # files in each
NOT_NEEDED = ["pytorch_model.bin", "model.gguf", "onnx/config.json"]


def card(**subsets):
    configs = [
        {"config_name": name, "data_files": [{"split": split, "path": path} for split, path in splits.items()]}
        for name, splits in subsets.items()
    ]
    return f"---\n{json.dumps({'configs': configs})}\n---\n"


@pytest.fixture
def repositories(model):
    weights = {name: name.encode() for name in ["model.safetensors", *NOT_NEEDED]}
    checkpoint = {path.name: path.read_bytes() for path in model.folder.iterdir()} | weights | {"config.json": b"{}"}
    ultrachat = {"README.md": card(default={split: f"data/{split}-*" for split in SPLITS}).encode()}
    for split, count in SPLITS.items():
        for index in range(count):
            buffer = io.BytesIO()
            row = {"prompt": split, "prompt_id": "0", **pair(split, str(index))}
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), buffer)
            ultrachat[f"data/{split}-{index:05}-of-{count:05}-abc.parquet"] = buffer.getvalue()
    return {MODEL: checkpoint, ULTRACHAT: ultrachat}


@pytest.fixture
def hub(repositories):
    """Serves `repositories`, each at its one revision. `fetched` lists the files that were downloaded."""
    fetched = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self, path):
            for (kind, name, commit), files in repositories.items():
                if path == f"/api/{kind}/{name}/revision/{commit}":
                    return commit, json.dumps(
                        {"id": name, "sha": commit, "siblings": [{"rfilename": f} for f in files]}
                    )
                if path == f"/api/{kind}/{name}/tree/{commit}":
                    tree = [{"type": "file", "path": f, "size": len(data), "oid": "0"} for f, data in files.items()]
                    return commit, json.dumps(tree)
                if found := re.fullmatch(f"(?:/datasets)?/{name}/resolve/{commit}/(.*)", path):
                    fetched.append(found[1])
                    return commit, files[found[1]]
            return None, b""

        def do_GET(self):
            commit, body = self.answer(unquote(urlsplit(self.path).path))
            body = body.encode() if isinstance(body, str) else body
            status, error = (403, "GatedRepo") if "gated" in self.path else (404, "RepoNotFound")
            self.send_response(200 if commit else status)
            self.send_header(*(("X-Repo-Commit", commit) if commit else ("X-Error-Code", error)))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.fetched, server.environment = fetched, {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        yield server
        server.shutdown()


@pytest.fixture
def project(tmp_path):
    """A copy of scripts/, under a name with a space."""
    return shutil.copytree(ROOT / "scripts", tmp_path / "my project/scripts").parent


@pytest.fixture
def script(project, tmp_path):
    def script(name, *arguments, status=0, **variables):
        environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "PYTHON": sys.executable, **variables}
        if "HF_ENDPOINT" not in environment:
            environment["HF_HUB_OFFLINE"] = "1"
        arguments = [project / "scripts" / name, *arguments]
        result = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result

    return script


def check_ultrachat(project, model):
    for ours, theirs in (("train", "train_sft"), ("val", "test_sft")):
        expected = [model.encode(pair(theirs, str(index))) for index in range(SPLITS[theirs])]
        assert read_shards(project / "data/ultrachat", ours) == expected
    folder = project / "models/Qwen3.8-27B"
    assert (folder / "model.safetensors").read_bytes() == b"model.safetensors"
    assert not any((folder / name).exists() for name in NOT_NEEDED)


def test_prepare_ultrachat_fetches_only_what_it_needs_at_the_pinned_revisions(script, hub, project, model):
    script("prepare_ultrachat.sh", **hub.environment)
    check_ultrachat(project, model)
    assert not [name for name in hub.fetched if "train_gen" in name or name in NOT_NEEDED]


def test_prepare_ultrachat_works_offline_from_the_cache(script, repositories, write, project, model):
    for (kind, name, commit), files in repositories.items():
        for file, data in files.items():
            write(data, f".cache/huggingface/hub/{kind}--{name.replace('/', '--')}/snapshots/{commit}/{file}")
    script("prepare_ultrachat.sh")
    check_ultrachat(project, model)


def test_a_download_that_fails_says_why(script, hub):
    assert "not on the hub" in script("download.sh", "no/such", status=2, **hub.environment).stderr
    assert "Accept its terms" in script("download.sh", "a/gated", status=2, **hub.environment).stderr
    assert "the download failed" in script("download.sh", MODEL[1], status=1).stderr


@pytest.mark.parametrize(
    "command",
    [["download.sh", MODEL[1], "--revision"], ["finetune.sh", MODEL[1], ULTRACHAT[1], "--model-revision"]],
    ids=["download", "finetune"],
)
def test_an_unsupported_model_is_named_before_weights_or_data_are_fetched(
    script, hub, repositories, project, cpu, command
):
    (project / "train_qwen").symlink_to(cpu.program)
    config = {"model_type": "qwen2", "quantization_config": {"quant_method": "gptq"}}
    repositories[MODEL]["config.json"] = json.dumps(config).encode()
    assert "quantised by gptq" in script(*command, MODEL[2], status=2, **hub.environment).stderr
    assert "config.json" in hub.fetched
    assert not [name for name in hub.fetched if name.endswith((".safetensors", ".parquet"))]


def test_no_script_prints_an_escape_code_of_a_name_or_a_value(script, model_copy, tokenize, write):
    clear = "\x1b[2J"
    folder = write([{**pair("Q", "A"), clear: 1}], f"a{clear}/chats{clear}.jsonl").parent
    write("notes", f"a{clear}/notes{clear}.md")
    good = tokenize(folder, "--show=1", "--weight", f"{folder}=2", "--ignore-column", f"other{clear}")
    printed = [good.stdout, good.stderr, tokenize(write([{clear: 1}], clear), status=2).stderr]
    write([{"added_tokens_decoder": {"9999": {"content": clear}}}], "model/tokenizer_config.json")
    printed.append(tokenize(folder, "--model", model_copy, status=2).stderr)
    printed.append(script("download.sh", "a/b", "c", clear, status=2).stderr)
    for text in printed:
        assert "\x1b" not in text
        assert "\\x1b[2" in text


def test_a_data_set_splits_and_subsets(model, tokenize, write, tmp_path):
    def texts(*flags):
        return [model.decode(row["input_ids"][:-1]) for row in tokenize("--dataset", tmp_path / "set", *flags).train]

    def add(*names):
        for name in names:
            write([{"text": name}], f"set/{name}")

    add("chats.jsonl", "test.jsonl")
    assert texts() == ["chats.jsonl"]
    add("en/train/0.jsonl", "de/my_train.jsonl", "de/train_gen.jsonl", "constraint.jsonl")
    assert texts() == ["de/my_train.jsonl", "en/train/0.jsonl"]
    assert texts("--split=test") == ["test.jsonl"]
    write(card(en={"train": "en/**/*.jsonl"}, de={"train": ["de/my_*"], "gen": "de/*gen*"}), "set/README.md")
    assert texts("--subset=en") == ["en/train/0.jsonl"]
    assert texts("--subset=de", "--split=gen") == ["de/train_gen.jsonl"]
    assert "(en, de)" in tokenize("--dataset", tmp_path / "set", status=2).stderr
    assert "train, gen" in tokenize("--dataset", tmp_path / "set", "--subset=de", "--split=x", status=2).stderr


def test_tokenize_runs_from_anywhere_without_torch_or_transformers(script, model, write):
    write([pair("Q", "A")], "my chats.jsonl")
    imports = script(
        "tokenize.sh", "--model", model.folder, "--out=my out", "my chats.jsonl", PYTHONPROFILEIMPORTTIME="1"
    )
    assert re.search(r"\| +tokenizers$", imports.stderr, re.M)
    assert not re.search(r"\| +(torch|transformers)$", imports.stderr, re.M)


def test_python_is_chosen_in_order_and_installed_last(script, project, write, tmp_path):
    def fake(path, body):
        write(f"#!/bin/sh\n{body}\n", path).chmod(0o755)

    def chosen(**variables):
        return script("python.sh", "run", **{"PYTHON": "", "PATH": f"{tmp_path}/bin:{os.environ['PATH']}", **variables})

    # Each stand-in answers the check for the libraries ("-") with its status, and otherwise says what it was asked.
    def interpreter(name, has_libraries):
        return f'[ "$1" = - ] && exit {int(not has_libraries)}; echo {name} "$@"'

    fake("bin/python3", interpreter("system", True))
    assert chosen().stdout == "system run\n"
    fake("my project/.venv/bin/python", interpreter("venv", True))
    assert chosen().stdout == "venv run\n"
    assert chosen(PYTHON="python3").stdout == "system run\n"

    fake("bin/python3", f'[ "$1" = -c ] && exit 0; {interpreter("system", False)}')
    fake("my project/.venv/bin/python", f'[ "$3" = --version ] && exit 1; {interpreter("venv", False)}')
    result = chosen()
    assert result.stdout == "venv run\n"
    assert result.stderr.splitlines() == [
        f"Installing the data libraries ({project}/scripts/requirements.txt) into {project}/.venv",
        f"system -m venv {project}/.venv",
        f"venv -m pip install --quiet -r {project}/scripts/requirements.txt",
    ]
    assert "PYTHON=python3: expected" in chosen(PYTHON="python3", status=2).stderr
