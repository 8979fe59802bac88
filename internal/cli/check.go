package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/pkg/policy"
)

func init() { register(newCheckCommand) }

func newCheckCommand() *cobra.Command {
	var flags policyFlags
	cmd := &cobra.Command{
		Use:   "check [-f FILE]",
		Short: "Validate a policy and explain it in plain words",
		Long: `Validate a policy and its lists, and explain it in plain words. check reports
every mistake at once, with its line and column, and warns of rules that can
never match. It needs no root and changes nothing.

With no --rate and no -f, it reads /etc/weir/policy.yaml.`,
		Example: `  weir check -f policy.yaml
  weir check --rate 5/10s --burst 20`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) > 0 {
				return usagef("check takes no arguments; for a file, use -f %q", args[0])
			}
			return nil
		},
		PreRun: dieOnInterrupt,
		RunE: func(cmd *cobra.Command, _ []string) error {
			config, err := flags.load(cmd)
			if err == nil && config.Policy == nil {
				config, err = flags.loadConfigured(cmd)
			}
			if err != nil {
				return err
			}
			if _, err := fmt.Fprint(cmd.OutOrStdout(), config.Policy.Explain()); err != nil {
				return err
			}
			if lacksTotal(config.Policy) {
				sayf(cmd, "note: %s", noTotalAdvice)
			}
			sayf(cmd, "%s is valid", policy.Printable(config.Origin))
			return nil
		},
	}
	flags.add(cmd)
	return cmd
}
