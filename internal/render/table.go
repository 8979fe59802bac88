package render

import (
	"bufio"
	"io"
	"iter"
	"regexp"
	"slices"
	"strings"

	"github.com/mattn/go-runewidth"
)

// Table is text in aligned columns. Cells may be coloured, so users' text must already be printable.
type Table struct {
	header []string
	right  []bool
	rows   [][]string
}

// NewTable starts a table. A heading that begins with ">" aligns its column to the right.
// Without headings there is no header line.
func NewTable(headings ...string) *Table {
	t := &Table{}
	for _, heading := range headings {
		text, right := strings.CutPrefix(heading, ">")
		t.header, t.right = append(t.header, text), append(t.right, right)
	}
	return t
}

// Row adds a row.
func (t *Table) Row(cells ...string) { t.rows = append(t.rows, cells) }

// Write prints the table.
func (t *Table) Write(w io.Writer) error { return t.Stream(w, slices.Values(t.rows)) }

// Stream prints a table too long to hold. It goes through rows twice, the first time to measure.
func (t *Table) Stream(w io.Writer, rows iter.Seq[[]string]) error {
	var widths []int
	measure := func(cells []string) bool {
		for i, cell := range cells {
			if i == len(widths) {
				widths = append(widths, 0)
			}
			widths[i] = max(widths[i], Width(cell))
		}
		return true
	}
	measure(t.header)
	rows(measure)

	out := bufio.NewWriter(w)
	if len(t.header) > 0 {
		_, _ = out.WriteString(PaletteFor(w).Bold(t.line(t.header, widths)) + "\n") // Flush reports it
	}
	for cells := range rows {
		if _, err := out.WriteString(t.line(cells, widths) + "\n"); err != nil {
			return err
		}
	}
	return out.Flush()
}

func (t *Table) line(cells []string, widths []int) string {
	line := make([]byte, 0, 128)
	for i, cell := range cells {
		padding := strings.Repeat(" ", max(widths[i]-Width(cell), 0))
		if i < len(t.right) && t.right[i] {
			line = append(append(line, padding...), cell...)
		} else {
			line = append(append(line, cell...), padding...)
		}
		line = append(line, "  "...)
	}
	return strings.TrimRight(string(line), " ")
}

var colour = regexp.MustCompile("\x1b\\[[0-9;]*m")

// Width returns how many columns of a terminal text takes.
func Width(text string) int {
	if !strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r > '~' }) {
		return len(text)
	}
	return runewidth.StringWidth(colour.ReplaceAllString(text, ""))
}
