package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
)

func init() { register(newShowCommand) }

func newShowCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "show",
		Short: "Print the running policy, as a file that apply accepts",
		Long: `Print the running policy, as a file that apply accepts. It comes from the
kernel, so it needs no file. Lists from files appear by their paths, and apply
reads those files afresh.`,
		Example: `  weir show > policy.yaml`,
		Args:    noArguments,
		PreRun:  dieOnInterrupt,
		RunE:    func(cmd *cobra.Command, _ []string) error { return runShow(cmd) },
	}
}

func runShow(cmd *cobra.Command) error {
	running, err := loader.Open()
	if err != nil {
		return adviseAttach(err)
	}
	defer running.Close()
	var text []byte
	err = running.WithLists(func(p *policy.Policy) error {
		text = p.Format()
		return nil
	})
	if err != nil {
		return err
	}
	if running.Outline().Observe {
		warnf(cmd, observingAdvice)
	}
	if left, pending := running.Trial(); pending {
		warnf(cmd, "this policy rolls back in %s unless you run: weir confirm", render.Duration(left))
	}
	if _, err := cmd.OutOrStdout().Write(text); err != nil {
		return fmt.Errorf("print the policy: %w", err)
	}
	return nil
}
