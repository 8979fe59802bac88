package policy

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/bits"
	"net/netip"
	"strconv"
	"strings"
)

// Uint128From returns an address as a number. An IPv4 address fills the low 32 bits.
func Uint128From(addr netip.Addr) Uint128 {
	if addr.Is4() {
		octets := addr.As4()
		return Uint128{Lo: uint64(binary.BigEndian.Uint32(octets[:]))}
	}
	octets := addr.As16()
	return Uint128{binary.BigEndian.Uint64(octets[:8]), binary.BigEndian.Uint64(octets[8:])}
}

// Addr returns the number as an IPv6 address.
func (u Uint128) Addr() netip.Addr {
	var octets [16]byte
	binary.BigEndian.PutUint64(octets[:8], u.Hi)
	binary.BigEndian.PutUint64(octets[8:], u.Lo)
	return netip.AddrFrom16(octets)
}

// Less reports whether u is below v.
func (u Uint128) Less(v Uint128) bool { return u.Hi < v.Hi || u.Hi == v.Hi && u.Lo < v.Lo }

func (u Uint128) next() Uint128 {
	lo, carry := bits.Add64(u.Lo, 1, 0)
	return Uint128{u.Hi + carry, lo}
}

func (u Uint128) previous() Uint128 {
	lo, borrow := bits.Sub64(u.Lo, 1, 0)
	return Uint128{u.Hi - borrow, lo}
}

// fill sets the low n bits.
func (u Uint128) fill(n int) Uint128 {
	if n > 64 {
		return Uint128{u.Hi | (1<<(n-64) - 1), math.MaxUint64}
	}
	return Uint128{u.Hi, u.Lo | (1<<n - 1)}
}

func (u Uint128) trailingZeros() int {
	if u.Lo == 0 {
		return 64 + bits.TrailingZeros64(u.Hi)
	}
	return bits.TrailingZeros64(u.Lo)
}

func addr4(number uint32) netip.Addr {
	var octets [4]byte
	binary.BigEndian.PutUint32(octets[:], number)
	return netip.AddrFrom4(octets)
}

// Range is an inclusive range of addresses of one family.
type Range struct{ First, Last netip.Addr }

// RangeOf returns the addresses of a valid prefix. IPv4-mapped addresses become IPv4.
func RangeOf(prefix netip.Prefix) Range {
	first := prefix.Masked().Addr()
	last := Uint128From(first).fill(first.BitLen() - prefix.Bits())
	if first.Is4() || first.Is4In6() {
		return Range{first.Unmap(), addr4(uint32(last.Lo))}
	}
	return Range{first, last.Addr()}
}

// Prefixes returns the fewest prefixes that make up the range.
func (r Range) Prefixes() []netip.Prefix {
	var prefixes []netip.Prefix
	r.eachPrefix(func(prefix netip.Prefix) bool {
		prefixes = append(prefixes, prefix)
		return true
	})
	return prefixes
}

// eachPrefix reports whether yield took every prefix.
func (r Range) eachPrefix(yield func(netip.Prefix) bool) bool {
	width, last := r.First.BitLen(), Uint128From(r.Last)
	for start := r.First; ; {
		first := Uint128From(start)
		size, most := 0, min(first.trailingZeros(), width)
		for size < most && !last.Less(first.fill(size+1)) {
			size++
		}
		prefix := netip.PrefixFrom(start, width-size)
		if !yield(prefix) {
			return false
		}
		end := first.fill(size)
		if !end.Less(last) {
			return true
		}
		if start = end.next().Addr(); width == 32 {
			start = addr4(uint32(end.Lo + 1))
		}
	}
}

// String returns an address, a prefix or FIRST-LAST, in the form that [ParseEntry] reads.
func (r Range) String() string {
	if r.First == r.Last {
		return r.First.String()
	}
	if prefixes := r.Prefixes(); len(prefixes) == 1 {
		return prefixes[0].String()
	}
	return r.First.String() + "-" + r.Last.String()
}

// ParseEntry reads an address, a prefix (192.0.2.0/24, or with a netmask) or a range
// (192.0.2.1-192.0.2.9). A prefix with host bits set stands for its whole network.
func ParseEntry(text string) (Range, error) {
	entry, err := parseEntry(strings.TrimSpace(text))
	if err != nil {
		return Range{}, fmt.Errorf("%s %w", quote(text), err)
	}
	return entry, nil
}

var (
	errNotAddress = errors.New("is not an address; write one as 192.0.2.1, 192.0.2.0/24, 2001:db8::/32 or 192.0.2.1-192.0.2.9")
	errZone       = errors.New("names an interface; leave out the % and what follows it")
	errFamilies   = errors.New("mixes IPv4 and IPv6; give both ends in one family")
	errBackwards  = errors.New("ends before it starts; put the lower address first")
	errLength4    = errors.New("has a bad prefix length; write /0 to /32")
	errLength6    = errors.New("has a bad prefix length; write /0 to /128")
	errZeros      = errors.New("has leading zeros, which some programs read as octal; leave them out")
)

// parseEntry allocates only when it fails. Its errors read on from the entry's text.
func parseEntry(text string) (Range, error) {
	if from, to, isRange := strings.Cut(text, "-"); isRange {
		first, err := parseAddr(from)
		if err != nil {
			return Range{}, err
		}
		last, err := parseAddr(to)
		if err != nil {
			return Range{}, err
		}
		return newRange(first.Unmap(), last.Unmap())
	}
	address, length, isPrefix := strings.Cut(text, "/")
	addr, err := parseAddr(address)
	if err != nil {
		return Range{}, err
	}
	if !isPrefix {
		return Range{addr.Unmap(), addr.Unmap()}, nil
	}
	if prefix := netip.PrefixFrom(addr, prefixLength(strings.TrimSpace(length), addr)); prefix.IsValid() {
		return RangeOf(prefix), nil
	}
	if addr.Is4() {
		return Range{}, errLength4
	}
	return Range{}, errLength6
}

func newRange(first, last netip.Addr) (Range, error) {
	if first.Is4() != last.Is4() {
		return Range{}, errFamilies
	}
	if last.Less(first) {
		return Range{}, errBackwards
	}
	return Range{first, last}, nil
}

func parseAddr(text string) (netip.Addr, error) {
	addr, err := netip.ParseAddr(strings.TrimSpace(text))
	switch {
	case err != nil && strings.Contains(err.Error(), "octet with leading zero"):
		return addr, errZeros
	case err != nil:
		return addr, errNotAddress
	case addr.Zone() != "":
		return addr, errZone
	}
	return addr, nil
}

// prefixLength reads a length or an IPv4 netmask, and returns -1 for anything else.
func prefixLength(text string, addr netip.Addr) int {
	if !strings.Contains(text, ".") {
		if length, err := strconv.ParseUint(text, 10, 8); err == nil {
			return int(length)
		}
		return -1
	}
	mask, err := netip.ParseAddr(text)
	if err != nil || !mask.Is4() || !addr.Is4() {
		return -1
	}
	// A mask of 0.0.0.0 is every address as a netmask and one address as a wildcard mask.
	if host := ^uint32(Uint128From(mask).Lo); host&(host+1) == 0 && host != math.MaxUint32 {
		return bits.LeadingZeros32(host)
	}
	return -1
}
