package wire_test

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/test/rig"
)

var thousand = bucket{rate: 1000, burst: 1000}

func perSource(limit bucket) string { return rig.OneRule("per_source: " + limit.String()) }

func TestOneAddressOnTwoCPUsGetsItsAllowance(t *testing.T) {
	const duration = 3 * time.Second
	for _, mode := range rig.Modes {
		t.Run(string(mode), func(t *testing.T) {
			pair := kerneltest.Pair(t)
			received := kerneltest.Sink(t, pair.Host.Namespace,
				testbed.Only(ipv4.flooder), testbed.Only(ipv6.flooder), ipv4.regulars, ipv6.regulars)
			limiter := rig.Protect(t, pair, mode, perSource(thousand))
			var streams []testbed.Stream
			for _, f := range families {
				streams = append(streams, testbed.Clients(f.regulars, 500, 4, duration))
				streams = append(streams, onTwoCPUs(f.flood(testbed.One(f.flooder), duration))...)
			}
			results := kerneltest.Run(t, pair, streams...)

			var delivered uint64
			for i, f := range families {
				clients, flood := results[3*i], testbed.Merge(results[3*i+1:3*i+3]...)
				got := received(testbed.Only(f.flooder))
				wantHeld(t, f.name+" flood", got, thousand, flood)
				wantNear(t, f.name+" flood", float64(got), thousand.allowance(flood.Span()), 0.01)
				wantShare(t, f.name+" clients", received(f.regulars), clients.Sent, 1)
				delivered += got + received(f.regulars)
			}
			counted, sent := limiter.Rule("all"), testbed.Merge(results...).Sent
			if counted.Passed.Packets != delivered || counted.Dropped.Packets != sent-delivered {
				t.Errorf("counted %+v; %d were sent and %d delivered", counted.Totals, sent, delivered)
			}
		})
	}
}

// inLockstep sends each batch from two CPUs, which wait for each other before every one.
func inLockstep(t *testing.T, pair *testbed.Pair, batches [][][]byte) {
	var ready atomic.Int64
	var running sync.WaitGroup
	var errs [2]error
	deadline := time.Now().Add(time.Minute)
	for cpu := range errs {
		sender, err := pair.Client.NewSender(pair.Client.Name)
		kerneltest.Must(t, err)
		t.Cleanup(sender.Close)
		running.Go(func() {
			errs[cpu] = testbed.OnCPU(cpu).Do(func() error {
				for i, batch := range batches {
					for ready.Add(1); ready.Load() < int64(2*i+2); {
						if time.Now().After(deadline) {
							return errors.New("the other CPU did not keep up")
						}
					}
					if _, err := sender.Send(batch...); err != nil {
						return err
					}
				}
				return nil
			})
		})
	}
	running.Wait()
	kerneltest.Must(t, errors.Join(errs[0], errs[1], pair.Settle()))
}

func TestNewSourcesOnTwoCPUsGetExactlyTheirBurst(t *testing.T) {
	if runtime.NumCPU() < 2 {
		t.Skip("needs two CPUs")
	}
	const sources = 4000
	for _, c := range []struct {
		burst int
		full  bool
	}{{1, false}, {1, true}, {20, false}, {20, true}} {
		t.Run(fmt.Sprintf("burst %d, table full %v", c.burst, c.full), func(t *testing.T) {
			pair := kerneltest.Pair(t)
			var classes []netip.Prefix
			var batches [][][]byte
			for i := range uint64(sources) {
				addr := testbed.Scatter(families[i%2].regulars)(i)
				classes = append(classes, testbed.Only(addr))
				batches = append(batches, slices.Repeat([][]byte{pair.ToHost(frame.Spec{Src: addr}).Bytes()}, c.burst+1))
			}
			sink, err := pair.Host.NewSink(frame.DefaultPort, classes...)
			kerneltest.Must(t, err)
			defer sink.Close()
			limiter := rig.Protect(t, pair, loader.Native,
				"tables: {sources: 16k}\n"+rig.OneRule(fmt.Sprintf("per_source: {rate: 1/hour, burst: %d}", c.burst)))
			if c.full {
				forged := testbed.Scatter(ipv4.forged)
				kerneltest.Run(t, pair, testbed.Stream{Count: 200_000, Sources: func(i uint64) netip.Addr { return forged(i / 4) }})
				if tables := limiter.Snapshot().Tables; tables.Spilled == 0 {
					t.Fatalf("the table is not full of debt: %+v", tables)
				}
			}

			inLockstep(t, pair, batches)
			counts, err := sink.Counts()
			kerneltest.Must(t, err)
			sourcesWith := map[uint64]int{}
			for _, class := range classes {
				sourcesWith[counts[class]]++
			}
			t.Logf("sources by packets passed: %v", sourcesWith)
			if sourcesWith[uint64(c.burst)] != sources {
				t.Errorf("want %d packets from each", c.burst)
			}
		})
	}
}

