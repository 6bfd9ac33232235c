"""--offload: the same bits and the same checkpoints, the planner's choices, and its refusals."""

import json
import re
import shutil
from dataclasses import replace

import pytest
from bit_helpers import bits, train
from checkpoint_files import checkpoint
from helpers import FOR_INT8, ROWS, SMALL, assert_one_message
from make_tiny_model import PRESETS, model_config
from trainer import execute, random_pairs

ALL = ("--offload", "weights,optimizer,inputs")
LORA = ("--lora-rank", 4)
# Each of the two slots for inputs is used three times.
DEEP, DEEP_INT8 = replace(SMALL, layers=6), replace(FOR_INT8, layers=5, attention_interval=1)
EXPERTS = replace(SMALL, layers=4, experts=4)
RESERVED_GIB = 3


def offloaded(finished):
    """For each kind, the pieces that went and those that could."""
    lines = re.findall(r"offload: the \w+ (\w+) of (\d+) of (\d+)", finished.stdout)
    return {kind: (int(taken), int(offered)) for kind, taken, offered in lines}


@pytest.mark.parametrize(
    ("spec", "flags", "ranks", "kinds"),
    [
        (DEEP, ["--batch", 2, "--sample-every", 2, "--sample-tokens", 2], None, "inputs state"),
        (replace(DEEP, tied=True), [*LORA], None, "inputs state weights"),
        (DEEP, ["--freeze", "*.embed_tokens.*,*.layers.0.*,*.layers.3.*,*.up_proj.*"], None, "inputs state weights"),
        (DEEP, ["--fp8"], None, "inputs state"),
        (DEEP_INT8, ["--int8"], None, "inputs state"),
        (DEEP_INT8, ["--int8", "--batch", 3], 2, "inputs state"),
        (DEEP_INT8, ["--int8", *LORA, "--shard-ranks", 3], 3, "inputs state weights"),
        (DEEP, ["--batch", 2], 2, "state"),  # the inputs lie in idle gradients
        (DEEP, ["--freeze", "*.mlp.*,*.layers.2.*", "--shard-ranks", 1], 2, "inputs state weights"),
        (EXPERTS, [], None, "inputs state"),
        (EXPERTS, [*LORA], None, "inputs state weights"),
    ],
    ids=[
        "full",
        "tied-lora",
        "frozen",
        "fp8",
        "int8",
        "int8-2",
        "int8-lora-3",
        "sharded",
        "replicas",
        "experts",
        "experts-lora",
    ],
)
def test_offloading_keeps_the_bits(cpu_bf16, tiny_model, spec, flags, ranks, kinds):
    inputs = {"model": tiny_model(spec), "ranks": ranks}
    plain, forced = (train(cpu_bf16, *flags, *more, **inputs) for more in ((), ALL))
    assert offloaded(plain) == {}
    assert sorted(offloaded(forced)) == kinds.split()
    assert bits(forced) == bits(plain)


@pytest.mark.parametrize("first", [(), ALL], ids=["from-the-device", "from-the-host"])
def test_a_run_resumes_with_or_without_it(cpu_bf16, tiny_model, tmp_path, first):
    model = tiny_model(DEEP)
    whole = train(cpu_bf16, *first, "--save-every", 1, model=model)
    shutil.copytree(checkpoint(whole.out, 1), checkpoint(tmp_path, 1))
    resumed = train(cpu_bf16, "--resume", *(("--offload", "none") if first else ALL), model=model, out=tmp_path)
    assert resumed.series("resumed_from") == [1]
    assert bool(offloaded(resumed)) != bool(first)
    assert bits(resumed) == bits(whole)


def test_preferences_can_load_a_reference_into_the_host(cpu_bf16, tiny_model):
    pairs = random_pairs([(5, 9, 3), (12, 4, 20), (7, 7, 8)], SMALL.vocabulary)
    flags = (*LORA, "--steps", 2, "--save-every", 2, "--reference", tiny_model(DEEP, seed=1))
    inputs = {"model": tiny_model(DEEP), "rows": pairs, "val": pairs}
    assert bits(cpu_bf16.train(*flags, *ALL, **inputs)) == bits(cpu_bf16.train(*flags, **inputs))


def needed_bytes(trainer, *flags, **inputs):
    sizes = re.findall(r"GiB +([\d,]+) bytes", trainer.train("--plan", *flags, **inputs).stdout)
    return sum(int(size.replace(",", "")) for size in sizes)


def gpu_of(budget):
    return ("--gpu-gib", RESERVED_GIB + budget / 2**30)


