#!/usr/bin/env bash
# Fills the folders that a bare ./train_qwen reads.
set -euo pipefail
scripts=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
root=$(dirname "$scripts")
model=$root/models/Qwen3.8-27B

for argument in "$@"; do
    if [ "$argument" = --help ] || [ "$argument" = -h ]; then
        echo "usage: scripts/prepare_ultrachat.sh [FLAG of scripts/tokenize.sh]..."
        echo "Downloads Qwen3.8-27B into models/Qwen3.8-27B, and tokenizes ultrachat_200k into data/ultrachat."
        exit 0
    fi
done

download=("$scripts/download.sh" Qwen/Qwen3.8-27B "$model" --revision 1d4bf0f2ff6012fd82039f2fa52739d0dd7c60c0)

# The weights come last, so that a wrong flag shows before 50 GB have been fetched.
"${download[@]}" --no-weights
"$scripts/tokenize.sh" --model "$model" --out "$root/data/ultrachat" \
    --dataset HuggingFaceH4/ultrachat_200k --revision 8049631c405ae6576f93f445c6b8166f76f5505a \
    --split train_sft --val-split test_sft "$@"
"${download[@]}"
