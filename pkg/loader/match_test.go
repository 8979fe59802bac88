package loader_test

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/pkg/stats"
)

// matchSpace draws policies and packets from few enough values that they often meet.
type matchSpace struct{ *rand.Rand }

func (m matchSpace) address(ipv6 bool) netip.Addr {
	edges := []byte{0, 1, 127, 128, 255}
	edge := func() byte { return edges[m.IntN(len(edges))] }
	if !ipv6 {
		return netip.AddrFrom4([4]byte{edge(), edge(), edge(), edge()})
	}
	return netip.AddrFrom16([16]byte{0: edge(), 1: 1, 5: edge(), 7: edge(), 8: edge(), 15: edge()})
}

func (m matchSpace) list(entries int) policy.List {
	var prefixes []netip.Prefix
	for range entries {
		address := m.address(m.IntN(2) == 0)
		prefixes = append(prefixes, netip.PrefixFrom(address, address.BitLen()-m.IntN(address.BitLen()*3/4)).Masked())
	}
	return policy.List{{Entries: entries, Set: policy.SetOf(prefixes...)}}
}

func (m matchSpace) spans(least int) (spans []policy.Span) {
	for range 1 + m.IntN(2) {
		first := uint16(least + m.IntN(20))
		spans = append(spans, policy.Span{First: first, Last: first + uint16(m.IntN(6))})
	}
	return spans
}

var matchProtocols = []uint8{frame.TCP, frame.UDP, frame.ICMP, 47, 132}

func (m matchSpace) match() (match policy.Match) {
	for match.IsEmpty() || m.IntN(4) > 0 {
		switch m.IntN(8) {
		case 0:
			match.Protocols = []uint8{matchProtocols[m.IntN(len(matchProtocols))]}
		case 1:
			match.Ports = m.spans(65_510)
		case 2:
			match.SourcePorts = m.spans(1)
		case 3:
			match.Lengths = m.spans(100)
		case 4:
			match.From = m.list(20)
		case 5:
			match.To = m.list(20)
		case 6:
			match.SYN = new(true)
		case 7:
			match.Fragment = new(true)
		}
	}
	return match
}

func (m matchSpace) packet() frame.Spec {
	ipv6 := m.IntN(2) == 0
	spec := frame.Spec{
		Src: m.address(ipv6), Dst: m.address(ipv6), Protocol: matchProtocols[m.IntN(len(matchProtocols)-1)],
		SrcPort: uint16(1 + m.IntN(30)), DstPort: uint16(65_506 + m.IntN(30)), Size: 14 + 95 + m.IntN(35),
		TCPFlags: []uint8{frame.SYN, frame.ACK, frame.SYN | frame.ACK}[m.IntN(3)], ICMPType: 8,
	}
	if m.IntN(8) == 0 {
		spec.Fragment = &frame.Fragment{ID: 1, More: true}
	}
	return spec
}

func referenceMatch(p *policy.Policy, spec frame.Spec) string {
	if p.Allow.Contains(spec.Src) {
		return "weir:allow"
	}
	if p.Deny.Contains(spec.Src) {
		return "weir:deny"
	}
	protocol := spec.Protocol
	if protocol == frame.ICMP && spec.Src.Is6() {
		protocol = frame.ICMPv6
	}
	holds := func(spans []policy.Span, value uint16, readable bool) bool {
		return len(spans) == 0 || readable && slices.ContainsFunc(spans, func(s policy.Span) bool { return s.First <= value && value <= s.Last })
	}
	for _, rule := range p.Rules {
		m, ports := rule.Match, policy.HasPorts(protocol)
		if (len(m.Protocols) == 0 || m.Protocols[0] == protocol) &&
			holds(m.Ports, spec.DstPort, ports) && holds(m.SourcePorts, spec.SrcPort, ports) &&
			holds(m.Lengths, uint16(spec.Size-14), true) &&
			(m.From == nil || m.From.Contains(spec.Src)) && (m.To == nil || m.To.Contains(spec.Dst)) &&
			(m.SYN == nil || protocol == frame.TCP && spec.TCPFlags == frame.SYN) &&
			(m.Fragment == nil || spec.Fragment != nil) {
			return rule.Name
		}
	}
	return "weir:unmatched"
}