@pytest.mark.parametrize(("flags", "kind"), [((), "state"), (LORA, "weights")], ids=["full", "lora"])
def test_a_run_that_is_a_little_too_large_offloads_a_part(cpu_bf16, tiny_model, flags, kind):
    inputs = {"model": tiny_model(DEEP)}
    full = (*flags, "--recompute", "full")
    least, most = (needed_bytes(cpu_bf16, *full, *more, **inputs) for more in (ALL, ()))
    run = train(cpu_bf16, *flags, *gpu_of((least + most) // 2), **inputs)
    taken, offered = offloaded(run)[kind]
    assert 0 < taken < offered
    assert re.search(r"the bus carries [\d.]+ GB/s", run.stdout)
    assert bits(run) == bits(train(cpu_bf16, *full, **inputs))


def test_the_memory_that_it_frees_does_not_change_which_layers_round(cpu_bf16, tiny_model):
    inputs = {"model": tiny_model(DEEP)}
    gpu = gpu_of(needed_bytes(cpu_bf16, "--recompute", "light8", **inputs))
    plain, forced = (train(cpu_bf16, *gpu, *more, **inputs) for more in ((), ALL))
    assert "keep gate and up in 8 bits" in plain.stdout
    assert bits(forced) == bits(plain)


def test_an_evaluation_alone_offloads_its_weights(cpu, tiny_model):
    inputs = {"model": tiny_model(DEEP), "val": ROWS}
    plain, forced = (cpu.train("--eval-only", *more, **inputs) for more in ((), ("--offload", " Weights, inputs")))
    assert offloaded(forced) == {"weights": (8, 8)}
    assert "no saved inputs that would free" in forced.stdout
    assert forced.series("val_loss") == plain.series("val_loss")


@pytest.mark.parametrize("value", [",", "weight", "auto,inputs", "inputs,none"])
def test_another_word_is_refused(cpu, value):
    cpu.refuses(["--offload: expected auto, none, or a list"], "--offload", value)


def test_a_small_host_is_refused_before_anything_is_loaded(cpu):
    cpu.refuses(
        [r"needs 1\.0\d GiB of the host's memory", "has 0.50", "fits with --offload auto"], *ALL, "--host-gib", 0.5
    )
    assert cpu.train("--steps", 1, "--host-gib", 0.5).series("loss")


def test_a_containers_limit_counts_for_all_its_ranks_whatever_is_claimed(cpu, disk, tmp_path):
    files = {
        "proc/meminfo": f"MemAvailable: {2**30} kB\n",
        "proc/self/cgroup": "0::/job\n",
        "sys/fs/cgroup/job/memory.max": f"{3 * 2**29}\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    flags, env = ("--steps", 1, *ALL, "--host-gib", 100), disk(SYSTEM_ROOT=tmp_path)
    assert offloaded(cpu.train(*flags, env=env))
    cpu.refuses([r"needs 2\.0\d GiB of the host's memory", "has 1.50"], *flags, env=env, ranks=2)


def test_one_step_is_both_timed_and_profiled(cpu, tiny_model):
    bench = [cpu.program, "--bench", "--bench-once", "--model", tiny_model(DEEP), "--tokens", 128, *ALL]
    finished = execute(bench).succeeded()
    assert "mean of 1 steps" in finished.stdout
    copies = re.search(r"on the inputs' stream:\n +pinned_copy +\S+ +\S+ +(\d+)", finished.stdout)
    assert int(copies[1]) == 2 * (DEEP.layers - 2)
    assert f"step's {finished.summary['launches_per_step']:,} launches" in finished.stdout
    assert_one_message(execute([*bench, "--steps", 2]), 2, "takes no --steps")


class TestThe27B:
    LONG = ("--world", 8, "--tokens", 131072, "--bench-length", 131072)
    ADAPTERS = ("--lora-rank", 16, "--tokens", 16384)

    @pytest.fixture
    def plan(self, cpu, tmp_path):
        large = replace(PRESETS["wide"], layers=64, vocabulary=248320)
        (tmp_path / "config.json").write_text(json.dumps(model_config(large)))

        def run(*flags, gib, host=2048):
            command = [cpu.program, "--plan", "--model", tmp_path, "--gpu-gib", gib, "--host-gib", host, *flags]
            return execute(command, cwd=tmp_path).succeeded()

        return run

    def test_a_run_that_fits_is_left_alone(self, plan):
        assert plan("--world", 8, gib=79).stdout == plan("--world", 8, "--offload", "none", gib=79).stdout

    @pytest.mark.parametrize("precision", [(), ("--int8",)], ids=["bf16", "int8"])
    def test_adapters_fit_24_gb_and_little_goes_that_need_not(self, plan, precision):
        whole = plan(*self.ADAPTERS, *precision, "--recompute", "full", gib=79).summary["peak_gib"]
        summary = plan(*self.ADAPTERS, *precision, gib=23).summary
        assert summary["fits"]
        assert 19.8 < summary["peak_gib"] <= 20
        two_slots = 1.5
        assert whole - 20 <= summary["host_gib"] < whole - 20 + two_slots + 0.2

    def test_an_example_of_131072_tokens_fits_eight_gpus_and_their_host_is_shared(self, plan):
        finished = plan(*self.LONG, gib=79)
        assert finished.summary["fits"]
        assert list(offloaded(finished)) == ["inputs"]
        assert finished.summary["node_host_gib"] == pytest.approx(8 * (finished.summary["host_gib"] + 1), abs=1e-2)
        assert re.search(r"a step moves up to [\d.]+ GB", finished.stdout)

    def test_a_small_host_is_told_the_largest_pack_that_fits(self, plan):
        refused = plan(*self.LONG, gib=79, host=256)
        assert not refused.summary["fits"]
        tokens = int(re.search(r"of the host's memory.* fits with --tokens (\d+)", refused.stdout)[1])
        fits = [
            plan("--world", 8, "--tokens", n, "--bench-length", n, gib=79, host=256).summary["fits"]
            for n in (tokens, tokens + 256)
        ]
        assert fits == [True, False]

    def test_without_it_the_refusal_names_it(self, plan):
        refused = plan(*self.ADAPTERS, "--offload", "none", gib=23)
        assert not refused.summary["fits"]
        assert "fits with --offload auto" in refused.stdout
