"""--int8, which the CPU back end rounds as a GPU does. test/kernels/test_int8.c has the single ops."""

import math
import shutil
import statistics

import lora_reference
import pytest
from helpers import FOR_INT8, ROWS, assert_one_message, assert_tensors_close, edit_json, read_tensors
from reference import relative_error
from safetensors.torch import save_file
from trainer import count_tokens, execute, random_rows

TRAINING = ("--steps", 2, "--batch", 2, "--lr", 1e-3)
ONE_PACK = {"rows": ROWS[:4], "tokens": 128}
FROZEN = "*.embed_tokens.*,*.gate_proj.*,*.up_proj.*"  # a third of those two ends in mid-row


@pytest.fixture
def model(tiny_model):
    return tiny_model(FOR_INT8)


def errors_of(gradients, exact):
    assert gradients.keys() == exact.keys()
    return [relative_error(gradients[name], value) for name, value in exact.items() if value.dim() == 2]


def exported(run):
    return [path.read_bytes() for path in sorted(run.out.glob("*/*.safetensors"))]


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(("tied", "vocabulary"), [(False, 576), (True, 576), (True, 520)])
def test_gradients_are_close_to_fp32s_and_far_closer_than_fp8s(cpu, tiny_model, tmp_path, tied, vocabulary, lora):
    model = tiny_model(FOR_INT8, tied=tied, vocabulary=vocabulary)
    flags = ["--lora-from", lora_reference.write_adapter(model, tmp_path, 4)] if lora else []
    (exact_step, exact), (step, int8), (_, fp8) = (
        cpu.first_step(*flags, *precision, model=model, **ONE_PACK) for precision in ([], ["--int8"], ["--fp8"])
    )
    errors, fp8_errors = errors_of(int8, exact), errors_of(fp8, exact)
    assert step["loss"] == pytest.approx(exact_step["loss"], abs=0.01)
    assert 0.005 < statistics.median(errors) < 0.5 * statistics.median(fp8_errors)
    assert max(errors) < 0.15


def test_the_rows_of_tokens_that_are_never_a_target_get_their_gradient(cpu, tiny_model):
    """Beside the target's, their logits' gradients are so small that one scale would round them all to zero."""
    model = tiny_model(FOR_INT8, vocabulary=8192)
    exact, int8 = (
        cpu.first_step(*flags, model=model, **ONE_PACK)[1]["lm_head.weight"][FOR_INT8.vocabulary :]
        for flags in ([], ["--int8"])
    )
    assert ((int8 * exact).sum() / exact.square().sum()).item() == pytest.approx(1, abs=0.02)


def test_an_examples_forward_pass_is_blind_to_its_neighbours(cpu_bf16, model):
    """They have no targets. One scale for a whole tensor, as in FP8, would let them in."""

    def loss(precision, seed):
        others = [row | {"labels": [-100] * len(row["labels"])} for row in random_rows([7, 30], 500, seed)]
        rows = [others[0], ROWS[1], others[1]]
        run = cpu_bf16.train(precision, "--steps", 1, model=model, rows=rows, tokens=128)
        assert run.series("tokens") == [count_tokens(rows)]
        return run.series("loss")[0]

    assert len({loss("--int8", seed) for seed in range(3)}) == 1
    assert len({loss("--fp8", seed) for seed in range(3)}) > 1


@pytest.mark.parametrize(
    ("ranks", "shard_ranks", "tied", "mode"),
    [(3, 3, False, "full"), (4, 2, True, "full"), (3, 3, True, "lora"), (3, 3, False, "freeze")],
)
def test_ranks_agree_with_one(cpu, tiny_model, tmp_path, ranks, shard_ranks, tied, mode):
    model = tiny_model(FOR_INT8, tied=tied, dtype="F32")
    flags = ["--int8", "--batch", 3, *(["--freeze", FROZEN] if mode == "freeze" else [])]
    flags += ["--lora-from", lora_reference.write_adapter(model, tmp_path, 3)] if mode == "lora" else []
    alone, expected = cpu.first_step(*flags, model=model)
    step, found = cpu.first_step(*flags, "--shard-ranks", shard_ranks, model=model, ranks=ranks)
    assert step["loss"] == pytest.approx(alone["loss"], rel=1e-7)
    assert_tensors_close(found, expected, 1e-5)


