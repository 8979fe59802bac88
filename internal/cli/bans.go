package cli

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/fleet"
	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
)

func init() { register(newBansCommand) }

func newBansCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "bans",
		Short: "List the bans, automatic ones included",
		Long: `List the bans in force, in order of address: the operator's, then the automatic
ones. An automatic ban names its rule, and drops only what that rule matches.

When weir is not attached, bans lists the saved ones that attach will restore.`,
		Example: `  weir bans
  weir bans --json | jq -r '.[] | select(.rule) | .prefix'`,
		Args:   noArguments,
		PreRun: dieOnInterrupt,
		RunE: func(cmd *cobra.Command, _ []string) error {
			bans, err := readAllBans(cmd)
			switch {
			case err != nil:
				return err
			case asJSON:
				return writeBansJSON(cmd.OutOrStdout(), bans)
			case len(bans) == 0:
				sayf(cmd, "no bans")
				return nil
			}
			return writeBansTable(cmd.OutOrStdout(), bans, time.Now())
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print a JSON array, one ban a line")
	return cmd
}

func readAllBans(cmd *cobra.Command) ([]loader.Ban, error) {
	running, err := loader.Open()
	if errors.Is(err, loader.ErrNotAttached) {
		sayf(cmd, "%v, so no ban is in force", err)
		store, err := storeInUse(cmd, nil)
		if err != nil {
			return nil, err
		}
		saved, err := loadSavedBans(store)
		slices.SortFunc(saved, compareBans)
		return saved, err
	} else if err != nil {
		return nil, err
	}
	defer running.Close()
	manual, err := running.Bans()
	if err != nil {
		return nil, err
	}
	automatic, err := running.AutoBans()
	return append(manual, automatic...), err
}

func writeBansJSON(w io.Writer, bans []loader.Ban) error {
	out := bufio.NewWriter(w)
	fmt.Fprint(out, "[")
	separator := "\n  "
	for i := range bans {
		line, err := json.Marshal(&bans[i])
		if err != nil {
			return err
		}
		if _, err := fmt.Fprintf(out, "%s%s", separator, line); err != nil {
			return err
		}
		separator = ",\n  "
	}
	if len(bans) > 0 {
		fmt.Fprintln(out)
	}
	fmt.Fprintln(out, "]")
	return out.Flush()
}

func writeBansTable(w io.Writer, bans []loader.Ban, now time.Time) error {
	rows := func(yield func([]string) bool) {
		row := make([]string, 5)
		var last loader.Ban
		for i, ban := range bans {
			row[0] = banTarget(ban.Prefix)
			// Bans that were made together differ only in their prefix.
			if ban.Prefix = last.Prefix; i == 0 || ban != last {
				last = ban
				row[1], row[2], row[3], row[4] = render.Duration(now.Sub(ban.Since))+" ago", "never", "operator", policy.Printable(ban.Reason)
				if !ban.Until.IsZero() {
					row[2] = "in " + render.Duration(ban.Until.Sub(now))
				}
				if ban.Rule != "" {
					row[3] = "rule " + policy.Printable(ban.Rule)
				} else if fleet.Owns(ban.Reason) {
					row[3] = "fleet"
				}
			}
			if !yield(row) {
				return
			}
		}
	}
	return render.NewTable("ADDRESS", "BANNED", "ENDS", "BY", "REASON").Stream(w, rows)
}
