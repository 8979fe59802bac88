package policy

import (
	"container/heap"
	"math/bits"
)

// Partitioned cuts each family's whole address space into intervals, so that one search tells which
// of many sets hold an address. An interval runs from its start to just before the next one.
// The first start of each family is 0, and neighbours have different classes.
type Partitioned struct {
	Starts4  []uint32
	Classes4 []uint32
	Starts6  []Uint128
	Classes6 []uint32
	// Members lists, for each class, the indexes of the sets that hold its intervals, in order.
	// Class 0 is in no set.
	Members [][]int
}

// Partition returns the intervals within which membership of sets does not change.
func Partition(sets []Set) Partitioned {
	v4, v6 := make([][]Range4, len(sets)), make([][]Range6, len(sets))
	for i, set := range sets {
		v4[i], v6[i] = set.V4, set.V6
	}
	classes := classifier{members: [][]int{nil}, alone: make([]uint32, len(sets)), known: map[string]uint32{}}
	var p Partitioned
	p.Starts4, p.Classes4 = sweep(v4, 32, &classes, func(u Uint128) uint32 { return uint32(u.Lo) })
	p.Starts6, p.Classes6 = sweep(v6, 128, &classes, func(u Uint128) Uint128 { return u })
	p.Members = classes.members
	return p
}

// sweep walks the edges of all sets in order of address.
func sweep[R interval[R], S any](sets [][]R, width int, classes *classifier, start func(Uint128) S) ([]S, []uint32) {
	var pending edgeHeap
	most := 1
	for i, ranges := range sets {
		if len(ranges) > 0 {
			first, _ := ranges[0].bounds()
			pending = append(pending, edge{at: first, set: i})
			most += 2 * len(ranges)
		}
	}
	heap.Init(&pending)
	classes.reset()
	starts, found := make([]S, 0, most), make([]uint32, 0, most)
	top := Uint128{}.fill(width)
	for at := (Uint128{}); ; at = pending[0].at {
		for len(pending) > 0 && pending[0].at == at {
			e := &pending[0]
			classes.toggle(e.set)
			if !advance(e, sets[e.set], top) {
				heap.Pop(&pending)
			} else if len(pending) > 1 {
				heap.Fix(&pending, 0)
			}
		}
		// A set's ranges never touch, so every edge changes the class.
		starts, found = append(starts, start(at)), append(found, classes.current())
		if len(pending) == 0 {
			return starts, found
		}
	}
}

// edge is the next address at which a set begins or stops holding addresses.
type edge struct {
	at     Uint128
	set    int
	passed int // edges of the set behind this one; odd while inside a range
}

// advance moves e to the next edge of ranges, and reports whether there is one.
func advance[R interval[R]](e *edge, ranges []R, top Uint128) bool {
	if e.passed++; e.passed == 2*len(ranges) {
		return false
	}
	first, last := ranges[e.passed/2].bounds()
	if e.passed%2 == 0 {
		e.at = first
		return true
	}
	e.at = last.next()
	return last != top
}

type edgeHeap []edge

func (h *edgeHeap) Len() int           { return len(*h) }
func (h *edgeHeap) Less(i, j int) bool { return (*h)[i].at.Less((*h)[j].at) }
func (h *edgeHeap) Swap(i, j int)      { (*h)[i], (*h)[j] = (*h)[j], (*h)[i] }
func (h *edgeHeap) Push(e any)         { *h = append(*h, e.(edge)) }
func (h *edgeHeap) Pop() any {
	*h = (*h)[:len(*h)-1]
	return nil
}

// classifier numbers each distinct membership that a sweep meets.
type classifier struct {
	inside  []byte // one bit a set
	count   int    // of bits in inside
	sum     int    // of their indexes, which names the set when there is one
	alone   []uint32
	known   map[string]uint32
	members [][]int
}

func (c *classifier) reset() { c.inside, c.count, c.sum = make([]byte, (len(c.alone)+7)/8), 0, 0 }

func (c *classifier) toggle(set int) {
	bit := byte(1) << (set % 8)
	if c.inside[set/8] ^= bit; c.inside[set/8]&bit != 0 {
		c.count, c.sum = c.count+1, c.sum+set
	} else {
		c.count, c.sum = c.count-1, c.sum-set
	}
}

func (c *classifier) current() uint32 {
	// Nearly every interval of a long list is in one set or none, and needs no hashing.
	if c.count == 0 {
		return 0
	}
	if c.count == 1 && c.alone[c.sum] != 0 {
		return c.alone[c.sum]
	}
	if class, ok := c.known[string(c.inside)]; ok {
		return class
	}
	members := make([]int, 0, c.count)
	for i, octet := range c.inside {
		for ; octet != 0; octet &= octet - 1 {
			members = append(members, 8*i+bits.TrailingZeros8(octet))
		}
	}
	class := uint32(len(c.members))
	c.members, c.known[string(c.inside)] = append(c.members, members), class
	if c.count == 1 {
		c.alone[c.sum] = class
	}
	return class
}
