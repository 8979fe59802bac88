#!/usr/bin/env bash
# Prints the directory of a guest such as 6.1-amd64, with its vmlinuz and base.cpio.
set -euo pipefail

guest=${1:?usage: guest.sh VERSION-ARCH}
version=${guest%-*} arch=${guest##*-}
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=test/vm/cache.sh
source "$here/cache.sh"

programs=(bash busybox ethtool iproute2 nftables)
modules=(
	virtio_pci virtio_console virtio_net veth tun 8021q bonding bridge macvlan wireguard
	sch_ingress cls_bpf nf_conntrack nf_nat nf_tables nft_ct nft_nat nft_masq nft_chain_nat
)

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
	cp "kernel/boot/vmlinuz-$release" out/vmlinuz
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

build() {
	unpack_kernel
	add_modules
	unpack_packages "${programs[@]}"
	rm -rf root/usr/share root/usr/lib/*/{gconv,perl-base}
	install "$here/init.sh" root/init
	(cd root && find . | cpio --quiet -o -H newc -R 0:0) >out/base.cpio
}

cached "$guest" "$here/guest.sh" "$here/init.sh"
