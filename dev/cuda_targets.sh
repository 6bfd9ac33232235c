#!/usr/bin/env bash
# Compiles for what no test runs on. It needs no GPU.
#
#     dev/cuda_targets.sh oldest    the whole trainer, with conda-forge's CUDA 12.4 and NCCL 2.22
#     dev/cuda_targets.sh 89 120    for those GPUs, the files whose code depends on the target
set -euo pipefail
cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."

with_oldest_cuda() {
    local toolkit=$PWD/build/cuda-12.4-toolkit
    if ! command -v micromamba >/dev/null; then
        echo "skipped CUDA 12.4: there is no micromamba to install it"
        echo "0 passed, 0 failed, 1 skipped"
        return
    fi
    [ -x "$toolkit/bin/nvcc" ] || micromamba create --yes --quiet --prefix "$toolkit" --channel conda-forge \
        cuda-version=12.4 cuda-nvcc-impl cuda-cudart-static cuda-nvtx-dev libcublas-dev nccl=2.22
    make BACKEND=cuda GPU_ARCH=90a CUDA_HOME="$toolkit" BUILD=build/cuda-12.4 program
    build/cuda-12.4/train_qwen --version | grep 'CUDA 12.4'
}

for_target() {
    local build=build/cuda-bf16-sm$1 dependent headers source
    local objects=("$build/kernels/cuda/matmul/cast.o") # it stands for all that include e4m3.cuh, which is nearly all
    dependent=$(grep -rl --exclude=e4m3.cuh __CUDA_ARCH kernels/cuda)
    for source in kernels/cuda/*.cu kernels/cuda/*/*.cu; do
        headers=$(c++ -MM -MG -nostdinc -I. '-DNCCL_VERSION(...)=0' -x c++ "$source")
        if grep -qF "$dependent" <<<"$headers"; then objects+=("$build/${source%.cu}.o"); fi
    done
    make BACKEND=cuda GPU_ARCH="$1" BUILD="$build" "${objects[@]}"
}

[ $# != 0 ] || { echo "usage: dev/cuda_targets.sh oldest | GPU_ARCH..." >&2 && exit 2; }
for what in "$@"; do
    if [ "$what" = oldest ]; then with_oldest_cuda; else for_target "$what"; fi
done
