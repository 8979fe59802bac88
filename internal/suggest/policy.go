package suggest

import (
	"fmt"
	"strings"
	"time"

	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/pkg/policy"
)

const namedOutliers = 10 // for each rule

var spellings = [kinds]struct{ protocol, suffix, match, what string }{
	syn:   {"tcp", "-syn", "protocol: tcp, syn: true", "New TCP connections"},
	tcp:   {"tcp", "", "protocol: tcp", "TCP outside open connections"},
	udp:   {"udp", "", "protocol: udp", "UDP"},
	icmp:  {"icmp", "", "protocol: icmp", "ICMP"},
	other: {"other", "", "", "Everything else"},
}

// Policy returns a commented policy file. origin names the traffic, and caveats go in the heading.
func (s *Survey) Policy(origin string, caveats ...string) string {
	var out document
	out.comment("", "Suggested by weir from %s: %s over %s.", origin, render.Counted(s.Packets, "packet", "packets"), render.Duration(s.Span))
	out.comment("", "Measured: %s.", s.selection)
	out.comment("", "")
	out.comment("", "A source may send %d times as fast as the busiest ordinary one did, and all together %d times "+
		"the busiest second, or more where that would be very little. Try it first with weir apply --observe.", sourceHeadroom, totalHeadroom)
	if s.Span < time.Minute {
		caveats = append(caveats, "Under a minute of traffic says little about peaks; measure the busiest hour.")
	}
	if s.selection.To.IsEmpty() && !s.selection.Incoming {
		caveats = append(caveats, "If the capture holds what the host sent, --to ADDRESS gives a closer fit.")
	}
	caveats = append(caveats, "Open TCP connections draw on established. Forwarded ones are known only where conntrack runs.")
	for _, caveat := range caveats {
		out.comment("", "%s", caveat)
	}
	out.WriteString("\nrules:")
	for _, rule := range s.fit() {
		out.rule(&rule)
	}
	return out.String()
}

type document struct{ strings.Builder }

// comment wraps its text, and keeps a file's name from ending the comment.
func (d *document) comment(indent, format string, args ...any) {
	const width = 100
	line := indent + "#"
	for word := range strings.FieldsSeq(render.Line(fmt.Sprintf(format, args...))) {
		if len(line)+1+len(word) > width {
			d.WriteString(line + "\n")
			line = indent + "#"
		}
		line += " " + word
	}
	d.WriteString(line + "\n")
}

func (d *document) rule(rule *fitted) {
	spelling := spellings[rule.kind]
	name, match, what := spelling.protocol+spelling.suffix, spelling.match, spelling.what
	if rule.busy {
		name = fmt.Sprintf("%s-%d%s", spelling.protocol, rule.port, spelling.suffix)
		match, what = fmt.Sprintf("%s, port: %d", match, rule.port), fmt.Sprintf("%s to port %d", what, rule.port)
	} else if rule.kind <= udp {
		what += ", to any port not named above"
	}
	d.WriteString("\n")
	d.evidence(what, rule)
	fmt.Fprintf(d, "  - name: %s\n", name)
	if match != "" {
		fmt.Fprintf(d, "    match: {%s}\n", match)
	}
	fmt.Fprintf(d, "    per_source: {rate: %s, burst: %s}\n", perSecond(rule.rate), policy.FormatCount(2*rule.rate))
	fmt.Fprintf(d, "    total: {rate: %s}\n", perSecond(rule.total))
	if rule.established > 0 {
		fmt.Fprintf(d, "    established: {rate: %s}\n", perSecond(rule.established))
	}
}

func (d *document) evidence(what string, rule *fitted) {
	const indent = "  "
	if rule.sourcePeak == 0 {
		d.comment(indent, "%s: none seen.", what)
		return
	}
	d.comment(indent, "%s: %s.", what, render.Counted(rule.sources, "source", "sources"))
	d.comment(indent, "Peaks: %s/s from %s, %s/s in all.", render.Count(rule.sourcePeak), rule.busiest, render.Count(rule.totalPeak))
	const many = 10_000
	if rule.sources > many && uint64(rule.sources) > rule.requests/10*9 {
		d.comment(indent, "Nearly every packet had a new source. If that was a forged flood, this total makes room for it.")
	}
	if len(rule.outliers) == 0 {
		return
	}
	d.comment(indent, "Outliers that this rule would limit; put any that you trust under allow:")
	for _, outlier := range rule.outliers[:min(namedOutliers, len(rule.outliers))] {
		d.comment(indent, "- %s, at %s/s", outlier.sender, render.Count(uint64(outlier.peakRequests)))
	}
	if more := len(rule.outliers) - namedOutliers; more > 0 {
		d.comment(indent, "- and %d more, which weir replay --top %d lists", more, len(rule.outliers))
	}
}

func perSecond(rate uint64) string { return policy.FormatCount(rate) + "/s" }
