"""A missing or damaged file, a wrong flag or an unsupported config: one message and status 2, before any training."""

import json
import shutil
import zlib

import pytest
from helpers import ROWS, assert_one_message, edit_json, read_tensors
from make_tiny_model import PRESETS
from safetensors.torch import save_file
from trainer import execute

SECOND_FILE = "model.safetensors-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
UP_PROJ = "model.language_model.layers.1.mlp.up_proj.weight"


def cut(length):
    return lambda path: path.write_bytes(path.read_bytes()[:length])


def flip(offset):
    def damage(path):
        data = bytearray(path.read_bytes())
        data[offset] ^= 0x10
        path.write_bytes(data)

    return damage


def write(text):
    return lambda path: path.write_text(text)


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def make_a_folder(path):
    path.unlink()
    path.mkdir()


FLAGS = {
    "misspelt": (["--learning-rate", 1], ["unknown flag --learning-rate"]),
    "nearest": (["--epoch", 1], ["--epoch", "--epochs"]),
    "one-dash": (["-lr", 1], ["-lr"]),
    "no-flag": (["train"], ["train"]),
    "no-value": (["--lr"], ["--lr"]),
    "word-for-number": (["--lr", "fast"], ["--lr", "fast"]),
    "nan": (["--lr=nan"], ["--lr", "nan"]),
    "negative-rate": (["--lr", -1], ["--lr"]),
    "fraction": (["--steps", 1.5], ["--steps", "1.5"]),
    "no-batch": (["--batch", 0], ["--batch"]),
    "no-epochs": (["--epochs", 0], ["--epochs"]),
    "huge": (["--batch", 10**20], ["--batch"]),
    "beta-of-1": (["--beta2", 1], ["--beta2"]),
    "eps-of-0": (["--eps", 0], ["--eps"]),
    "choice": (["--schedule", "step"], ["--schedule", "cosine", "step"]),
    "value-for-switch": (["--resume=yes"], ["--resume"]),
    "world-in-a-real-run": (["--world", 8], ["--world"]),
    "network-in-a-real-run": (["--network-gbs", 45], ["--network-gbs", "--world"]),
    "uneven-nodes": (["--plan", "--world", 12, "--node-ranks", 8], ["--node-ranks", "divisor"]),
    "link-in-a-real-run": (["--link-gbs", 350], ["--link-gbs"]),
    "more-shards-than-ranks": (["--shard-ranks", 2], ["--shard-ranks"]),
    "two-modes": (["--plan", "--bench"], ["--plan", "--bench"]),
    "pack-past-the-end": (["--show-pack", 999], ["--show-pack", "999"]),
    "dump-in-no-folder": (["--dump-grads", "/dev/null/gradients"], ["/dev/null"]),
}


@pytest.mark.parametrize(("flags", "patterns"), FLAGS.values(), ids=FLAGS)
def test_flags(cpu, flags, patterns):
    cpu.refuses(patterns, *flags)


MODEL_FILES = {
    "no-folder": (".", remove, ["model"]),
    "no-config": ("config.json", remove, ["config.json"]),
    "empty-config": ("config.json", cut(0), ["config.json"]),
    "cut-config": ("config.json", cut(300), ["config.json"]),
    "config-is-a-list": ("config.json", write("[]"), ["config.json"]),
    "config-is-a-folder": ("config.json", make_a_folder, ["config.json"]),
    "no-index": (INDEX, remove, ["model.safetensors"]),
    "cut-index": (INDEX, cut(100), [INDEX]),
    "index-without-a-map": (INDEX, write("{}"), [INDEX, "weight_map"]),
    "no-second-file": (SECOND_FILE, remove, [SECOND_FILE]),
    "empty-weights": (SECOND_FILE, cut(0), [SECOND_FILE]),
    "cut-in-header": (SECOND_FILE, cut(100), [SECOND_FILE]),
    "last-byte-missing": (SECOND_FILE, cut(-1), [SECOND_FILE, r"expected [\d,]+ bytes, found [\d,]+"]),
    "header-length": (SECOND_FILE, flip(5), [SECOND_FILE]),
    "header-text": (SECOND_FILE, flip(8), [SECOND_FILE]),
    "lfs-pointer": (SECOND_FILE, write("version https://git-lfs.github.com/spec/v1\nsize 9\n"), [SECOND_FILE]),
}


