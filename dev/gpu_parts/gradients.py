"""The model's loss and gradients against transformers, PEFT and the CPU's emulation of 8 bits."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import trainer
from chatdata.shards import read_shards
from make_tiny_model import PRESETS, ModelSpec
from trainer import Run

from gpu_parts.part import LOSS_LIMIT, OFFLOAD_ALL, TRANSFORMERS_LOCK, Part, require

EMULATED_ERROR_RATIO = 1.25  # of the GPU's median gradient error to that of the CPU's emulation
EMULATED_WORST_RATIO = 2.5  # of any one tensor's, to its own in the emulation or to the median, whichever is larger
LONG_TOKENS = 131072
# In such a pack each mixer's first product has over 2^31 elements, and the MLP takes four bands.
BROAD_QWEN = replace(PRESETS["wide"], layers=3, attention_interval=2, hidden=256, heads=32, key_heads=18)
NARROW_QWEN = replace(PRESETS["qwen3_5"], layers=2, attention_interval=2, heads=1, kv_heads=1)
LONG_PACK_LIMITS = {"bf16": 0.03, "--int8": 0.1, "--fp8": 0.2}  # in 8 bits, other packs round by other scales
REAL_JOB = ("--max-tokens", 512, "--overflow", "cut", "--val-share", 0.15, "--tokens", 2048, "--lr", 5e-5, "--ranks", 1)


def check_against_transformers(part: Part, *mode: object, spec: ModelSpec) -> str:
    model = part.make_model(spec, steered=True)
    with TRANSFORMERS_LOCK:
        import check_model  # here, so that the other parts need not wait for torch

    return require_transformers_gradients(part, model, check_model.edge_rows(model, part.options.tokens), *mode)


def check_real_gradients(part: Part, *mode: object) -> str:
    model = part.options.checkpoint
    rows = trainer.chat_pack(model, part.options.chats, part.options.tokens, part.work)
    return require_transformers_gradients(part, model, rows, *mode)


def check_real_job(part: Part) -> str:
    """The user's one command. transformers then reads the export, and measures what it has learned."""
    model, script = part.options.checkpoint, trainer.ROOT / "scripts/finetune.sh"
    finished = part.run(script, model, part.options.chats, "--trainer", part.options.trainer, *REAL_JOB)
    run = Run(**vars(finished), out=part.work / "out")
    (shards,) = (part.work / "data").iterdir()
    held_out = read_shards(shards, "val")
    with TRANSFORMERS_LOCK:
        import reference

        before, after = (
            reference.mean_loss(reference.load_model(folder, device=reference.default_device()), held_out)
            for folder in (model, run.out / "model")
        )
    reported = run.series("val_loss")[-1]
    summary = f"{len(run.series('loss'))} steps; the loss on {len(held_out)} held-out chats goes from {before:.4f} to "
    summary += f"{after:.4f} in transformers, and the trainer reports {reported:.4f}"
    require(abs(reported - after) <= LOSS_LIMIT, f"the export is not the model that was trained: {summary}")
    require(after < before - LOSS_LIMIT, f"the loss hardly falls: {summary}")
    return summary


def require_transformers_gradients(part: Part, model: Path, rows: Sequence[trainer.Row], *mode: object) -> str:
    with TRANSFORMERS_LOCK:
        import check_model
        import reference

    step = check_model.trainer_step([part.options.trainer], model, rows, part.work, *mode, timeout=part.seconds_left())
    part.log(step.run)
    require(step.is_bf16, "the trainer is not a bf16 build")
    with TRANSFORMERS_LOCK:
        comparison = check_model.compare(step, model, rows, reference.default_device())
    part.log(comparison.table())
    failures = comparison.failures(pools_norms=model == part.options.checkpoint)
    require(not failures, "\n".join([*failures, comparison.summary()]))
    return comparison.summary()


