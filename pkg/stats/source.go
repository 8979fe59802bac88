package stats

import (
	"net/netip"
	"time"
)

// Standing is a source's place in the queue for a total or per_subnet limit that has run low.
type Standing string

// The standings, from last to first.
const (
	Stranger  Standing = "stranger"
	Returning Standing = "returning"
	Regular   Standing = "regular"
)

// Source is what one rule holds about one address.
type Source struct {
	Rule      string        `json:"rule"`
	Buckets   []Bucket      `json:"buckets"`
	Standing  Standing      `json:"standing,omitempty"` // only under a total or per_subnet limit
	BannedFor time.Duration `json:"banned_for_ns"`      // by the rule's automatic ban
	Wait      time.Duration `json:"wait_ns"`            // until its next small packet passes, if nobody else sends
}

// Bucket is one limit as it stands for one address.
type Bucket struct {
	Limit
	Prefix netip.Prefix  `json:"prefix,omitzero"` // the addresses that share it; zero for a total
	Tokens float64       `json:"tokens"`
	Wait   time.Duration `json:"wait_ns"`
}
