// Package replay runs a capture through the real data path, on the capture's clock.
package replay

import (
	"errors"
	"io"
	"net/netip"

	"github.com/weir-xdp/weir/internal/capture"
	"github.com/weir-xdp/weir/pkg/loader"
)

const (
	batchPackets = 4096
	batches      = 4
)

// batch is packets on their way from the reader to the kernel.
type batch struct {
	packets []loader.Packet
	origins []origin
	data    []byte
	reading Reading // up to its last packet
	err     error   // what ended the capture, in the last batch
}

// origin is what the report needs of a packet besides its judgement.
type origin struct {
	addr  netip.Addr
	mac   [6]byte
	bytes uint32
}

func (b *batch) fill(arrivals *Arrivals) {
	b.packets, b.origins, b.data = b.packets[:0], b.origins[:0], b.data[:0]
	var arrival Arrival
	for len(b.packets) < batchPackets {
		if b.err = arrivals.Next(&arrival); b.err != nil {
			break
		}
		start := len(b.data)
		b.data = append(b.data, arrival.Data[:min(len(arrival.Data), loader.SimulatedBytes)]...)
		b.packets = append(b.packets, loader.Packet{
			Time: arrival.At, Data: b.data[start:], RawIP: arrival.RawIP, Length: arrival.Length, Connection: arrival.Connection,
		})
		b.origins = append(b.origins, origin{arrival.Src, arrival.MAC, uint32(arrival.Recorded)})
	}
	b.reading = arrivals.Reading
}

// Run judges a capture under a policy, and lists up to top sources for each rule. If the capture ends
// badly, it returns the report so far along with the error.
func Run(source capture.Source, config loader.Config, selection Selection, top int) (*Report, error) {
	simulator, err := loader.NewSimulator(config)
	if err != nil {
		return nil, err
	}
	defer simulator.Close()

	// One goroutine reads and decodes while this one is in the kernel.
	empty, full := make(chan *batch, batches), make(chan *batch, batches)
	defer close(empty)
	for range batches {
		empty <- &batch{data: make([]byte, 0, batchPackets*loader.SimulatedBytes)}
	}
	go func() {
		arrivals := NewArrivals(source, selection)
		for b := range empty {
			b.fill(arrivals)
			ended := b.err != nil
			if full <- b; ended {
				return
			}
		}
	}()

	tally := newTally(simulator.Limiter)
	var judgements []loader.Judgement
	var reading Reading
	var ended error
	for ended == nil {
		b := <-full
		if judgements, err = simulator.Run(judgements[:0], b.packets...); err != nil {
			return nil, err
		}
		for i := range judgements {
			tally.add(&judgements[i], &b.origins[i])
		}
		reading, ended = b.reading, b.err
		empty <- b
	}
	report, err := tally.report(top)
	if err != nil {
		return nil, err
	}
	report.Policy, report.Capture = config.Origin, reading
	report.describe(selection)
	if report.Complete = errors.Is(ended, io.EOF); report.Complete {
		return report, nil
	}
	return report, ended
}
