#!/usr/bin/env bash
# Runs a static program in a fresh guest, with ./testdata beside it. Made for go test -exec.
# The guest's two network cards are joined by a hub, and lead nowhere else.
set -euo pipefail

usage='usage: exec.sh VERSION-ARCH PROGRAM [ARG...]'
guest=${1:?$usage} program=${2:?$usage}
shift 2
images=$("$(dirname "$0")/guest.sh" "$guest")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

mkdir "$work/work"
cp "$program" "$work/work/program"
[[ ! -d testdata ]] || cp -R testdata "$work/work"
echo "CI=${CI:-} exec /work/program ${*@Q}" >"$work/work/command"
(cd "$work" && cp "$images/base.cpio" initrd && find work | cpio --quiet -o -H newc -R 0:0 >>initrd)

case $guest in
*-amd64) qemu=(qemu-system-x86_64 -machine q35 -cpu max) console=ttyS0 ;;
*-arm64) qemu=(qemu-system-aarch64 -machine virt -cpu neoverse-n1) console=ttyAMA0 ;;
esac
# With a thread for each CPU, QEMU can run stale code while the kernel patches itself, as it does
# on every swap of an XDP program, and the guest panics.
timeout --foreground 15m "${qemu[@]}" -accel "${WEIR_VM_ACCEL:-tcg,thread=single}" -smp 2 -m 3G \
	-nodefaults -display none -no-reboot \
	-kernel "$images/vmlinuz" -initrd "$work/initrd" \
	-append "console=$console quiet panic=-1 oops=panic mitigations=off cryptomgr.notests WEIR_VM=1" \
	-serial "file:$work/console" \
	-chardev file,id=out,path=/dev/stdout,append=on \
	-device virtio-serial-pci -device virtserialport,chardev=out \
	-netdev hubport,id=a,hubid=0 -device virtio-net-pci,netdev=a,romfile= \
	-netdev hubport,id=b,hubid=0 -device virtio-net-pci,netdev=b,romfile= \
	</dev/null 2>"$work/qemu" | cat || true

status=$(sed -n 's/^guest exit status: \([0-9]*\).*/\1/p' "$work/console" || true)
if [[ -z $status ]]; then
	echo "the guest $guest stopped before the program ended:" >&2
	cat "$work/qemu" "$work/console" >&2
	exit 1
fi
[[ -z ${WEIR_VM_CONSOLE:-} ]] || cat "$work/console" >&2
exit "$status"
