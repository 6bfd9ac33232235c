"""What the trainer tells: its lines, metrics.jsonl, --show-pack, --bench and --profile."""

import json
import re
import shutil

import pytest
from helpers import ROWS
from make_tiny_model import DEMO_CHATS
from trainer import count_targets, count_tokens, execute, started, tokenize

STEP_KEYS = {"step", "loss", "grad_norm", "lr", "tokens", "supervised_tokens", "tokens_per_second"}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_first_line_names_the_back_end_and_the_precision(cpu_build, precision):
    assert re.search(f"cpu.*{precision}", cpu_build(precision).train("--steps", 1).stdout.splitlines()[0])


def test_each_step_has_a_line_and_a_record(cpu):
    run = cpu.train("--batch", 2, "--eval-every", 3, val=ROWS[:2])
    steps = [line for line in run.metrics if "loss" in line]
    assert [line["step"] for line in steps] == [1, 2, 3, 4]
    assert all(line.keys() >= STEP_KEYS and line["tokens_per_second"] > 0 for line in steps)
    assert sum(run.series("tokens")) == count_tokens(ROWS)
    assert sum(run.series("supervised_tokens")) == count_targets(ROWS)
    assert [line["step"] for line in run.metrics if line.keys() == {"step", "val_loss", "val_accuracy"}] == [0, 3, 4]

    printed = re.findall(r"(?m)^step (\d)/4 \| loss (\S+) \| grad norm (\S+) .* tokens/s \| MFU .* left$", run.stdout)
    assert printed == [(str(line["step"]), f"{line['loss']:.4f}", f"{line['grad_norm']:.3f}") for line in steps]


def test_steps_win_over_epochs_and_zero_only_evaluates(cpu):
    assert cpu.train("--epochs", 1, "--steps", 9).series("step") == list(range(1, 10))
    run = cpu.train("--epochs", 3, "--steps", 0, val=ROWS[:2])
    assert [list(line) for line in run.metrics[:-1]] == [["step", "val_loss", "val_accuracy"]]
    assert (run.out / "model/model.safetensors").exists()


def test_validation_leaves_training_as_it_is(cpu):
    evaluated = cpu.train("--lr", 1e-3, "--eval-every", 1, val=ROWS[:5])
    assert evaluated.series("loss") == cpu.train("--lr", 1e-3).series("loss")


def test_a_record_is_in_the_file_by_the_time_that_its_line_is_printed(cpu, tmp_path):
    with started(cpu.command("--steps", 100000, out=tmp_path)) as process:
        assert any(line.startswith("step") for line in process.stdout)
        assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])["step"] == 1


def test_help_shows_the_defaults(cpu):
    text = execute([cpu.program, "--help"]).succeeded().stdout
    defaults = {"model": "models/Qwen3.8-27B", "data": "data/ultrachat", "tokens": 8192, "lr": 1e-5, "beta2": 0.95}
    for flag, default in defaults.items():
        assert re.search(rf"--{flag} .*default: {default}\)", text)


def test_shown_packs_have_every_answer_as_a_target_with_its_end_of_turn(cpu, tmp_path):
    data = tokenize(cpu.model, tmp_path / "data", DEMO_CHATS)
    packs = cpu.train("--plan", data=data, tokens=512).summary["packs"]
    texts = [cpu.train("--show-pack", pack + 1, data=data, tokens=512).stdout for pack in range(packs)]
    turns = [turn for line in DEMO_CHATS.read_text().splitlines() for turn in json.loads(line)["messages"]]
    targets = [target for text in texts for target in re.findall(r"(?s)\[\[(.*?)\]\]", text.partition("\n")[2])]
    assert sorted(targets) == sorted(turn["content"] + "<|im_end|>" for turn in turns if turn["role"] == "assistant")

    first = cpu.train("--steps", 1, data=data, tokens=512).metrics[0]
    assert f"{first['tokens']} tokens, {first['supervised_tokens']} of them" in texts[0]
    spans = [map(int, span) for span in re.findall(r"rows (\d+) to (\d+), positions (\d+) to (\d+)", texts[0])]
    next_row = 0
    for first_row, last_row, first_position, last_position in spans:
        assert (first_row, first_position, last_position) == (next_row, 0, last_row - first_row)
        next_row = last_row + 1
    assert next_row == first["tokens"]


