package loader_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/pkg/stats"
)

const year = 365 * 24 * time.Hour

func perSource(rate string, burst int) string {
	return fmt.Sprintf("rules: [{name: all, per_source: {rate: %s, burst: %d}}]\n", rate, burst)
}

func TestBurstOfTwentyAtFiveInTenSeconds(t *testing.T) {
	s := simulate(t, perSource("5/10s", 20))
	s.expectBurst("at once", from(alice), 20, 20)
	s.expectBurst("the 21st", from(alice), 1, 0)
	s.expectBurst("another source", from(bob), 21, 20)

	s.now += 40*time.Second - time.Millisecond
	s.expectBurst("just short of 40 idle seconds", from(bob), 21, 19)
	s.now += time.Millisecond
	s.expectBurst("after 40 idle seconds", from(alice), 21, 20)

	flood := one(alice, 10)
	s.play(time.Minute, flood)
	s.play(time.Minute, flood)
	within(t, "packets in a minute", float64(flood.passed), 30, 30)
}

// referenceBucket is the textbook token bucket. It follows the program's verdicts, so that a
// disagreement within the slack does not add up.
type referenceBucket struct {
	tokens float64
	at     time.Duration
}

// TestAgreesWithAReferenceBucket gives each rule a random rate and burst, in packets or bytes. In the
// smallest table, sources keep moving between the front and the hash map, and some are spilled.
func TestAgreesWithAReferenceBucket(t *testing.T) {
	random := rand.New(rand.NewPCG(2027, 1))
	logUniform := func(least, most float64) float64 { return least * math.Pow(most/least, random.Float64()) }
	rules := 256
	if testing.Short() {
		rules = 16
	}
	p := &policy.Policy{}
	for i := range rules {
		limit := &policy.Limit{IPv4Prefix: 32, IPv6Prefix: 64}
		if i%4 == 3 {
			perHour := uint64(logUniform(125, 50e9) * 3600)
			limit.Bytes = &policy.Bucket{Rate: policy.Rate{Tokens: perHour, Per: time.Hour}, Burst: uint64(logUniform(1514, 1e6))}
		} else {
			perHour := uint64(logUniform(1, 100e6*3600))
			limit.Packets = &policy.Bucket{Rate: policy.Rate{Tokens: perHour, Per: time.Hour}, Burst: uint64(logUniform(1, 300))}
		}
		port := uint16(10_000 + i)
		p.Rules = append(p.Rules, policy.Rule{
			Name: fmt.Sprint(i), Cost: 1, PerSource: limit, Match: policy.Match{Ports: []policy.Span{{First: port, Last: port}}},
		})
	}
	s := simulateConfig(t, loader.Config{Policy: p})
	s.now = 9 * year

	var passed, dropped int
	for i, rule := range p.Rules {
		bucket, typical := rule.PerSource.Packets, 1.0
		if bucket == nil {
			bucket, typical = rule.PerSource.Bytes, 800
		}
		rate, burst := bucket.Rate.PerSecond(), float64(bucket.Burst)
		sources := []netip.Addr{alice, bob, alice6}
		var packets []loader.Packet
		var owners []int
		for range 12 {
			// Phases range from idle to a hundred times the rate.
			gap := typical / rate / logUniform(0.1, 300)
			for range random.IntN(200) {
				s.now += time.Duration(min(random.ExpFloat64()*gap, 3600) * 1e9)
				owner := random.IntN(len(sources))
				packet := packetOf(frame.Spec{Src: sources[owner], DstPort: uint16(10_000 + i)})
				packet.Time, packet.Length = s.now, 64+random.IntN(1450)
				packets, owners = append(packets, packet), append(owners, owner)
			}
		}

		references := []referenceBucket{{burst, 0}, {burst, 0}, {burst, 0}}
		// Two nanoseconds of rounding, and the cost's own rounding over one burst.
		slack := rate*2e-9 + burst*(rate/65536e9+1e-9)
		for n, judgement := range s.run(packets) {
			reference, cost := &references[owners[n]], 1.0
			if rule.PerSource.Bytes != nil {
				cost = float64(packets[n].Length)
			}
			reference.tokens = min(burst, reference.tokens+(packets[n].Time-reference.at).Seconds()*rate)
			reference.at = packets[n].Time
			drift := slack + float64(n)*cost*rate/65536e9
			if judgement.Verdict == stats.Passed {
				passed++
				if reference.tokens -= cost; reference.tokens < -drift {
					t.Fatalf("%v: packet %d passed %g tokens short", rule.PerSource, n, -reference.tokens)
				}
			} else if dropped++; reference.tokens > cost+drift {
				t.Fatalf("%v: packet %d of cost %g was refused with %g tokens left", rule.PerSource, n, cost, reference.tokens)
			}
		}
	}
	promoted := s.counters().Tables.Promoted
	t.Logf("%d passed, %d dropped, %d buckets entered the hash map", passed, dropped, promoted)
	if passed < rules*100 || dropped < rules*100 || promoted < uint64(rules) {
		t.Error("the traffic did not exercise both verdicts and both tables")
	}
}

