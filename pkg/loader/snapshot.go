package loader

import (
	"errors"
	"fmt"
	"time"

	"github.com/cilium/ebpf"

	"github.com/weir-xdp/weir/internal/xdp"
	"github.com/weir-xdp/weir/pkg/loader/internal/compile"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/pkg/stats"
)

var reasons = [xdp.WeirReasonREASONS]stats.Reason{
	xdp.WeirReasonREASON_WITHIN_LIMIT:     stats.WithinLimit,
	xdp.WeirReasonREASON_ALLOWED:          stats.Allowed,
	xdp.WeirReasonREASON_UNMATCHED:        stats.Unmatched,
	xdp.WeirReasonREASON_REPLY:            stats.Reply,
	xdp.WeirReasonREASON_ESTABLISHED:      stats.Established,
	xdp.WeirReasonREASON_DENIED:           stats.Denied,
	xdp.WeirReasonREASON_BANNED:           stats.Banned,
	xdp.WeirReasonREASON_AUTO_BANNED:      stats.AutoBanned,
	xdp.WeirReasonREASON_SOURCE_RATE:      stats.SourceRate,
	xdp.WeirReasonREASON_SOURCE_BANDWIDTH: stats.SourceBandwidth,
	xdp.WeirReasonREASON_SUBNET_RATE:      stats.SubnetRate,
	xdp.WeirReasonREASON_SUBNET_BANDWIDTH: stats.SubnetBandwidth,
	xdp.WeirReasonREASON_TOTAL_RATE:       stats.TotalRate,
	xdp.WeirReasonREASON_TOTAL_BANDWIDTH:  stats.TotalBandwidth,
}

var unitNames = [2]string{"packets", "bytes"}

// decode splits one of the data path's outcomes.
func decode(outcome xdp.WeirReason) (stats.Verdict, stats.Reason) {
	switch {
	case outcome < xdp.WeirReasonREASON_DENIED:
		return stats.Passed, reasons[outcome]
	case outcome < xdp.WeirReasonREASONS:
		return stats.Dropped, reasons[outcome]
	default:
		return stats.WouldDrop, reasons[outcome-xdp.WeirReasonOBSERVED]
	}
}

// Snapshot reads the limiter's counters and settings. Its cost does not grow with the tables.
func (l *Limiter) Snapshot() (*stats.Snapshot, error) {
	m, now := l.manifest, l.now()
	snapshot := &stats.Snapshot{
		Time:      now.wall,
		Observe:   m.Observe,
		Origin:    m.Origin,
		AppliedAt: m.AppliedAt,
		Revision:  m.Revision,
		Conntrack: m.Conntrack,
		Allow:     m.Policy.Allow.Entries(),
		Deny:      m.Policy.Deny.Entries(),
	}
	if m.Trial != nil {
		snapshot.ConfirmBy = now.wallTime(m.Trial.Deadline)
	}
	for _, h := range l.hooks {
		snapshot.Interfaces = append(snapshot.Interfaces, stats.Interface{
			Name: h.Name, Mode: string(h.Mode), CoveredBy: h.CoveredBy, Warning: h.Warning(), DetachCommand: h.DetachCommand(),
		})
	}
	var err error
	if snapshot.Counters, err = l.Counters(); err != nil {
		return nil, err
	}
	snapshot.Tables.MemoryBytes = l.maps.memory()
	snapshot.Bans, err = countBans(l.maps, now)
	return snapshot, err
}

// Counters is the cheapest part of a snapshot. It leaves out the tables' memory.
func (l *Limiter) Counters() (stats.Counters, error) {
	tallies, err := readTallies(l.maps)
	if err != nil {
		return stats.Counters{}, err
	}
	counters := stats.Counters{Tables: stats.Tables{
		Sources:   int(l.maps[xdp.WeirMapBuckets].MaxEntries()),
		Regulars:  int(l.maps[xdp.WeirMapRegulars].MaxEntries()) * regularWays,
		Newcomers: int(l.maps[xdp.WeirMapNewcomers].MaxEntries()) * newcomerWays,
	}}
	var all xdp.WeirTally
	for i := range tallies {
		addTally(&all, &tallies[i], 1)
	}
	for outcome, count := range all.Outcome {
		verdict, _ := decode(xdp.WeirReason(outcome))
		counters.Add(verdict, stats.Count{Packets: count.Packets, Bytes: count.Bytes})
	}
	tables := &counters.Tables
	tables.Promoted, tables.Spilled, tables.Forgotten, tables.Errors = all.Promoted, all.Spilled, all.Forgotten, all.Errors

	now := l.now()
	err = withArray(l.maps[xdp.WeirMapRuleStates], func(states []xdp.WeirRuleState) error {
		for index, rule := range compile.Rules(l.manifest.Policy) {
			layout := l.manifest.Layout.Rule(rule.Name)
			if layout == nil {
				continue // one of weir's own, added since the running program was built
			}
			tally, base := tallies[layout.Slot], l.manifest.Bases[layout.Slot]
			addTally(&tally, &base, -1)
			counted := describeRule(index, rule, l.manifest.Observe || rule.Observe, &tally)
			counted.Flood = floodOf(&states[layout.Slot], now)
			counters.Rules = append(counters.Rules, counted)
		}
		return nil
	})
	return counters, err
}

