package wire_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/pkg/stats"
	"github.com/weir-xdp/weir/test/rig"
)

// transfer runs bulk TCP, and fails unless it went far beyond what any per_source limit here allows.
func transfer(t *testing.T, what string, from, to net.Conn) {
	t.Helper()
	speed := rig.Transfer(from, to, time.Second)
	t.Logf("%s: %.0f Mbit/s", what, speed/1e6)
	if packets := speed / 8 / 1500; packets < 25_000 {
		t.Errorf("%s: only %.0f packets a second", what, packets)
	}
}

// tcpFloods are forged ACKs and reflected SYN-ACKs, aimed at one port.
func (f family) tcpFloods(port uint16, rate float64) []testbed.Stream {
	return []testbed.Stream{
		{Frame: segment(f.flooder, servicePort, port, frame.ACK), Rate: rate},
		{Frame: segment(f.neighbours.Addr(), servicePort, port, frame.SYN|frame.ACK), Rate: rate},
	}
}

func TestADownloadLosesNothingWhileFloodsAreHeld(t *testing.T) {
	eachFamily(t, func(t *testing.T, f family) {
		pair := kerneltest.Pair(t)
		// Or the client would answer the host's resets with errors, which are not part of the download.
		rig.Run(t, pair.Client.Namespace, "ip", "route", "add", "blackhole", f.subnet.String())
		limiter := rig.Protect(t, pair, loader.Native, perSource(thousand))
		near, far := connect(t, pair.Host.Namespace, pair.Client, f)
		floods := f.tcpFloods(port(near.LocalAddr()), 50_000)
		var passed []func() uint64
		for _, flood := range floods {
			passed = append(passed, netfilterCount(t, pair.Host.Namespace, testbed.Only(flood.Frame.Src)))
		}
		stop := start(t, pair, floods...)
		transfer(t, "the download", far, near)
		var floodDrops uint64
		for i, flood := range stop() {
			wantHeld(t, []string{"forged ACKs", "reflected SYN-ACKs"}[i], passed[i](), thousand, flood)
			floodDrops += flood.Sent - passed[i]()
		}
		if dropped := limiter.Rule("all").Dropped.Packets; dropped != floodDrops {
			t.Errorf("%d packets were dropped, and only %d of them were the floods'", dropped, floodDrops)
		}
	})
}

// iperf3Download returns the speed at which the host downloads from the client, in bits a second.
func iperf3Download(b *testing.B, pair *testbed.Pair) float64 {
	b.Helper()
	server := pair.Client.Command(b.Context(), kerneltest.Program(b, "iperf3"), "--server", "--one-off")
	kerneltest.Must(b, server.Start())
	kerneltest.Eventually(b, "iperf3 to listen", func() bool { return strings.Contains(rig.Run(b, pair.Client.Namespace, "ss", "-Hltn"), ":5201") })
	var report struct {
		End struct {
			Received struct {
				Speed float64 `json:"bits_per_second"`
			} `json:"sum_received"`
		}
	}
	kerneltest.Must(b, json.Unmarshal([]byte(rig.Run(b, pair.Host.Namespace,
		"iperf3", "--client", pair.Client.IPv4.String(), "--reverse", "--time=1", "--json")), &report))
	kerneltest.Must(b, server.Wait())
	return report.End.Received.Speed
}

// BenchmarkDownload compares iperf3 under a policy with iperf3 under no limit, in alternating runs.
// Run it with -benchtime 9x.
func BenchmarkDownload(b *testing.B) {
	for _, c := range []struct {
		name, policy string
		flooded      bool
	}{{"1000 a second", perSource(thousand), false}, {"the same, flooded", perSource(thousand), true}, {"built-in", policy.BuiltinText, false}} {
		b.Run(c.name, func(b *testing.B) {
			pair := kerneltest.Pair(b)
			limiter := rig.Protect(b, pair, loader.Native, "rules: []")
			if c.flooded {
				start(b, pair, ipv4.tcpFloods(ephemeralPort, 20_000)...)
			}
			var ratios []float64
			for b.Loop() {
				limiter.Apply("rules: []")
				unlimited := iperf3Download(b, pair)
				limiter.Apply(c.policy)
				ratios = append(ratios, iperf3Download(b, pair)/unlimited)
			}
			slices.Sort(ratios)
			b.ReportMetric(ratios[len(ratios)/2], "limited/unlimited")
			b.ReportMetric(0, "ns/op")
		})
	}
}

