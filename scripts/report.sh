#!/usr/bin/env bash
# Draws runs, and writes them as TensorBoard events: scripts/report.sh OUT... See --help and docs/running.md.
set -euo pipefail
scripts=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
PYTHONSAFEPATH=1 exec "$scripts/python.sh" --needs "$scripts/report_requirements.txt" -m report "$@"
