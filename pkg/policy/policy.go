// Package policy turns the text of a policy into checked, plain data. It knows no kernel.
//
// The JSON form of [Policy] is stored in the kernel beside the running program, so its keys are a
// stored format.
package policy

import "time"

// Policy says which sources are allowed, which are denied, and how the rest are limited.
type Policy struct {
	Allow  List   `json:"allow,omitempty"`
	Deny   List   `json:"deny,omitempty"`
	Rules  []Rule `json:"rules,omitempty"` // the first match decides
	Tables Tables `json:"tables"`
}

// Rule limits the packets that it matches. A nil limit is no limit.
type Rule struct {
	Name        string `json:"name"`
	Match       Match  `json:"match"`
	PerSource   *Limit `json:"per_source,omitempty"`
	PerSubnet   *Limit `json:"per_subnet,omitempty"`
	Total       *Limit `json:"total,omitempty"`
	Established *Limit `json:"established,omitempty"`
	Cost        uint64 `json:"cost"` // packet tokens charged for each packet; at least 1
	Ban         *Ban   `json:"ban,omitempty"`
	Observe     bool   `json:"observe,omitempty"`
	Fleet       bool   `json:"fleet,omitempty"` // scope: fleet
}

// Match holds a rule's conditions, all of which must hold. An empty field matches everything.
type Match struct {
	Protocols   []uint8 `json:"protocols,omitempty"` // IP protocol numbers; icmp is 1 and 58
	Ports       []Span  `json:"ports,omitempty"`
	SourcePorts []Span  `json:"source_ports,omitempty"`
	Lengths     []Span  `json:"lengths,omitempty"` // of the IP packet, header included
	From        List    `json:"from,omitempty"`
	To          List    `json:"to,omitempty"`
	SYN         *bool   `json:"syn,omitempty"`      // true: TCP with SYN and no ACK; false: anything else
	Fragment    *bool   `json:"fragment,omitempty"` // true: any fragment, the first included
}

// Span is an inclusive range of ports or lengths.
type Span struct {
	First uint16 `json:"first"`
	Last  uint16 `json:"last"`
}

// Limit is a packet bucket, a byte bucket or both, with defaults filled in.
type Limit struct {
	Packets *Bucket `json:"packets,omitempty"`
	Bytes   *Bucket `json:"bytes,omitempty"`
	// Addresses that share this many leading bits share a bucket. Both are 0 for a total.
	IPv4Prefix int `json:"ipv4_prefix"`
	IPv6Prefix int `json:"ipv6_prefix"`
}

// Bucket is a token bucket. A token is a packet or a byte.
type Bucket struct {
	Rate  Rate   `json:"rate"`
	Burst uint64 `json:"burst"`
}

// Rate is an exact fraction: Tokens in every Per.
type Rate struct {
	Tokens uint64        `json:"tokens"`
	Per    time.Duration `json:"per"`
}

// PerSecond returns the rate in tokens a second.
func (r Rate) PerSecond() float64 { return float64(r.Tokens) / r.Per.Seconds() }

// Ban shuts a source out of one rule for For, once the rule has kept refusing it for After.
type Ban struct {
	After time.Duration `json:"after"`
	For   time.Duration `json:"for"`
}

// Tables sizes the kernel's tables, in entries. Each is a power of two.
type Tables struct {
	Sources   int `json:"sources"`   // buckets of sources and subnets
	Regulars  int `json:"regulars"`  // known clients of rules with total or per_subnet
	Newcomers int `json:"newcomers"` // strangers remembered during a flood
}

// DefaultTables returns the sizes of a policy that sets none.
func DefaultTables() Tables { return Tables{Sources: 1 << 18, Regulars: 1 << 19, Newcomers: 1 << 23} }

// List is a union of addresses that remembers where each came from.
type List []Source

// Source is one file of a list, or all of its inline entries.
type Source struct {
	File        string            `json:"file,omitempty"` // absolute; empty for inline entries
	Where       map[string]string `json:"where,omitempty"`
	KeepPrivate bool              `json:"keep_private,omitempty"`
	Entries     int               `json:"entries"`           // as written, before merging
	Skipped     int               `json:"skipped,omitempty"` // private or reserved entries left out
	Set         Set               `json:"-"`
}

// Set is a set of addresses, as sorted inclusive ranges that neither overlap nor touch.
// The ranges hold no pointers, so millions cost the collector nothing and can be stored as they are.
type Set struct {
	V4 []Range4
	V6 []Range6
}

// Range4 is an inclusive range of IPv4 addresses.
type Range4 struct{ First, Last uint32 }

// Range6 is an inclusive range of IPv6 addresses.
type Range6 struct{ First, Last Uint128 }

// Uint128 is an IPv6 address as a number.
type Uint128 struct{ Hi, Lo uint64 }
