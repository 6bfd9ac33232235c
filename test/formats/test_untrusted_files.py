"""Files that are well formed and lie: one message and status 2, under ASan and UBSan. test_bad_input.py has damage."""

import json
import shutil
import struct

import pytest
from checkpoint_files import checkpoint, edit_header, seal
from helpers import ROWS, assert_one_message, edit_json

EMBEDDING = "model.language_model.embed_tokens.weight"
PIECE = "embed_tokens.weight/weight/0"


@pytest.fixture(scope="module")
def checked(cpu_build):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ASAN_OPTIONS", "detect_leaks=0")  # a failure frees nothing
        yield cpu_build("bf16-sanitize")


@pytest.fixture(scope="module")
def saved(cpu_bf16):
    return cpu_bf16.train("--time-limit", 1e-9).out


@pytest.fixture
def out(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "out")


ENTRIES = {
    "past the end": {"data_offsets": [1 << 40, (1 << 40) + 520 * 32 * 2]},
    "backwards": {"data_offsets": [520 * 32 * 2, 0]},
    "negative": {"data_offsets": [-1, 520 * 32 * 2 - 1]},
    "overlap": {"data_offsets": [0, 520 * 32 * 2]},
    "overflowing shape": {"shape": [1 << 40, 1 << 40]},
    "larger shape": {"shape": [521, 32]},
    "nine dimensions": {"shape": [520, 32, *[1] * 7]},
}


@pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)
def test_sizes_and_offsets_in_a_safetensors_header(checked, model_copy, entry):
    model = model_copy()
    edit_header(model / "model.safetensors", lambda header: header[EMBEDDING].update(entry))
    checked.refuses(["model.safetensors"], model=model)


def test_the_limits_on_a_header_and_on_nesting_are_named(checked, model_copy):
    model = model_copy()
    with (model / "model.safetensors").open("r+b") as file:
        file.write(struct.pack("<Q", (100 << 20) + 1))
        file.truncate(101 << 20)
    checked.refuses(["model.safetensors", "at most 104,857,600 bytes"], model=model)
    (model / "config.json").write_text("[" * 100000)
    checked.refuses(["config.json", "more than 64 deep"], model=model)


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_cannot_point_outside_its_folder(checked, model_copy, tmp_path, absolute):
    model = model_copy(files=2)
    inside = next(model.glob("*.safetensors"))
    outside = inside.rename(tmp_path / inside.name)
    index = model / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(inside.name, str(outside) if absolute else f"../{inside.name}"))
    checked.refuses([index.name, "a file in this folder"], model=model)


def test_a_token_beyond_the_vocabulary_is_named_with_its_place(checked):
    rows = [*ROWS[:3], {"input_ids": [1, 2, 2**31 - 1], "labels": [1, 2, 2**31 - 1]}]
    checked.refuses(["train_0000.bin, example 3, position 2", "520", "2,147,483,647"], rows=rows)


def test_what_cannot_be_trained_is_called_by_its_name(checked, model_copy):
    model = model_copy()
    as_fp8 = {"dtype": "F8_E4M3", "shape": [520, 64]}
    edit_header(model / "model.safetensors", lambda header: header[EMBEDDING].update(as_fp8))
    checked.refuses(["F8_E4M3", "quantised"], model=model)
    (model / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    checked.refuses(["Git LFS pointer", "git lfs pull"], model=model)
    edit_json(model / "config.json", lambda config: config.update(model_type="mixtral"))
    checked.refuses(["mixtral"], model=model)


MANIFESTS = {
    "a later version": (lambda m: m.update(version=2), "version 2.*newer train_qwen"),
    "another step than its name": (lambda m: m.update(step=3), "holds step 3"),
    "a negative step": (lambda m: m.update(step=-1), '"step"'),
    "more updates than steps": (lambda m: m.update(updates=2), '"updates"'),
    "no files": (lambda m: m.update(files=[]), '"files"'),
    "more files than there are": (lambda m: m.update(files=m["files"] * 2), "rank_0001"),
    "a wrong size": (lambda m: m["files"][0].update(bytes=1 << 62), "rank_0000"),
    "no run": (lambda m: m.update(run=[]), '"run"'),
    "no options": (lambda m: m["run"].update(options=7), "options"),
    "no batch": (lambda m: m["run"]["options"].update(batch=0), '"batch"'),
    "a rate that is no number": (lambda m: m["run"]["options"].update(lr="fast"), "lr"),
}


@pytest.mark.parametrize(("change", "pattern"), MANIFESTS.values(), ids=MANIFESTS)
def test_a_manifest_with_a_right_checksum_and_wrong_contents(checked, out, change, pattern):
    seal(checkpoint(out, 1), change)
    assert_one_message(checked.run("--resume", out=out), 2, pattern)
    assert checkpoint(out, 1).is_dir()


@pytest.mark.parametrize(
    "name",
    [
        "embed_tokens.weight/weight/1",
        "embed_tokens.weight/weight/-1",
        "embed_tokens.weight/weight/99999999999999999999999",
        "embed_tokens.weight/weight/",
        "embed_tokens.weight/weight/0x",
        "another",
    ],
)
def test_a_piece_that_is_not_where_it_belongs(checked, out, name):
    edit_header(checkpoint(out, 1) / "rank_0000.safetensors", lambda header: header.update({name: header.pop(PIECE)}))
    seal(checkpoint(out, 1))
    assert_one_message(checked.run("--resume", out=out), 2, "lacks element 0", "embed_tokens.weight")
    checked.refuses(["lacks element 0"], "--export-from", checkpoint(out, 1))


def test_a_checkpoint_of_a_later_release_is_not_taken_for_damage(checked, out):
    later = shutil.copytree(checkpoint(out, 1), checkpoint(out, 2))
    seal(later, lambda manifest: manifest.update(version=2, step=2))
    assert_one_message(checked.run("--resume", out=out), 2, "newer train_qwen")
    assert json.loads((later / "checkpoint.json").read_text())["version"] == 2
