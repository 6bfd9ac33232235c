"""Times a PyTorch fine-tuning step of Qwen3.8-27B's shape on one GPU: the yardstick for train_qwen.

    .venv/bin/pip install -r dev/peer_requirements.txt
    PYTORCH_ALLOC_CONF=expandable_segments:True .venv/bin/python dev/peer_step.py tuned --keep 14

One rank of an FSDP2 job is run with PyTorch's fake process group, so memory and compute are those of a real
rank and the network costs nothing. Weights, gradients and Adam moments are bf16, the peer's cheapest setting.

Recipes, each adding to the one before:
  stock   transformers alone, padded 2D batches, activation checkpointing
  fused   + flash-linear-attention and causal-conv1d
  packed  + full 1D packs, with FlashAttention-2's variable-length kernel
  tuned   + FlashQLA's delta rule, Liger's norm, RoPE, SwiGLU and in-place loss, FLA's gated norm,
            and --keep layers that are not recomputed; --fp8 adds torchao's FP8 products under torch.compile

Prints one JSON line with the median step's rate. Tokens are real tokens: padding is not counted.
The weights are random. The first run of a recipe compiles kernels for 3 to 5 minutes; later ones take 60 to 90 s.
Without a GPU only `stock` runs, which tries the script and measures nothing of use.
"""

import argparse
import importlib.machinery
import importlib.util
import json
import os
import subprocess
import sys
import time
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

SHAPES = {  # hidden, ffn, layers, query heads, kv heads, delta-rule value heads, tied head
    "27b": (5120, 17408, 64, 24, 4, 48, False),
    "9b": (4096, 12288, 32, 16, 4, 32, False),
    "4b": (2560, 9216, 32, 16, 4, 32, True),
    "0.8b": (1024, 3584, 24, 8, 2, 16, True),
    "35b-a3b": (2048, 512, 40, 16, 2, 32, False),  # the width is that of each expert, and of the shared one
}
EXPERTS = {"35b-a3b": dict(num_experts=256, num_experts_per_tok=8)}
WORKERS = 12
WORKER = int(os.environ.get("PEER_WORKER", -1))  # from 0 up in a process that only compiles kernels
VOCAB = 248320 if WORKER < 0 else 1024
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def example_lengths() -> Iterator[int]:
    """ultrachat_200k's lengths, modelled: gamma with shape 5 and mean 1258."""
    rng = np.random.default_rng(0)
    while True:
        yield int(np.clip(rng.gamma(5, 1258 / 5), 32, 8192))


def batches(recipe: str, budget: int) -> Iterator[list[int]]:
    """The lengths of each step's examples."""
    rows: list[int] = []
    for length in example_lengths():
        length = min(length, budget)
        padded = recipe in ("stock", "fused")
        size = max([*rows, length]) * (len(rows) + 1) if padded else sum(rows) + length
        if size > budget:
            if not padded and sum(rows) < budget:
                rows.append(budget - sum(rows))  # a conversation is cut to fill the pack
            yield rows
            rows = []
        rows.append(length)


def model_inputs(recipe: str, rows: list[int]) -> dict[str, Any]:
    lengths = torch.tensor(rows, device=DEVICE)
    if recipe in ("stock", "fused"):
        ids = torch.randint(VOCAB, (len(rows), max(rows)), device=DEVICE)
        mask = torch.arange(max(rows), device=DEVICE) < lengths[:, None]
        return dict(input_ids=ids, attention_mask=mask.long(), labels=ids.masked_fill(~mask, -100))
    ids = torch.randint(VOCAB, (1, sum(rows)), device=DEVICE)
    positions = torch.cat([torch.arange(n, device=DEVICE) for n in rows])[None]
    bounds = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    return dict(
        input_ids=ids,
        position_ids=positions,
        labels=ids.masked_fill(positions == 0, -100),
        seq_idx=torch.repeat_interleave(lengths).int()[None],
        cu_seq_lens_q=bounds,
        cu_seq_lens_k=bounds,
        max_length_q=max(rows),
        max_length_k=max(rows),
    )


def varlen_attention(module: Any, q: Any, k: Any, v: Any, mask: Any, **inputs: Any) -> tuple[torch.Tensor, None]:
    bounds, longest = inputs["cu_seq_lens_q"], inputs["max_length_q"]
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    out = torch.ops.aten._flash_attention_forward(
        q, k, v, bounds, bounds, longest, longest, 0.0, True, False, scale=inputs["scaling"]
    )[0]
    return out[None], None


