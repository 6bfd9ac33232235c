"""SmolLM2-135M-Instruct's pretrained weights, on real chats and on the project's own."""

import check_model
import pytest
import reference
from chatdata.shards import read_shards
from helpers import shared_file
from make_tiny_model import DEMO_CHATS
from trainer import ROOT, execute, tokenize

NAME, REVISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"
PACK_TOKENS = 256


@pytest.fixture(scope="module")
def smollm2():
    """Where `make demo` keeps it too."""
    folder = ROOT / "models/SmolLM2-135M-Instruct"
    download = execute([ROOT / "scripts/download.sh", NAME, folder, "--revision", REVISION])
    if download.status != 0:
        pytest.skip(f"{NAME} could not be downloaded: {download.stderr.strip()[-200:]}")
    return folder


def chat_file(name):
    return DEMO_CHATS if name == "own" else shared_file(f"chats/{name}.json")


@pytest.fixture(scope="module", params=["own", "kto_en_demo"])
def chats(request, smollm2, tmp_path_factory):
    """The file's short conversations, whole."""
    limits = ["--max-tokens", PACK_TOKENS // 2, "--overflow", "drop"]
    return read_shards(tokenize(smollm2, tmp_path_factory.mktemp("chats"), *limits, chat_file(request.param)))


def test_the_loss_and_every_gradient_match_transformers(cpu, smollm2, chats, tmp_path):
    rows = check_model.first_pack(chats, PACK_TOKENS)
    assert len(rows) > 1
    assert check_model.check_model([cpu.program], smollm2, rows, tmp_path).failures() == []


def test_the_held_out_loss_falls(cpu, smollm2, chats):
    val, rows = chats[:4], chats[4:]
    before = reference.mean_loss(reference.load_model(smollm2), val)
    run = cpu.train("--steps", 4, "--lr", 5e-5, model=smollm2, rows=rows, val=val, tokens=PACK_TOKENS)
    assert run.series("val_loss")[-1] < before - 0.02
