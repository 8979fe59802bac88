package cli

import (
	"time"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
)

func init() { register(newApplyCommand) }

type applyOptions struct {
	policyFlags
	observe, enforce bool
	confirm          spanFlag
}

func newApplyCommand() *cobra.Command {
	var options applyOptions
	cmd := &cobra.Command{
		Use:   "apply",
		Short: "Change the running policy, all at once",
		Long: `Change the running policy. Each packet sees the old policy or the new one, and
a mistake changes nothing. Buckets, regulars, bans and counters carry over.

With no --rate and no -f, apply reads /etc/weir/policy.yaml, except that
--observe or --enforce alone keeps the running policy.

With --confirm, the old policy returns unless weir confirm is run in time, even
if the terminal has gone.`,
		Example: `  weir apply -f policy.yaml --confirm 60s
  weir apply --rate 500/s
  weir apply --enforce
  weir show | sed 's,1000/s,2000/s,' | weir apply -f -`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) > 0 {
				return usagef("apply changes every protected interface and takes no arguments; for a file, use -f %q", args[0])
			}
			return nil
		},
		PreRun: dieOnInterrupt,
		RunE:   func(cmd *cobra.Command, _ []string) error { return options.run(cmd) },
	}
	options.add(cmd)
	cmd.Flag("force").Usage = forceUsage
	cmd.Flags().BoolVar(&options.observe, "observe", false, "count what would be dropped and drop nothing, until --enforce")
	cmd.Flags().BoolVar(&options.enforce, "enforce", false, "end --observe, and drop")
	cmd.Flags().Var(&options.confirm, "confirm", "roll back unless weir confirm is run within `TIME`, such as 60s")
	return cmd
}

// spanFlag is a span of time as a policy writes it, so it may be in days. It is 0 until set.
type spanFlag time.Duration

func (s *spanFlag) Type() string { return "duration" }

func (s *spanFlag) String() string {
	if *s == 0 {
		return ""
	}
	return policy.FormatDuration(time.Duration(*s))
}

func (s *spanFlag) Set(text string) error {
	span, err := policy.ParseDuration(text)
	*s = spanFlag(span)
	return err
}

// read returns the policy to apply, which is nil if the running one stays.
func (o *applyOptions) read(cmd *cobra.Command) (loader.Config, error) {
	if o.observe && o.enforce {
		return loader.Config{}, usagef("--observe and --enforce are opposites; use one of them")
	}
	next, err := o.load(cmd)
	if err != nil || next.Policy != nil || o.observe || o.enforce {
		return next, err
	}
	if err := loader.Preflight(); err != nil {
		return next, err
	}
	return o.loadConfigured(cmd)
}

func (o *applyOptions) run(cmd *cobra.Command) error {
	next, err := o.read(cmd)
	if err != nil {
		return err
	}
	editor, running, err := startEditing(cmd)
	if err != nil {
		return err
	}
	defer editor.Close()
	if running == nil {
		return adviseAttach(loader.ErrNotAttached)
	}
	before, interfaces, done := running.Outline(), running.Interfaces(), "applied"
	_, wasOnTrial := running.Trial()
	if next.Policy == nil {
		if next, err = running.Config(); err != nil {
			return err
		}
		done = "kept the running policy,"
	}
	next.Observe, next.StateDir = o.observe || before.Observe && !o.enforce, before.StateDir

	store, err := storeInUse(cmd, running)
	if err != nil {
		return err
	}
	// A damaged ban file must not stand between the operator and a new policy.
	version := store.Version()
	restored, err := bansToRestore(store, running)
	if err != nil {
		restored, version = nil, 0
		warnf(cmd, "%v", err)
	}
	if !o.force {
		if err := (policyChange{running: running, next: next, restored: restored}).guard(cmd); err != nil {
			return err
		}
	}
	if err := o.change(editor, next); err != nil {
		return err
	}

	sayf(cmd, "%s %s on %s", done, describePolicy(next), nameList(interfaces))
	reportChange(cmd, before, next)
	restoreBans(cmd, editor, restored, version)
	switch {
	case o.confirm > 0:
		warnf(cmd, "this rolls back in %s unless you run: weir confirm", render.Duration(time.Duration(o.confirm)))
	case wasOnTrial:
		sayf(cmd, "this ends the trial: nothing will roll back")
	}
	return reportHooks(cmd, editor)
}

func (o *applyOptions) change(editor *loader.Editor, next loader.Config) error {
	if o.confirm == 0 {
		return editor.Apply(next)
	}
	// The watcher goes first, so that a kill between the two leaves no trial unwatched.
	if err := startTrialWatcher(); err != nil {
		return err
	}
	return editor.Try(next, time.Duration(o.confirm))
}

// restoreBans gives the kernel the bans that a killed command saved and did not get to add. They
// are what it lacked of that version of the store.
func restoreBans(cmd *cobra.Command, editor *loader.Editor, bans []loader.Ban, version uint64) {
	err := editor.Ban(bans...)
	if err == nil {
		err = editor.MarkBans(version)
	}
	switch count := render.Counted(len(bans), "saved ban", "saved bans"); {
	case err != nil:
		warnf(cmd, "cannot restore %s: %v", count, err)
	case len(bans) > 0:
		sayf(cmd, "restored %s that the kernel lacked", count)
	}
}
