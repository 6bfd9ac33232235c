"""The templates of Qwen2.5, Qwen3 and Llama 3, over small tokenizers with those models' special tokens."""

import json

import pytest
from chat_helpers import TOGETHER, TOOLS, Model, assistant, call, chat, public_data, system, tool, user
from chatdata.tiny_tokenizer import write_tiny_tokenizer
from tokenizers import Tokenizer, processors

BOS, EOT = "<|begin_of_text|>", "<|eot_id|>"
LLAMA_TOKENS = [BOS, "<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", EOT, "<|python_tag|>"]
IN_LLAMA_STYLE = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}"
    "<|eot_id|>{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
PLAIN = [system("Be brief."), user(" Größe?\n"), assistant("Big."), user("And?"), assistant("42")]
CALLING = [user("Oslo?"), assistant("", tool_calls=[call(city="Oslo")]), tool('{"sky": "grå"}\n'), assistant("Cold.")]
QWEN_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
PUBLISHED = {
    "Llama-3.1-8B-Instruct": (EOT, '{"name": "weather", "parameters": {"city": "Oslo"}}'),
    "Qwen2.5-7B-Instruct": ("<|im_end|>", QWEN_CALL),
    "Qwen3-30B-A3B": ("<|im_end|>", QWEN_CALL),
}


def make_relative(folder, template):
    """Llama's tokenizer puts its first token before any text, and its template writes that token too."""
    write_tiny_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(template)
    if EOT in template:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(LLAMA_TOKENS)
        first = [(BOS, tokenizer.token_to_id(BOS))]
        tokenizer.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=first)
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": BOS, "eos_token": EOT}))
    return Model(folder)


def test_llama_s_first_token_stands_once_before_a_chat_and_before_a_text(tmp_path):
    model = make_relative(tmp_path, IN_LLAMA_STYLE)
    assert model.text(chat(*PLAIN)).startswith(f"{BOS}<|start_header_id|>")
    assert model.targets(chat(*PLAIN)) == ["Big." + EOT, "42" + EOT]
    assert model.text({"text": "Once"}) == f"{BOS}Once{EOT}"
    assert model.text({"text": f"{BOS}Once{EOT}"}, rendered_text=True) == f"{BOS}Once{EOT}"


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_template_gives_transformers_ids_and_loss_on_the_answers(tmp_path, name):
    from transformers import PreTrainedTokenizerFast

    model = make_relative(tmp_path, (public_data() / "models" / name / "chat_template.jinja").read_text())
    theirs, (end, written_call) = PreTrainedTokenizerFast.from_pretrained(tmp_path), PUBLISHED[name]
    for messages, tools, answers in [(PLAIN, None, ["Big.", "42"]), (CALLING, TOOLS, [written_call, "Cold."])]:
        expected = theirs.apply_chat_template(messages, tools, enable_thinking=False, return_dict=False)
        assert model.encode(chat(*messages, tools=tools), **TOGETHER)["input_ids"] == expected
        assert model.targets(chat(*messages, tools=tools)) == [answer + end for answer in answers]
