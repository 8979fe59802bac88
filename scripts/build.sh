#!/usr/bin/env bash
# Builds a static weir for GOARCH.
set -euo pipefail

usage='usage: build.sh OUTPUT VERSION [LINKER FLAG...]'
output=${1:?$usage} version=${2:?$usage}
cd "$(dirname "$0")/.."
CGO_ENABLED=0 GOOS=linux go build -trimpath -buildvcs=false -o "$output" \
	-ldflags "-X github.com/weir-xdp/weir/internal/cli.version=$version ${*:3}" ./cmd/weir
