package loader_test

import (
	"math"
	"net/netip"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/pkg/stats"
)

var (
	addr         = netip.MustParseAddr
	host4, host6 = addr("10.200.0.1"), addr("fd00:200::1")
	alice, bob   = addr("192.0.2.1"), addr("198.51.100.1")
	alice6       = addr("2001:db8:a::1")
)

// simulation drives the real program on its own clock.
type simulation struct {
	*loader.Simulator

	tb  testing.TB
	now time.Duration
}

func configOf(tb testing.TB, text string) loader.Config {
	tb.Helper()
	p, _, err := policy.Parse("test.yaml", []byte(text), policy.Options{})
	if err != nil {
		tb.Fatal(err)
	}
	return loader.Config{Policy: p}
}

func simulate(tb testing.TB, text string) *simulation {
	tb.Helper()
	return simulateConfig(tb, configOf(tb, text))
}

func simulateConfig(tb testing.TB, config loader.Config) *simulation {
	tb.Helper()
	kerneltest.Require(tb)
	simulator, err := loader.NewSimulator(config)
	if err != nil {
		tb.Fatalf("%+v", err)
	}
	tb.Cleanup(simulator.Close)
	return &simulation{Simulator: simulator, tb: tb}
}

// long marks a test that an emulated kernel has no time for.
func long(tb testing.TB) {
	tb.Helper()
	if testing.Short() {
		tb.Skip("too slow for -short")
	}
}

func (s *simulation) apply(text string) {
	s.tb.Helper()
	s.judge(loader.Packet{Data: make([]byte, 14)}) // brings the simulator's clock up to s.now
	if err := s.Apply(configOf(s.tb, text)); err != nil {
		s.tb.Fatal(err)
	}
}

func (s *simulation) run(packets []loader.Packet) []loader.Judgement {
	s.tb.Helper()
	judgements, err := s.Run(make([]loader.Judgement, 0, len(packets)), packets...)
	if err != nil {
		s.tb.Fatal(err)
	}
	return judgements
}

func (s *simulation) judge(packet loader.Packet) loader.Judgement {
	s.tb.Helper()
	packet.Time = s.now
	return s.run([]loader.Packet{packet})[0]
}

func to(spec frame.Spec) frame.Spec {
	if spec.Dst.IsValid() {
		return spec
	}
	if spec.Dst = host4; spec.Src.Is6() {
		spec.Dst = host6
	}
	return spec
}

func packetOf(spec frame.Spec) loader.Packet { return loader.Packet{Data: to(spec).Bytes()} }

func from(source netip.Addr) loader.Packet { return packetOf(frame.Spec{Src: source}) }

// burst sends copies of a packet at one instant, and returns how many were delivered.
func (s *simulation) burst(packet loader.Packet, count int) (passed int) {
	s.tb.Helper()
	packets := make([]loader.Packet, count)
	for i := range packets {
		packets[i] = packet
		packets[i].Time = s.now
	}
	for _, judgement := range s.run(packets) {
		if judgement.Verdict != stats.Dropped {
			passed++
		}
	}
	return passed
}

func (s *simulation) expectBurst(what string, packet loader.Packet, count, want int) {
	s.tb.Helper()
	if got := s.burst(packet, count); got != want {
		s.tb.Errorf("%s: %d of %d passed, want %d", what, got, count, want)
	}
}

func (s *simulation) counters() stats.Counters {
	s.tb.Helper()
	counters, err := s.Counters()
	if err != nil {
		s.tb.Fatal(err)
	}
	return counters
}

// flow is evenly paced traffic. Its counts are those of the last play.
type flow struct {
	sources    testbed.Sources
	rate       float64
	spec       frame.Spec
	connection loader.Connection

	sent, passed int
	next         uint64
}

func (f *flow) share() float64 { return float64(f.passed) / float64(f.sent) }

func one(source netip.Addr, rate float64) *flow {
	return &flow{sources: testbed.One(source), rate: rate}
}

func forged(rate float64) *flow { return &flow{sources: testbed.Scatter(testbed.Forged4), rate: rate} }

func clients(count int, each float64) *flow {
	return &flow{sources: testbed.Pool(testbed.Regulars4, count), rate: float64(count) * each}
}

// play interleaves the flows for a span of time.
func (s *simulation) play(span time.Duration, flows ...*flow) {
	s.tb.Helper()
	const batch = 4096
	frames, due := make([]frame.Frame, len(flows)), make([]time.Duration, len(flows))
	for i, f := range flows {
		f.spec.Src, f.sent, f.passed = f.sources(0), 0, 0
		frames[i] = to(f.spec).Build()
	}
	packets, owners := make([]loader.Packet, batch), make([]*flow, 0, batch)
	judgements := make([]loader.Judgement, 0, batch)
	for ended := false; !ended; owners = owners[:0] {
		for len(owners) < batch {
			first := 0
			for i := range due {
				if due[i] < due[first] {
					first = i
				}
			}
			if ended = due[first] >= span; ended {
				break
			}
			f, packet := flows[first], &packets[len(owners)]
			frames[first].SetSource(f.sources(f.next))
			packet.Data = append(packet.Data[:0], frames[first].Bytes...)
			packet.Time, packet.Connection = s.now+due[first], f.connection
			f.next, f.sent, owners = f.next+1, f.sent+1, append(owners, f)
			due[first] = time.Duration(math.Round(float64(f.sent) / f.rate * float64(time.Second)))
		}
		var err error
		if judgements, err = s.Run(judgements[:0], packets[:len(owners)]...); err != nil {
			s.tb.Fatal(err)
		}
		for i, judgement := range judgements {
			if judgement.Verdict != stats.Dropped {
				owners[i].passed++
			}
		}
	}
	s.now += span
}

func within(tb testing.TB, what string, got, least, most float64) {
	tb.Helper()
	if !(got >= least && got <= most) {
		tb.Errorf("%s: %.6g, want %.6g to %.6g", what, got, least, most)
	} else {
		tb.Logf("%s: %.6g", what, got)
	}
}

func near(tb testing.TB, what string, got, want, tolerance float64) {
	tb.Helper()
	within(tb, what, got, want*(1-tolerance), want*(1+tolerance))
}