func TestRatesAreRightAcrossTheRangeAfterAnyUptime(t *testing.T) {
	long(t)
	limits := []struct {
		text string
		rate float64 // packets of 64 bytes a second
	}{
		{"rate: 1/hour, burst: 2", 1.0 / 3600},
		{"rate: 0.7/s, burst: 2", 0.7},
		{"rate: 333k/s, burst: 5", 333e3},
		{"rate: 60M/s, burst: 10", 60e6},
		{"rate: 100M/s, burst: 10", 100e6},
		{"bandwidth: 1kbit/s, bandwidth_burst: 1514B", 125.0 / 64},
		{"bandwidth: 400Gbit/s, bandwidth_burst: 1514B", 50e9 / 64},
	}
	text := "rules:\n"
	for i, limit := range limits {
		text += fmt.Sprintf("- {name: r%d, match: {port: %d}, per_source: {%s}}\n", i, 100+i, limit.text)
	}
	s := simulate(t, text)
	for _, uptime := range []time.Duration{0, 13 * year} {
		s.now = max(s.now, uptime)
		for i, limit := range limits {
			flood := one(alice, 2*limit.rate)
			flood.spec.DstPort = uint16(100 + i)
			packets := func(n float64) time.Duration { return time.Duration(n / limit.rate * 1e9) }
			s.play(packets(100), flood)
			s.play(packets(8000), flood)
			near(t, limit.text, float64(flood.passed), 8000, 0.001)
		}
	}
}

func TestARateChangeHoldsAtOnce(t *testing.T) {
	long(t)
	s := simulate(t, perSource("1/min", 10))
	s.expectBurst("the first burst", from(alice), 20, 10)
	s.expectBurst("a part of the burst", from(bob), 4, 4)

	s.apply(perSource("1/min", 10))
	s.expectBurst("the same policy again", from(alice), 20, 0)

	s.apply(perSource("1000/s", 10))
	s.expectBurst("going up refills nothing", from(alice), 20, 0)
	s.expectBurst("a debt keeps its tokens", from(bob), 20, 6)
	s.now += 5 * time.Millisecond
	s.expectBurst("and is paid at the new rate", from(alice), 20, 5)

	s.apply(perSource("1/s", 3))
	s.expectBurst("going down refills nothing", from(alice), 20, 0)
	s.now += 2 * time.Second
	s.expectBurst("nobody owes more than the new burst", from(alice), 20, 2)

	s.apply(perSource("1/s", 100))
	s.expectBurst("a larger burst adds the difference", from(alice), 200, 97)
}

func TestADebtFollowsChangesThatItsSourceSleptThrough(t *testing.T) {
	long(t)
	s := simulate(t, perSource("1/min", 10))
	s.burst(from(alice), 20)
	s.apply(perSource("1/s", 10))
	s.now += 3 * time.Second
	s.apply(perSource("1/hour", 10))
	s.now += time.Minute
	s.expectBurst("three seconds at 1/s", from(alice), 20, 3)

	// More changes than a word can count must not leave hours of debt.
	for i := range 8 {
		s.apply(perSource(fmt.Sprintf("%d/s", 1000+i), 10))
	}
	s.now += time.Second
	s.expectBurst("after eight changes", from(alice), 20, 10)
}

