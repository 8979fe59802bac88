package cli

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
)

// startEditing takes the namespace's lock and returns the running limiter, which is nil if weir is
// not attached. It first rolls back an overdue trial, in case the trial's watcher was killed.
func startEditing(cmd *cobra.Command) (*loader.Editor, *loader.Limiter, error) {
	editor, err := loader.Edit()
	if err != nil {
		return nil, nil, err
	}
	var running *loader.Limiter
	if err = rollBackIfOverdue(cmd, editor); err == nil {
		running, err = editor.Running()
	}
	if err != nil && !errors.Is(err, loader.ErrNotAttached) {
		editor.Close()
		return nil, nil, err
	}
	return editor, running, nil
}

// adviseAttach adds the fix to [loader.ErrNotAttached].
func adviseAttach(err error) error {
	if errors.Is(err, loader.ErrNotAttached) {
		return fmt.Errorf("%w; start with: weir attach IFACE", err)
	}
	return err
}

// outlineOf returns the running configuration without its addresses, or an empty one.
func outlineOf(running *loader.Limiter) loader.Config {
	if running == nil {
		return loader.Config{Policy: &policy.Policy{}}
	}
	return running.Outline()
}

func runsPolicy(running *loader.Limiter, p *policy.Policy) (same bool, err error) {
	err = running.WithLists(func(current *policy.Policy) error {
		same = current.Equal(p)
		return nil
	})
	return same, err
}

// describePolicy returns a policy's origin and size.
func describePolicy(config loader.Config) string {
	return fmt.Sprintf("%s (%s)", policy.Printable(config.Origin), render.Counted(len(config.Policy.Rules), "rule", "rules"))
}

func nameList(names []string) string {
	printable := make([]string, len(names))
	for i, name := range names {
		printable[i] = policy.Printable(name)
	}
	return render.List(printable)
}

const (
	observingAdvice = "observing: weir counts what it would drop and drops nothing, until: weir apply --enforce"
	noTotalAdvice   = "no rule has a total, so a flood from forged addresses would pass; " +
		"add a key such as total: {rate: 100k/s} in a policy file"
)

func lacksTotal(p *policy.Policy) bool {
	return !slices.ContainsFunc(p.Rules, func(rule policy.Rule) bool { return rule.Total != nil })
}

// reportChange tells what a new configuration does, beside the one before it.
func reportChange(cmd *cobra.Command, before, after loader.Config) {
	for _, line := range listChanges(before.Policy, after.Policy) {
		sayf(cmd, "%s", line)
	}
	if lacksTotal(after.Policy) {
		sayf(cmd, "note: %s", noTotalAdvice)
	}
	switch {
	case after.Observe:
		warnf(cmd, observingAdvice)
	case before.Observe:
		sayf(cmd, "enforcing: weir now drops what it refuses")
	}
}

// listChanges gives the size of each list file, and of the inline allow and deny lists, before and after.
func listChanges(before, after *policy.Policy) []string {
	var names []string
	sizes := map[string][2]int{}
	for side, p := range []*policy.Policy{before, after} {
		count := func(list policy.List, name string, filesOnly bool) {
			for _, source := range list {
				name := name
				if source.File != "" {
					name += " " + policy.Printable(source.File)
				} else if filesOnly {
					continue
				}
				size, known := sizes[name]
				if !known {
					names = append(names, name)
				}
				size[side] += source.Entries
				sizes[name] = size
			}
		}
		count(p.Allow, "allow", false)
		count(p.Deny, "deny", false)
		for _, rule := range p.Rules {
			count(rule.Match.From, "rule "+policy.Printable(rule.Name)+" from", true)
			count(rule.Match.To, "rule "+policy.Printable(rule.Name)+" to", true)
		}
	}
	lines := make([]string, len(names))
	for i, name := range names {
		lines[i] = fmt.Sprintf("%s: %s -> %s", name, render.Count(sizes[name][0]), render.Counted(sizes[name][1], "entry", "entries"))
	}
	return lines
}

// reportHooks prints the warnings of the protected interfaces, and if asked, their modes and
// emergency exits.
func reportHooks(cmd *cobra.Command, editor *loader.Editor, attached ...string) error {
	running, err := editor.Running()
	if errors.Is(err, loader.ErrNotAttached) {
		return nil
	} else if err != nil {
		return err
	}
	snapshot, err := running.Snapshot()
	if err != nil {
		return err
	}
	var exits []string
	for _, hook := range snapshot.Interfaces {
		if slices.Contains(attached, hook.Name) {
			sayf(cmd, "%s: attached in %s mode", policy.Printable(hook.Name), hook.Mode)
		}
		if hook.Warning != "" {
			warnf(cmd, "%s", hook.Warning)
		}
		exits = append(exits, hook.DetachCommand)
	}
	if len(attached) > 0 {
		sayf(cmd, "emergency exit, if weir detach cannot be run: %s", strings.Join(exits, "; "))
	}
	return nil
}
