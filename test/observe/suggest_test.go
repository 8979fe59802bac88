package observe_test

import (
	"math/rand/v2"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/test/weirtest"
)

const ordinarySpan = 20 * time.Second

// ordinary is both directions of a host that serves DNS and the web to clients of very uneven appetite.
func ordinary() (packets traffic) {
	random := rand.New(rand.NewPCG(5, 5))
	moment := func() time.Duration { return time.Duration(random.Int64N(int64(ordinarySpan))) }
	clients := testbed.Scatter(testbed.Regulars4)
	for i := range uint64(300) {
		client := clients(i)
		for range 10 + 1500/(i+1) {
			at, port := moment(), uint16(32768+random.IntN(28000))
			packets.add(at, frame.Spec{Src: client, SrcPort: port, DstPort: 53})
			packets.add(at+time.Millisecond, frame.Spec{Src: server, Dst: client, SrcPort: 53, DstPort: port})
		}
		if at := moment(); i%5 == 0 {
			for port := range uint16(6) {
				packets.connect(at, client, 40000+port, server, 10+random.IntN(40))
			}
		}
	}
	packets.connect(5*time.Second, server, 50000, addr("198.51.100.2"), 3000)
	packets.steady(frame.Spec{Protocol: frame.ICMP, ICMPType: 8}, testbed.One(addr("198.51.100.3")), 1, 0, ordinarySpan)
	packets.sort()
	return packets
}

// checked returns a suggestion as a file, after making sure that it draws no warning and has totals.
func checked(t *testing.T, weir *weirtest.Weir, text string) (path string, rules map[string]policy.Rule) {
	t.Helper()
	path, rules = weirtest.File(t, "suggested.yaml", text), map[string]policy.Rule{}
	parsed, _, err := policy.Load(path, policy.Options{})
	if result := weir.Must("check", "-f", path); err != nil || strings.Contains(result.Stderr, "warning") {
		t.Fatalf("%v, %s\n%s", err, result, text)
	}
	for _, rule := range parsed.Rules {
		if rules[rule.Name] = rule; rule.Total == nil {
			t.Errorf("rule %s has no total", rule.Name)
		}
	}
	return path, rules
}

func TestSuggestionPassesItsCaptureAndHoldsAFlood(t *testing.T) {
	t.Parallel()
	weir, calm := offline(t), ordinary()
	calmPath := calm.file(t)
	var path string
	for _, to := range [][]string{nil, {"--to", server.String()}} {
		text := weir.Must(append([]string{"suggest", calmPath}, to...)...).Stdout
		mentions(t, text, "name: udp-53\n", "name: tcp-443-syn\n", "# Peaks:", "New TCP connections, to any port not named above: none seen")
		path, _ = checked(t, weir, text)
		if report := replay(weir, append([]string{calmPath, "-f", path}, to...)...); report.Dropped.Packets > 0 || strings.Contains(text, "Outliers") {
			t.Errorf("%q: dropped %+v under:\n%s", to, report, text)
		}
	}

	const rate, span = 20_000, 5 * time.Second
	for name, flood := range map[string]struct {
		spec    frame.Spec
		sources testbed.Sources
	}{
		"DNS":         {frame.Spec{DstPort: 53}, testbed.One(flooder)},
		"ACKs":        {frame.Spec{Protocol: frame.TCP, TCPFlags: frame.ACK, DstPort: 443}, testbed.One(flooder)},
		"unused port": {frame.Spec{DstPort: 123}, testbed.One(flooder)},
		"forged SYNs": {frame.Spec{Protocol: frame.TCP, TCPFlags: frame.SYN, DstPort: 443}, testbed.Scatter(testbed.Forged4)},
	} {
		mixed := slices.Clone(calm)
		mixed.steady(flood.spec, flood.sources, rate, 12*time.Second, span)
		mixed.sort()
		report := replay(weir, mixed.file(t), "-f", path, "--to", server.String())
		share := float64(report.Dropped.Packets) / (rate * span.Seconds())
		t.Logf("%s: dropped %.1f%% of the flood", name, 100*share)
		if share < 0.9 {
			t.Errorf("%s: dropped only %.1f%% of the flood", name, 100*share)
		}
		if flood.sources(0) == flooder && report.refusedFrom(flooder.String()) != report.Dropped.Packets {
			t.Errorf("%s: others than the flooder lost packets: %+v", name, report)
		}
	}
}

