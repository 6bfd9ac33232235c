"""--lora-from, with adapters that PEFT began in other ways than its default."""

import lora_reference
import peft
import pytest
import reference
from helpers import ROWS


@pytest.mark.parametrize("start", ["pissa_niter_2", "olora"])
def test_a_start_that_changes_the_base_is_refused(cpu, tmp_path, start):
    adapter = lora_reference.write_adapter(cpu.model, tmp_path, 2, init_lora_weights=start)
    cpu.refuses(["init_lora_weights", start], "--lora-from", adapter)


def test_a_start_that_leaves_the_base_gives_pefts_loss(cpu, tmp_path):
    adapter = lora_reference.write_adapter(cpu.model, tmp_path, 2, init_lora_weights="gaussian")
    expected = reference.mean_loss(peft.PeftModel.from_pretrained(reference.load_model(cpu.model), adapter), ROWS[:2])
    run = cpu.train("--eval-only", "--lora-from", adapter, val=ROWS[:2])
    assert run.series("val_loss") == pytest.approx([expected], abs=1e-5)