def choose_kernels(recipe: str, notes: list[str]) -> None:
    """Must run before transformers is imported, which binds its kernels once."""
    if recipe == "stock":
        sys.modules["fla"] = sys.modules["causal_conv1d"] = None  # type: ignore[assignment]
        return
    os.environ["FLA_FLASH_QLA"] = str(int(recipe == "tuned"))
    import fla.ops.gated_delta_rule  # noqa: F401

    if recipe == "tuned":
        import flash_qla  # noqa: F401  FLA would fall back to its own kernels without a word
    if not importlib.util.find_spec("causal_conv1d"):
        from fla.modules.causal_conv1d import causal_conv1d

        def causal_conv1d_fn(
            x: Any, weight: Any, bias: Any = None, activation: Any = None, cu_seq_lens_q: Any = None
        ) -> Any:
            y, _ = causal_conv1d(x.transpose(1, 2), weight, bias, activation=activation, cu_seqlens=cu_seq_lens_q)
            return y.transpose(1, 2)

        stand_in: Any = types.ModuleType("causal_conv1d")
        stand_in.__spec__ = importlib.machinery.ModuleSpec("causal_conv1d", None)
        stand_in.causal_conv1d_fn = causal_conv1d_fn
        sys.modules["causal_conv1d"] = stand_in
        notes.append("no causal-conv1d: FLA's convolution stands in")


def compile_in_parallel(args: argparse.Namespace) -> None:
    """FLA's autotuner compiles hundreds of variants in turn. Workers on a one-layer model share that out."""
    if WORKER < 0:
        command = [sys.executable, *sys.argv, "--layers=1", "--world=1", "--steps=1"]
        environment = os.environ | {"FLA_CACHE_RESULTS": "0", "OMP_NUM_THREADS": "1"}
        workers = [
            subprocess.Popen(command, env=environment | {"PEER_WORKER": str(i)}, stdout=subprocess.DEVNULL)
            for i in range(WORKERS)
        ]
        for worker in workers:
            worker.wait()
        return
    from triton.runtime.autotuner import Autotuner

    prune = Autotuner.prune_configs
    Autotuner.prune_configs = lambda self, kwargs: (c := prune(self, kwargs))[1:][WORKER::WORKERS] + c[:1]
    SHAPES[args.model] = (SHAPES[args.model][0], 256, *SHAPES[args.model][2:])


def make_collectives_local(world: int) -> None:
    """Collectives become local copies of the real size, so the buffers hold live numbers."""
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives as collectives

    def all_gather(self: Any, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: Any) -> None:
        for row in output_tensor.view(world, -1)[1:]:  # the input is row 0
            row.copy_(input_tensor)

    def reduce_scatter(self: Any, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: Any) -> None:
        output_tensor.copy_(input_tensor.view(world, -1)[0])

    collectives.DefaultAllGather.__call__ = all_gather  # type: ignore[assignment, method-assign]
    collectives.DefaultReduceScatter.__call__ = reduce_scatter  # type: ignore[assignment, method-assign]


