package frame_test

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"testing"

	"github.com/weir-xdp/weir/internal/frame"
)

// The testbed's tests have a real kernel check the lengths and checksums of built frames.

var (
	host4 = netip.MustParseAddr("192.0.2.1")
	host6 = netip.MustParseAddr("2001:db8::1")
)

func TestSetSourceEqualsBuildingAnew(t *testing.T) {
	random := rand.NewChaCha8([32]byte{})
	for _, spec := range []frame.Spec{
		{},
		{Protocol: frame.TCP, TCPFlags: frame.SYN, VLANs: []uint16{7, 8}},
		{Protocol: frame.ICMP, Payload: []byte("odd")},
		{Protocol: 47, Options: []byte{1}, Extensions: []uint8{frame.HopByHop}},
		{Fragment: &frame.Fragment{Offset: 8}},
	} {
		for _, host := range []netip.Addr{host4, host6} {
			spec.Src, spec.Dst = host, host
			rewritten, source := spec.Build(), host.AsSlice()
			for range 20000 {
				_, _ = random.Read(source)
				spec.Src, _ = netip.AddrFromSlice(source)
				rewritten.SetSource(spec.Src)
				if built := spec.Bytes(); !bytes.Equal(rewritten.Bytes, built) {
					t.Fatalf("%+v:\nrewritten %x\nbuilt     %x", spec, rewritten.Bytes, built)
				}
			}
		}
	}
}

func TestSetSourceDoesNotAllocate(t *testing.T) {
	f := frame.Spec{Src: host6, Dst: host6}.Build()
	if n := testing.AllocsPerRun(100, func() { f.SetSource(host6.Next()) }); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func TestSize(t *testing.T) {
	for want, spec := range map[int]frame.Spec{
		64:   {Src: host4, Dst: host4},
		74:   {Src: host6, Dst: host6, Protocol: frame.TCP},
		42:   {Src: host4, Dst: host4, Size: 1},
		9014: {Src: host6, Dst: host6, Size: 9014},
	} {
		if got := len(spec.Bytes()); got != want {
			t.Errorf("%+v: %d bytes, want %d", spec, got, want)
		}
	}
}
