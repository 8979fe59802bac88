// Package devices_test shows that packets are charged rightly on each kind of device. Its tests send
// few packets, so that they also run under emulation.
package devices_test

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/stats"
	"github.com/weir-xdp/weir/test/rig"
)

const (
	burst, excess = 10, 5
	// tenEach matches by port, so a misread packet and the kernel's own chatter both miss it.
	tenEach = "rules: [{name: all, match: {protocol: udp, port: 9000}, per_source: {rate: 1/hour, burst: 10}}]"
)

// sources returns n's own addresses: two of each family.
func sources(n uint64) []netip.Addr {
	v4, v6 := testbed.Scatter(testbed.Regulars4), testbed.Scatter(testbed.Regulars6)
	return []netip.Addr{v4(2 * n), v4(2*n + 1), v6(2 * n), v6(2*n + 1)}
}

func packets(totals stats.Totals) uint64 { return totals.Passed.Packets + totals.Dropped.Packets }

// settled returns what read gives once it has reached want, or when that has taken too long.
func settled(want uint64, read func() uint64) uint64 {
	for deadline := time.Now().Add(rig.Patience); read() < want && time.Now().Before(deadline); {
		time.Sleep(5 * time.Millisecond)
	}
	time.Sleep(10 * time.Millisecond) // for one too many
	return read()
}

// path is a way into a host that runs tenEach.
type path struct {
	limiter *rig.Limiter
	// send sends one packet, and returns its size as the limiter should count it.
	send func(from netip.Addr) int
	// received counts deliveries. It is nil if the host has nothing that takes such packets.
	received func(netip.Prefix) uint64
}

// wantBursts has each source go over its burst, and checks that each packet was charged to it once.
func (p path) wantBursts(t *testing.T, from []netip.Addr) {
	t.Helper()
	var delivered uint64
	if p.received != nil {
		delivered = p.received(testbed.Others) + uint64(burst*len(from))
	}
	want := p.limiter.Rule("all").Totals
	for _, source := range from {
		for _, verdict := range slices.Concat(
			slices.Repeat([]stats.Verdict{stats.Passed}, burst), slices.Repeat([]stats.Verdict{stats.Dropped}, excess)) {
			want.Add(verdict, stats.Count{Packets: 1, Bytes: uint64(p.send(source))})
		}
	}
	wantCounted(t, p.limiter, want)
	if p.received == nil {
		return
	}
	if got := settled(delivered, func() uint64 { return p.received(testbed.Others) }); got != delivered {
		t.Errorf("%d packets were delivered, want %d", got, delivered)
	}
}

func wantCounted(t *testing.T, limiter *rig.Limiter, want stats.Totals) {
	t.Helper()
	var got stats.Totals
	settled(packets(want), func() uint64 {
		got = limiter.Rule("all").Totals
		return packets(got)
	})
	t.Logf("passed %+v, dropped %+v", got.Passed, got.Dropped)
	if got != want {
		t.Errorf("want passed %+v, dropped %+v", want.Passed, want.Dropped)
	}
}

// frames returns a send function for a path that begins at the pair's client.
func frames(t *testing.T, pair *testbed.Pair, spec frame.Spec, wrap ...func([]byte) []byte) func(netip.Addr) int {
	sender, err := pair.Client.NewSender(pair.Client.Name)
	kerneltest.Must(t, err)
	t.Cleanup(sender.Close)
	return func(from netip.Addr) int {
		spec.Src = from
		bytes := pair.ToHost(spec).Bytes()
		for _, f := range wrap {
			bytes = f(bytes)
		}
		_, err := sender.Send(bytes)
		kerneltest.Must(t, err)
		return len(bytes)
	}
}

// ip runs each command through ip(8).
func ip(t *testing.T, namespace *testbed.Namespace, commands ...string) {
	t.Helper()
	for _, command := range commands {
		rig.Run(t, namespace, "ip", strings.Fields(command)...)
	}
}

// raise brings a device up to take packets from any source.
func raise(t *testing.T, namespace *testbed.Namespace, device string, addresses ...netip.Addr) {
	t.Helper()
	for _, name := range []string{"all", device} {
		kerneltest.Must(t, namespace.Sysctl("ipv4/conf/"+name+"/rp_filter", "0"))
	}
	ip(t, namespace, "link set "+device+" up")
	for _, addr := range addresses {
		end := testbed.End{Namespace: namespace, Name: device}
		kerneltest.Must(t, end.AddAddress(testbed.Only(addr)))
	}
}

func modeOf(limiter *rig.Limiter, device string) loader.Mode {
	for _, i := range limiter.Snapshot().Interfaces {
		if i.Name == device {
			return loader.Mode(i.Mode)
		}
	}
	return ""
}

func wantMode(t *testing.T, limiter *rig.Limiter, device string, want loader.Mode) {
	t.Helper()
	if got := modeOf(limiter, device); got != want {
		t.Errorf("%s is in mode %q, want %s; the notes were %q", device, got, want, limiter.Notes)
	}
}

func inModes(t *testing.T, modes []loader.Mode, test func(*testing.T, loader.Mode)) {
	for _, mode := range modes {
		t.Run(string(mode), func(t *testing.T) { test(t, mode) })
	}
}
