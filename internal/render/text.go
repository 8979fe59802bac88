package render

import (
	"io"
	"os"
	"strconv"
	"strings"
	"unicode/utf8"

	"golang.org/x/term"
)

// Line escapes whatever a terminal would act on or hide, newlines included, and adds no quotes.
// It is for a whole message. A name on its own goes through policy.Printable.
func Line(text string) string {
	var line strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if strconv.IsPrint(r) && (r != utf8.RuneError || size > 1) {
			line.WriteString(text[:size])
		} else {
			line.WriteString(strings.Trim(strconv.Quote(text[:size]), `"`))
		}
		text = text[size:]
	}
	return line.String()
}

// Text is [Line] for a message of several lines. It keeps their indentation.
func Text(text string) string {
	lines := strings.Split(text, "\n")
	for i, line := range lines {
		rest := strings.TrimLeft(line, "\t")
		lines[i] = line[:len(line)-len(rest)] + Line(rest)
	}
	return strings.Join(lines, "\n")
}

// List returns "a, b and c".
func List(words []string) string {
	if len(words) < 2 {
		return strings.Join(words, "")
	}
	return strings.Join(words[:len(words)-1], ", ") + " and " + words[len(words)-1]
}

// IsTerminal reports whether w is a terminal.
func IsTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// Palette colours text. The zero value leaves it plain.
type Palette struct{ enabled bool }

// PaletteFor colours only for a terminal, and not with NO_COLOR or TERM=dumb.
func PaletteFor(w io.Writer) Palette {
	return Palette{IsTerminal(w) && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"}
}

// Bold is for headings.
func (p Palette) Bold(text string) string { return p.paint("1", text) }

// Good is for what is as it should be.
func (p Palette) Good(text string) string { return p.paint("32", text) }

// Warn is for what needs a look.
func (p Palette) Warn(text string) string { return p.paint("33", text) }

// Bad is for drops and faults.
func (p Palette) Bad(text string) string { return p.paint("31", text) }

func (p Palette) paint(code, text string) string {
	if !p.enabled || text == "" {
		return text
	}
	return "\x1b[" + code + "m" + text + "\x1b[0m"
}
