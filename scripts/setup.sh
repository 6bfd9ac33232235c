#!/usr/bin/env bash
# Installs what this machine lacks, and nothing else.
set -euo pipefail
cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."

usage="usage: scripts/setup.sh [--dev]
Installs what is lacking of a C compiler, Open MPI, OpenBLAS and the Python data libraries; not CUDA or NCCL.
--dev adds what the tests and the linters need. Python packages go into .venv."
case "$*" in
"") dev=false ;;
--dev) dev=true ;;
-h | --help) echo "$usage" && exit 0 ;;
*) echo "$usage" >&2 && exit 2 ;;
esac

has() { command -v "$1" >/dev/null; }

# links COMPILER HEADER CALL [FLAG]...
links() {
    printf '#include <%s>\nint main(void) { %s; }\n' "$2" "$3" | "$1" -x c - -x none "${@:4}" -o /dev/null 2>/dev/null
}

lacking_packages() {
    local blas
    read -ra blas <<<"${BLAS_FLAGS:-$(pkg-config --cflags --libs openblas 2>/dev/null || echo -lopenblas)}"
    has make && links "${CC:-cc}" stdio.h 'puts("")' || echo build-essential
    links "${CC:-cc}" cblas.h 'openblas_get_corename()' "${blas[@]}" || echo libopenblas-dev pkg-config
    has mpirun && links "${MPICC:-mpicc}" mpi.h 'MPI_Finalize()' || echo libopenmpi-dev openmpi-bin
    [ -n "${PYTHON:-}" ] || .venv/bin/python -c 'import pip' 2>/dev/null ||
        python3 -c 'import ensurepip' 2>/dev/null || echo python3 python3-venv
    ! "$dev" || has shellcheck || echo shellcheck
}

install_packages() {
    local as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    if ! has apt-get || ! has "${as_root[0]:-apt-get}"; then
        echo "error: this machine lacks what Debian calls: $*. Install that or load its modules, and run this again." >&2
        exit 1
    fi
    echo "Installing $*"
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" >/dev/null
}

# Without an index, pip succeeds only if there is nothing to install.
install_for_development() {
    local python=${PYTHON:-.venv/bin/python} wanted=(-r scripts/requirements.txt -r dev/requirements.txt)
    "$python" -m pip --isolated install --quiet --no-index --dry-run "${wanted[@]}" >/dev/null 2>&1 && return
    if [ -n "${PYTHON:-}" ]; then
        echo "Using PYTHON=$PYTHON as it is, although it lacks some of dev/requirements.txt."
        return
    fi
    echo "Installing dev/requirements.txt into .venv; torch takes some minutes"
    "$python" -c 'import pip' 2>/dev/null || python3 -m venv .venv
    "$python" -m pip install --quiet "${wanted[@]}"
}

read -ra packages <<<"$(lacking_packages | xargs)"
[ ${#packages[@]} = 0 ] || install_packages "${packages[@]}"
if "$dev"; then
    install_for_development
fi
scripts/python.sh -c '' # installs the data libraries if it finds none
