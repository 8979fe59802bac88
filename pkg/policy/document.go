package policy

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
	"go.yaml.in/yaml/v4"
	"go.yaml.in/yaml/v4/plugin/loaderlimits"
	"golang.org/x/text/runes"
	"golang.org/x/text/transform"
)

const (
	maxProblems  = 100
	maxYAMLDepth = 32
	maxValues    = 250_000
)

// document reads YAML nodes, and gathers what is wrong with them so that all is reported at once.
// A nil node is a key that was left out.
type document struct {
	name     string
	problems Problems
	warnings []Warning
	failures int // goes on counting when problems is full
}

func (d *document) problemAt(node *yaml.Node, format string, args ...any) Problem {
	return Problem{d.name, node.Line, node.Column, fmt.Sprintf(format, args...)}
}

func (d *document) fail(node *yaml.Node, format string, args ...any) {
	d.report(d.problemAt(node, format, args...))
}

func (d *document) report(problem Problem) {
	// An anchor's mistake is met again at each alias.
	if d.failures++; len(d.problems) < maxProblems && !slices.Contains(d.problems, problem) {
		d.problems = append(d.problems, problem)
	}
}

func (d *document) warn(node *yaml.Node, format string, args ...any) {
	d.warnings = append(d.warnings, d.problemAt(node, format, args...))
}

// countValues counts the marks that can begin a YAML value. Each value costs the YAML library
// hundreds of bytes, so a file's size alone does not bound its memory.
func countValues(text []byte) (count int) {
	for i, b := range text {
		if b == ',' || b == '[' || b == '{' || b == '?' || (b == '-' || b == ':') && i+1 < len(text) && text[i+1] <= ' ' {
			count++
		}
	}
	return count
}

// root returns the top node of the only document in text, or nil.
func (d *document) root(text []byte) *yaml.Node {
	// Text pasted from a web page has no-break spaces, which YAML takes for letters.
	spaces := runes.Map(func(r rune) rune {
		if r == '\u00a0' {
			return ' '
		}
		return r
	})
	loader, err := yaml.NewLoader(transform.NewReader(decoded(bytes.NewReader(text)), spaces),
		yaml.WithPlugin(loaderlimits.New(loaderlimits.DepthValue(maxYAMLDepth))))
	var root *yaml.Node
	for err == nil {
		var node yaml.Node
		if err = loader.Load(&node); err != nil || len(node.Content) == 0 || isNull(node.Content[0]) {
			continue
		}
		if root != nil {
			d.fail(&node, "a second YAML document begins here; remove the --- and keep one policy in a file")
			return nil
		}
		root = node.Content[0]
	}
	if !errors.Is(err, io.EOF) {
		d.report(d.syntaxProblem(err))
		return nil
	}
	if room := 2 * MaxFileSize; root != nil && !fits(root, 0, &room) {
		d.fail(root, "aliases make the policy larger than 8 MiB, or refer to themselves; use fewer, and put long lists in files")
		return nil
	}
	return root
}

func (d *document) syntaxProblem(err error) Problem {
	problem := Problem{File: d.name, Message: err.Error()}
	if syntax, ok := errors.AsType[*yaml.LoadError](err); ok {
		problem.Line, problem.Column, problem.Message = syntax.Mark.Line, syntax.Mark.Column, syntax.Message
		if from := syntax.ContextMark.Line; from > 0 && from != problem.Line {
			problem.Message += fmt.Sprintf(" %s from line %d", syntax.ContextMsg, from)
		}
	}
	problem.Message = "bad YAML: " + Printable(problem.Message) + "; indent with spaces and not tabs, and check the quotes and brackets"
	return problem
}

// fits reports whether node, with its aliases expanded, takes no more than room bytes.
func fits(node *yaml.Node, depth int, room *int) bool {
	node = resolved(node)
	if *room -= 1 + len(node.Value); *room < 0 || depth > maxYAMLDepth {
		return false
	}
	return !slices.ContainsFunc(node.Content, func(child *yaml.Node) bool { return !fits(child, depth+1, room) })
}

func resolved(node *yaml.Node) *yaml.Node {
	if node.Alias != nil {
		return node.Alias
	}
	return node
}

func isNull(node *yaml.Node) bool { return node.Kind == yaml.ScalarNode && node.ShortTag() == "!!null" }

