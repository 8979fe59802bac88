package policy

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"regexp"
)

// Limits on lists.
const (
	MaxEntries  = 5_000_000 // in all the lists of a policy together
	MaxListSize = 1 << 30   // bytes in one list file

	maxListProblems = 20
	maxLineLength   = 64 << 10
	shortestIPv4    = 8
	shortestIPv6    = 16 // above /12, which is /128 cut off
)

var (
	// privateRanges are those that hosts use for themselves and their neighbours, so that denying them
	// can cut a host off. Documentation and benchmark ranges are not among them.
	privateRanges = mustSet(
		"0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12",
		"192.0.0.0/24", "192.168.0.0/16", "224.0.0.0/3",
		"::/8", "fc00::/7", "fe80::/9", "ff00::/8")
	publicRanges = mustSet("0.0.0.0/0", "2000::/3").Subtract(privateRanges)

	jsonStart = regexp.MustCompile(`^(\{|\[\s*["{\[\]])`)

	errTooManyEntries = errors.New("too many entries; the limit is 5 million in all, so merge or drop some")
	errListTooLarge   = errors.New("the file is larger than 1 GiB, the limit for a list; keep only its addresses")
)

func mustSet(prefixes ...string) Set {
	var builder SetBuilder
	for _, prefix := range prefixes {
		builder.Add(RangeOf(netip.MustParsePrefix(prefix)))
	}
	return builder.Set()
}

// ListOptions adjusts [ReadList].
type ListOptions struct {
	// Where keeps only the addresses inside JSON objects that have these fields.
	Where map[string]string
	// Force accepts public prefixes so short that they suggest a download that was cut off.
	Force bool
	// AllowEmpty accepts a list that holds no address.
	AllowEmpty bool
}

// ReadList reads a list of addresses in text or JSON, hands each entry to add as it was written,
// and returns their number. An error is of type [Problems]; the caller must then discard all that
// add was given.
func ReadList(r io.Reader, name string, options ListOptions, add func(Range)) (int, error) {
	list := listReader{name: name, ListOptions: options, room: MaxEntries, add: add}
	if list.read(r); len(list.problems) > 0 {
		return 0, list.problems
	}
	return list.entries, nil
}

var leadingComments = regexp.MustCompile(`^(\s*(#|//|;)[^\r\n]*\r?[\r\n])*`)

// listReader holds what the text and JSON readers share: the checks on each entry, and the results.
type listReader struct {
	ListOptions
	name string
	room int
	add  func(Range)

	entries  int
	problems Problems
	stopped  bool
}

func (l *listReader) read(r io.Reader) {
	if file, ok := r.(*os.File); ok {
		if info, err := file.Stat(); err == nil && info.Size() > MaxListSize {
			l.stop(0, errListTooLarge)
			return
		}
	}
	limited := &io.LimitedReader{R: r, N: MaxListSize + 1}
	input := bufio.NewReaderSize(decoded(limited), maxLineLength)
	head, _ := input.Peek(input.Size()) // The readers below meet the same error.
	comments := leadingComments.Find(head)
	switch head = bytes.TrimSpace(head[len(comments):]); {
	case bytes.HasPrefix(head, []byte("<")):
		// An error page often shows the address of whoever asked for it.
		l.stop(0, errors.New("this is HTML or XML, not a list of addresses; check the download"))
	case jsonStart.Match(head):
		lines := bytes.Count(comments, []byte("\n"))
		_, _ = input.Discard(len(comments)) // they are in the buffer
		l.readJSON(input, lines)
	case len(l.Where) > 0:
		l.stop(0, errors.New("where selects from JSON, and this file is text; remove where"))
	default:
		l.readText(input)
	}
	switch {
	case limited.N == 0:
		l.problems = Problems{{File: l.name, Message: errListTooLarge.Error()}}
	case l.entries > 0 || len(l.problems) > 0 || l.AllowEmpty:
	case len(l.Where) > 0:
		l.stop(0, fmt.Errorf("no address matches where: %s; check the field names and values", formatWhere(l.Where)))
	default:
		l.stop(0, errors.New("the list holds no address; check the download, or stop using the list"))
	}
}

func (l *listReader) fail(line, column int, err error) {
	l.problems = append(l.problems, Problem{l.name, line, column, err.Error()})
	if len(l.problems) == maxListProblems {
		l.stop(line, errors.New("too many errors; the rest of the list was not read"))
	}
}

func (l *listReader) stop(line int, err error) {
	l.problems = append(l.problems, Problem{File: l.name, Line: line, Message: err.Error()})
	l.stopped = true
}

func (l *listReader) take(entry Range) {
	if l.entries == l.room {
		if !l.stopped {
			l.stop(0, errTooManyEntries)
		}
		return
	}
	l.entries++
	l.add(entry)
}

// checkWidth refuses an entry that takes in a large part of the internet, as /24 cut off at /2 does.
func (l *listReader) checkWidth(entry Range) error {
	if l.Force || entry.First == entry.Last {
		return nil
	}
	first, last := Uint128From(entry.First), Uint128From(entry.Last)
	shortest, wide := shortestIPv6, (last.Hi-first.Hi)>>(64-shortestIPv6) > 0
	if entry.First.Is4() {
		shortest, wide = shortestIPv4, (last.Lo-first.Lo)>>(32-shortestIPv4) > 0
	}
	if !wide {
		return nil
	}
	for _, prefix := range entry.Prefixes() {
		if prefix.Bits() < shortest && publicRanges.Overlaps(prefix) {
			return fmt.Errorf("covers public addresses with a prefix shorter than /%d, as when a download is cut off; "+
				"fetch the list again, or use --force if it is meant", shortest)
		}
	}
	return nil
}
