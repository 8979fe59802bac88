// Package frame builds Ethernet frames with correct checksums, for tests and the demo.
package frame

import (
	"cmp"
	"encoding/binary"
	"net"
	"net/netip"
)

// IP protocol numbers. ICMP becomes ICMPv6 in an IPv6 packet.
const (
	ICMP   = 1
	TCP    = 6
	UDP    = 17
	ICMPv6 = 58
)

// IPv6 extension headers for [Spec.Extensions].
const (
	HopByHop           = 0
	Routing            = 43
	DestinationOptions = 60
)

// TCP flags.
const (
	FIN = 1 << iota
	SYN
	RST
	PSH
	ACK
)

// Defaults of a [Spec].
const (
	DefaultSize       = 64
	DefaultSourcePort = 40000
	DefaultPort       = 9000
)

const (
	etherIPv4      = 0x0800
	etherIPv6      = 0x86dd
	etherVLAN      = 0x8100
	etherOuterVLAN = 0x88a8
	fragmentHeader = 44
	ipv4Length     = 20
	ipv6Length     = 40
)

var be = binary.BigEndian

// Spec describes a frame. Only Src and Dst are needed; they must be of one family.
type Spec struct {
	SrcMAC, DstMAC net.HardwareAddr
	VLANs          []uint16 // outermost first; all but the last are 802.1ad
	Src, Dst       netip.Addr
	HopLimit       uint8   // 64 by default
	Options        []byte  // IPv4 options, padded to four bytes
	Extensions     []uint8 // IPv6 extension headers, eight bytes each
	Fragment       *Fragment

	Protocol           uint8 // UDP by default; an unknown one gets no header
	SrcPort, DstPort   uint16
	TCPFlags           uint8
	ICMPType, ICMPCode uint8
	Payload            []byte
	Size               int // the payload is padded with zeros until the frame is this long
}

// Fragment marks a packet as a fragment. Past offset 0 it has no transport header.
type Fragment struct {
	ID     uint16
	Offset uint16 // in bytes, a multiple of eight
	More   bool
}

// Frame is a built frame whose source can be rewritten in place.
type Frame struct {
	Bytes []byte

	network  int // offset of the IP header
	checksum int // offset of a transport checksum that covers the addresses, or 0
	udp      bool
}

// Bytes returns the frame that s describes.
func (s Spec) Bytes() []byte { return s.Build().Bytes }

// Build returns the frame that s describes. It panics if the addresses are missing or mixed.
func (s Spec) Build() Frame {
	if !s.Src.IsValid() || s.Src.BitLen() != s.Dst.BitLen() {
		panic("frame: " + s.Src.String() + " and " + s.Dst.String() + " are not addresses of one family")
	}
	s.Protocol = cmp.Or(s.Protocol, UDP)
	s.HopLimit = cmp.Or(s.HopLimit, 64)
	s.Size = cmp.Or(s.Size, DefaultSize)
	if s.Protocol == ICMP && s.Src.Is6() {
		s.Protocol = ICMPv6
	}

	b := s.appendEthernet(make([]byte, 0, s.Size))
	network := len(b)
	if s.Src.Is4() {
		b = s.appendIPv4(b)
	} else {
		b = s.appendIPv6(b)
	}
	transport := len(b)
	b, checksum := s.appendTransport(b)
	b = append(b, s.Payload...)
	b = append(b, make([]byte, max(0, s.Size-len(b)))...)

	if ip := b[network:]; s.Src.Is4() {
		be.PutUint16(ip[2:], uint16(len(ip)))
		be.PutUint16(ip[10:], ^fold(sum(b[network:transport])))
	} else {
		be.PutUint16(ip[4:], uint16(len(ip)-ipv6Length))
	}
	f := Frame{Bytes: b, network: network, udp: s.Protocol == UDP}
	if checksum != 0 {
		f.seal(&s, transport, checksum)
	}
	return f
}

func (s *Spec) appendEthernet(b []byte) []byte {
	b = append(b, 2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2)
	copy(b[:6], s.DstMAC)
	copy(b[6:], s.SrcMAC)
	for i, id := range s.VLANs {
		kind := uint16(etherOuterVLAN)
		if i == len(s.VLANs)-1 {
			kind = etherVLAN
		}
		b = be.AppendUint16(be.AppendUint16(b, kind), id)
	}
	if s.Src.Is4() {
		return be.AppendUint16(b, etherIPv4)
	}
	return be.AppendUint16(b, etherIPv6)
}

