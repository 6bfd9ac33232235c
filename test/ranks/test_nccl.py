"""NCCL's start-up, on the CPU against mock/gpu.cc. dev/gpu_parts/ranks.py needs the real library."""

import functools
import os
import re

import pytest
from helpers import FOR_INT8, assert_one_message
from trainer import execute, under_mpirun

TRAINING = ("--steps", 2, "--lr", 1e-3)
ON_COPY_ENGINES = "in a shard group: the copy engines"


@pytest.fixture(scope="module")
def losses_under_mpi(cpu_bf16):
    return functools.cache(lambda *flags, ranks=2: cpu_bf16.train(*TRAINING, *flags, ranks=ranks).series("loss"))


def path_of(run):
    return re.search(r"(?m)^collectives: (.*)", run.stdout)[1]


def calls_of(run):
    return re.findall(r"(?m)^nccl: (.*)", run.stdout)


def test_a_sound_node_takes_the_copy_engines_and_a_broken_multicast_does_not_matter(gpus, losses_under_mpi):
    run = gpus.train(*TRAINING, ranks=2, env={"MOCK": "broken_multicast", "MOCK_VERSION": "22803"})
    assert re.fullmatch(rf"NCCL 2.28.3 \| {ON_COPY_ENGINES}.* \| 0 SMs set aside", path_of(run))
    assert calls_of(run) == ["connect for the copy engines", "register", "deregister", "destroy"]
    assert run.series("loss") == losses_under_mpi()


@pytest.mark.parametrize(
    "flags", [["--int8"], ["--lora-rank", 16, "--shard-ranks", 2], ["--offload", "weights,optimizer,inputs"]]
)
def test_all_that_travels_lies_in_the_window(gpus, tiny_model, flags):
    """The mock ends the run at a buffer that does not."""
    assert ON_COPY_ENGINES in path_of(gpus.train("--steps", 1, *flags, model=tiny_model(FOR_INT8), ranks=2))


REGISTERED = ["connect for the copy engines", "register", "deregister", "abort", "free"]
# The environment, the reason that the run gives, and what it must have undone before it connects again.
FALLBACKS = [
    ({"TRAIN_QWEN_COPY_ENGINES": "0"}, "TRAIN_QWEN_COPY_ENGINES is 0", []),
    ({"MOCK_NODE_RANKS": "1"}, "on several nodes", []),
    ({"MOCK": "old_driver", "MOCK_RANK": "1"}, "a driver for CUDA 12.5", []),
    ({"NCCL_CTA_POLICY": "1"}, "NCCL_CTA_POLICY", []),
    ({"NCCL_P2P_DISABLE": "1"}, "NCCL_P2P_DISABLE", []),
    ({"NCCL_P2P_LEVEL": "LOC"}, "NCCL_P2P_LEVEL", []),
    ({"MOCK": "conf_turns_p2p_off"}, "NCCL_P2P_DISABLE", ["connect for the copy engines", "abort"]),
    ({"MOCK": "refuses_policy"}, "connecting for the copy engines failed", ["connect for the copy engines"]),
    ({"MOCK": "cannot_allocate", "MOCK_RANK": "1"}, "ncclMemAlloc", ["connect for the copy engines", "abort", "free"]),
    ({"MOCK": "cannot_register"}, "ncclCommWindowRegister", ["connect for the copy engines", "abort", "free"]),
    ({"MOCK": "null_window", "MOCK_RANK": "1"}, "no symmetric memory", REGISTERED),
    ({"MOCK": "host_window"}, "no symmetric memory", REGISTERED),
    ({"MOCK": "window_spoils", "MOCK_RANK": "1"}, "the all-gather delivered wrong bytes", REGISTERED),
    ({"MOCK": "window_fails"}, "the all-gather failed", REGISTERED),
    ({"MOCK": "runs_kernels", "MOCK_RANK": "1"}, "waited for a free SM", REGISTERED),
]


