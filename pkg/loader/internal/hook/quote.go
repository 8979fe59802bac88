package hook

import (
	"fmt"
	"regexp"
	"strings"
)

var plainWord = regexp.MustCompile(`^[\w.@+,/-]+$`)

// quote makes a name safe to print and to paste into a shell. The kernel
// allows quotes, semicolons and escape characters in interface names.
func quote(name string) string {
	if plainWord.MatchString(name) {
		return name
	}
	if !strings.ContainsFunc(name, func(r rune) bool { return r < ' ' || r > '~' }) {
		return "'" + strings.ReplaceAll(name, "'", `'\''`) + "'"
	}
	var escaped []byte
	for _, b := range []byte(name) {
		escaped = fmt.Appendf(escaped, `\%03o`, b)
	}
	return "$'" + string(escaped) + "'"
}

// words joins names as the arguments of a command.
func words(names []string) string { return join(names, " ") }

// list joins names for a sentence, and cuts a long list short.
func list(names []string) string {
	const most = 12
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", join(names[:most], ", "), len(names)-most)
	}
	return join(names, ", ")
}

func join(names []string, separator string) string {
	quoted := make([]string, len(names))
	for i, name := range names {
		quoted[i] = quote(name)
	}
	return strings.Join(quoted, separator)
}
