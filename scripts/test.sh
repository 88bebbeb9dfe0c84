#!/usr/bin/env bash
# Installs what is missing, then runs the linters and the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh test
export PATH=$PWD/.venv/bin:$PATH
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} # files run side by side, and the test models are too small for threads

failed=()
check() {
    echo "+ $*"
    "$@" || failed+=("$1")
}

check ruff check
check ruff format --check
check mypy
check lint-imports --no-logo
check pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"

if ((${#failed[@]})); then
    echo "Failed: ${failed[*]}" >&2
    exit 1
fi
