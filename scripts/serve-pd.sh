#!/usr/bin/env bash
# Starts a prefill server, a decode server and SGLang's router on this machine's loopback. When one ends, all do.
# Arguments go to both servers, and PREFILL_FLAGS and DECODE_FLAGS to one each. The variables below choose the ports.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
: "${PORT:=8000}" "${PREFILL_PORT:=30000}" "${DECODE_PORT:=30001}" "${BOOTSTRAP_PORT:=8998}" "${METRICS_PORT:=29000}"
read -ra prefill_flags <<<"${PREFILL_FLAGS:-}"
read -ra decode_flags <<<"${DECODE_FLAGS:-}"

"$root/scripts/setup.sh"
python=$root/.venv/bin/python
if [[ ! -x $root/.venv/bin/smg ]]; then
    "$python" -m pip install --disable-pip-version-check --editable "${root}[router]" >&2
fi

trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
"$root/scripts/serve.sh" "$@" "${prefill_flags[@]}" --host 127.0.0.1 --port "$PREFILL_PORT" \
    --disaggregation-mode prefill --disaggregation-bootstrap-port "$BOOTSTRAP_PORT" &
"$root/scripts/serve.sh" "$@" "${decode_flags[@]}" --host 127.0.0.1 --port "$DECODE_PORT" \
    --disaggregation-mode decode &
"$python" -m smg.launch_router --host 127.0.0.1 --port "$PORT" \
    --prometheus-host 127.0.0.1 --prometheus-port "$METRICS_PORT" --log-level warn \
    --disable-tokenizer-autoload --worker-startup-check-interval 1 --shutdown-grace-period-secs 30 \
    --pd-disaggregation --prefill "http://127.0.0.1:$PREFILL_PORT" "$BOOTSTRAP_PORT" \
    --decode "http://127.0.0.1:$DECODE_PORT" &
echo "Once both servers are ready, send requests to http://127.0.0.1:$PORT" >&2
wait -n
