package policy

import (
	"iter"
	"net/netip"
	"slices"
)

// SetBuilder gathers addresses in any order. Its zero value is ready to use.
type SetBuilder struct {
	v4 []Range4
	v6 []Range6
}

// Add adds a range.
func (b *SetBuilder) Add(r Range) {
	first, last := Uint128From(r.First), Uint128From(r.Last)
	if r.First.Is4() {
		b.v4 = appendDoubling(b.v4, Range4{}.between(first, last))
	} else {
		b.v6 = appendDoubling(b.v6, Range6{first, last})
	}
}

// Set returns all that was added, and empties the builder.
func (b *SetBuilder) Set() Set {
	set := Set{V4: merged(b.v4), V6: merged(b.v6)}
	*b = SetBuilder{}
	return set
}

// NewSet returns the union of ranges.
func NewSet(ranges ...Range) Set {
	var builder SetBuilder
	for _, r := range ranges {
		builder.Add(r)
	}
	return builder.Set()
}

// SetOf returns the union of prefixes.
func SetOf(prefixes ...netip.Prefix) Set {
	var builder SetBuilder
	for _, prefix := range prefixes {
		builder.Add(RangeOf(prefix))
	}
	return builder.Set()
}

// Union returns the addresses that are in any of sets. The result may share memory with one of them.
func Union(sets ...Set) Set {
	switch len(sets) {
	case 0:
		return Set{}
	case 1:
		return sets[0]
	}
	return Union(sets[:len(sets)/2]...).Union(Union(sets[len(sets)/2:]...))
}

// Union returns the addresses that are in s or other. The result may share memory with either.
func (s Set) Union(other Set) Set { return Set{union(s.V4, other.V4), union(s.V6, other.V6)} }

// Subtract returns the addresses of s that are not in other. The result may share memory with s.
func (s Set) Subtract(other Set) Set { return Set{subtract(s.V4, other.V4), subtract(s.V6, other.V6)} }

// Intersect returns the addresses that are in both s and other.
func (s Set) Intersect(other Set) Set { return s.Subtract(s.Subtract(other)) }

// Covers reports whether s holds every address of other.
func (s Set) Covers(other Set) bool { return covers(s.V4, other.V4) && covers(s.V6, other.V6) }

// Equal reports whether the sets hold the same addresses.
func (s Set) Equal(other Set) bool {
	return slices.Equal(s.V4, other.V4) && slices.Equal(s.V6, other.V6)
}

// Len returns the number of ranges.
func (s Set) Len() int { return len(s.V4) + len(s.V6) }

// IsEmpty reports whether the set holds no address.
func (s Set) IsEmpty() bool { return s.Len() == 0 }

// Contains reports whether addr is in the set.
func (s Set) Contains(addr netip.Addr) bool {
	_, found := s.Find(addr)
	return found
}

// Find returns the range that holds addr.
func (s Set) Find(addr netip.Addr) (Range, bool) {
	return s.firstOverlap(Range{addr.Unmap(), addr.Unmap()})
}

// Overlaps reports whether any address of prefix is in the set.
func (s Set) Overlaps(prefix netip.Prefix) bool {
	if !prefix.IsValid() {
		return false
	}
	_, found := s.firstOverlap(RangeOf(prefix))
	return found
}

func (s Set) firstOverlap(r Range) (Range, bool) {
	first, last := Uint128From(r.First), Uint128From(r.Last)
	if r.First.Is4() {
		if found, ok := firstOverlap(s.V4, first, last); ok {
			return found.Range(), true
		}
	} else if found, ok := firstOverlap(s.V6, first, last); ok && r.First.IsValid() {
		return found.Range(), true
	}
	return Range{}, false
}

// Ranges yields the set's ranges in order, IPv4 first.
func (s Set) Ranges() iter.Seq[Range] {
	return func(yield func(Range) bool) {
		for _, r := range s.V4 {
			if !yield(r.Range()) {
				return
			}
		}
		for _, r := range s.V6 {
			if !yield(r.Range()) {
				return
			}
		}
	}
}

// Prefixes yields the fewest prefixes that make up the set, in order, IPv4 first.
func (s Set) Prefixes() iter.Seq[netip.Prefix] {
	return func(yield func(netip.Prefix) bool) {
		for r := range s.Ranges() {
			if !r.eachPrefix(yield) {
				return
			}
		}
	}
}

// CountPrefixes returns how many prefixes of each family [Set.Prefixes] yields.
func (s Set) CountPrefixes() (v4, v6 int) {
	for prefix := range s.Prefixes() {
		if prefix.Addr().Is4() {
			v4++
		} else {
			v6++
		}
	}
	return v4, v6
}

// CountIPv4 returns the number of IPv4 addresses.
func (s Set) CountIPv4() uint64 {
	var count uint64
	for _, r := range s.V4 {
		count += uint64(r.Last-r.First) + 1
	}
	return count
}

// Set returns the addresses of all the list's sources.
func (l List) Set() Set {
	sets := make([]Set, len(l))
	for i, source := range l {
		sets[i] = source.Set
	}
	return Union(sets...)
}

// Find returns the first source that holds addr, and the range in it.
func (l List) Find(addr netip.Addr) (Source, Range, bool) {
	for _, source := range l {
		if r, found := source.Set.Find(addr); found {
			return source, r, true
		}
	}
	return Source{}, Range{}, false
}

// Contains reports whether any source holds addr.
func (l List) Contains(addr netip.Addr) bool {
	_, _, found := l.Find(addr)
	return found
}

// Entries returns the number of entries in all sources, as written.
func (l List) Entries() int {
	entries := 0
	for _, source := range l {
		entries += source.Entries
	}
	return entries
}
