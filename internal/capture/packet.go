// Package capture reads packets from capture files and from live interfaces, and writes the packets
// that weir refuses as pcapng.
package capture

import (
	"encoding/binary"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/pkg/policy"
)

// Packet is one captured packet, in one of the two forms that the data path reads.
type Packet struct {
	Time     time.Time // zero if the file gives none
	Data     []byte    // valid until the next packet is read
	RawIP    bool      // Data starts at the IP header, not at an Ethernet header
	Length   int       // of Data before the capture shortened it
	Recorded int       // the length that the capture gives, with its own link header
	Outgoing bool      // marked as sent by the capturing host; most captures mark nothing
}

// Source yields packets, and io.EOF after the last.
type Source interface {
	Next(*Packet) error
}

// TCP flags.
const (
	FIN = 0x01
	SYN = 0x02
	RST = 0x04
	ACK = 0x10
)

const (
	ethernetHeader = 14
	ipv4Header     = 20
	ipv6Header     = 40
	tcpFlagsAt     = 13
)

// Headers is what a packet says of where it goes. It serves for reports and for following
// connections; verdicts come from the data path's own parser.
type Headers struct {
	Src, Dst         netip.Addr // invalid if the frame is not IP
	MAC              [6]byte    // the sender's
	Protocol         uint8
	HasPorts         bool
	SrcPort, DstPort uint16
	TCPFlags         uint8
	IPLength         int
	FragmentID       uint32
	Fragment         bool
	LaterFragment    bool
	Cut              bool // the capture ends before the headers do
}

// IsSYN reports whether the packet asks for a TCP connection.
func (h *Headers) IsSYN() bool { return h.TCPFlags&(SYN|ACK) == SYN }

// Decode reads the packet's headers into h.
func (p *Packet) Decode(h *Headers) {
	*h = Headers{}
	data, whole := p.Data, true
	if !p.RawIP {
		data, whole = h.readLink(data)
	}
	if whole && data != nil {
		whole = h.readIP(data)
	}
	h.Cut = !whole && p.Length > len(p.Data)
}

var be16 = binary.BigEndian.Uint16

// readLink returns the IP packet in a frame, or nil.
func (h *Headers) readLink(frame []byte) (ip []byte, whole bool) {
	const (
		tag, pppoe       = 4, 8
		pppIPv4, pppIPv6 = 0x21, 0x57
	)
	if len(frame) < ethernetHeader {
		return nil, false
	}
	h.MAC = [6]byte(frame[6:])
	kind, rest := be16(frame[12:]), frame[ethernetHeader:]
	for {
		switch kind {
		case unix.ETH_P_IP, unix.ETH_P_IPV6:
			return rest, true
		case unix.ETH_P_8021Q, unix.ETH_P_8021AD, unix.ETH_P_QINQ1:
			if len(rest) < tag {
				return nil, false
			}
			kind, rest = be16(rest[2:]), rest[tag:]
		case unix.ETH_P_MPLS_UC, unix.ETH_P_MPLS_MC:
			if len(rest) < tag {
				return nil, false
			}
			if bottom := rest[2]&1 != 0; bottom {
				kind = unix.ETH_P_IP
			}
			rest = rest[tag:]
		case unix.ETH_P_PPP_SES:
			if len(rest) < pppoe {
				return nil, false
			}
			if protocol := be16(rest[6:]); protocol != pppIPv4 && protocol != pppIPv6 {
				return nil, true
			}
			return rest[pppoe:], true
		default:
			return nil, true
		}
	}
}

func (h *Headers) readIP(ip []byte) (whole bool) {
	var next int
	switch {
	case len(ip) == 0:
		return false
	case ip[0]>>4 == 4:
		if len(ip) < ipv4Header {
			return false
		}
		h.Src, h.Dst = netip.AddrFrom4([4]byte(ip[12:])), netip.AddrFrom4([4]byte(ip[16:]))
		h.Protocol, h.IPLength, next = ip[9], int(be16(ip[2:])), int(ip[0]&15)*4
		offset := be16(ip[6:])
		h.FragmentID, h.Fragment, h.LaterFragment = uint32(be16(ip[4:])), offset&0x3fff != 0, offset&0x1fff != 0
	case ip[0]>>4 == 6:
		if next, whole = h.readIPv6(ip); !whole {
			return false
		}
	default:
		return true
	}
	if h.LaterFragment || next < ipv4Header || !policy.HasPorts(h.Protocol) {
		return true
	}
	transport := ip[min(next, len(ip)):]
	if len(transport) < 4 || h.Protocol == unix.IPPROTO_TCP && len(transport) <= tcpFlagsAt {
		return false
	}
	h.HasPorts, h.SrcPort, h.DstPort = true, be16(transport), be16(transport[2:])
	if h.Protocol == unix.IPPROTO_TCP {
		h.TCPFlags = transport[tcpFlagsAt]
	}
	return true
}

// readIPv6 returns where the transport header starts.
func (h *Headers) readIPv6(ip []byte) (next int, whole bool) {
	const leastExtension = 8
	if len(ip) < ipv6Header {
		return 0, false
	}
	h.Src, h.Dst = netip.AddrFrom16([16]byte(ip[8:])), netip.AddrFrom16([16]byte(ip[24:]))
	h.Protocol, h.IPLength, next = ip[6], int(be16(ip[4:]))+ipv6Header, ipv6Header
	for !h.LaterFragment {
		kind := h.Protocol
		if kind != unix.IPPROTO_HOPOPTS && kind != unix.IPPROTO_ROUTING && kind != unix.IPPROTO_DSTOPTS && kind != unix.IPPROTO_FRAGMENT {
			break
		}
		if len(ip) < next+leastExtension {
			return 0, false
		}
		extension := ip[next:]
		h.Protocol, next = extension[0], next+leastExtension
		if kind == unix.IPPROTO_FRAGMENT {
			offset := be16(extension[2:])
			h.FragmentID, h.Fragment, h.LaterFragment = binary.BigEndian.Uint32(extension[4:]), offset&0xfff9 != 0, offset&0xfff8 != 0
		} else {
			next += int(extension[1]) * leastExtension
		}
	}
	return next, true
}