@pytest.fixture
def bench(cpu, tmp_path):
    """Runs --bench in a folder that holds config.json and nothing else."""
    shutil.copy(cpu.model / "config.json", tmp_path)
    command = [cpu.program, "--model", ".", "--tokens", 128, "--bench-length", 64, "--steps", 2]
    return lambda *flags: execute([*command, *flags], cwd=tmp_path).succeeded()


def test_a_benchmark_reports_its_own_speed_and_the_planned_memory(bench, tmp_path):
    for batch in (3, 1):  # two examples of 64 fill each pack, and the steps that warm up are not counted
        finished = bench("--bench", "--batch", batch)
        summary = finished.summary
        assert f"{batch * 128} tokens a step | mean of 2 steps" in finished.stdout
        assert summary["tokens_per_second"] * summary["step_seconds"] == pytest.approx(batch * 128, rel=2e-3)
    assert summary["peak_gib"] == bench("--plan").summary["peak_gib"]
    assert 0 < summary["launches_per_step"] < bench("--bench", "--recompute", "full").summary["launches_per_step"]
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


def test_one_rank_of_eight_counts_its_own_tokens_and_waits_for_a_slow_link(bench):
    finished = bench("--bench", "--world", 8, "--link-gbs", 0.004)
    seconds = finished.summary["step_seconds"]
    assert "one rank of 8, no network" in finished.stdout
    assert finished.summary["tokens_per_second"] == pytest.approx(128 / seconds, rel=1e-3)
    # Each fp32 weight is gathered at least once and its gradient sent once, and 7 / 8 of that crosses the link.
    parameters = int(re.search(r"([\d,]+) parameters", finished.stdout)[1].replace(",", ""))
    assert seconds > 0.95 * 2 * 4 * parameters * 7 / 8 / 0.004e9


@pytest.mark.parametrize(
    "flags", [[], ["--shard-ranks", 8, "--batch", 16], ["--lora-rank", 64], ["--freeze", "*.mlp.*,*.embed_tokens.*"]]
)
def test_the_plan_foresees_the_traffic_that_a_benchmark_counts(bench, flags):
    nodes = ("--world", 8, "--node-ranks", 2, "--link-gbs", 10, "--network-gbs", 1, *flags)
    planned, counted = bench("--plan", *nodes).summary, bench("--bench", *nodes).summary
    for key in ("link_bytes_per_step", "network_bytes_per_step"):  # the plan leaves the small tensors out
        assert planned[key] == pytest.approx(counted[key], rel=0.1)
    assert planned["least_wait_seconds"] < planned["transfer_seconds"] < 1.1 * counted["wait_seconds"]


def test_only_what_leaves_a_node_goes_at_the_networks_rate(bench):
    def plan(node_ranks):
        return bench("--plan", "--world", 8, "--node-ranks", node_ranks, "--network-gbs", 0.001)

    one, four = plan(8), plan(2)
    assert one.summary["network_bytes_per_step"] == 0 and "transfer_seconds" not in one.summary
    # Half of the fp32 gradient is a rank's. It sends 3 / 4 of that off to be summed, and gets as much back.
    parameters = int(re.search(r"([\d,]+) parameters", four.stdout)[1].replace(",", ""))
    assert four.summary["network_bytes_per_step"] == pytest.approx(2 * 3 / 4 * 4 * parameters / 2, rel=0.05)
    assert four.summary["transfer_seconds"] == pytest.approx(four.summary["network_bytes_per_step"] / 1e6, rel=1e-3)


def test_the_profile_accounts_for_the_whole_step(bench):
    finished = bench("--bench", "--world", 2, "--profile")
    rows = re.findall(r"(?m)^  (\S.*?) +([\d.]+) +[\d.]+% +(\d+)", finished.stdout)
    names = " ".join(name for name, _, _ in rows)
    for op in ("matmul", "delta_rule_backward", "attention_forward", "cross_entropy", "adamw", "gradient_reduce"):
        assert op in names
    assert sum(int(launches) for _, _, launches in rows) == finished.summary["launches_per_step"]
    step, idle = (float(re.search(rf"{words} ([\d.]+) ms", finished.stdout)[1]) for words in ("rank 0:", "idled"))
    assert sum(float(ms) for _, ms, _ in rows) + idle == pytest.approx(step, abs=0.3)
    assert re.search(r"(?s)to queue the step.*waited [\d.]+ ms on collectives", finished.stdout)


def test_profiling_leaves_training_as_it_is(cpu):
    profiled = cpu.train("--lr", 1e-3, "--profile")
    assert "launches" in profiled.stdout
    assert profiled.series("loss") == cpu.train("--lr", 1e-3).series("loss")
