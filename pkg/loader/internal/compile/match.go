package compile

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/internal/xdp"
	"github.com/weir-xdp/weir/pkg/policy"
)

// deBruijn has every six-bit pattern in it once; match.h multiplies by the same number.
const deBruijn = 0x03f79d71b4cb0a89

// addMatching builds, for each field of a packet, the set of rules that each value can match.
func (t *Tables) addMatching(p *policy.Policy) {
	rules := p.Rules
	if last := slices.IndexFunc(rules, func(r policy.Rule) bool { return r.Match.IsEmpty() }); last >= 0 {
		rules = rules[:last+1]
	}
	// Set 0 holds every rule, so that a zero anywhere is no condition.
	t.intern(setOf(rules, func(*policy.Rule) bool { return true }))
	t.addLists(p, rules)

	switch {
	case len(rules) == 0:
		t.Settings.OnlyRule = uint32(xdp.WeirInternalRuleRULE_UNMATCHED)
	case rules[0].Match.IsEmpty():
		t.Settings.OnlyRule = uint32(xdp.FirstRule)
	default:
		t.useIf(true, xdp.WeirFeatureUSES_MATCH)
		t.useIf(len(rules) > 64, xdp.WeirFeatureUSES_MANY_RULES)
		for bit := range 64 {
			t.Settings.LowestBit[uint64(deBruijn)<<bit>>58] = uint8(bit)
		}
		t.addProtocols(rules)
		t.addValues(rules)
	}
}

func setOf(rules []policy.Rule, accepts func(*policy.Rule) bool) (set xdp.WeirRuleSet) {
	for i := range rules {
		if accepts(&rules[i]) {
			include(&set, i)
		}
	}
	return set
}

func include(set *xdp.WeirRuleSet, rule int) { set.Word[rule/64] |= 1 << (rule % 64) }

func (t *Tables) intern(set xdp.WeirRuleSet) uint32 {
	index, known := t.setIndex[set]
	if !known {
		index = uint32(len(t.RuleSets))
		t.setIndex[set], t.RuleSets = index, append(t.RuleSets, set)
	}
	return index
}

// enforces says whether a rule may take a packet whose deciding field cannot be read. A rule that
// drops nothing may not, or hiding the field would be a way round the rules after it.
func enforces(rule *policy.Rule) bool { return rule.Limited() && !rule.Observe }

func (t *Tables) addProtocols(rules []policy.Rule) {
	for index := range t.Settings.ProtocolSet {
		protocol, syn, fragment := uint8(index), index&0x100 != 0, index&0x200 != 0
		t.Settings.ProtocolSet[index] = t.intern(setOf(rules, func(r *policy.Rule) bool {
			m := &r.Match
			return (len(m.Protocols) == 0 || slices.Contains(m.Protocols, protocol)) &&
				(m.SYN == nil || *m.SYN == (syn && protocol == unix.IPPROTO_TCP)) &&
				(m.Fragment == nil || *m.Fragment == fragment)
		}))
	}
	t.Settings.UnknownProtocolSet = t.intern(setOf(rules, func(r *policy.Rule) bool {
		return enforces(r) || len(r.Match.Protocols) == 0 && r.Match.SYN == nil && r.Match.Fragment == nil
	}))
	t.Settings.NoProtocolSet = t.intern(setOf(rules, func(r *policy.Rule) bool { return r.Match.IsEmpty() }))
}

func (t *Tables) addValues(rules []policy.Rule) {
	for _, field := range []struct {
		feature xdp.WeirFeature
		spans   func(*policy.Rule) []policy.Span
		set     func(*xdp.WeirValueSets) *uint32
	}{
		{
			xdp.WeirFeatureUSES_PORT,
			func(r *policy.Rule) []policy.Span { return r.Match.Ports },
			func(s *xdp.WeirValueSets) *uint32 { return &s.Port },
		}, {
			xdp.WeirFeatureUSES_SOURCE_PORT,
			func(r *policy.Rule) []policy.Span { return r.Match.SourcePorts },
			func(s *xdp.WeirValueSets) *uint32 { return &s.SourcePort },
		}, {
			xdp.WeirFeatureUSES_LENGTH,
			func(r *policy.Rule) []policy.Span { return r.Match.Lengths },
			func(s *xdp.WeirValueSets) *uint32 { return &s.Length },
		},
	} {
		indifferent := setOf(rules, func(r *policy.Rule) bool { return len(field.spans(r)) == 0 })
		if indifferent == t.RuleSets[0] {
			continue
		}
		t.useIf(true, field.feature)
		*field.set((*xdp.WeirValueSets)(&t.Settings.NoPorts)) = t.intern(indifferent)
		*field.set((*xdp.WeirValueSets)(&t.Settings.UnknownPorts)) = t.intern(setOf(rules, func(r *policy.Rule) bool {
			return enforces(r) || len(field.spans(r)) == 0
		}))
		if t.ValueSets == nil {
			t.ValueSets = make([]xdp.WeirValueSets, 1<<16)
		}
		for value, index := range t.sweep(rules, indifferent, field.spans) {
			*field.set(&t.ValueSets[value]) = index
		}
	}
}

// sweep returns the rule set of each 16-bit value, in time that follows the number of spans.
func (t *Tables) sweep(rules []policy.Rule, set xdp.WeirRuleSet, spans func(*policy.Rule) []policy.Span) []uint32 {
	type edge struct{ value, rule, step int }
	var edges []edge
	for rule := range rules {
		for _, span := range spans(&rules[rule]) {
			edges = append(edges, edge{int(span.First), rule, 1}, edge{int(span.Last) + 1, rule, -1})
		}
	}
	slices.SortFunc(edges, func(a, b edge) int { return a.value - b.value })

	indexes, open := make([]uint32, 1<<16), make([]int, len(rules))
	index := t.intern(set)
	for value := range indexes {
		if len(edges) > 0 && edges[0].value == value {
			for ; len(edges) > 0 && edges[0].value == value; edges = edges[1:] {
				rule := edges[0].rule
				open[rule] += edges[0].step
				set.Word[rule/64] &^= 1 << (rule % 64)
				if open[rule] > 0 {
					include(&set, rule)
				}
			}
			index = t.intern(set)
		}
		indexes[value] = index
	}
	return indexes
}
