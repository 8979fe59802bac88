package policy

import (
	"math"
	"slices"
)

const (
	// Kinds of packet are protocol numbers, and these two.
	kindSYN   = 256
	kindNotIP = 257

	// Proving that several rules together cover another can take exponential time, so it is
	// tried only among small ones, and given up after a fixed amount of work.
	largestInUnion = 1000
	unionWork      = 50_000
)

var everyAddress = mustSet("0.0.0.0/0", "::/0")

// region is a set of packets, as one set of values for each thing that a rule can test.
// Numbers are held as IPv4 addresses.
type region struct {
	owner string
	axes  [7]Set
}

const fromAxis, toAxis = 5, 6

func numbers(first, last uint32) Set { return Set{V4: []Range4{{first, last}}} }

func regionOf(owner string, m *Match) region {
	fragments := numbers(0, 1)
	if isTrue(m.Fragment) {
		fragments = numbers(1, 1)
	} else if m.Fragment != nil {
		fragments = numbers(0, 0)
	}
	lengths := spanAxis(m.Lengths).Intersect(numbers(shortestPacket, math.MaxUint16))
	return region{owner, [...]Set{kinds(m), fragments, spanAxis(m.Ports), spanAxis(m.SourcePorts), lengths, listAxis(m.From), listAxis(m.To)}}
}

func kinds(m *Match) Set {
	if m.IsEmpty() {
		return numbers(0, kindNotIP)
	}
	var ranges []Range4
	for kind := range uint32(kindSYN + 1) {
		protocol := uint8(kind)
		if kind == kindSYN {
			protocol = protocolTCP
		}
		if (len(m.Protocols) == 0 || slices.Contains(m.Protocols, protocol)) &&
			(len(m.Ports)+len(m.SourcePorts) == 0 || HasPorts(protocol)) &&
			(m.SYN == nil || *m.SYN == (kind == kindSYN)) {
			ranges = extend(ranges, Range4{kind, kind})
		}
	}
	return Set{V4: ranges}
}

func spanAxis(spans []Span) Set {
	if len(spans) == 0 {
		return numbers(0, math.MaxUint16)
	}
	var set Set
	for _, span := range spans {
		set.V4 = append(set.V4, Range4{uint32(span.First), uint32(span.Last)})
	}
	return set
}

func listAxis(list List) Set {
	if len(list) == 0 {
		return everyAddress
	}
	return list.Set()
}

func (r *region) size() (size int) {
	for _, axis := range r.axes {
		size += axis.Len()
	}
	return size
}

func (r *region) covers(other *region) bool {
	for i, axis := range r.axes {
		if !axis.Covers(other.axes[i]) {
			return false
		}
	}
	return true
}

// isPossible reports whether the region holds a packet, whose two addresses are of one family.
func (r *region) isPossible() bool {
	return (List{{Set: r.axes[fromAxis]}}).families()&(List{{Set: r.axes[toAxis]}}).families() != 0 &&
		!slices.ContainsFunc(r.axes[:], Set.IsEmpty)
}

// without returns the parts of r that lie outside other, and whether the two overlap at all.
func (r *region) without(other *region) (parts []region, overlap bool) {
	common := *r
	for i, axis := range r.axes {
		if common.axes[i] = axis.Intersect(other.axes[i]); common.axes[i].IsEmpty() {
			return []region{*r}, false
		}
	}
	rest := *r
	for i, axis := range r.axes {
		if rest.axes[i] = axis.Subtract(common.axes[i]); rest.isPossible() {
			parts = append(parts, rest)
		}
		rest.axes[i] = common.axes[i]
	}
	return parts, true
}

// takenBy returns the owners of those earlier regions that leave r no packet, or nil if it may keep some.
func (r *region) takenBy(earlier []region) []string {
	for i := range earlier {
		if earlier[i].covers(r) {
			return []string{earlier[i].owner}
		}
	}
	var owners []string
	left, work := []region{*r}, 0
	for i := range earlier {
		other := &earlier[i]
		if other.size() > largestInUnion {
			continue
		}
		var next []region
		for _, part := range left {
			if work += part.size() + other.size(); work > unionWork {
				return nil
			}
			parts, overlap := part.without(other)
			if next = append(next, parts...); overlap && !slices.Contains(owners, other.owner) {
				owners = append(owners, other.owner)
			}
		}
		if left = next; len(left) == 0 {
			return owners
		}
	}
	return nil
}

// warnUnreachable names the rules that the lists and the rules above them leave nothing to match.
func (p *parser) warnUnreachable(policy *Policy) {
	var earlier []region
	addList := func(owner string, list List) {
		for _, source := range list {
			earlier = append(earlier, regionOf(owner, &Match{From: List{source}}))
		}
	}
	addList("allow", policy.Allow)
	addList("deny", policy.Deny)
	for i, rule := range policy.Rules {
		r := regionOf("rule "+quote(rule.Name), &rule.Match)
		if owners := r.takenBy(earlier); owners != nil {
			advice := "move it up, or remove it"
			if owners[len(owners)-1] == "allow" || owners[len(owners)-1] == "deny" {
				advice = "take its sources off the list, or remove it"
			}
			p.warn(p.ruleNodes[i], "%s can never match: all its packets go to %s first; %s", r.owner, joinWords(owners, "or"), advice)
			continue
		}
		earlier = append(earlier, r)
	}
}
