package cli

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/weir-xdp/weir/internal/fleet"
	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/pkg/stats"
)

const fleetURLVariable = "WEIR_FLEET_URL"

func addStoreFlags(cmd *cobra.Command, o *fleet.Options) {
	flags := cmd.Flags()
	flags.StringVar(&o.Name, "fleet-name", "", "keep apart from other fleets in the store under `NAME` (default: $WEIR_FLEET_NAME, else default)")
	flags.StringVar(&o.PasswordFile, "fleet-password-file", "", "read the store's password from `FILE` (default: the password in $WEIR_FLEET_PASSWORD)")
	flags.StringVar(&o.CAFile, "fleet-ca", "", "trust the authorities in this PEM `FILE` for rediss:// (default: the system's)")
	flags.StringVar(&o.CertFile, "fleet-cert", "", "show the store the client certificate in `FILE`")
	flags.StringVar(&o.KeyFile, "fleet-key", "", "read that certificate's key from `FILE`")
}

// givenStoreFlag returns the name of one of the flags of addStoreFlags that was given, if any was.
func givenStoreFlag(cmd *cobra.Command) (name string) {
	cmd.Flags().Visit(func(flag *pflag.Flag) {
		if strings.HasPrefix(flag.Name, "fleet-") {
			name = flag.Name
		}
	})
	return name
}

// fleetTarget completes the flags from the environment.
func fleetTarget(cmd *cobra.Command, o fleet.Options) (*fleet.Target, error) {
	onCommandLine := o.URL != ""
	o.URL = cmp.Or(o.URL, os.Getenv(fleetURLVariable))
	o.Name = cmp.Or(o.Name, os.Getenv("WEIR_FLEET_NAME"), "default")
	o.Password = os.Getenv("WEIR_FLEET_PASSWORD")
	target, err := fleet.ParseTarget(o)
	if err != nil {
		return nil, usageError{err}
	}
	if onCommandLine && target.PasswordInURL() {
		warnf(cmd, "every user of this host can see a password on a command line; use --fleet-password-file or WEIR_FLEET_PASSWORD")
	}
	return target, nil
}

// withFleet gives a command the flag --fleet, with which it calls run instead of its own code. run gets
// the arguments without the store's URL, and a way to reach the fleet.
func withFleet(cmd *cobra.Command, usage string, run func(args []string, dial func() (*fleet.Client, error)) error) *cobra.Command {
	var options fleet.Options
	var chosen bool
	cmd.Flags().BoolVar(&chosen, "fleet", false, usage+", through the weir serve running here, or a store's URL given as the first argument")
	addStoreFlags(cmd, &options)
	local := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		i := slices.IndexFunc(args, func(arg string) bool { return strings.Contains(arg, "://") })
		if !chosen {
			if flag := givenStoreFlag(cmd); flag != "" {
				return usagef("--%s needs --fleet", flag)
			}
			return local(cmd, args)
		}
		if i >= 0 {
			options.URL = args[i]
			args = slices.Delete(args, i, i+1)
		}
		if err := needAddresses(cmd, args); err != nil {
			return err
		}
		return run(args, func() (*fleet.Client, error) { return dialFleet(cmd, options) })
	}
	return cmd
}

// dialFleet takes a URL on the command line, else the fleet that this host is in, else the environment's.
func dialFleet(cmd *cobra.Command, o fleet.Options) (*fleet.Client, error) {
	if o.URL == "" {
		client, err := fleet.DialAgent()
		switch {
		case err == nil && (o.Name == "" || o.Name == client.Name):
			return client, nil
		case err == nil:
			client.Close()
			err = fmt.Errorf("this host is in fleet %s", client.Name)
		case errors.Is(err, os.ErrPermission):
			err = errors.New("only root can use this host's weir serve")
		}
		if os.Getenv(fleetURLVariable) == "" {
			return nil, fmt.Errorf("%w; give the store's URL after --fleet, or in %s", err, fleetURLVariable)
		}
	}
	target, err := fleetTarget(cmd, o)
	if err != nil {
		return nil, err
	}
	return fleet.Dial(cmd.Context(), target)
}

