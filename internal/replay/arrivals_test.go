package replay

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/internal/capture"
	"github.com/weir-xdp/weir/pkg/loader"
)

func TestClock(t *testing.T) {
	for name, c := range map[string]struct{ dates, want []int }{ // milliseconds
		"out of order": {[]int{0, 20, 10, 30}, []int{0, 20, 20, 30}},
		"set back":     {[]int{9000, 9010, 0, 10, 500}, []int{0, 10, 10, 20, 510}},
		"one bad date": {[]int{9000, 9010, 0, 9020}, []int{0, 10, 10, 20}},
	} {
		var clock clock
		var got []int
		for _, date := range c.dates {
			got = append(got, int(clock.advance(time.UnixMilli(int64(date))).Milliseconds()))
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
	var clock clock
	for century := range 10_000 {
		if at := clock.advance(time.Unix(0, 0).AddDate(100*century, 0, 0)); at > loader.MaxSimulatedTime {
			t.Fatalf("century %d is at %v", century, at)
		}
	}
}

// step reads as a direction (> from the client) and TCP flags, or U for UDP.
func step(text string) *capture.Headers {
	h := &capture.Headers{
		Src: netip.MustParseAddr("192.0.2.1"), Dst: netip.MustParseAddr("192.0.2.2"),
		SrcPort: 40000, DstPort: 8443, HasPorts: true, Protocol: unix.IPPROTO_TCP,
	}
	if text[0] == '<' {
		h.Src, h.Dst, h.SrcPort, h.DstPort = h.Dst, h.Src, h.DstPort, h.SrcPort
	}
	for _, flag := range text[1:] {
		h.TCPFlags |= map[rune]uint8{'S': capture.SYN, 'A': capture.ACK, 'F': capture.FIN, 'R': capture.RST}[flag]
		if flag == 'U' {
			h.Protocol = unix.IPPROTO_UDP
		}
	}
	return h
}

var letters = map[loader.Connection]string{loader.NoConnection: "-", loader.OpenConnection: "o", loader.Reply: "r"}

func TestConnections(t *testing.T) {
	for name, c := range map[string]struct{ packets, want string }{
		"handshake":          {">S <SA >A >A <A", "-r-or"},
		"one direction":      {">S >A >A", "--o"},
		"joined midway":      {"<A >A >A <A", "--or"},
		"ACK flood":          {">A >A <R >A <R >A", "------"},
		"reflected SYN-ACKs": {"<SA <SA >R <SA", "----"},
		"reset":              {">S <SA >A >R >A", "-r-o-"},
		"port used again":    {">S <SA >A >FA <FA >S >A >A", "-r-or--o"},
		"UDP":                {">U <U >U <U", "-r-r"},
		"unasked UDP":        {"<U <U <U", "---"},
	} {
		table, got := newConnections(), ""
		for text := range strings.FieldsSeq(c.packets) {
			got += letters[table.follow(step(text), 0)]
		}
		if got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestAConnectionOutlivesAFloodThatFillsTheTable(t *testing.T) {
	table, forged := newConnections(), step(">S")
	for _, text := range []string{">S", "<SA", ">A"} {
		table.follow(step(text), 0)
	}
	for i := range 3 * flowLines * flowWays {
		forged.Src = netip.AddrFrom4([4]byte{16, byte(i >> 16), byte(i >> 8), byte(i)})
		table.follow(forged, time.Second)
	}
	if got := table.follow(step(">A"), time.Second); got != loader.OpenConnection {
		t.Errorf("got %s", letters[got])
	}
}
