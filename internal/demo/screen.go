package demo

import (
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/sys/unix"
	"golang.org/x/text/language"
	"golang.org/x/text/message"
)

const (
	rowFormat = "  %-21s %10s %11s %6s %-10s %14s"
	barWidth  = 10

	eraseLine = "\r\x1b[K"
	// A line that wrapped on a narrow terminal could not be erased, so live lines are cut instead.
	wrapOff, wrapOn = "\x1b[?7l", "\x1b[?7h"
)

// screen prints one line a round. On a terminal that line is live until the round ends.
type screen struct {
	out     io.Writer
	live    bool
	numbers *message.Printer
	err     error // of the first write that failed
}

func newScreen(out io.Writer) *screen {
	s := &screen{out: out, numbers: message.NewPrinter(language.English)}
	if file, ok := out.(*os.File); ok && os.Getenv("TERM") != "dumb" {
		_, err := unix.IoctlGetTermios(int(file.Fd()), unix.TCGETS)
		s.live = err == nil
	}
	return s
}

func (s *screen) printf(format string, args ...any) {
	if s.err == nil {
		_, s.err = fmt.Fprintf(s.out, format, args...)
	}
}

func (s *screen) heading(title string) {
	s.printf("\n%s\n"+rowFormat+"\n", title, "", "flood sent", "got through", "", "", "clients served")
}

func (s *screen) note(label, text string) { s.redraw(fmt.Sprintf("  %-21s %s", label, text)) }

func (s *screen) progress(label string, sofar tally) { s.redraw(s.row(label, sofar)) }

func (s *screen) result(label string, final tally) {
	s.clear()
	s.printf("%s\n", s.row(label, final))
}

func (s *screen) clear() { s.redraw("") }

func (s *screen) redraw(line string) {
	if s.live {
		s.printf("%s", eraseLine+wrapOff+line+wrapOn+"\r") // an echoed ^C then stays on this line
	}
}

func (s *screen) row(label string, t tally) string {
	share := min(1, float64(t.flood.received)/float64(max(1, t.flood.sent)))
	return fmt.Sprintf(rowFormat, label,
		s.numbers.Sprint(t.flood.sent), s.numbers.Sprint(t.flood.received),
		fmt.Sprintf("%.1f%%", 100*share), strings.Repeat("#", int(share*barWidth+0.5)),
		s.numbers.Sprintf("%d of %d", t.clients.received, t.clients.sent))
}
