package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/banstore"
	"github.com/weir-xdp/weir/internal/config"
	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
)

func init() { register(newAttachCommand) }

type attachOptions struct {
	policyFlags
	observe bool
	mode    string
}

func newAttachCommand() *cobra.Command {
	var options attachOptions
	cmd := &cobra.Command{
		Use:   "attach IFACE...",
		Short: "Start limiting on network interfaces",
		Long: `Start limiting on network interfaces. All those of one network namespace share
one policy and one set of buckets. Limiting goes on after the command exits.

With no --rate and no -f, attach keeps the running policy if there is one, else
reads /etc/weir/policy.yaml if it exists, else uses the built-in policy.
Saved bans hold from the first packet.

attach is safe to repeat: buckets and counters carry over, with no gap.
Repeating it with a newer weir is how to upgrade.`,
		Example: `  weir attach eth0
  weir attach eth0 --rate 1000/s --burst 2000
  weir attach eth0 eth1 -f policy.yaml --observe`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) == 0 {
				return usagef("name an interface, as in: weir attach eth0 (weir doctor lists them)")
			}
			return nil
		},
		ValidArgsFunction: completeInterfaces,
		PreRun:            dieOnInterrupt,
		RunE:              options.run,
	}
	options.add(cmd)
	cmd.Flag("force").Usage = forceUsage
	cmd.Flags().BoolVar(&options.observe, "observe", false, "count what would be dropped and drop nothing, until apply --enforce")
	cmd.Flags().StringVar(&options.mode, "mode", string(loader.Auto), "attach in `MODE`: native, generic, tc, or auto for the fastest that works")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("mode", cobra.FixedCompletions(config.Modes, cobra.ShellCompDirectiveNoFileComp)))
	return cmd
}

func (o *attachOptions) run(cmd *cobra.Command, interfaces []string) error {
	mode, err := config.ParseMode(o.mode)
	if err != nil {
		return usagef("--mode %w", err)
	}
	next, err := o.load(cmd)
	if err != nil {
		return err
	}
	editor, running, err := startEditing(cmd)
	if err != nil {
		return err
	}
	defer editor.Close()
	before := outlineOf(running)
	next, choice, err := o.choosePolicy(cmd, running, next, interfaces)
	if err != nil {
		return err
	}

	dir, chosen := stateDir(cmd)
	if next.StateDir = before.StateDir; chosen || running == nil {
		next.StateDir = dir
	}
	store := banstore.Store{Dir: next.StateDir}
	change, version := policyChange{running: running, next: next}, store.Version()
	if change.restored, err = bansToRestore(store, running); err != nil {
		return err
	}
	onTrial := false
	if running != nil {
		_, onTrial = running.Trial()
		change.widens = len(namesOutside(interfaces, running.Interfaces())) > 0
	}
	if !o.force {
		if err := change.guard(cmd); err != nil {
			return err
		}
	}
	if running != nil {
		if err := handOver(running, store); err != nil {
			return err
		}
	}

	notes, err := editor.Attach(interfaces, mode, next, change.restored...)
	if err == nil {
		err = editor.MarkBans(version)
	}
	if err != nil {
		return err
	}
	sayf(cmd, "%s", choice)
	if running == nil && next.Origin == builtinOrigin {
		fmt.Fprint(cmd.ErrOrStderr(), policy.BuiltinText)
	}
	if len(change.restored) > 0 {
		sayf(cmd, "restored %s from %s", render.Counted(len(change.restored), "ban", "bans"), policy.Printable(store.Dir))
	}
	reportChange(cmd, before, next)
	if onTrial {
		warnf(cmd, "the policy is still on trial, and rolls back unless you run: weir confirm")
	}
	for _, note := range notes {
		warnf(cmd, "%s", note)
	}
	return reportHooks(cmd, editor, interfaces...)
}

// choosePolicy completes the configuration that the flags gave, and says where its policy came from.
func (o *attachOptions) choosePolicy(cmd *cobra.Command, running *loader.Limiter, given loader.Config, interfaces []string) (next loader.Config, choice string, err error) {
	switch {
	case given.Policy != nil:
		next, choice = given, "policy: %s"
	case running != nil:
		next, err = running.Config()
		choice = "keeping the running policy: %s"
	default:
		next, err = o.loadDefault(cmd)
		choice = "using %s"
		if next.Origin == builtinOrigin {
			choice = "no --rate, -f or policy.yaml, so using the %s:"
		}
	}
	if err != nil {
		return next, "", err
	}
	next.Observe = o.observe || outlineOf(running).Observe
	if running != nil {
		if refusal := refuseToChangeOthers(running, next, interfaces); refusal != nil {
			_, misspelt := loader.Diagnose(interfaces...) // which would be the real mistake
			return next, "", cmp.Or(misspelt, refusal)
		}
	}
	return next, fmt.Sprintf(choice, describePolicy(next)), nil
}

func refuseToChangeOthers(running *loader.Limiter, next loader.Config, interfaces []string) error {
	others := namesOutside(running.Interfaces(), interfaces)
	if len(others) == 0 {
		return nil
	}
	current := running.Outline()
	same, err := runsPolicy(running, next.Policy)
	switch {
	case err != nil:
		return err
	case !same:
		return fmt.Errorf("this would also change the policy on %s, which is %s; interfaces share one policy, "+
			"so attach without --rate or -f, and change it with weir apply", nameList(others), describePolicy(current))
	case next.Observe != current.Observe:
		return fmt.Errorf("--observe would also stop dropping on %s; interfaces share one policy, "+
			"so attach without it, or run weir apply --observe first", nameList(others))
	}
	return nil
}

// namesOutside returns the names that are not in the group.
func namesOutside(names, group []string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return slices.Contains(group, name) })
}

// handOver keeps up what the running limiter relies on outside the kernel: a watcher for its trial,
// and a store for its bans.
func handOver(running *loader.Limiter, store banstore.Store) error {
	_, onTrial := running.Trial()
	moves := !sameDirectory(running.Outline().StateDir, store.Dir)
	switch {
	case onTrial && moves:
		return errors.New("a rollback would undo the change of --state-dir; run weir confirm first, or wait for the rollback")
	case onTrial:
		return startTrialWatcher() // after an upgrade, the old one may not read the new state
	case !moves:
		return nil
	}
	bans, err := ownBans(running)
	if err != nil {
		return err
	}
	return saveBans(store, bans)
}
