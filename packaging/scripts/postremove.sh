#!/bin/sh
set -e

[ "$1" != purge ] || rm -rf "${DPKG_ROOT:-}/var/lib/weir"
if [ -z "${DPKG_ROOT:-}" ] && [ -d /run/systemd/system ]; then
	systemctl daemon-reload || true
fi
