package main

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/test/bench/driver"
)

// workload is one row of the table.
type workload struct {
	group, name string
	traffic     driver.Traffic
	rate        uint64                // of the baseline, and of weir unless it has a policy
	policy      func() *policy.Policy // made late, since some are large
	bans        func() []loader.Ban
	connections []frame.Spec // the traffic's frames, if its ACKs belong to open connections
	watched     bool
	target      float64 // least ratio, or 0 if there is none
}

const (
	core       = "One rule, beside the baseline"
	builtin    = "The built-in policy, beside the baseline"
	features   = "Features, beside weir under one rule"
	scaling    = "Two CPUs together, beside weir on one"
	million    = 1_000_000
	clientPort = 50_000
)

func workloads() []workload {
	v4, v6 := frame.Spec{Src: addr("192.0.2.1"), Dst: addr("10.200.0.1")}, frame.Spec{Src: addr("3fff::1"), Dst: addr("fd00:200::1")}
	ack := v4
	ack.Protocol, ack.TCPFlags, ack.SrcPort, ack.DstPort = frame.TCP, frame.ACK, clientPort, 443
	syn := ack
	syn.TCPFlags = frame.SYN
	from := func(sources, cpus int, specs ...frame.Spec) driver.Traffic {
		traffic := driver.Traffic{Sources: sources, CPUs: cpus}
		for _, spec := range specs {
			traffic.Frames = append(traffic.Frames, spec.Bytes())
		}
		return traffic
	}
	const forged = 0

	all := []workload{
		{name: "One source flooding", traffic: from(1, 1, v4), rate: 1000, target: 3},
		{name: "One source flooding, two CPUs", traffic: from(1, 2, v4), rate: 1000, target: 8},
		{name: "1,000 sources, all passing", traffic: from(1000, 1, v4), rate: million, target: 2},
		{name: "100,000 sources, all passing", traffic: from(100_000, 1, v4), rate: million, target: 4},
		{name: "10,000 sources, all over the limit", traffic: from(10_000, 1, v4), rate: 10, target: 2.5},
		{name: "Forged IPv4", traffic: from(forged, 1, v4), rate: 1000, target: 6},
		{name: "Forged IPv6", traffic: from(forged, 1, v6), rate: 1000, target: 6},
		{name: "Forged IPv4, two CPUs", traffic: from(forged, 2, v4), rate: 1000, target: 8},
		{name: "Forged IPv6, two CPUs", traffic: from(forged, 2, v6), rate: 1000, target: 8},
	}
	for i := range all {
		all[i].group = core
	}
	for _, w := range all {
		w.group, w.policy, w.target = builtin, policy.Builtin, 1
		all = append(all, w)
	}

	total := parsed(`rules: [{name: all, per_source: {rate: 1000/s}, total: {rate: 20k/s}}]`)
	subnet := parsed(`rules: [{name: all, per_source: {rate: 1000/s}, per_subnet: {rate: 5000/s}, total: {rate: 20k/s}}]`)
	all = append(all,
		workload{group: core, name: "A million sources, all passing", traffic: from(million, 1, v4), rate: million},
		workload{group: core, name: "Ten million sources, all passing", traffic: from(10*million, 1, v4), rate: million},
		workload{group: core, name: "Forged IPv4 under a total", traffic: from(forged, 1, v4), rate: 1000, policy: total, target: 6},
		workload{group: core, name: "Forged IPv4 under a total, two CPUs", traffic: from(forged, 2, v4), rate: 1000, policy: total, target: 6},
		workload{group: core, name: "Forged IPv4 under a subnet limit and a total", traffic: from(forged, 1, v4), rate: 1000, policy: subnet},
		workload{group: scaling, name: "Forged IPv4 under a total", traffic: from(forged, 2, v4), rate: 1000, policy: total, target: 1.8},
		workload{group: builtin, name: "Forged SYNs", traffic: from(forged, 1, syn), rate: 1000, policy: policy.Builtin, target: 1},
		workload{group: builtin, name: "Forged ACKs, each a socket lookup", traffic: from(forged, 1, ack), rate: 1000, policy: policy.Builtin, target: 0.5},
		workload{group: builtin, name: "A bulk upload", traffic: from(1, 1, ack), connections: []frame.Spec{ack}, rate: 1000, policy: policy.Builtin, target: 0.5},
	)
	for _, load := range []struct {
		name    string
		sources int
		open    bool
	}{
		{"Mixed traffic from 1,000 sources", 1000, true},
		{"Mixed traffic from 10,000 sources", 10_000, true},
		{"The same, with no connection behind its ACKs", 10_000, false},
		{"The same from 100,000 sources", 100_000, false},
	} {
		w := workload{group: builtin, name: load.name, traffic: from(load.sources, 1, mix(v4, v6)...), rate: million, policy: policy.Builtin, target: 0.5}
		if load.open {
			w.connections = mix(v4, v6)
		}
		all = append(all, w)
	}

	feature := func(name string, target float64, spec frame.Spec, p func(rate uint64) *policy.Policy, bans func() []loader.Ban) {
		for _, load := range []workload{
			{name: "one source flooding", traffic: from(1, 1, spec), rate: 1000},
			{name: "1,000 sources passing", traffic: from(1000, 1, spec), rate: million},
			{name: "forged", traffic: from(forged, 1, spec), rate: 1000},
		} {
			load.group, load.name, load.target, load.bans = features, name+": "+load.name, target, bans
			load.policy = func() *policy.Policy { return p(load.rate) }
			all = append(all, load)
		}
	}
	feature("64 rules, a million denied", 0.5, v4, manyRules(64, million, 32), nil)
	feature("256 rules, five million denied", 0, v4, manyRules(256, 5*million, 32), nil)
	feature("64 rules, a million IPv6 denied", 0.5, v6, manyRules(64, million, 128), nil)
	feature("A hundred thousand IPv6 denied", 0.5, v6, manyRules(1, 100_000, 128), nil)
	feature("A million bans", 0, v4, oneRule(""), randomBans)
	feature("A bandwidth limit", 0, v4, func(rate uint64) *policy.Policy {
		return parsed(fmt.Sprintf(`rules: [{name: all, per_source: {rate: %d/s, bandwidth: 10Gbit/s}}]`, rate))()
	}, nil)
	feature("While top watches", 0, v4, oneRule(""), nil)
	for i := range 3 {
		all[len(all)-1-i].watched = true
	}
	feature("A fleet rule", 1/1.1, v4, oneRule(", scope: fleet"), nil)
	return all
}

