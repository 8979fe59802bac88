// Package suggest fits a policy to observed traffic.
package suggest

import (
	"errors"
	"io"
	"math/bits"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/internal/capture"
	"github.com/weir-xdp/weir/internal/replay"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/stats"
)

const (
	maxServices       = 32
	rememberedSources = 1 << 18

	// A port is busy once it has had this many packets and this part of all of their kind, or
	// busyRate packets in one second.
	busyPackets = 20
	busyShare   = 100
	busyRate    = 200

	firstEphemeralPort = 32768
	ephemeralClients   = 3 // with fewer, such a port is more likely a client's own
)

// kind is a class of packets that gets rules of its own, in the order of those rules.
type kind uint8

const (
	syn kind = iota
	tcp
	udp
	icmp
	other
	kinds
)

// Survey measures traffic second by second, in bounded memory.
type Survey struct {
	replay.Reading

	selection replay.Selection
	ports     map[uint32]*service // by kind and port
	busy      []*service
	rest      [kinds]*service // for what goes to no busy port
	requests  [kinds]uint64
	movedOn   [kinds]uint64 // packets measured in rest whose port then became busy
	sources   map[sourceKey]*source
	fragments [256]firstFragment
}

// service is the traffic of one future rule. A request is a packet that no second chance would spare.
type service struct {
	kind     kind
	port     uint16
	busy     bool
	requests uint64
	measured uint64 // packets that bear on its limits
	sources  int    // seen, counting again any that were forgotten
	second   uint32
	// A source's n-th request of a second counts in current[bits.Len(n-1)], so that peak[i] can be the
	// busiest second there would have been with each source held to 1<<i. That leaves outliers out of
	// the total without a second pass.
	current, peak histogram
	thisSecond    uint32
}

type histogram [24]uint32

type sourceKey struct {
	service *service
	sender  stats.Sender
}

// source is one sender's use of one service. Its peaks are packets in one second.
type source struct {
	second                  uint32
	requests, all, previous uint32 // in that second, and all in the one before
	seconds                 uint32 // in which it made a request
	peakRequests, peakAll   uint32
	// need is the most that it had lately sent when a request came. Spared packets take tokens too,
	// but that matters only to a request that follows them.
	need uint32
}

type firstFragment struct {
	source netip.Addr
	id     uint32
	port   uint16
}

// Measure reads a source to its end. If that end is an error, the survey covers what came before.
func Measure(from capture.Source, selection replay.Selection) (*Survey, error) {
	s := &Survey{selection: selection, ports: map[uint32]*service{}, sources: map[sourceKey]*source{}}
	for k := range kinds {
		s.rest[k] = &service{kind: k}
	}
	arrivals := replay.NewArrivals(from, selection)
	var arrival replay.Arrival
	for {
		if err := arrivals.Next(&arrival); err != nil {
			if s.Reading = arrivals.Reading; errors.Is(err, io.EOF) {
				return s, nil
			}
			return s, err
		}
		s.add(&arrival)
	}
}

func kindOf(h *capture.Headers) kind {
	switch {
	case h.IsSYN():
		return syn
	case h.Protocol == unix.IPPROTO_TCP:
		return tcp
	case h.Protocol == unix.IPPROTO_UDP:
		return udp
	case h.Protocol == unix.IPPROTO_ICMP || h.Protocol == unix.IPPROTO_ICMPV6:
		return icmp
	default:
		return other
	}
}

// senderOf groups addresses as a rule with the default prefix lengths does.
func senderOf(h *capture.Headers) stats.Sender {
	if !h.Src.IsValid() {
		return stats.Sender{MAC: h.MAC}
	}
	length := h.Src.BitLen()
	if h.Src.Is6() && !h.Src.IsLinkLocalUnicast() {
		length = 64
	}
	return stats.Sender{Prefix: netip.PrefixFrom(h.Src, length).Masked()}
}

