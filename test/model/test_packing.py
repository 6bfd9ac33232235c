"""How examples share packs and steps must not change what is learned from them."""

import pytest
import torch
from helpers import ROWS, SMALL, assert_tensors_close
from trainer import count_targets, count_tokens, pack_capacity, random_rows

LENGTHS = [1, 2, 3, 63, 64, 65, 129]
RECOMPUTE = ["none", "light", "mlp", "full"]


def example(length, targets, seed):
    """Its last `targets` tokens have loss."""
    ids = random_rows([length], SMALL.vocabulary, seed)[0]["input_ids"]
    return {"input_ids": ids, "labels": [-100] * (length - targets) + ids[length - targets :]}


def each_alone(build, rows):
    """One step's loss and gradients, put together from a run on each example."""
    loss, gradients = 0, {}
    for row in rows:
        share = count_targets([row]) / count_targets(rows)
        line, own = build.first_step(rows=[row], tokens=pack_capacity([row]))
        loss += share * line["loss"]
        gradients = {name: gradients.get(name, 0) + share * value for name, value in own.items()}
    return loss, gradients


def assert_same_step(step, loss, gradients):
    assert step[0]["loss"] == pytest.approx(loss, abs=1e-5)
    assert_tensors_close(step[1], gradients, 1e-4)


def assert_same_bits(step, other):
    assert step[0]["loss"] == other[0]["loss"]
    assert [name for name, value in step[1].items() if not torch.equal(value, other[1][name])] == []


@pytest.mark.parametrize(("precision", "order"), [("fp32", 1), ("fp32", 2), ("bf16", 3)])
def test_an_example_is_blind_to_its_neighbours(cpu_build, precision, order):
    """The neighbours have no targets, so their tokens may change no bit of the loss or of any gradient."""
    watched = [example(length, length - 1, seed=length) for length in LENGTHS]
    steps = []
    for seed in (1000, 2000):
        rows = watched + [example(length, 0, seed + length) for length in LENGTHS]
        steps.append(cpu_build(precision).first_step("--seed", order, rows=rows, tokens=pack_capacity(rows)))
        assert steps[-1][0]["tokens"] == count_tokens(rows)
    assert_same_bits(*steps)


@pytest.fixture(scope="module")
def edge_examples(cpu):
    rows = random_rows(LENGTHS, SMALL.vocabulary)
    return rows, *each_alone(cpu, rows[1:])  # a single token has nothing to learn from


@pytest.mark.parametrize("recompute", RECOMPUTE)
def test_a_pack_has_the_gradients_of_its_examples_run_alone(cpu, edge_examples, recompute):
    rows, loss, gradients = edge_examples
    assert_same_step(cpu.first_step("--recompute", recompute, rows=rows, tokens=pack_capacity(rows)), loss, gradients)


@pytest.mark.parametrize("batching", ["packed", "padded", "sorted"])
def test_every_way_of_batching_has_those_gradients(cpu, edge_examples, batching):
    rows, loss, gradients = edge_examples
    step = cpu.first_step("--batching", batching, "--batch", len(rows), rows=rows, tokens=260)
    assert (step[0]["tokens"], step[0]["supervised_tokens"]) == (count_tokens(rows), count_targets(rows))
    assert_same_step(step, loss, gradients)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_recomputation_changes_no_bit(cpu_build, tiny_model, precision):
    model = tiny_model(layers=4, tied=True)
    first, *others = [
        cpu_build(precision).first_step("--recompute", level, "--batch", 2, model=model)
        for level in ["none", "auto", *RECOMPUTE]
    ]
    for other in others:
        assert_same_bits(other, first)


def test_every_supervised_token_weighs_the_same(cpu):
    rows = [example(20, 1, seed=1), example(1001, 1000, seed=2)]
    loss, gradients = each_alone(cpu, rows)
    assert_same_step(cpu.first_step(rows=rows, tokens=1024), loss, gradients)  # together
    assert_same_step(cpu.first_step("--batch", 2, rows=rows, tokens=1001), loss, gradients)  # apart
    assert_same_step(cpu.first_step("--batch", 5, rows=rows, tokens=1001), loss, gradients)  # in a short step


def test_a_short_last_step_is_divided_by_its_own_tokens(cpu):
    rows = {length: example(length, length // 2, seed=length) for length in (40, 50, 60)}
    full, short = cpu.train("--batch", 2, "--lr", 0, rows=list(rows.values())).metrics[:-1]
    assert full["tokens"] + short["tokens"] == 150
    alone, _ = cpu.first_step(rows=[rows[short["tokens"]]])
    assert short["loss"] == pytest.approx(alone["loss"], abs=1e-6)
    assert short["grad_norm"] == pytest.approx(alone["grad_norm"], rel=1e-5)


def test_each_epoch_has_every_example_once_in_a_new_order(cpu):
    rows = [example(length, 5, seed=length) for length in range(33, 45)]  # a pack each, told apart by their lengths
    tokens = cpu.train("--epochs", 2, rows=rows).series("tokens")
    assert sorted(tokens[:12]) == sorted(tokens[12:]) == list(range(33, 45))
    assert tokens[:12] != tokens[12:]
    assert cpu.train("--seed", 7, rows=rows).series("tokens") != tokens[:12]


def test_the_last_token_of_a_full_pack_is_learned(cpu):
    """It is an answer's <|im_end|>: without loss there, the model would never stop."""
    row = example(128, 1, seed=3)
    line, gradients = cpu.first_step(rows=[row], tokens=128)
    assert line["supervised_tokens"] == 1
    head = gradients["lm_head.weight"]
    assert head.norm(dim=1).argmax() == row["input_ids"][-1]


def test_an_example_longer_than_a_pack_is_refused_with_the_count_and_both_ways_out(cpu):
    assert sum(len(row["input_ids"]) > 40 for row in ROWS) == 4
    cpu.refuses([r"\b4\b", "--tokens", "--max-tokens"], tokens=40)
