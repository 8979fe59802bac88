package loader_test

import (
	"net/netip"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/stats"
)

const withTotal = "rules: [{name: all, per_source: {rate: 1000/s}, total: {rate: 20k/s}}]\n"

func pool(count int, rate float64) *flow {
	return &flow{sources: testbed.Pool(testbed.Forged4, count), rate: rate}
}

// countRegulars returns how many of a flow's first sources the rule takes for regulars.
func (s *simulation) countRegulars(f *flow, count int) (regulars float64) {
	s.tb.Helper()
	probes := make([]loader.Probe, count)
	for i := range probes {
		probes[i] = loader.Probe{Rule: "all", Addr: f.sources(uint64(i))}
	}
	sources, err := s.Sources(probes...)
	if err != nil {
		s.tb.Fatal(err)
	}
	for _, source := range sources {
		if source.Standing == stats.Regular {
			regulars++
		}
	}
	return regulars
}

func TestRegularsOutliveAForgedFlood(t *testing.T) {
	s := simulate(t, withTotal)
	regulars, flood := clients(500, 4), forged(50_000)
	s.play(1500*time.Millisecond, regulars)
	if flood := s.counters().Rules[0].Flood; flood != nil {
		t.Errorf("a flood before it began: %+v", flood)
	}
	s.play(2*time.Second, regulars, flood)
	within(t, "regulars' share", regulars.share(), 1, 1)
	within(t, "passed", float64(regulars.passed+flood.passed), 2*20_000, 3*20_000)

	rule := s.counters().Rules[0]
	if rule.Flood == nil || rule.Flood.Level != "total" {
		t.Fatalf("the flood is reported as %+v", rule.Flood)
	}
	near(t, "the flood's length", rule.Flood.LastRefusal.Sub(rule.Flood.Since).Seconds(), 2, 0.15)
	near(t, "new sources", float64(rule.NewSources), 100_000, 0.02)
}

func TestLoweringATotalInAFloodSparesRegulars(t *testing.T) {
	s := simulate(t, withTotal)
	regulars, flood := clients(500, 4), pool(7000, 40_000)
	s.play(1500*time.Millisecond, regulars)
	s.play(time.Second, regulars, flood)
	s.apply("rules: [{name: all, per_source: {rate: 1000/s}, total: {rate: 5000/s}}]")
	s.play(500*time.Millisecond, regulars, flood)
	within(t, "regulars' share", regulars.share(), 1, 1)
	near(t, "passed", float64(regulars.passed+flood.passed), 2500, 0.01)
}

func TestAPoolDoesNotBecomeRegularByLastingOrPausing(t *testing.T) {
	long(t)
	for name, rate := range map[string]float64{"fast": 200_000, "slow to drain the burst": 21_000} {
		t.Run(name, func(t *testing.T) {
			s := simulate(t, withTotal)
			regulars, flood := clients(500, 4), pool(7000, rate)
			s.play(2*time.Second, regulars)
			s.play(time.Duration(2e6/rate)*time.Second/4+time.Second, regulars, flood)
			for _, pause := range []time.Duration{2 * time.Second, 50 * time.Second, 90 * time.Second} {
				s.play(pause, regulars)
				flood.rate = 200_000
				s.play(2*time.Second, regulars, flood)
				within(t, "regulars' share after a pause of "+pause.String(), regulars.share(), 1, 1)
				within(t, "regulars in the pool", s.countRegulars(flood, 7000), 0, 0)
			}
		})
	}
}

func TestClientsThatAllSendAtOnceBecomeRegulars(t *testing.T) {
	long(t)
	s := simulate(t, "rules: [{name: all, total: {rate: 2000/s}}]")
	crowd := clients(500, 1e6)
	for range 2 {
		s.play(time.Microsecond, crowd)
		s.now += 1100 * time.Millisecond
	}
	s.play(time.Second, forged(50_000))
	within(t, "regulars", s.countRegulars(crowd, 500), 500, 500)
}

