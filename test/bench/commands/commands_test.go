// Package commands_test times the commands, a scrape and the Go API with full tables.
package commands_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/test/rig"
	"github.com/weir-xdp/weir/test/serve/servetest"
	"github.com/weir-xdp/weir/test/weirtest"
)

func TestMain(m *testing.M) { weirtest.Main(m) }

var (
	deniedRange = netip.MustParsePrefix("32.0.0.0/3")
	bannedRange = netip.MustParsePrefix("128.0.0.0/3")
)

// list returns addresses in random order.
func list(prefix netip.Prefix, count int, separator string) string {
	addresses, sources := make([]string, count), testbed.Scatter(prefix)
	for i := range addresses {
		addresses[i] = sources(uint64(i)).String()
	}
	return strings.Join(addresses, separator)
}

// timed runs a command, and returns how long it took and its peak memory in MB. The kernel gives
// at least the peak of this process.
func timed(b *testing.B, cmd *testbed.Cmd) (time.Duration, float64) {
	b.Helper()
	var stderr strings.Builder
	cmd.Stderr = &stderr
	began := time.Now()
	if err := cmd.Run(); err != nil {
		b.Fatalf("%s: %v\n%s", cmd, err, &stderr)
	}
	usage, _ := cmd.ProcessState.SysUsage().(*syscall.Rusage)
	return time.Since(began), float64(usage.Maxrss) / 1000
}

// reportMedian runs step as often as -benchtime says.
func reportMedian(b *testing.B, name string, step func(*testing.B) time.Duration) {
	b.Helper()
	b.Run(name, func(b *testing.B) {
		var times []time.Duration
		for b.Loop() {
			times = append(times, step(b))
		}
		slices.Sort(times)
		b.ReportMetric(times[len(times)/2].Seconds()*1000, "ms")
		b.ReportMetric(0, "ns/op")
	})
}

// BenchmarkDenyList puts the same million addresses into weir and into an nftables set.
func BenchmarkDenyList(b *testing.B) {
	const entries = 1_000_000
	pair := kerneltest.Pair(b)
	weir := weirtest.In(b, pair.Host.Namespace)
	path := weirtest.File(b, "policy.yaml", "deny: [{file: "+weirtest.File(b, "deny.txt", list(deniedRange, entries, "\n"))+"}]")
	// A plain set loads faster than one with the interval flag, which prefixes would need.
	set := weirtest.File(b, "set.nft", "table ip t { set s { type ipv4_addr; elements = {\n"+list(deniedRange, entries, ",\n")+"}; }; }")
	var ratios []float64
	for b.Loop() {
		weir.Must("attach", pair.Host.Name, "--rate", "1000/s")
		took, memory := timed(b, weir.Command("apply", "-f", path))
		nftTook, nftMemory := timed(b, kerneltest.Namespace(b).Command(b.Context(), kerneltest.Program(b, "nft"), "-f", set))
		ratios = append(ratios, float64(nftTook)/float64(took))
		b.ReportMetric(took.Seconds(), "s")
		b.ReportMetric(nftTook.Seconds(), "nft-s")
		b.ReportMetric(memory, "MB")
		b.ReportMetric(nftMemory, "nft-MB")
	}
	slices.Sort(ratios)
	b.ReportMetric(ratios[len(ratios)/2], "x-nft")
	b.ReportMetric(0, "ns/op")
}

// BenchmarkFullTables has size denied addresses, size saved bans and size sources over their limit.
func BenchmarkFullTables(b *testing.B) {
	for _, load := range []struct{ size, rules int }{{10, 1}, {100_000, 25}, {1_000_000, policy.MaxRules}} {
		b.Run(fmt.Sprintf("size=%d", load.size), func(b *testing.B) {
			pair := kerneltest.Pair(b)
			text := fmt.Sprintf("tables: {sources: %d}\ndeny: [{file: %s}]\nrules:\n",
				max(load.size, policy.DefaultTables().Sources), weirtest.File(b, "deny.txt", list(deniedRange, load.size, "\n")))
			for i := range load.rules - 1 {
				text += fmt.Sprintf("- {name: r%d, match: {port: %d}, per_source: {rate: 100/s}, total: {rate: 1M/s}}\n", i, 1000+i)
			}
			path := weirtest.File(b, "policy.yaml", text+"- {name: last, per_source: {rate: 1/hour}}\n")
			timeCommands(b, pair, path, load.size)
			timeAPI(b, pair.Host.Namespace)
		})
	}
}

