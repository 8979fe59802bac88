package wire_test

import (
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/test/rig"
)

const harshest = `deny: [0.0.0.0/0, "::/0"]
rules: [{name: all, per_source: {rate: 1/hour, burst: 1}, total: {rate: 1/hour, burst: 1}}]`

// resolves has one end forget the other's link address and ask for it again.
func resolves(t *testing.T, from, to testbed.End, f family) bool {
	target := to.Address(f.flooder)
	for _, end := range []testbed.End{from, to} {
		rig.Run(t, end.Namespace, "ip", "neighbour", "flush", "dev", end.Name)
	}
	kerneltest.Must(t, from.Do(func() error {
		conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(target, frame.DefaultPort)))
		if err != nil {
			return err
		}
		defer conn.Close()
		_, err = conn.Write(nil)
		return err
	}))
	// The kernel asks again after a second, so the first question must get its answer.
	for end := time.Now().Add(900 * time.Millisecond); time.Now().Before(end); time.Sleep(time.Millisecond) {
		neighbours, err := from.Netlink.NeighList(from.Index, netlink.FAMILY_ALL)
		kerneltest.Must(t, err)
		if slices.ContainsFunc(neighbours, func(n netlink.Neigh) bool {
			return n.IP.Equal(target.AsSlice()) && n.State == netlink.NUD_REACHABLE
		}) {
			return true
		}
	}
	return false
}

func TestNeighboursResolveUnderTheHarshestPolicy(t *testing.T) {
	forged := func(f family, spec frame.Spec) testbed.Stream {
		return testbed.Stream{Frame: spec, Sources: testbed.Scatter(f.forged), Rate: 200_000}
	}
	floods := []struct {
		rule     string
		stream   testbed.Stream
		resolves []family
	}{
		{"weir:deny", forged(ipv4, frame.Spec{}), families},
		{"weir:dhcp", forged(ipv4, frame.Spec{SrcPort: 67, DstPort: 68}), families},
		{"weir:too-big", forged(ipv6, frame.Spec{Protocol: frame.ICMP, ICMPType: 2}), families},
		{"weir:neighbour-discovery", forged(ipv6, frame.Spec{Protocol: frame.ICMP, ICMPType: 136, HopLimit: 255}), []family{ipv4}},
	}
	for _, mode := range rig.Modes {
		t.Run(string(mode), func(t *testing.T) {
			pair := kerneltest.PairWith(t, testbed.PairOptions{DynamicNeighbours: true})
			received := kerneltest.Sink(t, pair.Host.Namespace)
			// With the port closed the host would answer the flood, and so ask for the client's address first.
			dhcpClient, err := pair.Host.NewSink(68)
			kerneltest.Must(t, err)
			defer dhcpClient.Close()
			limiter := rig.Protect(t, pair, mode, harshest)
			for _, flood := range floods {
				stop := start(t, pair, flood.stream)
				kerneltest.Eventually(t, flood.rule+" to drop", func() bool { return limiter.Rule(flood.rule).Dropped.Packets > 0 })
				time.Sleep(100 * time.Millisecond) // until the flood is well past its burst
				for _, f := range flood.resolves {
					if !resolves(t, pair.Client, pair.Host, f) || !resolves(t, pair.Host, pair.Client, f) {
						t.Errorf("%s did not resolve while %s was flooded", f.name, flood.rule)
					}
				}
				if sent := stop()[0]; flood.rule != "weir:deny" {
					wantHeld(t, flood.rule, limiter.Rule(flood.rule).Passed.Packets, bucket{10_000, 10_000}, sent)
				}
				if mode != loader.Native {
					break
				}
			}
			if got := received(testbed.Others); got != 0 {
				t.Errorf("%d denied packets got through", got)
			}
		})
	}
}
