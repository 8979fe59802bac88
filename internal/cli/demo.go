package cli

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/demo"
)

func init() { register(newDemoCommand) }

func newDemoCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "demo",
		Short: "Flood a throwaway host, without weir and with it",
		Long: `Send short real floods between two throwaway network namespaces, beside
well-behaved clients, without weir and then with it, and show what gets through.

The demo takes about 15 seconds and needs root. It touches none of this host's
interfaces and leaves nothing behind, also after Ctrl-C.`,
		Args: noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			err := demo.Run(cmd.Context(), cmd.OutOrStdout())
			if err != nil && cmd.Context().Err() != nil {
				return errors.New("the demo was interrupted, and has left nothing behind")
			}
			return err
		},
	}
}
