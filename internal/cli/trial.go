package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/pkg/loader"
)

func init() { register(newConfirmCommand, newWatchTrialCommand) }

const watchTrialCommand = "watch-trial"

func newConfirmCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "confirm",
		Short: "Keep a policy that was applied with --confirm",
		Long: `Keep a policy that was applied with --confirm. Run it from a new login: that
shows that the policy still lets you in, which an open connection does not.`,
		Example: `  weir apply -f policy.yaml --confirm 60s
  weir confirm`,
		Args:   noArguments,
		PreRun: dieOnInterrupt,
		RunE:   func(cmd *cobra.Command, _ []string) error { return runConfirm(cmd) },
	}
}

func runConfirm(cmd *cobra.Command) error {
	editor, running, err := startEditing(cmd)
	if err != nil {
		return err
	}
	defer editor.Close()
	if running == nil {
		return adviseAttach(loader.ErrNotAttached)
	}
	kept := describePolicy(running.Outline())
	if err := editor.Confirm(); errors.Is(err, loader.ErrNoTrial) {
		return fmt.Errorf("%w; if its time ran out, it was rolled back: weir now runs %s", err, kept)
	} else if err != nil {
		return err
	}
	sayf(cmd, "confirmed %s", kept)
	return nil
}

func rollBackIfOverdue(cmd *cobra.Command, editor *loader.Editor) error {
	running, err := editor.Running()
	if err != nil {
		return err
	}
	left, pending := running.Trial()
	if !pending || left > 0 {
		return nil
	}
	tried := describePolicy(running.Outline())
	if err := editor.RollBack(); err != nil {
		return fmt.Errorf("roll back the policy that was not confirmed: %w", err)
	}
	warnf(cmd, "rolled back %s, whose time to be confirmed ran out %s ago", tried, render.Duration(-left))
	return nil
}

// startTrialWatcher returns once a watcher is running on its own. The caller holds the editor's
// lock, for which the watcher waits before it looks for a trial.
func startTrialWatcher() error {
	self, err := os.Executable()
	if err == nil {
		err = startOutsideLogin(self, watchTrialCommand)
	}
	if err != nil {
		return fmt.Errorf("nothing was changed, because the process that would roll back did not start: %w", err)
	}
	return nil
}

func startOutsideLogin(name, arg string) error {
	// logind may kill all that a login started, and spares only what has a scope of its own.
	if _, err := os.Stat("/run/systemd/system"); err == nil {
		scope := []string{"--scope", "--quiet", "--collect", "--description=weir: roll back an unconfirmed policy"}
		if startDetached("systemd-run", append(scope, name, arg)...) == nil {
			return nil
		}
	}
	return startDetached(name, arg)
}

// startDetached starts a program in a session of its own, and waits for its first byte of output.
func startDetached(name string, args ...string) error {
	output, input, err := os.Pipe()
	if err != nil {
		return err
	}
	defer output.Close()
	process := exec.Command(name, args...)
	process.Dir, process.Stdout, process.SysProcAttr = "/", input, &syscall.SysProcAttr{Setsid: true}
	if err := errors.Join(process.Start(), input.Close(), output.SetReadDeadline(time.Now().Add(20*time.Second))); err != nil {
		return err
	}
	if _, err := io.ReadFull(output, make([]byte, 1)); err != nil {
		_ = process.Process.Kill() // it may have gone already
		return errors.Join(err, process.Wait())
	}
	return process.Process.Release()
}

func newWatchTrialCommand() *cobra.Command {
	return &cobra.Command{
		Use:    watchTrialCommand,
		Short:  "Roll back the policy on trial when its time runs out; apply --confirm starts this",
		Hidden: true,
		Args:   noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			signal.Ignore(syscall.SIGHUP, syscall.SIGPIPE)
			fmt.Fprintln(cmd.OutOrStdout(), "watching")
			return watchTrial(cmd.Context())
		},
	}
}

// watchTrial returns when no policy is on trial. If it is told to stop first, it rolls back at
// once, since nothing would later.
func watchTrial(ctx context.Context) error {
	const poll, mostFailures = time.Second, 600
	for failures := 0; ; {
		left, err := settleTrial(ctx.Err() != nil)
		switch {
		case errors.Is(err, loader.ErrNoTrial), errors.Is(err, loader.ErrNotAttached), errors.Is(err, loader.ErrNewerFormat):
			return nil
		case err == nil:
			select {
			case <-ctx.Done():
			case <-time.After(min(left, poll)):
			}
		case failures == mostFailures:
			return err
		default:
			failures++
			time.Sleep(poll)
		}
	}
}

// settleTrial returns the time that the trial has left, or rolls it back if there is none.
func settleTrial(now bool) (left time.Duration, err error) {
	editor, err := loader.Edit()
	if err != nil {
		return 0, err
	}
	defer editor.Close()
	running, err := editor.Running()
	if err != nil {
		return 0, err
	}
	if left, _ := running.Trial(); left > 0 && !now {
		return left, nil
	}
	return 0, editor.RollBack()
}
