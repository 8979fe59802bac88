#!/bin/sh
# Starts nothing. Whatever is already running moves to the new version, with no gap.
set -e

# An image that is being built shares its builder's network.
[ -z "${DPKG_ROOT:-}" ] && [ "$(stat -Lc %d:%i /)" = "$(stat -Lc %d:%i /proc/1/root 2>/dev/null)" ] || exit 0

if [ -d /run/systemd/system ]; then
	systemctl daemon-reload || true
	udevadm control --reload || true
	systemctl --no-block try-restart weir-serve.service || true
fi
"${WEIR_PREFIX:-/usr}/bin/weir" boot upgrade ||
	echo "weir: any limiter that was running still is, in its old version" >&2
