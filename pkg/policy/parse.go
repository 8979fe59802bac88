package policy

import (
	"cmp"
	"fmt"
	"io"
	"math/bits"
	"os"
	"path/filepath"
	"slices"

	"go.yaml.in/yaml/v4"
)

// MaxFileSize is the most bytes that a policy file may hold. Longer lists go in files of their own.
const MaxFileSize = 4 << 20

// Options adjusts [Load] and [Parse].
type Options struct {
	// Dir is where relative list files are found. Load defaults to the policy file's directory,
	// and Parse to the working directory.
	Dir string
	// Force accepts list files with public prefixes so short that they suggest a cut-off download.
	Force bool
}

// Load reads a policy file and the lists that it names. Mistakes in them come back as [Problems].
func Load(path string, options Options) (*Policy, []Warning, error) {
	text, err := readPolicyFile(path)
	if err != nil {
		return nil, nil, fmt.Errorf("cannot read the policy %s: %w", Printable(path), cause(err))
	}
	options.Dir = cmp.Or(options.Dir, filepath.Dir(path))
	return Parse(path, text, options)
}

func readPolicyFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, MaxFileSize+1))
}

// Parse reads the text of a policy, which messages call name, and the lists that it names.
// An error is of type [Problems] and holds every mistake, up to a hundred.
func Parse(name string, text []byte, options Options) (*Policy, []Warning, error) {
	if len(text) > MaxFileSize || countValues(text) > maxValues {
		return nil, nil, Problems{{File: name, Message: "the policy is larger than 4 MiB or 250,000 values; " +
			"move long lists to files, and name them as {file: list.txt}"}}
	}
	p := parser{document: document{name: name}, Options: options, room: MaxEntries}
	policy := p.policy(p.root(text))
	if p.failures == 0 {
		p.warnUnreachable(policy)
		return policy, inFileOrder(name, p.warnings), nil
	}
	problems := inFileOrder(name, p.problems)
	if len(problems) == maxProblems {
		problems = append(problems, Problem{File: name, Message: "too many errors; there may be more"})
	}
	return nil, nil, Problems(problems)
}

// inFileOrder puts the policy file's problems first, by position, and keeps the order of the others.
func inFileOrder(name string, problems []Problem) []Problem {
	position := func(p Problem) []int {
		if p.File != name {
			return []int{1}
		}
		return []int{0, p.Line, p.Column}
	}
	slices.SortStableFunc(problems, func(a, b Problem) int { return slices.Compare(position(a), position(b)) })
	return problems
}

// parser builds a policy from a document.
type parser struct {
	document
	Options
	room      int // list entries that may still be added
	files     int
	ruleNodes []*yaml.Node
}

func (p *parser) policy(root *yaml.Node) *Policy {
	var f fields
	if root != nil {
		f = p.fields(root, "the policy", "rules: [{name: all, per_source: {rate: 1000/s}}]", "allow", "deny", "rules", "tables")
	}
	empty := true
	for _, section := range f {
		empty = empty && isNull(section)
	}
	if empty && p.failures == 0 {
		// A file that was truncated by mistake must not switch all limits off.
		p.report(Problem{p.name, 1, 1, `the policy is empty; add rules, or write "rules: []" to pass everything`})
	}
	return &Policy{
		Allow:  p.list(f["allow"], "allow"),
		Deny:   p.list(f["deny"], "deny"),
		Rules:  p.rules(f["rules"]),
		Tables: p.tables(f["tables"]),
	}
}

func (p *parser) tables(node *yaml.Node) Tables {
	tables := DefaultTables()
	if node == nil || isNull(node) {
		return tables
	}
	f := p.fields(node, "tables", "{sources: 1M}", "sources", "regulars", "newcomers")
	resize := func(size *int, key string, least, most uint64) {
		count, ok := scalar(&p.document, f[key], key, parseCount)
		if !ok {
			return
		}
		rounded := uint64(1) << bits.Len64(count-1)
		if count < least || rounded > 1<<bits.Len64(most-1) {
			p.fail(f[key], "%s %s is out of range; write %s to %s", key, FormatCount(count), shorten(least, 0), shorten(most, 0))
			return
		}
		*size = int(rounded)
	}
	resize(&tables.Sources, "sources", 1e3, 16e6)
	resize(&tables.Regulars, "regulars", 1e3, 32e6)
	resize(&tables.Newcomers, "newcomers", 4e3, 128e6)
	return tables
}
