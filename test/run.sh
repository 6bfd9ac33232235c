#!/usr/bin/env bash
# Runs every test that this machine can run, and ends with their count. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."

scripts/setup.sh --dev
exec scripts/python.sh -m pytest "$@"
