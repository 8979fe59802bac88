package fleet_test

import (
	"maps"
	"math"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/stats"
	"github.com/weir-xdp/weir/test/weirtest"
)

func TestOneLimitAcrossThreeHosts(t *testing.T) {
	const length = 5500 * time.Millisecond
	flooders := map[netip.Addr][]float64{
		addr("203.0.113.1"):   {3 * limit, 3 * limit, 3 * limit},
		addr("203.0.113.2"):   {9 * limit, 0.9 * limit, 0.1 * limit},
		addr("203.0.113.3"):   {0.95 * limit, 0.95 * limit, 0.95 * limit},
		addr("203.0.113.4"):   {3 * limit},
		addr("2001:db8:1::1"): {2 * limit, 2 * limit, 2 * limit},
		addr("192.0.2.1"):     {2 * limit, 2 * limit, 2 * limit}, // under the rule for bytes
	}
	even, hopping, bursting := addr("198.51.100.1"), addr("198.51.100.2"), addr("198.51.100.3")
	heavy := slices.Collect(maps.Keys(flooders))
	hosts, store := newFleet(t, smallTables+`rules:
- {name: "by: bytes", scope: fleet, match: {from: [192.0.2.1]}, per_source: {bandwidth: 25600B/s, bandwidth_burst: 25600B}}
- {name: udp, scope: fleet, per_source: {rate: 400/s}}
`, append(heavy, even, hopping, bursting)...)

	var p plan
	for source, rates := range flooders {
		p.spread(source, length, rates...)
	}
	p.spread(even, length, 0.32*limit, 0.32*limit, 0.32*limit)
	p.hop(hopping, length, 500*time.Millisecond, 0.96*limit)
	p.spread(bursting, length, 0, 0.45*limit, 0.45*limit)
	p[0] = append(p[0], testbed.Stream{Sources: testbed.One(bursting), Count: 0.95 * limit})
	sent := hosts.send(&p, func() {
		time.Sleep(2 * time.Second)
		for source, rate := range hosts.rates(3*time.Second, heavy...) {
			t.Logf("offered %v: passed %.0f/s", flooders[source], rate)
			if math.Abs(rate/limit-1) > 0.1 {
				t.Errorf("%s offered %v and got %.0f/s of a limit of %d/s", source, flooders[source], rate, limit)
			}
		}
	})
	for _, good := range []netip.Addr{even, hopping, bursting} {
		if got := hosts.received(good); got != sent[good] || got < 4*limit {
			t.Errorf("%s is within its limit, and got %d of %d through", good, got, sent[good])
		}
	}

	hosts[0].Must("ban", "--fleet", "198.18.0.1")
	hosts[0].Must("ban", "--fleet", "198.18.0.2", "--for", "1h")
	hosts[0].Must("unban", "--fleet", "198.18.0.3")
	for _, key := range store.Keys("*") {
		if lasts := store.Do("TTL", key) == int64(-1); lasts != (key == "weir:default:ban:198.18.0.1/32") {
			t.Errorf("%s has a TTL of %v", key, store.Do("TTL", key))
		}
	}
}

func TestForgedAndLightSourcesNeverReachTheStore(t *testing.T) {
	t.Parallel()
	hosts, store := newFleet(t, onePolicy)
	hosts[0].Must("apply", "-f", weirtest.File(t, "policy.yaml", strings.Replace(onePolicy, "400/s", "1000/s", 1)))
	kerneltest.Run(t, hosts[0].traffic,
		testbed.Stream{Sources: testbed.Scatter(testbed.Forged4), Rate: 30000, Duration: 2 * time.Second},
		testbed.Clients(testbed.Regulars4, 500, 2, 2*time.Second),
		testbed.Stream{Sources: testbed.One(addr("203.0.113.1")), Rate: 2000, Duration: 2 * time.Second})
	if keys := store.Keys("*:use:*"); !slices.Equal(keys, []string{"weir:default:use:udp:packets:203.0.113.1/32"}) {
		t.Errorf("the store holds %d sources: %.5q", len(keys), keys)
	}
}

func TestFaultsNeitherBlockNorLift(t *testing.T) {
	t.Parallel()
	flooder, good := addr("203.0.113.1"), addr("198.51.100.1")
	hosts, store := newFleet(t, onePolicy, flooder, good)
	wire, err := hosts[2].toStore.Client.Link()
	kerneltest.Must(t, err)

	for _, fault := range []struct {
		name         string
		begin, end   func()
		localLimited float64 // how many limits the flooder gets meanwhile
	}{
		{"store restart", store.Kill, store.Start, 3},
		{"stalled store", func() { store.Signal(syscall.SIGSTOP) }, func() { store.Signal(syscall.SIGCONT) }, 3},
		{
			"partition",
			func() { kerneltest.Must(t, store.Netlink.LinkSetDown(wire)) },
			func() { kerneltest.Must(t, store.Netlink.LinkSetUp(wire)) }, 2,
		},
		{"killed host", func() { hosts[2].server.Kill() }, func() { hosts[2].serve() }, 2},
	} {
		const length = 6 * time.Second
		var p plan
		p.spread(flooder, length, 2*limit, 2*limit, 2*limit)
		p.hop(good, length, 500*time.Millisecond, 0.9*limit)
		goodBefore := hosts.received(good)
		sent := hosts.send(&p, func() {
			time.Sleep(time.Second)
			fault.begin()
			time.Sleep(time.Second)
			rate := hosts.rates(1500*time.Millisecond, flooder)[flooder]
			if math.Abs(rate/limit/fault.localLimited-1) > 0.15 {
				t.Errorf("%s: the flooder got %.0f/s, want %v times %d/s", fault.name, rate, fault.localLimited, limit)
			}
			if status := hosts[2].Must("status", "--sample", "0").Stdout; !strings.Contains(status, "udp is running on its local limit") {
				t.Errorf("%s: status says\n%s", fault.name, status)
			}
			fault.end()
		})
		if got := hosts.received(good) - goodBefore; got != sent[good] {
			t.Errorf("%s: a source within its limit got %d of %d through", fault.name, got, sent[good])
		}
		hosts.awaitAll()
	}

	// The limit holds again, and goes on holding through a reload and an emptied store.
	var p plan
	p.spread(flooder, 5500*time.Millisecond, 2*limit, 2*limit, 2*limit)
	hosts[0].Must("detach")
	hosts[0].Must("attach", hosts[0].traffic.Host.Name, "-f", weirtest.File(t, "policy.yaml", onePolicy))
	hosts.send(&p, func() {
		time.Sleep(500 * time.Millisecond)
		store.Do("FLUSHALL")
		store.Do("SCRIPT", "FLUSH")
		time.Sleep(2500 * time.Millisecond)
		if rate := hosts.rates(2*time.Second, flooder)[flooder]; math.Abs(rate/limit-1) > 0.1 {
			t.Errorf("afterwards the flooder got %.0f/s of a limit of %d/s", rate, limit)
		}
	})
	hosts[0].await("the errors to be counted", func(f stats.Fleet) bool { return f.Errors > 0 && !f.Rules[0].LocalLimit })
	hosts[0].server.Await("fleet_recovered")
}
