"""The whole trainer under ASan and UBSan. It frees nothing at its end, so leaks are not counted."""

from dataclasses import replace

import pytest
from helpers import FOR_INT8, ROWS

NO_LEAK_CHECK = {"ASAN_OPTIONS": "detect_leaks=0"}
MIXTURE = replace(FOR_INT8, experts=5, expert_ffn=64, shared_ffn=64)


@pytest.mark.parametrize(
    ("flags", "changes", "ranks"),
    [
        (["--recompute", "none", "--profile"], {"files": 2}, None),
        (["--recompute", "full", "--batching", "padded"], {"tied": True, "dtype": "F16"}, 3),
        (["--freeze", "*.embed_tokens.*,*.layers.0.*", "--freeze", "*.k_proj.*", "--keep-best"], {}, 2),
        (["--recompute", "light8"], {}, None),
        (["--int8", "--freeze", "*.mlp.*"], {"spec": FOR_INT8, "tied": True}, 3),
        (["--int8", "--lora-rank", 3, "--balance-loss", 1], {"spec": MIXTURE, "split_experts": True}, 2),
    ],
)
def test_a_run_is_clean(cpu_build, tiny_model, tmp_path, flags, changes, ranks):
    flags = [*flags, "--steps", 2, "--batch", 2, "--save-every", 1, "--dump-grads", tmp_path / "gradients"]
    inputs = {"model": tiny_model(**changes), "val": ROWS[:2], "ranks": ranks}
    run = cpu_build("bf16-sanitize").train(*flags, env=NO_LEAK_CHECK, **inputs)
    assert run.stderr == ""
    assert len(run.series("loss")) == 2