@pytest.mark.parametrize(("name", "damage", "patterns"), MODEL_FILES.values(), ids=MODEL_FILES)
def test_model_files(cpu, model_copy, name, damage, patterns):
    model = model_copy(files=2)
    damage(model / name)
    cpu.refuses(patterns, model=model)


TENSORS = {
    "missing": (lambda tensors: tensors.pop(UP_PROJ), ["up_proj"]),
    "no-head": (lambda tensors: tensors.pop("lm_head.weight"), ["lm_head"]),
    "transposed": (lambda tensors: tensors.update({UP_PROJ: tensors[UP_PROJ].T.contiguous()}), ["up_proj", "48", "32"]),
    "integers": (lambda tensors: tensors.update({UP_PROJ: tensors[UP_PROJ].char()}), ["up_proj", "I8"]),
    "stray-bias": (lambda tensors: tensors.update({UP_PROJ[:-6] + "bias": tensors[UP_PROJ][:, 0].clone()}), ["bias"]),
    "nan": (lambda tensors: tensors[UP_PROJ][3].fill_(float("nan")), ["up_proj"]),
}


@pytest.mark.parametrize(("change", "patterns"), TENSORS.values(), ids=TENSORS)
def test_tensors(cpu, model_copy, change, patterns):
    model = model_copy()
    tensors = {name: value.clone() for name, value in read_tensors(model).items()}
    change(tensors)
    save_file(tensors, model / "model.safetensors")
    cpu.refuses(patterns, model=model)


YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e6}
CONFIGS = {
    "other-family": ("llama", {"model_type": "gemma3"}, ["gemma3", "qwen3_5"]),
    "qwen2-without-biases": ("llama", {"model_type": "qwen2"}, ["q_proj.bias"]),
    "biases-without-qwen2": ("qwen2", {"model_type": "llama"}, ["_proj.bias"]),
    "moe": ("qwen3", {"model_type": "qwen3_moe"}, ["experts"]),
    "experts": ("qwen3_5", {"num_experts": 256}, ["experts"]),
    "quantised": ("qwen3", {"quantization_config": {"quant_method": "awq"}}, ["quantised by awq"]),
    "fp8-without-blocks": ("qwen3", {"quantization_config": {"quant_method": "fp8"}}, ["weight_block_size"]),
    "fp8-static": (
        "qwen3_5",
        {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}},
        ["static"],
    ),
    "attention-bias": ("qwen3_5", {"attention_bias": True}, ["attention_bias"]),
    "mlp-bias": ("llama", {"mlp_bias": True}, ["mlp_bias"]),
    "sliding-window": ("qwen3", {"use_sliding_window": True, "sliding_window": 64}, ["sliding"]),
    "not-causal": ("qwen3", {"is_causal": False}, ["is_causal", "later tokens"]),
    "sliding-layer": ("qwen3", {"layer_types": ["sliding_attention"] * 3}, ["sliding"]),
    "long-rope": ("llama", {"rope_scaling": {"rope_type": "longrope", "factor": 8.0}}, ["longrope RoPE scaling"]),
    "rope-by-layer": ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, ["up into rope_param"]),
    "dynamic-rope": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, ["dynamic RoPE scaling"]),
    "shrunk-rope": ("llama", {"rope_scaling": {"type": "linear", "factor": 0.5}}, ["factor", "1 or more"]),
    "half-of-llama3": ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, ["low_freq_factor"]),
    "yarn-mscale": ("qwen3_5", {"rope_parameters": YARN | {"mscale": 1, "mscale_all_dim": 1}}, ["mscale"]),
    "scaling-hides-theta": ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 4}}, ["lose what rope_parameters"]),
    "output-gate": ("qwen3_5", {"output_gate_type": "sigmoid"}, ["output_gate_type", "sigmoid"]),
    "activation": ("llama", {"hidden_act": "gelu"}, ["hidden_act", "gelu"]),
    "dropout": ("llama", {"attention_dropout": 0.1}, ["dropout"]),
    "convolution": ("qwen3_5", {"linear_conv_kernel_dim": 3}, ["linear_conv_kernel_dim"]),
    "unequal-delta-heads": ("qwen3_5", {"linear_value_head_dim": 64}, ["linear_value_head_dim"]),
    "kv-heads": ("qwen3_5", {"num_key_value_heads": 3}, ["heads"]),
    "value-heads": ("qwen3_5", {"linear_num_value_heads": 5}, ["linear_num_value_heads"]),
    "layer-types": ("qwen3_5", {"num_hidden_layers": 3}, ["layer_types"]),
    "no-width": ("qwen3_5", {"hidden_size": None}, ["hidden_size"]),
    "width-as-text": ("qwen3_5", {"hidden_size": "96"}, ["hidden_size"]),
    "no-layers": ("llama", {"num_hidden_layers": 0}, ["num_hidden_layers"]),
    "wider-than-the-weights": ("llama", {"intermediate_size": 144}, ["_proj", "144", "136"]),
    "more-layers-than-weights": ("llama", {"num_hidden_layers": 3}, [r"layers\.2"]),
    "fewer-layers-than-weights": ("llama", {"num_hidden_layers": 1}, [r"layers\.1"]),
}


