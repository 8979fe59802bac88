// Package top measures who is sending what, and shows it.
package top

import (
	"strings"
	"time"

	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/pkg/stats"
)

func refused(flow stats.Flow) float64 { return flow.Dropped.Packets + flow.WouldDrop.Packets }

func offered(flow stats.Flow) float64 { return flow.Passed.Packets + refused(flow) }

// Frame is one interval's measurements. Its rates are a second's.
type Frame struct {
	Time       time.Time `json:"time"`
	Interfaces []string  `json:"interfaces"`
	Policy     string    `json:"policy"`
	Observe    bool      `json:"observe"`
	Bans       int       `json:"bans"` // the operator's
	// Rates leaves out those of weir's own rules that have never met a packet.
	stats.Rates
	Sources []Row        `json:"sources"`
	Subnets []Row        `json:"subnets"`
	History []stats.Flow `json:"-"` // oldest first, up to this interval
}

// State is how a source or subnet has fared in the last few seconds.
type State string

// The states.
const (
	Fine     State = "ok"
	Empty    State = "empty"   // refused, and its bucket never recovers
	Bursting State = "bursts"  // refused at times, and recovers in between
	Crowded  State = "crowded" // refused by a limit that it shares, with tokens of its own left
	Limited  State = "limited" // a subnet whose sources are refused by other limits than its own
	Allowed  State = "allowed"
	Denied   State = "denied"
	Banned   State = "banned"
)

// Row is one source or subnet under one rule.
type Row struct {
	Address stats.Sender `json:"address"`
	Rule    string       `json:"rule"`
	Offered stats.Rate   `json:"offered"`
	Dropped stats.Rate   `json:"dropped"`           // or would be, if Observe
	Observe bool         `json:"observe,omitempty"` // its rule only counts
	// Bucket is the emptier of its own two, if the rule gives it any.
	Bucket   *stats.Bucket  `json:"bucket,omitempty"`
	Standing stats.Standing `json:"standing,omitempty"`
	State    State          `json:"state"`
	Note     string         `json:"note,omitempty"` // the ban or list entry that applies
	Brief    string         `json:"-"`              // the note for a narrow column
	History  []Sample       `json:"-"`              // oldest first
}

// Sample is a row's packets a second in one interval.
type Sample struct{ Offered, Dropped float64 }

// Order is a way to sort rows.
type Order string

// The orders. All but ByAddress put the most first.
const (
	ByOffered Order = "offered"
	ByDropped Order = "dropped"
	ByBytes   Order = "bytes"
	ByAddress Order = "address"
)

// Orders lists them all.
var Orders = []Order{ByOffered, ByDropped, ByBytes, ByAddress}

// Query chooses the rows of a frame.
type Query struct {
	Order  Order
	Filter string // an address or prefix, or else part of an address or of a rule's name
	Rows   int    // of sources, and again of subnets
}

func (q Query) matcher() func(*stats.Talker) bool {
	text := strings.ToLower(strings.TrimSpace(q.Filter))
	if text == "" {
		return func(*stats.Talker) bool { return true }
	}
	if entry, err := policy.ParseEntry(text); err == nil {
		wanted := policy.NewSet(entry)
		return func(t *stats.Talker) bool { return t.Sender.Prefix.IsValid() && wanted.Overlaps(t.Sender.Prefix) }
	}
	return func(t *stats.Talker) bool {
		return strings.Contains(strings.ToLower(t.Rule), text) || strings.Contains(t.Sender.String(), text)
	}
}