def use_fp8(model: Any, sharded: bool) -> None:
    """One scale a tensor, torchao's fastest recipe. Compiling fuses the casts into their neighbours."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(enable_fsdp_float8_all_gather=sharded)
    convert_to_float8_training(model.model, config=config, module_filter_fn=lambda m, _: m.out_features >= 512)
    torch._dynamo.config.recompile_limit = 64
    for name, module in model.named_modules():
        if name.endswith(".mlp") or ("attn." in name and type(module).__name__ == "Float8Linear"):
            module.compile(dynamic=False)


def build_model(args: argparse.Namespace) -> Any:
    import transformers
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    hidden, ffn, layers, heads, kv_heads, value_heads, tied = SHAPES[args.model]
    family, prefix, widths = "qwen3_5", "Qwen3_5", dict(intermediate_size=ffn)
    if args.model in EXPERTS:
        family, prefix = "qwen3_5_moe", "Qwen3_5Moe"
        widths = dict(moe_intermediate_size=ffn, shared_expert_intermediate_size=ffn, **EXPERTS[args.model])
    qwen = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    config = getattr(transformers, prefix + "TextConfig")(
        vocab_size=VOCAB,
        hidden_size=hidden,
        **widths,
        num_hidden_layers=args.layers or layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        linear_num_value_heads=value_heads,
        tie_word_embeddings=tied,
        use_cache=False,
    )
    if args.recipe in ("packed", "tuned"):
        transformers.AttentionInterface.register("varlen", varlen_attention)
        config._attn_implementation = "varlen"
    if args.recipe == "tuned":
        from fla.modules import FusedRMSNormGated
        from liger_kernel import transformers as liger

        # Its fused loss works in 256-token chunks, which cost 0.3 s a step. Under --fp8 the compiler fuses SwiGLU.
        swiglu = args.experts == "liger" if args.model in EXPERTS else not args.fp8
        getattr(liger, "apply_liger_kernel_to_" + family)(fused_linear_cross_entropy=False, swiglu=swiglu)
        setattr(qwen, prefix + "RMSNormGated", FusedRMSNormGated)
    if args.model in EXPERTS and args.experts == "grouped_mm":
        config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        model = getattr(qwen, prefix + "ForCausalLM")(config).to(torch.bfloat16)
    if args.fp8:
        use_fp8(model, sharded=args.world > 1)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for layer in list(model.model.layers)[::-1][: args.keep]:
        layer.gradient_checkpointing = False

    if args.world > 1:
        torch.distributed.init_process_group("fake", rank=0, world_size=args.world, store=FakeStore())
        make_collectives_local(args.world)
        mesh = init_device_mesh(DEVICE, (args.world,))
        for layer in model.model.layers:
            fully_shard(layer, mesh=mesh)
        fully_shard(model, mesh=mesh)
    model.to_empty(device=DEVICE)
    if tied and args.world == 1:
        model.tie_weights()
    with torch.no_grad():
        for name, p in model.named_parameters():
            local = p.to_local() if hasattr(p, "to_local") else p
            local.normal_(1.0 if name.endswith("linear_attn.norm.weight") else 0.0, 0.02)
    model.model.rotary_emb = getattr(qwen, prefix + "TextRotaryEmbedding")(config).to(DEVICE)
    if args.lora:
        import peft

        adapters = peft.LoraConfig(r=args.lora, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)
        model.enable_input_require_grads()
    return model.train()


def compute_loss(model: Any, recipe: str, inputs: dict[str, Any]) -> Any:
    if recipe != "tuned":
        return model(**inputs).loss
    from liger_kernel.transformers import LigerCrossEntropyLoss

    targets = inputs.pop("labels")[0].roll(-1)
    return LigerCrossEntropyLoss()(model(**inputs).logits.view(-1, VOCAB), targets)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=["stock", "fused", "packed", "tuned"])
    parser.add_argument("--model", choices=SHAPES, default="27b")
    parser.add_argument("--layers", type=int, help="cut the model to this many layers")
    parser.add_argument("--world", type=int, default=8, help="ranks of the job that this one belongs to")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--keep", type=int, default=0, help="layers that keep their activations")
    parser.add_argument("--fp8", action="store_true", help="FP8 products in the layers; needs the tuned recipe")
    parser.add_argument("--experts", choices=["grouped_mm", "liger"], default="grouped_mm", help="their kernels")
    parser.add_argument("--lora", type=int, help="train adapters of this rank instead; needs --world 1")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="also print one step's kernels by time")
    parser.add_argument("--cold", action="store_true", help="Triton's cache lacks this shape: fill it on all cores")
    args = parser.parse_args()
    if min(args.world, args.steps) < 1 or args.tokens < 2 or args.keep < 0:
        parser.error("expected --world and --steps of 1 or more, --tokens of 2 or more, and --keep of 0 or more.")
    if args.fp8 and args.recipe != "tuned":
        parser.error("--fp8 needs the tuned recipe.")
    if args.lora and args.world != 1:
        parser.error("--lora needs --world 1.")
    if args.recipe != "stock" and DEVICE != "cuda":
        parser.error(f"the {args.recipe} recipe needs a GPU, and PyTorch finds none.")
    return args


def main() -> None:
    args = parse_options()
    if args.cold:
        compile_in_parallel(args)
    notes: list[str] = []
    choose_kernels(args.recipe, notes)
    model = build_model(args)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-6, fused=True)

    def step(rows: list[int]) -> float:
        inputs = model_inputs(args.recipe, rows)
        torch.get_device_module(DEVICE).synchronize()
        start = time.perf_counter()
        loss = compute_loss(model, args.recipe, inputs)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if args.fp8 and args.world > 1:
            importlib.import_module("torchao.float8").precompute_float8_dynamic_scale_for_fsdp(model)
        torch.get_device_module(DEVICE).synchronize()
        seconds = time.perf_counter() - start
        if not (loss.isfinite() and norm.isfinite()):
            sys.exit(f"not a valid timing: loss {loss}, gradient norm {norm}")
        return seconds

    source = batches(args.recipe, args.tokens)
    work = [next(source) for _ in range(args.steps)]
    for rows in work if args.recipe == "fused" else work[:2]:  # every shape is compiled before it is timed
        step(rows)
    seconds = [step(rows) for rows in work]
    if args.profile:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            step(work[0])
        for event in sorted(profile.key_averages(), key=lambda e: -e.device_time_total)[:32]:
            print(f"{event.device_time_total / 1e3:9.1f} ms {event.count:6d}  {event.key[:110]}")
    tokens = sum(map(sum, work))
    result = vars(args) | dict(
        gpu=torch.cuda.get_device_name() if DEVICE == "cuda" else None,
        tokens_per_second=round(np.median([sum(rows) / s for rows, s in zip(work, seconds, strict=True)])),
        step_seconds=[round(s, 2) for s in seconds],
        fill=round(tokens / args.steps / args.tokens, 3),
        peak_gib=round(torch.cuda.max_memory_allocated() / 2**30, 1),
        notes=notes,
    )
    print(json.dumps(result))


if __name__ == "__main__":
    main()
