package compile

import (
	"iter"
	"time"

	"github.com/weir-xdp/weir/internal/xdp"
	"github.com/weir-xdp/weir/pkg/policy"
)

// internalRules are weir's own, by their place in the rule table.
var internalRules = [xdp.WeirInternalRuleINTERNAL_RULES]policy.Rule{
	xdp.WeirInternalRuleRULE_ALLOW:               {Name: "weir:allow"},
	xdp.WeirInternalRuleRULE_DENY:                {Name: "weir:deny"},
	xdp.WeirInternalRuleRULE_BAN:                 {Name: "weir:ban"},
	xdp.WeirInternalRuleRULE_UNMATCHED:           {Name: "weir:unmatched"},
	xdp.WeirInternalRuleRULE_UNREADABLE:          budget("weir:unreadable", 100, 1000),
	xdp.WeirInternalRuleRULE_ARP:                 budget("weir:arp", 1000, 10_000),
	xdp.WeirInternalRuleRULE_NEIGHBOUR_DISCOVERY: budget("weir:neighbour-discovery", 1000, 10_000),
	xdp.WeirInternalRuleRULE_MULTICAST:           budget("weir:multicast-groups", 1000, 10_000),
	xdp.WeirInternalRuleRULE_DHCP:                budget("weir:dhcp", 1000, 10_000),
	xdp.WeirInternalRuleRULE_LACP:                budget("weir:lacp", 1000, 10_000),
	xdp.WeirInternalRuleRULE_LLDP:                budget("weir:lldp", 1000, 10_000),
	xdp.WeirInternalRuleRULE_LINK_CONTROL:        budget("weir:link-control", 1000, 10_000),
	xdp.WeirInternalRuleRULE_VRRP:                budget("weir:vrrp", 1000, 10_000),
	xdp.WeirInternalRuleRULE_BFD:                 budget("weir:bfd", 1000, 10_000),
	xdp.WeirInternalRuleRULE_TOO_BIG:             budget("weir:too-big", 1000, 10_000),
}

// budget keys by whole address, because the neighbours on a link share a prefix.
func budget(name string, perSender, total uint64) policy.Rule {
	perSecond := func(rate uint64) *policy.Bucket {
		return &policy.Bucket{Rate: policy.Rate{Tokens: rate, Per: time.Second}, Burst: rate}
	}
	return policy.Rule{
		Name:      name,
		Cost:      1,
		PerSource: &policy.Limit{Packets: perSecond(perSender), IPv4Prefix: 32, IPv6Prefix: 128},
		Total:     &policy.Limit{Packets: perSecond(total)},
	}
}

// Rules yields a policy's rules and then weir's own, each with its place in the rule table.
func Rules(p *policy.Policy) iter.Seq2[int, *policy.Rule] {
	return func(yield func(int, *policy.Rule) bool) {
		for i := range p.Rules {
			if !yield(xdp.FirstRule+i, &p.Rules[i]) {
				return
			}
		}
		for i := range internalRules {
			if !yield(i, &internalRules[i]) {
				return
			}
		}
	}
}
