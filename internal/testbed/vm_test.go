//go:build vm

package testbed_test

import (
	"strings"
	"testing"

	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
)

func TestVirtioCardsCarryTrafficForEachTestInTurn(t *testing.T) {
	for range 2 {
		pair := kerneltest.VirtioPair(t)
		passAll(t, pair.Host)
		received := kerneltest.Sink(t, pair.Host.Namespace, testbed.Forged6)
		kerneltest.Run(t, pair,
			testbed.Stream{Rate: 1000, Count: 200},
			testbed.Stream{Rate: 1000, Count: 100, Sources: testbed.Scatter(testbed.Forged6)})
		kerneltest.Must(t, pair.Settle())
		if v4, v6 := received(testbed.Others), received(testbed.Forged6); v4 != 200 || v6 != 100 {
			t.Errorf("received %d of 200 IPv4 packets and %d of 100 IPv6 packets", v4, v6)
		}
	}
}

func TestGuestHasItsDevicesAndPrograms(t *testing.T) {
	host := kerneltest.Pair(t).Host
	for _, command := range []string{
		"ip link add link host0 name vlan7 type vlan id 7",
		"ip link add bond0 type bond",
		"ip link add br0 type bridge",
		"ip link add wg0 type wireguard",
		"ip tuntap add tun0 mode tun",
		"tc qdisc add dev host0 clsact",
		"nft add table ip t ; add chain ip t c { type nat hook prerouting priority 0 ; } ; add rule ip t c ct state new dnat to 10.200.0.9",
	} {
		words := strings.Fields(command)
		if out, err := host.Command(t.Context(), words[0], words[1:]...).CombinedOutput(); err != nil {
			t.Errorf("%s: %v\n%s", command, err, out)
		}
	}
}
