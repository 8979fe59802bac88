package main

import (
	"fmt"
	"html"
	"strings"
)

// chart draws each workload as two bars: the baseline's cost and weir's.
func chart(costs []cost) []byte {
	const left, span, top, row = 290, 400, 50, 34
	var longest float64
	for _, c := range costs {
		longest = max(longest, c.other, c.weir)
	}
	var svg strings.Builder
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="820" height="%d" font-family="sans-serif" font-size="12" fill="#1f2328">
<rect width="100%%" height="100%%" fill="#fff"/>
<text x="16" y="26" font-size="15" font-weight="bold">Nanoseconds a packet; shorter is better</text>
<text x="560" y="26" fill="#6e7781">■ textbook XDP limiter</text><text x="720" y="26" fill="#0969da">■ weir</text>
`, top+row*len(costs)+6)
	for i, c := range costs {
		y := top + row*i
		fmt.Fprintf(&svg, `<text x="%d" y="%d" text-anchor="end">%s</text>`+"\n", left-10, y+16, html.EscapeString(c.name))
		for j, bar := range []struct {
			cost         float64
			colour, note string
		}{{c.other, "#6e7781", ""}, {c.weir, "#0969da", fmt.Sprintf(", %.1f× as fast", c.ratio)}} {
			width, y := span*bar.cost/longest, y+13*j
			fmt.Fprintf(&svg, `<g fill="%s"><rect x="%d" y="%d" width="%.1f" height="11"/><text x="%.1f" y="%d" font-size="11">%.0f%s</text></g>`+"\n",
				bar.colour, left, y, width, left+width+5, y+10, bar.cost, bar.note)
		}
	}
	return []byte(svg.String() + "</svg>\n")
}
