"""The CUDA build on a GPU. dev/gpu_check.py does the work, and each of its parts is reported here."""

import re
import shutil

import pytest
from gpu_check import PARTS
from helpers import make
from trainer import ROOT, execute

HAS_GPU = shutil.which("nvidia-smi") and "GPU 0" in execute(["nvidia-smi", "--list-gpus"]).stdout
pytestmark = pytest.mark.skipif(not HAS_GPU, reason="no NVIDIA GPU")


@pytest.fixture(scope="module")
def gpu_check(build_folder, cpu):
    make("BACKEND=cuda", f"BUILD={build_folder}/cuda-bf16", "program", "kernel-check").succeeded()
    make("BACKEND=cuda", f"BUILD={build_folder}/cuda-bf16-portable", "PORTABLE=1", "kernel-check").succeeded()
    return execute([ROOT / "dev/gpu_check.sh", "--build", build_folder])


@pytest.mark.parametrize("part", PARTS)
def test_part(gpu_check, part):
    assert re.search(rf"(?m)^ok +{part} ", gpu_check.stdout), str(gpu_check)


@pytest.mark.parametrize("build", ["cuda-bf16", "cuda-bf16-portable"])
@pytest.mark.parametrize("case", ["delta_rule 16/48 typical", "cross_entropy 9000 x 248320"])
def test_kernel_case(gpu_check, build_folder, build, case):
    """The delta rule's five gradients at 16 key and 48 value heads, and the loss on more than 2^31 logits."""
    log = build_folder / "gpu-check" / ("kernels-portable.log" if "portable" in build else "kernels-native.log")
    assert re.search(rf"(?m)^{case}.* ok ", log.read_text())
