package replay

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/internal/capture"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
)

// Selection says which packets of a capture arrive, and what is known of them.
type Selection struct {
	To            policy.Set // keep only packets to these addresses; all if empty
	Incoming      bool       // leave out packets that are marked as sent
	NoConnections bool       // no packet is a reply or part of an open connection
}

// Arrival is a packet as its receiver meets it.
type Arrival struct {
	capture.Packet
	capture.Headers
	At         time.Duration // since the capture began; it never steps back
	Connection loader.Connection
}

// ethernetMTU is the longest IP packet that most links carry.
const ethernetMTU = 1500

// Segments estimates how many packets the capturing host's kernel merged into this one.
func (a *Arrival) Segments() int {
	const headers, payload = 52, ethernetMTU - 52
	if a.Protocol != unix.IPPROTO_TCP || a.IPLength <= ethernetMTU {
		return 1
	}
	return (a.IPLength - headers + payload - 1) / payload
}

// Reading describes the packets read so far.
type Reading struct {
	Packets   uint64        `json:"packets"`
	Skipped   uint64        `json:"skipped"` // not selected; the counts below leave these out
	Span      time.Duration `json:"duration_ns"`
	StepsBack uint64        `json:"steps_back"` // packets dated before an earlier one
	Outgoing  uint64        `json:"outgoing"`   // marked as sent by the capturing host
	Cut       uint64        `json:"cut_in_headers"`
	Merged    uint64        `json:"merged"` // TCP packets longer than an Ethernet frame
	Replies   uint64        `json:"replies"`
	Open      uint64        `json:"in_open_connections"`
}

// Arrivals picks a capture's arriving packets, and gives each a time and a connection.
type Arrivals struct {
	Reading

	source      capture.Source
	selection   Selection
	clock       clock
	connections *connections
}

// NewArrivals reads from source.
func NewArrivals(source capture.Source, selection Selection) *Arrivals {
	return &Arrivals{source: source, selection: selection, connections: newConnections()}
}

// Next reads up to the next selected packet. Those that it skips still tell of connections.
func (a *Arrivals) Next(arrival *Arrival) error {
	for {
		if err := a.source.Next(&arrival.Packet); err != nil {
			return err
		}
		arrival.Decode(&arrival.Headers)
		arrival.At, arrival.Connection = a.clock.advance(arrival.Time), loader.NoConnection
		a.Packets, a.Span, a.StepsBack = a.Packets+1, arrival.At, a.clock.stepsBack
		if !a.selection.NoConnections {
			arrival.Connection = a.connections.follow(&arrival.Headers, arrival.At)
		}
		if a.selects(arrival) {
			a.count(arrival)
			return nil
		}
		a.Skipped++
	}
}

func (a *Arrivals) selects(arrival *Arrival) bool {
	if a.selection.Incoming && arrival.Outgoing {
		return false
	}
	return a.selection.To.IsEmpty() || arrival.Dst.IsValid() && a.selection.To.Contains(arrival.Dst)
}

func (r *Reading) count(arrival *Arrival) {
	countIf := func(counter *uint64, condition bool) {
		if condition {
			*counter++
		}
	}
	countIf(&r.Outgoing, arrival.Outgoing)
	countIf(&r.Cut, arrival.Cut)
	countIf(&r.Merged, arrival.Segments() > 1)
	countIf(&r.Replies, arrival.Connection == loader.Reply)
	countIf(&r.Open, arrival.Connection == loader.OpenConnection)
}