@pytest.mark.parametrize("mode", [[], ["--recompute", "light"], ["--freeze", FROZEN]], ids=["auto", "light", "freeze"])
def test_the_scales_follow_the_weights_on_every_rank(cpu, tiny_model, mode):
    """At this rate the rows' maxima grow severalfold, so stale scales would wrap the bytes around."""
    inputs, flags = {"val": ROWS[:2]}, ("--int8", "--steps", 2, "--lr", 0.5, "--schedule", "constant", *mode)
    run = cpu.train(*flags, model=tiny_model(FOR_INT8, dtype="F32"), ranks=3, **inputs)
    afresh = cpu.train("--int8", "--eval-only", model=run.out / "model", **inputs)
    assert run.series("val_loss")[-1:] == pytest.approx(afresh.series("val_loss"), rel=1e-7)


def test_casts_into_the_slots_keep_the_bits(cpu_bf16, model):
    """Without memory to spare, a share is cast straight into its slot, and the head into the top layer's."""
    flags = ("--int8", "--steps", 2, "--batch", 4, "--recompute")
    kept, short = (cpu_bf16.train(*flags, level, model=model, ranks=2, val=ROWS[:2]) for level in ("auto", "light"))
    assert short.series("val_loss") == kept.series("val_loss")
    assert exported(short) == exported(kept) != []


@pytest.mark.parametrize("lora", [[], ["--lora-rank", 4]], ids=["full", "lora"])
def test_the_bits_repeat_whatever_is_recomputed_and_on_any_thread_count(cpu_bf16, model, lora):
    """With memory to spare, auto also keeps the weights' casts for a whole step."""
    first, *others = (
        cpu_bf16.train("--int8", *TRAINING, *lora, "--recompute", level, model=model, env={"OMP_NUM_THREADS": threads})
        for level, threads in zip(["none", "auto", "light", "light8", "mlp", "full"], "131111", strict=True)
    )
    assert "INT8 products, emulated" in first.stdout.splitlines()[0]
    for run in others:
        assert run.series("grad_norm") == first.series("grad_norm")
        assert exported(run) == exported(first) != []


def test_freezing_leaves_the_forward_pass_and_the_other_gradients(cpu, model):
    """A gradient that only a frozen matrix reads is cast one way and not both, and may get other scales."""
    (whole, all_gradients), (part, gradients) = (
        cpu.first_step("--int8", *freeze, model=model) for freeze in ([], ["--freeze", f"{FROZEN},lm_head.*"])
    )
    assert part["loss"] == whole["loss"]
    assert 0 < len(gradients) < len(all_gradients)
    assert max(errors_of(gradients, {name: all_gradients[name] for name in gradients})) < 0.1


@pytest.mark.parametrize("tied", [False, True])
def test_eval_only_gives_a_runs_figures_and_sampling_changes_no_bit(cpu_bf16, tiny_model, tied):
    inputs = {"model": tiny_model(FOR_INT8, tied=tied), "val": ROWS[2:4]}
    flags = ("--int8", *TRAINING, "--lora-rank", 4)
    run = cpu_bf16.train(*flags, **inputs)
    assert exported(cpu_bf16.train(*flags, "--sample-every", 1, "--sample-tokens", 2, **inputs)) == exported(run)
    alone = cpu_bf16.train("--int8", "--eval-only", "--lora-from", run.out / "adapter", **inputs)
    assert alone.series("val_loss") == run.series("val_loss")[-1:] != run.series("val_loss")[:1]


