package cli

import (
	"cmp"
	"context"
	"errors"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/capture"
	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
)

func init() { register(newCaptureCommand) }

type captureFlags struct {
	path, rule, from, rate, span string
	bytes                        int
	count                        uint64
}

func newCaptureCommand() *cobra.Command {
	var f captureFlags
	cmd := &cobra.Command{
		Use:   "capture -w FILE",
		Short: "Record dropped packets as pcapng",
		Long: `Record the packets that weir drops, or would drop while observing, which
tcpdump cannot see. Each has the kernel's time, and a comment with its verdict,
reason and rule. Only the file's owner can read it.`,
		Example: `  weir capture -w drops.pcapng --for 30s
  weir capture -w - --rule dns | tshark -r - -T fields -e ip.src -e frame.comment`,
		Args: noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd) },
	}
	flags := cmd.Flags()
	flags.StringVarP(&f.path, "write", "w", "", "write to `FILE`, or - for standard output")
	flags.StringVar(&f.rule, "rule", "", "keep only what the rule `NAME` refuses")
	flags.StringVar(&f.from, "from", "", "keep only packets from an `ADDRESS` or prefix")
	flags.StringVar(&f.rate, "max-rate", "10k/s", "record at most `RATE` packets, and count the rest")
	flags.StringVar(&f.span, "for", "", "stop after `SPAN`, such as 30s")
	flags.Uint64VarP(&f.count, "count", "c", 0, "stop after `N` packets")
	flags.IntVarP(&f.bytes, "snaplen", "s", loader.MaxCapturedBytes, "keep the first `N` bytes of each packet")
	return cmd
}

func (f *captureFlags) options(cmd *cobra.Command) (options loader.CaptureOptions, err error) {
	const leastBytes = 14
	switch {
	case f.path == "":
		return options, usagef("capture needs -w FILE, or -w - for standard output")
	case f.path == "-" && render.IsTerminal(cmd.OutOrStdout()):
		return options, usagef("pcapng is not for a terminal; use -w FILE, or add | tshark -r -")
	case f.bytes < leastBytes || f.bytes > loader.MaxCapturedBytes:
		return options, usagef("--snaplen must be from %d to %d", leastBytes, loader.MaxCapturedBytes)
	}
	options = loader.CaptureOptions{Rule: f.rule, Bytes: f.bytes}
	if options.Rate, err = policy.ParseRate(f.rate); err != nil {
		return options, usagef("--max-rate: %w", err)
	}
	if cmd.Flags().Changed("from") {
		entry, err := policy.ParseEntry(f.from)
		if err != nil {
			return options, usagef("--from: %w", err)
		}
		prefixes := entry.Prefixes()
		if len(prefixes) > 1 {
			return options, usagef("--from takes one address or prefix, and %s is %d prefixes", entry, len(prefixes))
		}
		options.From = prefixes[0]
	}
	return options, nil
}

func (f *captureFlags) run(cmd *cobra.Command) error {
	options, err := f.options(cmd)
	if err != nil {
		return err
	}
	ctx := cmd.Context()
	var span time.Duration
	if cmd.Flags().Changed("for") {
		if span, err = policy.ParseDuration(f.span); err != nil {
			return usagef("--for: %w", err)
		}
	}
	// The capture starts first, so that one that cannot start leaves the file as it was.
	running, err := loader.StartCapture(options)
	if err != nil {
		return err
	}
	defer running.Close()
	out, finish := cmd.OutOrStdout(), func() error { return nil }
	if f.path != "-" {
		file, err := capture.Create(f.path)
		if err != nil {
			return err
		}
		out, finish = file, file.Close
	}
	if span > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, span)
		defer cancel()
	}
	signal.Ignore(syscall.SIGPIPE) // a reader that has seen enough is an ordinary end

	sayf(cmd, "capturing up to %s refused packets; Ctrl-C stops", options.Rate)
	tally, err := capture.Record(ctx, running, out, f.count)
	summary := render.Counted(tally.Written, "packet", "packets") + " captured, " + render.Count(tally.Lost) + " lost"
	if tally.Lost > 0 {
		summary += " to --max-rate or a slow reader"
	}
	sayf(cmd, "%s", summary)
	if errors.Is(err, syscall.EPIPE) {
		err = nil
	}
	return cmp.Or(err, finish())
}