func TestTheFirstMatchingRuleDecides(t *testing.T) {
	sizes := []int{policy.MaxRules, 1, 3, 10, 64, 65}
	if testing.Short() {
		sizes = sizes[:1]
	}
	for _, rules := range sizes {
		m := matchSpace{rand.New(rand.NewPCG(7, uint64(rules)))}
		p := &policy.Policy{Allow: m.list(5), Deny: m.list(10)}
		for i := range rules {
			match := m.match()
			if rules > 10 && i < rules-10 { // narrow, so that the late rules are reached
				match.Ports, match.SourcePorts, match.From = m.spans(65_510), m.spans(1), m.list(10)
			}
			p.Rules = append(p.Rules, policy.Rule{Name: fmt.Sprint(i), Cost: 1, Match: match})
		}
		specs, packets := make([]frame.Spec, 20_000), make([]loader.Packet, 20_000)
		for i := range specs {
			specs[i] = m.packet()
			packets[i] = packetOf(specs[i])
		}
		seen := map[string]bool{}
		for i, judgement := range simulateConfig(t, loader.Config{Policy: p}).run(packets) {
			seen[judgement.Rule] = true
			if want := referenceMatch(p, specs[i]); judgement.Rule != want {
				t.Fatalf("of %d rules, %+v went to %s, want %s", rules, specs[i], judgement.Rule, want)
			}
		}
		if len(seen) < 2+rules/4 {
			t.Errorf("of %d rules, only %d were reached", rules, len(seen))
		}
	}
}

func TestLargeListsAgreeAtEveryEdge(t *testing.T) {
	long(t)
	random := rand.New(rand.NewPCG(3, 4))
	var builder policy.SetBuilder
	for range 100_000 {
		n, width := random.Uint32()>>1, uint32(random.IntN(3)*random.IntN(300))
		builder.Add(policy.Range4{First: n, Last: n + width}.Range())
		first := policy.Uint128{Hi: 0x2001<<48 | random.Uint64()>>(16+random.IntN(40)), Lo: random.Uint64() >> 1 * uint64(random.IntN(2))}
		builder.Add(policy.Range6{First: first, Last: policy.Uint128{Hi: first.Hi + uint64(random.IntN(2)), Lo: first.Lo + uint64(width)}}.Range())
	}
	denied := builder.Set()
	var probes []netip.Addr
	var packets []loader.Packet
	for r := range denied.Ranges() {
		for _, probe := range []netip.Addr{r.First.Prev(), r.First, r.Last, r.Last.Next()} {
			probes, packets = append(probes, probe), append(packets, from(probe))
		}
	}
	s := simulateConfig(t, loader.Config{Policy: &policy.Policy{Deny: policy.List{{Set: denied}}}})
	for i, judgement := range s.run(packets) {
		if want := denied.Contains(probes[i]); (judgement.Reason == stats.Denied) != want {
			t.Fatalf("%s: %+v, want denied to be %v", probes[i], judgement, want)
		}
	}
	config, err := s.Config()
	if err != nil || !config.Policy.Deny[0].Set.Equal(denied) {
		t.Errorf("the list did not come back whole: %v", err)
	}
}

func TestLaterFragmentsFollowTheirFirst(t *testing.T) {
	s := simulate(t, `rules:
- {name: open, match: {protocol: udp, port: 123}}
- {name: game, match: {protocol: udp, port: 7777}, per_source: {rate: 1000/s}}
- {name: dns, match: {protocol: udp, source_port: 53}, per_source: {rate: 1000/s}}`)
	for _, source := range []netip.Addr{alice, alice6} {
		for _, c := range []struct {
			what     string
			fragment frame.Fragment
			want     string
		}{
			{"the first", frame.Fragment{ID: 1, More: true}, "dns"},
			{"a later one", frame.Fragment{ID: 1, Offset: 1400}, "dns"},
			{"an orphan", frame.Fragment{ID: 2, Offset: 1400}, "game"},
		} {
			if got := s.judge(packetOf(frame.Spec{Src: source, SrcPort: 53, Size: 100, Fragment: &c.fragment})); got.Rule != c.want {
				t.Errorf("%s from %s went to %s, want %s", c.what, source, got.Rule, c.want)
			}
		}
	}
}
