package policy

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v4"
)

const (
	maxNameLength  = 64
	reservedPrefix = "weir:" // of the names under which weir counts its own verdicts
	ethernetFrame  = 1514
	jumboFrame     = 9216
)

// level is one of a rule's limits: its key, and its default prefix lengths.
type level struct {
	key    string
	v4, v6 int
}

var (
	sourceLevel = level{"per_source", 32, 64}
	subnetLevel = level{"per_subnet", 24, 48}
	totalLevel  = level{"total", 0, 0}
)

// establishedLevel follows the prefix lengths of the rule's per_source.
func (r *Rule) establishedLevel() level {
	if r.PerSource == nil {
		return level{"established", sourceLevel.v4, sourceLevel.v6}
	}
	return level{"established", r.PerSource.IPv4Prefix, r.PerSource.IPv6Prefix}
}

// Limited reports whether the rule can refuse a packet.
func (r *Rule) Limited() bool { return r.PerSource != nil || r.PerSubnet != nil || r.Total != nil }

func (p *parser) rules(node *yaml.Node) []Rule {
	if node != nil && node.Kind != yaml.SequenceNode && !isNull(node) {
		p.fail(node, `rules needs a list; begin each rule with "- name: NAME"`)
		return nil
	}
	p.ruleNodes = items(node)
	if len(p.ruleNodes) > MaxRules {
		p.fail(p.ruleNodes[MaxRules], "there are %d rules and the limit is %d; join rules that share their limits", len(p.ruleNodes), MaxRules)
		p.ruleNodes = p.ruleNodes[:MaxRules]
	}
	var rules []Rule
	nameLines := map[string]int{}
	for _, item := range p.ruleNodes {
		rules = append(rules, p.rule(item, nameLines))
	}
	return rules
}

func (p *parser) rule(node *yaml.Node, nameLines map[string]int) Rule {
	before := p.failures
	f := p.fields(node, "a rule", "{name: dns, per_source: {rate: 200/s}}",
		"name", "match", "per_source", "per_subnet", "total", "established", "cost", "ban", "observe", "scope")
	// What seems to be missing may be a misspelt key, which has its own message.
	keysKnown := p.failures == before
	if f["name"] == nil && keysKnown {
		p.fail(node, "this rule has no name; add name: NAME, under which its counters are kept")
	}
	rule := Rule{Match: p.match(f["match"]), Ban: p.ban(f["ban"]), Observe: isTrue(p.flag(f, "observe"))}
	if name, ok := scalar(&p.document, f["name"], "name", parseName); ok {
		if line, seen := nameLines[name]; seen {
			p.fail(f["name"], "duplicate rule name %s, first used on line %d; give each rule its own name", quote(name), line)
		} else {
			nameLines[name] = f["name"].Line
		}
		rule.Name = name
	}
	cost, _ := scalar(&p.document, f["cost"], "cost", parseCount)
	rule.Cost = cmp.Or(cost, 1)
	rule.Fleet, _ = scalar(&p.document, f["scope"], "scope", parseScope)
	rule.PerSource = p.limit(f, sourceLevel, rule.Cost)
	rule.PerSubnet = p.limit(f, subnetLevel, rule.Cost)
	rule.Total = p.limit(f, totalLevel, rule.Cost)
	rule.Established = p.limit(f, rule.establishedLevel(), rule.Cost)
	if keysKnown {
		p.checkRule(&rule, f)
	}
	if p.failures == before {
		p.warnRule(&rule, f)
	}
	return rule
}

func (p *parser) checkRule(rule *Rule, f fields) {
	if rule.Established != nil && !rule.Limited() {
		p.fail(f["established"], "established is a second chance for packets that the rule refuses, and it refuses none; add per_source or total")
	}
	if rule.Ban != nil && rule.PerSource == nil {
		p.fail(f["ban"], "ban acts on sources that per_source keeps refusing; add per_source")
	}
	if rule.Fleet && rule.PerSource == nil {
		p.fail(f["scope"], "scope: fleet shares the per_source limit between hosts; add per_source")
	}
}