func (s *Survey) add(a *replay.Arrival) {
	k := kindOf(&a.Headers)
	sample := sample{
		sender: senderOf(&a.Headers), second: uint32(a.At / time.Second), packets: uint32(a.Segments()),
		request: a.Connection == loader.NoConnection,
		// A reply to an unconnected UDP socket is spared only where conntrack runs, so a known host
		// gets room for its replies.
		exposed: k == udp && (s.selection.Incoming || !s.selection.To.IsEmpty()),
	}
	if sample.request {
		s.requests[k]++
	}
	if port, known := s.portOf(&a.Headers); known && k <= udp {
		id := uint32(k)<<16 | uint32(port)
		own := s.ports[id]
		if own == nil && a.Connection != loader.Reply {
			own = &service{kind: k, port: port}
			s.ports[id] = own
		}
		// Until a port is busy its packets count twice, since either rule may end up with them.
		if own != nil {
			if s.count(own, sample); own.busy {
				return
			}
			s.promoteIfBusy(own, a.Connection == loader.OpenConnection)
		}
	}
	s.count(s.rest[k], sample)
}

// portOf gives a later fragment the port of its first, as the data path does.
func (s *Survey) portOf(h *capture.Headers) (port uint16, known bool) {
	if !h.Fragment {
		return h.DstPort, h.HasPorts
	}
	first := &s.fragments[uint8(h.FragmentID^h.FragmentID>>8)]
	if h.HasPorts {
		*first = firstFragment{h.Src, h.FragmentID, h.DstPort}
	}
	return first.port, first.source == h.Src && first.id == h.FragmentID
}

func (s *Survey) promoteIfBusy(own *service, open bool) {
	busy := own.requests >= busyPackets && own.requests*busyShare >= s.requests[own.kind] || own.thisSecond >= busyRate
	likelyServed := own.port < firstEphemeralPort || own.sources >= ephemeralClients || own.kind == syn || open
	if busy && likelyServed && own.port != 0 && len(s.busy) < maxServices {
		own.busy, s.busy = true, append(s.busy, own)
		s.movedOn[own.kind] += own.measured
	}
}

type sample struct {
	sender           stats.Sender
	second, packets  uint32
	request, exposed bool
}

func (s *Survey) count(to *service, sample sample) {
	key := sourceKey{to, sample.sender}
	from := s.sources[key]
	if from == nil {
		if len(s.sources) >= rememberedSources {
			s.forgetLightest()
		}
		from = &source{second: sample.second}
		s.sources[key] = from
		to.sources++
	}
	if from.second != sample.second {
		if from.previous = 0; from.second+1 == sample.second {
			from.previous = from.all
		}
		from.second, from.requests, from.all = sample.second, 0, 0
	}
	from.all += sample.packets
	from.peakAll = max(from.peakAll, from.all)
	if !sample.request && !sample.exposed {
		return
	}
	from.need = max(from.need, from.all, from.previous)
	place := from.all
	if sample.request {
		if from.requests == 0 {
			from.seconds++
		}
		from.requests += sample.packets
		from.peakRequests, place = max(from.peakRequests, from.requests), from.requests
		to.requests++
	}
	if to.second != sample.second {
		to.endSecond()
		to.second = sample.second
	}
	to.current[min(bits.Len32(place-1), len(to.current)-1)] += sample.packets
	to.thisSecond++
	to.measured++
}

func (s *service) endSecond() {
	var sum uint32
	for i, count := range s.current {
		sum += count
		s.peak[i] = max(s.peak[i], sum)
	}
	s.current, s.thisSecond = histogram{}, 0
}

// forgetLightest frees at least a quarter of the table. The limits follow from the heaviest sources.
func (s *Survey) forgetLightest() {
	peaks := make([]uint32, 0, len(s.sources))
	for _, from := range s.sources {
		peaks = append(peaks, from.peakAll)
	}
	slices.Sort(peaks)
	median, room := peaks[len(peaks)/2], len(peaks)/4
	kept := make(map[sourceKey]*source, rememberedSources)
	for key, from := range s.sources {
		// Some at the median stay, in case every source is alike.
		if from.peakAll > median || from.peakAll == median && len(kept) < room {
			kept[key] = from
		}
	}
	s.sources = kept
}