// items returns the elements of a sequence. Anything else is a sequence of one, and null is empty.
func items(node *yaml.Node) []*yaml.Node {
	switch {
	case node == nil || isNull(node):
		return nil
	case node.Kind != yaml.SequenceNode:
		return []*yaml.Node{node}
	}
	elements := make([]*yaml.Node, len(node.Content))
	for i, element := range node.Content {
		elements[i] = resolved(element)
	}
	return elements
}

// fields is a mapping's values by key.
type fields map[string]*yaml.Node

// fields reads a mapping that may hold only keys. It returns nil for anything else.
func (d *document) fields(node *yaml.Node, what, example string, keys ...string) fields {
	if node.Kind != yaml.MappingNode {
		d.fail(node, "%s needs keys and values; write it like %s", what, example)
		return nil
	}
	found := fields{}
	var merges []*yaml.Node
	for pair := range slices.Chunk(node.Content, 2) {
		keyNode, value := resolved(pair[0]), resolved(pair[1])
		switch key := strings.ToLower(strings.TrimSpace(keyNode.Value)); {
		case key == "<<":
			merges = append(merges, items(value)...)
		case !slices.Contains(keys, key):
			d.fail(keyNode, "unknown key %s in %s; %s", quote(keyNode.Value), what, suggestKey(key, keys))
		case found[key] != nil:
			d.fail(keyNode, "%s is given twice in %s; keep one", key, what)
		default:
			found[key] = value
		}
	}
	for _, merge := range merges {
		for key, value := range d.fields(merge, what, example, keys...) {
			if found[key] == nil {
				found[key] = value
			}
		}
	}
	return found
}

func suggestKey(key string, keys []string) string {
	if name, _, ok := strings.Cut(key, ":"); ok && slices.Contains(keys, name) {
		return "put a space after the colon"
	}
	if key != "" && isDigit(key[0]) {
		return "a comma ends a value, so write numbers without one, and lists in [brackets]"
	}
	if best := closest(key, keys); best != "" {
		return fmt.Sprintf("did you mean %q?", best)
	}
	return "the keys are " + joinWords(keys, "and")
}

// closest returns the choice that word is likely a slip for, or "".
func closest(word string, choices []string) string {
	if len(word) > maxQuantityLength {
		return ""
	}
	best, least := "", 3
	for _, choice := range choices {
		if distance := levenshtein.ComputeDistance(word, choice); distance < min(least, len(choice)-1) {
			best, least = choice, distance
		}
	}
	return best
}

// text returns a scalar without the spaces around it.
func (d *document) text(node *yaml.Node, what string) (string, bool) {
	switch text := strings.TrimSpace(node.Value); {
	case node.Kind != yaml.ScalarNode:
		d.fail(node, "%s takes a single value; remove the brackets or the nested lines", what)
	case strings.HasPrefix(node.Tag, "!") && !strings.HasPrefix(node.Tag, "!!"):
		d.fail(node, "%s starts with !, which YAML reads as a tag; nothing can be negated, so remove it or quote the value", what)
	case text == "":
		d.fail(node, "%s has no value; give it one, or remove it", what)
	default:
		return text, true
	}
	return "", false
}

// scalar reads node with parse, which words its errors about a what. It returns the zero value for
// a node that is missing or wrong.
func scalar[T any](d *document, node *yaml.Node, what string, parse func(what, text string) (T, error)) (value T, ok bool) {
	if node == nil {
		return value, false
	}
	text, ok := d.text(node, what)
	if !ok {
		return value, false
	}
	parsed, err := parse(what, text)
	if err != nil {
		d.fail(node, "%v", err)
		return value, false
	}
	return parsed, true
}

// flag returns nil when key is missing or wrong.
func (d *document) flag(f fields, key string) *bool {
	if value, ok := scalar(d, f[key], key, parseFlag); ok {
		return &value
	}
	return nil
}

func parseFlag(what, text string) (bool, error) {
	switch strings.ToLower(text) {
	case "true", "yes", "on":
		return true, nil
	case "false", "no", "off":
		return false, nil
	}
	return failure[bool](what, text)("cannot be read; write true or false")
}

func isTrue(flag *bool) bool { return flag != nil && *flag }
