package policy

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"
)

var (
	errTwoEntries = errors.New("holds two entries; put each on its own line, or write a range as FIRST-LAST")
	errException  = errors.New("is an exception, which a list cannot hold; remove the line and put the address under allow")
	errIncomplete = errors.New("is not a whole address; if the file was cut off, fetch it again, and otherwise correct or remove the line")

	buriedAddress = regexp.MustCompile(`\d\.\d+\.\d+\.\d|[[:xdigit:]]{4}:[[:xdigit:]]*:`)
	labelledRange = regexp.MustCompile(`:\d+\.[\d.]+-[\d.]+\s*$`)
)

const hexDigits = "0123456789abcdefABCDEF"

const (
	separator = 1 + iota
	commentMark
)

var byteKinds = func() (kinds [256]uint8) {
	for b := 1; b <= ' '; b++ {
		kinds[b] = separator
	}
	for _, b := range `,|"'=()[]{}` {
		kinds[b] = separator
	}
	kinds['#'], kinds[';'] = commentMark, commentMark
	return kinds
}()

// textReader applies the rule for text: a line's entry is the first column that is shaped like an address.
type textReader struct {
	*listReader
	line       int
	lastColumn int // where the previous entry stood; a cut-off entry is recognised by standing there too
	found      bool
}

func (l *listReader) readText(r io.Reader) {
	text := textReader{listReader: l}
	blocks := bufio.NewScanner(r)
	blocks.Buffer(make([]byte, maxLineLength), maxLineLength)
	blocks.Split(wholeLines)
	for !l.stopped && blocks.Scan() {
		// One string for each block, so that no line allocates.
		block := blocks.Text()
		if strings.Contains(block, "\x00") {
			l.stop(0, errors.New("the file is not text; unpack it, or save it as UTF-8"))
		}
		for line := range strings.Lines(strings.ReplaceAll(strings.ReplaceAll(block, "\r\n", "\n"), "\r", "\n")) {
			if text.line++; l.stopped {
				return
			}
			text.readLine(strings.TrimSuffix(line, "\n"))
		}
	}
	if err := blocks.Err(); errors.Is(err, bufio.ErrTooLong) {
		l.stop(text.line+1, errors.New("the line is longer than 64 KiB; a list is text with one entry on each line, or JSON"))
	} else if err != nil {
		l.stop(0, cause(err))
	}
}

// wholeLines is a [bufio.SplitFunc] that returns as many lines as there are.
func wholeLines(data []byte, atEOF bool) (int, []byte, error) {
	end := len(data)
	if !atEOF {
		// A final CR waits for the LF that may follow.
		end = bytes.LastIndexAny(bytes.TrimSuffix(data, []byte("\r")), "\r\n") + 1
	}
	if end == 0 {
		return 0, nil, nil
	}
	return end, data[:end], nil
}

func (t *textReader) readLine(line string) {
	if t.takeBare(line) {
		return
	}
	line = plainSpaces(line)
	var first, suspect field
	column := 0
	for f := nextField(line, 0); f.text != ""; f, column = nextField(line, f.end()), column+1 {
		if column == 0 {
			if first = f; f.text == "create" {
				return // ipset's header may name the range that a set can hold
			}
		}
		if entry, ok := entryIn(f); ok {
			t.lastColumn = column
			t.readEntry(line, entry)
			return
		}
		if f.text[0] == '!' && isAddressShaped(f.text[1:]) {
			t.reject(f, errException)
			return
		}
		if column == t.lastColumn && beginsAddress(f.text) || buriedIn(f.text) {
			suspect = f
		}
	}
	if first.text == "" {
		return
	}
	// The label of a LABEL:FIRST-LAST line may hold a comment mark.
	if labelledRange.MatchString(line) {
		t.readEntry(line, nextField(line, strings.LastIndexByte(line, ':')+1))
		return
	}
	switch {
	case suspect.text != "":
		t.reject(suspect, errIncomplete)
	case t.found && t.lastColumn == 0, column == 1 && (t.found || strings.Contains(first.text, ".")):
		// Words are a heading at the top, or part of a record whose address has a label too.
		t.reject(first, errNotAddress)
	}
}

// takeBare is a short cut for the line of a long list, which is nearly always an entry and nothing else.
func (t *textReader) takeBare(line string) bool {
	for i := range len(line) {
		if b := line[i]; (b < '.' || b > ':') && !isHex(b) {
			return false
		}
	}
	if line == "" {
		return true
	}
	entry, err := parseEntry(line)
	if err != nil || t.checkWidth(entry) != nil {
		return false
	}
	t.found, t.lastColumn = true, 0
	t.take(entry)
	return true
}

func (t *textReader) reject(f field, err error) {
	t.fail(t.line, f.start+1, fmt.Errorf("%s %w", quote(f.text), err))
}

func (t *textReader) readEntry(line string, f field) {
	t.found = true
	f, entry, err := parseColumns(line, f)
	if err == nil {
		err = t.checkWidth(entry)
	}
	if err != nil {
		t.reject(f, err)
		return
	}
	t.take(entry)
}

