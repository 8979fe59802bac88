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
