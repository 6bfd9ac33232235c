#!/usr/bin/env bash
# Teaches a small model to answer like a sailor, from the model-written chats in scripts/demo_chats/.
# MODEL is a name on the Hugging Face hub, or a folder (default: HuggingFaceTB/SmolLM2-135M-Instruct)
# The shards and the run go to out/demo, in place of those of an earlier demo.
set -euo pipefail
[ $# = 0 ] || { sed -n '2,4s/^# //p' "${BASH_SOURCE[0]}" >&2 && exit 2; }
model=${MODEL:-}
[ ! -d "$model" ] || model=$(readlink -f "$model")
cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."
work=out/demo
learning=(--lr 1e-4 --epochs 1)

heading() { printf '\n== %s\n' "$*"; }

# Sets `model` to a folder. The download script's status is 1 when the hub cannot be reached.
fetch_model() {
    local name=${model:-HuggingFaceTB/SmolLM2-135M-Instruct} status=0 revision=()
    [ -n "$model" ] || revision=(--revision 12fd25f77366fa6b3b4b768ec3050bf629380bac)
    model=models/${name##*/}
    scripts/download.sh "$name" "$model" "${revision[@]}" || status=$?
    [ "$status" = 1 ] || return "$status"
    echo "$name could not be downloaded. Training a tiny Qwen3.5 with random weights instead."
    model=$work/tiny-qwen3.5
    learning=(--lr 2e-3 --epochs 2)
    rm -rf "$model"
    scripts/python.sh scripts/make_tiny_model.py "$model"
}

heading "Setting up and building"
scripts/setup.sh
make

heading "The model"
if [ -d "$model" ]; then
    echo "$model"
else
    fetch_model
fi

heading "Tokenizing"
scripts/tokenize.sh --model "$model" --out "$work/data" --max-tokens 256 --show 1 \
    --val scripts/demo_chats/val.jsonl scripts/demo_chats/train.jsonl

# Two ranks, or one where there is a single GPU.
ranks=2
if [[ $(./train_qwen --version) == *cuBLAS* && $(nvidia-smi --list-gpus | wc -l) = 1 ]]; then
    ranks=1
fi
heading "Training under mpirun -np $ranks"
# Open MPI 4 and 5 need these to run as root, as in a container, and on fewer cores than ranks.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
export OMPI_MCA_hwloc_base_binding_policy=none
export PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe PRTE_MCA_hwloc_default_binding_policy=none
mpirun -np "$ranks" ./train_qwen --model "$model" --data "$work/data" --out "$work/run" --overwrite \
    --tokens 256 --batch 2 --eval-every 2 --sample-every 1000 --sample-prompts 1 --sample-tokens 24 "${learning[@]}"

heading "Done: transformers loads the fine-tuned model from $work/run/model"
scripts/python.sh - "$work/run/samples.jsonl" <<'PYTHON'
import json, sys
before, after = map(json.loads, open(sys.argv[1], encoding="utf-8"))
print("Its answers to a question that it was not trained on:", before["prompt"].rstrip(), sep="\n")
for when, sample in ("before", before), ("after", after):
    print(f"{when + ':':8}{' '.join(sample['answer'].split())}{'' if sample['finished'] else ' [...]'}")
PYTHON
