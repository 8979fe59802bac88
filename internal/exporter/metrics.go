// Package exporter serves the limiter's counters to Prometheus. A privileged [Supervisor] reads the
// kernel, and feeds a child that faces the network with no privileges.
package exporter

import (
	"runtime"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/pkg/stats"
)

// Report is everything that one scrape shows.
type Report struct {
	Version  string
	Failed   bool            // the kernel could not be read
	Snapshot *stats.Snapshot // nil if nothing is attached
	Fleet    *stats.Fleet    // nil without a fleet or fleet rules
}

// Describe sends nothing, because the series depend on the policy.
func (*Report) Describe(chan<- *prometheus.Desc) {}

// Collect turns the report into metrics.
func (r *Report) Collect(metrics chan<- prometheus.Metric) {
	out := emitter{metrics, map[string]*prometheus.Desc{}}
	out.emit("build_info", "The version of weir serve.", 1, "version", r.Version, "goversion", runtime.Version())
	out.emit("up", "Whether the kernel's state could be read.", truth(!r.Failed))
	if !r.Failed {
		out.emit("attached", "Whether any interface is protected.", truth(r.Snapshot != nil))
	}
	if r.Snapshot != nil {
		out.limiter(r.Snapshot)
		out.tables(&r.Snapshot.Tables)
		for i := range r.Snapshot.Rules {
			out.rule(&r.Snapshot.Rules[i])
		}
	}
	if r.Fleet != nil {
		out.fleet(r.Fleet)
	}
}

type emitter struct {
	metrics chan<- prometheus.Metric
	descs   map[string]*prometheus.Desc
}

// emit sends one sample, with labels as pairs of name and value. A name in _total is a counter.
func (e emitter) emit(name, help string, value float64, labels ...string) {
	var names, values []string
	for i := 0; i < len(labels); i += 2 {
		names, values = append(names, labels[i]), append(values, labelValue(labels[i+1]))
	}
	if e.descs[name] == nil {
		e.descs[name] = prometheus.NewDesc("weir_"+name, help, names, nil)
	}
	kind := prometheus.GaugeValue
	if strings.HasSuffix(name, "_total") {
		kind = prometheus.CounterValue
	}
	e.metrics <- prometheus.MustNewConstMetric(e.descs[name], kind, value, values...)
}

