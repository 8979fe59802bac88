package cli

import (
	"encoding/json"
	"errors"
	"io"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/internal/top"
	"github.com/weir-xdp/weir/pkg/policy"
)

func init() { register(newTopCommand) }

func newTopCommand() *cobra.Command {
	const (
		leastInterval = 200 * time.Millisecond
		printedRows   = 20
		mostRows      = 1000
	)
	var once, asJSON, follow bool
	var every, order string
	var query top.Query
	cmd := &cobra.Command{
		Use:   "top",
		Short: "Watch the heaviest sources and subnets",
		Long: `Show what passes and what is dropped, by rule, source and subnet.

A source is "empty" if it is refused and its bucket never recovers, "bursts" if
it recovers in between, and "crowded" if a limit that it shares refuses it.
Without a terminal, or with --json, top measures one interval and prints it.`,
		Example: `  weir top
  weir top --once --sort dropped --filter 203.0.113.0/24
  weir top --json --follow`,
		Args: noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			interval, err := policy.ParseDuration(every)
			query.Order = top.Order(order)
			switch {
			case err != nil:
				return usagef("--interval: %w", err)
			case interval < leastInterval:
				return usagef("--interval must be at least %v", leastInterval)
			case !slices.Contains(top.Orders, query.Order):
				return usagef("--sort takes offered, dropped, bytes or address, not %q", order)
			case query.Rows < 1 || query.Rows > mostRows:
				return usagef("--rows must be from 1 to %d", mostRows)
			case once && follow:
				return usagef("--once and --follow contradict each other; use one of them")
			}
			out := cmd.OutOrStdout()
			if !once && !asJSON && !follow && render.IsTerminal(out) {
				if !cmd.Flags().Changed("rows") {
					query.Rows = 100 // to scroll through
				}
				return top.Run(cmd.Context(), query, interval, out)
			}
			shown := false
			err = top.Each(cmd.Context(), query, interval, func(frame *top.Frame) (bool, error) {
				shown = true
				return follow, writeFrame(out, frame, asJSON, follow)
			})
			if err == nil && !shown && !follow {
				return errors.New("interrupted before an interval had ended")
			}
			return err
		},
	}
	flags := cmd.Flags()
	flags.BoolVar(&once, "once", false, "measure one interval, print it and exit")
	flags.BoolVar(&asJSON, "json", false, "print JSON")
	flags.BoolVar(&follow, "follow", false, "print every interval; with --json, one a line")
	flags.StringVar(&every, "interval", "1s", "measure over `SPAN`")
	flags.StringVar(&order, "sort", string(top.ByOffered), "sort by `ORDER`: offered, dropped, bytes or address")
	flags.StringVar(&query.Filter, "filter", "", "show only an address, a prefix, or rules with `TEXT` in their name")
	flags.IntVarP(&query.Rows, "rows", "n", printedRows, "list `N` sources and N subnets")
	return cmd
}

func writeFrame(out io.Writer, frame *top.Frame, asJSON, follow bool) error {
	switch {
	case asJSON && follow:
		return json.NewEncoder(out).Encode(frame)
	case asJSON:
		return writeJSON(out, frame)
	}
	text := top.Text(frame, render.PaletteFor(out))
	if follow {
		text += "\n"
	}
	_, err := io.WriteString(out, text)
	return err
}
