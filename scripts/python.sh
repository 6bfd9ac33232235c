#!/usr/bin/env bash
# Runs Python with the data libraries, and with scripts/ on its module path: scripts/python.sh ARGUMENT...
# It takes $PYTHON, else .venv, else python3, and installs into .venv if neither of the last two has the libraries.
set -euo pipefail
scripts=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
venv=$(dirname "$scripts")/.venv

has_libraries() {
    "$1" - 2>/dev/null <<'PYTHON'
import importlib.util, sys
names = "huggingface_hub jinja2 numpy pyarrow tokenizers tqdm".split()
sys.exit(sys.version_info < (3, 10) or not all(map(importlib.util.find_spec, names)))
PYTHON
}

fail() {
    echo "error: $2" >&2
    exit "$1"
}

if [ -n "${PYTHON:-}" ]; then
    python=$PYTHON
    has_libraries "$python" || fail 2 "PYTHON=$python: expected Python 3.10 or later with the libraries of \
$scripts/requirements.txt. Install them, or unset PYTHON."
elif has_libraries "$venv/bin/python"; then
    python=$venv/bin/python
elif has_libraries python3; then
    python=python3
else
    python=$venv/bin/python
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null ||
        fail 1 "expected python3, version 3.10 or later, on PATH. Install it, or set PYTHON."
    echo "Installing the data libraries ($scripts/requirements.txt) into $venv" >&2
    "$python" -m pip --version >/dev/null 2>&1 || python3 -m venv "$venv" >&2 ||
        fail 1 "could not make $venv. On Debian and Ubuntu, install python3-venv."
    "$python" -m pip install --quiet -r "$scripts/requirements.txt" </dev/null >&2 ||
        fail 1 "could not install the data libraries. Offline, set PYTHON to an interpreter that has them."
fi

PYTHONPATH=$scripts${PYTHONPATH:+:$PYTHONPATH} exec "$python" "$@"
