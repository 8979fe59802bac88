#!/bin/busybox sh
# shellcheck shell=dash
# The guest's first process: runs /work/command, and reports its status on the console.

export PATH=/usr/sbin:/usr/bin:/sbin:/bin:/busybox
/bin/busybox mkdir -p /busybox /proc /sys /dev /tmp /run /var
/bin/busybox --install -s /busybox
ln -s /busybox/sh /bin/sh
ln -s /run /var/run
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
mount -t tmpfs tmp /tmp
mount -t tmpfs run /run

# Modules for instructions that the CPU lacks refuse to load; a test that needs one says so.
while read -r module; do
	case $module in
	bonding.ko) insmod "/modules/$module" max_bonds=0 ;;
	*) insmod "/modules/$module" ;;
	esac
done </modules/order

for _ in $(seq 100); do
	[ -e "$(echo /dev/vport*)" ] && break
	sleep 0.1
done
cd /work && sh ./command >"$(echo /dev/vport*)" 2>&1
echo "guest exit status: $?"
poweroff -f
