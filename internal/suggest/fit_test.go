package suggest

import (
	"io"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/capture"
	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/replay"
	"github.com/weir-xdp/weir/pkg/policy"
)

func TestOnlyAFewFarApartAreOutliers(t *testing.T) {
	group := func(n int, peak, seconds uint32) []member {
		return slices.Repeat([]member{{source: &source{peakRequests: peak, seconds: seconds}}}, n)
	}
	var tail []member
	for rank := range uint32(1000) {
		tail = append(tail, group(1, 10_000/(rank+1), 60)...)
	}
	for name, c := range map[string]struct {
		members []member
		want    int
	}{
		"a flooder among clients":      {slices.Concat(group(1, 5000, 5), group(20, 10, 60)), 1},
		"floods of two sizes":          {slices.Concat(group(1, 90_000, 5), group(9, 900, 5), group(200, 10, 60)), 10},
		"a flooder among passers-by":   {slices.Concat(group(1, 5000, 5), group(500, 1, 1)), 1},
		"players among scanners":       {slices.Concat(group(20, 300, 60), group(5000, 1, 1)), 0},
		"a tunnel and a monitor":       {slices.Concat(group(1, 50_000, 60), group(1, 1, 60)), 0},
		"far apart, but far from fast": {slices.Concat(group(1, 100, 60), group(50, 1, 60)), 0},
		"a long tail":                  {tail, 0},
	} {
		if got := countOutliers(c.members, len(c.members)); got != c.want {
			t.Errorf("%s: %d outliers, want %d", name, got, c.want)
		}
	}
}

// forged is a flood of new sources, with one client at 1000/s in it.
type forged struct {
	frame      frame.Frame
	sent, most int
}

func (f *forged) Next(packet *capture.Packet) error {
	if f.sent++; f.sent > f.most {
		return io.EOF
	}
	f.frame.SetSource(netip.AddrFrom4([4]byte{16, byte(f.sent >> 16), byte(f.sent >> 8), byte(f.sent)}))
	if f.sent%100 == 0 {
		f.frame.SetSource(netip.MustParseAddr("198.51.100.1"))
	}
	*packet = capture.Packet{Time: time.UnixMicro(int64(10 * f.sent)), Data: f.frame.Bytes}
	return nil
}

func TestAForgedFloodFillsNoMemoryAndIsPointedOut(t *testing.T) {
	host := netip.MustParseAddr("192.0.2.1")
	survey, err := Measure(&forged{frame: frame.Spec{Src: host, Dst: host}.Build(), most: 2 * rememberedSources}, replay.Selection{})
	if err != nil || len(survey.sources) > rememberedSources {
		t.Fatalf("%d sources, %v", len(survey.sources), err)
	}
	text := survey.Policy("a\ntest")
	if !strings.Contains(text, "198.51.100.1, at 1,000/s") || !strings.Contains(text, "forged flood") {
		t.Error(text)
	}
	if _, warnings, err := policy.Parse("suggestion", []byte(text), policy.Options{}); err != nil || len(warnings) > 0 {
		t.Error(err, warnings)
	}
}
