#!/usr/bin/env bash
# Turns chat files into token shards. See --help and docs/data.md.
set -euo pipefail
PYTHONSAFEPATH=1 exec "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/python.sh" -m chatdata "$@"
