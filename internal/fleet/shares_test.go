package fleet

import (
	"fmt"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
)

func atBothPaces(t *testing.T, limit string, test func(*testing.T, *simulation)) {
	for _, interval := range []time.Duration{tick, slowTick} {
		t.Run(fmt.Sprint(limit, " every ", interval), func(t *testing.T) {
			s := newSimulation(t, limit)
			s.interval = interval
			test(t, s)
		})
	}
}

func TestAFlooderGetsItsLimit(t *testing.T) {
	for _, c := range []struct {
		limit           string
		settle, measure time.Duration
	}{
		{"{rate: 1000/s}", 2 * time.Second, 2 * time.Second},
		{"{rate: 1000/s, burst: 2000}", 2 * time.Second, 2 * time.Second},
		{"{rate: 1000/s, burst: 20}", 2 * time.Second, 2 * time.Second},
		{"{rate: 100/s}", 2 * time.Second, 2 * time.Second},
		{"{rate: 10/s}", 2 * time.Second, 5 * time.Second},
		{"{rate: 5/10s, burst: 3}", 20 * time.Second, 80 * time.Second},
	} {
		atBothPaces(t, c.limit, func(t *testing.T, s *simulation) {
			s.restart(3, 1)
			offers := [][]float64{{5, 5, 5}, {9, 0.9, 0.1}, {45, 4.5, 0.5}, {0.95, 0.95, 0.95}, {5}}
			for source, offer := range offers {
				rates := slices.Clone(offer)
				for i := range rates {
					rates[i] *= s.real.Meters[0].Rate
				}
				s.offer(source, time.Hour, rates...)
			}
			s.run(c.settle)
			s.run(c.measure)
			for source, offer := range offers {
				share := float64(s.passed[source]) / c.measure.Seconds() / s.real.Meters[0].Rate
				if math.Abs(share-1) > 0.1 {
					t.Errorf("offered %v limits, got %.3f", offer, share)
				}
			}
		})
	}
}

// wander sends, for a length of time, all that a token bucket allows a source at 97% of its limit. It
// pauses, bursts, and changes hosts at random.
func (s *simulation) wander(source int, length time.Duration) {
	meter := s.real.Meters[0]
	rate, burst := 0.97*meter.Rate, 0.97*meter.Rate*meter.Window.Seconds()
	tokens := burst
	for at := s.now; at < s.now+length; {
		stay := time.Duration(10+s.random.IntN(700)) * time.Millisecond
		switch host := s.random.IntN(len(s.hosts)); s.random.IntN(5) {
		case 0:
			tokens = min(burst, tokens+rate*stay.Seconds())
		case 1:
			stay = time.Millisecond
			s.flows = append(s.flows, &flow{source, host, tokens / stay.Seconds(), at, at + stay, 0})
			tokens = 0
		case 2:
			s.flows = append(s.flows, &flow{source, host, rate, at, at + stay, 0})
		default:
			for host := range s.hosts {
				s.flows = append(s.flows, &flow{source, host, rate / float64(len(s.hosts)), at, at + stay, 0})
			}
		}
		at += stay
	}
}

func TestASourceWithinItsLimitLosesNothing(t *testing.T) {
	for _, limit := range []string{"{rate: 1000/s}", "{rate: 1000/s, burst: 50}", "{rate: 50/s, burst: 200}"} {
		atBothPaces(t, limit, func(t *testing.T, s *simulation) {
			for seed, hosts := range []int{2, 3, 10} {
				const sources, length = 8, 12 * time.Second
				s.restart(hosts, uint64(seed))
				for source := range sources {
					s.wander(source, length)
				}
				s.run(length)
				for source := range sources {
					if s.passed[source] != s.sent[source] || s.sent[source] == 0 {
						t.Errorf("%d hosts: source %d got %d of %d through", hosts, source, s.passed[source], s.sent[source])
					}
				}
			}
		})
	}
}

func TestPulsesEarnNothing(t *testing.T) {
	s := newSimulation(t, "{rate: 1000/s}")
	for _, period := range []time.Duration{500 * time.Millisecond, time.Second, 3 * time.Second} {
		const length = 30 * time.Second
		s.restart(5, 1)
		for at := s.now; at < s.now+length; at += period {
			for host := range s.hosts {
				s.flows = append(s.flows, &flow{1, host, 20000, at, at + 50*time.Millisecond, 0})
			}
		}
		// Its debt and arrears together stay under two bursts a host.
		if share, most := s.share(1, length), 1+2*5/length.Seconds(); share > most || share < 0.5 {
			t.Errorf("a burst on five hosts every %v got %.2f limits, want at most %.2f", period, share, most)
		}
	}
}

