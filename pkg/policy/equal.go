package policy

import (
	"maps"
	"slices"
)

// Equal reports whether two policies say the same, down to the addresses in their lists.
// Spelling does not count: 30/min equals 5/10s, and two adjacent /25s equal their /24.
func (p *Policy) Equal(other *Policy) bool {
	return bothOrNeither(p, other, func(a, b Policy) bool {
		return a.Tables == b.Tables && a.Allow.Equal(b.Allow) && a.Deny.Equal(b.Deny) && slices.EqualFunc(a.Rules, b.Rules, equalRules)
	})
}

// Equal reports whether two lists have the same sources with the same addresses.
func (l List) Equal(other List) bool {
	return slices.EqualFunc(l, other, func(a, b Source) bool {
		return a.File == b.File && maps.Equal(a.Where, b.Where) && a.KeepPrivate == b.KeepPrivate && a.Set.Equal(b.Set)
	})
}

func equalRules(a, b Rule) bool {
	return a.Name == b.Name && a.Cost == b.Cost && a.Observe == b.Observe && a.Fleet == b.Fleet &&
		samePointee(a.Ban, b.Ban) && equalMatches(&a.Match, &b.Match) && slices.EqualFunc(a.limits(), b.limits(), equalLimits)
}

func equalMatches(a, b *Match) bool {
	return slices.Equal(a.Protocols, b.Protocols) && slices.Equal(a.Ports, b.Ports) && slices.Equal(a.SourcePorts, b.SourcePorts) &&
		slices.Equal(a.Lengths, b.Lengths) && a.From.Equal(b.From) && a.To.Equal(b.To) &&
		samePointee(a.SYN, b.SYN) && samePointee(a.Fragment, b.Fragment)
}

func equalLimits(a, b keyedLimit) bool {
	return a.key == b.key && a.IPv4Prefix == b.IPv4Prefix && a.IPv6Prefix == b.IPv6Prefix &&
		bothOrNeither(a.Packets, b.Packets, equalBuckets) && bothOrNeither(a.Bytes, b.Bytes, equalBuckets)
}

func equalBuckets(a, b Bucket) bool { return a.Burst == b.Burst && a.Rate.compare(b.Rate) == 0 }

func samePointee[T comparable](a, b *T) bool {
	return bothOrNeither(a, b, func(a, b T) bool { return a == b })
}

// bothOrNeither reports whether a and b are both nil, or point to equal values.
func bothOrNeither[T any](a, b *T, equal func(a, b T) bool) bool {
	if a == nil || b == nil {
		return a == b
	}
	return equal(*a, *b)
}
