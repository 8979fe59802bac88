package wire_test

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/cilium/ebpf"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/test/rig"
)

// attachedMaps returns the memory of each map of the host's XDP program, as the kernel gives it.
// A program holds its maps, so once they are gone, so is it.
func attachedMaps(t *testing.T, pair *testbed.Pair) map[ebpf.MapID]uint64 {
	link, err := pair.Host.Link()
	kerneltest.Must(t, err)
	program, err := ebpf.NewProgramFromID(ebpf.ProgramID(link.Attrs().Xdp.ProgId))
	kerneltest.Must(t, err)
	defer program.Close()
	info, err := program.Info()
	kerneltest.Must(t, err)
	ids, _ := info.MapIDs()
	memory := map[ebpf.MapID]uint64{}
	for _, id := range ids {
		m, err := ebpf.NewMapFromID(id)
		kerneltest.Must(t, err)
		info, err := m.Info()
		kerneltest.Must(t, errors.Join(err, m.Close()))
		memory[id], _ = info.Memlock()
	}
	return memory
}

// wantFreed waits for the kernel to free maps, which takes it a few grace periods.
func wantFreed(t *testing.T, ids map[ebpf.MapID]uint64) {
	t.Helper()
	deadline := time.Now().Add(rig.Patience)
	for id := range ids {
		for {
			if next, err := ebpf.MapGetNextID(id - 1); err != nil || next != id {
				break
			}
			if time.Now().After(deadline) {
				t.Fatalf("map %d was left behind", id)
			}
			time.Sleep(10 * time.Millisecond)
		}
	}
}

// bpfHandles counts this process's descriptors and mappings of BPF objects.
func bpfHandles(t *testing.T) int {
	mappings, err := os.ReadFile("/proc/self/maps")
	kerneltest.Must(t, err)
	descriptors, err := filepath.Glob("/proc/self/fd/*")
	kerneltest.Must(t, err)
	all := string(mappings)
	for _, descriptor := range descriptors {
		target, _ := os.Readlink(descriptor) // the one that listed them has been closed
		all += target
	}
	return strings.Count(all, "anon_inode:bpf")
}

var carrierChanges = regexp.MustCompile(`"carrier_changes":\d+`)

func carrierHistory(t *testing.T, end testbed.End) string {
	return carrierChanges.FindStringSubmatch(rig.Run(t, end.Namespace, "ip", "-j", "-s", "-s", "link", "show", end.Name))[0]
}

func TestAHundredReloadsDuringAFlood(t *testing.T) {
	// The slow rule leaves no room to hide even two extra packets for each change.
	rules := []struct {
		source netip.Addr
		limits [2]bucket
	}{
		{netip.MustParseAddr("192.0.2.1"), [2]bucket{thousand, thousand}},
		{netip.MustParseAddr("192.0.2.2"), [2]bucket{{1, 500}, {2, 500}}},
		{netip.MustParseAddr("192.0.2.3"), [2]bucket{{1000, 500}, {1100, 500}}},
	}
	var texts [2]string
	classes := []netip.Prefix{ipv6.regulars}
	for _, rule := range rules {
		classes = append(classes, testbed.Only(rule.source))
		for i, limit := range rule.limits {
			texts[i] += fmt.Sprintf("- {name: from %s, match: {from: %[1]s}, per_source: %s}\n", rule.source, limit)
		}
	}
	pair := kerneltest.Pair(t)
	received := kerneltest.Sink(t, pair.Host.Namespace, classes...)
	handles := bpfHandles(t)
	limiter := rig.Protect(t, pair, loader.Native, "rules:\n"+texts[0])
	carrier, seen := carrierHistory(t, pair.Host), attachedMaps(t, pair)

	floods := onTwoCPUs(testbed.Stream{Sources: func(i uint64) netip.Addr { return rules[i%3].source }})
	floods[1].Rate = 50_000 // leaves time for the reloads
	stop := start(t, pair, floods[0], floods[1], testbed.Clients(ipv6.regulars, 500, 4, 0))
	for i := range 100 {
		limiter.Apply("rules:\n" + texts[i/2%2]) // every other one changes nothing
		maps.Copy(seen, attachedMaps(t, pair))
	}
	results := stop()

	flood, delivered := testbed.Merge(results[:2]...), received(ipv6.regulars)
	wantShare(t, "clients", delivered, results[2].Sent, 1)
	for _, rule := range rules {
		got := received(testbed.Only(rule.source))
		delivered += got
		wantHeld(t, fmt.Sprint(rule.limits), got, rule.limits[1], flood)
		if least := 0.99 * rule.limits[0].allowance(flood.Span()); float64(got) < least {
			t.Errorf("%v: %d passed, want at least %.0f", rule.limits, got, least)
		}
	}
	counted, sent := limiter.Snapshot().Totals, testbed.Merge(results...).Sent
	if counted.Passed.Packets != delivered || counted.Dropped.Packets != sent-delivered {
		t.Errorf("counted %+v; %d were sent and %d delivered", counted, sent, delivered)
	}
	if now := carrierHistory(t, pair.Host); now != carrier {
		t.Errorf("the link flapped: %s became %s", carrier, now)
	}
	if left := bpfHandles(t) - handles; left > 0 {
		t.Errorf("the process holds %d more BPF objects than before", left)
	}
	current := attachedMaps(t, pair)
	maps.DeleteFunc(seen, func(id ebpf.MapID, _ uint64) bool { _, inUse := current[id]; return inUse })
	wantFreed(t, seen)
	limiter.Detach()
	wantFreed(t, current)
	t.Logf("%d replaced maps were freed, and %d more on detaching", len(seen), len(current))
}

