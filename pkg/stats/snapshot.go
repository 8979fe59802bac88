// Package stats holds plain snapshots of a running limiter, and the arithmetic on them.
package stats

import "time"

// Verdict is what became of a packet.
type Verdict string

// The verdicts. A packet that would drop is delivered, because its rule or the limiter only observes.
const (
	Passed    Verdict = "passed"
	Dropped   Verdict = "dropped"
	WouldDrop Verdict = "would_drop"
)

// Reason is why a packet got its verdict.
type Reason string

// Reasons to pass.
const (
	WithinLimit Reason = "within_limit"
	Allowed     Reason = "allowed"
	Unmatched   Reason = "unmatched"
	Reply       Reason = "reply"
	Established Reason = "established"
)

// Reasons to drop.
const (
	Denied          Reason = "denied"
	Banned          Reason = "banned"
	AutoBanned      Reason = "auto_banned"
	SourceRate      Reason = "source_rate"
	SourceBandwidth Reason = "source_bandwidth"
	SubnetRate      Reason = "subnet_rate"
	SubnetBandwidth Reason = "subnet_bandwidth"
	TotalRate       Reason = "total_rate"
	TotalBandwidth  Reason = "total_bandwidth"
)

// Count is an amount of traffic. Bytes include the link header.
type Count struct {
	Packets uint64 `json:"packets"`
	Bytes   uint64 `json:"bytes"`
}

// Totals splits traffic by verdict. Each packet is in exactly one of the three.
type Totals struct {
	Passed    Count `json:"passed"`
	Dropped   Count `json:"dropped"`
	WouldDrop Count `json:"would_drop"`
}

// Add counts traffic under a verdict.
func (t *Totals) Add(verdict Verdict, count Count) {
	total := &t.Passed
	switch verdict {
	case Passed:
	case Dropped:
		total = &t.Dropped
	case WouldDrop:
		total = &t.WouldDrop
	}
	total.Packets += count.Packets
	total.Bytes += count.Bytes
}

// Outcome counts the packets with one verdict and reason.
type Outcome struct {
	Verdict Verdict `json:"verdict"`
	Reason  Reason  `json:"reason"`
	Count
}

// Counters is everything that the data path counts.
type Counters struct {
	Totals        // since the first attach, removed rules included
	Rules  []Rule `json:"rules"` // the policy's rules in order, then weir's own
	Tables Tables `json:"tables"`
}

// Rule holds the counters of one rule.
type Rule struct {
	Name string `json:"name"`
	// Internal marks weir's own rules: "weir:allow", "weir:deny", "weir:ban", "weir:unmatched",
	// "weir:unreadable" and one for each host essential, such as "weir:arp".
	Internal bool `json:"internal,omitempty"`
	Observe  bool `json:"observe,omitempty"`
	Totals
	Outcomes   []Outcome `json:"outcomes"` // those that the rule can produce or has produced
	Limits     []Limit   `json:"limits,omitempty"`
	NewSources uint64    `json:"new_sources"` // packets from a source that the rule did not remember
	AutoBans   uint64    `json:"auto_bans"`   // automatic bans begun
	Flood      *Flood    `json:"flood,omitempty"`
}

// Limit is one configured bucket.
type Limit struct {
	Level string  `json:"level"` // per_source, per_subnet, total or established
	Unit  string  `json:"unit"`  // packets or bytes
	Rate  float64 `json:"rate"`  // units a second
	Burst uint64  `json:"burst"`
}

// Flood describes a rule whose total or per_subnet limit has refused a packet in the last minute.
type Flood struct {
	Level       string    `json:"level"` // total or per_subnet
	Since       time.Time `json:"since"`
	LastRefusal time.Time `json:"last_refusal"`
}

// Tables gives the size of the bucket tables and the pressure on them.
type Tables struct {
	Sources     int    `json:"sources"` // capacity, as are the next two
	Regulars    int    `json:"regulars"`
	Newcomers   int    `json:"newcomers"`
	MemoryBytes uint64 `json:"memory_bytes"` // of all maps
	Promoted    uint64 `json:"promoted"`     // buckets entered in the hash map
	Spilled     uint64 `json:"spilled"`      // buckets that lost their front entry and kept their debt
	Forgotten   uint64 `json:"forgotten"`    // small debts given up to make room
	Errors      uint64 `json:"errors"`       // hash map inserts that failed
}

// Interface is one protected interface.
type Interface struct {
	Name string `json:"name"`
	Mode string `json:"mode"` // native, generic or tc
	// CoveredBy names the protected lower devices that already charge this one's packets.
	CoveredBy     []string `json:"covered_by,omitempty"`
	Warning       string   `json:"warning,omitempty"`
	DetachCommand string   `json:"detach_command"` // removes weir without weir
}

// Snapshot is the state of a limiter at one moment. Its cost does not grow with the tables.
type Snapshot struct {
	Time       time.Time   `json:"time"`
	Interfaces []Interface `json:"interfaces"`
	Observe    bool        `json:"observe"`
	Origin     string      `json:"policy"` // where the policy came from
	AppliedAt  time.Time   `json:"applied_at"`
	Revision   uint64      `json:"revision"`            // grows with each change of policy
	ConfirmBy  time.Time   `json:"confirm_by,omitzero"` // when the policy rolls back, unless confirmed
	Conntrack  bool        `json:"conntrack"`           // whether second chances can see NATed connections
	Allow      int         `json:"allow_entries"`
	Deny       int         `json:"deny_entries"`
	Bans       int         `json:"bans"` // the operator's; above 1024, some may have expired
	Counters
}
