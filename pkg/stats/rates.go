package stats

import (
	"cmp"
	"slices"
	"time"
)

// Rate is traffic a second.
type Rate struct {
	Packets float64 `json:"packets"`
	Bytes   float64 `json:"bytes"`
}

// Flow splits traffic a second by verdict.
type Flow struct {
	Passed    Rate `json:"passed"`
	Dropped   Rate `json:"dropped"`
	WouldDrop Rate `json:"would_drop"`
}

// Rates is how fast the counters moved between two readings. Every figure but Seconds is a second's.
type Rates struct {
	Seconds float64 `json:"seconds"` // between the readings
	Flow
	NewSources float64     `json:"new_sources"`
	Forgotten  float64     `json:"forgotten"`
	Rules      []RuleRates `json:"rules"` // in the order of the later reading's rules
}

// RuleRates is one rule's part of [Rates].
type RuleRates struct {
	Name string `json:"name"`
	Flow
	NewSources float64 `json:"new_sources"`
	// Refusing lists why packets were dropped, or would have been, the commonest first.
	Refusing []Refusal `json:"refusing"`
	// ForgedFlood means that what looks like a forged flood is passing, because the rule has no total.
	ForgedFlood bool `json:"forged_flood"`
}

// Refusal is the packets a second that one reason accounts for.
type Refusal struct {
	Reason  Reason  `json:"reason"`
	Level   string  `json:"level"`
	Packets float64 `json:"packets"`
}

// Level names the part of a policy that refuses packets for this reason: per_source, per_subnet,
// total, deny or ban. It is empty for a reason to pass.
func (r Reason) Level() string {
	switch r {
	case SourceRate, SourceBandwidth:
		return "per_source"
	case SubnetRate, SubnetBandwidth:
		return "per_subnet"
	case TotalRate, TotalBandwidth:
		return "total"
	case Denied:
		return "deny"
	case Banned, AutoBanned:
		return "ban"
	default:
		return ""
	}
}

// Between returns the rates over the span from one reading to a later one. Rules are paired by name.
// A counter that is new, or has gone back because weir was attached afresh, counts from zero.
func Between(before, after *Counters, span time.Duration) Rates {
	over := interval(span.Seconds())
	rates := Rates{
		Seconds:   span.Seconds(),
		Flow:      over.flow(before.Totals, after.Totals),
		Forgotten: over.rate(before.Tables.Forgotten, after.Tables.Forgotten),
		Rules:     make([]RuleRates, len(after.Rules)),
	}
	earlier := make(map[string]Rule, len(before.Rules))
	for _, rule := range before.Rules {
		earlier[rule.Name] = rule
	}
	for i, rule := range after.Rules {
		rates.Rules[i] = over.rule(earlier[rule.Name], rule)
		rates.NewSources += rates.Rules[i].NewSources
	}
	return rates
}

// interval is a number of seconds.
type interval float64

func (over interval) rate(before, after uint64) float64 {
	if over <= 0 {
		return 0
	}
	if after >= before {
		after -= before
	}
	return float64(after) / float64(over)
}

func (over interval) flow(before, after Totals) Flow {
	traffic := func(before, after Count) Rate {
		return Rate{over.rate(before.Packets, after.Packets), over.rate(before.Bytes, after.Bytes)}
	}
	return Flow{traffic(before.Passed, after.Passed), traffic(before.Dropped, after.Dropped), traffic(before.WouldDrop, after.WouldDrop)}
}

func (over interval) rule(before, after Rule) RuleRates {
	rates := RuleRates{
		Name:       after.Name,
		Flow:       over.flow(before.Totals, after.Totals),
		NewSources: over.rate(before.NewSources, after.NewSources),
		Refusing:   []Refusal{},
	}
	for _, outcome := range after.Outcomes {
		var earlier uint64
		for _, was := range before.Outcomes {
			if was.Verdict == outcome.Verdict && was.Reason == outcome.Reason {
				earlier = was.Packets
			}
		}
		if packets := over.rate(earlier, outcome.Packets); packets > 0 && outcome.Verdict != Passed {
			rates.Refusing = append(rates.Refusing, Refusal{outcome.Reason, outcome.Reason.Level(), packets})
		}
	}
	slices.SortStableFunc(rates.Refusing, func(a, b Refusal) int { return cmp.Compare(b.Packets, a.Packets) })

	// Real clients repeat themselves. A quiet one that the table forgot also counts as new, so a
	// trickle of new sources means nothing.
	const leastNewSources, leastShare = 1000, 0.25
	rates.ForgedFlood = after.openToForgery() && rates.Passed.Packets >= leastNewSources &&
		rates.NewSources >= max(leastNewSources, leastShare*rates.Passed.Packets)
	return rates
}

func (r *Rule) openToForgery() bool {
	return !r.Internal && !slices.ContainsFunc(r.Limits, func(l Limit) bool { return l.Level == "total" })
}

// PassedForgedFlood reports whether the rule has no total and, over its whole life, has passed
// little but packets from sources that it had not seen. It needs only one reading.
func (r *Rule) PassedForgedFlood() bool {
	const leastNewSources = 10_000
	return r.openToForgery() && r.Passed.Packets >= leastNewSources &&
		r.NewSources >= max(leastNewSources, r.Passed.Packets/10*9)
}
