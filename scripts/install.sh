#!/usr/bin/env bash
# Installs the Debian packages that the given jobs lack: test, generate, lint, kernels, packages.
set -euo pipefail

# Job, a program or file that shows the package is there, package.
packages='
test      ip                              iproute2
test      nft                             nftables
test      iptables                        iptables
test      ethtool                         ethtool
test      iperf3                          iperf3
test      fail2ban-server                 fail2ban
test      tshark                          tshark
test      tmux                            tmux
test      redis-server                    redis-server
test      prometheus                      prometheus
test      promtool                        prometheus
test      sshd                            openssh-server
test      ssh                             openssh-client
test      sudo                            sudo
test      curl                            curl
generate  clang-19                        clang-19
generate  llvm-strip-19                   llvm-19
generate  /usr/include/bpf/bpf_helpers.h  libbpf-dev
generate  /usr/include/linux/bpf.h        linux-libc-dev
lint      clang-format-19                 clang-format-19
lint      shellcheck                      shellcheck
kernels   qemu-system-x86_64              qemu-system-x86
kernels   qemu-system-aarch64             qemu-system-arm
kernels   depmod                          kmod
kernels   cpio                            cpio
kernels   xz                              xz-utils
kernels   mke2fs                          e2fsprogs
kernels   fakeroot                        fakeroot
packages  rpm                             rpm
packages  man                             man-db
packages  git                             git
packages  fakeroot                        fakeroot
packages  vagrant                         vagrant
'

PATH=$PATH:/usr/sbin:/sbin
missing=()
while read -r job proof package; do
	[[ -n $job && " $* " == *" $job "* && " ${missing[*]} " != *" $package "* ]] || continue
	[[ $proof == /* && -e $proof ]] || command -v "$proof" >/dev/null || missing+=("$package")
done <<<"$packages"
((${#missing[@]})) || exit 0

if ! command -v apt-get >/dev/null; then
	echo "no apt-get here; install your system's equivalents of: ${missing[*]}" >&2
	exit 1
fi
if ((EUID != 0)); then
	echo "using sudo to install: ${missing[*]}" >&2
	exec sudo env PATH="$PATH" "$0" "$@"
fi
echo "installing with apt-get: ${missing[*]}" >&2

# Tests start their own servers, so the packages' services must run neither now nor at boot.
policy=/usr/sbin/policy-rc.d
if [[ ! -e $policy && ! -L $policy ]]; then
	trap 'rm -f "$policy"' EXIT
	printf '#!/bin/sh\nexit 101\n' >"$policy"
	chmod +x "$policy"
fi
export DEBIAN_FRONTEND=noninteractive
apt-get -qq update || echo "apt-get update failed; trying the package lists at hand" >&2
apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends "${missing[@]}" >/dev/null
if command -v systemctl >/dev/null; then
	dpkg -L "${missing[@]}" | sed -nE 's,^.*/systemd/system/([^/@]+\.(service|socket))$,\1,p' |
		xargs -r systemctl --quiet disable
fi