func (s *Spec) appendIPv4(b []byte) []byte {
	options := make([]byte, (len(s.Options)+3)&^3)
	copy(options, s.Options)
	var id, fragment uint16
	if f := s.Fragment; f != nil {
		id, fragment = f.ID, f.Offset/8
		if f.More {
			fragment |= 0x2000
		}
	}
	b = append(b, 0x40|byte((ipv4Length+len(options))/4), 0, 0, 0)
	b = be.AppendUint16(be.AppendUint16(b, id), fragment)
	b = append(b, s.HopLimit, s.Protocol, 0, 0)
	return append(s.appendAddresses(b), options...)
}

func (s *Spec) appendIPv6(b []byte) []byte {
	next := len(b) + 6 // each header names the one after it
	b = s.appendAddresses(append(b, 0x60, 0, 0, 0, 0, 0, 0, s.HopLimit))
	for _, kind := range s.Extensions {
		b[next], next = kind, len(b)
		b = append(b, make([]byte, 8)...)
	}
	if f := s.Fragment; f != nil {
		b[next], next = fragmentHeader, len(b)
		offset := f.Offset &^ 7
		if f.More {
			offset |= 1
		}
		b = be.AppendUint32(be.AppendUint16(append(b, 0, 0), offset), uint32(f.ID))
	}
	b[next] = s.Protocol
	return b
}

func (s *Spec) appendAddresses(b []byte) []byte {
	return append(append(b, s.Src.AsSlice()...), s.Dst.AsSlice()...)
}

// appendTransport also returns the offset of the header's checksum, or 0 if there is no header.
func (s *Spec) appendTransport(b []byte) ([]byte, int) {
	start := len(b)
	if s.Fragment != nil && s.Fragment.Offset != 0 {
		return b, 0
	}
	switch s.Protocol {
	case UDP:
		return append(s.appendPorts(b), 0, 0, 0, 0), start + 6
	case TCP:
		b = be.AppendUint32(be.AppendUint32(s.appendPorts(b), 1), 0)
		return append(b, 5<<4, s.TCPFlags, 0xff, 0xff, 0, 0, 0, 0), start + 16
	case ICMP, ICMPv6:
		return append(b, s.ICMPType, s.ICMPCode, 0, 0, 0, 0, 0, 0), start + 2
	}
	return b, 0
}

func (s *Spec) appendPorts(b []byte) []byte {
	b = be.AppendUint16(b, cmp.Or(s.SrcPort, DefaultSourcePort))
	return be.AppendUint16(b, cmp.Or(s.DstPort, DefaultPort))
}

// seal fills in the transport header's length and checksum.
func (f *Frame) seal(s *Spec, transport, checksum int) {
	segment := f.Bytes[transport:]
	if f.udp {
		be.PutUint16(segment[4:], uint16(len(segment)))
	}
	if s.Protocol == ICMP { // no pseudo-header
		be.PutUint16(f.Bytes[checksum:], ^fold(sum(segment)))
		return
	}
	f.checksum = checksum
	pseudo := sum(s.appendAddresses(nil)) + uint32(s.Protocol) + uint32(len(segment))
	f.setChecksum(pseudo + sum(segment))
}

// IP returns the packet without its link header, as a tun device carries it.
func (f *Frame) IP() []byte { return f.Bytes[f.network:] }

// SetSource rewrites the source address and the checksums, without allocating.
// It panics if the address is of the other family.
func (f *Frame) SetSource(addr netip.Addr) {
	ip, wide := f.IP(), addr.As16()
	is4 := ip[0]>>4 == 4
	if addr.Is4() != is4 {
		panic("frame: source " + addr.String() + " is of the wrong family")
	}
	var change uint32
	if is4 {
		change = replace(ip[12:16], wide[12:])
		be.PutUint16(ip[10:], ^fold(uint32(^be.Uint16(ip[10:]))+change))
	} else {
		change = replace(ip[8:24], wide[:])
	}
	if f.checksum != 0 {
		f.setChecksum(uint32(^be.Uint16(f.Bytes[f.checksum:])) + change)
	}
}

func (f *Frame) setChecksum(total uint32) {
	checksum := ^fold(total)
	if checksum == 0 && f.udp { // 0 would mean "no checksum"
		checksum = 0xffff
	}
	be.PutUint16(f.Bytes[f.checksum:], checksum)
}

// replace overwrites a field and returns what that adds to a one's complement sum (RFC 1624).
func replace(field, value []byte) uint32 {
	change := uint32(^fold(sum(field))) + sum(value)
	copy(field, value)
	return change
}

func sum(b []byte) uint32 {
	var total uint32
	for ; len(b) >= 2; b = b[2:] {
		total += uint32(be.Uint16(b))
	}
	if len(b) == 1 {
		total += uint32(b[0]) << 8
	}
	return total
}

func fold(total uint32) uint16 {
	total = total>>16 + total&0xffff
	return uint16(total + total>>16)
}