func TestBucketsAndCountersFollowARulesName(t *testing.T) {
	long(t)
	const dns, rest = "{name: dns, match: {port: 53}, per_source: {rate: 1/min, burst: 5}}", "{name: %s, per_source: {rate: 1/min, burst: 2}}"
	query := packetOf(frame.Spec{Src: alice, DstPort: 53})
	s := simulate(t, "rules: ["+dns+", "+fmt.Sprintf(rest, "a")+"]")
	s.expectBurst("dns", query, 10, 5)
	s.expectBurst("the other rule has its own bucket", from(alice), 10, 2)

	for _, name := range []string{"b", "c"} { // c takes the slot that a had
		s.apply("rules: [{name: first, match: {port: 1}}, " + dns + ", " + fmt.Sprintf(rest, name) + "]")
	}
	s.expectBurst("dns, moved", query, 10, 0)
	s.expectBurst("a new rule", from(alice), 3, 2)
	counters := s.counters()
	if dns, c := counters.Rules[1], counters.Rules[2]; dns.Dropped.Packets != 15 || c.Dropped.Packets != 1 || c.Passed.Packets != 2 {
		t.Errorf("dns has %+v and c has %+v", dns.Totals, c.Totals)
	}
	if counters.Dropped.Packets != 15+8+1 {
		t.Errorf("%d dropped in all, want those of removed rules too", counters.Dropped.Packets)
	}
}

func TestAllLimitsPayOrNone(t *testing.T) {
	s := simulate(t, `rules: [{name: all, cost: 2,
  per_source: {rate: 1/min, burst: 20, bandwidth: 1kbit/s, bandwidth_burst: 2000B},
  per_subnet: {rate: 1/min, burst: 1000}, total: {rate: 1/min, burst: 1000}}]`)
	large := from(alice)
	large.Length = 1500
	s.expectBurst("large packets", large, 500, 1)
	s.expectBurst("small ones, from the bytes that are left", from(alice), 500, 7)

	sources, err := s.Sources(loader.Probe{Rule: "all", Addr: alice})
	if err != nil {
		t.Fatal(err)
	}
	for i, want := range []float64{20 - 16, 2000 - 1500 - 7*64, 1000 - 16, 1000 - 16} {
		bucket := sources[0].Buckets[i]
		near(t, bucket.Level+" "+bucket.Unit, bucket.Tokens, want, 1e-6)
	}
	near(t, "seconds until 60 bytes pass", sources[0].Wait.Seconds(), (60.0-52)/125, 1e-3)
}

func TestSourcesAreGroupedByPrefix(t *testing.T) {
	s := simulate(t, perSource("1/min", 1))
	for _, c := range []struct {
		source string
		passes int
	}{
		{"192.0.2.1", 1}, {"192.0.2.2", 1},
		{"2001:db8::1", 1}, {"2001:db8::2", 0}, {"2001:db8:0:1::1", 1},
		{"c000:201::", 1}, // the same first bytes as 192.0.2.1
		{"fe80::1", 1}, {"fe80::2", 1}, {"fe80::2", 0},
	} {
		s.expectBurst(c.source, from(addr(c.source)), 1, c.passes)
	}
}

func TestObserveDropsNothing(t *testing.T) {
	config := configOf(t, "deny: [198.51.100.1]\n"+perSource("1/min", 1))
	config.Observe = true
	s := simulateConfig(t, config)
	s.expectBurst("limited", from(alice), 10, 10)
	s.expectBurst("denied", from(bob), 10, 10)
	if totals := s.counters().Totals; totals.WouldDrop.Packets != 19 || totals.Passed != (stats.Count{Packets: 1, Bytes: 64}) {
		t.Errorf("counted %+v", totals)
	}
}

