package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/capture"
	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/internal/replay"
	"github.com/weir-xdp/weir/internal/suggest"
	"github.com/weir-xdp/weir/pkg/policy"
)

func init() { register(newSuggestCommand) }

func newSuggestCommand() *cobra.Command {
	var span string
	var to, interfaces []string
	cmd := &cobra.Command{
		Use:   "suggest [FILE | --for SPAN]",
		Short: "Fit a policy to a packet capture or to live traffic",
		Long: `Print a commented policy with room to spare for each busy service, and name the
outliers that it would limit. FILE is a pcap or pcapng capture, or - for standard
input, and needs no root. --for watches live traffic instead, whether weir is
attached or not, and changes nothing.`,
		Example: `  weir suggest --for 5m > policy.yaml
  weir suggest monday.pcap --to 192.0.2.10 > policy.yaml`,
		RunE: func(cmd *cobra.Command, args []string) error {
			destinations, err := parseDestinations(to)
			live := cmd.Flags().Changed("for")
			switch {
			case err != nil:
				return err
			case live && len(args) == 0:
				watch, err := policy.ParseDuration(span)
				if err != nil {
					return usagef("--for: %w", err)
				}
				return suggestLive(cmd, watch, interfaces, replay.Selection{To: destinations, Incoming: true})
			case live || len(args) != 1:
				return usagef("suggest takes either one capture file or --for, as in --for 5m")
			case len(interfaces) > 0:
				return usagef("--interface is for live traffic; use --to with a capture")
			}
			return suggestFromFile(cmd, args[0], replay.Selection{To: destinations})
		},
	}
	addDestinationFlag(cmd, &to)
	cmd.Flags().StringVar(&span, "for", "", "watch live traffic for `SPAN`, such as 5m")
	cmd.Flags().StringSliceVarP(&interfaces, "interface", "i", nil, "watch these `INTERFACES` (default: the protected ones, or all with an address)")
	return cmd
}

func suggestFromFile(cmd *cobra.Command, path string, selection replay.Selection) error {
	input, err := openCapture(cmd, path)
	if err != nil {
		return err
	}
	survey, ended := suggest.Measure(input, selection)
	input.close()
	var caveats []string
	partial, ended := input.explain(cmd, ended)
	if partial {
		caveats = append(caveats, "Not all of it was read: "+ended.Error()+".")
		ended = fmt.Errorf("%w; the policy fits the packets so far", ended)
	} else if ended != nil {
		return ended
	}
	input.warnOfSkipped(cmd, &survey.Reading)
	if survey.Cut > (survey.Packets-survey.Skipped)/100 {
		return fmt.Errorf("%s cuts %s short within the headers, so their services are unknown; capture with -s 128 or more",
			input.name, render.Counted(survey.Cut, "packet", "packets"))
	}
	return cmp.Or(writeSuggestion(cmd, survey, input.name, caveats), ended)
}

func suggestLive(cmd *cobra.Command, span time.Duration, interfaces []string, selection replay.Selection) error {
	ctx, cancel := context.WithCancel(cmd.Context())
	defer cancel()
	live, err := capture.Listen(ctx, interfaces)
	if err != nil {
		return err
	}
	defer time.AfterFunc(span, cancel).Stop()
	origin := "live traffic on " + render.List(live.Interfaces)
	sayf(cmd, "watching %s for %s; Ctrl-C ends it early", origin, render.Duration(span))
	survey, err := suggest.Measure(live, selection)
	missed, closeErr := live.Close()
	if err := cmp.Or(err, closeErr); err != nil {
		return err
	}
	var caveats []string
	if missed > 0 {
		caveats = append(caveats, render.Counted(missed, "packet", "packets")+" came too fast to be measured, so the limits may be too low.")
	}
	if live.Blind != nil {
		caveats = append(caveats, fmt.Sprintf("Packets that weir dropped are missing, so the limits may be too low: %v.", live.Blind))
	}
	for _, caveat := range caveats {
		warnf(cmd, "%s", caveat)
	}
	return writeSuggestion(cmd, survey, origin, caveats)
}

func writeSuggestion(cmd *cobra.Command, survey *suggest.Survey, origin string, caveats []string) error {
	if survey.Packets == survey.Skipped {
		return errors.New("no packet arrived in " + origin + ", so there is nothing to fit a policy to")
	}
	_, err := io.WriteString(cmd.OutOrStdout(), survey.Policy(origin, caveats...))
	return err
}
