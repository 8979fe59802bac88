package compile

import (
	"math"
	"math/bits"
	"slices"

	"github.com/weir-xdp/weir/internal/xdp"
	"github.com/weir-xdp/weir/pkg/policy"
)

const (
	filterMultiplier = 0x9e3779b97f4a7c15
	// A filter word holds about this many prefixes, at two bits each: one miss in seventy gets past.
	prefixesPerFilterWord = 4
	// A short list may spend this many prefixes on covering its wide ranges closely.
	minFilterPrefixes = 1 << 16
	boundariesPerSlot = 8
)

// addLists folds allow, deny and every rule's from into one source list, and every rule's to into
// one destination list, so that a packet needs one lookup in each.
func (t *Tables) addLists(p *policy.Policy, rules []policy.Rule) {
	from := func(r *policy.Rule) policy.List { return r.Match.From }
	to := func(r *policy.Rule) policy.List { return r.Match.To }
	used := func(list func(*policy.Rule) policy.List) bool {
		return slices.ContainsFunc(rules, func(r policy.Rule) bool { return len(list(&r)) > 0 })
	}
	t.useIf(used(from), xdp.WeirFeatureUSES_FROM)
	if used(from) || len(p.Allow)+len(p.Deny) > 0 {
		t.useIf(true, xdp.WeirFeatureUSES_SOURCE_LIST)
		t.Settings.SourceList[0], t.Settings.SourceList[1] = t.addList(rules, from, p.Allow, p.Deny)
	}
	if used(to) {
		t.useIf(true, xdp.WeirFeatureUSES_TO)
		t.Settings.DestinationList[0], t.Settings.DestinationList[1] = t.addList(rules, to, nil, nil)
	}
}

func (t *Tables) addList(rules []policy.Rule, listOf func(*policy.Rule) policy.List, allow, deny policy.List) (ipv4, ipv6 xdp.WeirList) {
	const allowSet, denySet, firstRuleSet = 0, 1, 2
	sets := []policy.Set{allowSet: allow.Set(), denySet: deny.Set()}
	for i := range rules {
		sets = append(sets, listOf(&rules[i]).Set())
	}
	parts := policy.Partition(sets)

	indifferent := setOf(rules, func(r *policy.Rule) bool { return len(listOf(r)) == 0 })
	classes := make([]uint32, len(parts.Members))
	for i, members := range parts.Members {
		set := indifferent
		for _, member := range members {
			switch member {
			case allowSet:
				classes[i] |= uint32(xdp.WeirConstantsCLASS_ALLOWED)
			case denySet:
				classes[i] |= uint32(xdp.WeirConstantsCLASS_DENIED)
			default:
				include(&set, member-firstRuleSet)
			}
		}
		classes[i] |= t.intern(set)
	}

	v4 := run{base: len(t.Boundaries4), members: parts.Classes4, classes: classes, minShift: 32}
	v4.starts = make([]uint64, len(parts.Starts4))
	t.Boundaries4 = slices.Grow(t.Boundaries4, len(parts.Starts4))
	for i, start := range parts.Starts4 {
		v4.starts[i] = uint64(start) << 32
		t.Boundaries4 = append(t.Boundaries4, xdp.WeirBoundary4{Start: start, Class: classes[parts.Classes4[i]]})
	}
	v6 := run{base: len(t.Boundaries6), members: parts.Classes6, classes: classes, lows: parts.Starts6}
	v6.starts = make([]uint64, len(parts.Starts6))
	t.Boundaries6 = slices.Grow(t.Boundaries6, len(parts.Starts6))
	for i, start := range parts.Starts6 {
		v6.starts[i] = start.Hi
		t.Boundaries6 = append(t.Boundaries6,
			xdp.WeirBoundary6{StartHigh: start.Hi, StartLow: start.Lo, Class: uint64(classes[parts.Classes6[i]])})
	}

	var lists [2]xdp.WeirList
	for family, boundaries := range []*run{&v4, &v6} {
		t.addFilter(&lists[family], boundaries)
		t.addIndex(&lists[family], boundaries)
	}
	return lists[0], lists[1]
}

// run is one family's boundaries. The filter and the index see only an address's top 64 bits.
type run struct {
	base     int // of the first boundary in its map
	starts   []uint64
	lows     []policy.Uint128 // the whole starts, for IPv6
	members  []uint32         // of each boundary, an index into classes
	classes  []uint32
	minShift int
}

// last returns the top bits of the last address before the next boundary.
func (r *run) last(i int) uint64 {
	switch {
	case i+1 == len(r.starts):
		return math.MaxUint64
	case r.lows != nil && r.lows[i+1].Lo != 0:
		return r.starts[i+1]
	default:
		return r.starts[i+1] - 1
	}
}

// widest returns the class that holds the most addresses.
func (r *run) widest() uint32 {
	widths := make([]float64, len(r.classes))
	for i, member := range r.members {
		widths[member] += float64(r.last(i) - r.starts[i])
	}
	return uint32(slices.Index(widths, slices.Max(widths)))
}

// prefixes counts the prefixes that cover all but one class, and gives up past limit.
func (r *run) prefixes(except uint32, shift, limit int) int {
	count := 0
	for i := 0; i < len(r.starts) && count <= limit; i++ {
		if r.members[i] != except {
			count += int(min(r.last(i)>>shift-r.starts[i]>>shift, uint64(limit))) + 1
		}
	}
	return count
}

// addFilter marks every prefix that holds an address outside the widest class, at the longest prefix
// length that keeps the filter small.
func (t *Tables) addFilter(list *xdp.WeirList, r *run) {
	widest, limit := r.widest(), max(len(r.starts)*3/2, minFilterPrefixes)
	shift := r.minShift
	count := r.prefixes(widest, shift, limit)
	for ; count > limit && shift < 60; count = r.prefixes(widest, shift, limit) {
		shift += 4
	}
	filter := make([]uint64, ceilPowerOfTwo(count/prefixesPerFilterWord))
	list.DefaultClass, list.FilterBase = r.classes[widest], uint32(len(t.Filter))
	list.FilterMultiplier, list.FilterPrefixShift = filterMultiplier, uint32(shift)
	// The seed keeps a forger from choosing the addresses that get past the filter.
	list.FilterShift, list.FilterSeed = IndexShift(len(filter)), t.Layout.derive(filterSecret, 0)

	for i, member := range r.members {
		if member == widest {
			continue
		}
		first := r.starts[i] >> shift
		for offset := range r.last(i)>>shift - first + 1 {
			hash := ((first + offset) ^ list.FilterSeed) * filterMultiplier
			filter[hash>>list.FilterShift] |= 1<<(hash>>26&63) | 1<<(hash>>32&63)
		}
	}
	t.Filter = append(t.Filter, filter...)
}

// addIndex divides the addresses between the second boundary and the last into equal slots.
func (t *Tables) addIndex(list *xdp.WeirList, r *run) {
	origin := r.starts[min(1, len(r.starts)-1)]
	width := r.starts[len(r.starts)-1] - origin
	shift := max(0, bits.Len64(width)-bits.Len(uint(len(r.starts)/boundariesPerSlot))-1)
	list.IndexOrigin, list.IndexShift = origin, uint32(shift)
	list.IndexBase, list.IndexLast = uint32(len(t.Index)), uint32(width>>shift)

	next := 1
	for slot := range width>>shift + 1 {
		first := next - 1
		for next < len(r.starts) && (r.starts[next]-origin)>>shift <= slot {
			next++
		}
		t.Index = append(t.Index, xdp.WeirSpan{First: uint32(r.base + first), Count: uint32(next - first)})
	}
}