func TestTheBuiltinPolicyLeavesBulkTCPAlone(t *testing.T) {
	for i, mode := range rig.Modes {
		t.Run(string(mode), func(t *testing.T) {
			pair, f := kerneltest.Pair(t), families[i%2]
			limiter := rig.Protect(t, pair, mode, policy.BuiltinText)
			hostDialled, clientAccepted := connect(t, pair.Host.Namespace, pair.Client, f)
			clientDialled, hostAccepted := connect(t, pair.Client.Namespace, pair.Host, f)
			transfer(t, "the host downloads", clientAccepted, hostDialled)
			transfer(t, "a client uploads", clientDialled, hostAccepted)
			transfer(t, "a client downloads", hostAccepted, clientDialled)
			if counted := limiter.Snapshot(); counted.Dropped.Packets != 0 {
				t.Errorf("dropped %d packets: %+v", counted.Dropped.Packets, counted.Rules[:2])
			}
		})
	}
}

// The last packet of a handshake has no second chance, so bulk traffic must leave it a token.
func TestAClientCanConnectDuringItsOwnUpload(t *testing.T) {
	eachFamily(t, func(t *testing.T, f family) {
		pair := kerneltest.Pair(t)
		limiter := rig.Protect(t, pair, loader.Native, policy.BuiltinText)
		dial := serveEcho(t, pair, f)
		uploader, err := dial(0)
		kerneltest.Must(t, err)
		var running sync.WaitGroup
		defer running.Wait()
		running.Go(func() { rig.Transfer(uploader, uploader, 1500*time.Millisecond) })
		kerneltest.Eventually(t, "the upload to outrun per_source", func() bool { return limiter.Packets(stats.Established) > 0 })

		const tries = 5
		var served uint64
		for range tries {
			// A dropped packet is not sent again within this time.
			if conn, err := dial(0); err == nil && echo(conn, time.Now().Add(190*time.Millisecond)) == nil {
				served++
			}
		}
		wantShare(t, "new connections served at once", served, tries, 1)
		if dropped := limiter.Snapshot().Dropped.Packets; dropped != 0 {
			t.Errorf("dropped %d packets", dropped)
		}
	})
}

func TestTheBuiltinPolicyHoldsFloodsFromOneAddress(t *testing.T) {
	eachFamily(t, func(t *testing.T, f family) {
		pair := kerneltest.Pair(t)
		rig.Protect(t, pair, loader.Native, policy.BuiltinText)
		kerneltest.Sink(t, pair.Host.Namespace)
		echoRequest := map[string]uint8{ipv4.name: 8, ipv6.name: 128}[f.name]
		floods := []struct {
			name  string
			frame frame.Spec
			rate  float64
			limit bucket
		}{
			{"SYN", frame.Spec{Protocol: frame.TCP, TCPFlags: frame.SYN}, 20_000, bucket{1000, 2000}},
			{"ACK", frame.Spec{Protocol: frame.TCP, TCPFlags: frame.ACK}, 40_000, bucket{5000, 10_000}},
			{"ICMP", frame.Spec{Protocol: frame.ICMP, ICMPType: echoRequest}, 10_000, bucket{100, 200}},
			{"UDP", frame.Spec{}, 0, bucket{100_000, 100_000}},
		}
		var streams []testbed.Stream
		var passed []func() uint64
		for i, flood := range floods {
			flood.frame.Src = testbed.Scatter(f.forged)(uint64(i))
			streams = append(streams, testbed.Stream{Frame: flood.frame, Rate: flood.rate, Duration: 1500 * time.Millisecond})
			passed = append(passed, netfilterCount(t, pair.Host.Namespace, testbed.Only(flood.frame.Src)))
		}
		for i, result := range kerneltest.Run(t, pair, streams...) {
			wantHeld(t, floods[i].name, passed[i](), floods[i].limit, result)
			wantNear(t, floods[i].name, float64(passed[i]()), floods[i].limit.allowance(result.Span()), 0.02)
		}
	})
}

