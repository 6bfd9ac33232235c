#!/usr/bin/env bash
# From a chat file to a fine-tuned model: scripts/finetune.sh MODEL DATA [FLAG]... See --help and docs/running.md.
set -euo pipefail
PYTHONSAFEPATH=1 exec "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/python.sh" -m finetune "$@"
