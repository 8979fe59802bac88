package cli

import (
	"cmp"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/replay"
)

func init() { register(newReplayCommand) }

func newReplayCommand() *cobra.Command {
	var policyFlags policyFlags
	var to []string
	var selection replay.Selection
	var asJSON bool
	var top int
	cmd := &cobra.Command{
		Use:   "replay FILE",
		Short: "Show what a policy would do to a packet capture",
		Long: `Run a pcap or pcapng file, gzipped or not, through the real limiter on the
capture's own clock, and report what each rule would drop and from whom. FILE may
be - for standard input. Nothing is attached or changed, but loading the limiter
needs root.

Every packet is judged, in both directions, unless --to names the host. With no
--rate or -f, the policy is the configured one, or else the built-in one.`,
		Example: `  weir replay monday.pcap -f policy.yaml --to 192.0.2.10
  tcpdump -w - -c 100000 | weir replay - --rate 1000/s`,
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			switch {
			case len(args) != 1:
				return usagef("replay takes one capture file, or - for standard input; mergecap joins several")
			case args[0] == "-" && policyFlags.file == "-":
				return usagef("the capture and the policy cannot both come from standard input")
			case top < 0:
				return usagef("--top cannot be negative")
			}
			if selection.To, err = parseDestinations(to); err != nil {
				return err
			}
			config, err := policyFlags.load(cmd)
			if err == nil && config.Policy == nil {
				config, err = policyFlags.loadDefault(cmd)
			}
			if err != nil {
				return err
			}
			input, err := openCapture(cmd, args[0])
			if err != nil {
				return err
			}
			report, err := replay.Run(input, config, selection, top)
			input.close()
			return writeReplay(cmd, input, report, err, asJSON)
		},
	}
	policyFlags.add(cmd)
	addDestinationFlag(cmd, &to)
	flags := cmd.Flags()
	flags.BoolVar(&selection.NoConnections, "no-connections", false, "give replies and open connections no second chance")
	flags.IntVar(&top, "top", 10, "list `N` sources for each rule")
	flags.BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

// writeReplay prints as much as there is, and then returns what ended the replay early.
func writeReplay(cmd *cobra.Command, input *captureInput, report *replay.Report, ended error, asJSON bool) (err error) {
	if report == nil {
		return ended
	}
	partial, ended := input.explain(cmd, ended)
	if partial {
		ended = fmt.Errorf("%w; the result covers the packets so far", ended)
	} else if ended != nil {
		return ended
	}
	input.warnOfSkipped(cmd, &report.Capture)
	if asJSON {
		err = writeJSON(cmd.OutOrStdout(), report)
	} else {
		err = report.Write(cmd.OutOrStdout())
	}
	for _, note := range report.Capture.Notes() {
		sayf(cmd, "note: %s", note)
	}
	return cmp.Or(err, ended)
}