// parseColumns reads the entry that starts at f and may go on into the next columns, and returns all its text.
func parseColumns(line string, f field) (field, Range, error) {
	through := func(last field) field { return field{line[f.start:last.end()], f.start} }
	next := nextField(line, f.end())
	// Stray spaces around a slash or a dash are part of the entry. A lone dash is often an empty column.
	for next.text != "" && (strings.HasSuffix(f.text, "/") || strings.HasSuffix(f.text, "-") ||
		next.text[0] == '/' && strings.Trim(next.text[1:], "0123456789.") == "" || next.text[0] == '-' && isAddressShaped(next.text[1:])) {
		f, next = through(next), nextField(line, next.end())
	}
	entry, err := parseEntry(withoutPort(f.text))
	if err != nil || next.text == "" {
		return f, entry, err
	}
	if strings.Contains(line[f.end():], " nomatch") {
		return f, entry, errException
	}
	joined := next.text == "-" || next.text == "to" || next.text == "–" || next.text == "—" || next.text == ".."
	if joined {
		next = nextField(line, next.end())
	}
	if !isAddressShaped(next.text) {
		return f, entry, nil
	}
	if strings.ContainsAny(f.text, "/-") || strings.ContainsAny(next.text, "/-") {
		return through(next), entry, errTwoEntries
	}
	second, err := parseAddr(next.text)
	if err != nil {
		return next, entry, err
	}
	if length := prefixLength(next.text, entry.First); !joined && length >= shortestIPv4 {
		return through(next), RangeOf(netip.PrefixFrom(entry.First, length)), nil
	}
	entry, err = newRange(entry.First, second.Unmap())
	if !joined && (err != nil || !isBlock(entry)) {
		err = errTwoEntries
	}
	return through(next), entry, err
}

// isBlock tells a start and an end column from two unrelated addresses, which must not become a range.
func isBlock(r Range) bool {
	first, last := Uint128From(r.First), Uint128From(r.Last)
	return first.Lo%256 == 0 && last.Lo%256 == 255 || len(r.Prefixes()) == 1
}

// withoutPort turns 192.0.2.1:8080 into 192.0.2.1.
func withoutPort(text string) string {
	if address, port, ok := strings.Cut(text, ":"); ok && strings.Contains(address, ".") && strings.Trim(port, "0123456789") == "" {
		return address
	}
	return text
}

// field is a column of a line, and its offset.
type field struct {
	text  string
	start int
}

func (f field) end() int { return f.start + len(f.text) }

// nextField returns the first column at or after from. It is empty at a comment or the end of the line.
func nextField(line string, from int) field {
	// A semicolon that touches the column before it separates, as in a spreadsheet's export.
	for from < len(line) && (byteKinds[line[from]] == separator || line[from] == ';' && from > 0 && line[from-1] > ' ') {
		from++
	}
	if strings.HasPrefix(line[from:], "//") {
		return field{start: from}
	}
	end := from
	for end < len(line) && byteKinds[line[end]] == 0 {
		end++
	}
	return field{line[from:end], from}
}

// plainSpaces replaces the spaces and invisible marks that come with pasted or concatenated text.
func plainSpaces(line string) string {
	for i := range len(line) {
		if line[i] >= utf8.RuneSelf {
			return strings.Map(func(r rune) rune {
				if unicode.In(r, unicode.Z, unicode.Cf) {
					return ' '
				}
				return r
			}, line)
		}
	}
	return line
}

// entryIn returns the column, or the part of it after a label and a colon, that is shaped like an entry.
func entryIn(f field) (field, bool) {
	if isAddressShaped(f.text) {
		return f, true
	}
	label, rest, _ := strings.Cut(f.text, ":")
	// What ends like a group of an IPv6 address is no label, but part of a damaged address.
	if isAddressShaped(rest) && (strings.Contains(rest, ".") || len(label)-len(strings.TrimRight(label, hexDigits)) < 4) {
		return field{rest, f.end() - len(rest)}, true
	}
	rest = f.text[strings.LastIndexByte(f.text, ':')+1:]
	return field{rest, f.end() - len(rest)}, isAddressShaped(rest)
}

// isAddressShaped reports whether text can only be meant as an entry, though perhaps a malformed one.
// Times, dates, versions and MAC addresses are not.
func isAddressShaped(text string) bool {
	dots, end := 0, 0
	for ; end < len(text) && (isDigit(text[end]) || text[end] == '.' && end > 0); end++ {
		if text[end] == '.' {
			dots++
		}
	}
	if dots > 0 {
		return dots >= 3 || dots == 2 && strings.HasPrefix(text[end:], "/")
	}
	for end < len(text) && (isHex(text[end]) || text[end] == ':') {
		end++
	}
	colons := strings.Count(text[:end], ":")
	return colons >= 6 && colons <= 8 || strings.Contains(text[:end], "::") || colons >= 2 && strings.HasPrefix(text[end:], "/")
}

// beginsAddress reports whether text could be an entry that was cut off or mistyped.
func beginsAddress(text string) bool {
	if group, _, ok := strings.Cut(text, ":"); ok && len(group) == 4 {
		return strings.Trim(group, hexDigits) == ""
	}
	return isDigit(text[0]) && (len(text) <= 3 || strings.Contains(text, "."))
}

// buriedIn reports whether text has an address inside it, as a URL or coloured output may.
func buriedIn(text string) bool {
	return strings.ContainsAny(text, ".:") && buriedAddress.MatchString(text)
}

func isDigit(b byte) bool { return '0' <= b && b <= '9' }
func isHex(b byte) bool   { return isDigit(b) || 'a' <= b|0x20 && b|0x20 <= 'f' }
