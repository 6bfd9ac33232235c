"""--plan, from config.json alone, at the size of Qwen3.8-27B."""

import json
import re
from dataclasses import replace

import pytest
from helpers import ROWS, assert_one_message, shared_file
from make_tiny_model import PRESETS, model_config
from trainer import count_tokens, execute, random_rows

LARGE = replace(PRESETS["wide"], layers=64, vocabulary=248320)
PARAMETERS = 26_895_998_464
RESERVED_GIB = 3


@pytest.fixture(scope="module")
def plan(cpu, tmp_path_factory):
    model = tmp_path_factory.mktemp("27B")
    (model / "config.json").write_text(json.dumps(model_config(LARGE)))

    def run(*flags, world=8, gib=80, program=cpu.program):
        command = [program, "--plan", "--model", model, "--world", world, "--gpu-gib", gib, *flags]
        command += ["--offload", "none"]  # test_offload.py has the rest
        return execute(command, cwd=model).succeeded()

    return run


def part_bytes(finished):
    return {
        name: int(size.replace(",", ""))
        for name, size in re.findall(r"  (\S.*?) +\S+ GiB +(\S+) bytes", finished.stdout)
    }


def test_the_parts_add_up_and_a_parameter_takes_nine_bytes(plan):
    finished = plan()
    parts = part_bytes(finished)
    assert f"{PARAMETERS:,} parameters" in finished.stdout
    assert finished.summary["peak_gib"] == pytest.approx(sum(parts.values()) / 2**30, abs=1e-3)
    assert finished.summary["fits"] is True
    state = parts["weights"] + parts["gradients"] + parts["optimizer state"]
    assert state == pytest.approx(9 * PARAMETERS / 8, rel=0.005)


def test_every_build_gives_the_same_plan(plan, cpu_bf16):
    assert plan(program=cpu_bf16.program).stdout == plan().stdout


def test_auto_fills_the_gpu_and_each_level_of_recomputation_saves_memory(plan):
    peaks = [plan("--recompute", level).summary["peak_gib"] for level in ("full", "mlp", "light8", "light", "none")]
    assert peaks == sorted(set(peaks))
    for gib in (60, 80, 94):
        assert gib - RESERVED_GIB - 1 < plan(gib=gib).summary["peak_gib"] <= gib - RESERVED_GIB
    gathered_gib = 2 * PARAMETERS / 2**30  # which is all that more memory goes to
    assert plan(gib=400).summary["peak_gib"] == pytest.approx(peaks[-1] + gathered_gib, abs=0.01)


def test_examples_of_32768_tokens_fit_on_eight_h100s(plan):
    assert plan("--tokens", 32768, "--bench-length", 32768).summary["fits"]


def test_the_state_is_split_within_a_node_if_it_fits_there(plan):
    assert "split over 8 of 32 ranks" in plan(world=32).stdout
    assert "split over 16 of 32 ranks" in plan(world=32, gib=36).stdout


class TestAdviceWhenNothingFits:
    def advice(self, finished, pattern):
        assert not finished.summary["fits"]
        found = re.search(pattern, finished.stdout)
        assert found, str(finished)
        return found

    def test_recomputation(self, plan):
        self.advice(plan("--recompute", "none"), "fits with --recompute auto")

    def test_larger_shard_groups(self, plan):
        self.advice(plan("--shard-ranks", 2), r"fits with --shard-ranks \d")

    def test_the_largest_pack_that_fits(self, plan):
        tokens = int(self.advice(plan("--tokens", 65536), r"fits with --tokens (\d+)")[1])
        assert plan("--tokens", tokens).summary["fits"]
        assert not plan("--tokens", tokens + 256).summary["fits"]

    def test_the_fewest_ranks_that_fit(self, plan):
        ranks = int(self.advice(plan(world=1), r"fits on (\d+) ranks")[1])
        assert plan(world=ranks).summary["fits"]
        assert not plan(world=ranks - 1).summary["fits"]

    def test_a_gpu_that_no_rank_count_helps(self, plan):
        self.advice(plan(gib=8), "larger GPU")

    def test_a_real_run_ends_before_it_loads_anything(self, cpu):
        cpu.refuses(["needs .* GiB"], "--gpu-gib", RESERVED_GIB + 0.01)

    def test_so_does_a_benchmark(self, cpu):
        assert_one_message(execute([cpu.program, "--bench", "--model", cpu.model, "--gpu-gib", 3.01]), 2, "needs")


def test_with_data_it_reports_the_packing_that_a_run_then_has(cpu):
    planned, steps = cpu.train("--plan"), cpu.train().series("step")
    assert planned.summary["packs"] == len(steps)
    assert planned.summary["fill"] == pytest.approx(count_tokens(ROWS) / (64 * len(steps)), abs=1e-5)
    assert not planned.out.exists()


def test_it_shows_what_packing_buys(cpu):
    rows = random_rows([20 + 37 * i % 200 for i in range(300)], 500)
    padded, in_order, packed = (
        cpu.train("--plan", "--batching", batching, rows=rows, tokens=1024).summary["fill"]
        for batching in ("padded", "sorted", "packed")
    )
    assert padded < in_order < packed


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Qwen3.5-0.8B", 752_393_024),
        ("Qwen3.5-2B", 1_881_825_088),
        ("Qwen3.5-4B", 4_205_751_296),
        ("Qwen3.5-9B", 8_953_803_264),
        ("Qwen3.5-27B", PARAMETERS),
        ("Qwen3.6-27B", PARAMETERS),
        ("Qwen3.8-27B", PARAMETERS),
    ],
)
def test_the_published_configs(cpu, tmp_path, name, parameters):
    command = [cpu.program, "--plan", "--model", shared_file(f"models/{name}"), "--world", 8, "--gpu-gib", 80]
    finished = execute(command, cwd=tmp_path).succeeded()
    assert f"{parameters:,} parameters" in finished.stdout
    assert finished.summary["fits"]
