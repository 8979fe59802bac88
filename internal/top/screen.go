package top

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/charmbracelet/x/ansi"

	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/pkg/stats"
)

// page is which tables the screen shows.
type page int

const (
	overview page = iota
	sourcesPage
	subnetsPage
	rulesPage
	pages
)

// screen draws a frame. lipgloss is not used: importing it makes every weir command run tmux first.
type screen struct {
	width, height int // a height of 0 has no limit
	colours       render.Palette
	page          page
	cursor        int // the selected row of the page's main table, or -1
}

const (
	rateWidth    = 8
	historyWidth = memory
	wideScreen   = 120
)

func fit(text string, width int) string {
	text = ansi.Truncate(text, width, "…")
	return text + strings.Repeat(" ", max(0, width-ansi.StringWidth(text)))
}

func rateCell(perSecond float64) string {
	if perSecond >= 10 {
		perSecond = math.Round(perSecond)
	}
	return fmt.Sprintf("%*s", rateWidth, render.Rate(math.Round(perSecond*10)/10))
}

func (s *screen) dropCell(perSecond float64, observed bool) string {
	switch cell := rateCell(perSecond); {
	case perSecond == 0:
		return cell
	case observed:
		return s.colours.Warn(cell)
	default:
		return s.colours.Bad(cell)
	}
}

// bar is blank only for nothing at all.
func bar(value, most float64) string {
	bars := []rune("▁▂▃▄▅▆") // lower than a line, so that the graphs of two lines do not touch
	if value <= 0 {
		return " "
	}
	return string(bars[min(int(value/most*float64(len(bars)-1)+0.5), len(bars)-1)])
}

func (s *screen) head(frame *Frame) []string {
	title := s.colours.Bold("weir") + " on " + render.Line(strings.Join(frame.Interfaces, ", "))
	if frame.Observe {
		title += ", " + s.colours.Warn("observing only")
	}
	if frame.Bans > 0 {
		title += ", " + render.Counted(frame.Bans, "ban", "bans")
	}
	clock := " " + frame.Time.Format("15:04:05")
	if title += ", " + policy.Printable(frame.Policy); s.height > 0 {
		title = fit(title, s.width-len(clock)) + clock
	}
	lines := []string{title}

	graph := func(label string, colour func(string) string, rate func(stats.Flow) stats.Rate) {
		now := rate(frame.Flow)
		line := fmt.Sprintf("%-10s %s %12s  ", label, rateCell(now.Packets), render.Bandwidth(math.Round(now.Bytes)))
		history := frame.History[max(0, len(frame.History)-max(0, s.width-len(line))):]
		var most float64
		for _, rates := range history {
			most = max(most, rate(rates).Packets)
		}
		var bars strings.Builder
		for _, rates := range history {
			bars.WriteString(bar(rate(rates).Packets, most))
		}
		if s.height > 0 {
			line += colour(bars.String())
		}
		lines = append(lines, line)
	}
	graph("passed", s.colours.Good, func(r stats.Flow) stats.Rate { return r.Passed })
	graph("dropped", s.colours.Bad, func(r stats.Flow) stats.Rate { return r.Dropped })
	if frame.Observe || slices.ContainsFunc(frame.History, func(r stats.Flow) bool { return r.WouldDrop.Packets > 0 }) {
		graph("would drop", s.colours.Warn, func(r stats.Flow) stats.Rate { return r.WouldDrop })
	}
	return lines
}

// columns are the widths that the tables share, so that their rates line up.
type columns struct{ address, rule int }

func (s *screen) columnsFor(frame *Frame) columns {
	c := columns{address: len("255.255.255.255"), rule: len("RULE")}
	for _, row := range slices.Concat(frame.Sources, frame.Subnets) {
		c.address = max(c.address, len(row.Address.String()))
		c.rule = max(c.rule, ansi.StringWidth(policy.Printable(row.Rule)))
	}
	if s.height > 0 {
		const fixed = 2*rateWidth + len(" TOKENS") + historyWidth + len("crowded") + 6
		room := max(s.width-fixed, 20)
		c.address = min(c.address, room-min(c.rule, 8))
		c.rule = min(c.rule, room-c.address)
	}
	return c
}