var addr = netip.MustParseAddr

func parsed(text string) func() *policy.Policy {
	return func() *policy.Policy {
		p, _, err := policy.Parse("benchmark", []byte(text), policy.Options{})
		if err != nil {
			panic(err)
		}
		return p
	}
}

func oneRule(extra string) func(rate uint64) *policy.Policy {
	return func(rate uint64) *policy.Policy {
		return parsed(fmt.Sprintf(`rules: [{name: all, per_source: {rate: %d/s}%s}]`, rate, extra))()
	}
}

// mix is five parts TCP to three parts UDP, with a quarter of each over IPv6.
func mix(v4, v6 frame.Spec) (specs []frame.Spec) {
	for i := range 32 {
		spec := v4
		if i%4 == 0 {
			spec = v6
		}
		spec.Size, spec.SrcPort, spec.DstPort = driver.MixedFrameSize, clientPort, 443
		switch kind := i / 4; {
		case kind == 0:
			spec.Protocol, spec.TCPFlags = frame.TCP, frame.SYN
		case kind < 5:
			spec.Protocol, spec.TCPFlags = frame.TCP, frame.ACK
		}
		specs = append(specs, spec)
	}
	return specs
}

// manyRules makes a policy whose last rule is the only one that the traffic matches.
func manyRules(rules, denied, addressBits int) func(rate uint64) *policy.Policy {
	return func(rate uint64) *policy.Policy {
		var text strings.Builder
		text.WriteString("rules:\n")
		for i := range rules - 1 {
			fmt.Fprintf(&text, "- {name: r%d, match: {protocol: udp, port: %d}, per_source: {rate: 100/s}}\n", i, 1000+i)
		}
		fmt.Fprintf(&text, "- {name: last, per_source: {rate: %d/s}}\n", rate)
		p := parsed(text.String())()
		p.Deny = policy.List{{Entries: denied, Set: policy.SetOf(randomPrefixes(denied, addressBits)...)}}
		return p
	}
}

// randomPrefixes returns single IPv4 addresses, or IPv6 /64s in the /32 that the traffic comes from.
func randomPrefixes(count, addressBits int) []netip.Prefix {
	random := rand.New(rand.NewPCG(1, 2))
	prefixes := make([]netip.Prefix, count)
	for i := range prefixes {
		n := random.Uint32()
		if addressBits == 32 {
			prefixes[i] = netip.PrefixFrom(policy.Range4{First: n}.Range().First, 32)
		} else {
			prefixes[i] = netip.PrefixFrom(policy.Uint128{Hi: 0x3fff<<48 | uint64(n)}.Addr(), 64)
		}
	}
	return prefixes
}

func randomBans() []loader.Ban {
	var bans []loader.Ban
	for _, prefix := range randomPrefixes(million, 32) {
		bans = append(bans, loader.Ban{Prefix: prefix})
	}
	return bans
}
