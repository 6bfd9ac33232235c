"""dev/check_includes.py, on a small tree."""

import pytest
from check_includes import faults

SOUND = {
    "train_qwen.cu": ["lib/run/run.h", "kernels/kernels.h"],
    "dataloader.h": ["lib/base/error.h"],
    "lib/base/error.h": ["kernels/kernels.h"],
    "lib/base/files.h": ["lib/base/error.h"],
    "lib/run/run.h": ["dataloader.h"],
    "lib/run/run.c": ["lib/run/run.h"],
    "kernels/kernels.h": [],
    "kernels/cuda/common/tiles.cuh": ["kernels/kernels.h"],
    "kernels/cuda/matmul/matmul.cuh": ["kernels/cuda/common/tiles.cuh"],
}


@pytest.mark.parametrize(
    ("file", "included", "fault"),
    [
        ("lib/state/state.c", "dataloader.h", None),
        ("lib/state/state.c", "lib/run/run.h", "must not include lib/run/run.h"),
        ("lib/state/state.c", "../run/run.h", "must not include lib/run/run.h"),
        ("lib/formats/dataset.c", "dataloader.h", "must not include"),
        ("lib/run/plan.c", "kernels/cuda/common/tiles.cuh", "must not include"),
        ("kernels/linear.c", "lib/base/error.h", "must not include"),
        ("kernels/cuda/attention/forward.cu", "kernels/cuda/matmul/matmul.cuh", "must not include"),
        ("kernels/cuda/adamw.cu", "kernels/cuda/matmul/matmul.cuh", "must not include"),
        ("lib/base/error.c", "lib/base/files.h", "include one another"),
        ("sampler.h", "dataloader.h", "no source file belongs there"),
        ("lib/misc/things.c", "dataloader.h", "no source file belongs there"),
    ],
)
def test_one_more_file(tmp_path, file, included, fault):
    for name, includes in {**SOUND, file: [included]}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("#include <stdio.h>\n" + "".join(f'#include "{one}"\n' for one in includes))
    assert [fault in line for line in faults(tmp_path)] == ([True] if fault else [])
