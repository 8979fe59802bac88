package cli

import (
	"fmt"
	"time"

	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/pkg/stats"
)

func (r *statusReport) alerts() []string {
	var alerts []string
	add := func(format string, args ...any) { alerts = append(alerts, fmt.Sprintf(format, args...)) }
	switch left := r.ConfirmBy.Sub(r.Time); {
	case r.ConfirmBy.IsZero():
	case left > 0:
		add("the policy is on trial: it rolls back in %s unless you run: weir confirm", render.Duration(left))
	default:
		add("the policy was due to roll back %s ago; if it stays, any command that makes a change, even weir confirm, rolls it back", render.Duration(-left))
	}
	if r.Observe {
		add(observingAdvice)
	}
	for _, hook := range r.Interfaces {
		if hook.Warning != "" {
			add("%s", hook.Warning)
		}
	}
	for i, rule := range r.Rules {
		if alert := ruleAlert(&rule, r.ratesOf(i), r.Time); alert != "" {
			add("%s", alert)
		}
	}
	alerts = append(alerts, fleetAlerts(r.Fleet)...)
	if r.Tables.Errors > 0 {
		add("%s could not enter the table of sources; if this grows, raise tables: {sources: ...} in the policy",
			render.Counted(r.Tables.Errors, "bucket", "buckets"))
	}
	return alerts
}

func ruleAlert(rule *stats.Rule, rates stats.RuleRates, now time.Time) string {
	const fix = "add a key such as total: {rate: 100k/s} to it, above its normal traffic (weir show prints the policy)"
	name := "rule " + policy.Printable(rule.Name)
	switch flood := rule.Flood; {
	case rates.ForgedFlood:
		return fmt.Sprintf("a forged flood seems to be passing: %s sees %s new sources a second and has no total; %s",
			name, render.Short(rates.NewSources), fix)
	case flood != nil && now.Sub(flood.LastRefusal) < 3*time.Second:
		return fmt.Sprintf("%s is under flood, for %s now: its %s limit is spent, and regulars go first",
			name, render.Duration(now.Sub(flood.Since).Round(time.Second)), flood.Level)
	case flood != nil:
		return fmt.Sprintf("%s was under flood until %s ago, when its %s limit last refused a packet",
			name, render.Duration(now.Sub(flood.LastRefusal).Round(time.Second)), flood.Level)
	case rule.PassedForgedFlood():
		return fmt.Sprintf("a forged flood seems to have passed: %s has seen %s new sources and has no total; %s",
			name, render.Count(rule.NewSources), fix)
	}
	return ""
}
