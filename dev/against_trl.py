"""Checks preference training against TRL, which dev/trl_requirements.txt installs.

scripts/python.sh dev/against_trl.py formulas       dev/preference_reference.py's losses and gradients
scripts/python.sh dev/against_trl.py curve MODEL    DPO on a real model, step by step, in both trainers
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import reference
import torch
import trainer
import transformers
import trl
from chatdata.shards import MEMBERS, NO_LOSS
from make_tiny_model import PRESETS, make_model
from preference_reference import Objective, metrics_and_gradients
from torch.nn.utils.rnn import pad_sequence
from trainer import CheckFailed, Pair
from trl.experimental import cpo, orpo

IN_FP32 = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "disable_tqdm": True}
FORMULA_LIMIT = 1e-4
CURVE_LIMIT = 0.02  # of a step's loss

# ----------------------------------------------------------------------------------------------------------------------
# Formulas


def trl_trainer(objective: Objective, model: Path, other: Path, work: Path) -> Any:
    settings = {"output_dir": str(work), "beta": objective.beta, **IN_FP32}
    inputs = {
        "model": reference.load_model(model),
        "processing_class": transformers.AutoTokenizer.from_pretrained(model),
        "train_dataset": datasets.Dataset.from_list([{"prompt": "A ", "chosen": "b", "rejected": "c"}]),  # not used
    }
    if objective.name == "orpo":
        return orpo.ORPOTrainer(args=orpo.ORPOConfig(**settings), **inputs)
    if objective.name == "simpo":
        own = {"loss_type": "simpo", "simpo_gamma": objective.margin, "cpo_alpha": objective.sft_weight}
        return cpo.CPOTrainer(args=cpo.CPOConfig(**own, **settings), **inputs)
    losses = ["sigmoid" if objective.name == "dpo" else "ipo", "sft"]
    config = trl.DPOConfig(loss_type=losses, loss_weights=[1, objective.sft_weight], **settings)
    return trl.DPOTrainer(ref_model=reference.load_model(other), args=config, **inputs)


def trl_batch(objective: Objective, pairs: list[Pair]) -> dict[str, torch.Tensor]:
    rows = [pair[member] for member in MEMBERS for pair in pairs]
    ids, labels = (
        pad_sequence([torch.tensor(row[key]) for row in rows], True, NO_LOSS) for key in ("input_ids", "labels")
    )
    batch = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}
    if objective.has_reference:
        return batch | {"completion_mask": (labels >= 0).long()}
    halves = {key: value.chunk(2) for key, value in (batch | {"labels": labels}).items()}
    return {f"{member}_{key}": both[index] for key, both in halves.items() for index, member in enumerate(MEMBERS)}


def check_formulas(work: Path) -> None:
    """TRL's likelihood terms are means over a batch's tokens, and in ORPO include the prompt. They equal ours where the
    chosen answers have one length, and the prompts one token."""
    spec = replace(PRESETS["llama"], layers=2)
    model, other = (make_model(work / str(seed), replace(spec, seed=seed)) for seed in (0, 1))
    names = ("dpo", "ipo", "simpo")
    cases = [(Objective(name, beta=0.3, margin=0.8), [(5, 3, 9), (2, 11, 4), (8, 6, 6)]) for name in names]
    cases += [(Objective(name, sft_weight=0.5), [(5, 7, 9), (2, 7, 4), (8, 7, 6)]) for name in names]
    cases += [(Objective("orpo", beta=0.3), [(1, 7, 9), (1, 7, 4), (1, 7, 6)])]
    for objective, lengths in cases:
        pairs = trainer.random_pairs(lengths, spec.vocabulary)
        loaded = reference.load_model(model), reference.load_model(other)
        metrics, gradients = metrics_and_gradients(objective, *loaded, pairs)
        theirs = trl_trainer(objective, model, other, work)
        loss = theirs.compute_loss(theirs.model, trl_batch(objective, pairs))
        loss.backward()
        worst = max(reference.relative_error(gradients[name], w.grad) for name, w in theirs.model.named_parameters())
        print(f"{objective}: loss {metrics['loss']:.7f}, TRL's {loss.item():.7f}; worst gradient off by {worst:.1e}")
        if not max(worst, abs(metrics["loss"] / loss.item() - 1)) < FORMULA_LIMIT:
            raise CheckFailed(f"that is above {FORMULA_LIMIT}")


# ----------------------------------------------------------------------------------------------------------------------
# The curve

TOKENS, STEPS, LR = 256, 12, 2e-5
# Model-written. The bare answer is chosen over the whole sentence, which is what a chat model would say.
FACTS = {
    ("What is the capital of {}?", "The capital of {} is {}."): "France Paris Spain Madrid Italy Rome Japan Tokyo "
    "Egypt Cairo Peru Lima Norway Oslo Kenya Nairobi Cuba Havana Greece Athens Poland Warsaw Austria Vienna "
    "Ireland Dublin Canada Ottawa Russia Moscow Germany Berlin Portugal Lisbon China Beijing",
    ("What is the opposite of {}?", "The opposite of {} is {}."): "hot cold big small up down fast slow day night "
    "wet dry rich poor early late hard soft full empty open closed young old high low strong weak good bad "
    "loud quiet thick thin true false",
    ("What is the plural of {}?", "The plural of {} is {}."): "mouse mice child children foot feet tooth teeth "
    "goose geese man men leaf leaves city cities box boxes knife knives wolf wolves ox oxen woman women "
    "baby babies bus buses life lives dog dogs hero heroes",
    ("What colour is {}?", "The colour of {} is {}."): "grass green snow white coal black blood red milk white "
    "chocolate brown butter yellow ash grey salt white spinach green ketchup red tar black mustard yellow "
    "coffee brown sugar white lettuce green lavender purple mud brown",
}


def written_pairs() -> list[dict[str, Any]]:
    pairs = []
    for (question, sentence), table in FACTS.items():
        for subject, answer in zip(table.split()[::2], table.split()[1::2], strict=True):
            prompt = [{"role": "system", "content": "Help."}, {"role": "user", "content": question.format(subject)}]
            texts = f"{answer.capitalize()}.", sentence.format(subject, answer)
            members = ([{"role": "assistant", "content": text}] for text in texts)
            pairs.append({"prompt": prompt, **dict(zip(MEMBERS, members, strict=True))})
    return pairs


def trl_curve(model: Path, train: list[Any], held_out: list[Any], steps: list[list[int]], work: Path) -> list[Any]:
    """TRL tokenizes the pairs itself. It only takes them in our order."""
    adam = {"learning_rate": LR, "lr_scheduler_type": "constant", "adam_beta2": 0.95, "max_steps": len(steps)}
    config = trl.DPOConfig(output_dir=str(work), logging_steps=1, save_strategy="no", **adam, **IN_FP32)
    theirs = trl.DPOTrainer(
        reference.load_model(model),
        reference.load_model(model),
        args=config,
        train_dataset=datasets.Dataset.from_list(train),
        eval_dataset=datasets.Dataset.from_list(held_out),
        processing_class=transformers.AutoTokenizer.from_pretrained(model),
    )
    loader = torch.utils.data.DataLoader(theirs.train_dataset, batch_sampler=steps, collate_fn=theirs.data_collator)
    theirs.get_train_dataloader = lambda: loader
    theirs.remove_callback(transformers.PrinterCallback)
    theirs.train()
    theirs.evaluate()
    return [line for line in theirs.state.log_history if "loss" in line or "eval_loss" in line]


def check_curve(program: Path, model: Path, work: Path) -> None:
    pairs = written_pairs()
    train, held_out = [pair for index, pair in enumerate(pairs) if index % 3], pairs[::3]
    for name, rows in (("train", train), ("val", held_out)):
        (work / f"{name}.json").write_text(json.dumps(rows))
    data = trainer.tokenize(model, work / "data", "--pairs", work / "train.json", "--val", work / "val.json")

    def ask(folder: Path, *flags: object) -> trainer.Finished:
        command = [program, "--model", folder, "--data", data, "--tokens", TOKENS, *flags]
        return trainer.execute(command, timeout=3600).succeeded()

    packs = (ask(model, "--show-pack", step + 1).stdout for step in range(STEPS))
    steps = [[i for i, pair in enumerate(train) if pair["prompt"][1]["content"] in pack] for pack in packs]
    flags = ("--tokens", TOKENS, "--steps", STEPS, "--lr", LR, "--schedule", "constant", "--warmup", 0)
    run = trainer.train([program], model, data, work / "out", *flags, timeout=3600)
    *theirs, their_last = trl_curve(model, train, held_out, steps, work / "trl")

    print("step pairs |   loss   TRL's | margin   TRL's")
    ours = [line for line in run.metrics if "loss" in line]
    for own, other in zip(ours, theirs, strict=True):
        losses = f"{own['loss']:.4f}  {other['loss']:.4f}"
        margins = f"{own['reward_margin']:6.3f}  {other['rewards/margins']:6.3f}"
        print(f"{own['step']:4} {own['pairs']:5} | {losses} | {margins}")
    print(f"{len(held_out)} held-out pairs: loss {run.series('val_loss')[-1]:.4f}, TRL's {their_last['eval_loss']:.4f}")
    # SimPO needs no reference, so its accuracy is the model's own preference.
    before, after = (
        ask(folder, "--eval-only", "--objective", "simpo").summary["val_reward_accuracy"]
        for folder in (model, run.out / "model")
    )
    print(f"the chosen answer is the likelier, token for token, in {before:.0%} of them before, and {after:.0%} after")
    worst = max(abs(own["loss"] - other["loss"]) for own, other in zip(ours, theirs, strict=True))
    if not worst < CURVE_LIMIT or not after > before + 0.25:
        raise CheckFailed(f"the losses differ by up to {worst:.4f}, or the model has learned too little")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    checks = parser.add_subparsers(dest="check", required=True)
    checks.add_parser("formulas")
    curve = checks.add_parser("curve")
    curve.add_argument("model", type=Path, metavar="MODEL")
    curve.add_argument("--trainer", type=Path, default=trainer.ROOT / "train_qwen")
    options = parser.parse_args()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as work:
        try:
            if options.check == "formulas":
                check_formulas(Path(work))
            else:
                check_curve(options.trainer.resolve(), options.model, Path(work))
        except CheckFailed as failure:
            sys.exit(f"FAIL: {failure}")


if __name__ == "__main__":
    main()