func (s *screen) ruleTable(rules []stats.RuleRates, c columns) []string {
	width := c.address + 1 + c.rule
	if s.height == 0 {
		for _, rule := range rules {
			width = max(width, ansi.StringWidth(policy.Printable(rule.Name)))
		}
	}
	lines := []string{s.colours.Bold(fmt.Sprintf("%s %8s %8s  WHY", fit("RULE", width), "OFFERED", "DROPPED"))}
	for _, rule := range rules {
		why := ""
		if len(rule.Refusing) > 0 {
			why = string(rule.Refusing[0].Reason)
		}
		if rule.WouldDrop.Packets > 0 {
			why += ", observed"
		}
		if rule.ForgedFlood {
			why = s.colours.Warn("forged flood passing; no total")
		}
		lines = append(lines, fmt.Sprintf("%s %s %s  %s", fit(policy.Printable(rule.Name), width),
			rateCell(offered(rule.Flow)), s.dropCell(refused(rule.Flow), rule.WouldDrop.Packets > 0), why))
	}
	return lines
}

func (s *screen) rowTable(heading string, rows []Row, c columns) []string {
	history := ""
	if s.height > 0 {
		history = fit("HISTORY", historyWidth+1)
	}
	lines := []string{s.colours.Bold(fmt.Sprintf("%s %s %8s %8s %7s %sSTATE", fit(heading, c.address), fit("RULE", c.rule), "OFFERED", "DROPPED", "TOKENS", history))}
	for _, row := range rows {
		if s.height > 0 {
			history = s.sparkline(row.History) + " "
		}
		lines = append(lines, fmt.Sprintf("%s %s %s %s %7s %s%s", fit(row.Address.String(), c.address), fit(policy.Printable(row.Rule), c.rule),
			rateCell(row.Offered.Packets), s.dropCell(row.Dropped.Packets, row.Observe), tokens(&row), history, s.state(&row)))
	}
	return lines
}

func tokens(row *Row) string {
	switch {
	case row.Bucket == nil:
		return "-"
	case row.Bucket.Unit == "bytes":
		return render.Bytes(uint64(row.Bucket.Tokens))
	default:
		return render.Short(math.Floor(row.Bucket.Tokens))
	}
}

func (s *screen) sparkline(history []Sample) string {
	var most float64
	for _, sample := range history {
		most = max(most, sample.Offered)
	}
	var line strings.Builder
	line.WriteString(strings.Repeat(" ", historyWidth-len(history)))
	for _, sample := range history {
		colour := s.colours.Good
		if wasRefused(sample) {
			colour = s.colours.Bad
		}
		line.WriteString(colour(bar(sample.Offered, most)))
	}
	return line.String()
}

func (s *screen) state(row *Row) string {
	text := string(row.State)
	switch row.State {
	case Fine, Allowed:
		text = s.colours.Good(text)
	case Bursting, Crowded, Limited:
		text = s.colours.Warn(text)
	default:
		text = s.colours.Bad(text)
	}
	note := row.Note
	if s.height > 0 && s.width < wideScreen {
		note = row.Brief
	}
	return strings.TrimSpace(text + " " + render.Line(note))
}

// detail says in full what a selected row may have had to shorten.
func detail(row *Row) []string {
	first := fmt.Sprintf("%s, rule %s, %s", row.Address, policy.Printable(row.Rule), render.Bandwidth(math.Round(row.Offered.Bytes)))
	second := string(row.State)
	if row.Note != "" {
		second += " " + render.Line(row.Note)
	} else if row.Bucket != nil {
		second += fmt.Sprintf(", %s of %s %s left", render.Short(math.Floor(row.Bucket.Tokens)), render.Short(float64(row.Bucket.Burst)), row.Bucket.Unit)
	}
	if row.Standing != "" {
		second += ", " + string(row.Standing)
	}
	return []string{first, second}
}

