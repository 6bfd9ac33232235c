#!/usr/bin/env bash
# Sends a run to a tracker: scripts/track.sh mlflow|wandb OUT. See --help and docs/running.md.
set -euo pipefail
scripts=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
needs=()
case ${1:-} in mlflow | wandb) needs=(--needs "$scripts/$1_requirements.txt") ;; esac
PYTHONSAFEPATH=1 exec "$scripts/python.sh" "${needs[@]}" -m track "$@"
