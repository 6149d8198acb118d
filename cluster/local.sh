#!/usr/bin/env bash
# Run a command on a Ray cluster of a head and two workers, all on this Linux machine:
#     cluster/local.sh python examples/accuracy_vs_latency.py
# The cluster has its own ports, token and temporary directory, so it affects no other Ray instance.
set -euo pipefail
[ $# -gt 0 ] || { echo "Usage: $0 COMMAND [ARGUMENT...]" >&2; exit 2; }

# Short, because Ray's sockets are created in it and their paths are limited to 107 bytes.
temp_directory=$(mktemp -d /tmp/kendo-XXXX)
node_pids=()
stop_cluster() {
    # `ray stop` would stop every Ray on the machine. A blocking `ray start` stops only its node.
    for pid in "${node_pids[@]}"; do
        kill "$pid" 2>/dev/null || true
        wait "$pid" || true
    done
    rm -rf "$temp_directory"
}
trap stop_cluster EXIT

unset RAY_ADDRESS RAY_AUTH_TOKEN
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH="$temp_directory/token"
export RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1
python -c 'import secrets; print(secrets.token_hex(32))' >"$RAY_AUTH_TOKEN_PATH"

start_node() {
    local log_file="$temp_directory/node-${#node_pids[@]}.log"
    # Each node gets a loopback address. Ray would replace 127.0.0.1 with the host's address.
    local address="127.0.0.$((2 + ${#node_pids[@]}))"
    PYTHONUNBUFFERED=1 ray start --block --node-ip-address="$address" --num-gpus=0 \
        --object-store-memory=200000000 --min-worker-port=0 --max-worker-port=0 \
        --dashboard-agent-listen-port=0 "$@" >"$log_file" 2>&1 &
    node_pids=("$!" "${node_pids[@]}") # the head is stopped last
    until grep -qs "Ray runtime started" "$log_file"; do
        kill -0 "${node_pids[0]}" 2>/dev/null || { cat "$log_file" >&2; exit 1; }
        sleep 0.2
    done
}

# The head has no CPU resources, so every trial runs on a worker.
start_node --head --port=0 --num-cpus=0 --include-dashboard=false --temp-dir="$temp_directory"
RAY_ADDRESS=$(cat "$temp_directory/ray_current_cluster")
export RAY_ADDRESS
for _ in 1 2; do
    start_node --address="$RAY_ADDRESS" --num-cpus=1
done
"$@"
