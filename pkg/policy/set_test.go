package policy

import (
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sort"
	"testing"
)

// probes are the addresses that random sets are built from: both ends of both families, and the
// carry between the halves of an IPv6 address.
func probes() [][]netip.Addr {
	var groups [][]netip.Addr
	for _, start := range []string{"0.0.0.0", "255.255.255.224", "::", "1::ffff:ffff:ffff:fff0", "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffe0"} {
		group := []netip.Addr{netip.MustParseAddr(start)}
		for len(group) < 32 {
			group = append(group, group[len(group)-1].Next())
		}
		groups = append(groups, group)
	}
	return groups
}

func randomSet(random *rand.Rand) (Set, map[netip.Addr]bool) {
	var builder SetBuilder
	model := map[netip.Addr]bool{}
	for _, group := range probes() {
		for range random.IntN(5) {
			first := random.IntN(len(group))
			last := min(first+random.IntN(12), len(group)-1)
			builder.Add(Range{group[first], group[last]})
			for _, addr := range group[first : last+1] {
				model[addr] = true
			}
		}
	}
	return builder.Set(), model
}

func TestSetOperationsAgreeWithAModel(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 300 {
		a, inA := randomSet(random)
		b, inB := randomSet(random)
		before := Set{slices.Clone(a.V4), slices.Clone(a.V6)}
		either, only, both := a.Union(b), a.Subtract(b), a.Intersect(b)
		for _, addr := range slices.Concat(probes()...) {
			got := [...]bool{a.Contains(addr), either.Contains(addr), only.Contains(addr), both.Contains(addr)}
			want := [...]bool{inA[addr], inA[addr] || inB[addr], inA[addr] && !inB[addr], inA[addr] && inB[addr]}
			if got != want {
				t.Fatalf("%v in %v and %v: got %v, want %v", addr, a, b, got, want)
			}
		}
		if !a.Equal(before) {
			t.Fatal("an operation changed its operand")
		}
		if !either.Covers(a) || b.Covers(a) != only.IsEmpty() {
			t.Fatalf("Covers is wrong for %v and %v", a, b)
		}
		for _, set := range []Set{a, either, only} {
			if again := SetOf(slices.Collect(set.Prefixes())...); !again.Equal(set) {
				t.Fatalf("prefixes of %v make %v", set, again)
			}
		}
	}
}

func TestPartitionAgreesWithItsSets(t *testing.T) {
	random := rand.New(rand.NewPCG(2, 2))
	for range 200 {
		sets := make([]Set, random.IntN(12))
		for i := range sets {
			sets[i], _ = randomSet(random)
		}
		p := Partition(sets)
		if p.Starts4[0] != 0 || p.Starts6[0] != (Uint128{}) || len(p.Members[0]) != 0 {
			t.Fatalf("bad beginning: %+v", p)
		}
		for _, classes := range [][]uint32{p.Classes4, p.Classes6} {
			if len(slices.Compact(slices.Clone(classes))) != len(classes) {
				t.Fatalf("neighbours share a class: %v", classes)
			}
		}
		for _, addr := range slices.Concat(probes()...) {
			var want []int
			for i, set := range sets {
				if set.Contains(addr) {
					want = append(want, i)
				}
			}
			at := Uint128From(addr)
			class := p.Classes6[sort.Search(len(p.Starts6), func(i int) bool { return at.Less(p.Starts6[i]) })-1]
			if addr.Is4() {
				class = p.Classes4[sort.Search(len(p.Starts4), func(i int) bool { return at.Lo < uint64(p.Starts4[i]) })-1]
			}
			if !slices.Equal(p.Members[class], want) {
				t.Fatalf("%v is in %v, want %v", addr, p.Members[class], want)
			}
		}
	}
}

func TestLargeSetsAreSorted(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 3))
	var builder SetBuilder
	var added []netip.Addr
	for range 5000 {
		v6 := Uint128{Hi: random.Uint64() & 0xf000_00f0_0000_000f, Lo: random.Uint64()}
		added = append(added, addr4(random.Uint32()), v6.Addr())
	}
	for _, addr := range added {
		builder.Add(Range{addr, addr})
	}
	slices.SortFunc(added, netip.Addr.Compare)
	var got []netip.Addr
	for r := range builder.Set().Ranges() {
		got = append(got, r.First)
	}
	if !slices.Equal(got, added) {
		t.Fatal("the set differs from its sorted addresses")
	}
}

func TestWholeAddressSpace(t *testing.T) {
	all := []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("::/0")}
	set := SetOf(all...)
	if got := slices.Collect(set.Prefixes()); !slices.Equal(got, all) || set.CountIPv4() != math.MaxUint32+1 {
		t.Errorf("got %v with %d IPv4 addresses", got, set.CountIPv4())
	}
	if set.Contains(netip.Addr{}) || set.Overlaps(netip.Prefix{}) || !set.Overlaps(all[0]) {
		t.Error("only valid addresses and prefixes are in a set")
	}
}
