// Package docs_test runs the commands and policies in the README and the manual.
package docs_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/cli"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/test/weirtest"
)

func TestMain(m *testing.M) { weirtest.Main(m) }

const root = "../.."

type page struct{ path, text string }

func pages(t *testing.T) (all []page) {
	paths, err := filepath.Glob(root + "/docs/*.md")
	kerneltest.Must(t, err)
	for _, path := range append(paths, root+"/README.md") {
		text, err := os.ReadFile(path)
		kerneltest.Must(t, err)
		all = append(all, page{path, string(text)})
	}
	return all
}

// block is fenced code. Its kind is what follows the opening fence.
type block struct{ where, kind, text string }

var fenced = regexp.MustCompile("(?ms)^```(.*?)\n(.*?)^```")

func (p page) blocks() (blocks []block) {
	for _, at := range fenced.FindAllStringSubmatchIndex(p.text, -1) {
		where := fmt.Sprintf("%s:%d", filepath.Base(p.path), 1+strings.Count(p.text[:at[0]], "\n"))
		blocks = append(blocks, block{where, p.text[at[2]:at[3]], p.text[at[4]:at[5]]})
	}
	return blocks
}

func (p page) prose() string { return fenced.ReplaceAllString(p.text, "") }

var (
	link        = regexp.MustCompile(`\]\(([^)#:]*)#?([^):]*)\)`)
	heading     = regexp.MustCompile(`(?m)^#+ (.*)$`)
	punctuation = regexp.MustCompile(`[^\w -]`)
)

func (p page) anchors() (anchors []string) {
	for _, match := range heading.FindAllStringSubmatch(p.prose(), -1) {
		anchors = append(anchors, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return anchors
}

func TestLinksLeadSomewhere(t *testing.T) {
	all := pages(t)
	for _, p := range all {
		for _, match := range link.FindAllStringSubmatch(p.prose(), -1) {
			target, anchor := p.path, match[2]
			if match[1] != "" {
				target = filepath.Join(filepath.Dir(p.path), match[1])
			}
			i := slices.IndexFunc(all, func(other page) bool { return other.path == target })
			if _, err := os.Stat(target); err != nil || anchor != "" && (i < 0 || !slices.Contains(all[i].anchors(), anchor)) {
				t.Errorf("%s: %s leads nowhere", p.path, match[0])
			}
		}
	}
}

var (
	inlineCommand = regexp.MustCompile("`(?:sudo )?weir ([a-z][a-z-]*)([^`]*)`")
	synopsis      = regexp.MustCompile(`(?m)^weir ([a-z]+)(.*)$`)
	flagName      = regexp.MustCompile(`[ \[]--?([a-z][a-z-]*)`)
	makeTarget    = regexp.MustCompile("(?m)(?:^|`)make ([a-z-]+)")
)

// Commands inside sentences, and synopses, are not whole enough to run.
func TestMentionedCommandsFlagsAndTargetsExist(t *testing.T) {
	makefile, err := os.ReadFile(root + "/Makefile")
	kerneltest.Must(t, err)
	commands := cli.Root()
	commands.InitDefaultCompletionCmd()
	for _, p := range pages(t) {
		mentions := inlineCommand.FindAllStringSubmatch(p.prose(), -1)
		for _, b := range p.blocks() {
			if b.kind == "synopsis" {
				mentions = append(mentions, synopsis.FindAllStringSubmatch(b.text, -1)...)
			}
		}
		for _, mention := range mentions {
			command, _, err := commands.Find([]string{mention[1]})
			for _, name := range flagName.FindAllStringSubmatch(mention[2], -1) {
				if err == nil && !hasFlag(command, name[1]) {
					err = fmt.Errorf("no flag %s", name[1])
				}
			}
			if err != nil {
				t.Errorf("%s: %s: %v", p.path, mention[0], err)
			}
		}
		for _, target := range makeTarget.FindAllStringSubmatch(p.text, -1) {
			if !strings.Contains(string(makefile), "\n"+target[1]+":") {
				t.Errorf("%s: the Makefile has no target %s", p.path, target[1])
			}
		}
	}
}

func hasFlag(command *cobra.Command, name string) bool {
	return command.Flag(name) != nil || len(name) == 1 && command.Flags().ShorthandLookup(name) != nil
}
