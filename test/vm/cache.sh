# shellcheck shell=bash
# Builds guests from Debian's packages, without root and without installing any. The script that
# sources this sets arch, and defines build.

: "${arch:?}"
cache=${WEIR_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/weir}/vm
PATH=$PATH:/usr/sbin:/sbin

# Runs apt-get or apt-cache on a state of its own, in which nothing is installed.
private_apt() {
	local state=$cache/apt-$arch
	mkdir -p "$state/lists/partial" "$state/archives/partial"
	"$1" -qq -o APT::Architecture="$arch" -o APT::Architectures="$arch" -o APT::Sandbox::User=root \
		-o Dir::State="$state" -o Dir::State::status=/dev/null -o Dir::Cache="$state" \
		-o Dir::Cache::archives="$work/debs" -o Acquire::Languages=none -o Debug::NoLocking=1 \
		${WEIR_APT_SOURCES:+-o Dir::Etc::SourceParts="$WEIR_APT_SOURCES" -o Dir::Etc::SourceList=-} \
		"${@:2}"
}

# Unpacks packages, and those that they need, into ./root.
unpack_packages() {
	local deb
	private_apt apt-get install --download-only --no-install-recommends "$@"
	for deb in debs/*.deb; do
		dpkg-deb --fsys-tarfile "$deb" | tar -C root --keep-directory-symlink -x
	done
}

# Prints the directory for a name and the files of its recipe. If there is none yet, build runs in a
# scratch directory, and what it leaves in ./out is kept.
cached() {
	local kept
	kept=$cache/$1-$(cat "${BASH_SOURCE[0]}" "${@:2}" | sha256sum | cut -c1-12)
	mkdir -p "$cache"
	exec 9>"$cache/lock-$arch"
	flock 9
	if [[ ! -d $kept ]]; then
		work=$(mktemp -d "$cache/build.XXXXXX")
		trap 'rm -rf "$work"' EXIT
		cd "$work" || exit
		mkdir -p out root debs/partial
		private_apt apt-get update >&2 || echo "apt-get update failed; trying the package lists at hand" >&2
		build >&2
		mv out "$kept"
	fi
	echo "$kept"
}
