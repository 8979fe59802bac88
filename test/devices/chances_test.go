package devices_test

import (
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/stats"
	"github.com/weir-xdp/weir/test/rig"
)

// Socket and conntrack lookups differ between kernels, and so does what a verifier makes of a
// policy that uses everything.
func TestSecondChancesUnderAPolicyWithEveryLimit(t *testing.T) {
	text := `deny: [192.0.2.0/24]
rules:
  - {name: syn, match: {syn: true}}
  - name: all
    match: {protocol: tcp, length: 0-1500, from: 10.0.0.0/8, to: 10.0.0.0/8, port: 1-65535, source_port: 1-65535}
    scope: fleet
    per_source: {rate: 1/hour, burst: 1, bandwidth: 1Gbit/s}
    per_subnet: {rate: 1000/s, burst: 100}
    total: {rate: 7000/s, bandwidth: 1Gbit/s}
    established: {rate: 1000/s}
    ban: {after: 1h, for: 1h}`
	for port := range 64 {
		text += fmt.Sprintf("\n  - {name: udp %d, match: {protocol: udp, port: %[1]d}}", port+1)
	}
	inModes(t, []loader.Mode{loader.Native, loader.TC}, func(t *testing.T, mode loader.Mode) {
		pair := kerneltest.Pair(t)
		host, client := pair.Host.Namespace, pair.Client.Namespace
		inside, err := testbed.Connect(kerneltest.Namespace(t), host, 1, testbed.PairOptions{})
		kerneltest.Must(t, errors.Join(err, host.Sysctl("ipv4/conf/host0/forwarding", "1"), host.Sysctl("ipv4/conf/client1/forwarding", "1")))
		rig.Run(t, host, "nft", "table ip nat { chain out { type nat hook postrouting priority srcnat; oifname host0 masquerade; }; }")
		limiter := rig.Protect(t, pair, mode, text)

		// The first handshake takes the client's only token.
		for i, c := range []struct {
			from, server *testbed.Namespace
			to           netip.Addr
			reason       stats.Reason
		}{
			{client, host, pair.Host.IPv4, stats.Established},
			{host, client, pair.Client.IPv4, stats.Reply},
			{inside.Host.Namespace, client, pair.Client.IPv4, stats.Reply},
		} {
			t.Run(fmt.Sprint(i, " ", c.reason), func(t *testing.T) {
				before := limiter.Packets(c.reason)
				near, far, err := rig.Connect(c.from, c.server, netip.AddrPortFrom(c.to, uint16(80+i)))
				kerneltest.Must(t, err)
				defer near.Close()
				defer far.Close()
				if c.from == client {
					near, far = far, near
				}
				_, writeErr := far.Write([]byte{1})
				deadlineErr := near.SetReadDeadline(time.Now().Add(rig.Patience))
				_, readErr := near.Read(make([]byte, 1))
				kerneltest.Must(t, errors.Join(writeErr, deadlineErr, readErr))
				if limiter.Packets(c.reason) == before {
					t.Errorf("nothing passed as %s: %+v", c.reason, limiter.Rule("all").Outcomes)
				}
			})
		}
	})
}
