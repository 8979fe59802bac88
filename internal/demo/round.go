package demo

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
)

const redrawEvery = 100 * time.Millisecond

// round is one flood against a new host.
type round struct {
	label  string
	limits string        // the keys of a policy rule; empty for no weir
	calm   time.Duration // how long the clients are alone first, which makes them regulars
}

// flow counts packets at both ends: as the sender's socket took them, and at the host's socket.
type flow struct{ sent, received uint64 }

type tally struct{ flood, clients flow }

func (r round) policy() string { return "rules: [{name: all, " + r.limits + "}]" }

func (r round) play(ctx context.Context, flood testbed.Sources, screen *screen) (tally, error) {
	pair, err := testbed.NewPair(testbed.PairOptions{})
	if err != nil {
		return tally{}, err
	}
	defer pair.Close()
	if r.limits != "" {
		if err := r.protect(pair.Host); err != nil {
			return tally{}, err
		}
	}
	if r.calm > 0 {
		screen.note(r.label, "the clients come first, so weir gets to know them...")
		if _, err := pair.Run(ctx, testbed.Clients(testbed.Regulars4, clients, clientRate, r.calm)); err != nil {
			return tally{}, err
		}
	}
	return measure(ctx, pair, flood, func(sofar tally) { screen.progress(r.label, sofar) })
}

// protect attaches weir, which then lasts as long as the host's device.
func (r round) protect(host testbed.End) error {
	limits, _, err := policy.Parse("the demo's policy", []byte(r.policy()), policy.Options{})
	if err != nil {
		return err
	}
	return host.Do(func() error {
		editor, err := loader.Edit()
		if err != nil {
			return err
		}
		defer editor.Close()
		_, err = editor.Attach([]string{host.Name}, loader.Auto, loader.Config{Policy: limits, Origin: "the demo"})
		return err
	})
}

// measure sends the flood beside the clients, and reports the counts as they grow.
func measure(ctx context.Context, pair *testbed.Pair, flood testbed.Sources, report func(tally)) (tally, error) {
	sink, err := pair.Host.NewSink(frame.DefaultPort, testbed.Regulars4)
	if err != nil {
		return tally{}, err
	}
	defer sink.Close()
	var floodSent, clientsSent atomic.Uint64
	read := func() (tally, error) {
		received, err := sink.Counts()
		return tally{
			flood:   flow{floodSent.Load(), received[testbed.Others]},
			clients: flow{clientsSent.Load(), received[testbed.Regulars4]},
		}, err
	}

	regulars := testbed.Clients(testbed.Regulars4, clients, clientRate, floodTime)
	regulars.Progress = &clientsSent
	done := make(chan error)
	go func() {
		_, err := pair.Run(ctx, regulars, testbed.Stream{Sources: flood, Duration: floodTime, Progress: &floodSent})
		done <- err
	}()
	for {
		select {
		case <-time.After(redrawEvery):
			if sofar, err := read(); err == nil { // the last reading reports a lasting error
				report(sofar)
			}
		case err := <-done:
			if err == nil {
				err = pair.Settle()
			}
			if err != nil {
				return tally{}, err
			}
			return read()
		}
	}
}