@pytest.mark.parametrize(("env", "reason", "undone"), FALLBACKS, ids=[" ".join(env.values()) for env, *_ in FALLBACKS])
def test_each_fallback_gives_its_reason_and_the_same_bits(gpus, losses_under_mpi, env, reason, undone):
    run = gpus.train(*TRAINING, ranks=2, env=env)
    assert re.search(rf"up to 16 SMs, not the copy engines, since .*{reason}.* \| 16 SMs set aside", path_of(run))
    assert calls_of(run) == [*undone, "connect on 16", "destroy"]
    assert run.series("loss") == losses_under_mpi()


def test_a_build_for_an_old_nccl_sends_and_receives(built_for, losses_under_mpi):
    run = built_for(21701).train(*TRAINING, ranks=2)
    assert "need a build with NCCL 2.28" in path_of(run)
    assert run.series("loss") == losses_under_mpi()


def test_a_library_older_than_the_header_is_refused(gpus):
    gpus.refuses([r"2\.28\.9.*2\.27\.7.*LD_LIBRARY_PATH"], ranks=2, env={"MOCK_VERSION": "22707"})


def test_between_nodes_nccl_takes_the_sms_that_a_benchmark_assumes(gpus, losses_under_mpi):
    run = gpus.train(*TRAINING, "--shard-ranks", 2, ranks=4, env={"MOCK_NODE_RANKS": "2"})
    assert re.search(rf"{ON_COPY_ENGINES}.* between groups: kernels on up to 4 SMs \| 4 SMs set aside", path_of(run))
    assert run.series("loss") == losses_under_mpi("--shard-ranks", 2, ranks=4)
    assert "4 SMs set aside" in path_of(gpus.train("--bench", "--steps", 1, "--world", 4, "--node-ranks", 2))


@pytest.mark.parametrize(
    ("setting", "sms"),
    [({"NCCL_MAX_CTAS": "6"}, 8), ({"NCCL_MIN_NCHANNELS": "24"}, 32), ({"MOCK": "conf_wants_32_blocks"}, 32)],
)
def test_the_products_make_room_for_what_the_user_gives_nccl(gpus, setting, sms):
    run = gpus.train("--steps", 0, ranks=2, env={"TRAIN_QWEN_COPY_ENGINES": "0", **setting})
    assert path_of(run).endswith(f"| {sms} SMs set aside")


def test_a_limit_on_channels_that_reached_only_some_ranks_is_refused(gpus, tmp_path):
    command = gpus.command(out=tmp_path / "out")
    failed = execute([*under_mpirun(["env", "NCCL_MAX_CTAS=8", *command], 1), ":", "-np", 1, *command])
    assert_one_message(failed, 2, "NCCL_MAX_CTAS is 8 on rank 0, and not set on rank 1.*-x NCCL_MAX_CTAS")


@pytest.mark.parametrize(
    ("env", "flags", "message"),
    [
        ({"MOCK": "window_hangs"}, [], "start-up test has not ended after 3 s.*COPY_ENGINES=0.*NCCL_P2P_DISABLE=1"),
        ({"MOCK": "hangs_connecting", "MOCK_NODE_RANKS": "1"}, [], "start of NCCL has not ended.*NCCL_SOCKET_IFNAME"),
        ({"MOCK": "no_interface"}, [], "cannot open its socket.*NCCL_SOCKET_IFNAME"),
        ({"MOCK": "replica_spoils"}, ["--shard-ranks", 1], "wrong bytes.*NCCL_P2P_DISABLE=1"),
        ({"MOCK": "shard_fails", "NCCL_P2P_DISABLE": "1"}, [], "all-gather failed.*/dev/shm"),
        ({"MOCK": "broken_multicast", "NCCL_NVLS_ENABLE": "1"}, [], "NCCL failed.*NCCL_NVLS_ENABLE"),
    ],
    ids=lambda value: value["MOCK"] if isinstance(value, dict) else "",
)
def test_a_broken_link_ends_the_run_before_loading_and_names_a_variable(gpus, env, flags, message):
    run = gpus.run(*flags, ranks=2, env={"TRAIN_QWEN_LINK_SECONDS": "3" if "hangs" in env["MOCK"] else "60", **env})
    assert run.status == 1 and re.search(message, run.stderr), str(run)
    assert "NCCL 2.28.9" in run.stderr and "loaded" not in run.stdout


