#!/usr/bin/env bash
# Fine-tunes on several nodes under Slurm. From the checkout, on a file system that all nodes share:
#
#     sbatch scripts/finetune.sbatch Qwen/Qwen3.8-27B chats.jsonl --out runs/first
#
# The arguments are those of finetune.sh. With an installed copy, set FINETUNE=train_qwen-finetune.
# Where a site demands it, sbatch --gpus-per-task=1 works too, but NCCL may then miss the direct links.
#SBATCH --job-name=train_qwen
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --open-mode=append
#SBATCH --requeue
# Ten minutes before the end, the ranks are told to save and stop. The same command then goes on from there.
#SBATCH --signal=USR1@600
set -euo pipefail

# Load your site's CUDA, NCCL and MPI modules here.

# This node builds, fetches and tokenizes, and srun starts the ranks. Each picks its own among the GPUs that it sees.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1} # some releases of srun do not inherit it
exec "${FINETUNE:-scripts/finetune.sh}" --launcher "srun --mpi=pmix --kill-on-bad-exit" "$@" --resume
