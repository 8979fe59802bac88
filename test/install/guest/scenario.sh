#!/bin/bash
# Runs in the guest at each of its three boots. Whether weir is limiting is judged on the wire, by
# whether a banned address gets an answer.
set -euo pipefail
# shellcheck source=test/install/assert.sh
source /test/assert.sh

card=enp0s5 good=192.0.2.10 banned=192.0.2.66

ping_from() { ip netns exec client ping -n -I "$1" "${@:2}" "${1%.*}.1"; }
answered() { must ping_from "$1" -c 1 -w 20; }
unanswered() { shows ' 0 received' eval "ping_from $1 -c 3 -i 0.1 -W 0.5 || true"; }
protected() { answered "$good" && unanswered "$banned"; }
status() { weir status --json --sample 0; }
program() { ip link show "$card" | grep -o 'prog/xdp id [0-9]*'; }
scrape() { busybox wget -qO- http://127.0.0.1:9464/metrics; }
write_policy() { echo "rules: [{name: $1, per_source: {rate: ${2:-1000/s}}}]" >/etc/weir/policy.yaml; }

# Leaves a process that looks as an SSH session does.
log_in_from() {
	cp /bin/dash /run/sshd
	/run/sshd -c "SSH_CONNECTION='$1 50000 192.0.2.1 22' sleep 600; true" &
}

# without_a_gap COMMAND...: the command replaces the program, and no banned packet gets in meanwhile.
without_a_gap() {
	local before pinger
	before=$(program)
	ip netns exec client ping -n -q -I "$banned" -i 0.02 -w 120 192.0.2.1 >/run/pings &
	pinger=$!
	must "$@"
	kill -INT "$pinger"
	wait "$pinger" || true
	shows '^[1-9][0-9]* packets transmitted, 0 received' cat /run/pings
	lacks "^$before\$" program
}

# A veth that is configured only once weir is on it, with an MTU that a plain native program rules out.
make_late0() {
	must ip link add late0 type veth peer late1 netns client
	soon shows weir tc filter show dev late0 ingress
	must ip -n client -batch - <<<$'address add 198.51.100.10/24 dev late1\naddress add 198.51.100.66/24 dev late1\nlink set late1 mtu 9000 up'
	must ip -batch - <<<$'address add 198.51.100.1/24 dev late0\nlink set late0 mtu 9000 up'
	soon shows 'prog/xdp' ip link show late0
	answered 198.51.100.10
	unanswered 198.51.100.66
}

first_boot() {
	step "installing starts nothing"
	must dpkg -i /test/1.0.0.deb
	must_fail systemctl is-enabled weir weir-serve
	must_fail systemctl is-active weir weir-serve
	must_fail program
	must_fail systemctl start weir
	soon shows 'lists no interface' journalctl -u weir

	step "enable"
	printf '%s\n' "$card" late0 bond7 >>/etc/weir/interfaces
	write_policy first
	answered "$banned"
	must systemctl enable --now weir weir-serve
	must weir ban "$banned" 198.51.100.66
	protected
	shows '^weir_packets_total\{.*rule="first"' scrape

	step "reload"
	write_policy second
	without_a_gap systemctl reload weir
	shows 'name: second' weir show

	step "a bad policy changes nothing"
	write_policy bad 100
	must_fail systemctl reload weir
	must_fail systemctl restart weir
	shows 'name: second' weir show
	protected
	write_policy second
	must systemctl start weir

	step "restart"
	without_a_gap systemctl restart weir

	step "an upgrade keeps the running policy"
	write_policy third
	without_a_gap dpkg -i /test/1.0.1.deb
	shows 'name: second' weir show
	soon shows 'version="1.0.1"' scrape
}

second_boot() {
	step "attached before the network, with the saved bans"
	shows weir cat /run/filters-before-the-network
	protected
	soon shows ' xdp ' ip link show "$card"
	shows '"conntrack": true' status
	shows 'name: third' weir show
	shows '^weir_packets_total\{.*rule="third"' scrape

	step "a late interface, and a recreated one"
	make_late0
	must ip link del late0
	make_late0

	step "a bond that gets its name late still takes any port"
	must ip link add unnamed type bond
	must udevadm settle
	must ip link set unnamed name bond7
	soon shows weir tc filter show dev bond7 ingress
	must ip link add port0 type veth peer port1
	must ip link add port2 link port0 type macvlan
	must ip link set port2 master bond7

	step "a reload lets go of what is no longer listed"
	sed -i '/^late0/d; /^bond7/d' /etc/weir/interfaces
	must systemctl reload weir
	answered 198.51.100.66
	protected

	step "an unconfirmed policy rolls back, though its login has been killed"
	must systemd-run --quiet --unit=login -p Type=oneshot -p KillSignal=SIGKILL weir apply --rate 5000/s --confirm 5s
	soon shows 'name: third' weir show
	lacks . systemctl --failed --no-legend

	step "the hardened serve can join a fleet"
	must systemd-run --quiet -p Type=notify redis-server --bind 127.0.0.1 --save '' --supervised systemd
	echo WEIR_FLEET_URL=redis://127.0.0.1 >/etc/weir/serve.env
	must systemctl restart weir-serve
	log_in_from 192.0.2.11
	soon shows '^weir_fleet_synced 1' scrape
	must weir ban --fleet "$good" 192.0.2.11
	soon unanswered "$good"
	soon shows '^weir_fleet_refused_bans 1' scrape
	rm /etc/weir/serve.env

	step "stop detaches"
	must systemctl stop weir
	answered "$banned"
	must test ! -e /run/weir/listed
	write_policy bad 100
}

third_boot() {
	step "a bad policy at boot fails loudly, and leaves the host reachable"
	shows 'weir.service' systemctl --failed
	shows 'policy.yaml:1:.*no unit' journalctl -b -u weir
	answered "$good"

	step "removing the deb detaches"
	write_policy fourth
	must systemctl start weir
	protected
	must dpkg -r weir
	answered "$banned"
	must_fail scrape
	lacks weir ls -R /etc/systemd/system
	must test -s /var/lib/weir/bans

	step "the rpm: install, upgrade and remove"
	must rpm -i --nodeps /test/1.0.0.rpm
	must_fail program
	must systemctl enable --now weir
	without_a_gap rpm -U --nodeps /test/1.0.1.rpm
	must systemctl is-enabled weir
	must rpm -e weir
	answered "$banned"

	step "purging the deb removes the bans"
	must dpkg -P weir
	must test ! -e /var/lib/weir
}

give_up() {
	journalctl -b --no-pager -n 60 -o short-monotonic
	systemctl --force poweroff
}

trap give_up EXIT
echo >>/test/boots
boot=$(wc -l </test/boots)
echo "== boot $boot"
case $boot in
1) first_boot ;;
2) second_boot ;;
*) third_boot ;;
esac
trap - EXIT
journalctl -b --no-pager -o short-monotonic >/dev/console
echo "boot $boot passed"
systemctl --no-block start reboot.target
