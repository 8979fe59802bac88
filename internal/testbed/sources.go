package testbed

import (
	"encoding/binary"
	"net/netip"
)

// Sources gives the source address of a stream's i-th packet. It is pure, so streams can share one.
type Sources func(i uint64) netip.Addr

// Address ranges that do not overlap, and whose every address the host's stack accepts as a source.
var (
	Forged4   = netip.MustParsePrefix("16.0.0.0/4")
	Forged6   = netip.MustParsePrefix("3fff::/20")
	Regulars4 = netip.MustParsePrefix("100.64.0.0/10")
	Regulars6 = netip.MustParsePrefix("2001:db8::/32")
)

// One is always the same address.
func One(addr netip.Addr) Sources { return func(uint64) netip.Addr { return addr } }

// Scatter visits every source of a prefix once, in a fixed random-looking order, and then starts
// again. In an IPv6 prefix shorter than /64, each source is a /64 of its own.
func Scatter(prefix netip.Prefix) Sources {
	base := prefix.Masked().Addr().As16()
	width, half := prefix.Addr().BitLen()-prefix.Bits(), 8
	if width > 64 {
		width, half, base[15] = width-64, 0, 1
	}
	is4, fixed := prefix.Addr().Is4(), binary.BigEndian.Uint64(base[half:])
	return func(i uint64) netip.Addr {
		addr := base
		binary.BigEndian.PutUint64(addr[half:], fixed|shuffle(i, width))
		if is4 {
			return netip.AddrFrom4([4]byte(addr[12:]))
		}
		return netip.AddrFrom16(addr)
	}
}

// Pool goes round the first n sources of [Scatter].
func Pool(prefix netip.Prefix, n int) Sources {
	scatter := Scatter(prefix)
	return func(i uint64) netip.Addr { return scatter(i % uint64(n)) }
}

// Skip starts n packets later, so that a second stream does not repeat the first one's addresses.
func (s Sources) Skip(n uint64) Sources { return func(i uint64) netip.Addr { return s(i + n) } }

// shuffle permutes the numbers of the given bit width: every step is reversible within it.
func shuffle(i uint64, width int) uint64 {
	mask, shift := uint64(1)<<width-1, width/2+1
	i = (i + 1) * 0x9e3779b97f4a7c15 & mask
	i = (i ^ i>>shift) * 0xbf58476d1ce4e5b9 & mask
	return i ^ i>>shift
}