func TestATwiceTooFastSourceIsHeldInAForgedFlood(t *testing.T) {
	long(t)
	for _, c := range []struct {
		rate        float64
		burst       int
		floodPerSec float64
		span        time.Duration
	}{{1000, 100, 2e6, time.Second}, {10, 10, 200e3, 10 * time.Second}, {100, 1, 1e6, 2 * time.Second}} {
		s := simulate(t, perSource(fmt.Sprintf("%g/s", c.rate), c.burst))
		flood, source := forged(c.floodPerSec), one(alice, 2*c.rate)
		s.play(c.span/4, flood)
		s.play(c.span, flood, source)
		near(t, fmt.Sprintf("passed at %g/s", c.rate), float64(source.passed), float64(c.burst)+c.rate*c.span.Seconds(), 0.02)
		within(t, "share of new sources let in", flood.share(), 1, 1)
	}
}

func TestARefusedSourceOutlastsTenMillionForgedOnes(t *testing.T) {
	long(t)
	s := simulate(t, perSource("1/min", 1))
	s.expectBurst("before", from(alice), 2, 1)
	flood := forged(1e6)
	s.play(10*time.Second, flood)
	s.expectBurst("after", from(alice), 2, 0)
	within(t, "share of new sources let in", flood.share(), 1-1e-6, 1)

	tables := s.counters().Tables
	within(t, "buckets that reached the hash map", float64(tables.Promoted), 1, 10)
	within(t, "debts forgotten", float64(tables.Forgotten), 9e6, 10e6)
	s.now += 50 * time.Second
	s.expectBurst("a minute on", from(alice), 2, 1)
}

func TestHeavySourcesStayExactWhenTheyShareALine(t *testing.T) {
	long(t)
	s := simulate(t, perSource("10/s", 20)+"tables: {sources: 4096}")
	const count = 3000 // three to a line on average, so a fifth of the lines overflow
	heavy := &flow{sources: testbed.Pool(testbed.Regulars4, count), rate: count * 50}
	s.play(5*time.Second, heavy)
	s.play(10*time.Second, heavy, forged(5000))
	near(t, "packets a source", float64(heavy.passed)/count, 100, 0.001)
	within(t, "spills", float64(s.counters().Tables.Spilled), 1000, math.MaxFloat64)
}

func TestSourcesThatTakeTurnsAreAllHeld(t *testing.T) {
	long(t)
	s := simulate(t, perSource("1/s", 2))
	const count = 150_000 // one line in twelve gets more than it has entries
	botnet := &flow{sources: testbed.Pool(testbed.Forged4, count), rate: count * 5}
	s.play(8*time.Second, botnet)
	s.play(4*time.Second, botnet)
	near(t, "packets a source", float64(botnet.passed)/count, 4, 0.01)
}

func TestTheSmallestDebtsAreForgottenFirst(t *testing.T) {
	long(t)
	s := simulate(t, perSource("1/min", 20)+"tables: {sources: 1024}")
	s.expectBurst("a large debt", from(alice), 21, 20)
	for source := range uint64(20_000) {
		s.burst(from(testbed.Scatter(testbed.Forged4)(source)), 3) // enough to reach the hash map
	}
	s.expectBurst("after twenty tables of smaller ones", from(alice), 1, 0)
	within(t, "spills counted", float64(s.counters().Tables.Spilled), 15_000, 20_000)
}

func TestResizingTablesKeepsDebtsAndRegulars(t *testing.T) {
	long(t)
	const rule = "rules: [{name: all, per_source: {rate: 1/min, burst: 20}, total: {rate: 1000/s}}]\n"
	s := simulate(t, rule)
	regulars := clients(100, 1)
	s.play(4*time.Second, regulars)
	s.expectBurst("before", from(alice), 30, 20)
	for _, sizes := range []string{"{sources: 1M, regulars: 1M, newcomers: 16M}", "{sources: 4k, regulars: 4k, newcomers: 64k}"} {
		s.apply(rule + "tables: " + sizes)
		s.expectBurst(sizes, from(alice), 30, 0)
		s.play(time.Second, forged(50_000))
		s.play(time.Second, forged(50_000), regulars)
		within(t, "regulars' share", regulars.share(), 1, 1)
	}
}
