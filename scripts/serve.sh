#!/usr/bin/env bash
# Installs what is missing, then serves. Takes the flags of `python -m sgl_engram.launch_server`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"

may_name_a_model() {
    for flag in "$@"; do
        case $flag in
            --mod* | -h | --help) return 0 ;; # any prefix of --model-path is accepted
        esac
    done
    return 1
}

if ! may_name_a_model "$@"; then
    echo "No --model-path given, so this serves the test checkpoint v41-tiny. Its weights are random: replies are noise." >&2
    set -- --model-path "$root/test/fixtures/v41-tiny/checkpoint" --served-model-name v41-tiny "$@"
fi
exec "$root/.venv/bin/python" -m sgl_engram.launch_server "$@"
