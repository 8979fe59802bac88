// Package fleet_test runs three hosts, each with the real weir serve, against a real redis-server.
package fleet_test

import (
	"fmt"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/fleet/fleettest"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/stats"
	"github.com/weir-xdp/weir/test/serve/servetest"
	"github.com/weir-xdp/weir/test/weirtest"
)

func TestMain(m *testing.M) { weirtest.Main(m) }

const (
	limit       = 400 // packets a second, and the burst
	smallTables = "tables: {sources: 16384}\n"
	onePolicy   = smallTables + "rules: [{name: udp, scope: fleet, per_source: {rate: 400/s}}]\n"
)

// host is a protected host with one wire to its clients and another to the store.
type host struct {
	*weirtest.Weir

	t        testing.TB
	traffic  *testbed.Pair
	toStore  *testbed.Pair
	server   *servetest.Server
	received func(netip.Prefix) uint64
}

func newHost(tb testing.TB, store *fleettest.Redis, number uint8, policy string, sources ...netip.Addr) *host {
	tb.Helper()
	h := &host{t: tb, traffic: kerneltest.Pair(tb)}
	var err error
	h.toStore, err = testbed.Connect(h.traffic.Host.Namespace, store.Namespace, number, testbed.PairOptions{})
	kerneltest.Must(tb, err)
	var classes []netip.Prefix
	for _, source := range sources {
		classes = append(classes, testbed.Only(source))
	}
	h.Weir, h.received = weirtest.In(tb, h.traffic.Host.Namespace), kerneltest.Sink(tb, h.traffic.Host.Namespace, classes...)
	h.Must("attach", h.traffic.Host.Name, "-f", weirtest.File(tb, "policy.yaml", policy))
	return h
}

func (h *host) url() string { return "redis://" + h.toStore.Client.IPv4.String() }

func (h *host) serve(args ...string) {
	h.t.Helper()
	h.server = servetest.Start(h.t, h.traffic.Host.Namespace, h.Command(append([]string{"serve", "--fleet", h.url()}, args...)...))
}

func (h *host) status() stats.Fleet {
	h.t.Helper()
	var status struct{ Fleet stats.Fleet }
	h.JSON(&status, "status", "--json", "--sample", "0")
	return status.Fleet
}

func (h *host) await(what string, holds func(stats.Fleet) bool) {
	h.t.Helper()
	kerneltest.Eventually(h.t, what, func() bool { return holds(h.status()) })
}

func (h *host) awaitMembers(n int) {
	h.t.Helper()
	h.await(fmt.Sprint(n, " members"), func(f stats.Fleet) bool { return f.Synced && f.Members == n })
}

type fleet []*host

func newFleet(t *testing.T, policy string, sources ...netip.Addr) (fleet, *fleettest.Redis) {
	t.Helper()
	store := fleettest.StartRedis(t)
	var hosts fleet
	for number := range uint8(3) {
		h := newHost(t, store, number+1, policy, sources...)
		h.serve()
		hosts = append(hosts, h)
	}
	hosts.awaitAll()
	return hosts, store
}

func (f fleet) awaitAll() {
	for _, h := range f {
		h.awaitMembers(len(f))
	}
}

func (f fleet) received(source netip.Addr) (total uint64) {
	for _, h := range f {
		total += h.received(testbed.Only(source))
	}
	return total
}

// plan is the streams that go to each host.
type plan [3][]testbed.Stream

func (p *plan) spread(source netip.Addr, length time.Duration, rates ...float64) {
	for i, rate := range rates {
		if rate > 0 {
			p[i] = append(p[i], testbed.Stream{Sources: testbed.One(source), Rate: rate, Duration: length})
		}
	}
}

// hop sends to one host after another.
func (p *plan) hop(source netip.Addr, length, stay time.Duration, rate float64) {
	for i := range int(length / stay) {
		p[i%3] = append(p[i%3], testbed.Stream{Sources: testbed.One(source), Rate: rate, Duration: stay, Delay: time.Duration(i) * stay})
	}
}

// send runs a plan, and meanwhile a function. It returns the packets sent by each source.
func (f fleet) send(p *plan, meanwhile func()) map[netip.Addr]uint64 {
	var senders sync.WaitGroup
	var results [len(p)][]testbed.Result
	for i, h := range f {
		senders.Go(func() {
			var err error
			if results[i], err = h.traffic.Run(h.t.Context(), p[i]...); err != nil {
				h.t.Error(err)
			}
		})
	}
	defer senders.Wait() // also when meanwhile ends the test
	meanwhile()
	senders.Wait()
	sent := map[netip.Addr]uint64{}
	for i := range results {
		for j, result := range results[i] {
			sent[p[i][j].Sources(0)] += result.Sent
		}
	}
	return sent
}

// rates returns the packets a second that arrive from each source over a length of time.
func (f fleet) rates(length time.Duration, sources ...netip.Addr) map[netip.Addr]float64 {
	rates, began := map[netip.Addr]float64{}, time.Now()
	for _, source := range sources {
		rates[source] = float64(f.received(source))
	}
	time.Sleep(length)
	length = time.Since(began)
	for _, source := range sources {
		rates[source] = (float64(f.received(source)) - rates[source]) / length.Seconds()
	}
	return rates
}

func addr(text string) netip.Addr { return netip.MustParseAddr(text) }