// withIdleRegulars starts with a small table that is full of regulars who never return.
func withIdleRegulars(t *testing.T) (s *simulation, lastVisitors *flow) {
	s = simulate(t, withTotal+"tables: {regulars: 16k}")
	for visit := range uint64(10) { // three tables' worth
		base := testbed.Scatter(testbed.Regulars6).Skip(visit * 5000)
		lastVisitors = &flow{sources: func(i uint64) netip.Addr { return base(i % 5000) }, rate: 5000}
		s.play(3*time.Second, lastVisitors)
		s.now += 10 * time.Minute
	}
	return s, lastVisitors
}

func TestClientsThatTakeTurnsDoNotKeepEachOtherOut(t *testing.T) {
	long(t)
	for _, period := range []time.Duration{time.Second, 30 * time.Second} {
		s, _ := withIdleRegulars(t)
		regulars := clients(2000, 1/period.Seconds()) // four or more in some 35 lines
		s.play(5*period, regulars)
		within(t, "regulars among clients that send every "+period.String(), s.countRegulars(regulars, 2000), 1997, 2000)
	}
}

func TestALineWithTooManyClientsLearnsAllThatFit(t *testing.T) {
	long(t)
	s := simulate(t, withTotal+"tables: {regulars: 16k}")
	regulars := clients(12_000, 1) // one in twenty is a ninth or later in its line
	s.play(20*time.Second, regulars)
	within(t, "share that is regular", s.countRegulars(regulars, 12_000)/12_000, 0.93, 0.97)
}

func TestAScanLeavesIdleRegularsTheirPlaces(t *testing.T) {
	long(t)
	s, visitors := withIdleRegulars(t)
	scan := forged(5000)
	s.play(5*time.Second, scan) // takes the ways that each line keeps for learning
	before := s.countRegulars(visitors, 5000)
	within(t, "idle regulars", before, 4500, 5000)
	s.play(30*time.Second, scan)
	near(t, "idle regulars after a long scan", s.countRegulars(visitors, 5000), before, 0.002)
}

func TestRegularsAreLearnedAfterFloodsAndPastVisitors(t *testing.T) {
	long(t)
	s, _ := withIdleRegulars(t)
	s.play(2*time.Second, forged(200_000))
	s.now += 2 * time.Minute

	regulars := clients(500, 4)
	s.play(3*time.Second, regulars)
	s.play(20*time.Second, forged(50_000)) // in which they are silent
	s.play(time.Second, forged(200_000), regulars)
	within(t, "regulars' share", regulars.share(), 0.999, 1)

	s.now += 25 * time.Hour
	s.burst(from(alice), 1)
	within(t, "regulars after a day's silence", s.countRegulars(regulars, 500), 0, 0)
}

func TestNewcomersThatComeBackGoAheadOfStrangers(t *testing.T) {
	long(t)
	s := simulate(t, withTotal)
	flood, newcomers := forged(1e6), clients(1000, 1) // each retries after a second, as TCP does
	s.play(500*time.Millisecond, flood)
	s.play(time.Second, flood, newcomers)
	within(t, "share of first tries", newcomers.share(), 0, 0.1)
	s.play(time.Second, flood, newcomers)
	within(t, "share of second tries", newcomers.share(), 0.99, 1)
}

func TestNewcomersKeepAShareWhenRegularsWantItAll(t *testing.T) {
	long(t)
	s := simulate(t, withTotal)
	regulars := clients(500, 4)
	s.play(2*time.Second, regulars)
	regulars.rate = 200_000
	newcomers := pool(1000, 20_000)
	s.play(2*time.Second, regulars, newcomers)
	s.play(2*time.Second, regulars, newcomers)
	near(t, "newcomers' packets a second", float64(newcomers.passed)/2, 20_000/16, 0.05)
	near(t, "all packets a second", float64(newcomers.passed+regulars.passed)/2, 20_000, 0.01)
}

func TestAnyoneCanUseAllOfATotalsRate(t *testing.T) {
	long(t)
	for _, limit := range []string{"rate: 1000/s", "rate: 1000/s, burst: 1", "rate: 1000/s, burst: 3", "bandwidth: 512kbit/s"} {
		s := simulate(t, "rules: [{name: all, total: {"+limit+"}}]")
		strangers := forged(1000)
		s.play(5*time.Second, strangers)
		within(t, limit, strangers.share(), 1, 1)
		strangers.rate = 20_000
		s.play(2*time.Second, strangers)
		s.play(5*time.Second, strangers)
		near(t, limit+", flooded", float64(strangers.passed), 5000, 0.001)
	}
}