func parseName(what, text string) (string, error) {
	fail := failure[string](what, text)
	if len(text) > maxNameLength {
		return fail(fmt.Sprintf("is longer than %d bytes; shorten it", maxNameLength))
	}
	if strings.HasPrefix(text, reservedPrefix) {
		return fail(fmt.Sprintf("starts with %q, which is kept for weir's own counters; choose another", reservedPrefix))
	}
	return text, nil
}

func parseScope(what, text string) (fleet bool, err error) {
	if scope := strings.ToLower(text); scope == "host" || scope == "fleet" {
		return scope == "fleet", nil
	}
	return failure[bool](what, text)("is unknown; write host or fleet")
}

func (p *parser) ban(node *yaml.Node) *Ban {
	if node == nil {
		return nil
	}
	const example = "{after: 10s, for: 10m}"
	before := p.failures
	f := p.fields(node, "ban", example, "after", "for")
	if p.failures == before && len(f) < 2 {
		p.fail(node, "ban needs both after and for; write it like %s", example)
	}
	span := func(key string) time.Duration {
		span, _ := scalar(&p.document, f[key], key, parseDuration)
		if span > year {
			p.fail(f[key], "%s %s is too long; the longest is 365d, and deny shuts addresses out for good", key, FormatDuration(span))
		}
		return span
	}
	return &Ban{After: span("after"), For: span("for")}
}

func (p *parser) limit(rule fields, at level, cost uint64) *Limit {
	node := rule[at.key]
	if node == nil {
		return nil
	}
	keys := []string{"rate", "burst", "bandwidth", "bandwidth_burst"}
	if at != totalLevel {
		keys = append(keys, "ipv4_prefix", "ipv6_prefix")
	}
	before := p.failures
	f := p.fields(node, at.key, "{rate: 100/s}", keys...)
	if p.failures == before {
		switch {
		case f["rate"] == nil && f["bandwidth"] == nil:
			p.fail(node, "%s limits nothing; add rate: 100/s or bandwidth: 10Mbit/s", at.key)
		case f["rate"] == nil && f["burst"] != nil:
			p.fail(f["burst"], "burst counts packets and needs a rate; add one, or use bandwidth_burst")
		case f["bandwidth"] == nil && f["bandwidth_burst"] != nil:
			p.fail(f["bandwidth_burst"], "bandwidth_burst needs a bandwidth; add one, or use burst")
		}
	}
	return &Limit{
		Packets:    p.packetBucket(f, cost),
		Bytes:      p.byteBucket(f),
		IPv4Prefix: p.prefixLength(f, "ipv4_prefix", at.v4, 32),
		IPv6Prefix: p.prefixLength(f, "ipv6_prefix", at.v6, 128),
	}
}

func (p *parser) packetBucket(f fields, cost uint64) *Bucket {
	burst, stated := scalar(&p.document, f["burst"], "burst", parseCount)
	if stated && burst < cost {
		p.fail(f["burst"], "burst %d is below the rule's cost of %d, so no packet could pass; raise it to %[2]d or more", burst, cost)
	}
	rate, ok := scalar(&p.document, f["rate"], "rate", func(_, text string) (Rate, error) { return ParseRate(text) })
	if !ok {
		return nil
	}
	bucket, err := newBucket(rate, burst, cost, FormatCount)
	if err != nil {
		p.fail(cmp.Or(f["burst"], f["rate"]), "%v", err)
	}
	return bucket
}

