#!/usr/bin/env bash
# Runs a command in a new network namespace whose only interface is loopback.
# Ray contacts cloud metadata addresses even with its usage statistics off.
set -euo pipefail
unset http_proxy https_proxy all_proxy HTTP_PROXY HTTPS_PROXY ALL_PROXY
PATH=$PATH:/usr/sbin:/sbin
flags=(--net)
[ "$(id -u)" = 0 ] || flags+=(--map-root-user)
exec unshare "${flags[@]}" sh -c 'ip link set lo up && exec "$@"' sh "$@"