func TestSuggestionNamesAndLimitsAnOutlier(t *testing.T) {
	t.Parallel()
	weir, packets := offline(t), ordinary()
	packets.steady(frame.Spec{DstPort: 53}, testbed.One(flooder), 10_000, 8*time.Second, 5*time.Second)
	packets.sort()
	capture := packets.file(t)
	text := weir.Must("suggest", capture).Stdout
	mentions(t, text, "- 203.0.113.66, at 10,000/s")
	path, rules := checked(t, weir, text)
	if total := rules["udp-53"].Total.Packets.Rate.PerSecond(); total > 10_000 {
		t.Errorf("the outlier raised the total to %v/s", total)
	}
	if report := replay(weir, capture, "-f", path); report.Dropped.Packets < 45_000 || report.refusedFrom(flooder.String()) != report.Dropped.Packets {
		t.Errorf("got %+v under:\n%s", report, text)
	}
}

func TestSuggestionsPassTheSamplesThatTheyCameFrom(t *testing.T) {
	for _, capture := range sampleCaptures(t) {
		t.Run(filepath.Base(capture), func(t *testing.T) {
			t.Parallel()
			weir := offline(t)
			path, _ := checked(t, weir, weir.Must("suggest", capture).Stdout)
			if report := replay(weir, capture, "-f", path); report.Dropped.Packets > 0 {
				t.Errorf("dropped %+v", report)
			}
		})
	}
}

func TestSuggestFromLiveTraffic(t *testing.T) {
	for _, mode := range []string{"detached", "native", "tc"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			pair := kerneltest.Pair(t)
			weir := weirtest.In(t, pair.Host.Namespace)
			if mode != "detached" {
				weir.Must("attach", pair.Host.Name, "--mode", mode, "--rate", "10/s") // it must not hide the demand
			}
			watch := start(t, weir.Command("suggest", "--for", "1m"), "watching")
			kerneltest.Run(t, pair, testbed.Stream{Sources: testbed.Pool(netip.MustParsePrefix("100.64.0.0/24"), 4), Rate: 4 * 600, Count: 4000})
			text := watch.interrupt(t).Stdout
			_, rules := checked(t, weir, text)
			mentions(t, text, "UDP to port 9000: 4 sources")
			// Three times 600/s is 1800/s. Counting twice would give 4000/s; a sender that catches up after a stall, 3000/s.
			if rule, found := rules["udp-9000"]; !found || rule.PerSource.Packets.Rate.PerSecond() < 1500 || rule.PerSource.Packets.Rate.PerSecond() > 3000 {
				t.Errorf("got:\n%s", text)
			}
			if mode == "detached" {
				fails(t, weir.Run("top"), 1, "not attached")
			} else if status := weir.Status(); status.Revision != 1 || status.Dropped.Packets < 3500 {
				t.Errorf("the running policy changed: %+v", status)
			}
		})
	}
}

func TestSuggestRefusesToGuess(t *testing.T) {
	t.Parallel()
	weir := weirtest.In(t, kerneltest.Pair(t).Host.Namespace)
	fails(t, weir.Run("suggest"), 2, "either one capture file or --for")
	fails(t, weir.Run("suggest", "--for", "100ms"), 1, "no packet arrived")
	fails(t, weir.Run("suggest", "--for", "1s", "-i", "eth9"), 1, `no interface "eth9"`)
	packets := ordinary()
	fails(t, weir.Feed(packets.pcap(t, 34), "suggest", "-"), 1, "capture with -s 128")
}
