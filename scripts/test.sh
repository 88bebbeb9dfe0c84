#!/usr/bin/env bash
# Installs what is missing, then runs the linters and the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
# The tests start hundreds of processes, and import a small part of what is installed. So that part alone is compiled,
# once, when it is first imported.
unset PYTHONDONTWRITEBYTECODE
PIP_COMPILE=false scripts/setup.sh test
export PATH=$PWD/.venv/bin:$PATH
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} # files run side by side, and the test models are too small for threads
# A heap that keeps its pages, and huge ones: fresh pages would cost a third of a prefill.
export GLIBC_TUNABLES=glibc.malloc.mmap_threshold=0x40000000:glibc.malloc.trim_threshold=0x40000000:glibc.malloc.hugetlb=1

failed=()
check() {
    echo "+ $*"
    "$@" || failed+=("$1")
}

check ruff check
check ruff format --check
check lint-imports --no-logo
echo "+ mypy, beside the tests"
mypy &
typing=$!
# One worker more than there are cores, since tests often wait for a server. conftest.py orders the files.
workers=$(($(env -u OMP_NUM_THREADS nproc) + 1))
check pytest --numprocesses "$workers" --maxprocesses 4 --dist loadfile --no-loadscope-reorder "$@"
wait "$typing" || failed+=(mypy)

if ((${#failed[@]})); then
    echo "Failed: ${failed[*]}" >&2
    exit 1
fi
