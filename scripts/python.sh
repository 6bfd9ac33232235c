#!/usr/bin/env bash
# Runs Python with the data libraries, and with scripts/ on its module path:
#     scripts/python.sh [--needs OTHER_REQUIREMENTS_FILE] ARGUMENT...
# It takes $PYTHON, else .venv, else python3, and installs into .venv if neither of the last two has the libraries.
set -euo pipefail
scripts=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
venv=$(dirname "$scripts")/.venv
# An installed copy may belong to someone else.
[ -e "$venv" ] || [ -w "$(dirname "$venv")" ] || venv=${XDG_CACHE_HOME:-$HOME/.cache}/train_qwen/venv
requirements=$scripts/requirements.txt libraries="the data libraries"
if [ "${1:-}" = --needs ]; then
    requirements=$2 libraries="further libraries"
    shift 2
fi

has_libraries() {
    "$1" - "$requirements" 2>/dev/null <<'PYTHON'
import importlib.metadata, operator, re, sys
SIGNS = {"<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne, ">=": operator.ge, ">": operator.gt}
def numbers(version):
    return ([int(part) for part in re.match(r"[\d.]*", version)[0].split(".") if part] + [0] * 4)[:4]
def usable(name, bounds):
    found = numbers(importlib.metadata.version(name))  # raises if it is not installed
    return all(SIGNS[sign](found, numbers(bound)) for sign, bound in re.findall(r"([<>=!]=?) *([\d.]+)", bounds))
wanted = re.findall(r"(?m)^(\w[\w-]*)([^#;\n]*)", open(sys.argv[1]).read())
sys.exit(sys.version_info < (3, 10) or not all(usable(*library) for library in wanted))
PYTHON
}

fail() {
    echo "error: $2" >&2
    exit "$1"
}

if [ -n "${PYTHON:-}" ]; then
    python=$PYTHON
    has_libraries "$python" || fail 2 "PYTHON=$python: expected Python 3.10 or later with the libraries of \
$requirements. Install them, or unset PYTHON."
elif has_libraries "$venv/bin/python"; then
    python=$venv/bin/python
elif has_libraries python3; then
    python=python3
else
    python=$venv/bin/python
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null ||
        fail 1 "expected python3, version 3.10 or later, on PATH. Install it, or set PYTHON."
    echo "Installing $libraries ($requirements) into $venv" >&2
    "$python" -m pip --version >/dev/null 2>&1 || python3 -m venv "$venv" >&2 ||
        fail 1 "could not make $venv. On Debian and Ubuntu, install python3-venv."
    "$python" -m pip install --quiet -r "$requirements" </dev/null >&2 ||
        fail 1 "could not install $libraries. Offline, set PYTHON to an interpreter that has them."
fi

PYTHONPATH=$scripts${PYTHONPATH:+:$PYTHONPATH} exec "$python" "$@"
