#!/usr/bin/env bash
# Builds the trainer for what no test runs on. It needs no GPU.
#
#     dev/cuda_targets.sh oldest    with conda-forge's CUDA 12.4 and a NCCL without the copy engines
#     dev/cuda_targets.sh 89 120    for those GPUs
set -euo pipefail
cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."

with_oldest_cuda() {
    local toolkit=$PWD/build/cuda-12.4-toolkit
    if ! command -v micromamba >/dev/null; then
        echo "skipped CUDA 12.4: there is no micromamba to install it"
        echo "0 passed, 0 failed, 1 skipped"
        return
    fi
    [ -x "$toolkit/bin/nvcc" ] || micromamba create --yes --prefix "$toolkit" --channel conda-forge \
        cuda-version=12.4 cuda-nvcc-impl cuda-cudart-static cuda-nvtx-dev libcublas-dev 'nccl<2.28' >/dev/null
    make BACKEND=cuda GPU_ARCH=90a CUDA_HOME="$toolkit" BUILD=build/cuda-12.4 program
    build/cuda-12.4/train_qwen --version | grep 'CUDA 12.4'
}

for_target() {
    make BACKEND=cuda GPU_ARCH="$1" BUILD="build/cuda-bf16-sm$1" program
}

[ $# != 0 ] || { echo "usage: dev/cuda_targets.sh oldest | GPU_ARCH..." >&2 && exit 2; }
for what in "$@"; do
    if [ "$what" = oldest ]; then with_oldest_cuda; else for_target "$what"; fi
done
