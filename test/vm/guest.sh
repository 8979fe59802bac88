#!/usr/bin/env bash
# Prints the directory of a guest such as 6.1-amd64, with its vmlinuz and base.cpio.
# The first call builds it from Debian's packages, without root and without installing any.
set -euo pipefail

guest=${1:?usage: guest.sh VERSION-ARCH}
version=${guest%-*} arch=${guest##*-}
here=$(cd "$(dirname "$0")" && pwd)
cache=${WEIR_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/weir}/vm
recipe=$(cat "$here/guest.sh" "$here/init.sh" | sha256sum | cut -c1-12)
out=$cache/$guest-$recipe
PATH=$PATH:/usr/sbin:/sbin

programs=(bash busybox ethtool iproute2 nftables)
modules=(
	virtio_pci virtio_console virtio_net veth tun 8021q bonding bridge macvlan wireguard
	sch_ingress cls_bpf nf_conntrack nf_nat nf_tables nft_ct nft_nat nft_masq nft_chain_nat
)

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

unpack_kernel() {
	local image
	image=$(private_apt apt-cache pkgnames "linux-image-$version." | grep -E -- "-cloud-$arch\$" |
		sort -V | tail -1) || {
		echo "apt offers no cloud kernel $guest; set WEIR_APT_SOURCES to a directory with Debian 12's sources" >&2
		exit 1
	}
	release=${image#linux-image-}
	echo "building the guest $guest from $image in $cache" >&2
	private_apt apt-get download "$image"
	dpkg-deb -x "$image"_*.deb kernel
	[[ -d kernel/lib/modules ]] || ln -s usr/lib kernel/lib
	cp "kernel/boot/vmlinuz-$release" guest/vmlinuz
}

# Copies the modules and what they need, and lists them in the order to load them.
add_modules() {
	local module name
	depmod -b kernel "$release"
	mkdir root/modules
	modprobe -C /dev/null -d "$work/kernel" -S "$release" --show-depends -a "${modules[@]}" |
		awk '$1 == "insmod" && !seen[$2]++ {print $2}' >order
	while read -r module; do
		name=$(basename "$module" .xz)
		xz -dcf "$module" >"root/modules/$name"
		echo "$name" >>root/modules/order
	done <order
}

add_programs() {
	local deb
	private_apt apt-get install --download-only --no-install-recommends "${programs[@]}"
	for deb in debs/*.deb; do
		dpkg-deb -x "$deb" root
	done
	rm -rf root/usr/share root/usr/lib/*/{gconv,perl-base}
	install "$here/init.sh" root/init
}

mkdir -p "$cache"
exec 9>"$cache/lock"
flock 9
if [[ ! -d $out ]]; then
	work=$(mktemp -d "$cache/build.XXXXXX")
	trap 'rm -rf "$work"' EXIT
	cd "$work"
	mkdir -p guest root debs/partial
	{
		private_apt apt-get update || echo "apt-get update failed; trying the package lists at hand"
		unpack_kernel
		add_modules
		add_programs
	} >&2
	(cd root && find . | cpio --quiet -o -H newc -R 0:0) >guest/base.cpio
	mv guest "$out"
fi
echo "$out"
