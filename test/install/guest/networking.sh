#!/bin/bash
# Makes enp0s5 the protected card, and gives enp0s6 to a client with two addresses.
set -euo pipefail

udevadm wait --timeout=60 /sys/class/net/enp0s{5,6}
tc filter show dev enp0s5 ingress >/run/filters-before-the-network
ip netns add client
ip -batch - <<END
link set enp0s6 netns client
address add 192.0.2.1/24 dev enp0s5
link set enp0s5 up
link set lo up
END
ip -n client -batch - <<END
address add 192.0.2.10/24 dev enp0s6
address add 192.0.2.66/24 dev enp0s6
link set enp0s6 up
END
