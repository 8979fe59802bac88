package cli

import (
	"bytes"
	"fmt"
	"io"
	"math"
	"time"

	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/pkg/stats"
)

func (e *listEntry) String() string {
	if e.File == "" {
		return e.Entry + " in the policy"
	}
	return e.Entry + " in " + policy.Printable(e.File)
}

func nextPacket(wait time.Duration) string {
	switch {
	case wait <= 0:
		return "its next packet passes now"
	case wait < time.Millisecond:
		return "its next packet passes within 1ms"
	default:
		return "its next packet passes in " + render.Duration(wait)
	}
}

func (found *inspection) summary() string {
	switch {
	case found.State == fateAllowed:
		return "is allowed, so no limit, deny entry or ban applies"
	case found.State == fateUnmatched:
		return "matches no rule, so its packets pass"
	case found.State == fatePassing:
		return "is within every enforced limit; " + nextPacket(0)
	case found.State == fateLimited:
		return "is limited; under the strictest rule " + nextPacket(*found.Wait)
	case found.Wait == nil:
		return "is " + string(found.State) + "; its packets are dropped until that is changed"
	default:
		return "is banned; " + nextPacket(*found.Wait)
	}
}

func (found *inspection) write(w io.Writer) error {
	var out bytes.Buffer
	colours := render.PaletteFor(w)
	fmt.Fprintln(&out, colours.Bold(found.Address.String()), found.summary())
	if found.Observe {
		fmt.Fprintln(&out, colours.Warn("weir is only observing, so nothing is really dropped"))
	}
	if found.Allow != nil {
		fmt.Fprintln(&out, "  allow ", found.Allow)
	}
	if found.Deny != nil {
		fmt.Fprintln(&out, "  deny  ", found.Deny)
	}
	for _, ban := range found.Bans {
		until := "permanent"
		if !ban.Until.IsZero() {
			until = render.Duration(time.Until(ban.Until)) + " left"
		}
		if ban.Reason != "" {
			until += ": " + policy.Printable(ban.Reason)
		}
		fmt.Fprintf(&out, "  ban    %s, %s\n", stats.Sender{Prefix: ban.Prefix}, until)
	}
	// The rules never see the packets of a listed or banned address.
	if found.State == fateLimited || found.State == fatePassing {
		for i := range found.Rules {
			if err := found.Rules[i].write(&out, colours); err != nil {
				return err
			}
		}
	}
	_, err := out.WriteTo(w)
	return err
}

func (rule *inspectedRule) write(out *bytes.Buffer, colours render.Palette) error {
	fmt.Fprintf(out, "\nrule %s, for %s\n", colours.Bold(policy.Printable(rule.Rule)), render.Line(rule.Match))
	if rule.From != nil {
		fmt.Fprintln(out, "  from", rule.From)
	}
	table := render.NewTable()
	for _, bucket := range rule.Buckets {
		shared, rate := "all sources", render.Rate(bucket.Rate)
		if bucket.Prefix.IsValid() {
			shared = stats.Sender{Prefix: bucket.Prefix}.String()
		}
		if bucket.Unit == "bytes" {
			rate = render.Bandwidth(bucket.Rate)
		}
		left := fmt.Sprintf("%s of %s %s left", render.Count(uint64(math.Floor(bucket.Tokens))), render.Count(bucket.Burst), bucket.Unit)
		table.Row("  "+bucket.Level, shared, left, "refills at "+rate)
	}
	if err := table.Write(out); err != nil {
		return err
	}
	verdict := nextPacket(rule.Wait)
	if rule.BannedFor > 0 {
		verdict = "banned automatically for staying over its limit; " + verdict
	}
	if standing := map[stats.Standing]string{
		stats.Stranger: "not a regular", stats.Returning: "not a regular, but has come back", stats.Regular: "a regular",
	}[rule.Standing]; standing != "" {
		verdict = standing + "; " + verdict
	}
	if rule.Observe {
		verdict += " (the rule only observes)"
	}
	_, err := fmt.Fprintln(out, " ", verdict)
	return err
}
