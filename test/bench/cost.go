package main

import (
	"cmp"
	"errors"
	"io"
	"slices"
	"time"

	"github.com/cilium/ebpf"

	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/test/bench/driver"
	"github.com/weir-xdp/weir/test/rig"
)

// cost is a workload's result, in nanoseconds a packet.
type cost struct {
	workload
	other, weir float64
	ratio       float64 // other over weir
}

// limited is a throwaway host with weir attached, as a user would attach it.
type limited struct {
	pair    *testbed.Pair
	program *ebpf.Program
	sockets []io.Closer
}

func attach(p *policy.Policy, bans []loader.Ban) (*limited, error) {
	pair, err := testbed.NewPair(testbed.PairOptions{})
	if err != nil {
		return nil, err
	}
	host := &limited{pair: pair}
	err = rig.Edit(pair.Host.Namespace, func(editor *loader.Editor) error {
		if _, err := editor.Attach([]string{pair.Host.Name}, loader.Native, loader.Config{Policy: p}, bans...); err != nil {
			return err
		}
		return recordFleetUsage(editor)
	})
	link, linkErr := pair.Host.Link()
	if err = cmp.Or(err, linkErr); err == nil {
		host.program, err = ebpf.NewProgramFromID(ebpf.ProgramID(link.Attrs().Xdp.ProgId))
	}
	if err != nil {
		pair.Close()
		return nil, err
	}
	return host, nil
}

// recordFleetUsage has any fleet rule do the work that it does under weir serve.
func recordFleetUsage(editor *loader.Editor) error {
	running, err := editor.Running()
	if err != nil {
		return err
	}
	buckets, err := running.FleetBuckets()
	if err != nil {
		return err
	}
	return buckets.Lease(time.Hour)
}

// watch does to the data path what top does during a flood that fills a 10 Gbit/s link.
func (l *limited) watch() (stop func(), err error) {
	err = l.pair.Host.Do(func() error {
		running, err := loader.Open()
		if err != nil {
			return err
		}
		watch, err := running.Watch()
		if err != nil {
			running.Close()
			return err
		}
		watch.Expect(14.88e6)
		stop = func() { watch.Close(); running.Close() }
		return nil
	})
	return stop, err
}

func (l *limited) close() {
	for _, socket := range l.sockets {
		_ = socket.Close()
	}
	_ = l.program.Close()
	l.pair.Close()
}

// measure alternates an empty program, weir and its rival, and takes medians over the runs.
func measure(w workload, runs, packets int) (cost, error) {
	p := oneRule("")(w.rate)
	var bans []loader.Ban
	if w.policy != nil {
		p = w.policy()
	}
	if w.bans != nil {
		bans = w.bans()
	}
	host, err := attach(p, bans)
	if err != nil {
		return cost{}, err
	}
	defer host.close()
	if w.connections != nil {
		if err := host.pair.Host.Do(func() (err error) {
			host.sockets, err = openConnections(w.traffic.Sources, w.connections)
			return err
		}); err != nil {
			return cost{}, err
		}
	}
	if w.watched {
		stop, err := host.watch()
		if err != nil {
			return cost{}, err
		}
		defer stop()
	}
	d, err := driver.New(w.traffic, w.rate, host.pair.Host.Index)
	if err != nil {
		return cost{}, err
	}
	defer d.Close()
	rival, rivalDriver := d.Baseline(), d
	switch w.group {
	case features:
		plain, err := attach(oneRule("")(w.rate), nil)
		if err != nil {
			return cost{}, err
		}
		defer plain.close()
		rival = plain.program
	case scaling:
		alone := w.traffic
		alone.CPUs = 1
		if rivalDriver, err = driver.New(alone, w.rate, host.pair.Host.Index); err != nil {
			return cost{}, err
		}
		defer rivalDriver.Close()
		rival = host.program
	}

	net := func(d *driver.Driver, program *ebpf.Program) float64 {
		empty, emptyErr := d.Time(host.pair.Host.Namespace, d.Empty(), packets)
		whole, wholeErr := d.Time(host.pair.Host.Namespace, program, packets)
		err = errors.Join(err, emptyErr, wholeErr)
		return whole - empty
	}
	var others, weirs, ratios []float64
	for run := range runs + 1 {
		weir, other := net(d, host.program), net(rivalDriver, rival)
		if w.group == scaling {
			weir /= float64(w.traffic.CPUs)
		}
		if run > 0 { // the first fills the tables and drains the bursts
			weirs, others, ratios = append(weirs, weir), append(others, other), append(ratios, other/weir)
		}
	}
	return cost{w, median(others), median(weirs), median(ratios)}, err
}

func median(values []float64) float64 {
	slices.Sort(values)
	return values[len(values)/2]
}
