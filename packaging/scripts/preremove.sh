#!/bin/sh
# Detaches, since nothing could do so later.
set -e

# dpkg says remove, and rpm gives the number of versions that will be left. Any other word is an upgrade.
[ "$1" = remove ] || [ "$1" = 0 ] || exit 0
# An image that is being built shares its builder's network.
[ -z "${DPKG_ROOT:-}" ] && [ "$(stat -Lc %d:%i /)" = "$(stat -Lc %d:%i /proc/1/root 2>/dev/null)" ] || exit 0

if [ -d /run/systemd/system ]; then
	systemctl --quiet disable --now weir.service weir-serve.service || true
	systemctl stop 'weir-interface@*.service' weir-native.service || true
fi
"${WEIR_PREFIX:-/usr}/bin/weir" boot stop ||
	echo "weir: could not detach; if ip link or tc filter shows a weir program, a reboot removes it" >&2