@pytest.mark.parametrize(("preset", "changes", "patterns"), CONFIGS.values(), ids=CONFIGS)
def test_configs(cpu, model_copy, preset, changes, patterns):
    model = model_copy(PRESETS[preset])
    edit_json(model / "config.json", lambda config: config.get("text_config", config).update(changes))
    cpu.refuses(patterns, model=model)


@pytest.mark.parametrize("gate", ["silu", "swish"])
def test_both_names_of_the_output_gate_are_accepted(cpu, model_copy, gate):
    model = model_copy()
    edit_json(model / "config.json", lambda config: config["text_config"].update(output_gate_type=gate))
    assert cpu.train("--steps", 1, model=model).series("loss") == cpu.train("--steps", 1).series("loss")


SHARDS = {
    "no-folder": (".", remove, ["data", "tokenize.sh"]),
    "one-lost": ("train_0001.bin", remove, ["train_", "tokenize.sh"]),
    "empty": ("train_0001.bin", cut(0), ["train_0001.bin"]),
    "cut": ("train_0001.bin", cut(-4), ["train_0001.bin", r"expected [\d,]+ bytes, found [\d,]+", "tokenize.sh"]),
    "not-a-shard": ("train_0001.bin", write("{}\n" * 50), ["train_0001.bin"]),
    "version": ("train_0001.bin", flip(8), ["train_0001.bin", "version"]),
    "header": ("train_0001.bin", flip(40), ["train_0001.bin", "checksum"]),
    "token": ("train_0001.bin", flip(72), ["train_0001.bin", "checksum"]),
    "length": ("train_0001.bin", flip(-4), ["train_0001.bin"]),
    "validation-token": ("val_0000.bin", flip(72), ["val_0000.bin", "checksum"]),
}


@pytest.mark.parametrize(("name", "damage", "patterns"), SHARDS.values(), ids=SHARDS)
def test_shards(cpu, name, damage, patterns):
    data = cpu.shards(val=ROWS[:2], shard_tokens=150)
    damage(data / name)
    cpu.refuses(patterns, data=data)


def test_rows_that_cannot_be_trained_on(cpu):
    cpu.refuses(["520", "vocabulary"], rows=[*ROWS, {"input_ids": [1, 520], "labels": [1, 520]}])
    cpu.refuses(["nothing to learn"], rows=[{"input_ids": [1, 2, 3], "labels": [1, -100, -100]}])
    cpu.refuses(["val_", "--tokens"], val=[{"input_ids": [1] * 65, "labels": [1] * 65}])


