// Command peers compares weir on the wire with nftables and iptables hashlimit, and its modes with
// each other. It needs root, and uses only namespaces of its own.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"os"
	"runtime"
	"time"

	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/test/rig"
)

type report struct {
	Limiters []limiterResult `json:"limiters,omitempty"`
	Modes    []modeResult    `json:"modes,omitempty"`
}

func main() {
	asJSON := flag.Bool("json", false, "print JSON instead of Markdown")
	only := flag.String("only", "", "measure one table: limiters or modes")
	flood := flag.Duration("flood", 3*time.Second, "length of each flood in the table of limiters")
	rounds := flag.Int("rounds", 5, "alternating rounds in the table of modes")
	flag.Parse()
	if flag.NArg() > 0 || *flood <= 0 || *rounds < 1 || *only != "" && *only != "limiters" && *only != "modes" {
		flag.Usage()
		os.Exit(2)
	}
	// Floods hold a thread each. With spare ones, the kernel keeps the regulars on time beside them.
	runtime.GOMAXPROCS(runtime.NumCPU() + 4)

	var r report
	err := loader.Preflight()
	if err == nil && *only != "modes" {
		r.Limiters, err = compareLimiters(context.Background(), *flood)
	}
	if err == nil && *only != "limiters" {
		r.Modes, err = compareModes(context.Background(), *rounds)
	}
	if err == nil && *asJSON {
		err = json.NewEncoder(os.Stdout).Encode(r)
	} else if err == nil {
		r.print(os.Stdout)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "peers:", err)
		os.Exit(1)
	}
}

func (r report) print(w io.Writer) {
	if r.Limiters != nil {
		fmt.Fprintf(w, "Limit %d/s a source, burst %d; %d regulars at %d packets a second each.\n\n", sourceRate, sourceBurst, regulars, regularRate)
		fmt.Fprintln(w, "| Limiter | One source from two CPUs, share of its allowance | Forged flood, Mpps | Let in | Regulars' packets delivered |")
		fmt.Fprintln(w, "|---|---|---|---|---|")
		for _, l := range r.Limiters {
			fmt.Fprintf(w, "| %s | %.2f | %.2f | %.1f%% | %.1f%% |\n",
				l.Name, l.AllowanceShare, l.ForgedRate/1e6, 100*l.ForgedShare, 100*l.RegularShare)
		}
		fmt.Fprintln(w)
	}
	if r.Modes != nil {
		fmt.Fprint(w, "Medians on a veth pair, sender included. A card gets wire-sized packets and merges them itself; "+
			"an upper device, such as a bridge or VLAN, gets them merged.\n\n")
		fmt.Fprintln(w, "| Mode | Bulk TCP as on a card, Gbit/s | As on an upper device | Segments charged there | A flood packet, ns |")
		fmt.Fprintln(w, "|---|---|---|---|---|")
		bare := r.Modes[0]
		for _, m := range r.Modes {
			fmt.Fprintf(w, "| %s | %.1f (%.2f×) | %.1f (%.2f×) | %.0f%% | %.0f |\n", m.Mode,
				m.CardSpeed/1e9, m.CardSpeed/bare.CardSpeed, m.UpperSpeed/1e9, m.UpperSpeed/bare.UpperSpeed, 100*m.ChargedShare, m.FloodCost)
		}
	}
}

// setUp prepares the host of a new pair.
type setUp func(context.Context, *testbed.Pair) error

// withPair measures on a pair of its own.
func withPair(ctx context.Context, measure func(*testbed.Pair) error, steps ...setUp) error {
	pair, err := testbed.NewPair(testbed.PairOptions{})
	if err != nil {
		return err
	}
	defer pair.Close()
	for _, step := range steps {
		if err := step(ctx, pair); err != nil {
			return err
		}
	}
	return measure(pair)
}

func weir(mode loader.Mode, text string) setUp {
	return func(_ context.Context, pair *testbed.Pair) error {
		parsed, _, err := policy.Parse("policy", []byte(text), policy.Options{})
		if err != nil {
			return err
		}
		return rig.Edit(pair.Host.Namespace, func(e *loader.Editor) error {
			_, err := e.Attach([]string{pair.Host.Name}, mode, loader.Config{Policy: parsed})
			return err
		})
	}
}
