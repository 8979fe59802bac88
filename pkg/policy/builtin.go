package policy

import "time"

// MaxRules is the most rules that a policy may hold.
const MaxRules = 256

// BuiltinText is the policy file that [Builtin] stands for.
const BuiltinText = `rules:
  - {name: tcp-syn, match: {protocol: tcp, syn: true}, per_source: {rate: 1000/s, burst: 2000}, total: {rate: 100k/s}}
  - {name: tcp, match: {protocol: tcp}, per_source: {rate: 5000/s, burst: 10k}, total: {rate: 500k/s}, established: {rate: 10M/s}}
  - {name: icmp, match: {protocol: icmp}, per_source: {rate: 100/s, burst: 200}, total: {rate: 20k/s}}
  - {name: other, per_source: {rate: 100k/s}, total: {rate: 2M/s}}    # room for a gigabit tunnel from one address
`

// Builtin returns a new copy of the policy that applies when the operator gives none.
func Builtin() *Policy {
	limit := func(rate, burst uint64, v4, v6 int) *Limit {
		return &Limit{Packets: &Bucket{Rate{rate, time.Second}, burst}, IPv4Prefix: v4, IPv6Prefix: v6}
	}
	source := func(rate, burst uint64) *Limit { return limit(rate, burst, 32, 64) }
	total := func(rate uint64) *Limit { return limit(rate, rate, 0, 0) }
	return &Policy{Tables: DefaultTables(), Rules: []Rule{
		{Name: "tcp-syn", Match: Match{Protocols: []uint8{6}, SYN: new(true)}, PerSource: source(1000, 2000), Total: total(100e3), Cost: 1},
		{Name: "tcp", Match: Match{Protocols: []uint8{6}}, PerSource: source(5000, 10e3), Total: total(500e3), Established: source(10e6, 10e6), Cost: 1},
		{Name: "icmp", Match: Match{Protocols: []uint8{1, 58}}, PerSource: source(100, 200), Total: total(20e3), Cost: 1},
		{Name: "other", PerSource: source(100e3, 100e3), Total: total(2e6), Cost: 1},
	}}
}
