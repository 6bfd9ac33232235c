"""An export's README.md, and the name of its base."""

import json
import shutil

import pytest
from helpers import ROWS
from huggingface_hub import ModelCard
from trainer import ROOT, execute


def test_the_card_has_the_base_the_counts_the_flags_and_the_losses(cpu, model_copy, tmp_path):
    model = model_copy().rename(tmp_path / "my `base`\n<b>")
    (model / "README.md").write_text("the base's card")
    run = cpu.train("--steps", 2, "--lr", 1e-3, "--warmup", "50%", model=model, val=ROWS[:3])
    card = ModelCard.load(run.out / "model/README.md")
    assert card.data.base_model is None
    assert "# A fine-tune of `my ?base??<b>`" in card.text
    assert str(tmp_path) not in card.content
    for words in (
        "| training | 16 | 390 |",
        "| validation | 3 | 82 |",
        "`--lr 0.001`",
        "`--warmup 50%`",
        "`--steps 2`",
    ):
        assert words in card.text
    for loss in run.series("loss") + run.series("val_loss"):
        assert f"| {loss:.4f} |" in card.text
    assert "lora" not in card.text
    assert "balance" not in card.text

    second = cpu.train("--steps", 1, model=run.out / "model").out / "model"
    assert (second / "README_base.md").read_text() == "the base's card"
    assert (second / "README_base_2.md").read_text() == card.content


@pytest.mark.parametrize("downloaded", [False, True], ids=["cache", "download.sh"])
def test_a_base_from_the_hub_is_named_as_there(cpu, tmp_path, downloaded):
    cached = tmp_path / "hub/models--some-one--Tiny-0.1B"
    model = shutil.copytree(cpu.model, cached / "snapshots" / ("a" * 40))
    if downloaded:
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text("a" * 40)
        env = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
        execute([ROOT / "scripts/download.sh", "some-one/Tiny-0.1B", model := tmp_path / "mine"], env=env).succeeded()
    out = cpu.train("--steps", 1, "--lora-rank", 2, model=model).out
    assert (
        json.loads((out / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == "some-one/Tiny-0.1B"
    )
    for folder, relation in ("adapter", "adapter"), ("model", "finetune"):
        card = ModelCard.load(out / folder / "README.md")
        assert (card.data.base_model, card.data.base_model_relation) == ("some-one/Tiny-0.1B", relation)
        assert "`--lora-rank 2`" in card.text
    assert not (out / "model/.cache").exists()
