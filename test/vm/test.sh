#!/usr/bin/env bash
# Runs go test -short in each of the guests, such as "6.1-amd64 6.1-arm64", one boot a package.
# An emulated guest uses one core, so two packages run side by side.
set -euo pipefail

guests=${1:?usage: test.sh GUESTS [go test flags] PACKAGE...}
shift
here=$(cd "$(dirname "$0")" && pwd)
failed=()
for guest in $guests; do
	echo "== Linux $guest"
	"$here/guest.sh" "$guest" >/dev/null
	CGO_ENABLED=0 GOARCH=${guest##*-} go test -short -tags vm -count=1 -p 2 -vet=off \
		-exec "'$here/exec.sh' $guest" "$@" || failed+=("$guest")
done
if ((${#failed[@]})); then
	echo "tests failed on: ${failed[*]}" >&2
	exit 1
fi
