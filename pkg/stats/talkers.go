package stats

import (
	"bytes"
	"net"
	"net/netip"
)

// Sender is the addresses that share a bucket: a prefix or, for frames that are not IP, a MAC address.
type Sender struct {
	Prefix netip.Prefix
	MAC    [6]byte // if Prefix is not valid
}

// String returns a single address without its length.
func (s Sender) String() string {
	switch {
	case !s.Prefix.IsValid():
		return net.HardwareAddr(s.MAC[:]).String()
	case s.Prefix.IsSingleIP():
		return s.Prefix.Addr().String()
	default:
		return s.Prefix.String()
	}
}

// MarshalText returns the same as String.
func (s Sender) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// Compare orders senders by address.
func (s Sender) Compare(other Sender) int {
	if order := s.Prefix.Compare(other.Prefix); order != 0 {
		return order
	}
	return bytes.Compare(s.MAC[:], other.MAC[:])
}

// Talker is what one source or subnet sent to one rule in a span of time.
type Talker struct {
	Rule    string
	Sender  Sender
	Subnet  bool
	Offered Count
	Refused Count // dropped, or would have been
}
