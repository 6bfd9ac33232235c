#!/usr/bin/env bash
# Fuzzes the readers of untrusted files with libFuzzer, under ASan and UBSan. Needs clang with its runtime libraries.
#
#     dev/fuzz/run.sh [SECONDS] [TARGET...]    SECONDS for each target (600); a TARGET is NAME of fuzz_NAME.c (all)
#     dev/fuzz/run.sh --replay [TARGET...]     only runs the inputs that are in the corpus
#
# Each target keeps its corpus, its log and any input that broke it in $BUILD/fuzz/TARGET/ (BUILD is build/).
set -euo pipefail
cd "$(dirname "$0")/../.."

limit=-max_total_time=600
if [[ ${1:-} =~ ^[0-9]+$ ]]; then
    limit=-max_total_time=$1
    shift
elif [[ ${1:-} == --replay ]]; then
    limit=-runs=0
    shift
fi
targets=("$@")
if ((${#targets[@]} == 0)); then
    targets=(dev/fuzz/fuzz_*.c)
    targets=("${targets[@]#dev/fuzz/fuzz_}")
    targets=("${targets[@]%.c}")
fi

files=$(mktemp -d -p /dev/shm) # each input is written to files, so keep them in memory
trap 'rm -r "$files"' EXIT
status=0
for target in "${targets[@]}"; do
    if [[ ! -f dev/fuzz/fuzz_$target.c ]]; then
        echo "there is no dev/fuzz/fuzz_$target.c. Usage: dev/fuzz/run.sh [SECONDS] [TARGET...]" >&2
        exit 2
    fi
    folder=$(realpath -m "${BUILD:-build}/fuzz/$target")
    mkdir -p "$folder/corpus"
    # These files also hold code that needs ranks and a device. No target calls it, so the linker drops it.
    clang -std=c11 -D_GNU_SOURCE -I. -g -O1 -Wall -Wextra -Werror \
        -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -Dmmap=mmap_to_heap -Dmunmap=munmap_from_heap \
        "dev/fuzz/fuzz_$target.c" lib/{base/{crc32,error,files,json,threads},formats/*,state/checkpoint,hf/{config,rope,serving}}.c \
        -ffunction-sections -Wl,--gc-sections,-z,start-stop-gc -lm -pthread -o "$folder/fuzzer"
    python3 dev/fuzz/seeds.py "$target" "$folder/corpus"
    if (cd "$(mktemp -d -p "$files")" && "$folder/fuzzer" "$folder/corpus" "$limit" \
        -max_len=4096 -timeout=60 -artifact_prefix="$folder/" >"$folder/log" 2>&1); then
        echo "ok $target: $(grep '^Done' "$folder/log")"
    else
        tail -n 40 "$folder/log"
        echo "FAIL $target: the input and the log are in $folder"
        status=1
    fi
done
exit $status
