package cli

import (
	"errors"
	"time"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/fleet"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/pkg/stats"
)

func init() { register(newStatusCommand) }

// statusReport is all that status says, and its JSON form.
type statusReport struct {
	Attached bool   `json:"attached"`
	Version  string `json:"version"`
	stats.Snapshot
	StateDir string       `json:"state_dir"`
	Rates    *stats.Rates `json:"rates,omitempty"`
	Fleet    *stats.Fleet `json:"fleet,omitempty"`
	// Alerts are about the traffic and the limiter now, the most pressing first.
	Alerts []string `json:"alerts"`
	// Reboot lists what would differ after a reboot.
	Reboot []string `json:"reboot_changes"`

	outline *policy.Policy
}

func newStatusCommand() *cobra.Command {
	var asJSON bool
	var sample time.Duration
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the interfaces, rules, counters and anything that needs attention",
		Long: `Show the protected interfaces, each rule's traffic, and anything that needs
attention: a flood, a forged flood that is passing, a policy about to roll back,
tables under pressure, or a reboot that would change what is running.

Rates come from two readings a moment apart. --sample 0 answers at once, with
no rates and no comparison with /etc/weir.`,
		Example: `  weir status
  weir status --json --sample 0 | jq .dropped.packets`,
		Args:   noArguments,
		PreRun: dieOnInterrupt,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if sample < 0 {
				return usagef("--sample %v is negative; give a time such as 1s, or 0", sample)
			}
			report, err := readStatus(cmd, sample)
			switch {
			case err != nil:
				return err
			case asJSON:
				return writeJSON(cmd.OutOrStdout(), report)
			}
			return report.write(cmd.OutOrStdout())
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	cmd.Flags().DurationVar(&sample, "sample", 250*time.Millisecond, "measure rates over `TIME`; 0 for none")
	return cmd
}

func readStatus(cmd *cobra.Command, sample time.Duration) (*statusReport, error) {
	report := &statusReport{Version: version, Alerts: []string{}, Reboot: []string{}}
	running, err := loader.Open()
	if errors.Is(err, loader.ErrNotAttached) {
		report.Snapshot = stats.Snapshot{Time: time.Now(), Interfaces: []stats.Interface{}, Counters: stats.Counters{Rules: []stats.Rule{}}}
		report.StateDir, _ = stateDir(cmd)
		report.Fleet = fleet.Status(nil)
		if dir, atBoot := configDir(cmd); atBoot && sample > 0 {
			report.Reboot = append(report.Reboot, bootWhileDetached(dir)...)
		}
		return report, nil
	} else if err != nil {
		return nil, err
	}
	defer running.Close()
	report.Attached, report.outline, report.StateDir = true, running.Outline().Policy, running.Outline().StateDir

	var boot *bootPlan
	if dir, atBoot := configDir(cmd); atBoot && sample > 0 {
		boot = startReadingBootPlan(dir)
	}
	if err := report.measure(running, sample); err != nil {
		return nil, err
	}
	report.Fleet = fleet.Status(report.outline)
	report.Alerts = append(report.Alerts, report.alerts()...)
	if boot != nil {
		changes, err := boot.changes(running, report)
		if err != nil {
			return nil, err
		}
		report.Reboot = append(report.Reboot, changes...)
	}
	return report, nil
}

func (r *statusReport) measure(running *loader.Limiter, sample time.Duration) error {
	snapshot, err := running.Snapshot()
	if err != nil {
		return err
	}
	if r.Snapshot = *snapshot; sample == 0 {
		return nil
	}
	before, err := running.Counters()
	if err != nil {
		return err
	}
	began := time.Now()
	time.Sleep(sample)
	if r.Counters, err = running.Counters(); err != nil {
		return err
	}
	r.Rates = new(stats.Between(&before, &r.Counters, time.Since(began)))
	r.Time, r.Tables.MemoryBytes = time.Now(), snapshot.Tables.MemoryBytes
	return nil
}

// ratesOf returns the rates of the rule at an index, which are all zero without a sample.
func (r *statusReport) ratesOf(index int) stats.RuleRates {
	if r.Rates == nil {
		return stats.RuleRates{}
	}
	return r.Rates.Rules[index]
}
