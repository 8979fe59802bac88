// Package soak_test runs floods, clients and every kind of command against one limiter at once.
package soak_test

import (
	"context"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/test/rig"
	"github.com/weir-xdp/weir/test/serve/servetest"
	"github.com/weir-xdp/weir/test/weirtest"
)

var length = flag.Duration("soak", 12*time.Second, "how long to flood; make soak gives ten minutes")

func TestMain(m *testing.M) {
	// Floods hold a thread each. With spare ones, the kernel keeps paced streams on time beside them.
	runtime.GOMAXPROCS(runtime.NumCPU() + 8)
	weirtest.Main(m)
}

const (
	rounds = 12
	// Two policies that differ in their rates, their order, a list and a table's size.
	firstPolicy = `
deny: [192.0.2.0/28]
rules:
  - {name: udp, match: {protocol: udp}, per_source: {rate: 1000/s}, per_subnet: {rate: 5000/s}, total: {rate: 20k/s}}
  - {name: syn, match: {protocol: tcp, syn: true}, per_source: {rate: 100/s}, total: {rate: 5000/s}, ban: {after: 1s, for: 2s}}
  - {name: rest, per_source: {rate: 1000/s, bandwidth: 1Mbit/s}, total: {rate: 10k/s}, established: {rate: 100k/s}}
`
	secondPolicy = `
tables: {sources: 128k}
deny: [192.0.2.0/27, "2001:2::/48"]
rules:
  - {name: syn, match: {protocol: tcp, syn: true}, per_source: {rate: 200/s}, total: {rate: 5000/s}}
  - {name: udp, match: {protocol: udp}, per_source: {rate: 800/s}, per_subnet: {rate: 5000/s}, total: {rate: 30k/s}}
  - {name: rest, per_source: {rate: 1000/s}, total: {rate: 10k/s}}
`
)

var (
	flooder     = netip.MustParseAddr("203.0.113.7")
	subnet      = netip.MustParsePrefix("198.51.100.0/24")
	bannedRange = netip.MustParsePrefix("198.18.0.0/15")
	regulars    = []netip.Prefix{testbed.Regulars4, testbed.Regulars6}
)

// clients are 500 regulars of each family, at 4 packets a second.
func clients(duration time.Duration) (streams []testbed.Stream) {
	for _, prefix := range regulars {
		streams = append(streams, testbed.Clients(prefix, 500, 4, duration))
	}
	return streams
}

// floods sends every kind at once. They take turns at being the one that goes as fast as it can.
func floods(round int, duration time.Duration) []testbed.Stream {
	fresh := func(prefix netip.Prefix) testbed.Sources { return testbed.Scatter(prefix).Skip(uint64(round) << 26) }
	tcp := func(flags uint8) frame.Spec { return frame.Spec{Protocol: frame.TCP, DstPort: 443, TCPFlags: flags} }
	streams := []testbed.Stream{
		{Sources: fresh(testbed.Forged4)},
		{Sources: fresh(testbed.Forged6)},
		{Sources: testbed.Pool(testbed.Forged4, 7000)},
		{Sources: testbed.One(flooder)},
		{Sources: testbed.Scatter(subnet)},
		{Sources: fresh(testbed.Forged4), Frame: tcp(frame.SYN)},
		{Sources: testbed.One(flooder), Frame: tcp(frame.SYN)},
		{Sources: fresh(testbed.Forged6), Frame: tcp(frame.ACK)},
		{Sources: testbed.Pool(bannedRange, 1000), Frame: frame.Spec{VLANs: []uint16{7, 8}}},
		{Sources: testbed.Scatter(netip.MustParsePrefix("192.0.2.0/26")), Frame: frame.Spec{Protocol: frame.ICMP}},
	}
	for i := range streams {
		streams[i].Duration = duration
		if i != round%len(streams) {
			streams[i].Rate = 15_000
		}
	}
	return streams
}

// chores repeats commands until the function that it returns is called.
func chores(t *testing.T, weir *weirtest.Weir, done *atomic.Uint64, lists ...[][]string) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	for _, commands := range lists {
		running.Go(func() {
			// Each list runs whole, so that the limiter is the same at every pause.
			for ctx.Err() == nil {
				for _, args := range commands {
					if out, err := weir.Command(args...).CombinedOutput(); err != nil {
						t.Errorf("weir %q: %v\n%s", args, err, out)
						return
					}
					done.Add(1)
					time.Sleep(100 * time.Millisecond)
				}
			}
		})
	}
	return func() { cancel(); running.Wait() }
}

