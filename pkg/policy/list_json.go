package policy

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"

	"github.com/go-json-experiment/json/jsontext"
)

const (
	maxJSONDepth = 32
	maxJSONValue = 1 << 20
	maxWhere     = 16
)

var (
	errLongValue = errors.New("a JSON value is longer than 1 MiB; check the download")
	errRangeEnd  = errors.New("is one end of a range, and the other is in another field; convert the file to lines of FIRST-LAST")

	rangeStartKey = regexp.MustCompile(`(?i)^(ip|range)?_?(start|first|begin)_?(ip|addr|address)?$`)
)

// jsonReader applies the rule for JSON: every string that is shaped like an address is an entry.
type jsonReader struct {
	*listReader
	input   io.Reader
	decoder *jsontext.Decoder
	read    int64 // bytes given to the decoder
	lines   int   // line ends among them

	conditions [][2]string
	levels     []jsonLevel
	// addressKeys holds, for each depth, the key that last gave an address. Its other values must be addresses too.
	addressKeys [maxJSONDepth + 1]*string
	// pending entries wait for the objects around them to close, since the field that selects them may come later.
	pending []pendingEntry
}

// jsonLevel is an open object or array.
type jsonLevel struct {
	key     string // an array takes the key under which it stands
	met     uint16 // one bit for each condition that a field has met
	pending int    // where its entries begin
}

type pendingEntry struct {
	entry Range
	met   uint16
}

func (l *listReader) readJSON(r io.Reader, linesBefore int) {
	if len(l.Where) > maxWhere {
		l.stop(0, fmt.Errorf("where has more than %d fields; remove some", maxWhere))
		return
	}
	j := &jsonReader{listReader: l, input: r, lines: linesBefore, levels: []jsonLevel{{}}}
	for key, value := range l.Where {
		j.conditions = append(j.conditions, [2]string{key, value})
	}
	j.decoder = jsontext.NewDecoder(j, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	for !l.stopped {
		if err := j.step(); errors.Is(err, io.EOF) {
			return
		} else if err != nil {
			j.stopAt(err)
		}
	}
}

// Read feeds the decoder. It counts lines, and keeps the decoder from buffering a value without end.
func (j *jsonReader) Read(buffer []byte) (int, error) {
	if j.read-j.decoder.InputOffset() > maxJSONValue {
		return 0, errLongValue
	}
	n, err := j.input.Read(buffer[:min(len(buffer), maxLineLength)])
	j.read += int64(n)
	j.lines += bytes.Count(buffer[:n], []byte("\n"))
	return n, err
}

// lineAt returns the line of an offset that the decoder has not passed.
func (j *jsonReader) lineAt(offset int64) int {
	unread := j.decoder.UnreadBuffer()
	ahead := min(max(offset-j.decoder.InputOffset(), 0), int64(len(unread)))
	return 1 + j.lines - bytes.Count(unread[ahead:], []byte("\n"))
}

func (j *jsonReader) stopAt(err error) {
	var offset int64
	syntax, isSyntax := errors.AsType[*jsontext.SyntacticError](err)
	switch {
	case errors.Is(err, io.ErrUnexpectedEOF):
		err = errors.New("the JSON ends too soon, as when a download is cut off; fetch the list again")
	case errors.Is(err, errLongValue):
		err = errLongValue
	case isSyntax:
		offset, err = syntax.ByteOffset, fmt.Errorf("bad JSON: %w; correct it, or fetch the list again", syntax.Err)
	}
	j.stop(j.lineAt(offset), cause(err))
}

// step reads one token.
func (j *jsonReader) step() error {
	container, length := j.decoder.StackIndex(j.decoder.StackDepth())
	token, err := j.decoder.ReadToken()
	if err != nil {
		return err
	}
	level := &j.levels[len(j.levels)-1]
	switch kind := token.Kind(); {
	case kind == '{' || kind == '[':
		if len(j.levels) > maxJSONDepth {
			return fmt.Errorf("the JSON is nested more than %d deep; keep only its addresses", maxJSONDepth)
		}
		j.levels = append(j.levels, jsonLevel{key: level.key, pending: len(j.pending)})
	case kind == '}' || kind == ']':
		j.closeLevel(kind == ']')
	case container == '{' && length%2 == 0:
		if level.key = token.String(); isAddressShaped(level.key) {
			j.readEntry(level.key)
		}
	case kind == '"' || len(j.conditions) > 0:
		j.readValue(level, strings.TrimSpace(token.String()), kind == '"')
	}
	return nil
}

func (j *jsonReader) readValue(level *jsonLevel, value string, isString bool) {
	for i, condition := range j.conditions {
		if strings.EqualFold(level.key, condition[0]) && strings.EqualFold(value, condition[1]) {
			level.met |= 1 << i
		}
	}
	if !isString || value == "" {
		return
	}
	if known := &j.addressKeys[len(j.levels)-1]; *known == nil || **known != level.key {
		if !isAddressShaped(value) {
			return
		}
		if rangeStartKey.MatchString(level.key) {
			j.stop(j.lineAt(0), fmt.Errorf("%s %w", quote(value), errRangeEnd))
			return
		}
		// Prose may begin with an address.
		if _, err := parseEntry(value); err != nil && strings.Contains(value, " ") {
			return
		}
		*known = new(level.key)
	}
	j.readEntry(value)
}

func (j *jsonReader) readEntry(text string) {
	entry, err := parseEntry(withoutPort(text))
	if err == nil {
		err = j.checkWidth(entry)
	}
	switch {
	case err != nil:
		j.fail(j.lineAt(0), 0, fmt.Errorf("%s %w", quote(text), err))
	case len(j.conditions) == 0:
		j.take(entry)
	case len(j.pending) == MaxEntries:
		j.stop(0, errTooManyEntries)
	default:
		j.pending = append(j.pending, pendingEntry{entry: entry})
	}
}

// closeLevel credits the level's entries with the conditions that it met, and takes those that have met all.
func (j *jsonReader) closeLevel(isArray bool) {
	level := j.levels[len(j.levels)-1]
	j.levels = j.levels[:len(j.levels)-1]
	if isArray {
		j.levels[len(j.levels)-1].met |= level.met
	} else if level.met != 0 {
		waiting := j.pending[:level.pending]
		for _, p := range j.pending[level.pending:] {
			if p.met |= level.met; int(p.met) == 1<<len(j.conditions)-1 {
				j.take(p.entry)
			} else {
				waiting = append(waiting, p)
			}
		}
		j.pending = waiting
	}
	if len(j.levels) == 1 {
		j.pending = j.pending[:0]
	}
}