// withFleetBan adds --fleet to weir ban.
func withFleetBan(cmd *cobra.Command, o *banOptions) *cobra.Command {
	local := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if fleet.Owns(o.reason) {
			return usagef("a reason that starts with [fleet] marks the fleet's bans; choose another, or use --fleet")
		}
		return local(cmd, args)
	}
	return withFleet(cmd, "ban on every host of the fleet", func(args []string, dial func() (*fleet.Client, error)) error {
		if len(o.reason) > fleet.MaxReason {
			return usagef("--reason has %d bytes; shorten it to %d", len(o.reason), fleet.MaxReason)
		}
		prefixes, err := readBanTargets(cmd, args, policy.ListOptions{Force: o.force})
		if err != nil {
			return err
		}
		// This host need not run a limiter, and each host that does guards itself.
		running, _ := loader.Open()
		if running != nil {
			defer running.Close()
		}
		if !o.force {
			if err := guardBans(running, prefixes); err != nil {
				return err
			}
		}
		client, err := dial()
		if err != nil {
			return err
		}
		defer client.Close()
		if err := client.Ban(prefixes, time.Duration(o.span), o.reason); err != nil {
			return err
		}
		sayf(cmd, "banned %s %s across fleet %s", describePrefixes(prefixes), o.term(), client.Name)
		if running == nil {
			return nil
		}
		return running.WithLists(func(p *policy.Policy) error {
			if allowed := prefixesTouching(p.Allow, prefixes); len(allowed) > 0 {
				warnf(cmd, "on this host, allow overrides the ban of %s", describePrefixes(allowed))
			}
			return nil
		})
	})
}

// withFleetUnban adds --fleet to weir unban.
func withFleetUnban(cmd *cobra.Command) *cobra.Command {
	local := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		err := local(cmd, args)
		if state := fleet.Status(nil); err == nil && state != nil && state.Bans > 0 {
			sayf(cmd, "note: a ban by fleet %s comes back within a second; lift one with weir unban --fleet", state.Name)
		}
		return err
	}
	return withFleet(cmd, "lift the fleet's ban on every host", func(args []string, dial func() (*fleet.Client, error)) error {
		prefixes, err := readBanTargets(cmd, args, policy.ListOptions{Force: true, AllowEmpty: true})
		if err != nil {
			return err
		}
		client, err := dial()
		if err != nil {
			return err
		}
		defer client.Close()
		lifted, err := client.Unban(prefixes)
		if err == nil {
			reportUnbans(cmd, prefixes, lifted)
		}
		return err
	})
}

// fleetSummary is status's line about the fleet, or "" if this host is in none.
func fleetSummary(f *stats.Fleet) string {
	if f == nil || !f.Serving {
		return ""
	}
	parts := []string{f.Name + " at " + policy.Printable(f.Store)}
	switch {
	case f.Synced:
		parts = append(parts, render.Counted(f.Members, "member", "members"), "synced "+render.Duration(f.SyncAge)+" ago",
			render.Counted(f.Heavy, "heavy source", "heavy sources"))
	case f.Syncs == 0:
		parts = append(parts, "never synced")
	default:
		parts = append(parts, "last synced "+render.Duration(f.SyncAge)+" ago")
	}
	parts = append(parts, render.Counted(f.Bans, "ban", "bans"), render.Counted(f.Errors, "error", "errors"))
	if f.BadEntries > 0 {
		parts = append(parts, render.Counted(f.BadEntries, "bad entry skipped", "bad entries skipped"))
	}
	if f.Synced && f.LastError != "" { // otherwise an alert has it
		parts = append(parts, "last error: "+render.Line(f.LastError))
	}
	return strings.Join(parts, ", ")
}

// fleetAlerts says what about the fleet needs attention.
func fleetAlerts(f *stats.Fleet) (alerts []string) {
	if f == nil {
		return nil
	}
	why := "weir serve --fleet is not running"
	if f.Serving || f.LastError != "" {
		why = "the fleet is not in sync (" + render.Line(cmp.Or(f.LastError, "no answer from the store yet")) + ")"
	}
	for _, rule := range f.Rules {
		if rule.LocalLimit {
			alerts = append(alerts, fmt.Sprintf("fleet rule %s is running on its local limit: %s", policy.Printable(rule.Name), why))
		}
	}
	if !f.Synced && len(f.Rules) == 0 {
		alerts = append(alerts, "new fleet bans do not reach this host: "+why)
	}
	if f.RefusedBans > 0 {
		alerts = append(alerts, render.Counted(f.RefusedBans, "fleet ban is", "fleet bans are")+
			" left out here, to keep this host reachable; the log of weir serve has the details")
	}
	return alerts
}
