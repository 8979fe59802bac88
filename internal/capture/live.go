package capture

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"time"

	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/pkg/stats"
)

// Live yields the packets of live interfaces, whether weir is attached or not. A packet socket gives
// both directions. What weir drops before that socket comes from the data path, so that a running
// policy does not hide the demand that it refuses.
type Live struct {
	// Interfaces names what is watched.
	Interfaces []string
	// Blind says why the packets that weir drops are missing, if they are.
	Blind error

	ctx     context.Context
	tap     *tap
	indexes []int
	refused *loader.Capture
	pending *loader.Captured // read, and waiting for the socket's older packets
	next    Packet           // from the socket, if hasNext
	hasNext bool
	looked  time.Time // when the data path last had nothing
	ended   time.Time
}

// Listen watches until ctx ends. With no names, it watches the interfaces that weir protects, or
// else each one that has an address, apart from loopback.
func Listen(ctx context.Context, names []string) (*Live, error) {
	interfaces, err := chooseInterfaces(names)
	if err != nil {
		return nil, err
	}
	l := &Live{ctx: ctx}
	for _, chosen := range interfaces {
		l.Interfaces, l.indexes = append(l.Interfaces, chosen.Name), append(l.indexes, chosen.Index)
	}
	if l.tap, err = openTap(l.indexes); err != nil {
		return nil, err
	}
	l.refused, err = loader.StartCapture(loader.CaptureOptions{Bytes: tapBytes, Rate: policy.Rate{Tokens: 500_000, Per: time.Second}})
	if !errors.Is(err, loader.ErrNotAttached) {
		l.Blind = err
	}
	return l, nil
}

func chooseInterfaces(names []string) ([]net.Interface, error) {
	all, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	if len(names) == 0 {
		if limiter, err := loader.Open(); err == nil {
			for _, device := range limiter.Devices() {
				names = append(names, device.Name)
			}
			limiter.Close()
		}
	}
	chosen := slices.DeleteFunc(all, func(i net.Interface) bool {
		if len(names) > 0 {
			return !slices.Contains(names, i.Name)
		}
		return i.Flags&(net.FlagUp|net.FlagLoopback) != net.FlagUp || !hasRoutableAddress(&i)
	})
	for _, name := range names {
		if !slices.ContainsFunc(chosen, func(i net.Interface) bool { return i.Name == name }) {
			return nil, fmt.Errorf("there is no interface %q; ip link lists them", name)
		}
	}
	if len(chosen) == 0 {
		return nil, errors.New("no interface but loopback is up and has an address; name one with --interface")
	}
	return chosen, nil
}

func hasRoutableAddress(i *net.Interface) bool {
	addresses, _ := i.Addrs() // one that has just gone has none
	return slices.ContainsFunc(addresses, func(address net.Addr) bool {
		network, ok := address.(*net.IPNet)
		return ok && network.IP.IsGlobalUnicast()
	})
}

// Next waits for a packet. It merges its two sources in order of time.
func (l *Live) Next(packet *Packet) error {
	const settle = 3 * blockTimeout // by when the socket has handed over all that is older
	for {
		if l.ended.IsZero() && l.ctx.Err() != nil {
			l.ended = time.Now()
		}
		if !l.hasNext && l.tap.ready() {
			l.tap.take(&l.next)
			l.hasNext = true
		}
		if l.pending == nil && (!l.hasNext || l.next.Time.After(l.looked)) {
			l.readRefused()
		}
		switch refused := l.pending; {
		case refused != nil && (l.hasNext && refused.Time.Before(l.next.Time) || time.Since(refused.Time) > settle && !l.hasNext):
			*packet = Packet{Time: refused.Time, Data: refused.Data, RawIP: refused.Device.RawIP, Length: refused.Length, Recorded: refused.Length}
			l.pending = nil
		case l.hasNext:
			*packet, l.hasNext = l.next, false
		case !l.ended.IsZero() && time.Since(l.ended) > settle:
			return io.EOF
		default:
			l.tap.wait()
			continue
		}
		if !l.ended.IsZero() && packet.Time.After(l.ended) {
			return io.EOF
		}
		return nil
	}
}

// readRefused looks for a dropped packet that the socket did not see. In tc mode it sees them all.
// Packets from denied and banned sources are no demand to make room for.
func (l *Live) readRefused() {
	for l.refused != nil && l.Blind == nil {
		now := time.Now()
		packet, ok, err := l.refused.Next(0)
		if !ok {
			l.looked, l.Blind = now, err
			return
		}
		if packet.Verdict == stats.Dropped && packet.Reason != stats.Denied && packet.Reason != stats.Banned &&
			packet.Device.Mode != loader.TC && slices.Contains(l.indexes, packet.Device.Index) {
			l.pending = &packet
			return
		}
		if l.hasNext && packet.Time.After(l.next.Time) {
			l.looked = packet.Time
			return
		}
	}
}

// Close stops watching, and returns how many packets came too fast to be seen.
func (l *Live) Close() (missed uint64, err error) {
	missed, err = l.tap.lost()
	l.tap.close()
	if l.refused != nil {
		lost, lostErr := l.refused.Lost()
		missed, err = missed+lost, errors.Join(err, lostErr)
		l.refused.Close()
	}
	return missed, err
}
