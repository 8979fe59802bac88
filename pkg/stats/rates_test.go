package stats_test

import (
	"slices"
	"testing"
	"time"

	"github.com/weir-xdp/weir/pkg/stats"
)

// countedRule has counted 100-byte packets for each reason.
func countedRule(name string, newSources uint64, packets map[stats.Reason]uint64) stats.Rule {
	rule := stats.Rule{Name: name, NewSources: newSources}
	for reason, count := range packets {
		outcome := stats.Outcome{Verdict: stats.Dropped, Reason: reason, Count: stats.Count{Packets: count, Bytes: 100 * count}}
		if reason == stats.WithinLimit {
			outcome.Verdict = stats.Passed
		}
		rule.Outcomes = append(rule.Outcomes, outcome)
		rule.Add(outcome.Verdict, outcome.Count)
	}
	return rule
}

func TestRatesPairRulesByName(t *testing.T) {
	before := &stats.Counters{Rules: []stats.Rule{
		countedRule("restarted", 900, nil),
		countedRule("dns", 10, map[stats.Reason]uint64{stats.WithinLimit: 100, stats.SourceRate: 500, stats.SubnetRate: 7}),
	}}
	after := &stats.Counters{Rules: []stats.Rule{
		countedRule("dns", 30, map[stats.Reason]uint64{stats.WithinLimit: 300, stats.SourceRate: 520, stats.SubnetRate: 7, stats.TotalBandwidth: 80}),
		countedRule("added", 4, nil),
		countedRule("restarted", 6, nil),
	}}
	rates := stats.Between(before, after, 2*time.Second)
	dns := rates.Rules[0]
	if dns.Passed != (stats.Rate{Packets: 100, Bytes: 10_000}) || dns.Dropped.Packets != 50 || rates.NewSources != 10+2+3 {
		t.Errorf("got %+v", rates)
	}
	want := []stats.Refusal{{Reason: stats.TotalBandwidth, Level: "total", Packets: 40}, {Reason: stats.SourceRate, Level: "per_source", Packets: 10}}
	if !slices.Equal(dns.Refusing, want) {
		t.Errorf("refusing %v, want %v", dns.Refusing, want)
	}
	if still := stats.Between(before, after, 0); still.NewSources != 0 {
		t.Errorf("an empty span gave %+v", still)
	}
}

func TestForgedFlood(t *testing.T) {
	for name, c := range map[string]struct {
		newSources, passed uint64
		level              string
		want               bool
	}{
		"forged":            {50_000, 51_000, "per_source", true},
		"held by a total":   {50_000, 51_000, "total", false},
		"a trickle":         {300, 300, "per_source", false},
		"busy real clients": {20_000, 400_000, "per_source", false},
	} {
		rule := countedRule("dns", c.newSources, map[stats.Reason]uint64{stats.WithinLimit: c.passed})
		rule.Limits = []stats.Limit{{Level: c.level}}
		now := stats.Between(&stats.Counters{}, &stats.Counters{Rules: []stats.Rule{rule}}, time.Second).Rules[0].ForgedFlood
		if ever := rule.PassedForgedFlood(); now != c.want || ever != c.want {
			t.Errorf("%s: passing is %v and passed is %v, want %v", name, now, ever, c.want)
		}
	}
}