func timeCommands(b *testing.B, pair *testbed.Pair, path string, size int) {
	b.Helper()
	weir, state, bans := weirtest.In(b, pair.Host.Namespace), b.TempDir(), list(bannedRange, size, "\n")
	command := func(name, stdin string, args ...string) {
		reportMedian(b, name, func(b *testing.B) time.Duration {
			b.Helper()
			cmd := weir.Command(args...)
			cmd.Stdin = strings.NewReader(stdin)
			took, _ := timed(b, cmd)
			return took
		})
	}
	attach := []string{"attach", pair.Host.Name, "-f", path, "--state-dir", state}
	weir.Must(attach...)
	if result := weir.Feed(bans, "ban", "-"); result.Status != 0 {
		b.Fatal(result)
	}
	reportMedian(b, "attach at boot", func(b *testing.B) time.Duration {
		b.Helper()
		weir.Must("detach")
		took, _ := timed(b, weir.Command(attach...))
		return took
	})
	sources := testbed.Scatter(testbed.Forged4)
	kerneltest.Run(b, pair, testbed.Stream{Sources: func(i uint64) netip.Addr { return sources(i / 2) }, Count: 2 * uint64(size)})

	command("check", "", "check", "-f", path)
	command("apply", "", "apply", "-f", path)
	command("ban all", bans, "ban", "-", "--for", "1h")
	command("ban one", "", "ban", "203.0.113.7")
	command("unban one", "", "unban", "203.0.113.7")
	command("bans", "", "bans")
	command("bans json", "", "bans", "--json")
	command("status", "", "status", "--sample", "0")
	command("show", "", "show")
	command("inspect", "", "inspect", sources(0).String())
	command("top 200ms", "", "top", "--once", "--interval", "200ms")
	command("capture 100ms", "", "capture", "-w", "-", "--for", "100ms")
	command("doctor", "", "doctor")

	server := servetest.Start(b, pair.Host.Namespace, weir.Command("serve"))
	defer server.Kill()
	reportMedian(b, "scrape", func(b *testing.B) time.Duration {
		b.Helper()
		time.Sleep(time.Second) // scrapes are paced, and Prometheus leaves longer between them
		began := time.Now()
		_, _, err := servetest.Get(pair.Host.Namespace, nil, servetest.URL)
		kerneltest.Must(b, err)
		return time.Since(began)
	})
}

func timeAPI(b *testing.B, namespace *testbed.Namespace) {
	b.Helper()
	addr := netip.MustParseAddr("203.0.113.8")
	for _, call := range []struct {
		name string
		do   func(*loader.Editor, *loader.Limiter) error
	}{
		{"Snapshot", func(_ *loader.Editor, l *loader.Limiter) error { _, err := l.Snapshot(); return err }},
		{"Config", func(_ *loader.Editor, l *loader.Limiter) error { _, err := l.Config(); return err }},
		{"Bans", func(_ *loader.Editor, l *loader.Limiter) error { _, err := l.Bans(); return err }},
		{"Ban", func(e *loader.Editor, _ *loader.Limiter) error { return e.Ban(loader.Ban{Prefix: testbed.Only(addr)}) }},
		{"Config and Apply", func(e *loader.Editor, l *loader.Limiter) error {
			config, err := l.Config()
			if err != nil {
				return err
			}
			return e.Apply(config)
		}},
	} {
		reportMedian(b, "Go "+call.name, func(b *testing.B) (took time.Duration) {
			b.Helper()
			kerneltest.Must(b, rig.Edit(namespace, func(e *loader.Editor) error {
				running, err := e.Running()
				if err == nil {
					began := time.Now()
					err = call.do(e, running)
					took = time.Since(began)
				}
				return err
			}))
			return took
		})
	}
}
