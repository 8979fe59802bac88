#!/usr/bin/env bash
# Fails if the C source has a warning, or if the generated files differ from what it compiles to.
set -euo pipefail
cd "$(dirname "$0")/.."

copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -R go.mod go.sum generate.go bpf internal "$copy"
(cd "$copy" && BPF2GO_CFLAGS='-Wall -Werror' go generate .)
if ! diff -rq internal/xdp "$copy/internal/xdp"; then
	echo "internal/xdp does not match bpf/; run make generate and commit the result" >&2
	exit 1
fi