// window returns a table's heading and as many rows as fit in height, the cursor's among them.
func (s *screen) window(table []string, height, cursor int) []string {
	rows := table[1:]
	room := min(max(height-1, 0), len(rows))
	first := max(0, min(cursor, len(rows)-1)+1-room)
	lines := append([]string{table[0]}, rows[first:first+room]...)
	if at := 1 + cursor - first; cursor >= 0 && at < len(lines) {
		lines[at] = ansi.Style{}.Reverse(true).Styled(fit(ansi.Strip(lines[at]), s.width))
	}
	return lines
}

// selectable returns the rows of the page's main table.
func (s *screen) selectable(frame *Frame) (rows []Row, count int) {
	switch s.page {
	case rulesPage:
		return nil, len(frame.Rules)
	case subnetsPage:
		return frame.Subnets, len(frame.Subnets)
	default:
		return frame.Sources, len(frame.Sources)
	}
}

// draw fills the screen. Its last line is the footer.
func (s *screen) draw(frame *Frame, footer string) string {
	lines, c := append(s.head(frame), ""), s.columnsFor(frame)
	foot := []string{footer}
	if rows, _ := s.selectable(frame); s.cursor >= 0 && s.cursor < len(rows) {
		foot = append(detail(&rows[s.cursor]), footer)
		foot = foot[max(0, len(foot)-s.height):]
	}
	room := s.height - len(lines) - len(foot)
	switch s.page {
	case rulesPage:
		lines = append(lines, s.window(s.ruleTable(frame.Rules, c), room, s.cursor)...)
	case sourcesPage:
		lines = append(lines, s.window(s.rowTable("SOURCE", frame.Sources, c), room, s.cursor)...)
	case subnetsPage:
		lines = append(lines, s.window(s.rowTable("SUBNET", frame.Subnets, c), room, s.cursor)...)
	default:
		rules := s.window(s.ruleTable(busiest(frame.Rules, room/4), c), room, -1)
		subnets := s.window(s.rowTable("SUBNET", frame.Subnets, c), max(room/6, 2), -1)
		sources := s.window(s.rowTable("SOURCE", frame.Sources, c), room-len(rules)-len(subnets)-1, s.cursor)
		lines = slices.Concat(lines, rules, []string{""}, sources, subnets)
	}
	body := max(0, s.height-len(foot))
	lines = slices.Concat(slices.Concat(lines, make([]string, body))[:body], foot)
	for i, line := range lines {
		lines[i] = ansi.Truncate(line, s.width, "…")
	}
	return strings.Join(lines, "\n")
}

// busiest returns the n rules with the most traffic, in their order.
func busiest(rules []stats.RuleRates, n int) []stats.RuleRates {
	rules = slices.Clone(rules)
	for len(rules) > max(n, 0) {
		idlest := len(rules) - 1
		for i := idlest; i >= 0; i-- {
			if offered(rules[i].Flow) < offered(rules[idlest].Flow) {
				idlest = i
			}
		}
		rules = slices.Delete(rules, idlest, idlest+1)
	}
	return rules
}

// Text returns a whole frame for a file or a pipe, with nothing shortened.
func Text(frame *Frame, colours render.Palette) string {
	s := &screen{colours: colours}
	c := s.columnsFor(frame)
	lines := slices.Concat(s.head(frame), []string{""}, s.ruleTable(frame.Rules, c), []string{""},
		s.rowTable("SOURCE", frame.Sources, c), []string{""}, s.rowTable("SUBNET", frame.Subnets, c))
	var text strings.Builder
	for _, line := range lines {
		text.WriteString(strings.TrimRight(line, " ") + "\n")
	}
	return text.String()
}
