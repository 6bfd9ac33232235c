#!/usr/bin/env bash
# Downloads a model from the Hugging Face hub: scripts/download.sh NAME [DIR] [--revision REVISION]
set -euo pipefail
PYTHONSAFEPATH=1 exec "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/python.sh" -m chatdata.download "$@"
