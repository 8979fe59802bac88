package policy

import (
	"bytes"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

var (
	plainScalar = regexp.MustCompile(`^[\w/][\w./-]*$`)
	yamlKeyword = regexp.MustCompile(`^(?i:null|true|false|yes|no|on|off)$`)
)

// Format returns the policy as a file that [Parse] reads back to an equal policy.
// List files appear by their absolute paths, not their contents.
func (p *Policy) Format() []byte {
	var out bytes.Buffer
	writeList := func(key string, list List) {
		if entries := formatList(list); len(entries) > 0 {
			fmt.Fprintf(&out, "%s:\n  - %s\n", key, strings.Join(entries, "\n  - "))
		}
	}
	writeList("allow", p.Allow)
	writeList("deny", p.Deny)
	if len(p.Rules) == 0 {
		out.WriteString("rules: []\n")
	} else {
		out.WriteString("rules:\n")
	}
	for _, rule := range p.Rules {
		fmt.Fprintf(&out, "  - %s\n", strings.Join(formatRule(&rule), "\n    "))
	}
	if t := p.Tables; t != DefaultTables() {
		fmt.Fprintf(&out, "tables: {sources: %d, regulars: %d, newcomers: %d}\n", t.Sources, t.Regulars, t.Newcomers)
	}
	return out.Bytes()
}

// yamlText quotes text unless it is plainly safe. YAML reads all of Go's escapes.
func yamlText(text string) string {
	if plainScalar.MatchString(text) && !yamlKeyword.MatchString(text) {
		return text
	}
	return strconv.Quote(text)
}

// mapping is YAML's "key: value" pairs, in order.
type mapping []string

func (m *mapping) add(key string, value any) { *m = append(*m, fmt.Sprintf("%s: %v", key, value)) }

func (m *mapping) addAll(key string, values []string) {
	if len(values) == 1 {
		m.add(key, values[0])
	} else if len(values) > 1 {
		m.add(key, "["+strings.Join(values, ", ")+"]")
	}
}

func (m mapping) String() string { return "{" + strings.Join(m, ", ") + "}" }

func formatList(list List) []string {
	var entries []string
	for _, source := range list {
		if source.File == "" {
			for r := range source.Set.Ranges() {
				entries = append(entries, yamlText(r.String()))
			}
			continue
		}
		var m mapping
		m.add("file", yamlText(source.File))
		if len(source.Where) > 0 {
			m.add("where", formatWhere(source.Where))
		}
		if source.KeepPrivate {
			m.add("keep_private", true)
		}
		entries = append(entries, m.String())
	}
	return entries
}

func formatWhere(where map[string]string) string {
	var m mapping
	for _, key := range slices.Sorted(maps.Keys(where)) {
		m.add(yamlText(key), yamlText(where[key]))
	}
	return m.String()
}

func formatRule(rule *Rule) mapping {
	var m mapping
	m.add("name", yamlText(rule.Name))
	if !rule.Match.IsEmpty() {
		m.add("match", formatMatch(&rule.Match))
	}
	for _, limit := range rule.limits() {
		m.add(limit.key, formatLimit(limit))
	}
	if rule.Cost > 1 {
		m.add("cost", rule.Cost)
	}
	if ban := rule.Ban; ban != nil {
		m.add("ban", fmt.Sprintf("{after: %s, for: %s}", FormatDuration(ban.After), FormatDuration(ban.For)))
	}
	if rule.Observe {
		m.add("observe", true)
	}
	if rule.Fleet {
		m.add("scope", "fleet")
	}
	return m
}

func formatMatch(match *Match) mapping {
	var m mapping
	m.addAll("protocol", protocolNames(match.Protocols))
	if match.SYN != nil {
		m.add("syn", *match.SYN)
	}
	m.addAll("port", stringsOf(match.Ports))
	m.addAll("source_port", stringsOf(match.SourcePorts))
	m.addAll("from", formatList(match.From))
	m.addAll("to", formatList(match.To))
	if match.Fragment != nil {
		m.add("fragment", *match.Fragment)
	}
	m.addAll("length", stringsOf(match.Lengths))
	return m
}

func formatLimit(limit keyedLimit) mapping {
	var m mapping
	if bucket := limit.Packets; bucket != nil {
		m.add("rate", bucket.Rate)
		m.add("burst", FormatCount(bucket.Burst))
	}
	if bucket := limit.Bytes; bucket != nil {
		m.add("bandwidth", bucket.Rate.Bandwidth())
		m.add("bandwidth_burst", FormatSize(bucket.Burst))
	}
	if limit.IPv4Prefix != limit.v4 {
		m.add("ipv4_prefix", limit.IPv4Prefix)
	}
	if limit.IPv6Prefix != limit.v6 {
		m.add("ipv6_prefix", limit.IPv6Prefix)
	}
	return m
}
