// Package xdp holds the compiled data path, and the types that bpf2go derives from it.
package xdp

import (
	"encoding/binary"
	"net/netip"
	"time"
)

// Short names for the constants that Go code uses most.
const (
	FirstRule = int(WeirInternalRuleFIRST_RULE)
	RuleTable = int(WeirInternalRuleRULE_TABLE)
	RuleSlots = int(WeirInternalRuleRULE_SLOTS)
	Meters    = int(WeirMeterKindMETERS)
	WordShift = int(WeirConstantsWORD_SHIFT)
)

// Word returns a duration, or a time since boot, in the units of a bucket's word.
func Word(d time.Duration) uint64 { return uint64(d) << WordShift }

// Duration is the inverse of [Word].
func Duration(word uint64) time.Duration { return time.Duration(word >> WordShift) }

// Moment returns the time since boot at which a moment begins.
func Moment(moment uint32) time.Duration {
	return Duration(uint64(moment) << WeirConstantsMOMENT_SHIFT)
}

// AddressOf returns an address and its family as the data path reads them from a packet.
func AddressOf(addr netip.Addr) (WeirAddress, WeirFamily) {
	if addr.Is4() {
		bytes := addr.As4()
		return WeirAddress{Word: [2]uint64{uint64(binary.NativeEndian.Uint32(bytes[:]))}}, WeirFamilyFAMILY_IPV4
	}
	family := WeirFamilyFAMILY_IPV6
	if addr.IsLinkLocalUnicast() && !addr.Is4In6() {
		family = WeirFamilyFAMILY_LINK_LOCAL
	}
	return addressFrom(addr.As16()), family
}

// Mask returns the mask of a prefix length, in any family.
func Mask(bits int) WeirAddress {
	ones := [16]byte{}
	for i := range ones {
		ones[i] = 0xff
	}
	return addressFrom(netip.PrefixFrom(netip.AddrFrom16(ones), bits).Masked().Addr().As16())
}

func addressFrom(bytes [16]byte) WeirAddress {
	return WeirAddress{Word: [2]uint64{binary.NativeEndian.Uint64(bytes[:]), binary.NativeEndian.Uint64(bytes[8:])}}
}

// Bytes returns the address in network order. IPv4 and MAC addresses fill the first bytes.
func (a WeirAddress) Bytes() (bytes [16]byte) {
	binary.NativeEndian.PutUint64(bytes[:], a.Word[0])
	binary.NativeEndian.PutUint64(bytes[8:], a.Word[1])
	return bytes
}

// Addr is the inverse of [AddressOf]. A MAC address gives the zero Addr.
func (a WeirAddress) Addr(family WeirFamily) netip.Addr {
	bytes := a.Bytes()
	switch family {
	case WeirFamilyFAMILY_IPV4:
		return netip.AddrFrom4([4]byte(bytes[:4]))
	case WeirFamilyFAMILY_MAC:
		return netip.Addr{}
	default:
		return netip.AddrFrom16(bytes)
	}
}
