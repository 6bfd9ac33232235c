"""--config, fractions of epochs, warm-up in percent, and the warning of few steps."""

import json

import pytest
from helpers import assert_one_message
from trainer import execute


@pytest.fixture
def flags_from(cpu, tmp_path):
    def run(text, *flags):
        (tmp_path / "flags.json").write_bytes(text if isinstance(text, bytes) else text.encode())
        return execute([cpu.program, *flags, "--config", tmp_path / "flags.json", "--print-config"])

    return run


def test_the_command_line_wins(flags_from):
    text = '{"lr": 1e-4, "fp8": true, "seed": 7, "steps": 9, "freeze": ["a", "b"], "warmup": "5%", "clip": null}'
    of_file = {"lr": 1e-4, "fp8": True, "seed": 7, "steps": 9, "freeze": "a,b", "warmup": "5%"}
    assert flags_from(text).succeeded().summary == of_file
    changed = flags_from(text, "--lr", 3, "--fp8=false", "--freeze", "c", "--epochs", 2).succeeded().summary
    assert changed == {"lr": 3, "fp8": False, "seed": 7, "freeze": "c", "warmup": "5%", "epochs": 2}
    assert flags_from('{"fp8": true}', "--int8").succeeded().summary == {"int8": True}


def test_a_file_may_be_as_people_type_and_save_it(flags_from):
    text = '\ufeff\r\n{\r\n\t"LORA_RANK": "16",\r\n\t"--Keep-Best": "true",\r\n\t"lr": "1e-4"\r\n}\r\n'
    assert flags_from(text).succeeded().summary == {"lora-rank": 16, "keep-best": True, "lr": 1e-4}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"lr": -1}', "flags.json, line 2: --lr: expected a number"),
        ('{"epoch": 1}', 'Did you mean "epochs"'),
        ('{"lora_rank": 1, "lora-rank": 2}', "twice"),
        ('{"lr": true}', "--lr: expected a number"),
        ('{"fp8": 1}', "true or false"),
        ('{"out": false}', "expected a string"),
        ('{"steps": -1}', "--steps: expected"),
        ('{"lr": {"peak": 1}}', "do not nest"),
        ('{"lr": [1, 2]}', "expected a string"),
        ('{"config": "other.json"}', "cannot name another"),
        ('{"options": {}, "lr": 1}', "no such flag"),
        ("[]", "JSON in UTF-8"),
        ("", "JSON in UTF-8"),
        ("lr: 1e-4", "JSON in UTF-8"),
        ('{"lr": 1}'.encode("utf-16"), "JSON in UTF-8"),
    ],
)
def test_a_bad_file_is_refused(flags_from, text, message):
    assert_one_message(flags_from(text), 2, message)


@pytest.mark.parametrize(
    "flags",
    [["--steps", 3], ["--lora-rank", 2, "--lr", 1e-5, "--epochs", 0.4, "--warmup", "50%", "--freeze", "*.mlp.*"]],
    ids=["defaults", "lora"],
)
def test_a_runs_own_description_repeats_it(cpu, tmp_path, flags):
    first = cpu.train(*flags, "--overwrite")
    config = ["--config", first.out / "run.json"]
    assert_one_message(execute([cpu.program, *config]), 2, "holds a run already")
    execute([cpu.program, *config, "--out", tmp_path]).succeeded()
    before, after = (json.loads((out / "run.json").read_text())["options"] for out in (first.out, tmp_path))
    assert {name for name in before if before[name] != after[name]} == {"config", "out", "overwrite"}
    assert (tmp_path / "model/model.safetensors").read_bytes() == (first.out / "model/model.safetensors").read_bytes()


def test_a_run_does_not_delete_its_own_file(cpu, tmp_path):
    (tmp_path / "model").mkdir()
    (config := tmp_path / "model/flags.json").write_text("{}")
    assert_one_message(cpu.run("--config", config, "--overwrite", out=tmp_path), 2, "would write over")
    assert cpu.run("--config", config, "--overwrite", "--dump-grads", config).status == 2
    assert config.read_text() == "{}"


def test_a_fraction_of_an_epoch_is_that_share_of_its_steps(cpu):
    flags = ("--schedule", "constant", "--warmup", 0)
    two = cpu.train(*flags, "--epochs", 2)
    assert two.series("epoch") == [1] * 7 + [2] * 7
    assert cpu.train(*flags, "--epochs", 1.5).series("loss") == two.series("loss")[:11]
    assert cpu.train(*flags, "--epochs", 0.01).series("loss") == two.series("loss")[:1]


def test_a_warm_up_in_percent_follows_the_runs_length_and_survives_a_resume(cpu):
    out = cpu.train("--steps", 25, "--warmup", "28%", "--lr", 7, "--schedule", "constant", "--time-limit", 1e-9).out
    assert cpu.train("--resume", out=out).series("lr") == [1, 2, 3, 4, 5, 6] + [7] * 19  # 0.28 * 25 > 7 in binary


@pytest.mark.parametrize(
    "flag",
    ["--epochs=0", "--epochs=half", "--warmup=101%", "--warmup=-1%", "--warmup=%", "--warmup=0.05", "--config=."],
)
def test_bad_values_are_refused(cpu, flag):
    cpu.refuses([flag.partition("=")[0] + ":"], flag)


def test_very_few_steps_get_a_warning(cpu):
    assert "warning: this run has only 1 step," in cpu.train("--batch", 8).stderr
    assert cpu.train("--epochs", 2).stderr == cpu.train("--steps", 1).stderr == ""


def test_a_runs_description_leaves_a_benchmark_the_sms_of_a_real_run(cpu):
    description = cpu.train("--steps", 1).out / "run.json"
    bench = execute([cpu.program, "--config", description, "--bench", "--world", 16]).succeeded()
    assert "SMs set aside" in bench.stdout and "| 0 SMs" not in bench.stdout
    assert "no use for" not in bench.stderr  # none was typed