func TestAFloodedSubnetKeepsItsRegularsAndSparesOthers(t *testing.T) {
	long(t)
	s := simulate(t, "rules: [{name: all, per_source: {rate: 1000/s}, per_subnet: {rate: 5000/s}}]")
	subnet := netip.MustParsePrefix("2001:db8:a::/48")
	resident, flood := one(alice6, 4), &flow{sources: testbed.Scatter(subnet).Skip(1), rate: 100_000}
	s.play(2*time.Second, resident)
	s.play(time.Second, resident, flood)
	others := clients(100, 4)
	s.play(3*time.Second, resident, flood, others)
	near(t, "the subnet's packets a second", float64(flood.passed+resident.passed)/3, 5000, 0.02)
	within(t, "its regular's share", resident.share(), 1, 1)
	within(t, "other subnets' share", others.share(), 1, 1)
	within(t, "regulars learned elsewhere meanwhile", s.countRegulars(others, 100), 100, 100)
	within(t, "regulars in the flood", s.countRegulars(flood, 60_000), 0, 1)
}

func TestSecondChances(t *testing.T) {
	s := simulate(t, `
deny: [203.0.113.0/24]
rules:
- {name: budget, match: {port: 22}, per_source: {rate: 1/min, burst: 1}, established: {rate: 1/min, burst: 10}}
- {name: none, per_source: {rate: 1/min, burst: 1}}`)
	packet := func(source netip.Addr, port uint16, flags uint8, connection loader.Connection) loader.Packet {
		p := packetOf(frame.Spec{Src: source, Protocol: frame.TCP, TCPFlags: flags, DstPort: port})
		p.Connection = connection
		return p
	}
	s.expectBurst("replies", packet(alice, 50_000, frame.ACK, loader.Reply), 100, 100)
	s.expectBurst("a SYN is no reply", packet(alice, 50_000, frame.SYN, loader.Reply), 100, 0)
	s.expectBurst("an open connection with a budget", packet(alice, 22, frame.ACK, loader.OpenConnection), 100, 11)
	s.expectBurst("and with none", packet(bob, 80, frame.ACK, loader.OpenConnection), 100, 1)
	s.expectBurst("denied replies", packet(addr("203.0.113.9"), 50_000, frame.ACK, loader.Reply), 100, 0)
}

func TestADownloadIsNoFloodAndStarvesNobody(t *testing.T) {
	long(t)
	s := simulate(t, "rules: [{name: all, total: {rate: 20k/s}}]")
	download, others := one(alice, 100_000), clients(2000, 4)
	download.connection = loader.Reply
	s.play(3*time.Second, download, others)
	within(t, "the download's share", download.share(), 1, 1)
	within(t, "the others' share", others.share(), 1, 1)
	within(t, "regulars learned meanwhile", s.countRegulars(others, 2000), 2000, 2000)
}

// BenchmarkRegularsAfterAWeek ages default tables with a week of scans, passing visitors and floods,
// and then reports what 100,000 regulars get through 10 Mpps of forged flood.
func BenchmarkRegularsAfterAWeek(b *testing.B) {
	for b.Loop() {
		s := simulate(b, "rules: [{name: all, per_source: {rate: 1000/s}, total: {rate: 1M/s}}]")
		strangers := forged(0)
		for hour := range uint64(7 * 24) {
			strangers.rate = 50_000
			s.play(2*time.Second, strangers)
			base := testbed.Scatter(testbed.Regulars6).Skip(hour * 10_000)
			s.play(3*time.Second, &flow{sources: func(i uint64) netip.Addr { return base(i % 10_000) }, rate: 10_000})
			if hour%24 == 12 {
				strangers.rate = 5e6
				s.play(time.Second, strangers)
			}
			s.now += time.Hour - 5*time.Second
		}
		regulars := clients(100_000, 1)
		strangers.rate = 50_000
		s.play(30*time.Second, regulars, strangers)
		strangers.rate = 10e6
		s.play(3*time.Second, regulars, strangers)
		b.ReportMetric(100*regulars.share(), "%regulars")
		within(b, "regulars' share", regulars.share(), 0.999, 1)
		within(b, "passed", float64(regulars.passed+strangers.passed), 3e6, 4e6)
	}
}
