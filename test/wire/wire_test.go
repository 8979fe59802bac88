// Package wire_test shows the limiter's promises with real packets on veth pairs.
package wire_test

import (
	"context"
	"fmt"
	"math"
	"net"
	"net/netip"
	"os"
	"regexp"
	"runtime"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/test/rig"
)

func TestMain(m *testing.M) {
	// Floods hold a thread each. With spare ones, the kernel keeps paced streams on time beside them.
	runtime.GOMAXPROCS(runtime.NumCPU() + 8)
	os.Exit(m.Run())
}

// twoTicks is the slack that the promises allow the clock, at the slowest tick that Linux has.
const twoTicks = 20 * time.Millisecond

// family holds address ranges that do not overlap.
type family struct {
	name                        string
	cpu                         testbed.CPU // for its flood, when both families run at once
	forged, regulars, newcomers netip.Prefix
	subnet                      netip.Prefix // one per_subnet bucket
	flooder                     netip.Addr   // in subnet
	neighbours                  netip.Prefix // in subnet, without the flooder
}

var families = []family{{
	name: "IPv4", cpu: testbed.OnCPU(0), forged: testbed.Forged4, regulars: testbed.Regulars4,
	newcomers:  netip.MustParsePrefix("198.18.0.0/15"),
	subnet:     netip.MustParsePrefix("203.0.113.0/24"),
	flooder:    netip.MustParseAddr("203.0.113.7"),
	neighbours: netip.MustParsePrefix("203.0.113.128/25"),
}, {
	name: "IPv6", cpu: testbed.OnCPU(1), forged: testbed.Forged6, regulars: testbed.Regulars6,
	newcomers:  netip.MustParsePrefix("fd18::/16"),
	subnet:     netip.MustParsePrefix("2001:2::/48"),
	flooder:    netip.MustParseAddr("2001:2:0:7::7"),
	neighbours: netip.MustParsePrefix("2001:2:0:8000::/49"),
}}

var ipv4, ipv6 = families[0], families[1]

// bothFamilies runs a test for each family at once.
func bothFamilies(t *testing.T, test func(*testing.T, family)) {
	for _, f := range families {
		t.Run(f.name, func(t *testing.T) {
			t.Parallel()
			test(t, f)
		})
	}
}

// eachFamily runs a test for one family and then the other.
func eachFamily(t *testing.T, test func(*testing.T, family)) {
	for _, f := range families {
		t.Run(f.name, func(t *testing.T) { test(t, f) })
	}
}

// flood is as fast as the family's CPU can send.
func (f family) flood(sources testbed.Sources, duration time.Duration) testbed.Stream {
	return testbed.Stream{Sources: sources, Duration: duration, CPU: f.cpu}
}

// onTwoCPUs returns two copies of a stream.
func onTwoCPUs(stream testbed.Stream) []testbed.Stream {
	second := stream
	stream.CPU, second.CPU = testbed.OnCPU(0), testbed.OnCPU(1)
	return []testbed.Stream{stream, second}
}

// start sends streams until the function that it returns is called.
func start(tb testing.TB, pair *testbed.Pair, streams ...testbed.Stream) (stop func() []testbed.Result) {
	tb.Helper()
	for i := range streams {
		streams[i].Duration = testbed.MaxDuration
	}
	ctx, cancel := context.WithCancel(tb.Context())
	var results []testbed.Result
	var running sync.WaitGroup
	running.Go(func() {
		var err error
		if results, err = pair.Run(ctx, streams...); ctx.Err() == nil {
			tb.Errorf("the streams ended early: %v", err)
		}
	})
	stop = func() []testbed.Result {
		cancel()
		running.Wait()
		return results
	}
	tb.Cleanup(func() { stop() })
	return stop
}

// bucket is a limit as a test expects it to behave.
type bucket struct{ rate, burst float64 }

func (b bucket) String() string { return fmt.Sprintf("{rate: %.0f/s, burst: %.0f}", b.rate, b.burst) }

func (b bucket) allowance(span time.Duration) float64 { return b.burst + b.rate*span.Seconds() }

// wantHeld checks that a flood went over the limit, and that no more than the limit got through.
func wantHeld(t *testing.T, what string, got uint64, limit bucket, flood testbed.Result) {
	t.Helper()
	most := limit.allowance(flood.Span() + twoTicks)
	t.Logf("%s: %d of %d passed in %.2f s, %.4f of the allowance",
		what, got, flood.Sent, flood.Span().Seconds(), float64(got)/limit.allowance(flood.Span()))
	if float64(flood.Sent) <= most {
		t.Errorf("%s: %d packets are no flood against an allowance of %.0f", what, flood.Sent, most)
	}
	if float64(got) > most {
		t.Errorf("%s: %d passed, want at most %.0f", what, got, most)
	}
}

func wantNear(t *testing.T, what string, got, want, tolerance float64) {
	t.Helper()
	t.Logf("%s: %.0f, %.4f of %.0f", what, got, got/want, want)
	if math.Abs(got/want-1) > tolerance {
		t.Errorf("%s: want %.0f to within %g%%", what, want, 100*tolerance)
	}
}

// wantShare checks that at least a share of what was sent got through.
func wantShare(t *testing.T, what string, got, sent uint64, share float64) {
	t.Helper()
	t.Logf("%s: %d of %d, %.2f%%", what, got, sent, 100*float64(got)/float64(sent))
	if sent == 0 || got > sent || float64(got) < share*float64(sent) {
		t.Errorf("%s: want at least %g%%", what, 100*share)
	}
}

var counterValue = regexp.MustCompile(`packets (\d+)`)

// netfilterCount counts the packets of any protocol that get past the limiter from some sources.
func netfilterCount(t *testing.T, namespace *testbed.Namespace, from netip.Prefix) func() uint64 {
	t.Helper()
	table, protocol := fmt.Sprintf("from%x", from.Addr().AsSlice()), "ip6"
	if from.Addr().Is4() {
		protocol = "ip"
	}
	rig.Run(t, namespace, "nft", fmt.Sprintf(
		"table inet %s { chain count { type filter hook prerouting priority -500; %s saddr %s counter; }; }",
		table, protocol, from))
	return func() uint64 {
		t.Helper()
		listing := rig.Run(t, namespace, "nft", "list table inet "+table)
		count, err := strconv.ParseUint(counterValue.FindStringSubmatch(listing)[1], 10, 64)
		kerneltest.Must(t, err)
		return count
	}
}

// connect returns both ends of a TCP connection that lasts for the test.
func connect(t *testing.T, from *testbed.Namespace, to testbed.End, f family) (dialled, accepted net.Conn) {
	t.Helper()
	dialled, accepted, err := rig.Connect(from, to.Namespace, netip.AddrPortFrom(to.Address(f.flooder), servicePort))
	kerneltest.Must(t, err)
	t.Cleanup(func() { _, _ = dialled.Close(), accepted.Close() })
	return dialled, accepted
}

// send sends n copies of a frame to the host.
func send(t *testing.T, pair *testbed.Pair, n uint64, spec frame.Spec) {
	t.Helper()
	_, err := pair.Run(t.Context(), testbed.Stream{Frame: spec, Count: n})
	kerneltest.Must(t, err)
}

func port(addr net.Addr) uint16 { return netip.MustParseAddrPort(addr.String()).Port() }
