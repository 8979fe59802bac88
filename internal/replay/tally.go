package replay

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/stats"
)

// rememberedSources bounds the sources whose refusals are counted, over all rules.
const rememberedSources = 1 << 16

// tally counts judgements by rule, and refusals by source. Bytes are as the capture gives them.
type tally struct {
	limiter *loader.Limiter
	rules   map[string]*ruleTally
	last    *ruleTally
	refused map[refusedKey]stats.Count
}

type ruleTally struct {
	name     string
	sourceOf func(netip.Addr) netip.Prefix
	outcomes []stats.Outcome
	forgot   bool
}

type refusedKey struct {
	rule   *ruleTally
	sender stats.Sender
}

func newTally(limiter *loader.Limiter) *tally {
	return &tally{limiter: limiter, rules: map[string]*ruleTally{}, last: &ruleTally{}, refused: map[refusedKey]stats.Count{}}
}

func (t *tally) add(judgement *loader.Judgement, from *origin) {
	if t.last.name != judgement.Rule {
		if t.last = t.rules[judgement.Rule]; t.last == nil {
			t.last = &ruleTally{name: judgement.Rule, sourceOf: t.limiter.SourceOf(judgement.Rule)}
			t.rules[judgement.Rule] = t.last
		}
	}
	rule := t.last
	outcome := rule.outcome(judgement)
	outcome.Packets++
	outcome.Bytes += uint64(from.bytes)
	if judgement.Verdict == stats.Passed {
		return
	}
	key := refusedKey{rule, stats.Sender{MAC: from.mac}}
	if from.addr.IsValid() {
		key.sender = stats.Sender{Prefix: rule.sourceOf(from.addr)}
	}
	count := t.refused[key]
	t.refused[key] = stats.Count{Packets: count.Packets + 1, Bytes: count.Bytes + uint64(from.bytes)}
	if len(t.refused) > rememberedSources {
		t.forgetLightest()
	}
}

func (r *ruleTally) outcome(judgement *loader.Judgement) *stats.Outcome {
	for i := range r.outcomes {
		if outcome := &r.outcomes[i]; outcome.Reason == judgement.Reason && outcome.Verdict == judgement.Verdict {
			return outcome
		}
	}
	r.outcomes = append(r.outcomes, stats.Outcome{Verdict: judgement.Verdict, Reason: judgement.Reason})
	return &r.outcomes[len(r.outcomes)-1]
}

// forgetLightest frees at least half of the table.
func (t *tally) forgetLightest() {
	counts := make([]uint64, 0, len(t.refused))
	for _, count := range t.refused {
		counts = append(counts, count.Packets)
	}
	slices.Sort(counts)
	median, kept := counts[len(counts)/2], make(map[refusedKey]stats.Count, rememberedSources+1)
	for key, count := range t.refused {
		if count.Packets > median {
			kept[key] = count
		} else {
			key.rule.forgot = true
		}
	}
	t.refused = kept
}

func (t *tally) report(top int) (*Report, error) {
	counters, err := t.limiter.Counters()
	if err != nil {
		return nil, err
	}
	sources := map[*ruleTally][]Source{}
	for key, count := range t.refused {
		sources[key.rule] = append(sources[key.rule], Source{key.sender, count})
	}
	report := &Report{Rules: []Rule{}}
	for _, counted := range counters.Rules {
		tallied := t.rules[counted.Name]
		if tallied == nil && counted.Internal {
			continue
		}
		tallied = cmp.Or(tallied, &ruleTally{})
		refused := sources[tallied]
		slices.SortFunc(refused, func(a, b Source) int {
			return cmp.Or(cmp.Compare(b.Refused.Packets, a.Refused.Packets), a.Source.Compare(b.Source))
		})
		rule := Rule{
			Name: counted.Name, Outcomes: append([]stats.Outcome{}, tallied.outcomes...), AutoBans: counted.AutoBans,
			Sources: append([]Source{}, refused[:min(top, len(refused))]...), RefusedSources: len(refused), SourcesExact: !tallied.forgot,
		}
		for _, outcome := range rule.Outcomes {
			rule.Add(outcome.Verdict, outcome.Count)
			report.Add(outcome.Verdict, outcome.Count)
		}
		report.Rules = append(report.Rules, rule)
	}
	return report, nil
}
