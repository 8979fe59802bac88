#!/usr/bin/env bash
# Builds a deb, an rpm and a tarball for each architecture, and their checksums.
set -euo pipefail

usage='usage: NFPM=PROGRAM dist.sh DIRECTORY VERSION ARCH...'
out=$(realpath -m "${1:?$usage}") version=${2:?$usage}
: "${3:?$usage}" "${NFPM:?$usage}"
cd "$(dirname "$0")/.."
umask 022
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# With fixed dates, one commit always gives the same files.
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
export SOURCE_DATE_EPOCH

mkdir -p "$out" "$work/out"
scripts/stage.sh "$work/usr" /usr "$version"
scripts/stage.sh "$work/local" /usr/local "$version"
for arch in "${@:3}"; do
	GOARCH=$arch scripts/build.sh "$work/usr/bin/weir" "$version" -s
	cp -R "$work/usr/bin" "$work/local"
	for format in deb rpm; do
		GOARCH=$arch VERSION=$version STAGE=$work/usr \
			"$NFPM" package -f packaging/nfpm.yaml -p "$format" -t "$work/out" >/dev/null
	done
	name=weir_${version}_linux_$arch
	tar -C "$work" --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" \
		--transform "s,^local,$name," -czf "$work/out/$name.tar.gz" local
done
cd "$work/out"
sha256sum weir* >SHA256SUMS
rm -f "$out"/weir[_-]*.{deb,rpm,tar.gz}
cp ./* "$out"
echo "in $out:" ./*
