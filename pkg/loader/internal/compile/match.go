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
	if len(rules) == 0 || !rules[0].Match.IsEmpty() {
		t.useIf(true, xdp.WeirFeatureUSES_MATCH)
		t.useIf(len(rules) > 64, xdp.WeirFeatureUSES_MANY_RULES)
		for bit := range policy.MaxRules {
			t.Settings.LowestBit[bit/64][uint64(deBruijn)<<(bit%64)>>58] = uint8(bit)
		}
		t.addProtocols(rules)
		t.addValues(rules)
	}
	t.addLists(p, rules)
}

// reserve returns a field's sets, up to and including last. Fields must be added in their order.
func (t *Tables) reserve(first, last xdp.WeirSets) []xdp.WeirRuleSet {
	t.RuleSets = append(t.RuleSets, make([]xdp.WeirRuleSet, int(first+last)+1-len(t.RuleSets))...)
	return t.RuleSets[first:]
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
	sets := t.reserve(xdp.WeirSetsPROTOCOL_SETS, xdp.WeirSetsNO_PROTOCOL)
	for index := range xdp.WeirSetsUNKNOWN_PROTOCOL {
		protocol, syn, fragment := uint8(index), index&0x100 != 0, index&0x200 != 0
		sets[index] = setOf(rules, func(r *policy.Rule) bool {
			m := &r.Match
			return (len(m.Protocols) == 0 || slices.Contains(m.Protocols, protocol)) &&
				(m.SYN == nil || *m.SYN == (syn && protocol == unix.IPPROTO_TCP)) &&
				(m.Fragment == nil || *m.Fragment == fragment)
		})
	}
	sets[xdp.WeirSetsUNKNOWN_PROTOCOL] = setOf(rules, func(r *policy.Rule) bool {
		return enforces(r) || len(r.Match.Protocols) == 0 && r.Match.SYN == nil && r.Match.Fragment == nil
	})
	sets[xdp.WeirSetsNO_PROTOCOL] = setOf(rules, func(r *policy.Rule) bool { return r.Match.IsEmpty() })
}

func (t *Tables) addValues(rules []policy.Rule) {
	for _, field := range []struct {
		feature xdp.WeirFeature
		first   xdp.WeirSets
		spans   func(*policy.Rule) []policy.Span
	}{
		{xdp.WeirFeatureUSES_PORT, xdp.WeirSetsPORT_SETS, func(r *policy.Rule) []policy.Span { return r.Match.Ports }},
		{xdp.WeirFeatureUSES_SOURCE_PORT, xdp.WeirSetsSOURCE_PORT_SETS, func(r *policy.Rule) []policy.Span { return r.Match.SourcePorts }},
		{xdp.WeirFeatureUSES_LENGTH, xdp.WeirSetsLENGTH_SETS, func(r *policy.Rule) []policy.Span { return r.Match.Lengths }},
	} {
		indifferent := setOf(rules, func(r *policy.Rule) bool { return len(field.spans(r)) == 0 })
		if indifferent == t.RuleSets[xdp.WeirSetsEVERY_RULE] {
			continue
		}
		t.useIf(true, field.feature)
		sets := t.reserve(field.first, xdp.WeirSetsNO_VALUE)
		sweep(sets[:xdp.WeirSetsUNKNOWN_VALUE], rules, indifferent, field.spans)
		sets[xdp.WeirSetsUNKNOWN_VALUE] = setOf(rules, func(r *policy.Rule) bool { return enforces(r) || len(field.spans(r)) == 0 })
		sets[xdp.WeirSetsNO_VALUE] = indifferent
	}
}

// sweep fills in the rule set of each 16-bit value, in time that follows the number of spans.
func sweep(sets []xdp.WeirRuleSet, rules []policy.Rule, set xdp.WeirRuleSet, spans func(*policy.Rule) []policy.Span) {
	type edge struct{ value, rule, step int }
	var edges []edge
	for rule := range rules {
		for _, span := range spans(&rules[rule]) {
			edges = append(edges, edge{int(span.First), rule, 1}, edge{int(span.Last) + 1, rule, -1})
		}
	}
	slices.SortFunc(edges, func(a, b edge) int { return a.value - b.value })

	open := make([]int, len(rules))
	for value := range sets {
		for ; len(edges) > 0 && edges[0].value == value; edges = edges[1:] {
			rule := edges[0].rule
			open[rule] += edges[0].step
			set.Word[rule/64] &^= 1 << (rule % 64)
			if open[rule] > 0 {
				include(&set, rule)
			}
		}
		sets[value] = set
	}
}
