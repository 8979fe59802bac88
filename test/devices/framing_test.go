package devices_test

import (
	"encoding/binary"
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/test/rig"
)

const macBytes, ethernetBytes = 12, 14

func pppoe(plain []byte) []byte {
	packet, protocol := plain[ethernetBytes:], byte(0x21)
	if packet[0]>>4 == 6 {
		protocol = 0x57
	}
	session := binary.BigEndian.AppendUint16([]byte{0x88, 0x64, 0x11, 0, 0, 1}, uint16(2+len(packet)))
	return slices.Concat(plain[:macBytes], session, []byte{0, protocol}, packet)
}

func mpls(plain []byte) []byte {
	twoLabels := []byte{0x88, 0x47, 0, 1, 0x00, 64, 0, 2, 0x01, 64}
	return slices.Concat(plain[:macBytes], twoLabels, plain[ethernetBytes:])
}

func tagged(untagged []byte) []byte {
	return slices.Concat(untagged[:macBytes], []byte{0x81, 0, 0, 7}, untagged[macBytes:])
}

// lessTag is for a hook that runs after the kernel has taken the outer VLAN tag off.
func lessTag(send func(netip.Addr) int) func(netip.Addr) int {
	return func(from netip.Addr) int { return send(from) - 4 }
}

func TestFramesAreChargedToTheirInnerSource(t *testing.T) {
	inModes(t, rig.Modes, func(t *testing.T, mode loader.Mode) {
		pair := kerneltest.PairWith(t, testbed.PairOptions{MTU: 9000})
		received, limiter := kerneltest.Sink(t, pair.Host.Namespace), rig.Protect(t, pair, mode, tenEach)
		onVLAN := frames(t, pair, frame.Spec{}, pppoe, tagged)
		if mode == loader.TC {
			onVLAN = lessTag(onVLAN)
		}
		var n uint64
		for name, p := range map[string]path{
			"plain":           {limiter, frames(t, pair, frame.Spec{}), received},
			"jumbo":           {limiter, frames(t, pair, frame.Spec{Size: 9014}), received},
			"PPPoE":           {limiter, frames(t, pair, frame.Spec{}, pppoe), nil},
			"PPPoE on a VLAN": {limiter, onVLAN, nil},
			"jumbo MPLS":      {limiter, frames(t, pair, frame.Spec{Size: 9000}, mpls), nil},
		} {
			n++
			t.Run(name, func(t *testing.T) { p.wantBursts(t, sources(n)) })
		}
	})
}

func TestJumboFramesPayForAllTheirBytes(t *testing.T) {
	pair := kerneltest.PairWith(t, testbed.PairOptions{MTU: 9000})
	received := kerneltest.Sink(t, pair.Host.Namespace)
	limiter := rig.Protect(t, pair, loader.Auto, // room for ten and a half frames
		rig.OneRule("match: {port: 9000}, per_source: {bandwidth: 1kbit/s, bandwidth_burst: 94500 bytes}"))
	wantMode(t, limiter, pair.Host.Name, loader.Native)
	path{limiter, frames(t, pair, frame.Spec{Size: 9000}), received}.wantBursts(t, sources(0))
}

// Generic mode goes on before the MTU rises, and must not count a jumbo frame's first part alone.
func TestRaisingTheMTUKeepsByteCountsRight(t *testing.T) {
	pair := kerneltest.Pair(t)
	received, limiter := kerneltest.Sink(t, pair.Host.Namespace), rig.Protect(t, pair, loader.Generic, tenEach)
	for _, end := range []testbed.End{pair.Host, pair.Client} {
		ip(t, end.Namespace, "link set "+end.Name+" mtu 9000")
	}
	path{limiter, frames(t, pair, frame.Spec{Size: 9014}), received}.wantBursts(t, sources(0))
}

var inner4, inner6 = netip.MustParseAddr("10.201.0.1"), netip.MustParseAddr("fd00:201::1")

func innerAddress(like netip.Addr) netip.Addr {
	return (&testbed.End{IPv4: inner4, IPv6: inner6}).Address(like)
}

func TestTunHasNoEthernetHeader(t *testing.T) {
	inModes(t, []loader.Mode{loader.Auto, loader.Generic, loader.TC}, func(t *testing.T, mode loader.Mode) {
		host := kerneltest.Namespace(t)
		tun := &netlink.Tuntap{
			LinkAttrs: netlink.LinkAttrs{Name: "tun0"}, Mode: netlink.TUNTAP_MODE_TUN,
			Flags: netlink.TUNTAP_NO_PI, NonPersist: true, Queues: 1,
		}
		kerneltest.Must(t, host.Do(func() error { return netlink.LinkAdd(tun) }))
		queue := tun.Fds[0]
		defer queue.Close()
		raise(t, host, tun.Name, inner4, inner6)
		send := func(from netip.Addr) int {
			built := frame.Spec{Src: from, Dst: innerAddress(from)}.Build()
			n, err := unix.Write(int(tun.Fds[0].Fd()), built.IP())
			kerneltest.Must(t, err)
			return n
		}
		path{rig.Attach(t, host, mode, tenEach, tun.Name), send, kerneltest.Sink(t, host)}.wantBursts(t, sources(0))
	})
}
