package render_test

import (
	"strings"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/render"
)

func TestFormats(t *testing.T) {
	const day = 24 * time.Hour
	for _, c := range [][2]string{
		{render.Count(0), "0"},
		{render.Count(999), "999"},
		{render.Count(-123456), "-123,456"},
		{render.Count(uint64(1<<64 - 1)), "18,446,744,073,709,551,615"},
		{render.Counted(1, "entry", "entries"), "1 entry"},
		{render.Counted(1200, "entry", "entries"), "1,200 entries"},
		{render.Short(0.5), "0.5"},
		{render.Short(999.4), "999"},
		{render.Short(999.6), "1k"},
		{render.Rate(1_234_567), "1.23M/s"},
		{render.Bytes(512), "512 B"},
		{render.Bytes(999_999), "1 MB"},
		{render.Bandwidth(12.5e6), "100 Mbit/s"},
		{render.Percent(0, 0), "0%"},
		{render.Percent(1, 1e6), "0.1%"},
		{render.Percent(999_999, 1e6), "99.9%"},
		{render.Percent(5, 5), "100%"},
		{render.Duration(-time.Second), "0s"},
		{render.Duration(250 * time.Millisecond), "250ms"},
		{render.Duration(1540 * time.Millisecond), "1.5s"},
		{render.Duration(59*time.Second + 600*time.Millisecond), "1m"},
		{render.Duration(303 * time.Second), "5m 3s"},
		{render.Duration(time.Hour - time.Second), "59m 59s"},
		{render.Duration(2*time.Hour + 10*time.Second), "2h"},
		{render.Duration(3*day + 4*time.Hour + 40*time.Minute), "3d 5h"},
		{render.Duration(7*day - time.Second), "7d"},
		{render.List([]string{"a", "b", "c"}), "a, b and c"},
		{render.Line("é \"q\" \x1b[2J\n\xff\u202e"), `é "q" \x1b[2J\n\xff\u202e`},
		{render.Text("a\r\n\tb\tc"), "a\\r\n\tb\\tc"},
	} {
		if c[0] != c[1] {
			t.Errorf("got %q, want %q", c[0], c[1])
		}
	}
}

func TestTableAlignsByWhatIsSeen(t *testing.T) {
	table := render.NewTable("RULE", ">PACKETS", "NOTE")
	table.Row("名前です", "5", "")
	table.Row("\x1b[31mdns\x1b[0m", "1,000", "busy")
	table.Row("", "7")
	var out strings.Builder
	if err := table.Write(&out); err != nil {
		t.Fatal(err)
	}
	const want = "RULE      PACKETS  NOTE\n" +
		"名前です        5\n" +
		"\x1b[31mdns\x1b[0m         1,000  busy\n" +
		"                7\n"
	if out.String() != want {
		t.Errorf("got\n%s\nwant\n%s", &out, want)
	}
}