func TestLargeAnswersArriveWholeDuringAFragmentFlood(t *testing.T) {
	limit := bucket{rate: 200, burst: 200}
	bothFamilies(t, func(t *testing.T, f family) {
		pair := kerneltest.Pair(t)
		limiter := rig.Protect(t, pair, loader.Native,
			fmt.Sprintf("rules: [{name: dns, match: {protocol: udp, source_port: 53}, per_source: %s}, {name: rest}]", limit))
		fragment := func(from netip.Addr, offset uint16) testbed.Stream {
			spec := frame.Spec{Src: from, SrcPort: 53, Fragment: &frame.Fragment{ID: 7, Offset: offset, More: true}, Size: 510}
			return testbed.Stream{Frame: spec, Rate: 30_000}
		}
		orphans := f.neighbours.Addr() // sends no first fragments
		passed := netfilterCount(t, pair.Host.Namespace, testbed.Only(f.flooder))
		passedOrphans := netfilterCount(t, pair.Host.Namespace, testbed.Only(orphans))
		stop := start(t, pair, fragment(f.flooder, 0), fragment(f.flooder, 1480), fragment(orphans, 1480))

		// At three fragments each, most of the answers are beyond the server's limit, and pass as replies.
		const queries = 300
		var whole uint64
		server, answer := listenUDP(t, pair.Client, f, 53), bytes.Repeat([]byte("dnskey. "), 500)
		for i := uint64(0); i < queries && i-whole < 5; i++ {
			if query(t, pair.Host.Namespace, server).arrives(t, answer, 300*time.Millisecond) {
				whole++
			}
			time.Sleep(time.Millisecond)
		}
		floods := stop()
		wantShare(t, "whole answers", whole, queries, 1)
		wantHeld(t, "first and later fragments", passed(), limit, testbed.Merge(floods[:2]...))
		wantHeld(t, "later fragments alone", passedOrphans(), limit, floods[2])
		if escaped := limiter.Rule("rest").Passed.Packets; escaped != 0 {
			t.Errorf("%d fragments escaped the port rule", escaped)
		}
	})
}

func TestBulkTCPDoesNotStarveStrangersUnderATotal(t *testing.T) {
	// One source may take more than the total, so only the order of second chances saves the others.
	text := rig.OneRule("per_source: {rate: 1M/s}, total: {rate: 20k/s}, established: {rate: 10M/s}")
	for name, f := range map[string]family{"download": ipv4, "upload": ipv6} {
		t.Run(name, func(t *testing.T) {
			pair := kerneltest.Pair(t)
			received := kerneltest.Sink(t, pair.Host.Namespace)
			limiter := rig.Protect(t, pair, loader.Native, text)
			flow := download(t, pair.Host.Namespace, pair, f)
			if name == "upload" {
				flow = upload(t, pair, f)
			}
			stop := start(t, pair, testbed.Stream{Sources: testbed.Scatter(f.newcomers), Rate: 15_000})
			transfer(t, name, flow.far.(net.Conn), flow.near)
			strangers := stop()[0]
			wantShare(t, "strangers", received(testbed.Others), strangers.Sent, 1)
			if rule := limiter.Rule("all"); rule.Flood != nil || rule.Dropped.Packets != 0 {
				t.Errorf("the transfer was taken for a flood: %+v", rule)
			}
		})
	}
}

func TestAutomaticBansNeedNoProcess(t *testing.T) {
	const after, lasts = 500 * time.Millisecond, 2 * time.Second
	bothFamilies(t, func(t *testing.T, f family) {
		pair := kerneltest.Pair(t)
		received := kerneltest.Sink(t, pair.Host.Namespace, testbed.Only(f.flooder))
		limiter := rig.Protect(t, pair, loader.Native, fmt.Sprintf(
			"rules: [{name: game, match: {source_port: 1}, per_source: {rate: 1000/s, burst: 100}, ban: {after: %v, for: %v}}]", after, lasts))
		passes := func(from netip.Addr, sourcePort uint16) bool {
			before := received(testbed.Only(f.flooder)) + received(testbed.Others)
			send(t, pair, 1, frame.Spec{Src: from, SrcPort: sourcePort})
			return received(testbed.Only(f.flooder))+received(testbed.Others) > before
		}
		flood := kerneltest.Run(t, pair, testbed.Stream{Frame: frame.Spec{Src: f.flooder, SrcPort: 1}, Rate: 50_000, Duration: 2 * after})[0]
		wantNear(t, "passed before the ban", float64(received(testbed.Only(f.flooder))), bucket{1000, 100}.allowance(after), 0.1)

		time.Sleep(150 * time.Millisecond) // the bucket is full again
		if passes(f.flooder, 1) || limiter.Packets(stats.AutoBanned) == 0 {
			t.Error("the flooder is not banned")
		}
		if !passes(f.flooder, 2) || !passes(f.neighbours.Addr(), 1) {
			t.Error("the ban reaches beyond its rule and source")
		}
		kerneltest.Eventually(t, "the ban to end", func() bool { return passes(f.flooder, 1) })
		wantNear(t, "milliseconds until it ended", float64(time.Since(flood.Start).Milliseconds()), float64((after + lasts).Milliseconds()), 0.1)
	})
}