def test_with_lora_the_merge_starts_from_the_source(cpu_bf16, model):
    run = cpu_bf16.train("--lora-rank", 4, "--int8", "--steps", 0, model=model)
    assert (run.out / "model/model.safetensors").read_bytes() == (model / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("before", "named", "products"),
    [
        (["--int8"], [], "INT8"),
        (["--int8"], ["--int8=false"], None),
        (["--int8"], ["--fp8"], "FP8"),
        ([], ["--int8"], "INT8"),
        (["--fp8"], ["--int8"], "INT8"),
    ],
)
def test_a_run_resumes_in_its_own_precision_or_in_the_one_named(cpu_bf16, model, tmp_path, before, named, products):
    inputs = {"model": model, "ranks": None if named else 2}
    whole = cpu_bf16.train(*TRAINING, "--save-every", 1, *before, **inputs)
    shutil.copytree(whole.out / "checkpoints/step_00000001", tmp_path / "checkpoints/step_00000001")
    resumed = cpu_bf16.train("--resume", *named, out=tmp_path, **inputs)
    assert resumed.series("resumed_from") == [1]
    assert [name for name in ("INT8", "FP8") if f"{name} products" in resumed.stdout] == (
        [products] if products else []
    )
    assert resumed.series("loss") == pytest.approx(whole.series("loss")[1:], rel=0.02)
    assert (exported(resumed) == exported(whole)) == (not named)


@pytest.mark.parametrize("precision", ["--int8", "--fp8"])
def test_zero_rows_zero_matrices_and_an_outlier_stay_finite(cpu_bf16, model_copy, precision):
    model = model_copy(FOR_INT8)
    tensors = read_tensors(model)
    for name, tensor in tensors.items():
        if name.endswith(("layers.0.mlp.down_proj.weight", "layers.1.self_attn.o_proj.weight")):
            tensor.zero_()  # so the gradients below them are all zero too
        elif name.endswith(("embed_tokens.weight", "lm_head.weight")):
            tensor[: FOR_INT8.vocabulary // 2] = 0
        elif name.endswith("layers.1.mlp.up_proj.weight"):
            tensor[0, 0] = 1e4
    save_file(tensors, model / "model.safetensors")
    run = cpu_bf16.train(precision, "--steps", 2, "--batch", 3, model=model, ranks=2)  # one rank has an empty pack
    assert all(value is not None and 0 < value < math.inf for value in run.series("loss") + run.series("grad_norm"))


def test_a_head_in_several_chunks_has_fp32s_gradients(cpu, tiny_model):
    model = tiny_model(FOR_INT8, model_type="llama", layers=1, attention_interval=1, multimodal=False, prefix="model.")
    rows = [row | {"labels": row["input_ids"]} for row in random_rows([64] * 68, FOR_INT8.vocabulary)]
    exact, int8 = (cpu.first_step(*flags, model=model, rows=rows, tokens=64 * 68)[1] for flags in ([], ["--int8"]))
    assert max(errors_of(int8, exact)) < 0.15


def test_layers_travel_as_one_byte_a_weight(cpu_bf16, tiny_model):
    """A layer is gathered twice, the last one once, and its gradient travels in bf16 either way."""
    model = tiny_model(FOR_INT8, layers=4, vocabulary=16)
    bench = [cpu_bf16.program, "--model", model, "--bench", "--world", 2, "--steps", 1, "--tokens", 32, "--link-sms", 8]
    plain, int8 = (execute([*bench, *flags]).succeeded().summary["link_bytes_per_step"] for flags in ([], ["--int8"]))
    assert int8 / plain == pytest.approx((7 * 1 + 4 * 2) / (7 * 2 + 4 * 2), abs=0.02)


@pytest.mark.parametrize(
    ("sizes", "flags", "message"),
    [
        ({"hidden_size": 96}, [], "multiples of 64.*hidden_size is 96"),
        ({"intermediate_size": 144}, [], "multiples of 64.*intermediate_size is 144"),
        ({"intermediate_size": 32832}, [], "up to 32768 columns.*32832"),
        ({}, ["--fp8"], "exclude each other"),
        ({}, ["--tokens", 131073], "up to 131072 tokens.*--tokens"),
        ({}, ["--link-sms", 0], "--link-sms goes with --bench --world"),
        ({}, ["--freeze", "*.k_proj.*"], "q_proj.weight is cast together"),
    ],
)
def test_what_it_cannot_do_is_refused(cpu, model, tmp_path, sizes, flags, message):
    shutil.copy(model / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config["text_config"].update(sizes))
    plan = [cpu.program, "--model", tmp_path, "--plan", "--gpu-gib", 79, "--int8", *flags]
    assert_one_message(execute(plan, cwd=tmp_path), 2, message)
