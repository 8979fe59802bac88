#!/usr/bin/env bash
# Takes the packages through their life in a guest with real systemd; guest/scenario.sh has the steps.
# The guest's two network cards are joined by a hub, and lead nowhere else.
set -euo pipefail
cd "$(dirname "$0")/../.."
PATH=$PATH:/usr/sbin:/sbin

system=$(test/vm/debian.sh "${SYSTEMD_KERNEL:-6.1}-amd64")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/root
cp -a "$system/root" "$root"
mkdir "$root/test"
for version in 1.0.0 1.0.1; do
	scripts/dist.sh "$work/$version" "$version" amd64 >/dev/null
	cp "$work/$version"/*.deb "$root/test/$version.deb"
	cp "$work/$version"/*.rpm "$root/test/$version.rpm"
done
cp test/install/guest/*.sh test/install/assert.sh "$root/test"
cp test/install/guest/*.service "$root/etc/systemd/system"
# These only cost time.
for unit in getty.target ldconfig.service systemd-{hwdb-update,journal-catalog-update,sysusers,random-seed}.service; do
	ln -s /dev/null "$root/etc/systemd/system/$unit"
done
fakeroot mke2fs -q -t ext4 -d "$root" "$work/disk" 1G >/dev/null

# A new QEMU for each boot is 15 seconds quicker than a reset. test/vm/exec.sh explains the single thread.
boot() {
	timeout --foreground 6m qemu-system-x86_64 -machine q35 -cpu Nehalem -accel "${WEIR_VM_ACCEL:-tcg,thread=single}" \
		-m 1G -nodefaults -display none -no-reboot -kernel "$system/vmlinuz" \
		-append "root=/dev/nvme0n1 rw rootwait init=/lib/systemd/systemd systemd.wants=scenario.service \
			console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests" \
		-drive "id=disk,file=$work/disk,format=raw,if=none,cache=unsafe" -device nvme,drive=disk,serial=weir \
		-chardev "file,id=console,path=$work/console,append=on" -serial chardev:console \
		-chardev file,id=out,path=/dev/stdout,append=on -serial chardev:out \
		-netdev hubport,id=a,hubid=0 -device virtio-net-pci,netdev=a,romfile=,addr=5 \
		-netdev hubport,id=b,hubid=0 -device virtio-net-pci,netdev=b,romfile=,addr=6 \
		</dev/null 2>"$work/qemu"
}

for number in 1 2 3; do
	boot | tee "$work/report" || true
	if ! grep -q "^boot $number passed" "$work/report"; then
		cat "$work/qemu" "$work/console" >&2
		echo "the systemd scenario failed at boot $number" >&2
		exit 1
	fi
done
[[ -z ${WEIR_VM_CONSOLE:-} ]] || cat "$work/console" >&2