def test_another_tokenizer_is_refused_and_another_template_gets_a_warning(cpu):
    tokenizer, template = (
        zlib.crc32((cpu.model / name).read_bytes()) for name in ("tokenizer.json", "chat_template.jinja")
    )
    cpu.refuses(["another tokenizer"], data=cpu.shards(tokenizer_hash=tokenizer ^ 1, template_hash=template))
    warned = cpu.train("--steps", 1, data=cpu.shards(tokenizer_hash=tokenizer, template_hash=template ^ 1))
    assert warned.stderr.count("another chat template") == 1
    assert cpu.train("--steps", 1, data=cpu.shards(tokenizer_hash=tokenizer, template_hash=template)).stderr == ""


def test_a_tokenizer_that_is_not_byte_level(cpu, model_copy):
    model = model_copy()
    pieces = {"type": "Metaspace", "replacement": "_", "prepend_scheme": "always"}
    edit_json(model / "tokenizer.json", lambda tokenizer: tokenizer.update(pre_tokenizer=pieces, decoder=pieces))
    cpu.refuses(["tokenizer.json", "(?i)byte"], "--show-pack", 1, model=model)


def test_an_out_that_cannot_be_made(cpu, tmp_path):
    (tmp_path / "file").touch()
    cpu.refuses(["file"], out=tmp_path / "file/out")


def test_an_earlier_run_is_kept_unless_overwrite_is_given(cpu):
    first = cpu.train("--steps", 2)
    metrics = first.metrics
    assert_one_message(cpu.run("--steps", 1, out=first.out), 2, "--overwrite", "--resume")
    assert first.metrics == metrics
    assert cpu.train("--steps", 1, "--overwrite", out=first.out).series("step") == [1]


def test_the_source_is_never_overwritten_by_its_export(cpu, model_copy):
    model = model_copy()
    weights = (model / "model.safetensors").read_bytes()
    assert_one_message(cpu.run("--overwrite", "--lr", 0.1, model=model, out=model.parent), 2, "--out")
    assert (model / "model.safetensors").read_bytes() == weights


def test_a_bare_run_names_the_script_that_prepares_it(cpu, tmp_path):
    assert_one_message(execute([cpu.program], cwd=tmp_path), 2, "scripts/prepare_ultrachat.sh")
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "models").mkdir()
    (tmp_path / "models/Qwen3.8-27B").symlink_to(cpu.model)
    assert_one_message(execute([cpu.program], cwd=tmp_path), 2, "scripts/prepare_ultrachat.sh")
    shutil.copytree(cpu.shards(), tmp_path / "data/ultrachat")
    execute([cpu.program], cwd=tmp_path).succeeded()
    assert json.loads((tmp_path / "out/metrics.jsonl").read_text().splitlines()[0])["step"] == 1
    assert (tmp_path / "out/model/model.safetensors").exists()


class TestUnderMpirun:
    def test_a_flag(self, cpu):
        cpu.refuses(["--epochs"], "--epoch", 1, ranks=3)

    def test_shard_groups_that_do_not_divide_the_ranks(self, cpu):
        cpu.refuses(["--shard-ranks"], "--shard-ranks", 2, ranks=3)

    def test_a_config(self, cpu, model_copy):
        model = model_copy()
        edit_json(model / "config.json", lambda config: config["text_config"].update(attention_bias=True))
        cpu.refuses(["attention_bias"], model=model, ranks=3)

    def test_cut_weights(self, cpu, model_copy):
        model = model_copy(files=2)
        cut(-1)(model / SECOND_FILE)
        cpu.refuses([SECOND_FILE], model=model, ranks=3)

    @pytest.mark.parametrize("damaged", [[1], [1, 2]])
    def test_shards_that_only_other_ranks_verify(self, cpu, damaged):
        data = cpu.shards(shard_tokens=150)
        for shard in damaged:
            flip(72)(data / f"train_{shard:04}.bin")
        cpu.refuses([r"rank [12]: .*train_000[12].bin"], data=data, ranks=3)
