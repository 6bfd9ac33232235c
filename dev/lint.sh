#!/usr/bin/env bash
# Runs every linter on all code; warnings are errors. Name some linters to run only those. scripts/setup.sh --dev
# installs them.
set -uo pipefail
cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." || exit
PATH=$PWD/.venv/bin:$PATH

# sources PATTERN...
sources() {
    for pattern in "$@"; do
        find ./*.* .ci dev kernels lib scripts test -type f -name "$pattern"
    done | sort
}

# tidy CHECKS COMPILER_FLAG... lints the files named on its input, in bf16, where floatX is a type of its own.
tidy() {
    xargs -P "$(nproc)" -I FILE clang-tidy --quiet --checks="$1" FILE -- \
        -I. -D_GNU_SOURCE -DPRECISION_BF16 -Wall "${@:2}" 2>&1 | sed -E '/^[0-9]+ warnings? generated/d'
}

# train_qwen.cu is C as well. omp.h comes with the compiler, and clang-tidy has none.
tidy_c() {
    local includes
    read -ra includes <<<"$(pkg-config --cflags-only-I openblas mpi | sed -E 's/(^| )-I/ -isystem /g')"
    { echo train_qwen.cu && sources '*.c'; } |
        tidy '' -x c -std=c11 -Wextra "${includes[@]}" -idirafter "$(cc -print-file-name=include)"
}

tidy_cuda() {
    local cuda=${CUDA_HOME:-$(dirname "$(readlink -f "$(command -v nvcc)")")/..}
    local checks='-clang-analyzer-*'                                   # it knows nothing of threads
    checks+=',-bugprone-implicit-widening-of-multiplication-result'    # offsets within a tile are 32-bit on purpose
    checks+=',-bugprone-macro-parentheses'                             # macros that declare, or name a template
    checks+=',-bugprone-throwing-static-initialization,-cert-err58-cpp' # how kernel_check's cases register
    checks+=',-cert-dcl50-cpp'                                         # functions like printf
    sources '*.cu' | grep -v '^./train_qwen.cu' | tidy "$checks" -x cuda -std=c++17 --cuda-host-only \
        --cuda-path="$cuda" -Wno-unknown-cuda-version -Wno-deprecated-declarations -Wno-unknown-attributes # __maxnreg__
}

lint() {
    case $1 in
    clang-format) sources '*.[ch]' '*.cc' '*.cu' '*.cuh' | xargs clang-format --dry-run --Werror ;;
    clang-tidy) tidy_c ;;
    clang-tidy-cuda) tidy_cuda ;;
    includes) scripts/python.sh dev/check_includes.py ;;
    shellcheck) sources '*.sh' '*.sbatch' run | xargs shellcheck ;;
    hadolint) hadolint scripts/Dockerfile ;;
    ruff-check) sources '*.py' | xargs scripts/python.sh -m ruff check --quiet ;;
    ruff-format) sources '*.py' | xargs scripts/python.sh -m ruff format --quiet --diff ;;
    mypy) scripts/python.sh -m mypy --no-error-summary scripts dev ;;
    *) echo "no linter is called $1; there are: ${all[*]}" >&2 && exit 2 ;;
    esac
}

all=(clang-format clang-tidy includes shellcheck hadolint ruff-check ruff-format mypy)
if [ -n "${CUDA_HOME:-}" ] || command -v nvcc >/dev/null; then
    all+=(clang-tidy-cuda)
else
    echo "skipped clang-tidy-cuda: there is no CUDA toolkit"
fi
[ $# != 0 ] || set -- "${all[@]}"
failed=0
for linter in "$@"; do
    if lint "$linter"; then
        echo "ok $linter"
    else
        echo "FAIL $linter"
        failed=$((failed + 1))
    fi
done
echo "$(($# - failed)) passed, $failed failed"
[ "$failed" = 0 ]
