package cli

import (
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/pkg/stats"
)

// write prints what needs attention first, then the traffic, then the settings.
func (r *statusReport) write(w io.Writer) error {
	paint := render.PaletteFor(w)
	if !r.Attached {
		fmt.Fprintf(w, "%s, so nothing is limited.\nTo start: weir attach IFACE\n", loader.ErrNotAttached)
		facts := render.NewTable()
		addFacts(facts, "Fleet", fleetSummary(r.Fleet))
		addFacts(facts, "After a reboot", r.Reboot...)
		return facts.Write(w)
	}

	var hooks []string
	for _, hook := range r.Interfaces {
		mode := hook.Mode
		if len(hook.CoveredBy) > 0 {
			mode += ", above " + nameList(hook.CoveredBy)
		}
		hooks = append(hooks, fmt.Sprintf("%s (%s)", policy.Printable(hook.Name), mode))
	}
	activity := paint.Good("limiting")
	if r.Observe {
		activity = paint.Warn("only observing")
	}
	fmt.Fprintf(w, "weir is %s on %s\n", activity, render.List(hooks))
	for _, alert := range r.Alerts {
		fmt.Fprintln(w, paint.Warn("! "+render.Line(alert)))
	}
	var err error
	for _, table := range []*render.Table{r.trafficTable(paint), r.ruleTable(paint), r.factTable()} {
		fmt.Fprintln(w)
		err = errors.Join(err, table.Write(w))
	}
	return err
}

func (r *statusReport) trafficTable(paint render.Palette) *render.Table {
	table, flow := render.NewTable("TRAFFIC", ">PACKETS", ">BYTES"), stats.Flow{}
	if r.Rates != nil {
		table, flow = render.NewTable("TRAFFIC", ">PACKETS", ">BYTES", ">PACKETS/S", ">BANDWIDTH"), r.Rates.Flow
	}
	add := func(verdict string, count stats.Count, rate stats.Rate) {
		row := []string{verdict, render.Count(count.Packets), render.Bytes(count.Bytes)}
		if r.Rates != nil {
			row = append(row, render.Short(rate.Packets), render.Bandwidth(rate.Bytes))
		}
		table.Row(row...)
	}
	dropped := "dropped"
	if flow.Dropped.Packets > 0 {
		dropped = paint.Bad(dropped)
	}
	add("passed", r.Passed, flow.Passed)
	add(dropped, r.Dropped, flow.Dropped)
	if r.showsWouldDrop() {
		add("would drop", r.WouldDrop, flow.WouldDrop)
	}
	return table
}

func (r *statusReport) showsWouldDrop() bool {
	for _, rule := range r.Rules {
		if rule.Observe {
			return true
		}
	}
	return r.WouldDrop.Packets > 0
}

// ruleTable leaves out those of weir's own rules that have seen nothing.
func (r *statusReport) ruleTable(paint render.Palette) *render.Table {
	headings, wouldDrop := []string{"RULE", "LIMITS", ">PASSED", ">DROPPED"}, r.showsWouldDrop()
	if wouldDrop {
		headings = append(headings, ">WOULD DROP")
	}
	if r.Rates != nil {
		headings = append(headings, ">PASSED/S", ">NEW SOURCES/S", "NOW")
	}
	table := render.NewTable(headings...)
	for i, rule := range r.Rules {
		if rule.Internal && rule.Totals == (stats.Totals{}) {
			continue
		}
		limits := r.limitsOf(i)
		row := []string{policy.Printable(rule.Name), limits[0], render.Count(rule.Passed.Packets), render.Count(rule.Dropped.Packets)}
		if wouldDrop {
			row = append(row, render.Count(rule.WouldDrop.Packets))
		}
		if rates := r.ratesOf(i); r.Rates != nil {
			row = append(row, render.Short(rates.Passed.Packets), render.Short(rates.NewSources), refusalsNow(&rule, rates, paint))
		}
		table.Row(row...)
		for _, limit := range limits[1:] {
			table.Row("", limit)
		}
	}
	return table
}