func TestContentionLosesNothingInsideTheLimit(t *testing.T) {
	const each = 200_000
	for name, keys := range map[string]string{
		"a burst spent to the last token": fmt.Sprintf("per_source: {rate: 1/min, burst: %d}", 2*each),
		"every kind of bucket": "per_source: {rate: 10M/s, bandwidth: 10Gbit/s}, " +
			"per_subnet: {rate: 10M/s}, total: {rate: 10M/s, bandwidth: 10Gbit/s}",
	} {
		t.Run(name, func(t *testing.T) {
			pair := kerneltest.Pair(t)
			received := kerneltest.Sink(t, pair.Host.Namespace)
			rig.Protect(t, pair, loader.Native, rig.OneRule(keys))
			kerneltest.Run(t, pair, onTwoCPUs(testbed.Stream{Sources: testbed.One(ipv4.flooder), Count: each})...)
			wantShare(t, "delivered", received(testbed.Others), 2*each, 1)
		})
	}
}

func TestInterfacesShareBuckets(t *testing.T) {
	first := kerneltest.Pair(t)
	second, err := testbed.Connect(first.Host.Namespace, first.Client.Namespace, 1, testbed.PairOptions{})
	kerneltest.Must(t, err)
	received := kerneltest.Sink(t, first.Host.Namespace)
	rig.Protect(t, first, loader.Native, perSource(thousand))
	rig.Protect(t, second, loader.TC, perSource(thousand))

	floods := onTwoCPUs(testbed.Stream{Sources: testbed.One(ipv4.flooder), Duration: time.Second})
	stop := start(t, second, floods[1])
	flood := testbed.Merge(append(kerneltest.Run(t, first, floods[0]), stop()...)...)
	wantHeld(t, "both interfaces", received(testbed.Others), thousand, flood)
	wantNear(t, "both interfaces", float64(received(testbed.Others)), thousand.allowance(flood.Span()), 0.01)
}

func TestBandwidthIsRightToTwoPercent(t *testing.T) {
	limit := bucket{rate: 100e6 / 8, burst: 4e6}
	bothFamilies(t, func(t *testing.T, f family) {
		pair := kerneltest.Pair(t)
		small, large := f.neighbours.Addr(), f.flooder
		received := kerneltest.Sink(t, pair.Host.Namespace, testbed.Only(small), testbed.Only(large))
		rig.Protect(t, pair, loader.Native, rig.OneRule("per_source: {bandwidth: 100Mbit/s, bandwidth_burst: 4MB}"))
		streams := []testbed.Stream{
			{Frame: frame.Spec{Src: small, Size: 400}, Rate: 80_000, Duration: 2 * time.Second},
			{Frame: frame.Spec{Src: large, Size: 1514}, Rate: 40_000, Duration: 2 * time.Second},
		}
		for i, result := range kerneltest.Run(t, pair, streams...) {
			spec := streams[i].Frame
			wantNear(t, fmt.Sprintf("bytes in %d-byte frames", spec.Size),
				float64(spec.Size)*float64(received(testbed.Only(spec.Src))), limit.allowance(result.Span()), 0.02)
		}
	})
}

func TestObserveDropsNothing(t *testing.T) {
	for _, mode := range rig.Modes {
		t.Run(string(mode), func(t *testing.T) {
			pair := kerneltest.Pair(t)
			received := kerneltest.Sink(t, pair.Host.Namespace)
			text := fmt.Sprintf("deny: [%s]\n", ipv6.flooder) + perSource(thousand)
			limiter := rig.Protect(t, pair, mode, text)
			banned := ipv4.neighbours.Addr()
			limiter.Edit(func(e *loader.Editor) error {
				config := rig.Config(t, text)
				config.Observe = true
				return errors.Join(e.Apply(config), e.Ban(loader.Ban{Prefix: testbed.Only(banned)}))
			})
			var streams []testbed.Stream
			for _, source := range []netip.Addr{ipv4.flooder, ipv6.flooder, banned} {
				streams = append(streams, testbed.Stream{Sources: testbed.One(source), Count: 30_000})
			}
			results := kerneltest.Run(t, pair, streams...)

			sent, counted := testbed.Merge(results...).Sent, limiter.Snapshot().Totals
			wantShare(t, "delivered", received(testbed.Others), sent, 1)
			wantHeld(t, "counted as passed", counted.Passed.Packets, thousand, results[0])
			if counted.Dropped.Packets != 0 || counted.WouldDrop.Packets != sent-counted.Passed.Packets {
				t.Errorf("counted %+v of %d", counted, sent)
			}
		})
	}
}
