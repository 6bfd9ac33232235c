"""What must not change a run's bits: repeating it, recomputing, freezing, offloading and resuming."""

import math

import trainer
from chatdata.shards import write_shards

from gpu_parts.part import (
    MIN_LOSS_FALL,
    OFFLOAD_ALL,
    SMALL_INT8_QWEN,
    SMALL_QWEN,
    TRAINING,
    Part,
    require,
    require_same_bits,
)

PAIRS_GRADIENT_LIMIT = 0.15  # relative, for each matrix
RESERVED_GIB = 3  # of --gpu-gib
KEPT = "room to keep gathered weights"


def check_freezing(part: Part) -> str:
    """What trains gets the gradient that it gets when all does, and an evaluation alone gives a run's first."""
    from safetensors.numpy import load_file  # it comes with transformers, which most parts do without

    flags = part.prepare_random(packs=2)
    write_shards(part.work / "data", "val", trainer.random_rows([100, 200], SMALL_QWEN.vocabulary, seed=1))
    frozen = "*.embed_tokens.*,*.layers.0.input_layernorm.*,*.down_proj.*,*.up_proj.*,*.k_proj.*,*.in_proj_z.*,*.A_log"
    whole = part.train("whole", *flags, "--steps", 1, "--dump-grads", "whole.safetensors")
    part.train("some", *flags, "--steps", 1, "--dump-grads", "some.safetensors", "--freeze", frozen)
    part.train(
        "top", *flags, "--steps", 1, "--dump-grads", "top.safetensors", "--freeze", "*.embed_tokens.*,*.layers.0.*"
    )
    expected = load_file(part.work / "whole.safetensors")
    found = [item for name in ("some", "top") for item in load_file(part.work / f"{name}.safetensors").items()]
    different = [name for name, gradient in found if gradient.tobytes() != expected[name].tobytes()]
    require(not different, f"other gradients than without --freeze: {', '.join(different)}")
    alone = part.train("alone", *flags, "--eval-only")
    require(alone.metrics == whole.metrics[:1], f"--eval-only gave {alone.metrics}, and a run {whole.metrics[0]}")
    return f"{len(found)} gradients have the same bits"


def check_same_bits(part: Part, *mode: object) -> str:
    flags = (*part.prepare_random(*mode, packs=4), "--steps", 2, "--batch", 2, "--lr", 1e-3)
    first = part.train("first", *flags, "--recompute", "none", "--dump-grads", "first.safetensors")
    levels = ["none", "light", "mlp", "full", "auto"]
    levels += ["light8"] if "--int8" in mode or "--fp8" in mode else []  # where every level rounds gate and up
    for level in levels:
        require_same_bits(
            part.train(level, *flags, "--recompute", level, "--dump-grads", f"{level}.safetensors"), first
        )
        gradients = [(part.work / f"{name}.safetensors").read_bytes() for name in (level, "first")]
        require(gradients[0] == gradients[1], f"--recompute {level} gives other gradients than the first run")
    return f"a second run has the same gradients and weights under --recompute {', '.join(levels)}"


def check_offloading(part: Part, *mode: object, ranks: int | None = None) -> str:
    flags = (*part.prepare_random(*mode, packs=5), *TRAINING, "--batch", 4)
    offloaded = part.train("offloaded", *flags, *OFFLOAD_ALL, "--save-every", 2, ranks=ranks)
    require("pinned in" in offloaded.stdout, "nothing was offloaded")
    require_same_bits(offloaded, part.train("plain", *flags, ranks=ranks))
    if not ranks:
        require_same_bits(part.resume(offloaded, 2, *flags, "--offload", "none"), offloaded, first_step=3)
    return "the same bits with everything on the host"


def check_keeping_weights(part: Part, *mode: object, ranks: int) -> str:
    """With memory to spare, weights stay gathered; with a little less, only their casts stay; then neither does."""
    flags = (*part.prepare_random(*mode, packs=6), "--steps", 2, "--batch", 2 * ranks, "--lr", 1e-3)

    def plan_gib(*more: object) -> float:
        command = (part.options.trainer, "--model", "model", "--data", "data", "--plan", "--world", ranks)
        return float(part.run(*command, *flags, *more).summary["peak_gib"])

    smaller = ("--gpu-gib", RESERVED_GIB + plan_gib("--gpu-gib", 8) - 1e-4)
    require(plan_gib(*smaller) > plan_gib("--gpu-gib", 8, "--recompute", "none"), "the smaller GPU keeps no casts")
    gathered = part.train("gathered", *flags, "--gpu-gib", 8, ranks=ranks)
    casts = part.train("casts", *flags, *smaller, ranks=ranks)
    require(
        KEPT in gathered.stdout and KEPT not in casts.stdout, "expected only the larger GPU to keep gathered weights"
    )
    neither = part.train("neither", *flags, "--recompute", "none", ranks=ranks)
    require_same_bits(gathered, neither)
    require_same_bits(casts, neither)
    return "the same bits with gathered weights kept, with their casts, and with neither"


def check_resuming(part: Part, *mode: object, ranks: int | None = None) -> str:
    flags = (*part.prepare_random(*mode, packs=5), *TRAINING, "--batch", 2)
    whole = part.train("whole", *flags, "--save-every", 2, ranks=ranks)
    require_same_bits(part.resume(whole, 2, *flags, ranks=ranks), whole, first_step=3)
    return "the same bits as the undisturbed run"


def check_pairs(part: Part, *mode: object, ranks: int | None = None) -> str:
    """The resumed run has no stored reference, so it loads the starting model and evaluates that again."""
    from safetensors.numpy import load_file

    part.make_model(SMALL_INT8_QWEN)
    lengths = [(1, 1, 2), (20, 43, 45), (9, 120, 30), (30, 3, 70)] * 2
    write_shards(part.work / "data", "train", trainer.random_pairs(lengths, SMALL_QWEN.vocabulary))
    flags = ("--tokens", 384, *TRAINING, "--batch", 2)
    whole = part.train("whole", *flags, *mode, "--save-every", 2, "--dump-grads", "whole.dump", ranks=ranks)
    losses = whole.series("loss")
    require(abs(losses[0] - math.log(2)) < 1e-8, f"the first loss is {losses[0]}, and not ln 2")
    require(losses[-1] < losses[0] - MIN_LOSS_FALL, f"the loss hardly falls: {losses}")
    require_same_bits(part.resume(whole, 2, *flags, *mode, ranks=ranks), whole, first_step=3)
    part.train("plain", *flags, "--steps", 1, "--dump-grads", "plain.dump")
    found, plain = (load_file(part.work / f"{name}.dump") for name in ("whole", "plain"))
    matrices = [name for name in plain if name.endswith(("proj.weight", "lm_head.weight"))]
    worst = max(float(((found[name] - plain[name]) ** 2).sum() / (plain[name] ** 2).sum()) ** 0.5 for name in matrices)
    require(worst < PAIRS_GRADIENT_LIMIT, f"a gradient is {worst:.3f} from that of one rank in bf16")
    return (
        f"loss ln 2 to {losses[-1]:.3f}, gradients within {worst:.3f} of one rank's in bf16, resumed with the same bits"
    )
