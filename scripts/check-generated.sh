#!/usr/bin/env bash
# Fails if the C source has a warning, or if the generated files differ from what it compiles to.
set -euo pipefail
cd "$(dirname "$0")/.."

copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -R ./* "$copy"
(cd "$copy" && BPF2GO_CFLAGS='-Wall -Werror' go generate ./...)
if ! diff -rq --exclude='.*' . "$copy"; then
	echo "the generated files do not match their source; run make generate and commit the result" >&2
	exit 1
fi
