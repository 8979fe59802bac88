// Package cli is weir's command line. Each command has a file, which registers it.
//
// Data goes to the command's OutOrStdout and messages to its ErrOrStderr.
package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/pkg/policy"
)

var commands []func() *cobra.Command

func register(command ...func() *cobra.Command) { commands = append(commands, command...) }

// usageError is a mistake in the command line, which exits with status 2.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// runError came from a command's own code. Any other error is cobra's, about the command line.
type runError struct{ error }

func (e runError) Unwrap() error { return e.error }

// Root returns the whole command tree.
func Root() *cobra.Command {
	root := newStatusCommand()
	root.Use, root.Version = "weir", version
	root.Short = "Limit the rate of packets from each source, at the network card"
	root.Long = `weir limits the rate of packets from each source, at the network card. The
limiter runs in the kernel, so it goes on after the command has exited.

With no command, weir shows its status.`
	root.Example = `  weir attach eth0                 protect eth0 with generous built-in limits
  weir attach eth0 --rate 1000/s   hold each source to 1000 packets a second
  weir top                         see who is being limited
  weir ban 203.0.113.7 --for 1h    shut one address out
  weir detach                      stop`
	root.Args = nil // so that cobra suggests the command that was meant
	root.SilenceErrors, root.SilenceUsage = true, true
	root.SetVersionTemplate("weir {{.Version}}\n")
	root.SetFlagErrorFunc(func(_ *cobra.Command, err error) error { return errors.New(render.Line(err.Error())) })
	addDirectoryFlags(root)
	for _, command := range commands {
		root.AddCommand(command())
	}
	return root
}

// signalEcho is how long a repeated signal counts as the same one. timeout(1) sends each twice, to
// the command and then to its group.
const signalEcho = 500 * time.Millisecond

// Main runs the process's command line and returns its exit status. SIGINT or SIGTERM cancels the
// command's context, and a later one ends the process.
func Main(args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, func() { time.AfterFunc(signalEcho, stop) })

	root := Root()
	root.SetArgs(append([]string{}, args...)) // cobra takes nil to mean os.Args
	root.SetIn(stdin)
	root.SetOut(stdout)
	root.SetErr(stderr)
	root.InitDefaultHelpCmd()
	root.InitDefaultCompletionCmd()
	classifyErrors(root)

	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	failure, ran := errors.AsType[runError](err)
	if ran {
		printError(stderr, failure.error)
	} else {
		fmt.Fprintln(stderr, "weir:", render.Text(strings.TrimSpace(err.Error())))
	}
	if ran && !errors.As(err, new(usageError)) {
		return 1
	}
	fmt.Fprintf(stderr, "See '%s --help'.\n", cmd.CommandPath())
	return 2
}

// printError gives each error one line, whatever the paths and names in it hold.
func printError(w io.Writer, err error) {
	message := err.Error()
	if joined, ok := err.(interface{ Unwrap() []error }); ok && errors.Join(joined.Unwrap()...).Error() == message {
		for _, part := range joined.Unwrap() {
			printError(w, part)
		}
		return
	}
	switch {
	case errors.As(err, new(policy.Problems)): // editors jump to a line that starts FILE:LINE:COLUMN
		fmt.Fprintln(w, render.Text(message))
	case strings.HasPrefix(message, "weir "):
		fmt.Fprintln(w, render.Line(message))
	default:
		fmt.Fprintln(w, "weir:", render.Line(message))
	}
}

// classifyErrors marks what the commands return as runError, and makes errors of the two mistakes
// that cobra would answer with help and success.
func classifyErrors(cmd *cobra.Command) {
	for _, step := range []*func(*cobra.Command, []string) error{&cmd.PreRunE, &cmd.RunE} {
		if run := *step; run != nil {
			*step = func(cmd *cobra.Command, args []string) error {
				if err := run(cmd, args); err != nil {
					return runError{err}
				}
				return nil
			}
		}
	}
	switch {
	case !cmd.Runnable():
		cmd.Args = cobra.NoArgs
		cmd.RunE = func(cmd *cobra.Command, _ []string) error { return usagef("%s needs a command", cmd.Name()) }
	case cmd.Name() == "help":
		cmd.Args = func(cmd *cobra.Command, args []string) error {
			_, _, err := cmd.Root().Find(args)
			return err
		}
	}
	for _, child := range cmd.Commands() {
		classifyErrors(child)
	}
}

// dieOnInterrupt is the PreRun of a command that is safe to kill and does not watch its context.
func dieOnInterrupt(*cobra.Command, []string) { signal.Reset(os.Interrupt, syscall.SIGTERM) }

// noArguments is cobra.NoArgs for a command that has no subcommands.
func noArguments(cmd *cobra.Command, args []string) error {
	if len(args) > 0 {
		return usagef("%s takes no arguments, but was given %q", cmd.Name(), args[0])
	}
	return nil
}

// sayf tells the operator one line on standard error.
func sayf(cmd *cobra.Command, format string, args ...any) {
	fmt.Fprintln(cmd.ErrOrStderr(), render.Line(fmt.Sprintf(format, args...)))
}

// warnf is sayf for something that the operator may have to act on.
func warnf(cmd *cobra.Command, format string, args ...any) {
	w := cmd.ErrOrStderr()
	fmt.Fprintln(w, render.PaletteFor(w).Warn("warning:"), render.Line(fmt.Sprintf(format, args...)))
}

func writeJSON(w io.Writer, value any) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}