func (p *parser) byteBucket(f fields) *Bucket {
	node := f["bandwidth_burst"]
	burst, stated := scalar(&p.document, node, "bandwidth_burst", parseSize)
	if stated && burst < ethernetFrame {
		p.fail(node, "bandwidth_burst %s is below %d bytes, so a full-size packet could never pass; write 64KiB or more", FormatSize(burst), ethernetFrame)
	} else if stated && burst < jumboFrame {
		p.warn(node, "bandwidth_burst %s is too small for a jumbo frame or a merged packet; 64KiB holds any", FormatSize(burst))
	}
	rate, ok := scalar(&p.document, f["bandwidth"], "bandwidth", func(_, text string) (Rate, error) { return ParseBandwidth(text) })
	if !ok {
		return nil
	}
	bucket, err := newBucket(rate, burst, defaultByteBurst, FormatSize)
	if err != nil {
		p.fail(cmp.Or(node, f["bandwidth"]), "%v", err)
	}
	return bucket
}

func (p *parser) prefixLength(f fields, key string, usual, longest int) int {
	length, _ := scalar(&p.document, f[key], key, func(what, text string) (int, error) {
		length, err := strconv.Atoi(strings.TrimPrefix(text, "/"))
		if err != nil || length < 1 || length > longest {
			return failure[int](what, text)(fmt.Sprintf("is not a prefix length; write 1 to %d, or use total for all sources together", longest))
		}
		return length, nil
	})
	return cmp.Or(length, usual)
}

// warnRule points out limits that are valid but unlikely to be meant.
func (p *parser) warnRule(rule *Rule, f fields) {
	name := quote(rule.Name)
	if rule.Ban != nil && !rule.Observe {
		p.warn(f["ban"], "rule %s bans by source address, so anyone who forges an address can get its owner banned for %s; "+
			"put the addresses that you depend on under allow", name, FormatDuration(rule.Ban.For))
	}
	if rule.Observe && !rule.Limited() {
		p.warn(f["observe"], "rule %s has no limit, so observe changes nothing; add the limit to try out", name)
	}
	if rule.Established != nil && len(rule.Match.Protocols) > 0 && !slices.Contains(rule.Match.Protocols, protocolTCP) {
		p.warn(f["established"], "established is for open TCP connections, and rule %s matches no TCP; remove it", name)
	}
	countsPackets := false
	var narrower []keyedLimit
	for _, l := range rule.limits() {
		countsPackets = countsPackets || l.Packets != nil
		if l.Limit == rule.Established {
			continue
		}
		for _, inner := range narrower {
			if slower(l.Packets, inner.Packets) || slower(l.Bytes, inner.Bytes) {
				p.warn(f[l.key], "%s of rule %s is below its %s, so one sender can use all of it; raise %[1]s or lower %[3]s", l.key, name, inner.key)
			}
			if l.IPv4Prefix > inner.IPv4Prefix || l.IPv6Prefix > inner.IPv6Prefix {
				p.warn(f[l.key], "%s of rule %s has a longer prefix than its %s, so a subnet is smaller than a source; shorten it", l.key, name, inner.key)
			}
		}
		if l.Limit != rule.PerSource && l.Packets != nil && l.Packets.Burst/rule.Cost < 4 {
			p.warn(f[l.key], "the burst of %s in rule %s is too small to share between regulars and strangers; raise it to %d or more", l.key, name, 4*rule.Cost)
		}
		narrower = append(narrower, l)
	}
	if rule.Cost > 1 && !countsPackets {
		p.warn(f["cost"], "cost counts against a rate, and rule %s has none; remove it", name)
	}
}

func slower(a, b *Bucket) bool { return a != nil && b != nil && a.Rate.compare(b.Rate) < 0 }

func (r Rate) compare(other Rate) int { return r.exactPerSecond().Cmp(other.exactPerSecond()) }

// keyedLimit is a limit with its place in a rule.
type keyedLimit struct {
	level
	*Limit
}

// limits returns those that the rule has, in the order of the file format.
func (r *Rule) limits() []keyedLimit {
	all := []keyedLimit{{sourceLevel, r.PerSource}, {subnetLevel, r.PerSubnet}, {totalLevel, r.Total}, {r.establishedLevel(), r.Established}}
	return slices.DeleteFunc(all, func(l keyedLimit) bool { return l.Limit == nil })
}