// readTallies returns each slot's counters, summed over the CPUs.
func readTallies(maps mapSet) ([]xdp.WeirTally, error) {
	cpus, err := ebpf.PossibleCPU()
	if err != nil {
		return nil, err
	}
	slots, perCPU := make([]uint32, xdp.RuleSlots), make([]xdp.WeirTally, xdp.RuleSlots*cpus)
	if _, err := maps[xdp.WeirMapTallies].BatchLookup(new(ebpf.MapBatchCursor), slots, perCPU, nil); err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
		return nil, fmt.Errorf("read the counters: %w", err)
	}
	tallies := make([]xdp.WeirTally, xdp.RuleSlots)
	for i := range perCPU {
		addTally(&tallies[i/cpus], &perCPU[i], 1)
	}
	return tallies, nil
}

// addTally adds or subtracts every counter. A tally is nothing but counters.
func addTally(to, from *xdp.WeirTally, sign int64) {
	sums, terms := words(to), words(from)
	for i := range sums {
		sums[i] += uint64(sign) * terms[i]
	}
}

func describeRule(index int, rule *policy.Rule, observe bool, tally *xdp.WeirTally) stats.Rule {
	described := stats.Rule{
		Name: rule.Name, Internal: index < xdp.FirstRule, Observe: observe,
		NewSources: tally.NewSources, AutoBans: tally.AutoBans,
	}
	for _, level := range compile.Levels(rule) {
		for unit, bucket := range level.Buckets() {
			if bucket != nil {
				described.Limits = append(described.Limits,
					stats.Limit{Level: level.Name, Unit: unitNames[unit], Rate: bucket.Rate.PerSecond(), Burst: bucket.Burst})
			}
		}
	}

	// An outcome that can happen is listed at zero, so that its first packet shows as a rise.
	var expected [xdp.WeirReasonOUTCOMES]bool
	for _, reason := range possibleReasons(index, rule) {
		if observe && reason >= xdp.WeirReasonREASON_DENIED {
			reason += xdp.WeirReasonOBSERVED
		}
		expected[reason] = true
	}
	for outcome, count := range tally.Outcome {
		if count.Packets > 0 || expected[outcome] {
			verdict, reason := decode(xdp.WeirReason(outcome))
			count := stats.Count{Packets: count.Packets, Bytes: count.Bytes}
			described.Outcomes = append(described.Outcomes, stats.Outcome{Verdict: verdict, Reason: reason, Count: count})
			described.Add(verdict, count)
		}
	}
	return described
}

func possibleReasons(index int, rule *policy.Rule) []xdp.WeirReason {
	if only, ok := map[xdp.WeirInternalRule]xdp.WeirReason{
		xdp.WeirInternalRuleRULE_ALLOW:     xdp.WeirReasonREASON_ALLOWED,
		xdp.WeirInternalRuleRULE_DENY:      xdp.WeirReasonREASON_DENIED,
		xdp.WeirInternalRuleRULE_BAN:       xdp.WeirReasonREASON_BANNED,
		xdp.WeirInternalRuleRULE_UNMATCHED: xdp.WeirReasonREASON_UNMATCHED,
	}[xdp.WeirInternalRule(index)]; ok {
		return []xdp.WeirReason{only}
	}
	possible := []xdp.WeirReason{xdp.WeirReasonREASON_WITHIN_LIMIT}
	if index >= xdp.FirstRule && rule.Limited() {
		possible = append(possible, xdp.WeirReasonREASON_REPLY)
	}
	if rule.Ban != nil && !rule.Observe {
		possible = append(possible, xdp.WeirReasonREASON_AUTO_BANNED)
	}
	for _, level := range compile.Levels(rule) {
		for unit, bucket := range level.Buckets() {
			switch {
			case bucket == nil:
			case level.Packets == xdp.WeirMeterKindMETER_ESTABLISHED_PACKETS:
				possible = append(possible, xdp.WeirReasonREASON_ESTABLISHED)
			default:
				possible = append(possible, xdp.WeirReasonREASON_SOURCE_RATE+xdp.WeirReason(int(level.Packets)+unit))
			}
		}
	}
	return possible
}

func floodOf(state *xdp.WeirRuleState, now instant) *stats.Flood {
	flood := func(level string, since, refused uint32) *stats.Flood {
		if refused == 0 || xdp.Moment(refused+uint32(xdp.WeirConstantsFLOOD_HOLD_MOMENTS)) <= now.kernel {
			return nil
		}
		wall := func(moment uint32) time.Time { return now.wallTime(xdp.Moment(moment)).Round(time.Millisecond) }
		return &stats.Flood{Level: level, Since: wall(since), LastRefusal: wall(refused)}
	}
	if total := flood("total", state.Flood.CalmAt, state.Flood.RefusedAt); total != nil {
		return total
	}
	return flood("per_subnet", state.SubnetFloodSince, state.SubnetRefusedAt)
}
