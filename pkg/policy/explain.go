package policy

import (
	"fmt"
	"slices"
	"strings"
)

// Explain returns the policy in plain words, in the order in which a packet meets it.
func (p *Policy) Explain() string {
	var out strings.Builder
	paragraph := func(heading string, lines []string) {
		if len(lines) > 0 {
			fmt.Fprintf(&out, "%s\n  %s\n", heading, strings.Join(lines, "\n  "))
		}
	}
	paragraph("Allow: these sources are never limited, denied or banned.", describeList(p.Allow))
	paragraph("Deny: packets from these sources are dropped.", describeList(p.Deny))
	caughtAll := false
	for i, rule := range p.Rules {
		packets := rule.Match.String()
		if rule.Match.IsEmpty() && (i > 0 || len(p.Allow)+len(p.Deny) > 0) {
			packets = "all other packets"
		}
		paragraph(fmt.Sprintf("Rule %d, %s: %s.", i+1, Printable(rule.Name), packets), explainRule(&rule))
		caughtAll = caughtAll || rule.Match.IsEmpty()
	}
	if out.Len() == 0 {
		return "There are no rules, so every packet passes.\n"
	}
	if !caughtAll {
		out.WriteString("All other packets pass.\n")
	}
	return out.String()
}

func describeList(list List) []string {
	const shown = 4
	var parts []string
	for _, source := range list {
		entries := counted(uint64(source.Entries), "entry", "entries")
		if source.File == "" {
			if source.Set.Len() > shown || source.Set.IsEmpty() {
				parts = append(parts, entries+" in the policy file")
			} else {
				parts = append(parts, stringsOf(slices.Collect(source.Set.Ranges()))...)
			}
			continue
		}
		if len(source.Where) > 0 {
			entries += " where " + formatWhere(source.Where)
		}
		if source.Skipped > 0 {
			entries += fmt.Sprintf(", %d skipped as private or reserved", source.Skipped)
		}
		parts = append(parts, fmt.Sprintf("%s (%s)", Printable(source.File), entries))
	}
	return parts
}

// String returns the packets that match, in plain words.
func (m *Match) String() string {
	if m.IsEmpty() {
		return "all packets"
	}
	var words []string
	say := func(format string, choices []string) {
		if len(choices) > 0 {
			words = append(words, fmt.Sprintf(format, joinWords(choices, "or")))
		}
	}
	protocols := protocolNames(m.Protocols)
	for i, name := range protocols {
		if protocols[i] = strings.Replace(strings.ToUpper(name), "PV", "Pv", 1); isDigit(name[0]) {
			protocols[i] = "protocol " + name
		}
	}
	if isTrue(m.SYN) {
		protocols = []string{"TCP SYN"}
	}
	say("%s", protocols)
	words = append(words, "packets")
	say("from %s", describeList(m.From))
	say("from port %s", stringsOf(m.SourcePorts))
	say("to %s", describeList(m.To))
	say("to port %s", stringsOf(m.Ports))
	say("of %s bytes", stringsOf(m.Lengths))
	var traits []string
	if m.SYN != nil && !*m.SYN {
		traits = append(traits, "do not open a TCP connection")
	}
	if isTrue(m.Fragment) {
		traits = append(traits, "are fragments")
	} else if m.Fragment != nil {
		traits = append(traits, "are not fragments")
	}
	if len(traits) > 0 {
		words = append(words, "that "+joinWords(traits, "and"))
	}
	return strings.Join(words, " ")
}

func explainRule(rule *Rule) []string {
	if !rule.Limited() {
		return []string{"They pass without limit."}
	}
	var lines []string
	say := func(format string, args ...any) { lines = append(lines, fmt.Sprintf(format, args...)) }
	if l := rule.PerSource; l != nil {
		say("Each source (%s) may send %s.", l.describePrefixes(), l)
	}
	if rule.Fleet {
		say("That limit holds across all hosts of the fleet, while weir serve --fleet runs.")
	}
	if l := rule.PerSubnet; l != nil {
		say("Each subnet (%s) may send %s.", l.describePrefixes(), l)
	}
	if l := rule.Total; l != nil {
		say("All sources together may send %s; when that runs out, regulars go first.", l)
	}
	if l := rule.Established; l != nil {
		say("Beyond that, the open TCP connections of each source (%s) may send %s.", l.describePrefixes(), l)
	}
	if rule.Cost > 1 {
		say("Each packet counts as %d.", rule.Cost)
	}
	if ban := rule.Ban; ban != nil {
		say("A source that is refused for %s on end is shut out of this rule for %s.", FormatDuration(ban.After), FormatDuration(ban.For))
	}
	if rule.Observe {
		say("Observed only: the excess is counted, and nothing is dropped or banned.")
	}
	return lines
}

func (l *Limit) describePrefixes() string {
	return fmt.Sprintf("IPv4 /%d, IPv6 /%d", l.IPv4Prefix, l.IPv6Prefix)
}

// String returns the limit's rates and bursts in plain words.
func (l *Limit) String() string {
	var parts []string
	if bucket := l.Packets; bucket != nil {
		parts = append(parts, fmt.Sprintf("%s with a burst of %s", bucket.Rate, counted(bucket.Burst, "packet", "packets")))
	}
	if bucket := l.Bytes; bucket != nil {
		parts = append(parts, fmt.Sprintf("%s with a burst of %s", bucket.Rate.Bandwidth(), FormatSize(bucket.Burst)))
	}
	return strings.Join(parts, ", and at most ")
}
