#!/usr/bin/env bash
# Prints the directory of a small Debian system with systemd, for a guest such as 6.1-amd64.
set -euo pipefail

guest=${1:?usage: debian.sh VERSION-ARCH}
arch=${guest##*-}
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=test/vm/cache.sh
source "$here/cache.sh"
images=$("$here/guest.sh" "$guest")

# No package's own scripts run, so this does what little of their work a boot needs.
build() {
	local dir release
	echo "building a Debian system for $guest in $cache"
	for dir in bin sbin lib lib64; do
		mkdir -p "root/usr/$dir"
		ln -s "usr/$dir" "root/$dir"
	done
	unpack_packages base-files base-passwd bash busybox coreutils dash diffutils dpkg grep iproute2 \
		iputils-ping kmod libc-bin redis-server rpm sed systemd tar udev util-linux
	cp root/usr/share/base-passwd/passwd.master root/etc/passwd
	cp root/usr/share/base-passwd/group.master root/etc/group
	touch root/etc/machine-id root/var/lib/dpkg/status
	rm -rf root/usr/share/{doc,locale,man} root/usr/lib/*/gconv

	cpio --quiet -id 'modules/*.ko' <"$images/base.cpio"
	release=$(modinfo -F vermagic modules/veth.ko | cut -d' ' -f1)
	mkdir -p "root/usr/lib/modules/$release"
	mv modules "root/usr/lib/modules/$release/kernel"
	touch "root/usr/lib/modules/$release"/modules.{order,builtin,builtin.modinfo}
	depmod -b root "$release"
	mv root out
	cp "$images/vmlinuz" out
}

cached "debian-$guest" "$here/debian.sh" "$here/guest.sh"
