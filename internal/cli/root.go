// Package cli is weir's command line. Each command has a file, which registers it.
//
// Data goes to the command's OutOrStdout and messages to its ErrOrStderr.
package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"
)

var commands []func() *cobra.Command

func register(command ...func() *cobra.Command) { commands = append(commands, command...) }

// usageError is a mistake in the command line, which exits with status 2.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// Root returns the whole command tree.
func Root() *cobra.Command {
	root := &cobra.Command{Use: "weir", SilenceErrors: true, SilenceUsage: true}
	for _, command := range commands {
		root.AddCommand(command())
	}
	return root
}

// Main runs a command line and returns its exit status.
func Main(args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	root := Root()
	root.SetArgs(args)
	root.SetIn(stdin)
	root.SetOut(stdout)
	root.SetErr(stderr)
	err := root.Execute()
	if err == nil {
		return 0
	}
	fmt.Fprintln(stderr, "weir:", err)
	if errors.As(err, new(usageError)) {
		return 2
	}
	return 1
}

func writeJSON(w io.Writer, value any) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}
