package policy

import (
	"errors"
	"io"
	"io/fs"
	"strconv"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Problem is a message about a place in a file. Line and Column count from 1, and are 0 when unknown.
type Problem struct {
	File         string
	Line, Column int
	Message      string
}

// Warning is a problem that does not stop a policy from loading.
type Warning = Problem

// String returns the problem as FILE:LINE:COLUMN: MESSAGE, safe to print.
func (p Problem) String() string {
	place := []string{Printable(p.File)}
	for _, number := range []int{p.Line, p.Column} {
		if number > 0 {
			place = append(place, strconv.Itoa(number))
		}
	}
	return strings.Join(place, ":") + ": " + p.Message
}

// Problems is the error of a file that was refused.
type Problems []Problem //nolint:errname // It is used as a list as much as an error.

// Error returns one problem a line.
func (ps Problems) Error() string {
	lines := make([]string, len(ps))
	for i, problem := range ps {
		lines[i] = problem.String()
	}
	return strings.Join(lines, "\n")
}

// cause leaves out the path that an error of the file system repeats, unescaped.
func cause(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return pathErr.Err
	}
	return err
}

// decoded reads r as UTF-8, or as UTF-16 when it starts with that byte order mark.
func decoded(r io.Reader) io.Reader {
	return transform.NewReader(r, unicode.BOMOverride(unicode.UTF8.NewDecoder()))
}
