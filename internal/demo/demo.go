// Package demo floods a throwaway host, without weir and with it, and shows what gets through.
package demo

import (
	"context"
	"fmt"
	"io"
	"net/netip"
	"time"

	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/pkg/loader"
)

const (
	clients    = 500
	clientRate = 4 // packets a second each
	floodTime  = 2500 * time.Millisecond

	perSource = "per_source: {rate: 1000/s}"
	total     = "total: {rate: 20k/s}"
)

// act is one kind of flood, met in several ways.
type act struct {
	title  string
	flood  testbed.Sources
	rounds []round
}

var acts = []act{
	{
		title: "A flood from one address",
		flood: testbed.One(netip.MustParseAddr("203.0.113.66")),
		rounds: []round{
			{label: "without weir"},
			{label: "weir: 1000/s a source", limits: perSource},
		},
	},
	{
		title: "A flood with a new forged address on every packet",
		flood: testbed.Scatter(testbed.Forged4),
		rounds: []round{
			{label: "without weir"},
			{label: "weir: 1000/s a source", limits: perSource},
			{label: "and 20k/s in total", limits: perSource + ", " + total, calm: 2500 * time.Millisecond},
		},
	},
}

const opening = `Two throwaway network namespaces, joined by a veth pair. This machine's own
network is not touched. In each round one core floods the host for %v,
while %d clients each send it %d packets a second.
`

const closing = `
A limit for each source cannot see a flood that never repeats an address.
A total caps it, and goes first to the clients that were there before it.
Each limit also allows a burst of one second. The last round's policy was:

  %s

The namespaces are gone. To see what weir would drop here, without dropping it:

  sudo weir attach IFACE --observe
`

// Run plays the demo, which takes about 15 seconds. Figures update in place if stdout is a terminal.
// Cancelling ctx ends it at once with the context's error. It leaves nothing behind either way.
func Run(ctx context.Context, stdout io.Writer) error {
	if err := loader.Preflight(); err != nil {
		return err
	}
	screen := newScreen(stdout)
	screen.printf(opening, floodTime, clients, clientRate)
	var last round
	for _, act := range acts {
		screen.heading(act.title)
		for _, last = range act.rounds {
			result, err := last.play(ctx, act.flood, screen)
			if err != nil {
				screen.clear()
				return err
			}
			screen.result(last.label, result)
			if screen.err != nil {
				return fmt.Errorf("write the demo's output: %w", screen.err)
			}
		}
	}
	screen.printf(closing, last.policy())
	return screen.err
}
