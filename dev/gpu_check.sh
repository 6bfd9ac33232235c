#!/usr/bin/env bash
# Checks prebuilt CUDA programs on this machine's GPU. `make gpu-check` builds them first. See --help.
set -euo pipefail
dev=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")

# Many programs run at once, and threads that spin while they wait would starve the others.
export OMP_WAIT_POLICY=passive
exec "$dev/../scripts/python.sh" "$dev/gpu_check.py" "$@"
