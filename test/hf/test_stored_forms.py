"""Checkpoints that store a parameter otherwise than the table has it: split experts, FP8, and other names."""

import json
import re
from dataclasses import replace

import pytest
import reference
import torch
import transformers
from helpers import ROWS, SMALL, edit_json, read_tensors
from kill_and_resume import contents
from make_tiny_model import PRESETS
from safetensors.torch import load_file, save_file

# Matrices of two blocks each way, the second one partial.
DENSE = replace(SMALL, hidden=136, ffn=144, files=3)
MIXTURE = replace(DENSE, experts=3, expert_ffn=72, shared_ffn=16)
SPLIT = replace(MIXTURE, split_experts=True)
QUANTIZATION = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
INDEX = "model.safetensors.index.json"
LAYER = "model.language_model.layers.0.mlp."
NO_LEAK_CHECK = {"ASAN_OPTIONS": "detect_leaks=0"}
TRAINING = ("--steps", 1, "--lr", 0.01)


def fused(tensors):
    """With the layers' experts as transformers joins them. The MTP block stays as it is."""
    result = {name: value for name, value in tensors.items() if not re.match(r"model.*\.experts\.\d", name)}
    for experts in {name.split(".experts.")[0] + ".experts" for name in tensors.keys() - result.keys()}:
        for kinds in ("gate_up", "down"):
            names = [[f"{experts}.{e}.{kind}_proj.weight" for kind in kinds.split("_")] for e in range(MIXTURE.experts)]
            result[f"{experts}.{kinds}_proj"] = torch.stack([torch.cat([tensors[n] for n in row]) for row in names])
    return result


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    assert [n for n in found if found[n].dtype != expected[n].dtype or not torch.equal(found[n], expected[n])] == []


def rewrite(model, change):
    """`change` alters the tensors of each file in place. The index follows."""
    weight_map = {}
    for path in model.glob("*.safetensors"):
        tensors = {name: value.clone() for name, value in load_file(path).items()}
        change(tensors)
        save_file(tensors, path, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, path.name)
    edit_json(model / INDEX, lambda index: index.update(weight_map=weight_map))