func TestAFlooderThatStopsIsForgiven(t *testing.T) {
	s := newSimulation(t, "{rate: 1000/s}")
	s.restart(3, 1)
	s.offer(1, 3*time.Second, 5000, 5000, 5000)
	s.run(3 * time.Second)
	s.offer(1, time.Hour, 0, 0, 5000)
	s.run(time.Second)
	if share := s.share(1, 2*time.Second); math.Abs(share-1) > 0.03 {
		t.Errorf("once it floods one host, it gets %.2f limits", share)
	}
	s.flows = nil
	s.run(5 * time.Second)
	s.send(1, 2, 1000)
	if s.run(3 * time.Second); s.passed[1] != 1000 {
		t.Errorf("after a rest, %d of its burst passed", s.passed[1])
	}
	s.run(horizon + time.Second)
	for _, h := range s.hosts {
		if len(h.sources) > 0 {
			t.Errorf("host %d still remembers it", h.number)
		}
	}
}

func TestANewLimitHoldsAtOnce(t *testing.T) {
	s := newSimulation(t, "{rate: 10000/s}")
	s.restart(3, 1)
	s.offer(1, time.Hour, 20000, 20000, 20000)
	s.run(2 * time.Second)
	kerneltest.Must(t, s.kernel.Apply(fleetConfig(t, "{rate: 200/s}")))
	var err error
	s.real, err = s.kernel.FleetBuckets()
	kerneltest.Must(t, err)
	for _, h := range s.hosts {
		h.use(h, s.real.Meters)
	}
	s.run(time.Second)
	if share := s.share(1, 2*time.Second); math.Abs(share-1) > 0.1 {
		t.Errorf("a second after the change, the flooder gets %.2f of the new limit", share)
	}
}

func TestSteppedWallClocks(t *testing.T) {
	const flooder, good = 1, 2
	s := newSimulation(t, "{rate: 1000/s}")
	for _, step := range []time.Duration{-time.Hour, -time.Second, time.Second, time.Hour} {
		for _, whose := range []string{"store", "host"} {
			s.restart(3, 1)
			s.offer(flooder, time.Hour, 3000, 3000, 3000)
			s.offer(good, time.Hour, 320, 320, 320)
			s.send(good, 0, 900)
			s.run(2 * time.Second)
			if whose == "store" {
				s.storeStep += step
			} else {
				s.hosts[0].step += step
			}
			for _, most := range []float64{2.5, 1.1} { // the first seconds, and the next
				share := s.share(flooder, 2*time.Second)
				if share > most || share < 0.9 || s.passed[good] != s.sent[good] {
					t.Errorf("the %s's clock stepped by %v: the flooder got %.2f limits, the good source %d of %d", whose, step, share, s.passed[good], s.sent[good])
				}
			}
			if members := s.hosts[1].members; members != 3 {
				t.Errorf("the %s's clock stepped by %v: %d members", whose, step, members)
			}
		}
	}
}

// BenchmarkHundredHosts reports what a source gets, in multiples of its limit, and the load on the store.
func BenchmarkHundredHosts(b *testing.B) {
	for _, c := range []struct {
		sources, hosts int
		offer          float64 // to each of those hosts, in limits
	}{{0, 0, 0}, {1, 100, 2}, {1, 100, 0.05}, {1, 3, 5}, {100, 100, 0.05}, {1000, 3, 0.95}} {
		b.Run(fmt.Sprintf("sources=%d/on=%d/offer=%v", c.sources, c.hosts, c.offer), func(b *testing.B) {
			const measured = 4 * time.Second
			s := newSimulation(b, "{rate: 1000/s}")
			for b.Loop() {
				s.restart(100, 1)
				for source := range c.sources {
					s.offer(source, time.Hour, slices.Repeat([]float64{1000 * c.offer}, c.hosts)...)
				}
				b.ReportMetric(s.share(0, 2*time.Second), "limits-first-2s")
				load := s.redis.Meter()
				b.ReportMetric(s.share(0, measured), "limits-after")
				cpu, bytes := load()
				b.ReportMetric(100*cpu.Seconds()/measured.Seconds(), "store-%core")
				b.ReportMetric(bytes/1000/measured.Seconds(), "store-kB/s")
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}
