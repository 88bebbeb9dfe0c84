#!/usr/bin/env bash
# Installs what is missing, then serves. Takes the flags of `python -m sgl_engram.launch_server`.
# Without --model-path, that serves the demonstration model v41-nano and says so.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"
exec "$root/.venv/bin/python" -m sgl_engram.launch_server "$@"
