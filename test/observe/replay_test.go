package observe_test

import (
	"compress/gzip"
	"encoding/json"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/stats"
	"github.com/weir-xdp/weir/test/weirtest"
)

type replayed struct {
	stats.Totals
	Complete bool
	Capture  struct {
		Packets, Skipped uint64
		StepsBack        uint64 `json:"steps_back"`
	}
	Rules []struct {
		Name string
		stats.Totals
		SourcesExact bool `json:"sources_exact"`
		Sources      []struct {
			Source  string
			Refused stats.Count
		}
	}
}

func replay(weir *weirtest.Weir, args ...string) (report replayed) {
	weir.JSON(&report, append([]string{"replay", "--json"}, args...)...)
	return report
}

func decode[T any](t *testing.T, text string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v in %q", err, text)
	}
	return value
}

// refusedFrom adds up what all rules refused from one source.
func (r *replayed) refusedFrom(source string) (packets uint64) {
	for _, rule := range r.Rules {
		for _, s := range rule.Sources {
			if s.Source == source {
				packets += s.Refused.Packets
			}
		}
	}
	return packets
}

func TestBuiltinPolicyPassesAllThatTsharkCountsInTheSamples(t *testing.T) {
	for _, path := range sampleCaptures(t) {
		t.Run(filepath.Base(path), func(t *testing.T) {
			t.Parallel()
			var want stats.Totals
			for _, field := range tshark(t, path, "frame.len") {
				length, _ := strconv.Atoi(field)
				want.Add(stats.Passed, stats.Count{Packets: 1, Bytes: uint64(length)})
			}
			report := replay(offline(t), path)
			if report.Totals != want || want.Passed.Packets == 0 {
				t.Errorf("got %+v, want %+v", report.Totals, want)
			}
			for _, rule := range report.Rules {
				if rule.Name == "weir:unreadable" {
					t.Errorf("%d packets could not be read", rule.Passed.Packets)
				}
			}
		})
	}
}

func TestReplayAgreesWithALiveRun(t *testing.T) {
	const policy = `rules:
  - {name: big, match: {length: 500-1500}, per_source: {bandwidth: 4Mbit/s, bandwidth_burst: 100kB}}
  - {name: udp, per_source: {rate: 1000/s, burst: 500}, per_subnet: {rate: 2500/s}}`
	// A capture sees what XDP would drop only if weir observes, and what tc drops in any case.
	for _, flags := range [][]string{{"--observe"}, {"--mode", "tc"}} {
		t.Run(strings.Join(flags, " "), func(t *testing.T) {
			pair, weir := protected(t, policy, flags...)
			kerneltest.Sink(t, pair.Host.Namespace)
			const span, packets = 1500 * time.Millisecond, 3 * (5000 + 400 + 2000 + 6000) / 2
			path := filepath.Join(t.TempDir(), "live.pcapng")
			dumpcap := start(t, weir.Program(kerneltest.Program(t, "dumpcap"), "-q", "-B", "64", "-s", "96",
				"-a", "duration:30", "-c", strconv.Itoa(packets), "-i", pair.Host.Name, "-w", path), "File:")
			counted := func(sources testbed.Sources, rate float64, size int) testbed.Stream {
				return testbed.Stream{Sources: sources, Rate: rate, Count: uint64(rate * span.Seconds()), Frame: frame.Spec{Size: size}}
			}
			kerneltest.Run(t, pair,
				counted(testbed.One(flooder), 5000, 64),
				counted(testbed.One(addr("198.51.100.1")), 400, 64),
				counted(testbed.One(addr("2001:db8::1")), 2000, 1000),
				counted(testbed.Pool(netip.MustParsePrefix("100.64.0.0/24"), 20), 6000, 64))
			if result := dumpcap.wait(); result.Status != 0 {
				t.Fatal(result)
			}
			live, report := weir.Status(), replay(weir, path, "-f", weirtest.File(t, "policy.yaml", policy))
			refused := live.Dropped.Packets + live.WouldDrop.Packets
			t.Logf("live: %d passed, %d refused; replay: %d, %d", live.Passed.Packets, refused, report.Passed.Packets, report.Dropped.Packets)
			if refused < packets/4 {
				t.Errorf("only %d packets were refused", refused)
			}
			near(t, "passed", report.Passed.Packets, float64(live.Passed.Packets), 0.01)
			near(t, "dropped", report.Dropped.Packets, float64(refused), 0.01)
			near(t, "passed bytes", report.Passed.Bytes, float64(live.Passed.Bytes), 0.01)
		})
	}
}

