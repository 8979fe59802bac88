package cli

import (
	"errors"
	"time"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/stats"
)

func init() { register(newStatusCommand) }

func newStatusCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "status", RunE: func(cmd *cobra.Command, _ []string) error {
		limiter, err := loader.Open()
		if errors.Is(err, loader.ErrNotAttached) {
			return writeJSON(cmd.OutOrStdout(), stats.Snapshot{})
		} else if err != nil {
			return err
		}
		defer limiter.Close()
		snapshot, err := limiter.Snapshot()
		if err != nil {
			return err
		}
		return writeJSON(cmd.OutOrStdout(), snapshot)
	}}
	cmd.Flags().Bool("json", false, "print JSON")
	cmd.Flags().Duration("sample", time.Second/4, "measure rates over this long")
	return cmd
}