func TestSoak(t *testing.T) {
	pair := kerneltest.Pair(t)
	// The host must not answer the floods, or the client's errors would add to the count.
	rig.Run(t, pair.Host.Namespace, "nft", fmt.Sprintf(
		"table inet mute { chain out { type filter hook output priority 0; oifname %s drop; }; }", pair.Host.Name))
	received, weir := kerneltest.Sink(t, pair.Host.Namespace, regulars...), weirtest.In(t, pair.Host.Namespace)
	first, second := weirtest.File(t, "first.yaml", firstPolicy), weirtest.File(t, "second.yaml", secondPolicy)
	objects := watchObjects()
	weir.Must("attach", pair.Host.Name, "-f", first, "--state-dir", t.TempDir())
	server := servetest.Start(t, pair.Host.Namespace, weir.Command("serve"))
	top, capture := follow(t, weir, "top", "--follow", "--json"), follow(t, weir, "capture", "-w", "-")
	processes := map[string]int{
		"serve": server.Process.Pid, "serve's child": server.Children()["weir-web"].PID, "top": top.Process.Pid, "capture": capture.Process.Pid,
	}

	sent := testbed.Merge(kerneltest.Run(t, pair, clients(2*time.Second)...)...).Sent
	sentByRegulars, gauges := sent, gauges{}
	var commands atomic.Uint64
	for round := range rounds {
		stop := chores(t, weir, &commands,
			[][]string{{"apply", "-f", second}, {"apply", "-f", first}},
			[][]string{{"ban", "198.18.0.0/16", "198.19.0.9", "--for", "1h", "--reason", "soak"}, {"bans"}, {"unban", "198.18.0.0/16", "198.19.0.9"}},
			[][]string{{"status"}, {"inspect", flooder.String()}, {"show"}})
		duration := *length / rounds
		var results []testbed.Result
		var sending sync.WaitGroup
		sending.Go(func() {
			var err error
			if results, err = pair.Run(t.Context(), append(clients(duration), floods(round, duration)...)...); err != nil {
				t.Error(err)
			}
		})
		for end := time.Now().Add(duration); time.Now().Before(end); time.Sleep(250 * time.Millisecond) {
			server.Scrape()
		}
		sending.Wait()
		stop()
		sent += testbed.Merge(results...).Sent
		sentByRegulars += testbed.Merge(results[:len(regulars)]...).Sent

		status := weir.Status()
		if counted := status.Passed.Packets + status.Dropped.Packets; counted != sent || status.Tables.Errors > 0 {
			t.Fatalf("round %d: %d packets were sent and %d counted, with %+v", round, sent, counted, status.Tables)
		}
		if got := received(regulars[0]) + received(regulars[1]); got != sentByRegulars {
			t.Fatalf("round %d: regulars sent %d packets and %d arrived", round, sentByRegulars, got)
		}
		gauges.add("MB of tables", float64(status.Tables.MemoryBytes)/1e6, 0.5)
		gauges.add("BPF objects", objects.settled(), 20) // top may still hold the last policy's
		for name, pid := range processes {
			gauges.addProcess(t, name, pid)
		}
	}

	if scraped := server.Scrape().Sum("weir_packets_total"); scraped != float64(sent) {
		t.Errorf("%d packets were sent, and the metrics hold %.0f", sent, scraped)
	}
	gauges.wantFlat(t)
	t.Logf("%d packets, %d of them from regulars; %d commands; top wrote %d bytes and capture %d",
		sent, sentByRegulars, commands.Load(), top.interrupt(t), capture.interrupt(t))
	server.Kill()
	weir.Must("detach")
	kerneltest.Eventually(t, "every BPF object to be freed", func() bool { return objects.count() == 0 })
}

// follower is a command that runs until it is interrupted.
type follower struct {
	*testbed.Cmd

	written atomic.Int64
}

func (f *follower) Write(p []byte) (int, error) {
	f.written.Add(int64(len(p)))
	return len(p), nil
}

func follow(t *testing.T, weir *weirtest.Weir, args ...string) *follower {
	f := &follower{Cmd: weir.Command(args...)}
	f.Stdout, f.Stderr = f, t.Output()
	kerneltest.Must(t, f.Start())
	t.Cleanup(func() { _ = f.Wait() })
	return f
}

// interrupt ends the command, and returns how much it wrote.
func (f *follower) interrupt(t *testing.T) int64 {
	kerneltest.Must(t, f.Process.Signal(os.Interrupt))
	if err := f.Wait(); err != nil || f.written.Load() < 10_000 {
		t.Errorf("%s: %v, after %d bytes", f.Cmd, err, f.written.Load())
	}
	return f.written.Load()
}
