package replay

import (
	"hash/maphash"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/internal/capture"
	"github.com/weir-xdp/weir/pkg/loader"
)

const (
	flowLines = 1 << 18
	flowWays  = 4

	firstUnprivilegedPort = 1024
	firstEphemeralPort    = 32768

	// How many seconds of silence end a flow.
	udpIdle      = 120
	halfOpenIdle = 60
	closedIdle   = 2
	openIdle     = 5 * 24 * 3600
)

type flowState uint8

const (
	openerIsLow flowState = 1 << iota // the opener is the lesser of the two endpoints
	openerSpoke
	peerSpoke
	sawSYN
	established
	openerClosed
	peerClosed
)

type flow struct {
	tag     uint64
	expires uint32 // in seconds of the capture
	state   flowState
}

// connections stands in for the receivers' sockets, by following the flows of a capture. Its memory is
// fixed; when it is full, flows that nobody answered give way first.
type connections struct {
	lines [][flowWays]flow
	seed  maphash.Seed
}

func newConnections() *connections {
	return &connections{lines: make([][flowWays]flow, flowLines), seed: maphash.MakeSeed()}
}

// follow notes a packet, and returns what its receiver would know of it.
func (c *connections) follow(h *capture.Headers, at time.Duration) loader.Connection {
	tcp := h.Protocol == unix.IPPROTO_TCP
	if !h.HasPorts || !tcp && h.Protocol != unix.IPPROTO_UDP {
		return loader.NoConnection
	}
	now := uint32(at / time.Second)
	f, fromLow := c.find(h, now)
	if h.IsSYN() && f.state&established == 0 || h.IsSYN() && f.state&(openerClosed|peerClosed) != 0 {
		f.state = sawSYN | openerSide(fromLow)
	} else if f.state == 0 {
		f.state = openerSide(fromLow == looksLikeOpener(h, now))
	}
	fromOpener := fromLow == (f.state&openerIsLow != 0)
	if tcp {
		return f.followTCP(h.TCPFlags, fromOpener, now)
	}
	f.expires = now + udpIdle
	if fromOpener {
		f.state |= openerSpoke
	} else if f.state |= peerSpoke; f.state&openerSpoke != 0 {
		f.state |= established
		if h.DstPort >= firstUnprivilegedPort {
			return loader.Reply
		}
	}
	return loader.NoConnection
}

func openerSide(low bool) flowState {
	if low {
		return openerIsLow
	}
	return 0
}

// looksLikeOpener guesses from the ports who began a flow whose start the capture may have missed.
func looksLikeOpener(h *capture.Headers, now uint32) bool {
	if h.Protocol == unix.IPPROTO_TCP {
		return h.TCPFlags&capture.SYN == 0 && h.SrcPort > h.DstPort
	}
	const firstSeconds = 2 // later, a UDP flow that is new to the capture is most likely new
	towardClient := now < firstSeconds && h.DstPort >= firstEphemeralPort && h.SrcPort < firstEphemeralPort ||
		h.DstPort >= firstUnprivilegedPort && h.SrcPort < firstUnprivilegedPort
	return !towardClient
}

func (f *flow) followTCP(flags uint8, fromOpener bool, now uint32) loader.Connection {
	spoke, closed := peerSpoke, peerClosed
	if fromOpener {
		spoke, closed = openerSpoke, openerClosed
	}
	before := f.state
	if flags&capture.RST != 0 {
		*f = flow{}
	} else {
		f.state |= spoke
		if flags&capture.FIN != 0 {
			f.state |= closed
		}
		// A capture of one direction shows only the SYN and the ACK of a handshake.
		handshake := fromOpener && f.state&sawSYN != 0
		midStream := f.state&(sawSYN|openerSpoke|peerSpoke) == openerSpoke|peerSpoke
		if flags&(capture.SYN|capture.ACK) == capture.ACK && (handshake || midStream) {
			f.state |= established
		}
		f.expires = now + f.idleTime()
	}
	switch {
	case !fromOpener && before&(sawSYN|established) != 0:
		return loader.Reply
	case before&established != 0 && flags&capture.SYN == 0:
		return loader.OpenConnection
	default:
		return loader.NoConnection
	}
}

func (f *flow) idleTime() uint32 {
	switch {
	case f.state&(openerClosed|peerClosed) == openerClosed|peerClosed:
		return closedIdle
	case f.state&established != 0:
		return openIdle
	default:
		return halfOpenIdle
	}
}

// find returns a packet's flow, which is blank if it is new, and which of its ends sent the packet.
func (c *connections) find(h *capture.Headers, now uint32) (_ *flow, fromLow bool) {
	type endpoint struct {
		addr           [16]byte
		port, protocol uint16
	}
	ends := [2]endpoint{{h.Src.As16(), h.SrcPort, uint16(h.Protocol)}, {h.Dst.As16(), h.DstPort, uint16(h.Protocol)}}
	if fromLow = h.SrcPort < h.DstPort || h.SrcPort == h.DstPort && h.Src.Less(h.Dst); !fromLow {
		ends[0], ends[1] = ends[1], ends[0]
	}
	tag := maphash.Comparable(c.seed, ends)
	line := &c.lines[tag%flowLines]
	victim := &line[0]
	for i := range line {
		f := &line[i]
		if f.tag == tag && f.expires > now {
			return f, fromLow
		}
		if f.worth(now) < victim.worth(now) {
			victim = f
		}
	}
	*victim = flow{tag: tag}
	return victim, fromLow
}

func (f *flow) worth(now uint32) uint64 {
	if f.expires <= now {
		return 0
	}
	return uint64(f.state&established)<<32 | uint64(f.expires)
}