def quantise(model, twin, scale_dtype):
    """Turns `model` into FP8, and gives its copy `twin` the same values in BF16."""
    torch.manual_seed(0)
    products = {}

    def to_fp8(tensors):
        for name in [name for name in sorted(tensors) if re.search(r"layers.*_proj(_qkv|_z)?(.weight)?$", name)]:
            *experts, rows, columns = tensors[name].shape
            scales = (torch.rand(*experts, -(-rows // 128), -(-columns // 128)) / 100 + 0.002).to(scale_dtype)
            spread = scales.float().repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :rows, :columns]
            tensors[name] = (tensors[name] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[name + "_scale_inv"] = scales
            products[name] = (tensors[name].float() * spread).bfloat16()

    rewrite(model, to_fp8)
    rewrite(twin, lambda tensors: tensors.update({name: products[name] for name in tensors.keys() & products.keys()}))
    edit_json(model / "config.json", lambda config: config.update(quantization_config=QUANTIZATION))


@pytest.fixture
def fp8_and_twin(model_copy, tmp_path):
    def make(spec, scale_dtype=torch.float32):
        twin = model_copy(spec).rename(tmp_path / "twin")
        model = model_copy(spec)
        quantise(model, twin, scale_dtype)
        return model, twin

    return make


@pytest.mark.parametrize(
    ("spec", "scale_dtype", "precision", "flags"),
    [
        (DENSE, torch.float32, "fp32", ("--freeze", "*.down_proj.weight")),
        (DENSE, torch.float16, "bf16", ("--lora-rank", 2, "--lora-modules", "q_proj,up_proj")),
        (MIXTURE, torch.float32, "fp32", ()),
        (SPLIT, torch.bfloat16, "bf16-sanitize", ()),
    ],
    ids=["partly frozen", "lora", "fused experts", "split experts"],
)
def test_fp8_trains_and_exports_as_its_values_in_bf16_do(cpu_build, fp8_and_twin, spec, scale_dtype, precision, flags):
    model, twin = fp8_and_twin(spec, scale_dtype)
    run, of_twin = (
        cpu_build(precision).train(*TRAINING, *flags, model=source, ranks=3, env=NO_LEAK_CHECK)
        for source in (model, twin)
    )
    assert run.series("loss") == of_twin.series("loss")
    export = run.out / "model"
    assert_equal(read_tensors(export), read_tensors(of_twin.out / "model"))
    assert json.loads((export / "config.json").read_text()) == json.loads((twin / "config.json").read_text())
    assert json.loads((export / INDEX).read_text()) == json.loads((twin / INDEX).read_text())


def test_fp8_becomes_the_weights_that_transformers_makes_of_it(cpu, fp8_and_twin):
    """It can do so only where every block is whole."""
    spec = replace(PRESETS["qwen3_moe"], layers=2, hidden=256, ffn=128, expert_ffn=128, experts=2, heads=2, files=2)
    model, _ = fp8_and_twin(spec)
    ours = reference.load_model(cpu.train("--steps", 0, model=model).out / "model", torch.bfloat16)
    edit_json(model / "config.json", lambda config: config["quantization_config"].update(dequantize=True))
    assert_equal(ours.state_dict(), reference.load_model(model, torch.bfloat16).state_dict())


@pytest.mark.parametrize(
    ("change", "patterns"),
    [
        (lambda scales: scales[:1].clone(), [r"up_proj.weight_scale_inv", r"\[2, 2\]", r"\[1, 2\]"]),
        (lambda scales: scales.byte(), [r"up_proj.weight_scale_inv", "U8"]),
        (lambda scales: scales * float("inf"), [r"up_proj.weight", "not finite"]),
    ],
    ids=["shape", "dtype", "infinite"],
)
def test_bad_scales_are_refused(cpu, fp8_and_twin, change, patterns):
    model, name = fp8_and_twin(DENSE)[0], LAYER + "up_proj.weight_scale_inv"
    rewrite(model, lambda tensors: name in tensors and tensors.update({name: change(tensors[name])}))
    cpu.refuses(patterns, model=model)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", "BF16"), ("bf16", "F32"), ("fp32", "F16")])
def test_split_experts_come_back_byte_for_byte(cpu_build, tiny_model, precision, dtype):
    model = tiny_model(SPLIT, dtype=dtype)
    assert contents(cpu_build(precision).train("--steps", 0, model=model, ranks=2).out / "model") == contents(model)


@pytest.mark.parametrize("flags", [(), ("--lora-rank", 2)], ids=["full", "lora"])
def test_split_experts_train_as_fused_ones_do_and_keep_their_names(cpu, tiny_model, tmp_path, flags):
    """Three ranks' shares end inside an expert."""
    results = []
    for spec in (SPLIT, MIXTURE):
        model, dump = tiny_model(spec), tmp_path / f"{spec.split_experts}.safetensors"
        exported = read_tensors(cpu.train(*TRAINING, "--dump-grads", dump, *flags, model=model, ranks=3).out / "model")
        source, gradients = read_tensors(model), read_tensors(dump)
        assert exported.keys() == source.keys()
        assert flags or gradients.keys() == {name for name in source if not name.startswith(("mtp.", "model.visual."))}
        assert not torch.equal(*(fused(tensors)[LAYER + "experts.down_proj"] for tensors in (exported, source)))
        results.append((fused(exported), fused(gradients)))
    for of_split, of_fused in zip(*results, strict=True):
        assert_equal(of_split, of_fused)


def test_a_layer_s_experts_freeze_together(cpu, tiny_model):
    model = tiny_model(SPLIT)
    cpu.refuses(["--freeze leaves out", r"experts\.[02]\."], "--freeze", "*.experts.1.*", model=model)
    export = cpu.train(*TRAINING, "--freeze", "*.gate_proj.*,*.up_proj.*", model=model).out / "model"
    before, after = (fused(read_tensors(folder)) for folder in (model, export))
    assert torch.equal(before[LAYER + "experts.gate_up_proj"], after[LAYER + "experts.gate_up_proj"])
    assert not torch.equal(before[LAYER + "experts.down_proj"], after[LAYER + "experts.down_proj"])


def test_an_expert_too_few_or_too_many_is_named(cpu, model_copy):
    model, last, more = model_copy(SPLIT), LAYER + "experts.2.up_proj.weight", LAYER + "experts.3.up_proj.weight"
    rewrite(model, lambda tensors: last in tensors and tensors.update({more: tensors[last].clone()}))
    cpu.refuses(["no place for", r"experts\.3\.up_proj"], model=model)
    rewrite(model, lambda tensors: tensors.pop(last, None))
    cpu.refuses([r"experts\.2\.up_proj", "have none"], model=model)


@pytest.mark.parametrize(
    ("spec", "loader", "prefix"),
    [
        (MIXTURE, "AutoModelForCausalLM", "model.language_model."),
        (replace(PRESETS["qwen2"], layers=1, tied=True), "AutoModel", ""),
    ],
    ids=["the text part of a Qwen3.5", "without its head"],
)
def test_peft_loads_the_adapter_of_a_model_whose_tensors_transformers_renames(
    cpu, tiny_model, tmp_path, spec, loader, prefix
):
    from peft import PeftModel

    getattr(transformers, loader).from_pretrained(tiny_model(spec)).save_pretrained(tmp_path)
    assert prefix + "norm.weight" in read_tensors(tmp_path)
    run = cpu.train(*TRAINING, "--lora-rank", 2, "--no-merge", model=tmp_path, rows=ROWS[:1], val=ROWS[:1])
    before, after = run.series("val_loss")
    assert after < before - 0.05
    adapted = PeftModel.from_pretrained(reference.load_model(tmp_path), run.out / "adapter")
    assert reference.mean_loss(adapted, ROWS[:1]) == pytest.approx(after, abs=1e-5)


@pytest.mark.parametrize(("precision", "ranks"), [("fp32", None), ("bf16", 3)])
def test_a_tied_head_that_differs_from_the_embedding_is_refused(cpu_build, model_copy, precision, ranks):
    """In its last row alone, as after training a new token."""
    model = model_copy(DENSE, tied=True, store_tied_head=True)
    rewrite(model, lambda tensors: "lm_head.weight" in tensors and tensors["lm_head.weight"][-1].neg_())
    cpu_build(precision).refuses([r"lm_head\.weight", "differ", "tie_word_embeddings"], model=model, ranks=ranks)
