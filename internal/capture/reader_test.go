package capture

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"errors"
	"io"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/weir-xdp/weir/internal/frame"
)

var (
	v4 = frame.Spec{Src: netip.MustParseAddr("192.0.2.1"), Dst: netip.MustParseAddr("192.0.2.2"), DstPort: 53}
	v6 = frame.Spec{Src: netip.MustParseAddr("2001:db8::1"), Dst: netip.MustParseAddr("2001:db8::2"), DstPort: 53}
)

func ipOf(spec frame.Spec) []byte {
	built := spec.Build()
	return built.IP()
}

func pcapng(tb testing.TB, link layers.LinkType, packets ...[]byte) []byte {
	tb.Helper()
	var out bytes.Buffer
	w, err := pcapgo.NewNgWriter(&out, link)
	for _, data := range packets {
		err = cmp.Or(err, w.WritePacket(gopacket.CaptureInfo{Timestamp: time.Unix(1, 0), CaptureLength: len(data), Length: len(data) + 100}, data))
	}
	if err := cmp.Or(err, w.Flush()); err != nil {
		tb.Fatal(err)
	}
	return out.Bytes()
}

func readAll(file []byte) (packets []Packet, err error) {
	r, err := NewReader(bytes.NewReader(file))
	for err == nil {
		var packet Packet
		if err = r.Next(&packet); err == nil {
			packet.Data = slices.Clone(packet.Data)
			packets = append(packets, packet)
		}
	}
	return packets, err
}

func TestEveryWrappingLeadsToTheSameHeaders(t *testing.T) {
	ethernet := func(kind string) string { return strings.Repeat("\x02", 12) + kind }
	for name, c := range map[string]struct {
		link   layers.LinkType
		header string
		grows  int // on the way to Ethernet or raw IP
	}{
		"raw":      {layers.LinkTypeRaw, "", 0},
		"loopback": {layers.LinkTypeNull, "\x02\x00\x00\x00", -4},
		"cooked":   {layers.LinkTypeLinuxSLL, "\x00\x04\x00\x01\x00\x06abcdef\x00\x00\x08\x00", -2},
		"cooked 2": {layers.LinkTypeLinuxSLL2, "\x08\x00\x00\x00\x00\x00\x00\x01\x00\x01\x04\x06abcdef\x00\x00", -6},
		"two tags": {layers.LinkTypeEthernet, ethernet("\x88\xa8\x00\x01\x81\x00\x00\x02\x08\x00"), 0},
		"MPLS":     {layers.LinkTypeEthernet, ethernet("\x88\x47\x00\x01\x00\x40\x00\x02\x01\x40"), 0},
		"PPPoE":    {layers.LinkTypeEthernet, ethernet("\x88\x64\x11\x00\x00\x01\x00\x00\x00\x21"), 0},
	} {
		data := append([]byte(c.header), ipOf(v4)...)
		packets, err := readAll(pcapng(t, c.link, data))
		if !errors.Is(err, io.EOF) || len(packets) != 1 {
			t.Fatalf("%s: %v", name, err)
		}
		var h Headers
		packet := packets[0]
		packet.Decode(&h)
		if h.Src != v4.Src || h.DstPort != 53 || packet.Recorded != len(data)+100 || packet.Length != packet.Recorded+c.grows ||
			packet.Outgoing != strings.HasPrefix(name, "cooked") {
			t.Errorf("%s: %+v, %+v", name, packet, h)
		}
	}
	if _, err := readAll(pcapng(t, layers.LinkTypeIEEE802_11, ipOf(v4))); err == nil || !strings.Contains(err.Error(), "link type 105") {
		t.Errorf("Wi-Fi: %v", err)
	}
}

func TestExtensionsAndFragments(t *testing.T) {
	for _, spec := range []frame.Spec{v4, v6} {
		if spec.Src.Is6() {
			spec.Extensions = []uint8{frame.HopByHop, frame.DestinationOptions}
		} else {
			spec.Options = []byte{1, 1, 1, 1}
		}
		for _, offset := range []uint16{0, 1480} {
			spec.Fragment = &frame.Fragment{ID: 7, Offset: offset, More: true}
			var h Headers
			(&Packet{Data: spec.Bytes()}).Decode(&h)
			if later := offset > 0; !h.Fragment || h.FragmentID != 7 || h.LaterFragment != later || (h.DstPort == 53) == later || h.Protocol != frame.UDP {
				t.Errorf("%s at %d: %+v", spec.Src, offset, h)
			}
		}
	}
}

func TestNoCutInsideAPacketPassesForTheEnd(t *testing.T) {
	one, two := pcapng(t, layers.LinkTypeRaw, ipOf(v4)), pcapng(t, layers.LinkTypeRaw, ipOf(v4), ipOf(v6))
	for end := len(one) + 1; end < len(two); end++ {
		if packets, err := readAll(two[:end]); len(packets) != 1 || !errors.Is(err, ErrCutOff) {
			t.Errorf("cut at %d: %d packets, %v", end, len(packets), err)
		}
	}
	var zipped bytes.Buffer
	zipper := gzip.NewWriter(&zipped)
	if _, err := zipper.Write(two); cmp.Or(err, zipper.Close()) != nil {
		t.Fatal(err)
	}
	for end := range zipped.Len() {
		if _, err := readAll(zipped.Bytes()[:end]); errors.Is(err, io.EOF) {
			t.Errorf("gzip cut at %d: %v", end, err)
		}
	}
}

func FuzzReader(f *testing.F) {
	f.Add(pcapng(f, layers.LinkTypeEthernet, v4.Bytes(), v6.Bytes()))
	f.Add(pcapng(f, layers.LinkTypeLinuxSLL2, v4.Bytes()))
	f.Fuzz(func(t *testing.T, file []byte) {
		packets, _ := readAll(file)
		for _, packet := range append(packets, Packet{Data: file, Length: len(file)}) {
			var h Headers
			if packet.Decode(&h); len(packet.Data) > packet.Length || h.HasPorts && !h.Src.IsValid() {
				t.Errorf("%+v, %+v", packet, h)
			}
		}
	})
}
