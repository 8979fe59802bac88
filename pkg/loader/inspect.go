package loader

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/weir-xdp/weir/internal/xdp"
	"github.com/weir-xdp/weir/pkg/loader/internal/compile"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/pkg/stats"
)

// Probe names a source under one rule.
type Probe struct {
	Rule string
	Addr netip.Addr
}

// Sources reads each probed source's buckets and standing. It charges nothing.
func (l *Limiter) Sources(probes ...Probe) ([]stats.Source, error) {
	rules := map[string]*policy.Rule{}
	for _, rule := range compile.Rules(l.manifest.Policy) {
		rules[rule.Name] = rule
	}
	queries, layouts := make([]xdp.WeirQuery, len(probes)), make([]*compile.RuleLayout, len(probes))
	for i, probe := range probes {
		if layouts[i] = l.manifest.Layout.Rule(probe.Rule); layouts[i] == nil || !probe.Addr.IsValid() {
			return nil, fmt.Errorf("no rule %q, or no address", probe.Rule)
		}
		address, family := xdp.AddressOf(probe.Addr)
		queries[i] = xdp.WeirQuery{Address: address, Family: uint32(family), Rule: uint32(layouts[i].Index)}
	}
	if err := l.query(queries); err != nil {
		return nil, err
	}
	sources := make([]stats.Source, len(probes))
	for i, probe := range probes {
		sources[i] = describeSource(probe.Addr, rules[probe.Rule], layouts[i], &queries[i])
	}
	return sources, nil
}

func describeSource(addr netip.Addr, rule *policy.Rule, layout *compile.RuleLayout, answer *xdp.WeirQuery) stats.Source {
	source := stats.Source{Rule: rule.Name, BannedFor: xdp.Duration(answer.BannedFor)}
	source.Wait = source.BannedFor
	if rule.Total != nil || rule.PerSubnet != nil {
		source.Standing = map[xdp.WeirStanding]stats.Standing{
			xdp.WeirStandingSTANDING_STRANGER:  stats.Stranger,
			xdp.WeirStandingSTANDING_RETURNING: stats.Returning,
			xdp.WeirStandingSTANDING_REGULAR:   stats.Regular,
		}[xdp.WeirStanding(answer.Standing)]
	}
	for _, level := range compile.Levels(rule) {
		for unit, bucket := range level.Buckets() {
			if bucket == nil {
				continue
			}
			kind := int(level.Packets) + unit
			meter, owed := layout.Meters[kind], answer.Owed[kind]
			state := stats.Bucket{
				Limit:  stats.Limit{Level: level.Name, Unit: unitNames[unit], Rate: bucket.Rate.PerSecond(), Burst: bucket.Burst},
				Tokens: max(0, float64(bucket.Burst)-float64(owed)/meter.Token),
				Wait:   xdp.Duration(answer.Excess[kind]),
			}
			if level.Packets != xdp.WeirMeterKindMETER_TOTAL_PACKETS {
				state.Prefix = netip.PrefixFrom(addr, level.PrefixLength(xdp.WeirFamily(answer.Family))).Masked()
			}
			if level.Packets != xdp.WeirMeterKindMETER_ESTABLISHED_PACKETS {
				source.Wait = max(source.Wait, state.Wait)
			}
			source.Buckets = append(source.Buckets, state)
		}
	}
	source.Wait = source.Wait.Round(time.Microsecond)
	return source
}
