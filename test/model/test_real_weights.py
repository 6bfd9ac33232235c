"""SmolLM2-135M-Instruct's pretrained weights, on real chats and on the project's own."""

import json

import check_model
import peft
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


def short_chats(model, name, max_tokens, folder):
    """The file's conversations that are no longer than that, whole. A preference label would drop half of them."""
    file = DEMO_CHATS
    if name != "own":
        rows, file = json.loads(shared_file(f"chats/{name}.json").read_text("utf-8")), folder / "chats.json"
        file.write_text(json.dumps([{"messages": row["messages"]} for row in rows]))
    return read_shards(tokenize(model, folder / "chats", "--max-tokens", max_tokens, "--overflow", "drop", file))


@pytest.mark.parametrize("name", ["own", "kto_en_demo"])
def test_the_loss_and_every_gradient_match_transformers(cpu, smollm2, tmp_path, name):
    rows = check_model.first_pack(short_chats(smollm2, name, PACK_TOKENS // 2, tmp_path), PACK_TOKENS)
    assert len(rows) > 1
    assert check_model.check_model([cpu.program], smollm2, rows, tmp_path).failures() == []


@pytest.mark.parametrize(("name", "held_out", "steps", "tokens"), [("own", 4, 4, 256), ("kto_en_demo", 11, 8, 512)])
def test_the_held_out_loss_falls(cpu, smollm2, tmp_path, name, held_out, steps, tokens):
    """The project's chats share one style, which shows at once. Real ones share less, and need more tokens."""
    chats = short_chats(smollm2, name, 192, tmp_path)
    val, rows = chats[:held_out], chats[held_out:]
    before = reference.mean_loss(reference.load_model(smollm2), val)
    run = cpu.train("--steps", steps, "--lr", 5e-5, model=smollm2, rows=rows, val=val, tokens=tokens)
    assert run.series("val_loss")[-1] < before - 0.02


def test_an_adapter_lowers_the_held_out_loss_under_peft(cpu, smollm2, tmp_path):
    chats = short_chats(smollm2, "own", 192, tmp_path)
    val, rows = chats[:4], chats[4:]
    base = reference.load_model(smollm2)
    before = reference.mean_loss(base, val)
    flags = ("--lora-rank", 8, "--no-merge", "--steps", 4, "--lr", 1e-3)
    run = cpu.train(*flags, model=smollm2, rows=rows, val=val, tokens=PACK_TOKENS)
    after = reference.mean_loss(peft.PeftModel.from_pretrained(base, run.out / "adapter"), val)
    assert after == pytest.approx(run.series("val_loss")[-1], abs=1e-4)
    assert after < before - 0.02
