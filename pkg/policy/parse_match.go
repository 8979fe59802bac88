package policy

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v4"
)

const (
	protocolTCP    = 6
	shortestPacket = 20 // a bare IPv4 header
)

var (
	protocolNumbers = map[string][]uint8{
		"icmp": {1, 58}, "icmpv4": {1}, "icmpv6": {58}, "igmp": {2}, "ipip": {4}, "tcp": {protocolTCP}, "udp": {17},
		"dccp": {33}, "gre": {47}, "esp": {50}, "ah": {51}, "ospf": {89}, "pim": {103}, "vrrp": {112}, "l2tp": {115},
		"sctp": {132}, "udplite": {136},
	}
	protocolAliases = map[string]string{"icmp6": "icmpv6", "ipv6-icmp": "icmpv6", "udp-lite": "udplite"}
	portProtocols   = []uint8{protocolTCP, 17, 33, 132, 136}
)

// HasPorts reports whether packets of an IP protocol begin with a source and a destination port.
func HasPorts(protocol uint8) bool { return slices.Contains(portProtocols, protocol) }

// IsEmpty reports whether there are no conditions, so that every frame matches.
func (m *Match) IsEmpty() bool {
	return len(m.Protocols)+len(m.Ports)+len(m.SourcePorts)+len(m.Lengths)+len(m.From)+len(m.To) == 0 && m.SYN == nil && m.Fragment == nil
}

func (p *parser) match(node *yaml.Node) Match {
	if node == nil {
		return Match{}
	}
	before := p.failures
	keys := []string{"protocol", "port", "source_port", "from", "to", "syn", "fragment", "length"}
	f := p.fields(node, "match", "{protocol: udp, port: 53}", keys...)
	for _, key := range keys {
		// An empty list, perhaps from a template, must not widen the rule to every packet.
		if f[key] != nil && len(items(f[key])) == 0 {
			p.fail(f[key], "%s is empty; give it a value, or remove it to match any", key)
			delete(f, key)
		}
	}
	match := Match{
		Protocols:   p.protocols(f["protocol"]),
		Ports:       p.spans(f["port"], "port"),
		SourcePorts: p.spans(f["source_port"], "source_port"),
		Lengths:     p.spans(f["length"], "length"),
		From:        p.list(f["from"], "from"),
		To:          p.list(f["to"], "to"),
		SYN:         p.flag(f, "syn"),
		Fragment:    p.flag(f, "fragment"),
	}
	p.checkMatch(&match, f, p.failures == before)
	return match
}

// checkMatch refuses conditions that no packet can meet together.
func (p *parser) checkMatch(m *Match, f fields, listsRead bool) {
	for _, key := range []string{"port", "source_port"} {
		if without := protocolNames(slices.DeleteFunc(slices.Clone(m.Protocols), HasPorts)); len(without) > 0 && f[key] != nil {
			p.fail(f[key], "protocol %s has no ports; remove %s, or give that protocol a rule of its own", without[0], key)
		}
	}
	if isTrue(m.SYN) && len(m.Protocols) > 0 && !slices.Contains(m.Protocols, protocolTCP) {
		p.fail(f["syn"], "only TCP has SYN; remove syn, or write protocol: tcp")
	}
	if len(m.Lengths) > 0 && m.Lengths[len(m.Lengths)-1].Last < shortestPacket {
		p.fail(f["length"], "length counts the IP header, so no packet is shorter than %d bytes; raise it", shortestPacket)
	}
	if listsRead && len(m.From) > 0 && len(m.To) > 0 && m.From.families()&m.To.families() == 0 {
		p.fail(f["to"], "one of from and to is all IPv4 and the other all IPv6, so no packet can match; use the same family")
	}
}

// families has one bit for each address family in the list.
func (l List) families() (families int) {
	for _, source := range l {
		families |= min(len(source.Set.V4), 1) | min(len(source.Set.V6), 1)<<1
	}
	return families
}

func (p *parser) protocols(node *yaml.Node) []uint8 {
	var numbers []uint8
	for _, item := range items(node) {
		parsed, _ := scalar(&p.document, item, "protocol", parseProtocol)
		numbers = append(numbers, parsed...)
	}
	slices.Sort(numbers)
	return slices.Compact(numbers)
}

func parseProtocol(what, text string) ([]uint8, error) {
	name := strings.ToLower(text)
	if alias, ok := protocolAliases[name]; ok {
		name = alias
	}
	if numbers, ok := protocolNumbers[name]; ok {
		return numbers, nil
	}
	if number, err := strconv.ParseUint(name, 10, 8); err == nil {
		return []uint8{uint8(number)}, nil
	}
	advice := "write tcp, udp, icmp, a number up to 255 or a list such as [tcp, udp], or leave protocol out to match any"
	if best := closest(name, slices.Sorted(maps.Keys(protocolNumbers))); best != "" && name != "any" && name != "all" {
		advice = fmt.Sprintf("did you mean %q? Otherwise %s", best, advice)
	}
	return failure[[]uint8](what, text)("is unknown; " + advice)
}

func protocolNames(numbers []uint8) []string {
	var names []string
	bothICMP := slices.Contains(numbers, 1) && slices.Contains(numbers, 58)
	for _, number := range numbers {
		name := strconv.Itoa(int(number))
		for known, members := range protocolNumbers {
			if len(members) == 1 && members[0] == number {
				name = known
			}
		}
		if bothICMP && strings.HasPrefix(name, "icmp") {
			name = "icmp"
		}
		if !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

// spans returns ports or lengths, sorted and joined.
func (p *parser) spans(node *yaml.Node, what string) []Span {
	var ranges []Range4
	for _, item := range items(node) {
		if r, ok := scalar(&p.document, item, what, parseSpan); ok {
			ranges = append(ranges, r)
		}
	}
	var spans []Span
	for _, r := range merged(ranges) {
		spans = append(spans, Span{uint16(r.First), uint16(r.Last)})
	}
	return spans
}

func parseSpan(what, text string) (Range4, error) {
	fail := failure[Range4](what, text)
	from, to, isRange := strings.Cut(text, "-")
	if !isRange {
		to = from
	}
	first, firstErr := strconv.ParseUint(strings.TrimSpace(from), 10, 16)
	last, lastErr := strconv.ParseUint(strings.TrimSpace(to), 10, 16)
	if firstErr != nil || lastErr != nil {
		return fail("is not a number from 0 to 65535; write one, a range such as 1000-1999, or a list such as [80, 443]")
	}
	if last < first {
		return fail(fmt.Sprintf("ends before it starts; write %d-%d", last, first))
	}
	return Range4{uint32(first), uint32(last)}, nil
}

// String returns a number or FIRST-LAST.
func (s Span) String() string {
	if s.First == s.Last {
		return strconv.Itoa(int(s.First))
	}
	return fmt.Sprintf("%d-%d", s.First, s.Last)
}