def check_adapters(part: Part, *mode: object) -> str:
    model = part.make_model(PRESETS["qwen3_5"], steered=True)
    with TRANSFORMERS_LOCK:
        import check_model
        import lora_reference
        import reference
        import routing

        adapter = lora_reference.write_adapter(model, part.work / "adapter", 16)
    if part.has_experts:
        routing.keep_steering(adapter, model)
    rows = check_model.edge_rows(model, part.options.tokens)
    step = check_model.trainer_step([part.options.trainer], model, rows, part.work, "--lora-from", adapter, *mode)
    with TRANSFORMERS_LOCK:
        comparison = lora_reference.compare(step, model, adapter, rows, reference.default_device())
    part.log(comparison.table())
    require(not comparison.failures(), "\n".join([*comparison.failures(), comparison.summary()]))
    return comparison.summary()


def check_8_bit_error(part: Part, precision: str, spec: ModelSpec, with_adapters: bool = False) -> str:
    """Both errors are against the fp32 CPU build without the flag `precision`."""
    model = part.make_model(spec, steered=True)
    with TRANSFORMERS_LOCK:
        import check_model
        import lora_reference

        lora = ["--lora-from", lora_reference.write_adapter(model, part.work / "adapter", 16)] if with_adapters else []
    rows = check_model.edge_rows(model, part.options.tokens)
    cpu = ["env", "OMP_NUM_THREADS=4", part.options.build / "cpu-fp32/train_qwen"]
    exact = check_model.trainer_step(cpu, model, rows, part.work / "exact", *lora)

    def errors(launch: Sequence[object], name: str) -> dict[str, float]:
        step = check_model.trainer_step(launch, model, rows, part.work / name, precision, *lora)
        return check_model.Errors.between(step, exact).gradients

    return require_emulated_errors(errors([part.options.trainer], "gpu"), errors(cpu, "emulated"))


def require_emulated_errors(found: dict[str, float], emulated: dict[str, float]) -> str:
    """Each has an error for every gradient. One tensor's may be small by chance, so no limit is below the median's."""
    median, expected = statistics.median(found.values()), statistics.median(emulated.values())
    ratios = {name: error / max(emulated[name], expected) for name, error in found.items()}
    worst = max(ratios, key=lambda name: ratios[name])
    summary = f"median gradient error {median:.4f}, emulated {expected:.4f}: {median / expected:.3f}x; "
    summary += f"worst {ratios[worst]:.2f}x, in {worst}"
    require(expected / EMULATED_ERROR_RATIO <= median <= expected * EMULATED_ERROR_RATIO, summary)
    require(ratios[worst] <= EMULATED_WORST_RATIO, summary)
    return summary


def check_long_pack(
    part: Part, *precisions: str, spec: ModelSpec = BROAD_QWEN, example_tokens: int = LONG_TOKENS // 32
) -> str:
    """The same examples in one pack and in many, in bf16 and with each flag of `precisions`. Each row counts in a
    gradient: if a tenth of them were misplaced, that would be an error of 0.4."""
    with TRANSFORMERS_LOCK:
        import check_model

    model, launch = part.make_model(spec, steered=True), [part.options.trainer]
    rows = trainer.random_rows([example_tokens] * (LONG_TOKENS // example_tokens), spec.vocabulary)

    def step(precision: str, tokens: int) -> "check_model.TrainerStep":
        flags = ["--tokens", tokens, "--recompute", "full", "--offload", "inputs"]
        flags += [precision] if precision != "bf16" else []
        return check_model.trainer_step(launch, model, rows, part.work / f"{precision}-{tokens}", *flags)

    summaries = []
    for precision in "bf16", *precisions:
        errors = check_model.Errors.between(step(precision, LONG_TOKENS), step(precision, LONG_TOKENS // 8))
        worst = max(errors.gradients, key=lambda name: errors.gradients[name])
        error = errors.gradients[worst]
        summaries.append(f"{precision}: the loss within {errors.loss:.1e}, the worst gradient {error:.1e}: {worst}")
        require(errors.loss <= 1e-3 and error <= LONG_PACK_LIMITS[precision], summaries[-1])
    return "\n".join(summaries)


def check_long_example(part: Part) -> str:
    rows = trainer.random_rows([LONG_TOKENS], NARROW_QWEN.vocabulary)
    return require_transformers_gradients(part, part.make_model(NARROW_QWEN), rows, *OFFLOAD_ALL)
