#!/usr/bin/env bash
# Runs a command as root, through sudo if need be, with what tests read from the environment.
set -euo pipefail

export PATH=$PATH:/usr/sbin:/sbin
((EUID != 0)) || exec "$@"
exec sudo env PATH="$PATH" CI="${CI:-}" GOFLAGS=-buildvcs=false GOMODCACHE="$(go env GOMODCACHE)" "$@"
