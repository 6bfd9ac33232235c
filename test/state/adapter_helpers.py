"""What the tests of LoRA share."""

import peft
import reference
import torch
import transformers
from helpers import ROWS


def assert_adapter_gives_the_merged_logits(model, out, multimodal):
    loader = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    ids = torch.tensor([ROWS[2]["input_ids"]])
    with torch.no_grad():
        base = loader.from_pretrained(model, dtype=torch.float32)
        before = base(input_ids=ids).logits
        adapted = peft.PeftModel.from_pretrained(base, out / "adapter")(input_ids=ids).logits
        expected = reference.load_model(out / "model")(input_ids=ids).logits
    assert reference.relative_error(adapted, expected) < 1e-5 < 1e-4 < reference.relative_error(before, expected)
