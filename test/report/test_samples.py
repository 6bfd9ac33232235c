"""--sample-every: the model's greedy answers while it trains."""

import json

import pytest
from helpers import ROWS, SMALL, edit_json
from kill_and_resume import forget_finish
from tokenizers import Tokenizer
from trainer import random_rows

CAP = 6


def chat(prompt_length, seed, end=7):
    ids = [*random_rows([prompt_length + 3], 256, seed)[0]["input_ids"], end]
    return {"input_ids": ids, "labels": [-100] * prompt_length + ids[prompt_length:]}


def prompt_of(row):
    return row["input_ids"][: row["labels"].count(-100)]


# The three shortest differ in length; one comes twice. Together they grow past 128 rows, and one past a tile's 64.
VAL = [chat(70, 0), chat(61, 1), chat(9, 2), chat(9, 2), chat(55, 3), chat(90, 4)]
PROMPTS = [prompt_of(VAL[i]) for i in (2, 4, 1)]
SAMPLING = ("--sample-every", 2, "--sample-tokens", CAP)


def samples(run, step=None):
    records = [json.loads(line) for line in (run.out / "samples.jsonl").read_text().splitlines()]
    return [record for record in records if step in (None, record["step"])]


def answers(run, step):
    return [record["answer_ids"] for record in samples(run, step)]


def greedy(folder, prompts):
    import torch
    from reference import load_model

    model = load_model(folder)
    made = (model.generate(torch.tensor([prompt]), max_new_tokens=CAP, do_sample=False)[0] for prompt in prompts)
    return [ids[len(prompt) :].tolist() for ids, prompt in zip(made, prompts, strict=True)]


@pytest.mark.parametrize("ranks", [None, 3])
def test_greedy_samples_equal_transformers_before_and_after(cpu, tiny_model, ranks):
    model = tiny_model(dtype="F32")
    run = cpu.train(*SAMPLING, "--steps", 3, "--lr", 1e-2, model=model, val=VAL, tokens=160, ranks=ranks)
    assert [(record["step"], record["sample"]) for record in samples(run)] == [
        (s, n) for s in (0, 2, 3) for n in (1, 2, 3)
    ]
    assert answers(run, 0) == greedy(model, PROMPTS)
    assert answers(run, 3) == greedy(run.out / "model", PROMPTS) != answers(run, 0)
    assert run.stdout.count("sample 1 after step") == 3


@pytest.mark.parametrize("flags", [(), ("--fp8",), ("--lora-rank", 16)], ids=["plain", "fp8", "lora"])
def test_sampling_leaves_the_training_bits_unchanged(cpu_bf16, flags):
    learning = ("--steps", 3, "--lr", 1e-2, *flags)
    quiet = cpu_bf16.train(*learning, ranks=2)
    talkative = cpu_bf16.train(*learning, *SAMPLING, ranks=2)
    assert max(map(len, answers(talkative, 2))) == CAP
    assert not (quiet.out / "samples.jsonl").exists()
    assert quiet.series("grad_norm") == talkative.series("grad_norm")
    assert len(quiet.metrics) == len(talkative.metrics)
    exported = [[path.read_bytes() for path in sorted(run.out.glob("*/*.safetensors"))] for run in (quiet, talkative)]
    assert exported[0] == exported[1] != []


def test_the_plan_makes_room_for_an_answer_that_outgrows_every_training_pack(cpu):
    run = cpu.train(*SAMPLING, "--steps", 0, val=[chat(124, 0)], tokens=128)
    assert answers(run, 0) == greedy(cpu.model, [prompt_of(chat(124, 0))])


def test_an_answer_ends_at_an_eos_id_while_the_others_go_on(cpu, model_copy):
    model = model_copy()
    free = answers(cpu.train(*SAMPLING, "--steps", 0, model=model, val=VAL, tokens=160), 0)
    eos = free[0][1]
    edit_json(model / "generation_config.json", lambda config: config.update(eos_token_id=[SMALL.vocabulary, eos]))
    run = cpu.train(*SAMPLING, "--steps", 0, model=model, val=VAL, tokens=160)
    assert answers(run, 0) == [ids[: ids.index(eos) + 1] if eos in ids else ids for ids in free]
    assert [record["finished"] for record in samples(run)] == [eos in ids for ids in free]
    assert not all(eos in ids for ids in free)


def test_without_validation_it_answers_training_prompts_up_to_their_end_of_turn(cpu):
    tokenizer = Tokenizer.from_file(str(cpu.model / "tokenizer.json"))
    prompt, answer = (tokenizer.encode(text).ids for text in ('Say "hi"\n', "Zoë\nstep<|im_end|>"))
    row = {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
    run = cpu.train("--sample-every", 100, "--sample-tokens", 12, "--steps", 30, "--lr", 1e-2, rows=[row])
    before, after = samples(run)
    assert (before["finished"], after["finished"]) == (False, True)
    assert (after["prompt"], after["answer"], after["answer_ids"]) == ('Say "hi"\n', "Zoë\nstep", answer)
    assert 'after step 30\n  prompt | Say "hi"\n  answer | Zoë\n         | step\n' in run.stdout


def test_a_resumed_run_has_each_sample_once_and_a_new_run_none_of_the_old(cpu):
    flags = (*SAMPLING, "--steps", 5, "--save-every", 2, "--lr", 1e-2)
    data = cpu.shards(ROWS)
    whole = cpu.train(*flags, data=data)
    expected = samples(whole)
    forget_finish(whole.out)
    resumed = cpu.train(*flags, "--resume", data=data, out=whole.out)
    assert resumed.series("resumed_from") == [4]
    assert samples(resumed) == expected
    assert not (cpu.train("--steps", 1, "--overwrite", out=whole.out).out / "samples.jsonl").exists()
