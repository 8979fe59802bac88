package policy

import (
	"strconv"
	"strings"
	"unicode/utf8"
)

// Printable returns text as it is when a terminal would show it so, and quoted with escapes otherwise.
// Rule names and file names go through it before they are printed.
func Printable(text string) string {
	if utf8.ValidString(text) && !strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return text
	}
	return strconv.Quote(text)
}

// quote makes a user's text safe and short enough for a message.
func quote(text string) string {
	const longest = 96
	if len(text) > longest {
		return strconv.Quote(strings.ToValidUTF8(text[:longest], "")) + "..."
	}
	return strconv.Quote(text)
}

// joinWords returns "a, b and c".
func joinWords(words []string, conjunction string) string {
	if len(words) < 2 {
		return strings.Join(words, "")
	}
	return strings.Join(words[:len(words)-1], ", ") + " " + conjunction + " " + words[len(words)-1]
}

// counted returns "1 entry" or "2 entries".
func counted(count uint64, one, many string) string {
	if count == 1 {
		return "1 " + one
	}
	return FormatCount(count) + " " + many
}

func stringsOf[T interface{ String() string }](values []T) []string {
	texts := make([]string, len(values))
	for i, value := range values {
		texts[i] = value.String()
	}
	return texts
}

// squeezed trims text and turns each run of any kind of space into one plain space.
func squeezed(text string) string { return strings.Join(strings.Fields(text), " ") }
