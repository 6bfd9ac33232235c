"""The export prompts and stops as it was trained. The chats are model-written."""

import json
import shutil

import pytest
from chatdata.cli import main
from chatdata.shards import read_shards
from checkpoint_files import checkpoint
from helpers import edit_json, shared_file
from make_tiny_model import PRESETS
from trainer import ROOT

QUESTION = [{"role": "user", "content": "Tide?"}]
PLAIN = {"messages": [*QUESTION, {"role": "assistant", "content": "High."}]}
REASONED = {"messages": [*QUESTION, {"role": "assistant", "content": "High.", "reasoning_content": "Noon."}]}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
STALE = "{% for m in messages %}stale {{ m.content }}<|im_end|>{% endfor %}"
TOKENS = 512


@pytest.fixture
def shards(tmp_path):
    def shards(model, rows, *flags, template=None, name="data"):
        (tmp_path / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        if template:
            (tmp_path / "mine.jinja").write_text(template)
            flags += ("--template", tmp_path / "mine.jinja")
        words = ["--model", model, "--out", tmp_path / name, "--workers=1", *flags, tmp_path / "chats.jsonl"]
        assert main(list(map(str, words))) == 0
        return tmp_path / name

    return shards


@pytest.fixture
def base(model_copy):
    """As a base model comes: no template, no generation_config.json, and <|endoftext|> to stop at."""
    folder = model_copy(PRESETS["llama"], hidden=64, heads=1, kv_heads=1, layers=1)
    (folder / "chat_template.jinja").unlink()
    (folder / "generation_config.json").unlink()
    edit_json(folder / "tokenizer_config.json", lambda settings: settings.update(eos_token="<|endoftext|>"))
    end = load_tokenizer(folder).eos_token_id
    edit_json(folder / "config.json", lambda config: config.update(eos_token_id=end, bos_token_id=end))
    return folder


def load_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def prompt(folder, **variables):
    return load_tokenizer(folder).apply_chat_template(QUESTION, add_generation_prompt=True, **variables)["input_ids"]


def before_first_target(data):
    row = read_shards(data)[0]
    return row["input_ids"][: next(place for place, label in enumerate(row["labels"]) if label != -100)]


def side_files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix not in (".safetensors", ".md"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def read_json(path):
    return json.loads(path.read_text())


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_a_base_model_answers_as_it_was_taught_and_stops(cpu, base, shards):
    from transformers import AutoModelForCausalLM

    taught = {"Tide?": "High.", "Wind?": "From the west."}
    data = shards(base, [{"prompt": ask, "completion": answer} for ask, answer in taught.items()], template=CHATML)
    run = cpu.train("--steps", 100, "--lr", 0.01, model=base, data=data)
    assert run.stderr == ""
    assert "writing generation_config.json: it stops at <|im_end|>" in run.stdout
    assert "writing chat_template.jinja: the chat template that the data" in run.stdout
    model, tokenizer = AutoModelForCausalLM.from_pretrained(run.out / "model"), load_tokenizer(run.out / "model")
    for ask, answer in taught.items():
        chat = [{"role": "user", "content": ask}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        new = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(new) == answer + "<|im_end|>"
    end, old_end = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    assert tokenizer.eos_token_id == end
    assert read_json(run.out / "model/generation_config.json") == {
        "bos_token_id": old_end,
        "eos_token_id": [end, old_end],
    }


def test_the_template_is_written_wherever_the_source_kept_its_own(cpu, base, shards):
    odd = {"large": 10**30, "text": 'é\t"\0', "none": None, "nested": [{}, [], -1.5e-7]}
    listed = [{"name": name, "template": STALE} for name in ("default", "tool_use")]
    edit_json(base / "tokenizer_config.json", lambda settings: settings.update(odd=odd, chat_template=listed))
    for name in ("chat_template.json", "processor_config.json"):
        (base / name).write_text(json.dumps({"chat_template": STALE}))
    (base / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<|endoftext|>"}}))
    (base / "generation_config.json").write_text('{"_from_model_config": true, "eos_token_id": 7, "top_k": 3}')
    (base / "additional_chat_templates").mkdir()
    for name in ("chat_template.jinja", "additional_chat_templates/tool_use.jinja"):
        (base / name).write_text(STALE)
    source, data = side_files(base), shards(base, [PLAIN], template=CHATML)

    run = cpu.train(model=base, data=data)
    exported = side_files(run.out / "model")
    assert prompt(run.out / "model") == before_first_target(data)
    assert not [name for name, content in exported.items() if b"stale" in content]
    assert all(name.partition("/")[0] in run.stdout for name in source if exported.get(name) != source[name])
    changes = {"chat_template": CHATML, "eos_token": "<|im_end|>"}
    assert json.loads(exported["tokenizer_config.json"]) == json.loads(source["tokenizer_config.json"]) | changes
    assert json.loads(exported["special_tokens_map.json"]) == {"eos_token": "<|im_end|>"}
    stops = [load_tokenizer(base).convert_tokens_to_ids("<|im_end|>"), 7]
    generation = {"_from_model_config": False, "eos_token_id": stops, "top_k": 3}
    assert json.loads(exported["generation_config.json"]) == generation

    assert side_files(base) == source
    for flags in (["--keep-source-files"], ["--steps", 0]):
        assert side_files(cpu.train(*flags, model=base, data=data).out / "model") == source


def test_a_template_that_writes_eos_token_keeps_its_meaning(cpu, base, shards):
    data = shards(base, [PLAIN], template="{{ eos_token }}" + CHATML)
    assert prompt(cpu.train(model=base, data=data).out / "model") == before_first_target(data)


@pytest.mark.parametrize("release", ["ours", "Qwen3.5-0.8B", "Qwen3.8-27B"])
def test_the_export_thinks_as_it_was_trained_unless_the_caller_asks(cpu, model_copy, shards, release):
    model = model_copy()
    if release != "ours":
        shutil.copyfile(shared_file(f"models/{release}/chat_template.jinja"), model / "chat_template.jinja")
    for row, thinks in ((PLAIN, False), (REASONED, True)):
        data = shards(model, [row])
        exported = cpu.train(model=model, data=data, tokens=TOKENS).out / "model"
        assert prompt(exported) == before_first_target(data)
        assert prompt(exported, enable_thinking=not thinks) == prompt(model, enable_thinking=not thinks)
    mixed = cpu.train(model=model, data=shards(model, [PLAIN, REASONED]), tokens=TOKENS).out / "model"
    assert (mixed / "chat_template.jinja").read_bytes() == (model / "chat_template.jinja").read_bytes()


def test_other_settings_become_defaults_and_an_export_can_be_trained_again(cpu, shards):
    model = cpu.model
    for row, flags in ((PLAIN, []), (REASONED, ["--effort=low"])):
        data = shards(model, [row], *flags)
        model = cpu.train(model=model, data=data, tokens=TOKENS).out / "model"
        assert prompt(model) == before_first_target(data) != prompt(cpu.model)


def test_shards_of_several_runs_set_only_what_they_agree_on(cpu, shards):
    template = (cpu.model / "chat_template.jinja").read_bytes()
    for other, warns in (({"rows": [REASONED]}, False), ({"rows": [PLAIN], "template": CHATML}, True)):
        data = shards(cpu.model, [PLAIN])
        (shards(cpu.model, name="other", **other) / "train_0000.bin").rename(data / "train_other.bin")
        run = cpu.train(data=data, tokens=TOKENS)
        assert (run.out / "model/chat_template.jinja").read_bytes() == template
        assert ("different chat templates" in run.stderr) == warns


def test_an_adapter_and_an_export_from_a_checkpoint_follow_the_data_too(cpu, base, shards):
    data = shards(base, [PLAIN], template=CHATML)
    out = cpu.train("--lora-rank", 2, "--steps", 2, "--save-every", 1, model=base, data=data, ranks=2).out
    for name in ("chat_template.jinja", "generation_config.json"):
        assert (out / "adapter" / name).read_bytes() == (out / "model" / name).read_bytes()
    shutil.rmtree(data)
    later = cpu.train("--export-from", checkpoint(out, 1), model=base, data=data).out
    assert side_files(later / "model") == side_files(out / "model") != side_files(base)


def test_the_first_shard_of_version_2_still_opens_and_a_damaged_one_does_not(cpu, base, tmp_path):
    """The fixture is PLAIN under CHATML, with the tiny models' tokenizer and no hash of it. Never make it again."""
    data = shutil.copytree(ROOT / "test/fixtures/shards_version_2", tmp_path / "data")
    exported = cpu.train(model=base, data=data).out / "model"
    assert (exported / "chat_template.jinja").read_text() == CHATML
    assert read_json(exported / "generation_config.json")["eos_token_id"][0] == read_shards(data)[0]["labels"][-1]
    shard = data / "train_0000.bin"
    shard.write_bytes(shard.read_bytes().replace(b"assistant:", b"assistent:"))
    cpu.refuses(["train_0000.bin", "damaged"], model=base, data=data)
