#!/usr/bin/env bash
# Makes .venv and installs the project into it. Does nothing when that is up to date.
# Usage: scripts/setup.sh [test]    (test adds the tools that the tests need; PYTHON chooses the interpreter)
set -euo pipefail
cd "$(dirname "$0")/.."

case "$*" in
    "" | test) purpose=${1:-serve} ;;
    *) echo "usage: scripts/setup.sh [test]" >&2 && exit 2 ;;
esac

fail() {
    echo "error: $*" >&2
    exit 1
}

# torch's default build needs CUDA 13, and so driver 580. Its CUDA 12 build runs from driver 525 on.
device=cpu
if nvidia-smi --list-gpus 2>/dev/null | grep '^GPU' >/dev/null; then
    driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader | sed -n '1s/\..*//p')
    [[ $driver =~ ^[0-9]+$ ]] || fail "nvidia-smi does not tell the driver's version."
    if ((driver >= 525)); then
        device=cuda$((driver >= 580 ? 13 : 12))
    elif [[ ${CUDA_VISIBLE_DEVICES-all} != "" ]]; then
        fail "NVIDIA driver $driver is too old for torch. Install 580 or later, or set CUDA_VISIBLE_DEVICES= for the CPU."
    fi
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

starts_cuda() {
    env -u CUDA_VISIBLE_DEVICES .venv/bin/python -c 'import torch; torch.cuda.init()'
}

installed_torch() {
    .venv/bin/python -c 'from importlib.metadata import version; print(version("torch"))' 2>/dev/null
}

if [[ ! -x .venv/bin/pip ]]; then
    python=${PYTHON:-python3}
    "$python" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 14))' ||
        fail "sgl-engram needs Python 3.11 to 3.14: torch has no wheel for later ones. Set PYTHON to such an interpreter."
    "$python" -m venv .venv
fi
echo "Installing sgl-engram for $device into $PWD/.venv" >&2

# torch goes first. Left to itself, pip would take the newest CUDA build, several gigabytes, even without a GPU.
torch=$(installed_torch || true)
if [[ $device != cpu ]]; then
    # 2.11.0 is the release that the kernels are tested and tuned with. Another that starts CUDA is kept.
    if [[ $torch == "" ]] || ! starts_cuda 2>/dev/null; then
        if [[ $device == cuda13 ]]; then
            pip_install torch==2.11.0
        else
            pip_install torch==2.11.0+cu128 --extra-index-url https://download.pytorch.org/whl/cu128 ||
                fail "NVIDIA driver $driver needs torch 2.11.0+cu128, which could not be installed. Driver 580 does not."
        fi
        starts_cuda || fail "torch cannot start CUDA with NVIDIA driver $driver. The cause is above."
    fi
elif [[ $torch == "" && $(uname) == Linux ]]; then
    pip_install torch==2.13.0+cpu 2>/dev/null ||
        pip_install torch==2.13.0+cpu --extra-index-url https://download.pytorch.org/whl/cpu ||
        pip_install torch==2.13.0
elif [[ $torch == "" ]]; then
    pip_install torch==2.13.0
fi

case $device-$purpose in
    cuda13-serve) pip_install --editable '.[gpu]' ;;
    cuda13-test) pip_install --editable '.[gpu,test]' ;;
    # This driver cannot run what the gpu extra's nvcc builds. torch has brought Triton.
    cuda12-test) pip_install --editable '.[test]' ;;
    cuda12-serve | cpu-serve) pip_install --editable . ;;
    cpu-test)
        # The tests run Triton's interpreter. A CPU build of torch brings no Triton; a CUDA build pins its own.
        if [[ $(installed_torch) == *+cpu ]]; then
            pip_install triton==3.6.0
        fi
        pip_install --editable '.[test]'
        ;;
esac
echo "$state" >".venv/installed-$purpose"
