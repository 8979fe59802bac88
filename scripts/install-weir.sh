#!/usr/bin/env bash
# Installs bin/weir and its files below DESTDIR and PREFIX, or removes them. It leaves /etc and /var alone.
set -euo pipefail

usage='usage: PREFIX=PATH [DESTDIR=PATH] install-weir.sh install VERSION | uninstall'
action=${1:?$usage} prefix=${PREFIX?$usage}
prefix=${prefix%/}
target=$(realpath -ms "${DESTDIR:-}$prefix/")
manifest=share/weir/installed-files
cd "$(dirname "$0")/.."
umask 022

existing=$target
while [[ ! -e $existing ]]; do existing=$(dirname "$existing"); done
privileged=()
if [[ ! -w $existing ]]; then
	echo "using sudo to change $target" >&2
	privileged=(sudo)
fi

# Runs one of the packages' scripts, if this is the weir that systemd finds.
package_script() {
	[[ -z ${DESTDIR:-} && $prefix =~ ^/usr(/local)?$ ]] || return 0
	"${privileged[@]}" env WEIR_PREFIX="$prefix" "packaging/scripts/$1.sh" "$2"
}

case $action in
install)
	stage=$(mktemp -d)
	trap 'rm -rf "$stage"' EXIT
	scripts/stage.sh "$stage" "$prefix" "${2:?$usage}"
	install -D bin/weir "$stage/bin/weir"
	# What an earlier version installed stays listed, for uninstall.
	cat "$target/$manifest" >"$stage/$manifest" 2>/dev/null || true
	find "$stage" -type f -printf '%P\n' | sort -u -o "$stage/$manifest" - "$stage/$manifest"
	"${privileged[@]}" mkdir -p "$target"
	find "$stage" -type f -printf '%P\n' | tar -C "$stage" --owner=0 --group=0 -cT - |
		"${privileged[@]}" tar -C "$target" --keep-directory-symlink -x
	package_script postinstall configure
	echo "installed $target/bin/weir; to try it: sudo $target/bin/weir demo"
	;;
uninstall)
	if [[ ! -e $target/$manifest ]]; then
		echo "make install put nothing in $target; give the PREFIX and DESTDIR that it had" >&2
		exit 1
	fi
	package_script preremove remove
	mapfile -t files <"$target/$manifest"
	"${privileged[@]}" rm -f -- "${files[@]/#/"$target/"}"
	"${privileged[@]}" rmdir --ignore-fail-on-non-empty "$target"/share/{weir,doc/weir/examples,doc/weir}
	package_script postremove remove
	;;
*) echo "$usage" >&2 && exit 2 ;;
esac