func TestANewRateHoldsAtOnce(t *testing.T) {
	for _, mode := range rig.Modes {
		t.Run(string(mode), func(t *testing.T) {
			pair := kerneltest.Pair(t)
			received := kerneltest.Sink(t, pair.Host.Namespace)
			limiter := rig.Protect(t, pair, mode, rig.OneRule("per_source: {rate: 1/min, burst: 5000}"))
			send(t, pair, 6000, frame.Spec{Src: ipv4.flooder})
			for _, limit := range []bucket{{10_000, 5000}, {100, 50}} {
				stop := start(t, pair, testbed.Stream{Sources: testbed.One(ipv4.flooder), Rate: 100_000})
				limiter.Apply(perSource(limit))
				began, before := time.Now(), received(testbed.Others)
				time.Sleep(500 * time.Millisecond)
				got, span := received(testbed.Others)-before, time.Since(began)
				stop()
				// A refill would add a second's worth to this half, and an old debt would leave nothing.
				wantNear(t, fmt.Sprint("just after the change to ", limit), float64(got), limit.rate*span.Seconds(), 0.1)
			}
		})
	}
}

func TestResizingTablesLeavesNoGap(t *testing.T) {
	// A source gets again what it takes between the copy of its table and the swap. At this rate
	// that is nothing, so any packet past the burst shows a gap or a lost bucket.
	limit, total := bucket{rate: 1.0 / 60, burst: 1000}, twentyThousand
	text := rig.OneRule("per_source: {rate: 1/min, burst: 1000}, total: " + total.String())
	pair := kerneltest.Pair(t)
	received := kerneltest.Sink(t, pair.Host.Namespace, ipv4.regulars, testbed.Only(ipv4.flooder))
	limiter := rig.Protect(t, pair, loader.Native, text)
	stopRegulars := start(t, pair, testbed.Clients(ipv4.regulars, 500, 4, 0))
	stopFlooder := start(t, pair, testbed.Stream{Sources: testbed.One(ipv4.flooder), Rate: 50_000})
	time.Sleep(acquaintance)

	before := received(testbed.Others)
	stopForged := start(t, pair, ipv4.flood(testbed.Scatter(ipv4.forged), 0))
	time.Sleep(300 * time.Millisecond)
	for _, sizes := range []string{"{sources: 512k, regulars: 1M, newcomers: 16M}", "{sources: 16k, regulars: 64k, newcomers: 1M}", "{sources: 256k}"} {
		limiter.Apply("tables: " + sizes + "\n" + text)
		time.Sleep(200 * time.Millisecond)
	}
	forged, flooder, regulars := stopForged()[0], stopFlooder()[0], stopRegulars()[0]
	wantHeld(t, "forged flood", received(testbed.Others)-before, total, forged)
	wantHeld(t, "one address", received(testbed.Only(ipv4.flooder)), limit, flooder)
	wantShare(t, "regulars", received(ipv4.regulars), regulars.Sent, 0.999)
}

func TestTrafficDoesNotGrowMemory(t *testing.T) {
	pair := kerneltest.Pair(t)
	limiter := rig.Protect(t, pair, loader.Native, rig.OneRule(
		"per_source: {rate: 1/min, burst: 1}, per_subnet: {rate: 100/s}, total: {rate: 100k/s}, ban: {after: 1s, for: 1h}"))
	before, shown := attachedMaps(t, pair), limiter.Snapshot().Tables.MemoryBytes
	var streams []testbed.Stream
	for _, f := range families {
		forged := testbed.Scatter(f.forged)
		streams = append(streams, f.flood(func(i uint64) netip.Addr { return forged(i / 3) }, time.Second))
	}
	kerneltest.Run(t, pair, streams...)

	after, tables := attachedMaps(t, pair), limiter.Snapshot().Tables
	var bytes uint64
	for _, size := range after {
		bytes += size
	}
	if !maps.Equal(before, after) || tables.MemoryBytes != shown || tables.Promoted == 0 {
		t.Errorf("the maps took %v, shown as %d; now they take %v, with %+v", before, shown, after, tables)
	}
	wantNear(t, fmt.Sprintf("bytes shown after %d buckets", tables.Promoted), float64(shown), float64(bytes), 0.02)
}