func TestReplayReadsWhatPeopleHave(t *testing.T) {
	t.Parallel()
	weir := offline(t)
	var packets traffic
	packets.steady(frame.Spec{Size: 1000}, testbed.One(flooder), 1000, 0, 2*time.Second)
	packets.steady(frame.Spec{Size: 1000, Dst: addr("192.0.2.11")}, testbed.One(addr("198.51.100.1")), 10, 0, 2*time.Second)
	packets.sort()
	whole := packets.pcap(t, 64)
	var zipped strings.Builder
	zipper := gzip.NewWriter(&zipped)
	if _, err := zipper.Write([]byte(whole)); err != nil || zipper.Close() != nil {
		t.Fatal(err)
	}
	policy := weirtest.File(t, "policy.yaml", "rules: [{name: bytes, per_source: {bandwidth: 100kB/s, bandwidth_burst: 100kB}}]")
	feed := func(input string, args ...string) weirtest.Result {
		return weir.Feed(input, append([]string{"replay", "-", "-f", policy}, args...)...)
	}

	// Shortened to 64 bytes, the packets would all fit the limit.
	report := decode[replayed](t, feed(zipped.String(), "--json").Stdout)
	if report.Passed.Packets != 299+20 || report.refusedFrom(flooder.String()) != 1701 || report.Dropped.Bytes != 1701_000 || !report.Complete {
		t.Errorf("gzip on standard input: %+v", report)
	}
	mentions(t, feed(whole, "--to", server.String()).Stdout, "packets to 192.0.2.10", "20 others", "connections", "203.0.113.66", "source_bandwidth 1,701")

	const header, record = 24, 16 + 64
	cut := feed(whole[:header+1500*record+16], "--json")
	fails(t, cut, 1, "cut off at packet 1501")
	if report := decode[replayed](t, cut.Stdout); report.Passed.Packets+report.Dropped.Packets != 1500 || report.Complete {
		t.Errorf("cut off: %+v", report)
	}
	fails(t, feed(""), 1, "empty")
	fails(t, feed("rules: []\n# this is no capture at all\n"), 1, "not pcap or pcapng")
	fails(t, feed(whole, "--to", "example.org"), 2, "--to")
	fails(t, weir.Run("replay", t.TempDir()), 1, "is a directory")
}

func TestReplayShowsProgressAndKeepsItsResultAtCtrlC(t *testing.T) {
	t.Parallel()
	var packets traffic
	packets.steady(frame.Spec{}, testbed.One(flooder), 100, 0, time.Second)
	cmd := offline(t).Command("replay", "-", "--json")
	stdin, err := cmd.StdinPipe()
	if err == nil {
		_, err = io.WriteString(stdin, packets.pcap(t, 64))
	}
	if err != nil {
		t.Fatal(err)
	}
	waiting := start(t, cmd, "read 8.02 kB")
	if err := waiting.Process.Signal(os.Interrupt); err != nil {
		t.Fatal(err)
	}
	result := waiting.wait()
	fails(t, result, 1, "interrupted")
	if report := decode[replayed](t, result.Stdout); report.Passed.Packets != 100 || report.Complete {
		t.Errorf("got %+v", report)
	}
}

func TestReplayRunsOnAfterTimeStepsBack(t *testing.T) {
	t.Parallel()
	var packets traffic
	for _, begin := range []time.Duration{time.Hour, 0} {
		packets.steady(frame.Spec{}, testbed.One(flooder), 200, begin, 5*time.Second)
	}
	report := replay(offline(t), packets.file(t), "--rate", "100/s", "--burst", "10")
	near(t, "passed", report.Passed.Packets, 10+10*100, 0.005)
	if report.Capture.StepsBack != 1 {
		t.Errorf("%d steps back, want 1", report.Capture.StepsBack)
	}
}

func TestReplaySparesConnectionsThatTheCaptureShows(t *testing.T) {
	t.Parallel()
	var packets traffic
	client, mirror := addr("198.51.100.1"), addr("198.51.100.2")
	packets.connect(0, client, 40000, server, 1000)
	packets.connect(0, server, 50000, mirror, 1000)
	packets.steady(frame.Spec{Protocol: frame.TCP, TCPFlags: frame.ACK, DstPort: 443}, testbed.One(flooder), 1000, 0, time.Second)
	packets.sort()
	weir, args := offline(t), []string{packets.file(t), "--to", server.String(), "-f",
		weirtest.File(t, "policy.yaml", "rules: [{name: tcp, per_source: {rate: 10/s}, established: {rate: 1M/s}}]")}

	report := replay(weir, args...)
	if report.Dropped.Packets < 980 || report.Dropped.Packets != report.refusedFrom(flooder.String()) {
		t.Errorf("only the flood should be dropped: %+v", report)
	}
	if blind := replay(weir, append(args, "--no-connections")...); blind.refusedFrom(client.String()) < 980 || blind.refusedFrom(mirror.String()) < 980 {
		t.Errorf("with no connections: %+v", blind)
	}
}

// connect adds a TCP handshake, and then a packet each way every millisecond.
func (t *traffic) connect(at time.Duration, client netip.Addr, clientPort uint16, to netip.Addr, exchanges int) {
	const port = 443
	out := frame.Spec{Protocol: frame.TCP, Src: client, SrcPort: clientPort, Dst: to, DstPort: port}
	back := frame.Spec{Protocol: frame.TCP, Src: to, SrcPort: port, Dst: client, DstPort: clientPort}
	for i := range 1 + exchanges {
		out.TCPFlags, back.TCPFlags = frame.ACK, frame.ACK
		if i == 0 {
			out.TCPFlags, back.TCPFlags = frame.SYN, frame.SYN|frame.ACK
		}
		t.add(at+time.Duration(i)*time.Millisecond, out)
		t.add(at+time.Duration(i)*time.Millisecond+time.Microsecond, back)
	}
}

func TestReplayNamesAHeavySourceAmongMoreThanItCanRemember(t *testing.T) {
	t.Parallel()
	var packets traffic
	packets.steady(frame.Spec{}, testbed.Scatter(testbed.Forged4), 100_000, 0, 1500*time.Millisecond)
	packets.steady(frame.Spec{}, testbed.One(flooder), 1000, 0, 1500*time.Millisecond)
	packets.sort()
	policy := weirtest.File(t, "policy.yaml", "deny: [16.0.0.0/4, 203.0.113.66]")
	report := replay(offline(t), packets.file(t), "-f", policy)
	if len(report.Rules) != 1 || report.Rules[0].SourcesExact || report.refusedFrom(flooder.String()) != 1500 {
		t.Errorf("got %+v", report)
	}
}
