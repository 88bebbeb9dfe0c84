#!/usr/bin/env bash
# Makes .venv and installs the project into it. Does nothing when that is up to date.
# Usage: scripts/setup.sh [test]    (test adds the tools that the tests need; PYTHON chooses the interpreter)
set -euo pipefail
cd "$(dirname "$0")/.."

case "$*" in
    "" | test) purpose=${1:-serve} ;;
    *) echo "usage: scripts/setup.sh [test]" >&2 && exit 2 ;;
esac

device=cpu
if nvidia-smi --list-gpus 2>/dev/null | grep '^GPU' >/dev/null; then
    device=cuda
fi

# An editable install holds the checkout's path, so a moved checkout is out of date too.
state=$({ echo "$device $(pwd -P)" && cat pyproject.toml scripts/setup.sh; } | cksum)
for stamp in .venv/installed-test ".venv/installed-$purpose"; do
    if [[ -f $stamp && $(<"$stamp") == "$state" ]]; then
        exit 0
    fi
done

pip_install() {
    .venv/bin/python -m pip install --disable-pip-version-check "$@" >&2
}

installed_torch() {
    .venv/bin/python -c 'from importlib.metadata import version; print(version("torch"))' 2>/dev/null
}

if [[ ! -x .venv/bin/pip ]]; then
    python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "sgl-engram needs Python 3.11 or later. Set PYTHON to such an interpreter." >&2
        exit 1
    fi
    "$python" -m venv .venv
fi
echo "Installing sgl-engram for $device into $PWD/.venv" >&2

# torch goes first. Left to itself, pip would take the newest CUDA build, several gigabytes, even without a GPU.
torch=$(installed_torch || true)
if [[ $device == cuda && ($torch == "" || $torch == *+cpu) ]]; then
    pip_install torch==2.11.0 # the release that the kernels are tested and tuned with
elif [[ $torch == "" && $(uname) == Linux ]]; then
    pip_install torch==2.13.0+cpu 2>/dev/null ||
        pip_install torch==2.13.0+cpu --extra-index-url https://download.pytorch.org/whl/cpu ||
        pip_install torch==2.13.0
elif [[ $torch == "" ]]; then
    pip_install torch==2.13.0
fi

case $device-$purpose in
    cuda-serve) pip_install --editable '.[gpu]' ;;
    cuda-test) pip_install --editable '.[gpu,test]' ;;
    cpu-serve) pip_install --editable . ;;
    cpu-test)
        # The tests run Triton's interpreter. A CPU build of torch brings no Triton; a CUDA build pins its own.
        if [[ $(installed_torch) == *+cpu ]]; then
            pip_install triton==3.6.0
        fi
        pip_install --editable '.[test]'
        ;;
esac
echo "$state" >".venv/installed-$purpose"
