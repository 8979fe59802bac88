package fleet_test

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"github.com/weir-xdp/weir/internal/fleet/fleettest"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
)

// cpu returns the CPU seconds of weir serve and its children.
func (h *host) cpu() (seconds float64) {
	parent, err := procfs.NewProc(h.server.Process.Pid)
	kerneltest.Must(h.t, err)
	for _, process := range append(slices.Collect(maps.Values(h.server.Children())), parent) {
		stat, err := process.Stat()
		kerneltest.Must(h.t, err)
		seconds += stat.CPUTime()
	}
	return seconds
}

// BenchmarkHeavySources reports the cost of weir serve on one host, and of the store, while sources
// send at more than their limit to one host, or to two, where each must be held to a share.
func BenchmarkHeavySources(b *testing.B) {
	for _, c := range []struct{ sources, hosts int }{{0, 1}, {1000, 2}, {10000, 1}, {10000, 2}} {
		b.Run(fmt.Sprintf("sources=%d/hosts=%d", c.sources, c.hosts), func(b *testing.B) {
			const settle, measured = 4 * time.Second, 5 * time.Second
			store := fleettest.StartRedis(b)
			var hosts fleet
			var p plan
			for i := range c.hosts {
				hosts = append(hosts, newHost(b, store, uint8(i+1), "rules: [{name: udp, scope: fleet, per_source: {rate: 10/s}}]"))
				hosts[i].serve()
				if c.sources > 0 {
					p[i] = append(p[i], testbed.Clients(testbed.Regulars4, c.sources, 12, settle+measured))
				}
			}
			hosts.awaitAll()
			for b.Loop() {
				hosts.send(&p, func() {
					time.Sleep(settle)
					load, before, passed, began := store.Meter(), hosts[0].cpu(), hosts.others(), time.Now()
					time.Sleep(measured / 2)
					status := hosts[0].status()
					time.Sleep(measured/2 - 200*time.Millisecond)
					took := time.Since(began).Seconds()
					cpu, bytes := load()
					b.ReportMetric(100*(hosts[0].cpu()-before)/took, "host-%core")
					b.ReportMetric(100*cpu.Seconds()/took, "store-%core")
					b.ReportMetric(bytes/1000/took, "store-kB/s")
					b.ReportMetric(float64(status.Heavy), "heavy")
					b.ReportMetric(float64(status.Limited), "limited")
					b.ReportMetric(float64(hosts.others()-passed)/took/float64(10*max(c.sources, 1)), "limits")
				})
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}

func (f fleet) others() (total uint64) {
	for _, h := range f {
		total += h.received(testbed.Others)
	}
	return total
}
