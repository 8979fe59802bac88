package top

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/charmbracelet/x/ansi"

	"github.com/weir-xdp/weir/pkg/stats"
)

func TestEveryPageFitsEveryTerminal(t *testing.T) {
	name := strings.Repeat("規則", 10)
	row := Row{
		Address: stats.Sender{Prefix: netip.MustParsePrefix("2001:db8:aaaa:bbbb:cccc:dddd:eeee:ffff/128")}, Rule: name,
		Offered: stats.Rate{Packets: 12.3e6}, State: Crowded, Note: strings.Repeat("long ", 50), History: make([]Sample, memory),
	}
	frame := &Frame{
		Policy: row.Note, Observe: true, History: make([]stats.Flow, graphMemory),
		Rates:   stats.Rates{Rules: slices.Repeat([]stats.RuleRates{{Name: name}}, 256)},
		Sources: slices.Repeat([]Row{row}, 100), Subnets: slices.Repeat([]Row{row}, 100),
	}
	for _, size := range [][2]int{{80, 24}, {200, 60}, {40, 10}, {1, 1}} {
		for page := range pages {
			for _, cursor := range []int{-1, 0, 99} {
				s := screen{width: size[0], height: size[1], page: page, cursor: cursor}
				drawn := s.draw(frame, "q")
				lines := strings.Split(drawn, "\n")
				if len(lines) != s.height || slices.ContainsFunc(lines, func(line string) bool { return ansi.StringWidth(line) > s.width }) {
					t.Errorf("%+v:\n%s", s, drawn)
				}
				if s.width >= 80 && page != rulesPage && (!strings.Contains(drawn, "12.3M/s") || !strings.Contains(drawn, " crowded")) {
					t.Errorf("%+v hides a row's rate or state:\n%s", s, drawn)
				}
			}
		}
	}
}

func TestEmptyOrBursting(t *testing.T) {
	refused, silent := Sample{10, 5}, Sample{}
	for name, c := range map[string]struct {
		rate    float64
		burst   uint64
		tokens  []float64
		history []Sample
		want    State
	}{
		"a flood that has just begun": {100, 100, []float64{100, 100, 40, 0, 0.5, 0}, []Sample{refused}, Empty},
		"refills within an interval":  {100, 100, []float64{0, 12, 25, 37, 0}, []Sample{refused}, Bursting},
		"flooding a strict pace":      {100, 1, []float64{0.1, 0.9, 0.2, 1}, []Sample{refused, refused}, Empty},
		"bursts at a strict pace":     {100, 1, []float64{0.1, 1, 1, 0.1}, []Sample{refused, silent, refused}, Bursting},
		"slowly over a slow limit":    {0.1, 20, []float64{0.1, 0.3, 0.9}, []Sample{refused, silent, refused}, Empty},
		"never refused":               {100, 100, []float64{3, 90}, []Sample{{10, 0}}, Fine},
	} {
		followed := track{history: c.history}
		for _, tokens := range c.tokens {
			limit := stats.Limit{Level: "per_source", Unit: "packets", Rate: c.rate, Burst: c.burst}
			followed.noteTokens(stats.Source{Buckets: []stats.Bucket{{Limit: limit, Tokens: tokens}}})
		}
		if got := followed.state(false); got != c.want {
			t.Errorf("%s: %s, want %s", name, got, c.want)
		}
	}
}
