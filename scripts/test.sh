#!/usr/bin/env bash
# Runs every test. Arguments go to go test.
set -euo pipefail
cd "$(dirname "$0")/.."

# A package whose tests use the testbed needs root, and both cores to itself while it floods.
module=$(go list -m)
tested=$(go list -test -f '{{if eq .Name "main"}}{{.ImportPath}} {{join .Deps " "}}{{end}}' ./...)
plain=() kernel=()
while read -r binary imports; do
	[[ $binary == *.test ]] || continue
	if [[ $imports == *"$module/internal/testbed"* ]]; then
		kernel+=("${binary%.test}")
	else
		plain+=("${binary%.test}")
	fi
done <<<"$tested"

((EUID == 0)) || echo "using sudo for the tests that load BPF programs and make network namespaces" >&2
{
	status=0
	go test -json "$@" "${plain[@]}" || status=1
	go test -json -count=1 -p 1 -exec "'$PWD/scripts/as-root.sh'" "$@" "${kernel[@]}" || status=1
	exit $status
} | go run ./scripts/testreport
