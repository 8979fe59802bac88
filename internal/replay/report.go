package replay

import (
	"bytes"
	"fmt"
	"io"
	"strings"

	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/pkg/stats"
)

// Report is what a policy would have done to a capture.
type Report struct {
	stats.Totals
	Complete    bool    `json:"complete"` // false if the capture was cut off or the run interrupted
	Policy      string  `json:"policy"`
	Judged      string  `json:"judged"`      // which packets, in words
	Connections string  `json:"connections"` // how they were judged, in words
	Capture     Reading `json:"capture"`
	Rules       []Rule  `json:"rules"` // the policy's in order, then those of weir's own that met a packet
}

// Rule is one rule's part of a report.
type Rule struct {
	Name string `json:"name"`
	stats.Totals
	Outcomes       []stats.Outcome `json:"outcomes"`
	AutoBans       uint64          `json:"auto_bans"`
	Sources        []Source        `json:"sources"` // those refused most, most first
	RefusedSources int             `json:"refused_sources"`
	// SourcesExact is false if there were too many to remember, which makes the two above lower bounds.
	SourcesExact bool `json:"sources_exact"`
}

// Source is what a rule dropped, or would have, from one source.
type Source struct {
	Source  stats.Sender `json:"source"`
	Refused stats.Count  `json:"refused"`
}

// String says in words which packets are selected.
func (s Selection) String() string {
	if s.To.IsEmpty() {
		if s.Incoming {
			return "arriving packets"
		}
		return "every packet, in both directions, as if one host received them all"
	}
	const most = 3
	var names []string
	for addresses := range s.To.Ranges() {
		if len(names) == most {
			names = append(names, "others")
			break
		}
		names = append(names, addresses.String())
	}
	return "packets to " + render.List(names)
}

func (r *Report) describe(selection Selection) {
	r.Judged = selection.String()
	r.Connections = "followed in the capture, from TCP handshakes and from flows that were answered"
	if selection.NoConnections {
		r.Connections = "ignored, so no packet had a second chance"
	}
}

// Write prints the report for a person.
func (r *Report) Write(w io.Writer) error {
	var out bytes.Buffer
	read := r.Capture
	judged := read.Packets - read.Skipped
	share := func(count stats.Count) string {
		return fmt.Sprintf("%s (%s), %s", render.Counted(count.Packets, "packet", "packets"),
			render.Percent(float64(count.Packets), float64(judged)), render.Bytes(count.Bytes))
	}
	head := render.NewTable()
	head.Row("capture", render.Counted(read.Packets, "packet", "packets")+" over "+render.Duration(read.Span))
	head.Row("policy", policy.Printable(r.Policy))
	head.Row("judged", r.Judged)
	if read.Skipped > 0 {
		head.Row("", render.Count(read.Skipped)+" others only told of connections")
	}
	head.Row("connections", r.Connections)
	if read.Replies+read.Open > 0 {
		head.Row("", fmt.Sprintf("%s, and %s of open connections", render.Counted(read.Replies, "reply", "replies"), render.Counted(read.Open, "packet", "packets")))
	}
	head.Row("passed", share(r.Passed))
	head.Row("dropped", share(r.Dropped))
	if r.WouldDrop.Packets > 0 {
		head.Row("would drop", share(r.WouldDrop))
	}
	for _, table := range append([]*render.Table{head, r.ruleTable()}, r.sourceTables()...) {
		if out.Len() > 0 {
			out.WriteByte('\n')
		}
		if err := table.Write(&out); err != nil {
			return err
		}
	}
	_, err := out.WriteTo(w)
	return err
}

func (r *Report) ruleTable() *render.Table {
	table := render.NewTable("RULE", ">PASSED", ">DROPPED", "WHY")
	for _, rule := range r.Rules {
		var reasons []string
		for _, outcome := range rule.Outcomes {
			if outcome.Verdict != stats.Passed {
				reasons = append(reasons, string(outcome.Reason)+" "+render.Count(outcome.Packets))
			}
		}
		if rule.AutoBans > 0 {
			reasons = append(reasons, render.Counted(rule.AutoBans, "ban", "bans"))
		}
		if rule.WouldDrop.Packets > 0 {
			reasons = append(reasons, "only observed")
		}
		table.Row(policy.Printable(rule.Name), render.Count(rule.Passed.Packets),
			render.Count(rule.Dropped.Packets+rule.WouldDrop.Packets), strings.Join(reasons, ", "))
	}
	return table
}

// sourceTables returns no table if nothing was refused.
func (r *Report) sourceTables() []*render.Table {
	if r.Dropped.Packets+r.WouldDrop.Packets == 0 {
		return nil
	}
	table := render.NewTable("SOURCE", "RULE", ">DROPPED", ">BYTES")
	for _, rule := range r.Rules {
		name, rest := policy.Printable(rule.Name), rule.Dropped.Packets+rule.WouldDrop.Packets
		for _, source := range rule.Sources {
			table.Row(source.Source.String(), name, render.Count(source.Refused.Packets), render.Bytes(source.Refused.Bytes))
			rest -= source.Refused.Packets
		}
		if others := rule.RefusedSources - len(rule.Sources); !rule.SourcesExact {
			table.Row("too many others to count", name, render.Count(rest), "")
		} else if others > 0 {
			table.Row(render.Counted(others, "other", "others"), name, render.Count(rest), "")
		}
	}
	return []*render.Table{table}
}

// Notes returns what about the packets may make a result differ from a live run.
func (r *Reading) Notes() []string {
	var notes []string
	note := func(count uint64, text string) {
		if count > 0 {
			notes = append(notes, render.Counted(count, "packet", "packets")+" "+text)
		}
	}
	note(r.Outgoing, "left the capturing host, and weir limits only what arrives; name the host's addresses with --to")
	note(r.Cut, "had headers cut short by the capture, and counted as unreadable; capture with -s 128 or more")
	note(r.Merged, "had more than 1500 bytes of TCP; if the capturing host merged them, XDP sees each as several")
	note(r.StepsBack, "had a time before that of an earlier one; the clock was kept from going back")
	return notes
}
