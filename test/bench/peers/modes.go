package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/test/rig"
)

const (
	sample             = 500 * time.Millisecond
	noWeir loader.Mode = "without weir"
)

type modeResult struct {
	Mode       loader.Mode `json:"mode"`
	CardSpeed  float64     `json:"card_bits_per_second"`
	UpperSpeed float64     `json:"upper_device_bits_per_second"`
	// ChargedShare is the packets counted on an upper device, over the segments sent.
	ChargedShare float64 `json:"upper_device_share_of_segments_charged"`
	// FloodCost is the time to send a packet and have it dropped, by a socket if not by weir.
	FloodCost float64 `json:"flood_packet_ns"`
}

func compareModes(ctx context.Context, rounds int) ([]modeResult, error) {
	modes := append([]loader.Mode{noWeir}, rig.Modes...)
	samples := make([][]modeResult, len(modes))
	for range rounds {
		for i, mode := range modes {
			result, err := measureMode(ctx, mode)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", mode, err)
			}
			samples[i] = append(samples[i], result)
		}
	}
	results := make([]modeResult, len(modes))
	for i, mode := range modes {
		median := func(field func(modeResult) float64) float64 {
			values := make([]float64, rounds)
			for round, result := range samples[i] {
				values[round] = field(result)
			}
			slices.Sort(values)
			return values[rounds/2]
		}
		results[i] = modeResult{
			Mode:         mode,
			CardSpeed:    median(func(r modeResult) float64 { return r.CardSpeed }),
			UpperSpeed:   median(func(r modeResult) float64 { return r.UpperSpeed }),
			ChargedShare: median(func(r modeResult) float64 { return r.ChargedShare }),
			FloodCost:    median(func(r modeResult) float64 { return r.FloodCost }),
		}
	}
	return results, nil
}

func asOnACard(_ context.Context, pair *testbed.Pair) error { return rig.MergeOnArrival(pair) }

func measureMode(ctx context.Context, mode loader.Mode) (modeResult, error) {
	with := func(text string, steps ...setUp) []setUp {
		if mode == noWeir {
			return steps
		}
		return append(steps, weir(mode, text))
	}
	var r modeResult
	err := errors.Join(
		withPair(ctx, func(pair *testbed.Pair) (err error) {
			r.CardSpeed, _, err = upload(pair)
			return err
		}, with(policy.BuiltinText, asOnACard)...),
		withPair(ctx, func(pair *testbed.Pair) (err error) {
			var segments uint32
			if r.UpperSpeed, segments, err = upload(pair); err != nil || mode == noWeir {
				return err
			}
			counted, err := rig.Snapshot(pair.Host.Namespace)
			if err == nil {
				r.ChargedShare = float64(counted.Passed.Packets+counted.Dropped.Packets) / float64(segments)
			}
			return err
		}, with(policy.BuiltinText)...),
		withPair(ctx, func(pair *testbed.Pair) (err error) {
			r.FloodCost, err = floodCost(ctx, pair)
			return err
		}, with(rig.OneRule(perSource), asOnACard)...),
	)
	return r, err
}

// upload returns the speed of bulk TCP into the host, and the segments that it took.
func upload(pair *testbed.Pair) (speed float64, segments uint32, err error) {
	client, server, err := rig.Connect(pair.Client.Namespace, pair.Host.Namespace, netip.AddrPortFrom(pair.Host.IPv4, 80))
	if err != nil {
		return 0, 0, err
	}
	defer client.Close()
	defer server.Close()
	speed = rig.Transfer(client, server, sample)
	info, err := rig.TCPInfo(client)
	if err != nil {
		return 0, 0, err
	}
	return speed, info.Segs_out, nil
}

// floodCost returns the nanoseconds that a packet of a flood takes. A veth receives on the CPU that sends.
func floodCost(ctx context.Context, pair *testbed.Pair) (float64, error) {
	sink, err := pair.Host.NewSink(frame.DefaultPort)
	if err != nil {
		return 0, err
	}
	defer sink.Close()
	sent, err := pair.Run(ctx, testbed.Stream{Sources: testbed.One(flooder), Duration: sample, CPU: testbed.OnCPU(0)})
	return float64(sent[0].Span()) / float64(sent[0].Sent), err
}
