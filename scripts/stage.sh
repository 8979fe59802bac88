#!/usr/bin/env bash
# Lays out in a directory all that is installed below a prefix, apart from the program itself.
set -euo pipefail

usage='usage: stage.sh DIRECTORY PREFIX VERSION'
stage=${1:?$usage} prefix=${2?$usage} version=${3:?$usage}
cd "$(dirname "$0")/.."
umask 022

if [[ ! $prefix =~ ^(/[[:alnum:]._+-]+)*$ ]]; then
	echo "PREFIX goes into systemd units, so it must be an absolute path of letters, digits and . _ + -, not: $prefix" >&2
	exit 1
fi

# Copies files into a directory of the stage.
put() {
	mkdir -p "$stage/$1"
	install -m 644 "${@:2}" "$stage/$1"
}

put lib/systemd/system packaging/systemd/*
sed -i -E "s,/usr(/bin/weir|/share/doc/weir),$prefix\\1,g" "$stage"/lib/systemd/system/*
put lib/udev/rules.d packaging/udev/*
put share/weir packaging/interfaces packaging/prometheus/weir.rules.yaml
install -m 644 packaging/fail2ban/weir.conf "$stage/share/weir/fail2ban-action.conf"
install -m 644 packaging/grafana/weir.json "$stage/share/weir/grafana-dashboard.json"
put share/doc/weir docs/*
put share/doc/weir/examples examples/*.*
install -m 644 LICENSE "$stage/share/doc/weir/copyright"
go run -trimpath ./scripts/manual "$stage/share" "$version"
gzip -9n "$stage"/share/man/man1/*