@pytest.mark.parametrize(("name", "value"), [("TRAIN_QWEN_LINK_SECONDS", "5m"), ("TRAIN_QWEN_COPY_ENGINES", "off")])
def test_a_setting_that_is_no_number_is_refused(gpus, name, value):
    gpus.refuses([f"{name}: expected.*{value}"], ranks=2, env={name: value})


def test_activations_are_fitted_to_what_nccl_leaves(gpus, tiny_model):
    """The mock GPU has 8 GiB. Nothing is computed, so the pages of the plan are never touched."""
    inputs = {"model": tiny_model(layers=16, attention_interval=1, ffn=4096), "tokens": 16384, "ranks": 2}
    inputs["rows"] = [{"input_ids": [1] * 16384, "labels": [1] * 16384}]

    def planned_gib(run):
        return float(re.search(r"memory: ([\d.]+) of", run.stdout)[1])

    assert planned_gib(gpus.train("--steps", 0, **inputs)) > 4.5
    assert planned_gib(gpus.train("--steps", 0, env={"MOCK_BUFFERS_MIB": "4096"}, **inputs)) <= 3.25
    gpus.refuses(["this run needs .* and has 0.25"], env={"MOCK_BUFFERS_MIB": "7100"}, **inputs)


def test_ranks_on_one_gpu_need_the_flag(gpus):
    gpus.refuses(["2 ranks and 1 GPU.*--share-gpu"], ranks=2, env={"MOCK": "one_gpu"})
    assert "NCCL_HOSTID" in path_of(gpus.train("--steps", 0, "--share-gpu", ranks=2, env={"MOCK": "one_gpu"}))


def test_one_gpu_a_task_trains_with_advice_and_is_no_sharing(gpus, losses_under_mpi):
    run = gpus.train(*TRAINING, ranks=2, env={"MOCK": "gpu_per_task"})
    assert_one_message(run, 0, "warning: .*--gpus-per-node.*--gpu-bind=none")
    assert run.series("loss") == losses_under_mpi()
    gpus.refuses(["--share-gpu.*a GPU of its own"], "--share-gpu", ranks=2, env={"MOCK": "gpu_per_task"})


@pytest.mark.skipif(os.cpu_count() < 2, reason="this machine has one CPU")
def test_a_rank_bound_to_one_core_gets_a_warning(gpus, tmp_path):
    command = ["taskset", "-c", min(os.sched_getaffinity(0)), *gpus.command("--steps", 0, out=tmp_path)]
    assert_one_message(execute(command), 0, "rank 0 is bound to one core.*--bind-to none")


def test_the_self_check_passes_on_small_gpus(gpus):
    passed = execute(under_mpirun([gpus.program, "--self-check"], 2), timeout=60).succeeded()
    assert re.search(rf"(?s)paste from here.*{ON_COPY_ENGINES}.*self-check passed", passed.stdout)


def test_a_self_check_that_fails_still_ends_with_the_block(gpus):
    env = {"MOCK": "one_gpu spoils_late", "NCCL_DEBUG": "WARN"}
    failed = execute(under_mpirun([gpus.program, "--self-check", "--share-gpu"], 2), env=env)
    assert_one_message(failed, 1, "delivered wrong bytes")
    block = failed.stdout.partition("paste from here")[2]
    for fact in ("Open MPI", "rank 1: ", "0000:00:00.0", "set: NCCL_DEBUG=WARN", "collectives: NCCL 2.28.9"):
        assert fact in block
    assert re.match("self-check failed: .*wrong bytes", block.splitlines()[-1])


def test_a_self_check_that_hangs_ends_with_one_block(gpus):
    env = {"MOCK": "window_hangs", "TRAIN_QWEN_LINK_SECONDS": "3"}
    failed = execute(under_mpirun([gpus.program, "--self-check"], 3), env=env)
    assert failed.status == 1 and failed.stdout.count("paste from here") == 1, str(failed)
    assert re.search("self-check failed: .*has not ended.*NCCL 2.28.9", failed.stdout), str(failed)
