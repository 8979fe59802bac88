package policy

import (
	"slices"
	"sort"
)

// interval lets one algorithm serve the ranges of both families.
type interval[R any] interface {
	bounds() (first, last Uint128)
	between(first, last Uint128) R
	// sortKey is the start of the range, or its leading 64 bits.
	sortKey() uint64
}

func (r Range4) bounds() (first, last Uint128) {
	return Uint128{Lo: uint64(r.First)}, Uint128{Lo: uint64(r.Last)}
}
func (Range4) between(first, last Uint128) Range4 { return Range4{uint32(first.Lo), uint32(last.Lo)} }
func (r Range4) sortKey() uint64                  { return uint64(r.First) }

// Range returns the range as addresses.
func (r Range4) Range() Range { return Range{addr4(r.First), addr4(r.Last)} }

func (r Range6) bounds() (first, last Uint128)    { return r.First, r.Last }
func (Range6) between(first, last Uint128) Range6 { return Range6{first, last} }
func (r Range6) sortKey() uint64                  { return r.First.Hi }

// Range returns the range as addresses.
func (r Range6) Range() Range { return Range{r.First.Addr(), r.Last.Addr()} }

// appendDoubling copies less than append, which grows a large slice by only a quarter.
func appendDoubling[T any](items []T, item T) []T {
	if len(items) == cap(items) {
		items = slices.Grow(items, len(items))
	}
	return append(items, item)
}

// merged sorts and joins ranges, reusing their memory.
func merged[R interval[R]](ranges []R) []R {
	ranges = sorted(ranges)
	result := ranges[:0]
	for _, r := range ranges {
		result = extend(result, r)
	}
	return slices.Clip(result)
}

// extend adds r, which starts no lower than any of ranges, and joins it to the last where they touch.
func extend[R interval[R]](ranges []R, r R) []R {
	if len(ranges) == 0 {
		return append(ranges, r)
	}
	tail := &ranges[len(ranges)-1]
	tailFirst, tailLast := (*tail).bounds()
	first, last := r.bounds()
	if tailLast.Less(first) && tailLast.next() != first {
		return append(ranges, r)
	}
	if tailLast.Less(last) {
		*tail = r.between(tailFirst, last)
	}
	return ranges
}

func compareStarts[R interval[R]](a, b R) int {
	first, _ := a.bounds()
	second, _ := b.bounds()
	switch {
	case first == second:
		return 0
	case first.Less(second):
		return -1
	}
	return 1
}

// sorted orders ranges by their start: a radix sort on the key, then comparisons among equal keys.
func sorted[R interval[R]](ranges []R) []R {
	const digitBits, digits = 11, 1 << 11
	if len(ranges) < digits || slices.IsSortedFunc(ranges, compareStarts) {
		slices.SortFunc(ranges, compareStarts)
		return ranges
	}
	var varying uint64
	firstKey := ranges[0].sortKey()
	for _, r := range ranges {
		varying |= r.sortKey() ^ firstKey
	}
	spare := make([]R, len(ranges))
	for shift := 0; shift < 64; shift += digitBits {
		if varying>>shift%digits == 0 {
			continue
		}
		var offsets [digits]int
		for _, r := range ranges {
			offsets[r.sortKey()>>shift%digits]++
		}
		total := 0
		for digit, count := range offsets {
			offsets[digit], total = total, total+count
		}
		for _, r := range ranges {
			offset := &offsets[r.sortKey()>>shift%digits]
			spare[*offset] = r
			*offset++
		}
		ranges, spare = spare, ranges
	}
	for start, end := 0, 1; start < len(ranges); start, end = end, end+1 {
		for key := ranges[start].sortKey(); end < len(ranges) && ranges[end].sortKey() == key; {
			end++
		}
		if end-start > 1 {
			slices.SortFunc(ranges[start:end], compareStarts)
		}
	}
	return ranges
}

func union[R interval[R]](a, b []R) []R {
	if len(a) == 0 {
		return b
	}
	if len(b) == 0 {
		return a
	}
	result := make([]R, 0, len(a)+len(b))
	for len(a)+len(b) > 0 {
		if len(a) == 0 || len(b) > 0 && compareStarts(b[0], a[0]) < 0 {
			a, b = b, a
		}
		result, a = extend(result, a[0]), a[1:]
	}
	return result
}

func subtract[R interval[R]](ranges, holes []R) []R {
	if len(ranges) == 0 || len(holes) == 0 {
		return ranges
	}
	result := make([]R, 0, len(ranges))
nextRange:
	for _, r := range ranges {
		first, last := r.bounds()
		for ; len(holes) > 0; holes = holes[1:] {
			holeFirst, holeLast := holes[0].bounds()
			if last.Less(holeFirst) {
				break
			}
			if holeLast.Less(first) {
				continue
			}
			if first.Less(holeFirst) {
				result = append(result, r.between(first, holeFirst.previous()))
			}
			if !holeLast.Less(last) {
				continue nextRange
			}
			first = holeLast.next()
		}
		result = append(result, r.between(first, last))
	}
	return result
}

func firstOverlap[R interval[R]](ranges []R, first, last Uint128) (found R, ok bool) {
	i := sort.Search(len(ranges), func(i int) bool {
		_, end := ranges[i].bounds()
		return !end.Less(first)
	})
	if i == len(ranges) {
		return found, false
	}
	start, _ := ranges[i].bounds()
	return ranges[i], !last.Less(start)
}

func covers[R interval[R]](outer, inner []R) bool {
	for _, r := range inner {
		first, last := r.bounds()
		found, ok := firstOverlap(outer, first, first)
		if _, end := found.bounds(); !ok || end.Less(last) {
			return false
		}
	}
	return true
}