// limitsOf returns at least one line for the rule at an index. The policy's rules come first.
func (r *statusReport) limitsOf(index int) []string {
	if index >= len(r.outline.Rules) {
		return []string{"-"}
	}
	rule := &r.outline.Rules[index]
	var lines []string
	add := func(level string, limit *policy.Limit) {
		if limit != nil && limit.Packets != nil {
			lines = append(lines, fmt.Sprintf("%s %s, burst %s", level, limit.Packets.Rate, policy.FormatCount(limit.Packets.Burst)))
		}
		if limit != nil && limit.Bytes != nil {
			lines = append(lines, level+" "+limit.Bytes.Rate.Bandwidth())
		}
	}
	add("per_source", rule.PerSource)
	add("per_subnet", rule.PerSubnet)
	add("total", rule.Total)
	add("established", rule.Established)
	if len(lines) == 0 {
		return []string{"none"}
	}
	if rule.Ban != nil {
		lines = append(lines, fmt.Sprintf("ban for %s (%s so far)", policy.FormatDuration(rule.Ban.For), render.Count(r.Rules[index].AutoBans)))
	}
	if rule.Observe {
		lines = append(lines, "observe only")
	}
	return lines
}

// refusalsNow says which levels are dropping, and how fast.
func refusalsNow(rule *stats.Rule, rates stats.RuleRates, paint render.Palette) string {
	var parts []string
	for _, refusal := range rates.Refusing {
		level := refusal.Level
		if strings.HasSuffix(string(refusal.Reason), "_bandwidth") {
			level += " bandwidth"
		}
		parts = append(parts, render.Rate(refusal.Packets)+" by "+level)
	}
	switch {
	case len(parts) == 0:
		return ""
	case rule.Observe:
		return paint.Warn("would drop " + strings.Join(parts, ", "))
	}
	return paint.Bad("dropping " + strings.Join(parts, ", "))
}

func (r *statusReport) factTable() *render.Table {
	table := render.NewTable()
	addFacts(table, "Policy", fmt.Sprintf("%s, applied %s ago", policy.Printable(r.Origin), render.Duration(r.Time.Sub(r.AppliedAt))))
	if lacksTotal(r.outline) {
		addFacts(table, "", "no rule has a total, so a flood from forged addresses would pass")
	}
	saved := "not saved"
	if r.StateDir != "" {
		saved = "saved in " + policy.Printable(r.StateDir)
	}
	addFacts(table, "Lists", fmt.Sprintf("%s allowed, %s denied, %s banned (%s)", render.Count(r.Allow), render.Count(r.Deny), render.Count(r.Bans), saved))
	addFacts(table, "Tables", fmt.Sprintf("%s, with room for %s limited sources", render.Bytes(r.Tables.MemoryBytes), render.Count(r.Tables.Sources)), r.pressure())
	if r.Conntrack {
		addFacts(table, "Conntrack", "in use: replies and open connections are spared behind NAT too")
	} else {
		addFacts(table, "Conntrack", "not available: connections behind NAT, as in containers, get no second chance",
			"weir doctor says why; after loading nf_conntrack, repeat weir attach")
	}
	addFacts(table, "Fleet", fleetSummary(r.Fleet))
	addFacts(table, "After a reboot", r.Reboot...)
	var exits []string
	for _, hook := range r.Interfaces {
		exits = append(exits, hook.DetachCommand)
	}
	addFacts(table, "Emergency exit", exits...)
	return table
}

func (r *statusReport) pressure() string {
	if r.Tables.Forgotten == 0 {
		return "no pressure: no debt has been forgotten"
	}
	text := "pressure: " + render.Counted(r.Tables.Forgotten, "small debt", "small debts") + " forgotten to make room"
	if r.Rates != nil {
		text += ", " + render.Rate(r.Rates.Forgotten) + " now"
	}
	return text
}

// addFacts adds a row for each line that is not empty, with the label on the first.
func addFacts(table *render.Table, label string, lines ...string) {
	for _, line := range lines {
		if line != "" {
			table.Row(label, render.Line(line))
			label = ""
		}
	}
}