// labelValue keeps escape codes out of the output, since the format lets them through. Text that
// could pass for the quoted form of another name is quoted too, so no two names share a series.
func labelValue(text string) string {
	if strings.HasPrefix(text, `"`) && strings.Contains(text, `\`) {
		return strconv.Quote(text)
	}
	return policy.Printable(text)
}

func truth(holds bool) float64 {
	if holds {
		return 1
	}
	return 0
}

func timestamp(t time.Time) float64 { return float64(t.UnixMilli()) / 1000 }

func (e emitter) limiter(s *stats.Snapshot) {
	for _, device := range s.Interfaces {
		e.emit("interface_info", "A protected interface and its mode.", 1, "interface", device.Name, "mode", device.Mode)
	}
	e.emit("observe", "Whether the whole limiter only counts what it would drop.", truth(s.Observe))
	e.emit("conntrack", "Whether second chances can see NATed connections.", truth(s.Conntrack))
	e.emit("policy_revision", "A number that grows with each change of policy.", float64(s.Revision))
	e.emit("policy_applied_timestamp_seconds", "When the running policy was applied.", timestamp(s.AppliedAt))
	e.emit("policy_unconfirmed", "Whether the policy rolls back unless it is confirmed.", truth(!s.ConfirmBy.IsZero()))
	for list, entries := range map[string]int{"allow": s.Allow, "deny": s.Deny} {
		e.emit("list_entries", "Entries in the allow and deny lists.", float64(entries), "list", list)
	}
	e.emit("bans", "Bans by an operator or the fleet.", float64(s.Bans))
}

func (e emitter) tables(t *stats.Tables) {
	for table, entries := range map[string]int{"sources": t.Sources, "regulars": t.Regulars, "newcomers": t.Newcomers} {
		e.emit("table_capacity", "Entries that a table holds.", float64(entries), "table", table)
	}
	e.emit("memory_bytes", "Kernel memory of all tables.", float64(t.MemoryBytes))
	e.emit("table_promoted_total", "Buckets that grew heavy and entered the hash map.", float64(t.Promoted))
	e.emit("table_spilled_total", "Heavy buckets that lost their place in the front table and kept their debt.", float64(t.Spilled))
	e.emit("table_forgotten_total", "Small debts given up to make room.", float64(t.Forgotten))
	e.emit("table_errors_total", "Hash map inserts that failed.", float64(t.Errors))
}

func (e emitter) rule(r *stats.Rule) {
	for _, outcome := range r.Outcomes {
		labels := []string{"rule", r.Name, "verdict", string(outcome.Verdict), "reason", string(outcome.Reason)}
		e.emit("packets_total", "Packets by rule, verdict and reason.", float64(outcome.Packets), labels...)
		e.emit("bytes_total", "Bytes, with the link header, by rule, verdict and reason.", float64(outcome.Bytes), labels...)
	}
	shared := map[string]bool{}
	for _, limit := range r.Limits {
		labels := []string{"rule", r.Name, "level", limit.Level, "unit", limit.Unit}
		e.emit("limit_rate", "A limit's rate, in packets or bytes a second.", limit.Rate, labels...)
		e.emit("limit_burst", "A limit's burst, in packets or bytes.", float64(limit.Burst), labels...)
		if limit.Level == "total" || limit.Level == "per_subnet" {
			shared[limit.Level] = true
		}
	}
	for level := range shared {
		e.emit("flood", "Whether a rule's total or per_subnet limit has refused a packet in the last minute.",
			truth(r.Flood != nil && r.Flood.Level == level), "rule", r.Name, "level", level)
	}
	if len(r.Limits) > 0 {
		e.emit("new_sources_total", "Packets from a source that the rule did not remember.", float64(r.NewSources), "rule", r.Name)
	}
	if !r.Internal {
		e.emit("rule_observe", "Whether a rule only counts what it would drop.", truth(r.Observe), "rule", r.Name)
		e.emit("auto_bans_total", "Automatic bans begun.", float64(r.AutoBans), "rule", r.Name)
	}
}

func (e emitter) fleet(f *stats.Fleet) {
	for _, rule := range f.Rules {
		e.emit("fleet_local_limit", "Whether a fleet rule is running on its local limit.", truth(rule.LocalLimit), "rule", rule.Name)
	}
	if !f.Serving {
		return
	}
	e.emit("fleet_info", "The fleet that this host belongs to.", 1, "fleet", f.Name)
	e.emit("fleet_synced", "Whether the fleet's store answers.", truth(f.Synced))
	e.emit("fleet_members", "Hosts that the store has heard from in the last three seconds.", float64(f.Members))
	e.emit("fleet_sync_age_seconds", "Time since the store last answered.", f.SyncAge.Seconds())
	e.emit("fleet_syncs_total", "Exchanges with the store.", float64(f.Syncs))
	e.emit("fleet_errors_total", "Exchanges that failed, or whose result could not be applied.", float64(f.Errors))
	e.emit("fleet_bad_entries_total", "Entries in the store that made no sense and were skipped.", float64(f.BadEntries))
	e.emit("fleet_heavy_sources", "Sources in the last exchange.", float64(f.Heavy))
	e.emit("fleet_limited_sources", "Sources that get only a share of their limit on this host.", float64(f.Limited))
	e.emit("fleet_bans", "The fleet's bans.", float64(f.Bans))
	e.emit("fleet_refused_bans", "Fleet bans left out because they could lock this host out.", float64(f.RefusedBans))
}
