#!/usr/bin/env bash
# Run a command with loopback as its only network. Ray listens on every interface and probes
# outside addresses, which a single-machine run does not need.
set -euo pipefail
export RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0

namespace=(unshare --net)
[ "$(id -u)" = 0 ] || namespace+=(--map-root-user)
if ! "${namespace[@]}" ip link set lo up 2>/dev/null; then
    echo "Cannot create a network namespace (it needs Linux, unshare and ip); Ray binds to 127.0.0.1." >&2
    exec "$@"
fi
exec "${namespace[@]}" bash -c 'ip link set lo up && exec "$@"' offline "$@"
