"""NCCL, between ranks that share the GPU."""

import re

import trainer

from gpu_parts.part import TRAINING, Part, last_line, require, require_following


def check_8_bit_ranks(part: Part, *mode: object, ranks: int = 2) -> str:
    """One step: 8 bits amplify any rounding of the weights, so later ones drift apart faster than in bf16."""
    flags = (*part.prepare_random(*mode, packs=4), "--steps", 1, "--batch", 3)
    alone, shared = part.train("alone", *flags), part.train("shared", *flags, "--shard-ranks", ranks, ranks=ranks)
    errors = {key: abs(shared.series(key)[0] / alone.series(key)[0] - 1) for key in ("loss", "grad_norm")}
    summary = (
        f"{ranks} ranks against 1: the loss within {errors['loss']:.1e}, the norm within {errors['grad_norm']:.1e}"
    )
    require(errors["loss"] <= 1e-7 and errors["grad_norm"] <= 2**-9, summary)
    return summary


def check_resuming_on_other_ranks(part: Part) -> str:
    flags = (*part.prepare_chats(), *TRAINING, "--batch", 4)
    whole = part.train("whole", *flags, "--save-every", 2, ranks=2)
    return require_following(part.resume(whole, 2, *flags, ranks=3), whole, first_step=3)


def check_ranks(part: Part, *mode: object, ranks: int, shard_ranks: int) -> str:
    flags = (*part.prepare_chats(), *TRAINING, *mode, "--batch", 8)
    shared = part.train("shared", *flags, "--shard-ranks", shard_ranks, ranks=ranks)
    return require_following(shared, part.train("alone", *flags))


def check_fallback(part: Part, reason: str, shim: bool = False) -> str:
    """Ranks that share a GPU cannot use the copy engines. A run that tries them must find that out, and say why."""
    part.env = {"TRAIN_QWEN_COPY_ENGINES": "1", "NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": f"{part.work}/nccl.%p.log"}
    part.env["NCCL_WIN_ENABLE"] = "0"  # or NCCL 2.28.9 would give such ranks symmetric memory
    if shim:
        part.run("cc", "-shared", "-fPIC", trainer.ROOT / "dev/nccl_shim.c", "-o", "shim.so")
    tool = ["env", f"LD_PRELOAD={part.work}/shim.so"] if shim else []
    run = part.train("out", *part.prepare_random(packs=2), "--steps", 1, ranks=2, tool=tool)
    (path,) = re.findall(r"(?m)^collectives: (.*)", run.stdout)
    require(reason in path or "need a build with NCCL 2.28" in path, f"expected that {reason}: {path}")
    logs = "".join(file.read_text() for file in part.work.glob("nccl.*.log"))
    channels = max(int(count) for count in re.findall(r"(\d+) (?:coll|p2p) channels,", logs))
    (set_aside,) = re.findall(r"(\d+) SMs set aside", path)
    require(channels <= int(set_aside), f"NCCL has {channels} channels: {path}")
    return f"{channels} channels | {path}"


def check_self_check(part: Part) -> str:
    return last_line(part.run(part.options.trainer, "--self-check", ranks=2))
