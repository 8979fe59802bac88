#!/usr/bin/env bash
# Prints the checkout's version, in a form that both dpkg and rpm sort correctly:
# 1.2.3 at the tag v1.2.3, 1.2.3~rc1 at v1.2.3-rc1, and 1.2.3+4.gabcdef0 four commits later.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ ! -e .git ]] || ! commits=$(git rev-list --count HEAD 2>/dev/null); then
	echo 0.0.0
	exit
fi
described=$(git describe --tags --match 'v[0-9]*' 2>/dev/null) || described=v0.0.0-$commits-g$(git rev-parse --short HEAD)
sed -E 's/^v//; s/-([0-9]+)-(g[0-9a-f]+)$/+\1.\2/; s/-/~/g' <<<"$described"
